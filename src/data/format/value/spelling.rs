//! One text in several spellings: accents, letter case and `7.0` for `7`.
//! Also how a message spells it.

use std::borrow::Cow;

use encoding_rs::WINDOWS_1252;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::list::ITEM_MARK;

/// Only looked up, so its order reaches no result.
pub type TextMap = hashbrown::HashMap<Box<[u8]>, u64, foldhash::fast::RandomState>;

/// Longer values are cut short in messages.
const MAX_SHOWN_CHARS: usize = 60;
/// Marks a loose spelling that several names share.
const AMBIGUOUS: u64 = u64::MAX;

/// Text has been made UTF-8 by now, but under `"values": "text"`, where each cell is read by itself.
pub fn decode_cell(bytes: &[u8], as_text: bool) -> Result<Cow<'_, str>, String> {
    match str::from_utf8(bytes) {
        Ok(text) => Ok(text.into()),
        Err(_) if as_text => Ok(WINDOWS_1252.decode_without_bom_handling(bytes).0),
        Err(_) => Err(format!(
            "{} is not UTF-8, unlike the text around it; save the whole file in one encoding",
            show(bytes)
        )),
    }
}

/// Joins accents to their letters, which macOS keeps apart.
pub fn compose(text: Cow<'_, str>) -> Cow<'_, str> {
    if is_nfc(&text) {
        text
    } else {
        text.nfc().collect::<String>().into()
    }
}

/// What is left of a name without its letter case, extra blanks, a final `.` or `.0`, and a number's `+`.
pub fn loose(name: &str) -> String {
    let words: Vec<&str> = name.split_whitespace().collect();
    let mut name = compose(words.join(" ").into()).to_lowercase();
    if let Some((whole, fraction)) = name.rsplit_once('.')
        && fraction.bytes().all(|digit| digit == b'0')
        && (fraction.is_empty() || whole.parse::<i64>().is_ok())
    {
        name.truncate(whole.len());
    }
    if name.starts_with('+') && name.parse::<f64>().is_ok() {
        name.remove(0);
    }
    name
}

/// Finds a name's position by its exact spelling, or else by a [`loose`] one that fits no other.
pub struct NameIndex {
    pub exact: TextMap,
    loose: TextMap,
}

impl NameIndex {
    pub fn new(names: &[String]) -> Self {
        let (mut exact, mut loosely) = (TextMap::default(), TextMap::default());
        for (name, position) in names.iter().zip(0..) {
            for (map, key) in [(&mut exact, name), (&mut loosely, &loose(name))] {
                let entry = map.entry(key.as_bytes().into());
                entry.and_modify(|at| *at = AMBIGUOUS).or_insert(position);
            }
        }
        Self {
            exact,
            loose: loosely,
        }
    }

    #[inline]
    pub fn find(&self, name: &[u8]) -> Option<u64> {
        self.entry(name).filter(|&at| at != AMBIGUOUS)
    }

    /// The one name that differs from it at most in spelling.
    pub fn find_loosely(&self, name: &str) -> Option<u64> {
        let found = self.loose.get(loose(name).as_bytes());
        found.copied().filter(|&at| at != AMBIGUOUS)
    }

    /// Also true where several names fit.
    pub fn has(&self, name: &str) -> bool {
        self.entry(name.as_bytes()).is_some()
    }

    #[inline]
    fn entry(&self, name: &[u8]) -> Option<u64> {
        let loosely = || {
            self.loose
                .get(loose(&String::from_utf8_lossy(name)).as_bytes())
        };
        self.exact.get(name).or_else(loosely).copied()
    }
}

pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A value in quotes, safe to print.
pub fn show(text: &[u8]) -> String {
    format!("{:?}", shorten(&printable(text)))
}

/// A cell's text, with `|` between the items of a list.
pub fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::from(ITEM_MARK), "|")
}
