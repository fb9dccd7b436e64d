//! A file's rows in order, whatever its format, each either parsed or found bad.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};

use super::data_of;
use super::files::{self, Found};
use super::folder::FolderReader;
use super::gallery::{Gallery, NO_HASH, Verdicts, picture_feature};
use super::header::Header;
use super::idx::{self, IdxReader};
use super::parquet::{ParquetFile, ParquetReader};
use super::parse::{Labels, Parsed, Parser};
use super::record::{Place, Record};
use super::table::{Syntax, Table, TableReader};
use crate::job::{DecimalMark, Job};
use crate::storage::{Input, is_remote, join};

/// How many pictures are decoded side by side.
const JUDGED_AT_ONCE: usize = 1024;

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
    Parquet(ParquetReader),
    Folder(FolderReader),
}

/// What it takes to start reading in the middle of a file.
#[derive(Clone)]
pub(super) struct Entrance {
    path: PathBuf,
    /// `None` for Parquet.
    syntax: Option<Syntax>,
    parser: Arc<Parser>,
}

impl Entrance {
    /// Whether entering costs about as little as reading on does.
    pub fn is_quick(&self) -> bool {
        self.syntax.is_some() && !is_remote(&self.path)
    }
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
    /// Without them, a picture is not known to be broken until it is drawn.
    pub verdicts: Option<Verdicts>,
    picture_field: Option<usize>,
    pictures_read: usize,
}

impl RowReader {
    pub fn open(job: &Job, file: &Found, labels: Labels) -> Result<Self> {
        let path = &file.path;
        let reader = match (&file.pictures, picture_feature(job)) {
            (Some(pictures), Some(feature)) => {
                let label =
                    matches!(labels, Labels::Read(_)).then_some(&*data_of(job)?.label.column);
                let (folder, columns) =
                    FolderReader::new(file, pictures.clone(), &feature.sources()[0], label);
                let parser = Parser::new(job, &columns, labels, DecimalMark::Point);
                parser.map(|parser| Self {
                    columns,
                    ..Self::new(path, Source::Folder(folder), Arc::new(parser))
                })
            }
            _ if idx::applies(job) => Self::open_idx(job, path, labels),
            _ => Self::open_columns(job, path, labels),
        };
        let mut reader = reader.with_context(|| path.display().to_string())?;
        // Verdicts are counted from the first row.
        reader.entrance.take_if(|_| reader.picture_field.is_some());
        Ok(reader)
    }

    /// Like [`Self::open`], but decodes the rows' pictures first, so that a broken one is a bad row.
    pub fn open_judged(
        job: &Job,
        file: &Found,
        labels: Labels,
        gallery: Option<&Gallery>,
    ) -> Result<Self> {
        let mut reader = Self::open(job, file, labels)?;
        let Some(gallery) = gallery else {
            return Ok(reader);
        };
        let (mut verdicts, mut paths, mut has_ended) = (Verdicts::default(), Vec::new(), false);
        while !has_ended {
            match reader.next_row()? {
                Row::Good => paths.push(reader.parsed.picture.0.clone()),
                Row::Bad(_) | Row::Empty => {}
                Row::End => has_ended = true,
            }
            if has_ended || paths.len() == JUDGED_AT_ONCE {
                gallery.judge(&std::mem::take(&mut paths), &mut verdicts)?;
            }
        }
        Ok(Self {
            verdicts: Some(verdicts),
            ..Self::open(job, file, labels)?
        })
    }

    pub fn enter(entrance: &Entrance, place: Place) -> Result<Self> {
        let Entrance {
            path,
            syntax,
            parser,
        } = entrance;
        let source = || -> Result<Source> {
            let input = files::open(path)?;
            Ok(match syntax {
                Some(syntax) => {
                    Source::Table(syntax.reader(Box::new(input.stream(place.offset)), place))
                }
                None => {
                    let file =
                        ParquetFile::open(&input, path)?.context("it is no longer Parquet")?;
                    Source::Parquet(ParquetReader::new(
                        file,
                        parser.fields().collect(),
                        place.offset,
                    ))
                }
            })
        };
        let source = source().with_context(|| path.display().to_string())?;
        Ok(Self::new(path, source, parser.clone()))
    }

    fn new(path: &Path, source: Source, parser: Arc<Parser>) -> Self {
        Self {
            path: path.to_owned(),
            record: Record::default(),
            parsed: Parsed::default(),
            good_rows: 0,
            entrance: None,
            picture_field: parser.picture_field(),
            source,
            parser,
            columns: Vec::new(),
            verdicts: None,
            pictures_read: 0,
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

    fn open_columns(job: &Job, path: &Path, labels: Labels) -> Result<Self> {
        let input = files::open(path)?;
        let Some(file) = ParquetFile::open(&input, path)? else {
            return Self::open_table(job, &input, path, labels);
        };
        let decimal = data_of(job)?.decimal.unwrap_or_default();
        let parser = Arc::new(Parser::new(job, &file.names, labels, decimal)?);
        let (columns, used) = (file.names.clone(), BTreeSet::from_iter(parser.fields()));
        Ok(Self {
            entrance: Some(Entrance {
                path: path.to_owned(),
                syntax: None,
                parser: parser.clone(),
            }),
            columns,
            ..Self::new(
                path,
                Source::Parquet(ParquetReader::new(file, used, 0)),
                parser,
            )
        })
    }

    fn open_table(job: &Job, input: &Input, path: &Path, labels: Labels) -> Result<Self> {
        let table = Table::open(input)?;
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
            syntax: Some(header.syntax.clone()),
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
            Source::Idx(idx) => &idx.shape,
            _ => &[],
        }
    }

    /// Makes the records hold these fields, which the job may have no use for. Before the first row only.
    pub fn also_read(&mut self, fields: &[usize]) {
        if let Source::Parquet(parquet) = &mut self.source {
            parquet.used.extend(fields);
        }
    }

    /// The file and the line of the latest row.
    pub fn position(&self) -> String {
        let unit = match self.source {
            Source::Table(TableReader::Examples(_)) => "record",
            Source::Table(_) => "line",
            Source::Parquet(_) => "row",
            Source::Folder(_) => "picture",
            Source::Idx(_) => "image",
        };
        format!("{}, {unit} {}", self.path.display(), self.record.place.line)
    }

    pub fn next_row(&mut self) -> Result<Row> {
        let has_record = match &mut self.source {
            Source::Table(table) => table.read(&mut self.record),
            Source::Idx(idx) => idx.read(&mut self.record),
            Source::Folder(folder) => Ok(folder.read(&mut self.record)),
            Source::Parquet(parquet) => parquet.read(&mut self.record),
        };
        if !has_record.with_context(|| self.path.display().to_string())? {
            return Ok(Row::End);
        }
        if self.record.is_empty() {
            return Ok(Row::Empty);
        }
        let parsed = self.parser.parse(&self.record, &mut self.parsed);
        Ok(match parsed.and_then(|()| self.find_picture()) {
            Ok(()) => {
                self.good_rows += 1;
                Row::Good
            }
            Err(problem) => Row::Bad(format!("{}: {problem}", self.position())),
        })
    }

    /// A table's paths start at its own folder.
    fn find_picture(&mut self) -> Result<(), String> {
        let Some(field) = self.picture_field else {
            return Ok(());
        };
        let path = match &self.source {
            Source::Folder(folder) => folder.path().to_owned(),
            _ => {
                let written = String::from_utf8_lossy(self.record.field(field)).replace('\\', "/");
                join(self.path.parent().unwrap_or(Path::new("")), written)
            }
        };
        let (row, mut hash) = (self.pictures_read, NO_HASH);
        self.pictures_read += 1;
        if let Some(verdicts) = &mut self.verdicts {
            hash = verdicts.hashes.get(row).copied().unwrap_or(NO_HASH);
            if hash == NO_HASH {
                return Err(verdicts.problems.remove(&row).unwrap_or_default());
            }
        }
        self.parsed.picture = (path, hash);
        Ok(())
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
