//! One row as its file has it, before any cell is understood.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::value::{Datum, ITEM_MARK, Note, Notes, Span, append, compose, decode_cell, show};
use crate::job::Zone;

/// A longer row is taken for a missing quote or a damaged header.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
pub const MAX_COLUMNS: usize = 100_000;
/// A factor that spreads bits and loses none.
const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

/// Whether a spreadsheet would start its row of sums with this.
pub fn is_total(text: &[u8]) -> bool {
    const WORDS: [&str; 6] = ["total", "totals", "grand total", "sum", "summe", "gesamt"];
    let text = text.strip_suffix(b":").unwrap_or(text);
    WORDS
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
}

/// The field that each key fills. Other keys are passed over.
pub type Keys = Arc<BTreeMap<String, usize>>;

/// Where a row starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// Among the unpacked bytes. In a Parquet file, among the rows.
    pub offset: u64,
    /// From 1. In a file without lines, the row's number.
    pub line: u64,
}

/// A text format fills `fields`. A typed one leaves them empty, and fills `data`.
#[derive(Default)]
pub struct RawRecord {
    /// The fields' text. Reused, so it may go on past the last field.
    pub bytes: Vec<u8>,
    pub fields: Vec<Range<usize>>,
    pub(super) data: Vec<Datum>,
    /// What each [`Datum::List`] points at.
    pub(super) items: Vec<Datum>,
    /// They pile up until the reader clears them.
    pub notes: Notes,
    /// By field, the zone in which the file's writer showed its instants.
    pub(super) zones: BTreeMap<usize, Zone>,
    pub position: Position,
    /// What the format found wrong with it.
    pub error: Option<String>,
    /// Some field may have several items, with `ITEM_MARK` between them.
    pub(super) has_lists: bool,
    /// Its format has no blank rows, so it is a row even if it has no value.
    pub(super) is_never_blank: bool,
    /// The job has `"values": "text"`, under which JSON's numbers keep their spelling.
    pub(super) as_text: bool,
}

impl RawRecord {
    /// Nothing but delimiters, as spreadsheets leave behind, or an object without any value.
    pub fn is_empty(&self) -> bool {
        let is_blank = |field| match self.datum(field) {
            Datum::Text(span) | Datum::List(span) => span.range().is_empty(),
            other => other == Datum::Null,
        };
        !self.is_never_blank && self.error.is_none() && (0..self.fields.len()).all(is_blank)
    }

    pub(super) fn has_only_nulls(&self) -> bool {
        self.is_typed()
            && self.error.is_none()
            && self.data.iter().all(|&datum| datum == Datum::Null)
    }

    /// A decoder puts U+FFFD where the bytes are not in its encoding.
    pub(super) fn refuse_undecoded(&mut self) {
        const MARK: &str = "\u{fffd}";
        if memchr::memmem::find(&self.bytes, MARK.as_bytes()).is_some()
            && let Some(text) = self.texts().into_iter().find(|text| text.contains(MARK))
        {
            let text = show(text.as_bytes());
            self.error = Some(format!(
                "{text} is not in the file's encoding; see data.encoding"
            ));
        }
    }

    #[inline]
    pub fn is_typed(&self) -> bool {
        !self.data.is_empty()
    }

    /// Starts a row of nulls.
    #[inline]
    pub(super) fn start_typed(&mut self, position: Position, width: usize) {
        self.data.clear();
        self.restart_typed(position, width);
    }

    /// For a reader that fills the same fields in every row, so that the others stay null.
    #[inline]
    pub(super) fn restart_typed(&mut self, position: Position, width: usize) {
        self.bytes.clear();
        self.items.clear();
        self.fields.resize(width, 0..0);
        self.data.resize(width, Datum::Null);
        (self.position, self.error, self.is_never_blank) = (position, None, true);
    }

    /// Text of a typed format is tidied as that of a CSV file is. What is not UTF-8 is bytes.
    pub(super) fn add_text(&mut self, field: usize, raw: &[u8]) -> Datum {
        let trimmed = raw.trim_ascii();
        if trimmed.is_ascii() {
            return Datum::Text(append(&mut self.bytes, trimmed));
        }
        let Ok(text) = str::from_utf8(trimmed) else {
            return Datum::Bytes(append(&mut self.bytes, raw));
        };
        let composed = compose(text.into());
        if composed != text {
            self.notes.push((field, Note::Respelled(text.into())));
        }
        Datum::Text(append(&mut self.bytes, &*composed))
    }

    /// The list of the items from `first` on.
    pub(super) fn list_from(&self, first: usize) -> Datum {
        Datum::List(Span(first, self.items.len()))
    }

    #[inline]
    pub(super) fn set_field(&mut self, field: usize, text: &[u8]) {
        self.fields[field] = append(&mut self.bytes, text).range();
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

    /// Makes the fields composed UTF-8, or notes the error that one is not text.
    pub fn normalize(&mut self) {
        let fields = || (0..self.fields.len()).map(|index| self.field(index));
        let is_normal = |text| str::from_utf8(text).is_ok_and(unicode_normalization::is_nfc);
        if fields().all(|text| text.is_ascii() || is_normal(text)) {
            return;
        }
        let mut error = None;
        let mut text_of = |raw| match decode_cell(raw, self.as_text) {
            Ok(text) => compose(text).into_owned(),
            Err(problem) => {
                error = Some(problem);
                String::from_utf8_lossy(raw).into_owned()
            }
        };
        let texts = Vec::from_iter(fields().map(&mut text_of));
        self.error = error;
        for (field, text) in texts.iter().enumerate() {
            if let Ok(own) = str::from_utf8(self.field(field))
                && own != text
            {
                self.notes.push((field, Note::Respelled(own.into())));
            }
        }
        self.set_fields(texts.iter());
    }

    /// Says what is wrong, unless it is a sound row of this many fields.
    #[inline]
    pub fn check(&self, width: usize) -> Result<(), String> {
        match (&self.error, self.fields.len()) {
            (Some(error), _) => Err(error.clone()),
            (None, fields) if fields == width => Ok(()),
            (None, fields) => {
                let line = show(self.texts().join(",").as_bytes());
                Err(format!("{line} has {fields} fields where {width} belong"))
            }
        }
    }

    /// Only of a text format.
    pub(super) fn field(&self, index: usize) -> &[u8] {
        &self.bytes[self.fields[index].clone()]
    }

    #[inline(always)]
    pub fn datum(&self, field: usize) -> Datum {
        match self.data.get(field) {
            Some(&datum) => datum,
            None => Datum::Text(self.fields[field].clone().into()),
        }
    }

    /// The field's items, or else the field itself.
    fn each(&self, field: usize) -> Vec<Datum> {
        match self.datum(field) {
            Datum::List(items) => self.items[items.range()].to_vec(),
            one => vec![one],
        }
    }

    /// The field as a CSV file would have it, with `ITEM_MARK` between the items of a list.
    pub fn text(&self, field: usize) -> String {
        let texts = self
            .each(field)
            .into_iter()
            .map(|item| item.text(&self.bytes));
        Vec::from_iter(texts).join(char::from(ITEM_MARK).encode_utf8(&mut [0]))
    }

    /// The same, but an instant is in its column's zone, and has its offset.
    pub fn text_with_zone(&self, field: usize) -> String {
        match self.datum(field) {
            Datum::Time(moment) if moment.has_zone => {
                moment.with_offset(self.zones.get(&field).copied().unwrap_or_default())
            }
            _ => self.text(field),
        }
    }

    /// Whether that text has a decimal point, whatever mark the file's text uses.
    pub fn has_floats(&self, field: usize) -> bool {
        let is_float = |item| matches!(item, Datum::Float(_) | Datum::Single(_) | Datum::Digits(_));
        self.is_typed() && self.each(field).into_iter().any(is_float)
    }

    pub fn texts(&self) -> Vec<String> {
        (0..self.fields.len())
            .map(|field| self.text(field))
            .collect()
    }

    /// Depends on the row's number too, so that a sum of checksums notices rows that swap places.
    pub fn checksum(&self, row: u64) -> u32 {
        if self.is_typed() {
            let mix =
                |seed: u64, datum: &Datum| (seed.rotate_left(23) ^ datum.bits()).wrapping_mul(ODD);
            let seed = self.data.iter().chain(&self.items).fold(row, mix);
            return xxh3_64_with_seed(&self.bytes, seed) as u32;
        }
        let mix = |(seed, end): (u64, usize), field: &Range<usize>| {
            (seed.rotate_left(7) ^ field.end as u64, end.max(field.end))
        };
        let (seed, end) = self.fields.iter().fold((row, 0), mix);
        xxh3_64_with_seed(&self.bytes[..end], seed) as u32
    }
}
