//! Works out how a table is written: its format, its delimiter, and where its titles and header end.
//! `init` and every reader ask here, so they agree.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::csv::{DELIMITERS, Dialect, HeadRow};
use super::sequential::{SequentialFile, Syntax};
use super::value::NameIndex;
use crate::data::source::Decoding;
use crate::job::{Format, USUAL_MISSING};

/// How far down a header is looked for.
const MAX_TITLE_ROWS: usize = 50;
/// Fewer rows do not show that the one above them is of another kind.
const MIN_ROWS_BELOW: usize = 10;

/// What the job or the user says about a file.
#[derive(Clone, Default)]
pub struct Hints {
    /// Columns that a header would name.
    pub names: Vec<String>,
    /// Under `Some(false)`, a first row that has all of `names` is a header all the same.
    pub has_header: Option<bool>,
    /// How many fields a row may have, the most first, if there is no header.
    pub widths: Vec<usize>,
    pub format: Option<Format>,
    pub decoding: Decoding,
    pub delimiter: Option<char>,
    /// They stand between a list's items, and so not between fields.
    pub separators: Vec<char>,
    /// A first row with gaps is rather data than a title.
    pub keeps_sparse_rows: bool,
    pub comment: Option<char>,
    pub ignores_quotes: bool,
    /// `84%` in text is read as 84, so a sheet's cell that shows as `84%` must be too.
    pub drops_percent_signs: bool,
}

/// Where a table starts, and what its columns are.
#[derive(Default)]
pub struct Layout {
    /// `None` for delimited text.
    pub format: Option<Format>,
    pub delimiter: Option<char>,
    /// `None` without a header.
    pub names: Option<Vec<String>>,
    pub width: usize,
    /// How many of the hints' names the header has.
    pub found: usize,
    pub titles: Vec<HeadRow>,
    /// The line of the header, or of the last title. 0 if the rows start at once.
    pub last_line: u64,
    /// The first rows of data, of delimited text.
    pub rows: Vec<HeadRow>,
}

impl Layout {
    pub fn named(format: Format, names: Vec<String>) -> Self {
        Self {
            format: Some(format),
            width: names.len(),
            names: Some(names),
            ..Self::default()
        }
    }

    pub fn of_file(file: &SequentialFile, hints: &Hints) -> Result<(Syntax, Self)> {
        // Given names and marks come before a guess.
        let is_named = hints.has_header == Some(false);
        let detected = file
            .detect_format(hints.format)?
            .filter(|(format, _)| match format {
                Format::Criteo => !is_named,
                Format::Libsvm => {
                    hints.format.is_some() || (!is_named && hints.delimiter.is_none())
                }
                _ => true,
            });
        if let Some((format, names)) = detected {
            return Ok((Syntax::of(format, &names, &[]), Self::named(format, names)));
        }
        let delimiters = match hints.delimiter {
            Some(delimiter) => vec![delimiter as u8],
            None => [&DELIMITERS[..], b" "].concat(),
        };
        let candidates = delimiters.into_iter().map(|delimiter| {
            let dialect = Dialect {
                delimiter,
                quotes: !hints.ignores_quotes,
                comment: hints.comment.map(|mark| mark as u8),
            };
            let layout = Self {
                delimiter: Some(delimiter.into()),
                ..Self::of_rows(file.head_rows(dialect), hints)
            };
            (Syntax::Csv(dialect), layout)
        });
        let best = candidates
            .rev()
            .max_by_key(|(_, layout)| layout.merit(hints));
        Ok(best.expect("there is a delimiter"))
    }

    /// How well its delimiter cuts the rows.
    fn merit(&self, hints: &Hints) -> impl Ord + use<> {
        let delimiter = self.delimiter.unwrap_or(',');
        let fitting = Vec::from_iter(self.rows.iter().filter(|row| row.cells.len() == self.width));
        let is_as_told = match self.found {
            0 => hints.widths.contains(&self.width),
            _ => 2 * fitting.len() >= self.rows.len(),
        };
        let is_stated = hints.format == Some(Format::Tsv) && delimiter == '\t';
        let is_usual = delimiter != ' ' && (self.width > 1 || self.found > 0 || is_as_told);
        let is_free = !hints.separators.contains(&delimiter);
        // Decimal commas cut rows as evenly as the semicolons or tabs between them do, but into fewer numbers.
        let has_decimal_commas = matches!(delimiter, ';' | '\t');
        let is_number =
            |cell: &&String| number(cell).is_some() && (has_decimal_commas || !cell.contains(','));
        let cells = || fitting.iter().flat_map(|row| &row.cells);
        let number_share = 100 * cells().filter(is_number).count() / cells().count().max(1);
        let even_rows = fitting.len() + usize::from(self.names.is_some());
        let evenness = (self.width > 1).then_some((even_rows, number_share, has_decimal_commas));
        (
            self.found, is_as_told, is_stated, is_usual, is_free, evenness,
        )
    }

    /// From a file's first rows that have any value.
    pub fn of_rows(mut rows: Vec<HeadRow>, hints: &Hints) -> Self {
        let width = usual_width(&rows);
        let top = count_titles(&rows, width, hints);
        let (found, named) = best_header(&rows, top, width, hints);
        let header = match hints.has_header {
            _ if rows.is_empty() => None,
            Some(false) => (found > 0 && found == hints.names.len()).then_some(named),
            _ if found > 0 => Some(named),
            Some(true) => Some(top),
            None => looks_like_header(&rows[top..]).then_some(top),
        };
        let titles = Vec::from_iter(rows.drain(..header.unwrap_or(top)));
        let header = header.map(|_| rows.remove(0));
        Self {
            found: header.as_ref().map_or(0, |_| found),
            last_line: header.as_ref().or(titles.last()).map_or(0, |row| row.line),
            width: header.as_ref().map_or(width, |row| row.cells.len()),
            names: header.map(|row| distinct(row.cells)),
            titles,
            rows,
            ..Self::default()
        }
    }
}

/// Calls the second `x` `x.1`, as pandas and R do.
pub fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut taken = BTreeSet::from_iter(names.iter().cloned());
    let mut repeats = BTreeMap::<String, usize>::new();
    for name in names.iter_mut().filter(|name| !name.is_empty()) {
        let Some(count) = repeats.get_mut(name) else {
            repeats.insert(name.clone(), 0);
            continue;
        };
        *name = loop {
            *count += 1;
            let numbered = format!("{name}.{count}");
            if taken.insert(numbered.clone()) {
                break numbered;
            }
        };
    }
    names
}

fn number(text: &str) -> Option<f64> {
    text.replace(',', ".").parse().ok()
}

fn column(rows: &[HeadRow], field: usize) -> impl Iterator<Item = &String> + Clone {
    rows.iter().filter_map(move |row| row.cells.get(field))
}

/// The number of fields that the most rows have.
fn usual_width(rows: &[HeadRow]) -> usize {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(row.cells.len()).or_insert(0) += 1;
    }
    let most = counts.into_iter().max_by_key(|&(_, rows)| rows);
    most.map_or(0, |(width, _)| width)
}

/// A title fills at most half as many cells as a row of data, with words that its column lacks.
/// A spreadsheet pads it to the table's width.
fn count_titles(rows: &[HeadRow], width: usize, hints: &Hints) -> usize {
    let full = rows.iter().map(HeadRow::filled).max().unwrap_or(0);
    let words = |cell: &String| cell.split_whitespace().count();
    let is_title = |&at: &usize| {
        let (row, below) = (&rows[at], &rows[at + 1..]);
        let is_word = |(field, cell): (usize, &String)| {
            cell.is_empty()
                || (number(cell).is_none() && column(below, field).all(|other| other != cell))
        };
        let full_rows = below.iter().filter(|row| 2 * row.filled() > full);
        let is_sentence = || {
            full_rows
                .clone()
                .all(|other| words(&other.cells[0]) < words(&row.cells[0]))
        };
        let is_padded = || {
            full > 2
                && below.len() >= MIN_ROWS_BELOW
                && row.cells.iter().skip(row.filled()).all(String::is_empty)
                && (!hints.keeps_sparse_rows || is_sentence())
        };
        (row.cells.len() == 1 && width > 2)
            || (2 * row.filled() <= full
                && row.cells.iter().enumerate().all(is_word)
                && (row.cells.len() != width || is_padded()))
    };
    let most = rows.len().min(MAX_TITLE_ROWS).saturating_sub(1);
    (0..most).take_while(is_title).count()
}

/// The most of the hints' names that one row has, and that row. `top` is the first below the titles.
fn best_header(rows: &[HeadRow], top: usize, width: usize, hints: &Hints) -> (usize, usize) {
    // Where rows may come without a header, a full one is data and never a title.
    let is_data = |row: &HeadRow| {
        hints
            .widths
            .first()
            .is_some_and(|most| row.cells.len() + 2 >= *most)
    };
    let last = rows
        .iter()
        .position(is_data)
        .map_or(MAX_TITLE_ROWS, |at| at.max(top));
    let is_position = |name: &str| {
        name.parse()
            .is_ok_and(|at: isize| (1..=width).contains(&at.unsigned_abs()))
    };
    let found_in = |(at, row): (usize, &HeadRow)| {
        let cells = NameIndex::new(&row.cells);
        match Vec::from_iter(hints.names.iter().filter(|name| cells.has(name)))[..] {
            // One number alone is more likely a value.
            [name] if number(name).is_some() && at != top => 0,
            [name] if hints.has_header.is_none() && is_position(name) => 0,
            ref names => names.len(),
        }
    };
    let searched = rows.iter().take(MAX_TITLE_ROWS.min(last + 1)).enumerate();
    let counts = searched.map(|(at, row)| (found_in((at, row)), at));
    counts
        .rev()
        .max_by_key(|&(found, at)| (found, at >= top))
        .unwrap_or((0, top))
}

/// A header has text above numbers, or numbers such as years, or shares no value with its columns.
fn looks_like_header(rows: &[HeadRow]) -> bool {
    let (top, below) = (&rows[0].cells, &rows[1..]);
    let numbers_in = |field| column(below, field).filter_map(|cell| number(cell));
    let numeric =
        Vec::from_iter((0..top.len()).filter(|&field| 2 * numbers_in(field).count() > below.len()));
    let is_new = |field: usize| column(below, field).all(|cell| *cell != top[field]);
    let is_mostly = |holds: &dyn Fn(usize) -> bool| {
        2 * numeric.iter().filter(|&&field| holds(field)).count() > numeric.len()
    };
    let is_far_out = |field: usize| {
        let low = numbers_in(field).fold(f64::INFINITY, f64::min);
        let high = numbers_in(field).fold(f64::NEG_INFINITY, f64::max);
        number(&top[field]).is_some_and(|own| own < 2.0 * low - high || own > 2.0 * high - low)
    };
    let run = Vec::from_iter(top.iter().filter_map(|cell| number(cell)));
    let steps = Vec::from_iter(run.windows(2).map(|pair| pair[1] - pair[0]));
    let rises = !steps.is_empty() && steps.iter().all(|&step| step > 0.0);
    let is_even = rises && steps.len() > 1 && steps.iter().all(|&step| step == steps[0]);
    let counts_columns = top
        .iter()
        .zip(0..)
        .all(|(name, field)| name.parse() == Ok(field));
    let is_name = |field: usize| {
        number(&top[field]).is_none() && !USUAL_MISSING.contains(&&*top[field]) && is_new(field)
    };
    (counts_columns && (0..top.len()).any(is_new))
        || (is_even && is_mostly(&is_new))
        || (rises && below.len() >= MIN_ROWS_BELOW && is_mostly(&is_far_out))
        || match numeric.is_empty() {
            true => (0..top.len()).all(is_new),
            false => is_mostly(&is_name),
        }
}
