//! Decides what each column holds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use super::Corrections;
use super::lists::judge_lists;
use super::numbers::Numbers;
use super::table::{MOSTLY, Table};
use crate::data::{read_date, read_id};
use crate::job::{DatePart, Format};

const DATE_FORMATS: [&str; 13] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%B %d, %Y",
];
/// Whole numbers under a name that ends so are ids.
const ID_WORDS: [&str; 9] = [
    "id", "key", "code", "zip", "zipcode", "postcode", "sku", "isbn", "uid",
];
/// So are those named for one of these, with or without `id`.
const OWNERS: [&str; 14] = [
    "user", "item", "customer", "product", "store", "shop", "movie", "account", "merchant",
    "device", "session", "patient", "campaign", "seller",
];
/// And under these, if no two are the same.
const ROW_WORDS: [&str; 8] = [
    "index", "idx", "row", "rownames", "no", "nr", "number", "unnamed",
];
/// The most spellings among numbers or dates that are taken for missing values.
const MAX_STRAY_SPELLINGS: usize = 5;
const MANY_VALUES: usize = 1000;
/// How many columns one message names.
const MAX_NAMED: usize = 12;

pub struct Column {
    pub name: String,
    pub content: Content,
}

pub enum Content {
    Quantity {
        numbers: Numbers,
        has_gaps: bool,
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
        days: Numbers,
    },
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

pub enum Verdict {
    Use(Content),
    /// Why not.
    Skip(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wish {
    Number,
    Category,
    Skip,
}

pub fn judge_all(table: &mut Table, flags: &Corrections) -> Result<Vec<Column>> {
    let mut wishes = BTreeMap::new();
    for (field, name) in table.names.iter().enumerate() {
        wishes.extend(match table.sample.format {
            Some(Format::Criteo) if name.starts_with('C') => Some((field, Wish::Category)),
            Some(Format::Criteo) if name.starts_with('I') => Some((field, Wish::Number)),
            Some(Format::Libsvm) if name == "qid" => Some((field, Wish::Skip)),
            Some(Format::Libsvm) if name == "features" => Some((field, Wish::Category)),
            _ => None,
        });
    }
    for (flag, names, wish) in [
        ("--number", &flags.number, Wish::Number),
        ("--category", &flags.category, Wish::Category),
        ("--skip", &flags.skip, Wish::Skip),
    ] {
        for name in names {
            wishes.insert(table.find(name).context(flag)?, wish);
        }
    }
    let mut lists = judge_lists(table, &wishes);
    let mut uses: BTreeMap<&str, usize> = BTreeMap::new();
    for name in &table.names {
        *uses.entry(name).or_default() += 1;
    }
    let (mut columns, mut strays) = (Vec::new(), BTreeSet::new());
    let mut skipped: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (field, name) in table.names.iter().enumerate() {
        let judge = Judge {
            table,
            field,
            counts: table.counts(field),
            wish: wishes.get(&field).copied(),
        };
        if judge.wish == Some(Wish::Skip) {
            continue;
        }
        let verdict = match uses[name.as_str()] {
            _ if name.is_empty() => Verdict::Skip("no name"),
            2.. => bail!("two columns are named {name:?}; rename one"),
            _ if field == table.label => continue,
            _ => match lists.remove(&field) {
                Some(Some(verdict)) => verdict,
                Some(None) => continue,
                None => judge.verdict(flags, &mut strays)?,
            },
        };
        let name = if name.is_empty() {
            format!("column {}", field + 1)
        } else {
            name.clone()
        };
        match verdict {
            Verdict::Use(content) => columns.push(Column { name, content }),
            Verdict::Skip(reason) => skipped.entry(reason).or_default().push(name),
        }
    }
    for (reason, names) in skipped {
        let more = if names.len() > MAX_NAMED {
            " and more"
        } else {
            ""
        };
        info!(
            "left out ({reason}): {}{more}",
            names[..names.len().min(MAX_NAMED)].join(", ")
        );
    }
    ensure!(
        !columns.is_empty(),
        "no column is left to learn from; bring one back with --number or --category"
    );
    table.missing.extend(strays);
    table.drop_rows("whose label counts as missing", |table, cells| {
        table.is_missing(&cells[table.label])
    });
    Ok(columns)
}

struct Judge<'a> {
    table: &'a Table,
    field: usize,
    counts: BTreeMap<&'a str, usize>,
    wish: Option<Wish>,
}

impl Judge<'_> {
    fn name(&self) -> &str {
        &self.table.names[self.field]
    }

    fn rows(&self) -> usize {
        self.counts.values().sum()
    }

    /// Adds to `strays` the words that stand for a missing value in this column.
    fn verdict(&self, flags: &Corrections, strays: &mut BTreeSet<String>) -> Result<Verdict> {
        let (table, name) = (self.table, self.name());
        let has_gaps = self.rows() < table.sample.rows.len();
        let mut odd = self.unreadable(|text| table.number(text).is_some());
        let are_ids = odd.is_empty() && self.counts.keys().all(|text| is_id(text));
        let category = Verdict::Use(Content::Category {
            distinct: self.counts.len(),
            are_ids,
        });
        match (self.counts.len(), self.wish) {
            (0, _) => return Ok(Verdict::Skip("empty")),
            (_, Some(Wish::Category)) => return Ok(category),
            (1, None) if !has_gaps => return Ok(Verdict::Skip("constant")),
            (1, None) => return Ok(category),
            _ => {}
        }
        odd.sort_by_key(|text| !has_digit(text));
        if self.are_strays(&odd) || self.wish == Some(Wish::Number) {
            let in_order: Vec<f64> = table
                .values(self.field)
                .filter_map(|t| table.number(t))
                .collect();
            ensure!(
                odd.len() <= MAX_STRAY_SPELLINGS && !in_order.is_empty(),
                "--number {name}: {} is not a number",
                table.cite(self.field, odd[0])
            );
            let is_rising = in_order.is_sorted();
            let numbers = Numbers::new(in_order);
            if self.wish.is_none() && self.numbers_the_rows(&numbers, is_rising) {
                return Ok(Verdict::Skip("a row id; see --number"));
            }
            if self.wish.is_some() || !self.holds_ids(&numbers) {
                self.adopt(&odd, "a number", strays);
                let has_gaps = has_gaps || !odd.is_empty();
                let distinct = self.counts.len();
                let may_be_ids = are_ids
                    && numbers.quantile(0.0) >= 0.0
                    && self.wish.is_none()
                    && distinct > MANY_VALUES
                    && 5 * self.rows() > 8 * distinct
                    && !self.are_mostly_round();
                return Ok(Verdict::Use(Content::Quantity {
                    numbers,
                    has_gaps,
                    may_be_ids,
                }));
            }
            if !self.is_mostly_unique() {
                info!("{name}: read as ids, not as a quantity; see --number");
            }
        } else if let Some(format) = self.date_format(flags)? {
            let day = |text: &str| read_date(text, &format, DatePart::Days);
            self.adopt(
                &self.unreadable(|text| day(text).is_some()),
                "a date",
                strays,
            );
            let days = Numbers::new(table.values(self.field).filter_map(day).collect());
            info!("{name}: dates of the form {format}");
            return Ok(Verdict::Use(Content::Date { format, days }));
        } else if 2 * odd.len() <= self.counts.len() {
            let example = table.cite(self.field, odd[0]);
            warn!("{name}: read as text, since {example} is not a number; see --missing");
        }
        Ok(match self.is_mostly_unique() {
            true => Verdict::Skip("an id or free text, whose values seldom repeat; see --category"),
            false => category,
        })
    }

    fn unreadable(&self, is_read: impl Fn(&str) -> bool) -> Vec<&str> {
        self.counts
            .keys()
            .copied()
            .filter(|text| !is_read(text))
            .collect()
    }

    /// A few rows, or a word or two among many different numbers, as in `unknown`.
    fn are_strays(&self, odd: &[&str]) -> bool {
        let odd_rows: usize = odd.iter().map(|text| self.counts[text]).sum();
        let are_few_rows = odd_rows as f64 <= (1.0 - MOSTLY) * self.rows() as f64;
        let are_few_words = self.counts.len() > 5 * odd.len() && !odd.iter().any(|t| has_digit(t));
        let has_digits = odd.iter().any(|text| has_digit(text));
        let are_typos = are_few_rows && (!has_digits || self.counts.len() > 10 * odd.len());
        odd.len() <= MAX_STRAY_SPELLINGS && (are_typos || are_few_words)
    }

    fn adopt(&self, odd: &[&str], what: &str, strays: &mut BTreeSet<String>) {
        for text in odd {
            if strays.insert(text.to_string()) {
                let (name, value) = (self.name(), self.table.cite(self.field, text));
                warn!("{name}: {value} is not {what}, so it counts as missing");
            }
        }
    }

    /// In a sample of a large table, even a few repeats mean many.
    fn is_mostly_unique(&self) -> bool {
        let share = if self.table.is_whole() { 0.5 } else { 0.9999 };
        self.counts.len() > 10 && self.counts.len() as f64 > share * self.rows() as f64
    }

    fn numbers_the_rows(&self, numbers: &Numbers, is_rising: bool) -> bool {
        let span = numbers.quantile(1.0) - numbers.quantile(0.0) + 1.0;
        let rows = self.table.sample.total_rows as f64;
        let counts_up = (span - rows).abs() <= 0.05 * rows || (is_rising && span <= 2.0 * rows);
        let is_named = name_words(self.name())
            .iter()
            .any(|word| ROW_WORDS.contains(&word.as_str()));
        numbers.are_whole() && numbers.distinct() == self.rows() && (counts_up || is_named)
    }

    /// Named like ids, padded with zeros, or long, scattered and repeated, as no measure would be.
    fn holds_ids(&self, numbers: &Numbers) -> bool {
        let is_named = is_named_like_ids(self.name());
        let is_padded =
            |text: &&str| matches!(text.as_bytes(), [b'0', b'0'..=b'9', _, ..]) && is_id(text);
        let (low, high, distinct) = (
            numbers.quantile(0.0),
            numbers.quantile(1.0),
            self.counts.len(),
        );
        let are_scattered = low >= 1e4
            && high - low > 100.0 * distinct as f64
            && !self.are_mostly_round()
            && self.rows() >= 5 * distinct;
        numbers.are_whole() && (is_named || are_scattered || self.counts.keys().any(is_padded))
    }

    /// As prices and salaries are.
    fn are_mostly_round(&self) -> bool {
        let round = self.counts.keys().filter(|text| text.ends_with(['0', '9']));
        2 * round.count() > self.counts.len()
    }

    fn date_format(&self, flags: &Corrections) -> Result<Option<String>> {
        let fits = |format: &&str| {
            let is_odd = |text: &&&str| read_date(text, format, DatePart::Days).is_none();
            let odd = self
                .counts
                .keys()
                .filter(is_odd)
                .take(MAX_STRAY_SPELLINGS + 1);
            let odd: Vec<&str> = odd.copied().collect();
            self.are_strays(&odd) && !odd.iter().any(|text| has_digit(text))
        };
        if let Some(format) = flags.date_format.as_deref().filter(fits) {
            return Ok(Some(format.into()));
        }
        let fitting: Vec<&str> = DATE_FORMATS.into_iter().filter(fits).collect();
        if let ([first, second, ..], Some(text)) = (&fitting[..], self.counts.keys().next()) {
            bail!(
                "{}: the dates, such as {}, may start with the day or the month; add --date_format {first} or --date_format {second}",
                self.name(),
                self.table.cite(self.field, text)
            );
        }
        Ok(fitting.first().map(|format| format.to_string()))
    }
}

fn has_digit(text: &str) -> bool {
    text.contains(|c: char| c.is_numeric())
}

fn is_id(text: &str) -> bool {
    read_id(text.as_bytes()).is_some()
}

pub fn is_named_like_ids(name: &str) -> bool {
    let words = name_words(name);
    words.last().is_some_and(|word| is_id_word(word))
        || words.first().is_some_and(|word| word == "id")
        || matches!(&words[..], [word] if OWNERS.contains(&word.as_str()))
}

fn is_id_word(word: &str) -> bool {
    ID_WORDS.contains(&word)
        || word
            .strip_suffix("id")
            .is_some_and(|owner| OWNERS.contains(&owner))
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
