//! A file's rows in order, whatever its format, each either parsed or found bad.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::csv::{CsvReader, Dialect};
use super::idx::{self, IdxReader};
use super::parse::{Labels, Parser, Value};
use super::record::{Place, Record};
use super::{data_of, unpack};
use crate::job::{DataSpec, Job};

pub(super) enum Row {
    /// The reader's `record` and `values` hold it.
    Good,
    /// The file, the line and what is wrong there.
    Bad(String),
    /// Nothing but delimiters, as spreadsheets leave behind.
    Empty,
    End,
}

enum Source {
    Csv(Box<CsvReader>),
    Idx(Box<IdxReader>),
}

/// What it takes to start reading in the middle of a file.
#[derive(Clone)]
pub(super) struct Entrance {
    path: PathBuf,
    dialect: Dialect,
    parser: Arc<Parser>,
}

pub(super) struct RowReader {
    pub path: PathBuf,
    pub record: Record,
    pub values: Vec<Value>,
    /// The file's good rows so far, with the latest.
    pub good_rows: u64,
    /// `None` for a file that can only be read from its start.
    pub entrance: Option<Entrance>,
    source: Source,
    parser: Arc<Parser>,
    /// The first record was read to see if it is a header, and is not one.
    holds_first_row: bool,
}

impl RowReader {
    pub fn open(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let open = if idx::applies(job) {
            Self::open_idx
        } else {
            Self::open_csv
        };
        open(job, path, labels).with_context(|| path.display().to_string())
    }

    pub fn enter(entrance: &Entrance, place: Place) -> Result<Self> {
        let Entrance {
            path,
            dialect,
            parser,
        } = entrance;
        let unreadable = || format!("cannot read {}", path.display());
        let mut file = File::open(path).with_context(unreadable)?;
        file.seek(SeekFrom::Start(place.offset))
            .with_context(unreadable)?;
        let source = Source::Csv(Box::new(CsvReader::new(Box::new(file), *dialect, place)));
        Ok(Self::new(path, source, parser.clone()))
    }

    fn new(path: &Path, source: Source, parser: Arc<Parser>) -> Self {
        Self {
            path: path.to_owned(),
            record: Record::default(),
            values: Vec::new(),
            good_rows: 0,
            entrance: None,
            source,
            parser,
            holds_first_row: false,
        }
    }

    fn open_idx(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let with_labels = matches!(labels, Labels::Read(_));
        let mut columns = job.features[0].sources().to_vec();
        if with_labels {
            columns.push(data_of(job)?.label.column.clone());
        }
        let source = Source::Idx(Box::new(IdxReader::open(path, with_labels)?));
        Ok(Self::new(
            path,
            source,
            Arc::new(Parser::new(job, &columns, labels)?),
        ))
    }

    fn open_csv(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let data = data_of(job)?;
        let dialect = Dialect::of(data, path);
        let text = unpack::text(path)?;
        let start = Place {
            offset: text.start.unwrap_or(0),
            line: 1,
        };
        let mut csv = Box::new(CsvReader::new(text.bytes, dialect, start));
        let mut record = Record::default();
        let mut has_rows = csv.read(&mut record)?;
        while has_rows && is_empty(&record) {
            has_rows = csv.read(&mut record)?;
        }
        let first = if has_rows { record.texts() } else { Vec::new() };
        let (columns, is_header) = name_columns(job, data, &first, labels);
        let parser = Parser::new(job, &columns, labels);
        let parser = Arc::new(parser.map_err(|error| explain(error, job, &first, dialect))?);
        let entrance = text.start.map(|_| Entrance {
            path: path.to_owned(),
            dialect,
            parser: parser.clone(),
        });
        Ok(Self {
            record,
            entrance,
            holds_first_row: has_rows && !is_header,
            ..Self::new(path, Source::Csv(csv), parser)
        })
    }

    /// The shape of the file's images, if it has any.
    pub fn image_shape(&self) -> &[usize] {
        match &self.source {
            Source::Csv(_) => &[],
            Source::Idx(idx) => &idx.shape,
        }
    }

    /// The file and the line of the latest row.
    pub fn position(&self) -> String {
        let unit = match self.source {
            Source::Csv(_) => "line",
            Source::Idx(_) => "image",
        };
        format!("{}, {unit} {}", self.path.display(), self.record.place.line)
    }

    pub fn next_row(&mut self) -> Result<Row> {
        let has_record = match &mut self.source {
            _ if std::mem::take(&mut self.holds_first_row) => Ok(true),
            Source::Csv(csv) => csv.read(&mut self.record),
            Source::Idx(idx) => idx.read(&mut self.record),
        };
        if !has_record.with_context(|| self.path.display().to_string())? {
            return Ok(Row::End);
        }
        if is_empty(&self.record) {
            return Ok(Row::Empty);
        }
        Ok(match self.parser.parse(&self.record, &mut self.values) {
            Ok(()) => {
                self.good_rows += 1;
                Row::Good
            }
            Err(problem) => Row::Bad(format!("{}: {problem}", self.position())),
        })
    }
}

fn is_empty(record: &Record) -> bool {
    record.fields.iter().all(|field| field.is_empty())
}

fn columns_in_use(job: &Job) -> impl Iterator<Item = &String> {
    job.features.iter().flat_map(|feature| feature.sources())
}

/// The names of a file's fields, and whether its first record is where they came from.
fn name_columns(
    job: &Job,
    data: &DataSpec,
    first: &[String],
    labels: Labels,
) -> (Vec<String>, bool) {
    if first.is_empty() {
        // An empty file, such as an unused partition, lacks no column.
        let mut columns: Vec<_> = columns_in_use(job)
            .chain([&data.label.column])
            .chain(&data.weight)
            .cloned()
            .collect();
        columns.sort();
        columns.dedup();
        return (columns, false);
    }
    let is_header = columns_in_use(job).all(|column| first.contains(column));
    match data.columns.clone() {
        Some(mut columns) if !is_header => {
            if matches!(labels, Labels::Ignored) && first.len() + 1 == columns.len() {
                columns.retain(|column| *column != data.label.column);
            } else if let (Labels::Ignored, Some(weight)) = (labels, &data.weight)
                && first.len() + 2 == columns.len()
            {
                columns.retain(|column| *column != data.label.column && column != weight);
            }
            (columns, false)
        }
        _ => (first.to_vec(), true),
    }
}

/// Adds the likely cause when a header has none of the job's columns.
fn explain(error: anyhow::Error, job: &Job, header: &[String], dialect: Dialect) -> anyhow::Error {
    if columns_in_use(job).any(|column| header.contains(column)) {
        return error;
    }
    let splits = |mark: &char| *mark as u8 != dialect.delimiter && header[0].contains(*mark);
    match ['\t', ';', ',', '|'].into_iter().find(splits) {
        Some(mark) if header.len() == 1 => {
            anyhow!("{error}. If {mark:?} separates the fields, set data.delimiter to it")
        }
        _ => anyhow!("{error}. If the file has no header line, name its columns in data.columns"),
    }
}

/// Counts bad rows against `data.max_bad_rows`.
pub(super) struct BadRows {
    pub count: u64,
    allowed: u64,
}

impl BadRows {
    /// How many skipped rows get a warning of their own.
    const MAX_WARNINGS: u64 = 5;

    pub fn allowing(allowed: u64) -> Self {
        Self { count: 0, allowed }
    }

    pub fn skip(&mut self, problem: &str) -> Result<()> {
        self.count += 1;
        match self.allowed {
            0 => Err(anyhow!(
                "{problem}. Fix the row, or skip such rows with data.max_bad_rows"
            )),
            allowed if self.count > allowed => Err(anyhow!(
                "{problem}. That makes {} bad rows, and data.max_bad_rows allows {allowed}; fix them or raise it",
                self.count
            )),
            _ => {
                if self.count <= Self::MAX_WARNINGS {
                    tracing::warn!("skipping a bad row: {problem}");
                }
                Ok(())
            }
        }
    }
}
