//! A file's rows in order, whatever its format, each either parsed or found bad.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::data_of;
use super::header::Header;
use super::idx::{self, IdxReader};
use super::parse::{Labels, Parsed, Parser};
use super::record::{Place, Record};
use super::table::{Syntax, Table, TableReader};
use crate::job::{DecimalMark, Job};

pub(super) enum Row {
    /// The reader's `record` and `parsed` hold it.
    Good,
    /// The file, the line and what is wrong there.
    Bad(String),
    /// Nothing but delimiters, as spreadsheets leave behind.
    Empty,
    End,
}

enum Source {
    Table(TableReader),
    Idx(Box<IdxReader>),
}

/// What it takes to start reading in the middle of a file.
#[derive(Clone)]
pub(super) struct Entrance {
    path: PathBuf,
    syntax: Syntax,
    parser: Arc<Parser>,
}

pub(super) struct RowReader {
    pub path: PathBuf,
    pub record: Record,
    pub parsed: Parsed,
    /// The file's good rows so far, with the latest.
    pub good_rows: u64,
    /// `None` for a file that can only be read from its start.
    pub entrance: Option<Entrance>,
    source: Source,
    parser: Arc<Parser>,
    /// The names of the file's fields. Empty after [`Self::enter`].
    pub columns: Vec<String>,
}

impl RowReader {
    pub fn open(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let open = if idx::applies(job) {
            Self::open_idx
        } else {
            Self::open_table
        };
        open(job, path, labels).with_context(|| path.display().to_string())
    }

    pub fn enter(entrance: &Entrance, place: Place) -> Result<Self> {
        let Entrance {
            path,
            syntax,
            parser,
        } = entrance;
        let unreadable = || format!("cannot read {}", path.display());
        let mut file = File::open(path).with_context(unreadable)?;
        file.seek(SeekFrom::Start(place.offset))
            .with_context(unreadable)?;
        let source = Source::Table(syntax.reader(Box::new(file), place));
        Ok(Self::new(path, source, parser.clone()))
    }

    fn new(path: &Path, source: Source, parser: Arc<Parser>) -> Self {
        Self {
            path: path.to_owned(),
            record: Record::default(),
            parsed: Parsed::default(),
            good_rows: 0,
            entrance: None,
            source,
            parser,
            columns: Vec::new(),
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
            Arc::new(Parser::new(job, &columns, labels, DecimalMark::Point)?),
        ))
    }

    fn open_table(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let table = Table::open(path)?;
        let header = Header::find(job, &table, path, labels)?;
        let parser = match Parser::new(job, &header.columns, labels, header.decimal) {
            Err(error) if header.is_foreign => bail!(
                "{error}. If the file has no header line, name its columns in data.columns; if its fields were not told apart, set data.delimiter"
            ),
            parser => Arc::new(parser?),
        };
        if header.titles > 0 {
            let (shown, titles) = (path.display(), header.titles);
            tracing::info!("{shown}: passing over {titles} title row(s) above the table");
        }
        let entrance = table.start.map(|_| Entrance {
            path: path.to_owned(),
            syntax: header.syntax.clone(),
            parser: parser.clone(),
        });
        let source = Source::Table(table.rows_after(&header.syntax, header.last_line)?);
        Ok(Self {
            entrance,
            columns: header.columns,
            ..Self::new(path, source, parser)
        })
    }

    /// The shape of the file's images, if it has any.
    pub fn image_shape(&self) -> &[usize] {
        match &self.source {
            Source::Table(_) => &[],
            Source::Idx(idx) => &idx.shape,
        }
    }

    /// The file and the line of the latest row.
    pub fn position(&self) -> String {
        let unit = match self.source {
            Source::Table(_) => "line",
            Source::Idx(_) => "image",
        };
        format!("{}, {unit} {}", self.path.display(), self.record.place.line)
    }

    pub fn next_row(&mut self) -> Result<Row> {
        let has_record = match &mut self.source {
            Source::Table(table) => table.read(&mut self.record),
            Source::Idx(idx) => idx.read(&mut self.record),
        };
        if !has_record.with_context(|| self.path.display().to_string())? {
            return Ok(Row::End);
        }
        if self.record.is_empty() {
            return Ok(Row::Empty);
        }
        Ok(match self.parser.parse(&self.record, &mut self.parsed) {
            Ok(()) => {
                self.good_rows += 1;
                Row::Good
            }
            Err(problem) => Row::Bad(format!("{}: {problem}", self.position())),
        })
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
