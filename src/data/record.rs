//! One row as its file has it, before any cell is understood.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::finder::show;
use super::spelling::{compose, decode};

/// A longer row is taken for a missing quote or a damaged header.
pub(super) const MAX_RECORD_BYTES: usize = 16 << 20;
pub(super) const MAX_COLUMNS: usize = 100_000;

/// Whether a spreadsheet would start its row of sums with this.
pub fn is_total(text: &[u8]) -> bool {
    const WORDS: [&str; 6] = ["total", "totals", "grand total", "sum", "summe", "gesamt"];
    let text = text.strip_suffix(b":").unwrap_or(text);
    WORDS
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
}

#[inline]
pub(super) fn push_integer(out: &mut Vec<u8>, integer: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

/// NaN is a missing value, and leaves no text.
pub(super) fn push_float(out: &mut Vec<u8>, float: impl ryu::Float + Into<f64>) {
    if !float.into().is_nan() {
        out.extend_from_slice(ryu::Buffer::new().format(float).as_bytes());
    }
}

/// Where a row starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    /// Among the unpacked bytes. In a Parquet file, among the rows.
    pub offset: u64,
    /// From 1. In a file without lines, the row's number.
    pub line: u64,
}

#[derive(Default)]
pub(super) struct Record {
    /// The fields' text. Reused, so it may go on past the last field.
    pub bytes: Vec<u8>,
    pub fields: Vec<Range<usize>>,
    pub place: Place,
    /// What the format found wrong with it.
    pub fault: Option<String>,
    /// Some field may have several items, with `ITEM_MARK` between them.
    pub has_lists: bool,
    /// Its format has no blank rows, so it is a row even if all its fields are empty.
    is_typed: bool,
}

impl Record {
    /// Nothing but delimiters, as spreadsheets leave behind.
    pub fn is_empty(&self) -> bool {
        !self.is_typed && self.fault.is_none() && self.fields.iter().all(|field| field.is_empty())
    }

    /// Starts a row of empty fields, for a format whose values are rendered as text.
    pub fn start_typed(&mut self, place: Place, width: usize) {
        self.bytes.clear();
        self.fields.clear();
        self.fields.resize(width, 0..0);
        (self.place, self.fault, self.has_lists, self.is_typed) = (place, None, false, true);
    }

    #[inline]
    pub fn set_field(&mut self, field: usize, text: &[u8]) {
        self.fields[field] = self.bytes.len()..self.bytes.len() + text.len();
        self.bytes.extend_from_slice(text);
    }

    pub fn finish_typed(&mut self) {
        if !self.bytes.is_ascii() {
            self.tidy();
        }
    }

    pub fn set_fields(&mut self, texts: impl Iterator<Item = impl AsRef<str>>) {
        self.bytes.clear();
        self.fields.clear();
        for text in texts {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(text.as_ref().as_bytes());
            self.fields.push(start..self.bytes.len());
        }
    }

    /// Makes the fields composed UTF-8. True if one was not UTF-8.
    pub fn tidy(&mut self) -> bool {
        let fields = || (0..self.fields.len()).map(|index| self.field(index));
        let is_tidy = |text| str::from_utf8(text).is_ok_and(unicode_normalization::is_nfc);
        if fields().all(|text| text.is_ascii() || is_tidy(text)) {
            return false;
        }
        let was_foreign = fields().any(|text| str::from_utf8(text).is_err());
        let texts: Vec<_> = fields()
            .map(|text| compose(decode(text)).into_owned())
            .collect();
        self.set_fields(texts.iter());
        was_foreign
    }

    pub fn wrong_width(&self, expected: usize) -> String {
        let line = show(self.texts().join(",").as_bytes());
        format!(
            "{line} has {} fields where {expected} belong",
            self.fields.len()
        )
    }

    pub fn field(&self, index: usize) -> &[u8] {
        &self.bytes[self.fields[index].clone()]
    }

    pub fn texts(&self) -> Vec<String> {
        let text = |index| String::from_utf8_lossy(self.field(index)).into_owned();
        (0..self.fields.len()).map(text).collect()
    }

    /// Depends on the row's number too, so that a sum of checksums notices rows that swap places.
    pub fn checksum(&self, row: u64) -> u32 {
        let mix = |(seed, end): (u64, usize), field: &Range<usize>| {
            (seed.rotate_left(7) ^ field.end as u64, end.max(field.end))
        };
        let (seed, end) = self.fields.iter().fold((row, 0), mix);
        xxh3_64_with_seed(&self.bytes[..end], seed) as u32
    }
}
