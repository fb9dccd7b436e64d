//! A file of text or TFRecord, whose rows follow each other: its syntax, and a look at its first rows.

use std::io::{Cursor, Read};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::csv::{CsvReader, Dialect, HeadRow};
use super::jsonl::JsonKeys;
use super::lines::Lines;
use super::record::{Keys, MAX_RECORD_BYTES, Position, RawRecord};
use super::tfrecord::{self, ExampleReader};
use super::{criteo, jsonl, libsvm};
use crate::data::source::{
    ByteReader, Decoding, FoundEncoding, decode_text, decompress, is_tfrecord_header,
};
use crate::job::Format;
use crate::storage::Input;

/// How much of a file is looked at to tell its format.
const HEAD_BYTES: u64 = 1 << 20;
/// It grows until it holds this many lines, or one record.
const HEAD_LINES: usize = 2;
pub const HEAD_ROWS: usize = 200;

#[derive(Clone)]
pub enum Syntax {
    Csv(Dialect),
    Json(Arc<JsonKeys>),
    Examples(Keys),
    Libsvm,
}

impl Syntax {
    /// `columns` are those of [`SequentialFile::detect_format`], or others for a format that has keys.
    /// `read` are those of the job.
    pub fn of(format: Format, columns: &[String], read: &[String]) -> Self {
        let keys = || Keys::new(columns.iter().cloned().zip(0..).collect());
        match format {
            Format::Tfrecord => Self::Examples(keys()),
            Format::Libsvm => Self::Libsvm,
            Format::Criteo => Self::Csv(Dialect::quoted(b'\t')),
            _ => Self::Json(JsonKeys::new(columns, read).into()),
        }
    }

    pub fn reader(&self, input: ByteReader, position: Position) -> SequentialReader {
        match self {
            Self::Csv(dialect) => {
                SequentialReader::Csv(Box::new(CsvReader::new(input, *dialect, position)))
            }
            Self::Json(keys) => SequentialReader::Json(Lines::new(input, position), keys.clone()),
            Self::Examples(keys) => {
                SequentialReader::Examples(ExampleReader::new(input, keys.clone(), position))
            }
            Self::Libsvm => SequentialReader::Libsvm(Lines::new(input, position)),
        }
    }
}

pub enum SequentialReader {
    Csv(Box<CsvReader>),
    Json(Lines, Arc<JsonKeys>),
    Examples(ExampleReader),
    Libsvm(Lines),
}

impl SequentialReader {
    /// False at the end.
    #[inline]
    pub fn read(&mut self, record: &mut RawRecord) -> Result<bool> {
        match self {
            Self::Csv(csv) => csv.read(record),
            Self::Json(lines, keys) => jsonl::read(lines, keys, record),
            Self::Examples(examples) => examples.read(record),
            Self::Libsvm(lines) => libsvm::read(lines, record),
        }
    }
}

pub struct SequentialFile {
    head: bytes::Bytes,
    rest: ByteReader,
    /// Where the text starts in the file, if a reader can seek in it.
    pub start: Option<u64>,
    pub encoding: FoundEncoding,
    /// See [`RawRecord::as_text`].
    pub as_text: bool,
}

impl SequentialFile {
    pub fn open(input: &Input, decoding: Decoding) -> Result<Self> {
        let (mut text, encoding) = (decompress(input)?, FoundEncoding::default());
        let first_record = tfrecord::first_record_bytes(&text.head);
        if first_record.is_none() {
            text = decode_text(text, decoding, &encoding)?;
        }
        let is_enough = |head: &[u8]| match first_record {
            Some(bytes) => head.len() as u64 >= bytes,
            None => memchr::memchr2_iter(b'\n', b'\r', head)
                .nth(2 * HEAD_LINES - 1)
                .is_some(),
        };
        let mut head = Vec::new();
        while (&mut text.bytes).take(HEAD_BYTES).read_to_end(&mut head)? > 0
            && !is_enough(&head)
            && head.len() <= HEAD_LINES * MAX_RECORD_BYTES
        {}
        Ok(Self {
            head: head.into(),
            rest: text.bytes,
            start: text.start.filter(|_| encoding.get().is_none()),
            encoding,
            as_text: false,
        })
    }

    /// The format and its columns, unless it is delimited text, whose header is yet to be found.
    pub fn detect_format(&self, format: Option<Format>) -> Result<Option<(Format, Vec<String>)>> {
        if is_tfrecord_header(&self.head) {
            let keys = tfrecord::keys_in(self.head.clone());
            return Ok(Some((Format::Tfrecord, keys)));
        }
        ensure!(
            self.head.is_empty()
                || !matches!(
                    format,
                    Some(Format::Parquet | Format::Xlsx | Format::Tfrecord)
                ),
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
        let keys = jsonl::keys_in(&self.head, self.as_text);
        ensure!(
            !keys.is_empty() || opening[0].is_none(),
            "its first lines hold no whole JSON object; write each on one line that ends in a line feed, as `jq -c .` does"
        );
        Ok(Some(keys))
    }

    /// The first rows that have any value, up to the first that cannot be read.
    pub fn head_rows(&self, dialect: Dialect) -> Vec<HeadRow> {
        let head = Box::new(Cursor::new(self.head.clone()));
        let mut reader = CsvReader::new(head, dialect, self.first_position());
        let (mut rows, mut record) = (Vec::new(), RawRecord::default());
        record.as_text = self.as_text;
        while rows.len() < HEAD_ROWS && reader.read(&mut record).unwrap_or(false) {
            if !record.is_empty() {
                rows.push(HeadRow {
                    line: record.position.line,
                    cells: record.texts(),
                });
            }
        }
        rows
    }

    /// A reader that has passed the rows which start on or before `last_skipped_line`.
    pub fn rows_after(self, syntax: &Syntax, last_skipped_line: u64) -> Result<SequentialReader> {
        let position = self.first_position();
        let mut reader = syntax.reader(Box::new(Cursor::new(self.head).chain(self.rest)), position);
        let mut record = RawRecord::default();
        while record.position.line < last_skipped_line && reader.read(&mut record)? {}
        Ok(reader)
    }

    fn first_position(&self) -> Position {
        Position {
            offset: self.start.unwrap_or(0),
            line: 1,
        }
    }
}
