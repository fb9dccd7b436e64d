//! Finds a job's columns in a text file: the delimiter, the header below any title, the decimal mark.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::csv::Dialect;
use super::data_of;
use super::number::evident_mark;
use super::parse::Labels;
use super::spelling::Names;
use super::table::{HeadRow, Syntax, Table};
use crate::job::{DataSpec, DecimalMark, Format, Job, LabelType};

/// How far down a header is looked for.
pub(super) const MAX_TITLE_ROWS: usize = 50;

pub(super) struct Header {
    pub syntax: Syntax,
    pub columns: Vec<String>,
    /// The line of the header, or of the last title. 0 if the rows start at once.
    pub last_line: u64,
    /// How many rows lie above the table.
    pub titles: usize,
    pub decimal: DecimalMark,
    /// None of the job's columns is there.
    pub is_foreign: bool,
}

/// The columns that the features read.
fn feature_columns(job: &Job) -> BTreeSet<&String> {
    job.features.iter().flat_map(|f| f.all_columns()).collect()
}

impl Header {
    pub fn find(job: &Job, table: &Table, path: &Path, labels: Labels) -> Result<Self> {
        let data = data_of(job)?;
        match table.described(data.format)? {
            Some((format @ (Format::Jsonl | Format::Tfrecord), keys)) => {
                return Ok(Self::of_keys(job, data, format, keys, path));
            }
            // The job's own names and marks come before a guess.
            Some((Format::Criteo, _)) if data.columns.is_some() => {}
            Some((Format::Libsvm, _))
                if data.format.is_none()
                    && (data.columns.is_some() || data.delimiter.is_some()) => {}
            Some((format, columns)) => {
                return Ok(Self::plain(Syntax::of(format, &columns), columns, data));
            }
            None => {}
        }
        let wanted = feature_columns(job);
        let mut best: Option<(usize, Dialect, Vec<HeadRow>, usize)> = None;
        for dialect in Dialect::candidates(data, path) {
            let rows = table.head_rows(dialect);
            let (found, row) = best_header(data, &wanted, &rows);
            if best.as_ref().is_none_or(|(most, ..)| found > *most) {
                best = Some((found, dialect, rows, row));
            }
            if found == wanted.len() {
                break;
            }
        }
        let (found, dialect, rows, titles) = best.expect("there is always a usual delimiter");
        Ok(match (&data.columns, rows.get(titles)) {
            (Some(columns), Some(_)) if found < wanted.len() => {
                Self::of_bare_rows(job, data, columns, table, path, labels)
            }
            (_, Some(header)) => Self {
                syntax: Syntax::Csv(dialect),
                decimal: decimal_mark(job, data, dialect, &header.cells, &rows[titles + 1..]),
                columns: header.cells.clone(),
                last_line: header.line,
                titles,
                is_foreign: found == 0,
            },
            // An empty file, such as an unused partition, lacks no column.
            (_, None) => Self::plain(Syntax::Csv(dialect), every_column(job, data), data),
        })
    }

    fn plain(syntax: Syntax, columns: Vec<String>, data: &DataSpec) -> Self {
        Self {
            syntax,
            columns,
            last_line: 0,
            titles: 0,
            decimal: data.decimal.unwrap_or_default(),
            is_foreign: false,
        }
    }

    /// Writers leave out keys without a value, so a few may be absent from the first rows.
    fn of_keys(
        job: &Job,
        data: &DataSpec,
        format: Format,
        mut keys: Vec<String>,
        path: &Path,
    ) -> Self {
        let (known, wanted) = (Names::new(&keys), feature_columns(job));
        let absent: Vec<_> = wanted.iter().filter(|name| !known.has(name)).collect();
        if keys.is_empty() {
            keys = every_column(job, data);
        } else if !absent.is_empty() && absent.len() < wanted.len() {
            let shown = path.display();
            tracing::warn!("{shown}: the first rows lack the keys {absent:?}, read as missing");
            keys.extend(absent.into_iter().map(|name| name.to_string()));
        }
        Self::plain(Syntax::of(format, &keys), keys, data)
    }

    /// A file without a header, whose columns the job names.
    fn of_bare_rows(
        job: &Job,
        data: &DataSpec,
        columns: &[String],
        table: &Table,
        path: &Path,
        labels: Labels,
    ) -> Self {
        let without = |dropped: &[&String]| -> Vec<String> {
            let kept = columns.iter().filter(|name| !dropped.contains(name));
            kept.cloned().collect()
        };
        let mut layouts = vec![columns.to_vec()];
        if matches!(labels, Labels::Ignored) {
            let labels = Vec::from_iter(data.labels().map(|label| &label.column));
            layouts.extend([
                without(&labels),
                without(&[&labels[..], &Vec::from_iter(&data.weight)].concat()),
            ]);
        }
        let dialects = Dialect::candidates(data, path);
        let fitting = dialects.iter().find_map(|&dialect| {
            let rows = table.head_rows(dialect);
            let is_title = |row: &&HeadRow| columns.len() > 2 && row.cells.len() == 1;
            let titles = rows
                .iter()
                .take(MAX_TITLE_ROWS)
                .take_while(is_title)
                .count();
            let width = rows.get(titles)?.cells.len();
            let columns = layouts.iter().find(|layout| layout.len() == width)?;
            Some(Self {
                last_line: rows[..titles].last().map_or(0, |title| title.line),
                titles,
                decimal: decimal_mark(job, data, dialect, columns, &rows[titles..]),
                ..Self::plain(Syntax::Csv(dialect), columns.clone(), data)
            })
        });
        fitting.unwrap_or_else(|| Self::plain(Syntax::Csv(dialects[0]), columns.to_vec(), data))
    }
}

fn every_column(job: &Job, data: &DataSpec) -> Vec<String> {
    let mut columns = feature_columns(job);
    columns.extend(
        data.labels()
            .map(|label| &label.column)
            .chain(&data.weight)
            .chain(&data.group),
    );
    columns.into_iter().cloned().collect()
}

/// The most of the wanted columns that one row names, and the first such row.
fn best_header(data: &DataSpec, wanted: &BTreeSet<&String>, rows: &[HeadRow]) -> (usize, usize) {
    let mut best = (0, 0);
    for (index, row) in rows.iter().enumerate().take(MAX_TITLE_ROWS) {
        let names = Names::new(&row.cells);
        let found = wanted.iter().filter(|name| names.has(name)).count();
        if found > best.0 {
            best = (found, index);
        }
        // Where rows may come without a header, a full one is data and never a title.
        let is_data = (data.columns.as_ref()).is_some_and(|all| row.cells.len() + 2 >= all.len());
        if found == wanted.len() || is_data {
            break;
        }
    }
    best
}

/// The comma, if it does not separate fields and a number in the first rows proves it.
fn decimal_mark(
    job: &Job,
    data: &DataSpec,
    dialect: Dialect,
    columns: &[String],
    rows: &[HeadRow],
) -> DecimalMark {
    if data.decimal.is_some() || dialect.delimiter == b',' {
        return data.decimal.unwrap_or_default();
    }
    let features = job.features.iter().filter(|f| f.reads_numbers());
    let label = (data.label.kind == LabelType::Number).then_some(&data.label.column);
    let numeric = features
        .flat_map(|f| f.sources())
        .chain(label)
        .chain(&data.weight);
    let names = Names::new(columns);
    let fields: Vec<_> = numeric
        .filter_map(|name| names.find(name.as_bytes()))
        .collect();
    let mut cells = rows.iter().flat_map(|row| {
        fields
            .iter()
            .filter_map(|&field| row.cells.get(field as usize))
    });
    cells
        .find_map(|cell| evident_mark(cell))
        .unwrap_or_default()
}
