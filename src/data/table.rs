//! A stream of text or of records opened as a table: its syntax, and a look at its first rows.

use std::io::{Cursor, Read};

use anyhow::{Result, ensure};

use super::csv::{CsvReader, Dialect};
use super::jsonl::{self, Keys};
use super::lines::Lines;
use super::record::{Place, Record};
use super::tfrecord::{self, ExampleReader};
use super::unpack::{self, Bytes};
use super::{criteo, libsvm};
use crate::job::Format;
use crate::storage::Input;

/// How much of a file is looked at to tell its layout.
const HEAD_BYTES: u64 = 1 << 20;
const HEAD_ROWS: usize = 200;

#[derive(Clone)]
pub(super) enum Syntax {
    Csv(Dialect),
    Json(Keys),
    Examples(Keys),
    Libsvm,
}

impl Syntax {
    /// `columns` are those of [`Table::described`], or others for a format that has keys.
    pub fn of(format: Format, columns: &[String]) -> Self {
        let keys = || Keys::new(columns.iter().cloned().zip(0..).collect());
        match format {
            Format::Tfrecord => Self::Examples(keys()),
            Format::Libsvm => Self::Libsvm,
            Format::Criteo => Self::Csv(Dialect::quoted(b'\t')),
            _ => Self::Json(keys()),
        }
    }

    pub fn reader(&self, input: Bytes, place: Place) -> TableReader {
        match self {
            Self::Csv(dialect) => {
                TableReader::Csv(Box::new(CsvReader::new(input, *dialect, place)))
            }
            Self::Json(keys) => TableReader::Json(Lines::new(input, place), keys.clone()),
            Self::Examples(keys) => {
                TableReader::Examples(ExampleReader::new(input, keys.clone(), place))
            }
            Self::Libsvm => TableReader::Libsvm(Lines::new(input, place)),
        }
    }
}

pub(super) enum TableReader {
    Csv(Box<CsvReader>),
    Json(Lines, Keys),
    Examples(ExampleReader),
    Libsvm(Lines),
}

impl TableReader {
    /// False at the end.
    #[inline]
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        match self {
            Self::Csv(csv) => csv.read(record),
            Self::Json(lines, keys) => jsonl::read(lines, keys, record),
            Self::Examples(examples) => examples.read(record),
            Self::Libsvm(lines) => libsvm::read(lines, record),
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
    pub fn open(input: &Input) -> Result<Self> {
        let mut text = unpack::binary(input)?;
        if !tfrecord::starts_a_record(&text.head) {
            text = unpack::text(text)?;
        }
        let mut head = Vec::new();
        (&mut text.bytes).take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self {
            head: head.into(),
            rest: text.bytes,
            start: text.start,
        })
    }

    /// The format and its columns, unless it is delimited text, whose header is yet to be found.
    pub fn described(&self, format: Option<Format>) -> Result<Option<(Format, Vec<String>)>> {
        if tfrecord::starts_a_record(&self.head) {
            return Ok(Some((
                Format::Tfrecord,
                tfrecord::keys_in(self.head.clone()),
            )));
        }
        ensure!(
            self.head.is_empty() || !matches!(format, Some(Format::Parquet | Format::Tfrecord)),
            "it is text, which is not what data.format says; remove that key"
        );
        if let Some(keys) = self.json_keys(format)? {
            return Ok(Some((Format::Jsonl, keys)));
        }
        Ok(match format {
            None | Some(Format::Libsvm) if format.is_some() || libsvm::is_libsvm(&self.head) => {
                Some((Format::Libsvm, libsvm::COLUMNS.map(String::from).into()))
            }
            None | Some(Format::Criteo) => {
                let columns =
                    criteo::columns(&self.head_rows(Dialect::quoted(b'\t')), format.is_some());
                columns.map(|columns| (Format::Criteo, columns))
            }
            _ => None,
        })
    }

    /// The keys of the first rows, if the file is JSON Lines.
    fn json_keys(&self, format: Option<Format>) -> Result<Option<Vec<String>>> {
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
