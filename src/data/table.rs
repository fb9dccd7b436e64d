//! A text file opened as a table: its syntax, and a look at its first rows.

use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Result, ensure};

use super::csv::{CsvReader, Dialect};
use super::jsonl::{self, JsonReader, Keys};
use super::record::{Place, Record};
use super::unpack::{self, Bytes};
use crate::job::Format;

/// How much of a file is looked at to tell its layout.
const HEAD_BYTES: u64 = 1 << 20;
const HEAD_ROWS: usize = 200;

#[derive(Clone)]
pub(super) enum Syntax {
    Csv(Dialect),
    Json(Keys),
}

impl Syntax {
    pub fn json(columns: &[String]) -> Self {
        Self::Json(Keys::new(columns.iter().cloned().zip(0..).collect()))
    }

    pub fn reader(&self, input: Bytes, place: Place) -> TableReader {
        match self {
            Self::Csv(dialect) => {
                TableReader::Csv(Box::new(CsvReader::new(input, *dialect, place)))
            }
            Self::Json(keys) => TableReader::Json(JsonReader::new(input, keys.clone(), place)),
        }
    }
}

pub(super) enum TableReader {
    Csv(Box<CsvReader>),
    Json(JsonReader),
}

impl TableReader {
    /// False at the end.
    #[inline]
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        match self {
            Self::Csv(csv) => csv.read(record),
            Self::Json(json) => json.read(record),
        }
    }
}

/// One of a file's first rows.
pub(super) struct HeadRow {
    pub line: u64,
    pub cells: Vec<String>,
}

impl HeadRow {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

pub(super) struct Table {
    head: bytes::Bytes,
    rest: Bytes,
    /// Where the text starts in the file, if a reader can enter it in the middle.
    pub start: Option<u64>,
}

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        let mut text = unpack::text(path)?;
        let mut head = Vec::new();
        (&mut text.bytes).take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self {
            head: head.into(),
            rest: text.bytes,
            start: text.start,
        })
    }

    /// The keys of the first rows, if the file is JSON Lines.
    pub fn json_keys(&self, format: Option<Format>) -> Result<Option<Vec<String>>> {
        let mut marks = self.head.iter().filter(|byte| !byte.is_ascii_whitespace());
        let opening = [marks.next(), marks.next()];
        ensure!(
            opening != [Some(&b'['), Some(&b'{')],
            "it is one JSON list; write an object on each line, as `jq -c '.[]'` does"
        );
        // Not the first line alone, so that a stray one is reported as a bad row.
        let mut first_lines = self.head.split(|&byte| byte == b'\n').take(2);
        let opens_object = opening == [Some(&b'{'), Some(&b'"')]
            || first_lines
                .any(|line| line.starts_with(b"{\"") && line.trim_ascii().ends_with(b"}"));
        let is_json = format.map_or(opens_object, |format| format == Format::Jsonl);
        if !is_json {
            return Ok(None);
        }
        let keys = jsonl::keys_in(&self.head);
        ensure!(
            !keys.is_empty() || opening[0].is_none(),
            "its first lines hold no whole JSON object; write each on one line that ends in a line feed, as `jq -c .` does"
        );
        Ok(Some(keys))
    }

    /// The first rows that have any value, up to the first that cannot be read.
    pub fn head_rows(&self, dialect: Dialect) -> Vec<HeadRow> {
        let head = Box::new(Cursor::new(self.head.clone()));
        let mut reader = CsvReader::new(head, dialect, self.first_place());
        let (mut rows, mut record) = (Vec::new(), Record::default());
        while rows.len() < HEAD_ROWS && reader.read(&mut record).unwrap_or(false) {
            if !record.is_empty() {
                rows.push(HeadRow {
                    line: record.place.line,
                    cells: record.texts(),
                });
            }
        }
        rows
    }

    /// A reader that has passed the rows which start on or before `last_skipped_line`.
    pub fn rows_after(self, syntax: &Syntax, last_skipped_line: u64) -> Result<TableReader> {
        let place = self.first_place();
        let mut reader = syntax.reader(Box::new(Cursor::new(self.head).chain(self.rest)), place);
        let mut record = Record::default();
        while record.place.line < last_skipped_line && reader.read(&mut record)? {}
        Ok(reader)
    }

    fn first_place(&self) -> Place {
        Place {
            offset: self.start.unwrap_or(0),
            line: 1,
        }
    }
}
