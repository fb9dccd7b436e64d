//! The sample with names for its columns, less the rows that training will skip.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use super::corrections::Corrections;
use crate::data::{
    NumberError, NumberFormat, Sample, is_infinity, is_number_or_truth, is_total, loose,
    unambiguous_mark,
};
use crate::job::{DecimalMark, Format, USUAL_MISSING, first_repeat, suggest};

const UNITS: [&str; 6] = ["$", "€", "£", "¥", "₹", "%"];
/// How many of a column's values tell how its numbers are written.
const PROBED_VALUES: usize = 2000;
/// A column is numeric if this share of its values is.
pub const MOSTLY: f64 = 0.9;
/// More broken rows than this share point to a misread file.
pub const MAX_BROKEN_SHARE: f64 = 0.02;
/// The share of bad rows allowed among those that the sample did not reach.
const UNSEEN_BAD_SHARE: f64 = 0.0001;

pub struct SampleTable {
    pub sample: Sample,
    pub names: Vec<String>,
    pub label: usize,
    /// The spellings of a missing value that the user gave.
    missing: Vec<String>,
    /// Those that the job must list, by column.
    pub missing_in: BTreeMap<String, BTreeSet<String>>,
    /// The label's classes are words, so `NA` is one of them.
    has_named_classes: bool,
    pub number_format: NumberFormat,
    dropped_rows: usize,
}

impl SampleTable {
    pub fn new(sample: Sample, label: &str, flags: &Corrections) -> Result<Self> {
        let names = match &sample.names {
            Some(names) => names.clone(),
            None if !flags.columns.is_empty() => flags.columns.clone(),
            None => {
                info!(
                    "no header, so the columns are called column_1 and so on; see --columns and --header"
                );
                (1..=sample.width)
                    .map(|at| format!("column_{at}"))
                    .collect()
            }
        };
        ensure!(
            names.len() == sample.width,
            "--columns has {} names, but the rows have {} fields",
            names.len(),
            sample.width
        );
        if let Some(name) = first_repeat(&flags.columns) {
            bail!("--columns names {name:?} twice; give each column its own name");
        }
        let mut table = Self {
            sample,
            names,
            label: 0,
            missing: flags.missing.clone(),
            missing_in: BTreeMap::new(),
            has_named_classes: false,
            number_format: NumberFormat::default(),
            dropped_rows: 0,
        };
        table.label = table.find(label).context("--label")?;
        table.check_broken_rows()?;
        table.drop_rows("that repeat the header", |table, cells| {
            cells == table.names
        });
        // Typed numbers say nothing of how text is written, and are then spelled to fit.
        let floats = table.take_floats();
        table.infer_number_format(flags)?;
        let mark = table.number_format.decimal.as_char().to_string();
        for (row, field, text) in floats {
            table.sample.rows[row].cells[field] = text.replace('.', &mark);
        }
        table.settle_missing_labels();
        ensure!(
            !table.sample.rows.is_empty(),
            "the data has no rows below its header"
        );
        if matches!(
            table.sample.format,
            None | Some(Format::Jsonl | Format::Xlsx)
        ) {
            table.check_ends()?;
        }
        Ok(table)
    }

    /// A column by its name, or else by its position.
    pub fn find(&self, name: &str) -> Result<usize> {
        let (names, count) = (&self.names, self.names.len() as i64);
        let exactly = names.iter().position(|own| own == name);
        let loosely = || names.iter().position(|own| loose(own) == loose(name));
        match (exactly.or_else(loosely), name.parse::<i64>()) {
            (Some(field), _) => Ok(field),
            (_, Ok(at)) if (1..=count).contains(&at) => Ok(at as usize - 1),
            (_, Ok(at)) if (-count..0).contains(&at) => Ok((count + at) as usize),
            (_, Ok(_)) => bail!(
                "there is no column {name}; positions run from 1 to {count}, and see --header"
            ),
            _ if self.sample.names.is_none() => bail!(
                "no column is named {name:?}, and the file seems to have no header; give a position from 1 to {count}, or name the columns with --columns"
            ),
            _ => bail!("no column is named {name:?}; {}", suggest(name, names)),
        }
    }

    /// Guesses pass over `NA` and the like in any feature, though among words the model keeps them.
    pub fn is_missing(&self, field: usize, text: &str) -> bool {
        let may_be_usual = field != self.label || !self.has_named_classes;
        text.is_empty()
            || (may_be_usual && is_usual_missing(text))
            || self.missing.iter().any(|missing| missing == text)
    }

    /// Those of `NA` and the like that a column has, if its other values are numbers or truth values.
    pub fn usual_missing_in(&self, field: usize) -> BTreeSet<String> {
        let is_unnamed = |text| is_number_or_truth(text) || self.number(text).is_some();
        let cells = self.sample.rows.iter().map(|row| &row.cells[field]);
        let usual = BTreeSet::from_iter(cells.filter(|text| is_usual_missing(text)).cloned());
        let unnamed = || self.values(field).filter(|text| is_unnamed(text)).count();
        match !usual.is_empty() && 2 * unnamed() > self.values(field).count() {
            true => usual,
            false => BTreeSet::new(),
        }
    }

    pub fn add_missing(&mut self, field: usize, words: BTreeSet<String>) {
        if !words.is_empty() {
            self.missing_in.insert(self.names[field].clone(), words);
        }
    }

    fn settle_missing_labels(&mut self) {
        let words = self.usual_missing_in(self.label);
        self.has_named_classes = words.is_empty();
        self.add_missing(self.label, words);
        if let Some(word) = self.values(self.label).find(|text| is_usual_missing(text)) {
            let (name, word) = (&self.names[self.label], self.quote(self.label, word));
            warn!(
                "{name}: {word} is taken for a class; if it marks a missing label, see --missing"
            );
        }
    }

    /// A column's values that are not missing, in file order.
    pub fn values(&self, field: usize) -> impl Iterator<Item = &str> {
        let cells = self.sample.rows.iter().map(move |row| &*row.cells[field]);
        cells.filter(move |text| !self.is_missing(field, text))
    }

    pub fn counts(&self, field: usize) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for value in self.values(field) {
            *counts.entry(value).or_default() += 1;
        }
        counts
    }

    pub fn number(&self, text: &str) -> Option<f64> {
        let number = self.number_format.read(text.as_bytes()).ok();
        number.filter(|&number| (number as f32).is_finite())
    }

    /// A column's values that are numbers, in file order.
    pub fn numbers(&self, field: usize) -> Vec<f64> {
        Vec::from_iter(self.values(field).filter_map(|text| self.number(text)))
    }

    /// The value and where it first appears, for a message.
    pub fn quote(&self, field: usize, value: &str) -> String {
        let mut rows = self.sample.rows.iter();
        let row = rows.find(|row| row.cells[field] == value);
        let position = row.map(|row| self.sample.location(row)).unwrap_or_default();
        format!("{value:?} ({position})")
    }

    pub fn drop_rows(&mut self, which: &str, is_bad: impl Fn(&Self, &[String]) -> bool) {
        let rows = std::mem::take(&mut self.sample.rows);
        let (bad, good): (Vec<_>, _) = rows.into_iter().partition(|row| is_bad(self, &row.cells));
        self.sample.rows = good;
        self.dropped_rows += bad.len();
        if let Some(first) = bad.first() {
            let (count, position) = (bad.len(), self.sample.location(first));
            warn!("training will skip {count} row(s) {which}, such as {position}");
        }
    }

    pub fn allowed_bad_rows(&self) -> Option<u64> {
        let mut allowed = self.dropped_rows as u64 + self.sample.broken_rows;
        if !self.sample.is_whole {
            let share = allowed as f64 / (self.sample.rows.len() + self.dropped_rows) as f64;
            allowed = ((2.0 * share + UNSEEN_BAD_SHARE) * self.sample.total_rows as f64) as u64;
        }
        (allowed > 0).then_some(allowed)
    }

    fn check_broken_rows(&self) -> Result<()> {
        let Some(first) = &self.sample.first_broken else {
            return Ok(());
        };
        let count = self.sample.broken_rows;
        ensure!(
            count == 1 || count as f64 <= MAX_BROKEN_SHARE * self.sample.total_rows as f64,
            "{first}, and {count} rows are like it; fix them, or see --delimiter and --header"
        );
        warn!("training will skip {count} broken row(s), such as {first}");
        Ok(())
    }

    fn is_numeric(&self, field: usize, number_format: &NumberFormat) -> bool {
        let step = self.sample.rows.len().div_ceil(PROBED_VALUES).max(1);
        let (mut values, mut numbers) = (0.0, 0.0);
        for value in self.values(field).step_by(step) {
            values += 1.0;
            numbers += f64::from(number_format.read(value.as_bytes()).is_ok());
        }
        numbers > 0.0 && numbers >= MOSTLY * values
    }

    /// Each with its row and field.
    fn take_floats(&mut self) -> Vec<(usize, usize, String)> {
        let mut floats = Vec::new();
        for (at, row) in self.sample.rows.iter_mut().enumerate() {
            let take = |&field: &usize| (at, field, std::mem::take(&mut row.cells[field]));
            floats.extend(row.floats.iter().map(take));
        }
        floats
    }

    /// Takes the decimal mark and the units that make the most columns numeric.
    fn infer_number_format(&mut self, flags: &Corrections) -> Result<()> {
        let numeric_with = |decimal| -> Vec<usize> {
            let number_format = NumberFormat {
                decimal,
                is_certain: true,
                units: UNITS.map(String::from).to_vec(),
            };
            let fields = 0..self.names.len();
            fields
                .filter(|&field| self.is_numeric(field, &number_format))
                .collect()
        };
        let [point, comma] = [DecimalMark::Point, DecimalMark::Comma].map(numeric_with);
        let is_tie = point.len() == comma.len();
        let (decimal, fields) = match flags.decimal.as_deref() {
            Some(",") => (DecimalMark::Comma, comma),
            None if comma.len() > point.len() => (DecimalMark::Comma, comma),
            _ => (DecimalMark::Point, point),
        };
        let cells = || {
            fields
                .iter()
                .flat_map(|&at| self.values(at).map(move |text| (at, text)))
        };
        let units = UNITS
            .iter()
            .filter(|unit| cells().any(|(_, text)| text.contains(*unit)));
        let mut number_format = NumberFormat {
            decimal,
            is_certain: false,
            units: units.map(|unit| unit.to_string()).collect(),
        };
        let unclear = cells()
            .find(|(_, text)| number_format.read(text.as_bytes()) == Err(NumberError::UnclearMark));
        if let Some((field, text)) = unclear {
            ensure!(
                flags.decimal.is_some() || !is_tie || self.sample.delimiter == Some(','),
                "{} may have a decimal comma or a comma between thousands; say which with --decimal , or --decimal .",
                self.quote(field, text)
            );
        }
        // Where semicolons delimit, commas are often the decimal mark, so 4.674 may be a whole number.
        let dotted = || cells().filter(|(_, text)| text.contains('.'));
        if let Some((field, text)) = dotted().next()
            && (self.sample.delimiter, decimal, is_tie) == (Some(';'), DecimalMark::Point, true)
        {
            ensure!(
                flags.decimal.is_some()
                    || dotted().any(|(_, text)| unambiguous_mark(text).is_some()),
                "{} may have a decimal point or a point between thousands; say which with --decimal . or --decimal ,",
                self.quote(field, text)
            );
        }
        number_format.is_certain = unclear.is_some() || decimal == DecimalMark::Comma;
        self.number_format = number_format;
        Ok(())
    }

    /// Spreadsheets often have units in their first row and sums in their last.
    fn check_ends(&self) -> Result<()> {
        let rows = &self.sample.rows;
        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        let is_alone =
            |field: usize, text: &str| self.values(field).filter(|v| *v == text).count() == 1;
        let numeric: Vec<_> = (0..self.names.len())
            .filter(|&at| self.is_numeric(at, &self.number_format))
            .collect();
        let is_word = |&&at: &&usize| {
            self.number(&first.cells[at]).is_none() && is_alone(at, &first.cells[at])
        };
        ensure!(
            numeric.iter().filter(is_word).count() * 2 <= numeric.len(),
            "{} has words where the other rows have numbers, like a row of units or a second header; remove it",
            self.sample.location(first)
        );
        ensure!(
            !(is_total(last.cells[0].as_bytes()) && is_alone(0, &last.cells[0])),
            "{} holds totals, not data; remove it",
            self.sample.location(last)
        );
        Ok(())
    }
}

fn is_usual_missing(text: &str) -> bool {
    USUAL_MISSING.contains(&text) || is_infinity(text.as_bytes())
}
