//! CSV and TSV records, each with the line and the offset at which it starts.

use std::io::Read;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use csv_core::ReadRecordResult;

use super::record::{MAX_COLUMNS, MAX_RECORD_BYTES, Position, RawRecord, is_total};
use super::value::trimmed;
use crate::data::source::ByteReader;

/// Reads start small, for tiny files and single blocks, and double up to the larger size.
const READ_BYTES: Range<usize> = 8 << 10..256 << 10;
/// Those that are recognised, besides a blank.
pub const DELIMITERS: [u8; 4] = *b",;\t|";
const EACH_BYTE: u64 = u64::from_ne_bytes([1; 8]);
const TOP_BITS: u64 = EACH_BYTE << 7;
/// A factor that moves the top bits of a word's bytes into its top byte.
const GATHER_TOP_BITS: u64 = 0x0002_0408_1020_4081;
const QUOTE_ADVICE: &str = "close it, or set data.quotes to false if quotes are ordinary text";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    pub quotes: bool,
    pub comment: Option<u8>,
}

impl Dialect {
    pub fn quoted(delimiter: u8) -> Self {
        Self {
            delimiter,
            quotes: true,
            comment: None,
        }
    }
}

/// One of a file's first rows.
pub struct HeadRow {
    pub line: u64,
    pub cells: Vec<String>,
}

impl HeadRow {
    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

pub struct CsvReader {
    /// A blank line is then a record of one empty field.
    pub keeps_blank_lines: bool,
    input: ByteReader,
    dialect: Dialect,
    core: csv_core::Reader,
    buffer: Vec<u8>,
    /// The first byte of `buffer` that no record has taken, and its position in the file.
    at: usize,
    position: Position,
    after_carriage_return: bool,
    read_bytes: usize,
    ended: bool,
    ends: Vec<usize>,
}

impl CsvReader {
    pub fn new(input: ByteReader, dialect: Dialect, position: Position) -> Self {
        let mut core = csv_core::ReaderBuilder::new();
        core.delimiter(dialect.delimiter).quoting(dialect.quotes);
        Self {
            keeps_blank_lines: false,
            input,
            dialect,
            core: core.build(),
            buffer: Vec::new(),
            at: 0,
            position,
            after_carriage_return: false,
            read_bytes: READ_BYTES.start,
            ended: false,
            ends: Vec::new(),
        }
    }

    /// Reads the next record, with the blanks around its fields removed. False at the end.
    pub fn read(&mut self, record: &mut RawRecord) -> Result<bool> {
        if !self.skip_to_record()? {
            return Ok(false);
        }
        record.position = self.position;
        let is_ascii = match self.plain_line()? {
            Some(length) => self.read_plain(length, record)?,
            None => self.read_quoted(record)?,
        };
        record.error = None;
        if !is_ascii {
            record.normalize();
        }
        let is_sums = is_total(record.field(0))
            && record.fields.iter().any(Range::is_empty)
            && !self.skip_to_record()?;
        if is_sums {
            record.error = Some("the last row holds totals, not data".into());
        }
        Ok(true)
    }

    /// The length of the next line, unless it has a quote or is too long.
    fn plain_line(&mut self) -> Result<Option<usize>> {
        let quote = if self.dialect.quotes { b'"' } else { b'\n' };
        let mut searched = 0;
        loop {
            let rest = &self.buffer[self.at..];
            if let Some(found) = memchr::memchr3(b'\n', b'\r', quote, &rest[searched..]) {
                let length = searched + found;
                return Ok((rest[length] != b'"' && length <= MAX_RECORD_BYTES).then_some(length));
            }
            searched = rest.len();
            if searched > MAX_RECORD_BYTES || !self.fill()? {
                return Ok(None);
            }
        }
    }

    /// Finds the delimiters 64 bytes at a time. True if the line is ASCII.
    fn read_plain(&mut self, length: usize, record: &mut RawRecord) -> Result<bool> {
        let line = &self.buffer[self.at..self.at + length];
        let delimiter = self.dialect.delimiter;
        record.bytes.clear();
        record.bytes.extend_from_slice(line);
        let padding = b'x' + u8::from(delimiter == b'x');
        record.bytes.resize(length.next_multiple_of(64), padding);
        record.fields.clear();
        let (mut start, mut all_bits, mut blanks) = (0, 0, 0);
        let (words, _) = record.bytes.as_chunks();
        for (words, at) in words.as_chunks::<8>().0.iter().zip((0..).step_by(64)) {
            let mut marks = 0u64;
            for (index, word) in words
                .iter()
                .map(|word| u64::from_le_bytes(*word))
                .enumerate()
            {
                let found = bytes_below(word ^ (EACH_BYTE * u64::from(delimiter)), 1);
                all_bits |= word;
                blanks |= bytes_below(word, b' ' + 1) & !found;
                marks |= found.wrapping_mul(GATHER_TOP_BITS) >> 56 << (8 * index);
            }
            record.fields.extend((0..marks.count_ones()).map(|_| {
                let end = at + marks.trailing_zeros() as usize;
                marks &= marks - 1;
                std::mem::replace(&mut start, end + 1)..end
            }));
        }
        record.fields.push(start..length);
        self.check_width(record.fields.len())?;
        if blanks != 0 {
            for field in &mut record.fields {
                *field = trimmed(&record.bytes, field.clone());
            }
        }
        self.after_carriage_return = self.buffer[self.at + length] == b'\r';
        self.position.line += 1;
        self.advance(length + 1);
        Ok(all_bits & TOP_BITS == 0)
    }

    fn check_width(&self, fields: usize) -> Result<()> {
        ensure!(
            fields <= MAX_COLUMNS,
            "line {} has more than {MAX_COLUMNS} fields; check the line breaks, or drop columns",
            self.position.line
        );
        Ok(())
    }

    /// True if the row is ASCII.
    fn read_quoted(&mut self, record: &mut RawRecord) -> Result<bool> {
        let (line, lines_before) = (self.position.line, self.core.line());
        let (mut taken, mut written, mut fields) = (0, 0, 0);
        loop {
            ensure!(
                taken <= MAX_RECORD_BYTES,
                "line {line} starts a row longer than {} MiB; if a quote is open there, {QUOTE_ADVICE}",
                MAX_RECORD_BYTES >> 20
            );
            if self.at + taken == self.buffer.len() && !self.fill()? {
                bail!("line {line} opens a quote that never closes; {QUOTE_ADVICE}");
            }
            let (result, bytes_in, bytes_out, ends) = self.core.read_record(
                &self.buffer[self.at + taken..],
                &mut record.bytes[written..],
                &mut self.ends[fields..],
            );
            taken += bytes_in;
            written += bytes_out;
            fields += ends;
            self.check_width(fields)?;
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::OutputFull => record.bytes.resize(2 * written + 256, 0),
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * fields + 32, 0),
                ReadRecordResult::Record | ReadRecordResult::End => break,
            }
        }
        let raw = &self.buffer[self.at..self.at + taken];
        self.after_carriage_return = raw.ends_with(b"\r");
        let lines = self.core.line() - lines_before + u64::from(self.after_carriage_return);
        ensure!(
            lines <= 1 || quotes_enclose_fields(raw, self.dialect.delimiter),
            "line {line} has a stray quote that would swallow the rows up to line {}; {QUOTE_ADVICE}",
            line + lines - 1
        );
        let is_ascii = raw.is_ascii();
        self.position.line += lines;
        self.advance(taken);
        self.cut_fields(record, fields);
        Ok(is_ascii)
    }

    fn cut_fields(&self, record: &mut RawRecord, count: usize) {
        record.fields.clear();
        let mut start = 0;
        for &end in &self.ends[..count] {
            let padded = &record.bytes[start..end];
            let blanks = padded.len() - padded.trim_ascii_start().len();
            let text = padded.trim_ascii();
            let mut field = start + blanks..start + blanks + text.len();
            // The parser does not take a quote after a blank for one, as in `a, "b"`.
            if blanks > 0 && self.dialect.quotes && matches!(text, [b'"', .., b'"']) {
                field = field.start + 1..field.end - 1;
            }
            record.fields.push(field);
            start = end;
        }
    }

    /// Passes over blank lines and comments here, so that a record's position is its own.
    fn skip_to_record(&mut self) -> Result<bool> {
        let mut in_comment = false;
        while self.at < self.buffer.len() || self.fill()? {
            let byte = self.buffer[self.at];
            match byte {
                b'\n' | b'\r' => {
                    let ends_line = byte == b'\r' || !self.after_carriage_return;
                    let is_in_file = !self.ended || self.at + 1 < self.buffer.len();
                    if self.keeps_blank_lines && ends_line && is_in_file && !in_comment {
                        return Ok(true);
                    }
                    self.position.line += u64::from(ends_line);
                    in_comment = false;
                }
                _ if in_comment || Some(byte) == self.dialect.comment => in_comment = true,
                _ => return Ok(true),
            }
            self.after_carriage_return = byte == b'\r';
            self.advance(1);
        }
        Ok(false)
    }

    fn advance(&mut self, bytes: usize) {
        self.at += bytes;
        self.position.offset += bytes as u64;
    }

    /// Adds to the buffer, keeping the record in progress. False when nothing is left.
    fn fill(&mut self) -> Result<bool> {
        if self.ended {
            return Ok(false);
        }
        self.buffer.drain(..self.at);
        self.at = 0;
        self.buffer.reserve(self.read_bytes);
        let mut chunk = (&mut self.input).take(self.read_bytes as u64);
        if chunk.read_to_end(&mut self.buffer)? < self.read_bytes {
            // This ends the last row, unless it has an open quote.
            self.buffer.push(b'\n');
            self.ended = true;
        }
        self.read_bytes = (2 * self.read_bytes).min(READ_BYTES.end);
        Ok(true)
    }
}

/// The top bit of each byte that is below `limit`, which is 1 to 128.
#[inline]
fn bytes_below(word: u64, limit: u8) -> u64 {
    !(((word & !TOP_BITS) + EACH_BYTE * u64::from(128 - limit)) | word) & TOP_BITS
}

/// Whether every quote opens or closes a whole field, or is doubled. The parser is more lenient,
/// and would join all the rows between two stray quotes into one.
fn quotes_enclose_fields(raw: &[u8], delimiter: u8) -> bool {
    let outside = raw.split(|&byte| byte == b'"').step_by(2).skip(1);
    outside
        .filter_map(|text| text.trim_ascii_end().first())
        .all(|&next| next == delimiter)
}
