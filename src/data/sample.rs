//! A sample of the rows of files that no job describes yet, for `init`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::csv::{DELIMITERS, Dialect};
use super::files::{self, Found};
use super::header::MAX_TITLE_ROWS;
use super::record::{MAX_COLUMNS, Place, Record};
use super::spelling::{Names, loose};
use super::table::{HeadRow, Syntax, Table, TableReader};
use crate::kernels::mix;

/// Data up to this size is read in full. Of more, about this much is read, spread evenly.
const READ_BYTES: u64 = 128 << 20;
const MAX_PLAIN_FILES: usize = 64;
/// A packed file can only be read whole.
const MAX_PACKED_FILES: usize = 8;
const WINDOW_BYTES: u64 = 512 << 10;
const MAX_CELLS: usize = 2_000_000;
const MIN_ROWS: usize = 100;
const MAX_ROWS: usize = 100_000;

/// What the user said about the files.
#[derive(Default)]
pub struct Hints {
    /// A name, or a position if the files have no header.
    pub label: String,
    pub delimiter: Option<char>,
    pub has_header: Option<bool>,
}

pub struct SampleRow {
    /// Among the sample's `files`.
    pub file: usize,
    /// `None` in the middle of a large file.
    pub line: Option<u64>,
    pub cells: Vec<String>,
}

#[derive(Default)]
pub struct Sample {
    pub files: Vec<String>,
    /// `None` without a header.
    pub names: Option<Vec<String>>,
    pub width: usize,
    /// `None` for JSON Lines.
    pub delimiter: Option<char>,
    /// In file order.
    pub rows: Vec<SampleRow>,
    /// The rows of all files; an estimate if only parts were read.
    pub total_rows: u64,
    /// How many rows read could not be cut into the columns, and the first of them.
    pub broken_rows: u64,
    pub first_broken: Option<String>,
}

impl Sample {
    pub fn take(path: &Path, hints: &Hints) -> Result<Self> {
        let found = files::find(path, false)?;
        ensure!(
            !found.is_empty(),
            "{}; check the path",
            files::nothing_at(path)
        );
        let bytes: u64 = found.iter().map(|file| file.size).sum();
        let context = |file: &Found| file.path.display().to_string();
        let mut chosen: Vec<&Found> = found.iter().collect();
        ensure!(
            found[0].path.is_file(),
            "{} is a pipe or a device, which cannot be read twice; save it to a file",
            context(&found[0])
        );
        if bytes > READ_BYTES {
            let first = Table::open(&found[0].path).with_context(|| context(&found[0]))?;
            let most = first.start.map_or(MAX_PACKED_FILES, |_| MAX_PLAIN_FILES);
            chosen = found.iter().step_by(found.len().div_ceil(most)).collect();
        }
        let budget = (bytes > READ_BYTES).then_some(READ_BYTES / chosen.len() as u64);
        let (mut sampler, mut bytes_read) = (Sampler::default(), 0);
        for file in chosen {
            bytes_read += sampler
                .add_file(file, hints, budget)
                .with_context(|| context(file))?;
        }
        ensure!(sampler.seen > 0, "{} has no rows of data", path.display());
        sampler.kept.sort_by_key(|(number, _)| *number);
        Ok(Self {
            rows: sampler.kept.into_iter().map(|(_, row)| row).collect(),
            total_rows: (sampler.seen as f64 * (bytes as f64 / bytes_read as f64)).round() as u64,
            ..sampler.sample
        })
    }

    /// Whether every row is in the sample.
    pub fn is_whole(&self) -> bool {
        self.rows.len() as u64 == self.total_rows
    }

    pub fn position(&self, row: &SampleRow) -> String {
        let file = &self.files[row.file];
        row.line
            .map_or(file.clone(), |line| format!("{file}, line {line}"))
    }
}

/// Keeps each row with the same chance (reservoir sampling).
#[derive(Default)]
struct Sampler {
    sample: Sample,
    kept: Vec<(u64, SampleRow)>,
    seen: u64,
}

impl Sampler {
    /// Returns how many of the file's bytes it has read.
    fn add_file(&mut self, file: &Found, hints: &Hints, budget: Option<u64>) -> Result<u64> {
        let table = Table::open(&file.path)?;
        let is_first = self.sample.width == 0;
        let has_header = (!is_first).then_some(self.sample.names.is_some());
        let Some(layout) = Layout::guess(&table, hints, has_header.or(hints.has_header))? else {
            return Ok(file.size);
        };
        if is_first {
            ensure!(
                layout.width <= MAX_COLUMNS,
                "it has {} columns; the limit is {MAX_COLUMNS}",
                layout.width
            );
            (self.sample.names, self.sample.width) = (layout.names.clone(), layout.width);
            if let Syntax::Csv(dialect) = layout.syntax {
                self.sample.delimiter = Some(dialect.delimiter.into());
            }
        }
        self.sample.files.push(file.path.display().to_string());
        let fields: Vec<Option<usize>> = match (&self.sample.names, &layout.names) {
            (Some(first), Some(own)) if first != own => {
                let own = Names::new(own);
                let field = |name: &String| own.find(name.as_bytes()).map(|at| at as usize);
                first.iter().map(field).collect()
            }
            _ => (0..self.sample.width)
                .map(|field| (field < layout.width).then_some(field))
                .collect(),
        };
        let Some(budget) = budget.filter(|&budget| table.start.is_some() && file.size > budget)
        else {
            let reader = table.rows_after(&layout.syntax, layout.last_line)?;
            self.add_rows(reader, &layout, &fields, true)?;
            return Ok(file.size);
        };
        let windows = (budget / WINDOW_BYTES).max(2);
        for window in 0..windows {
            let mut input = BufReader::new(File::open(&file.path)?);
            let offset = (file.size - WINDOW_BYTES) / (windows - 1) * window;
            input.seek(SeekFrom::Start(offset))?;
            let cut_lines = if window == 0 { layout.last_line } else { 1 };
            for _ in 0..cut_lines {
                input.skip_until(b'\n')?;
            }
            let mut bytes = Vec::new();
            (&mut input).take(WINDOW_BYTES).read_to_end(&mut bytes)?;
            input.take(WINDOW_BYTES).read_until(b'\n', &mut bytes)?;
            let reader = layout
                .syntax
                .reader(Box::new(std::io::Cursor::new(bytes)), Place::default());
            // A window may start or end inside quotes, so its errors say nothing about the file.
            let _ = self.add_rows(reader, &layout, &fields, false);
        }
        Ok(windows * WINDOW_BYTES)
    }

    fn add_rows(
        &mut self,
        mut reader: TableReader,
        layout: &Layout,
        fields: &[Option<usize>],
        from_start: bool,
    ) -> Result<()> {
        let capacity = (MAX_CELLS / self.sample.width).clamp(MIN_ROWS, MAX_ROWS);
        let (mut record, file) = (Record::default(), self.sample.files.len() - 1);
        while reader.read(&mut record)? {
            if record.is_empty() {
                continue;
            }
            if record.fault.is_some() || record.fields.len() != layout.width {
                if from_start {
                    self.note_broken(&record, layout.width);
                }
                continue;
            }
            let slot = match self.kept.len() {
                len if len < capacity => len,
                _ => (mix(0, self.seen) % (self.seen + 1)) as usize,
            };
            self.seen += 1;
            if slot < capacity {
                let text = |field| String::from_utf8_lossy(record.field(field)).into_owned();
                let row = SampleRow {
                    file,
                    line: from_start.then_some(record.place.line),
                    cells: fields
                        .iter()
                        .map(|field| field.map(text).unwrap_or_default())
                        .collect(),
                };
                self.kept.push((self.seen, row));
                if self.kept.len() > capacity {
                    self.kept.swap_remove(slot);
                }
            }
        }
        Ok(())
    }

    fn note_broken(&mut self, record: &Record, width: usize) {
        let sample = &mut self.sample;
        sample.broken_rows += 1;
        sample.first_broken.get_or_insert_with(|| {
            let file = &sample.files[sample.files.len() - 1];
            let problem = record
                .fault
                .clone()
                .unwrap_or_else(|| record.wrong_width(width));
            format!("{file}, line {}: {problem}", record.place.line)
        });
    }
}

struct Layout {
    syntax: Syntax,
    names: Option<Vec<String>>,
    width: usize,
    last_line: u64,
}

impl Layout {
    /// `None` for a file without rows.
    fn guess(table: &Table, hints: &Hints, has_header: Option<bool>) -> Result<Option<Self>> {
        if let Some(keys) = table.json_keys(None)? {
            return Ok(Some(Self {
                syntax: Syntax::json(&keys),
                width: keys.len(),
                names: Some(keys),
                last_line: 0,
            }));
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
        Ok(Some(Self {
            syntax: Syntax::Csv(dialect),
            names: has_header.then(|| top.cells.clone()),
            width: top.cells.len(),
            last_line: rows[..first + usize::from(has_header)]
                .last()
                .map_or(0, |row| row.line),
        }))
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
