//! What a column can be taken for, and what its name suggests.

use super::distribution::Distribution;

/// Whole numbers under a name that ends so are ids.
const ID_WORDS: [&str; 9] = [
    "id", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn", "uid",
];
/// So are those named for one of these, with or without `id`.
const ENTITY_WORDS: [&str; 14] = [
    "user", "item", "customer", "product", "store", "shop", "movie", "account", "merchant",
    "device", "session", "patient", "campaign", "seller",
];

/// Numbers under a name with one of these are quantities, however they look.
const COUNT_WORDS: &str = "count counts cnt total qty quantity amount population";
const MONEY_WORDS: &str = "revenue sales price cost income salary budget gross value assets";
const RATING_WORDS: &str = "rating ratings stars score quality satisfaction";
const TIME_WORDS: &str = "time timestamp ts date datetime epoch unix unixtime created updated";

pub struct TypedColumn {
    pub name: String,
    pub kind: ColumnType,
}

pub enum ColumnType {
    Numeric {
        numbers: Distribution,
        /// Many different whole numbers that repeat. The model may read them both ways.
        may_be_ids: bool,
    },
    Category {
        distinct: usize,
        /// All are whole numbers.
        are_ids: bool,
    },
    Date {
        format: String,
        days: Distribution,
    },
    Text,
    List {
        distinct: usize,
        are_ids: bool,
        separator: Option<char>,
        weights: Option<String>,
    },
    Vector {
        length: usize,
        separator: Option<char>,
        /// All lie between -1 and 1.
        is_scaled: bool,
    },
}

pub enum Decision {
    Use(ColumnType),
    /// Why not.
    Skip(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum ForcedType {
    Number,
    Category,
    Text,
    Skip,
}

fn has_word(name: &str, words: &str) -> bool {
    (name_words(name).iter()).any(|own| words.split(' ').any(|word| word == own))
}

pub fn is_named_like_counts(name: &str) -> bool {
    let words = name_words(name);
    let starts_so = matches!(&words[..], [first, second, ..] if first == "n" || first == "num" || (first == "number" && second == "of"));
    starts_so || has_word(name, COUNT_WORDS)
}

pub fn is_named_like_money(name: &str) -> bool {
    has_word(name, MONEY_WORDS) && !is_named_like_times(name)
}

pub fn is_named_like_ratings(name: &str) -> bool {
    has_word(name, RATING_WORDS)
}

pub fn is_named_like_times(name: &str) -> bool {
    has_word(name, TIME_WORDS) || name_words(name).last().is_some_and(|word| word == "at")
}

pub fn is_named_like_ids(name: &str) -> bool {
    let words = name_words(name);
    words.last().is_some_and(|word| is_id_word(word))
        || words.first().is_some_and(|word| word == "id")
        || matches!(&words[..], [word] if ENTITY_WORDS.contains(&word.as_str()))
}

fn is_id_word(word: &str) -> bool {
    ID_WORDS.contains(&word)
        || word
            .strip_suffix("id")
            .is_some_and(|owner| ENTITY_WORDS.contains(&owner))
}

/// `userID` and `user id` both give `user` and `id`.
pub fn name_words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for letter in name.chars() {
        if previous.is_lowercase() && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphanumeric() {
            letter
        } else {
            ' '
        });
        previous = letter;
    }
    spaced.split_whitespace().map(str::to_lowercase).collect()
}
