//! Guesses the layout of a file that no job describes yet.

use std::collections::BTreeMap;

use anyhow::Result;

use super::csv::{DELIMITERS, Dialect};
use super::header::MAX_TITLE_ROWS;
use super::sample::Hints;
use super::spelling::loose;
use super::table::{HeadRow, Syntax, Table};
use crate::job::Format;

pub(super) struct Layout {
    pub format: Option<Format>,
    pub delimiter: Option<char>,
    pub names: Option<Vec<String>>,
    pub width: usize,
    pub last_line: u64,
}

impl Layout {
    pub fn named(format: Format, names: Vec<String>) -> Self {
        Self {
            format: Some(format),
            delimiter: None,
            width: names.len(),
            names: Some(names),
            last_line: 0,
        }
    }

    /// `None` for a file without rows.
    pub fn guess(
        table: &Table,
        hints: &Hints,
        has_header: Option<bool>,
    ) -> Result<Option<(Syntax, Self)>> {
        let is_delimited = hints.delimiter.is_some() || hints.has_header.is_some();
        let described = table.described(None)?.filter(|(format, _)| {
            !is_delimited || matches!(format, Format::Jsonl | Format::Tfrecord)
        });
        if let Some((format, names)) = described {
            return Ok(Some((
                Syntax::of(format, &names),
                Self::named(format, names),
            )));
        }
        let delimiters = match hints.delimiter {
            Some(delimiter) => vec![delimiter as u8],
            None => [&b" "[..], &DELIMITERS].concat(),
        };
        let candidates = delimiters.into_iter().map(|delimiter| {
            let dialect = Dialect::quoted(delimiter);
            let rows = table.head_rows(dialect);
            let (fitting, width) = usual_width(&rows);
            let named = row_naming(&hints.label, &rows).filter(|_| has_header != Some(false));
            // Of equals the last wins, since decimal commas cut rows as evenly as semicolons do.
            let merit = (
                named.is_some(),
                width > 1 && delimiter != b' ',
                width > 1,
                fitting,
            );
            (merit, dialect, rows, named, width)
        });
        let (_, dialect, rows, named, width) = candidates
            .max_by_key(|candidate| candidate.0)
            .expect("there is a delimiter");
        let is_table = |row: &HeadRow| row.cells.len() == width && (width < 3 || row.filled() > 1);
        let first = named.or(rows.iter().position(is_table)).unwrap_or(0);
        let Some(top) = rows.get(first) else {
            return Ok(None);
        };
        let has_header = has_header.unwrap_or(named.is_some() || looks_like_header(&rows[first..]));
        Ok(Some((
            Syntax::Csv(dialect),
            Self {
                format: None,
                delimiter: Some(dialect.delimiter.into()),
                names: has_header.then(|| top.cells.clone()),
                width: top.cells.len(),
                last_line: rows[..first + usize::from(has_header)]
                    .last()
                    .map_or(0, |row| row.line),
            },
        )))
    }
}

/// The most rows that share a number of fields, and that number.
fn usual_width(rows: &[HeadRow]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row.cells.len()).or_insert(0) += 1;
    }
    let counts = counts.into_iter().map(|(width, rows)| (rows, width));
    counts.max().unwrap_or_default()
}

/// A label that is a number may be a position, and would be found among the values.
fn row_naming(label: &str, rows: &[HeadRow]) -> Option<usize> {
    let label = Some(loose(label)).filter(|label| label.parse::<f64>().is_err())?;
    let names_it = |row: &HeadRow| row.filled() > 1 && row.cells.iter().any(|c| loose(c) == label);
    rows.iter().take(MAX_TITLE_ROWS).position(names_it)
}

/// A header has text above numbers, or counts the columns, or shares no value with its columns.
fn looks_like_header(rows: &[HeadRow]) -> bool {
    let (top, below) = (&rows[0].cells, &rows[1..]);
    let is_number = |text: &str| text.replace(',', ".").parse::<f64>().is_ok();
    let column = |field: usize| below.iter().filter_map(move |row| row.cells.get(field));
    let is_numeric =
        |&field: &usize| column(field).filter(|c| is_number(c)).count() * 2 > below.len();
    let numeric: Vec<usize> = (0..top.len()).filter(is_numeric).collect();
    let counts_columns = top
        .iter()
        .zip(0..)
        .all(|(name, field)| name.parse() == Ok(field));
    if counts_columns || numeric.is_empty() {
        return counts_columns
            || (0..top.len()).all(|field| column(field).all(|c| *c != top[field]));
    }
    let is_name =
        |&&field: &&usize| !is_number(&top[field]) && column(field).all(|c| *c != top[field]);
    numeric.iter().filter(is_name).count() * 2 > numeric.len()
}
