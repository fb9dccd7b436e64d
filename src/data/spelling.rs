//! One text in several spellings: encodings, accents, letter case and `7.0` for `7`.

use std::borrow::Cow;

use encoding_rs::WINDOWS_1252;
use unicode_normalization::{UnicodeNormalization, is_nfc};

/// Only looked up, so its order reaches no result.
pub(super) type Numbering = hashbrown::HashMap<Box<[u8]>, u64, foldhash::fast::RandomState>;

/// Marks a loose spelling that several names share.
const AMBIGUOUS: u64 = u64::MAX;

/// UTF-8 as it is, and anything else as Windows-1252.
pub(super) fn decode(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => WINDOWS_1252.decode_without_bom_handling(bytes).0,
    }
}

/// Joins accents to their letters, which macOS keeps apart.
pub(super) fn compose(text: Cow<'_, str>) -> Cow<'_, str> {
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
pub(super) struct Names {
    pub exact: Numbering,
    loose: Numbering,
}

impl Names {
    pub fn new(names: &[String]) -> Self {
        let (mut exact, mut loosely) = (Numbering::default(), Numbering::default());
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

    /// Also true where several names fit.
    pub fn has(&self, name: &str) -> bool {
        self.entry(name.as_bytes()).is_some()
    }

    #[inline]
    fn entry(&self, name: &[u8]) -> Option<u64> {
        let loosely = || self.loose.get(loose(&decode(name)).as_bytes());
        self.exact.get(name).or_else(loosely).copied()
    }
}
