//! A file's rows in order, whatever its format, each either parsed or found bad.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::folder::FolderReader;
use super::header;
use super::idx::IdxReader;
use super::layout::Layout;
use super::parquet::{ParquetFile, ParquetReader};
use super::parser::{Labels, ParsedRow, Parser};
use super::record::{Position, RawRecord};
use super::sequential::{SequentialFile, SequentialReader, Syntax};
use super::workbook::Sheet;
use crate::data::images::{ImageCache, ImageChecks, NO_HASH};
use crate::data::source::{DataFile, FoundEncoding, data_of, image_path, open_file, reads_idx};
use crate::job::{DecimalMark, Format, Job};
use crate::storage::is_remote;

/// How many images are decoded side by side.
const CHECKED_AT_ONCE: usize = 1024;

pub enum RowStatus {
    /// The reader's `record` and `parsed` hold it.
    Good,
    /// The file, the line and what is wrong there.
    Bad(String),
    /// Nothing but delimiters, as spreadsheets leave behind.
    Empty,
    End,
}

enum FormatReader {
    Sequential(SequentialReader),
    Idx(Box<IdxReader>),
    Parquet(ParquetReader),
    Sheet(Sheet),
    Folder(FolderReader),
}

/// What it takes to start reading in the middle of a file.
#[derive(Clone)]
pub struct SeekPoint {
    path: PathBuf,
    /// `None` for Parquet.
    syntax: Option<Syntax>,
    /// The first row of each of its row groups.
    groups: Arc<[u64]>,
    parser: Arc<Parser>,
}

impl SeekPoint {
    /// Whether a reader that starts at `next` spares the bytes before `previous`. One that starts in
    /// the middle of a row group fetches its earlier pages too.
    pub fn may_cut(&self, previous: Position, next: Position) -> bool {
        let group = |at: Position| self.groups.partition_point(|&first| first <= at.offset);
        self.syntax.is_some() || group(previous) != group(next)
    }

    /// Whether seeking costs about as little as reading on does.
    pub fn is_cheap(&self) -> bool {
        self.syntax.is_some() && !is_remote(&self.path)
    }
}

pub struct RowReader {
    pub path: PathBuf,
    pub record: RawRecord,
    pub parsed: ParsedRow,
    /// The file's good rows so far, with the latest.
    pub good_rows: u64,
    /// `None` for a file that can only be read from its start.
    pub seek_point: Option<SeekPoint>,
    format: FormatReader,
    parser: Arc<Parser>,
    /// The names of the file's fields. Empty after [`Self::seek`].
    pub columns: Vec<String>,
    /// Without them, an image is not known to be broken until its batch is made.
    pub checks: Option<ImageChecks>,
    pub encoding: FoundEncoding,
    pub is_between_commas: bool,
    image_field: Option<usize>,
    images_read: usize,
    /// The record's bytes before the parser added keys.
    record_bytes: usize,
    keeps_empty_rows: bool,
}

/// The name under which a format without columns gives its label, if that is wanted.
fn label_column<'a>(job: &'a Job, labels: Labels) -> Result<Option<&'a str>> {
    let label = data_of(job)?.label.as_ref();
    Ok(label
        .filter(|_| matches!(labels, Labels::Read(_)))
        .map(|label| &*label.column))
}

impl RowReader {
    pub fn open(job: &Job, file: &DataFile, labels: Labels) -> Result<Self> {
        let path = &file.path;
        let reader = match (&file.images, job.image_feature()) {
            (Some(images), Some(feature)) => {
                let label = label_column(job, labels)?;
                let (column, is_predicting) =
                    (&feature.sources()[0], matches!(labels, Labels::Ignored));
                let folder = FolderReader::new(file, images.clone(), column, label, is_predicting);
                let columns = folder.columns.clone();
                let parser = Parser::new(job, &columns, labels, DecimalMark::Point);
                parser.map(|parser| Self::new(path, FormatReader::Folder(folder), parser, columns))
            }
            _ if reads_idx(job) => Self::open_idx(job, path, labels),
            _ => Self::open_columns(job, file, labels),
        };
        reader.with_context(|| path.display().to_string())
    }

    /// Like [`Self::open`], but decodes the rows' images first, so that a broken one is a bad row.
    pub fn open_checked(
        job: &Job,
        file: &DataFile,
        labels: Labels,
        image_cache: Option<&ImageCache>,
    ) -> Result<Self> {
        let mut reader = Self::open(job, file, labels)?;
        let Some(image_cache) = image_cache else {
            return Ok(reader);
        };
        let (mut checks, mut paths, mut has_ended) = (ImageChecks::default(), Vec::new(), false);
        while !has_ended {
            match reader.next_row()? {
                RowStatus::Good => paths.push(reader.parsed.image.0.clone()),
                RowStatus::Bad(_) | RowStatus::Empty => {}
                RowStatus::End => has_ended = true,
            }
            if has_ended || paths.len() == CHECKED_AT_ONCE {
                image_cache.check(&std::mem::take(&mut paths), &mut checks)?;
            }
        }
        Ok(Self {
            checks: Some(checks),
            ..Self::open(job, file, labels)?
        })
    }

    pub fn seek(point: &SeekPoint, position: Position) -> Result<Self> {
        let (path, offset) = (&point.path, position.offset);
        let open = || -> Result<FormatReader> {
            let input = open_file(path)?;
            if let Some(syntax) = &point.syntax {
                let reader = syntax.reader(Box::new(input.stream(offset)), position);
                return Ok(FormatReader::Sequential(reader));
            }
            let file = ParquetFile::open(&input, path)?.context("it is no longer Parquet")?;
            let reader = ParquetReader::new(file, point.parser.fields(), offset);
            Ok(FormatReader::Parquet(reader))
        };
        let format = open().with_context(|| path.display().to_string())?;
        Ok(Self::new(path, format, point.parser.clone(), Vec::new()))
    }

    /// An image's check is found by counting rows from the first, so images allow no seeking.
    fn with_seek_point(mut self, syntax: Option<Syntax>, groups: Arc<[u64]>) -> Self {
        self.seek_point = self.image_field.is_none().then(|| SeekPoint {
            path: self.path.clone(),
            syntax,
            groups,
            parser: self.parser.clone(),
        });
        self
    }

    fn new(path: &Path, format: FormatReader, parser: Arc<Parser>, columns: Vec<String>) -> Self {
        Self {
            path: path.to_owned(),
            record: RawRecord {
                as_text: parser.as_text,
                ..RawRecord::default()
            },
            parsed: ParsedRow::default(),
            good_rows: 0,
            seek_point: None,
            image_field: parser.image_field(),
            format,
            parser,
            columns,
            checks: None,
            encoding: FoundEncoding::default(),
            is_between_commas: false,
            images_read: 0,
            record_bytes: 0,
            keeps_empty_rows: false,
        }
    }

    fn open_idx(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let label = label_column(job, labels)?;
        let mut columns = job.features[0].sources().to_vec();
        columns.extend(label.map(String::from));
        let format = FormatReader::Idx(Box::new(IdxReader::open(path, label.is_some())?));
        let parser = Parser::new(job, &columns, labels, DecimalMark::Point)?;
        Ok(Self::new(path, format, parser, Vec::new()))
    }

    fn open_columns(job: &Job, file: &DataFile, labels: Labels) -> Result<Self> {
        let (path, data) = (&file.path, data_of(job)?);
        let input = open_file(path)?;
        if let Some(file) = ParquetFile::open(&input, path)? {
            let columns = file.names.clone();
            let parser = Parser::new(job, &columns, labels, data.decimal.unwrap_or_default())?;
            let groups = file.groups.iter().map(|rows| rows.start).collect();
            let format = FormatReader::Parquet(ParquetReader::new(file, parser.fields(), 0));
            return Ok(Self::new(path, format, parser, columns).with_seek_point(None, groups));
        }
        let hints = header::hints(job, data, file, labels);
        let parser_for = |layout: &Layout| {
            let columns = header::columns(job, data, layout, path, labels);
            let decimal = header::decimal_mark(job, data, file, layout, &columns);
            let parser = match layout.format {
                Some(Format::Jsonl) if file.may_have_points => {
                    Parser::of_new_json(job, &columns, labels)
                }
                _ => Parser::new(job, &columns, labels, decimal),
            };
            match parser {
                Err(error) if layout.format.is_none() && layout.found == 0 => bail!(
                    "{error}. If the file has no header line, name its columns in data.columns; if its fields were not told apart, set data.delimiter"
                ),
                parser => Ok((parser?, columns)),
            }
        };
        if let Some((mut sheet, layout)) = Sheet::open(&input, path, &hints)? {
            let (parser, columns) = parser_for(&layout)?;
            sheet.used = parser.fields().collect();
            return Ok(Self::new(path, FormatReader::Sheet(sheet), parser, columns));
        }
        let mut table = SequentialFile::open(&input, hints.decoding)?;
        table.as_text = data.reads_as_text();
        let (mut syntax, layout) = Layout::of_file(&table, &hints)?;
        let (parser, columns) = parser_for(&layout)?;
        if let Some(format) = layout.format {
            syntax = Syntax::of(format, &columns, &header::every_column(job, data));
        }
        let can_seek = table.start.is_some() && file.encoding.is_none();
        let encoding = table.encoding.clone();
        let format = FormatReader::Sequential(table.rows_after(&syntax, layout.last_line)?);
        let reader = Self {
            encoding,
            is_between_commas: layout.delimiter == Some(',')
                || layout.format == Some(Format::Jsonl),
            ..Self::new(path, format, parser, columns)
        };
        Ok(match can_seek {
            true => reader.with_seek_point(Some(syntax), Arc::default()),
            false => reader,
        })
    }

    /// The shape of the file's images, if it has any.
    pub fn image_shape(&self) -> &[usize] {
        match &self.format {
            FormatReader::Idx(idx) => &idx.shape,
            _ => &[],
        }
    }

    /// Makes the records hold these fields, which the job may have no use for. Before the first row only.
    pub fn also_read(&mut self, fields: &[usize]) {
        match &mut self.format {
            FormatReader::Parquet(parquet) => parquet.used.extend(fields),
            FormatReader::Sheet(sheet) => sheet.used.extend(fields),
            _ => {}
        }
    }

    /// The field behind each of a row's values.
    pub fn field_of_each_value(&self) -> impl Iterator<Item = usize> {
        self.parser.field_of_each_value()
    }

    /// A label of the latest row, as the file spells it.
    pub fn label_text(&self, index: usize) -> String {
        self.parser.label_text(index, &self.record)
    }

    /// Makes a row without any value a row of missing values. Where a table has one column, a
    /// blank line is such a row.
    pub fn keep_empty_rows(&mut self) {
        self.keeps_empty_rows = true;
        match &mut self.format {
            FormatReader::Sequential(SequentialReader::Csv(csv)) => {
                csv.keeps_blank_lines = self.columns.len() == 1
            }
            FormatReader::Sheet(sheet) => sheet.keeps_empty_rows = true,
            _ => {}
        }
    }

    /// The file and the line of the latest row.
    pub fn location(&self) -> String {
        self.location_of(self.record.position.line)
    }

    pub fn location_of(&self, line: u64) -> String {
        let unit = match self.format {
            FormatReader::Sequential(SequentialReader::Examples(_)) => "record",
            FormatReader::Sequential(_) => "line",
            FormatReader::Parquet(_) | FormatReader::Sheet(_) => "row",
            FormatReader::Folder(_) | FormatReader::Idx(_) => "image",
        };
        format!("{}, {unit} {line}", self.path.display())
    }

    pub fn next_row(&mut self) -> Result<RowStatus> {
        self.record.bytes.truncate(self.record_bytes);
        self.record.notes.clear();
        let has_record = match &mut self.format {
            FormatReader::Sequential(table) => table.read(&mut self.record),
            FormatReader::Idx(idx) => idx.read(&mut self.record),
            FormatReader::Folder(folder) => Ok(folder.read(&mut self.record)),
            FormatReader::Parquet(parquet) => parquet.read(&mut self.record),
            FormatReader::Sheet(sheet) => Ok(sheet.read(&mut self.record)),
        };
        self.record_bytes = self.record.bytes.len();
        if !has_record.with_context(|| self.path.display().to_string())? {
            return Ok(RowStatus::End);
        }
        if self.encoding.get().is_some() && !self.parser.as_text {
            self.record.refuse_undecoded();
        }
        if self.record.is_empty() || (!self.keeps_empty_rows && self.record.has_only_nulls()) {
            let width = self.columns.len();
            let is_blank_line = self.record.fields.len() == 1 && width > 1;
            if is_blank_line || !self.keeps_empty_rows {
                return Ok(RowStatus::Empty);
            }
            self.record.fields.resize(width, 0..0);
        }
        let parsed = self.parser.parse(&mut self.record, &mut self.parsed);
        Ok(match parsed.and_then(|()| self.find_image()) {
            Ok(()) => {
                self.good_rows += 1;
                RowStatus::Good
            }
            Err(problem) => RowStatus::Bad(format!("{}: {problem}", self.location())),
        })
    }

    fn find_image(&mut self) -> Result<(), String> {
        let Some(field) = self.image_field else {
            return Ok(());
        };
        let path = match &self.format {
            FormatReader::Folder(folder) => folder.path().to_owned(),
            _ => image_path(&self.path, &self.record.text(field)),
        };
        let (row, mut hash) = (self.images_read, NO_HASH);
        self.images_read += 1;
        if let Some(checks) = &mut self.checks {
            hash = checks.hashes.get(row).copied().unwrap_or(NO_HASH);
            if hash == NO_HASH {
                return Err(checks.problems.remove(&row).unwrap_or_default());
            }
            self.parsed.pixel_hash = checks.pixel_hashes.get(&row).copied().unwrap_or_default();
        }
        self.parsed.image = (path, hash);
        Ok(())
    }
}

/// Counts bad rows against `data.max_bad_rows`.
pub struct BadRows {
    pub count: u64,
    allowed: u64,
}

impl BadRows {
    /// How many skipped rows get a warning of their own.
    pub const MAX_WARNINGS: u64 = 5;

    pub fn allowing(allowed: u64) -> Self {
        Self { count: 0, allowed }
    }

    pub fn skip(&mut self, problem: &str) -> Result<()> {
        self.count += 1;
        let Self { count, allowed } = *self;
        ensure!(
            allowed > 0,
            "{problem}. Fix the row, or skip such rows with data.max_bad_rows"
        );
        ensure!(
            count <= allowed,
            "{problem}. That makes {count} bad rows, and data.max_bad_rows allows {allowed}; fix them or raise it"
        );
        if count <= Self::MAX_WARNINGS {
            tracing::warn!("skipping a bad row: {problem}");
        }
        Ok(())
    }
}
