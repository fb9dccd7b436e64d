//! The sample with names for its columns, less the rows that training will skip.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use super::Corrections;
use crate::data::{NotRead, Notation, Sample, is_total, loose};
use crate::job::{DecimalMark, Format, suggest, usual_missing};

const UNITS: [&str; 6] = ["$", "€", "£", "¥", "₹", "%"];
/// How many of a column's values tell how its numbers are written.
const PROBED_VALUES: usize = 2000;
/// A column is numeric if this share of its values is.
pub const MOSTLY: f64 = 0.9;
/// More broken rows than this share point to a misread file.
const MAX_BROKEN_SHARE: f64 = 0.02;
/// The share of bad rows allowed among those that the sample did not reach.
const UNSEEN_BAD_SHARE: f64 = 0.0001;

pub struct Table {
    pub sample: Sample,
    pub names: Vec<String>,
    pub label: usize,
    pub missing: Vec<String>,
    pub notation: Notation,
    is_whole: bool,
    dropped_rows: usize,
}

impl Table {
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
        let mut table = Self {
            is_whole: sample.is_whole(),
            sample,
            names,
            label: 0,
            missing: [usual_missing(), flags.missing.clone()].concat(),
            notation: Notation::default(),
            dropped_rows: 0,
        };
        table.label = table.find(label).context("--label")?;
        table.check_broken_rows()?;
        table.drop_rows("that repeat the header", |table, cells| {
            cells == table.names
        });
        table.find_notation(flags)?;
        ensure!(
            !table.sample.rows.is_empty(),
            "the data has no rows below its header"
        );
        if matches!(table.sample.format, None | Some(Format::Jsonl)) {
            table.check_ends()?;
        }
        Ok(table)
    }

    /// Whether the sample had every row.
    pub fn is_whole(&self) -> bool {
        self.is_whole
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
            (_, Ok(_)) => bail!("there is no column {name}; positions run from 1 to {count}"),
            _ if self.sample.names.is_none() => bail!(
                "no column is named {name:?}, and the file seems to have no header; give a position from 1 to {count}, or name the columns with --columns"
            ),
            _ => bail!("no column is named {name:?}; {}", suggest(name, names)),
        }
    }

    pub fn is_missing(&self, text: &str) -> bool {
        text.is_empty() || self.missing.iter().any(|missing| missing == text)
    }

    /// A column's values that are not missing, in file order.
    pub fn values(&self, field: usize) -> impl Iterator<Item = &str> {
        let cells = self.sample.rows.iter().map(move |row| &*row.cells[field]);
        cells.filter(|text| !self.is_missing(text))
    }

    pub fn counts(&self, field: usize) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for value in self.values(field) {
            *counts.entry(value).or_default() += 1;
        }
        counts
    }

    pub fn number(&self, text: &str) -> Option<f64> {
        self.notation.read(text.as_bytes()).ok()
    }

    /// The value and where it first appears, for a message.
    pub fn cite(&self, field: usize, value: &str) -> String {
        let row = self
            .sample
            .rows
            .iter()
            .find(|row| row.cells[field] == value);
        let position = row.map(|row| self.sample.position(row)).unwrap_or_default();
        format!("{value:?} ({position})")
    }

    pub fn drop_rows(&mut self, which: &str, is_bad: impl Fn(&Self, &[String]) -> bool) {
        let rows = std::mem::take(&mut self.sample.rows);
        let (bad, good): (Vec<_>, _) = rows.into_iter().partition(|row| is_bad(self, &row.cells));
        self.sample.rows = good;
        self.dropped_rows += bad.len();
        if let Some(first) = bad.first() {
            let (count, position) = (bad.len(), self.sample.position(first));
            warn!("training will skip {count} row(s) {which}, such as {position}");
        }
    }

    pub fn allowed_bad_rows(&self) -> Option<u64> {
        let mut allowed = self.dropped_rows as u64 + self.sample.broken_rows;
        if !self.is_whole {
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

    fn is_numeric(&self, field: usize, notation: &Notation) -> bool {
        let step = self.sample.rows.len().div_ceil(PROBED_VALUES).max(1);
        let (mut values, mut numbers) = (0.0, 0.0);
        for value in self.values(field).step_by(step) {
            values += 1.0;
            numbers += f64::from(notation.read(value.as_bytes()).is_ok());
        }
        numbers > 0.0 && numbers >= MOSTLY * values
    }

    /// Takes the decimal mark and the units that make the most columns numeric.
    fn find_notation(&mut self, flags: &Corrections) -> Result<()> {
        let numeric_with = |decimal| -> Vec<usize> {
            let notation = Notation {
                decimal,
                is_certain: true,
                units: UNITS.map(String::from).to_vec(),
            };
            let fields = 0..self.names.len();
            fields
                .filter(|&field| self.is_numeric(field, &notation))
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
        let mut notation = Notation {
            decimal,
            is_certain: false,
            units: units.map(|unit| unit.to_string()).collect(),
        };
        let unclear =
            cells().find(|(_, text)| notation.read(text.as_bytes()) == Err(NotRead::UnclearMark));
        if let Some((field, text)) = unclear {
            ensure!(
                flags.decimal.is_some() || !is_tie || self.sample.delimiter == Some(','),
                "{} may have a decimal comma or a comma between thousands; say which with --decimal , or --decimal .",
                self.cite(field, text)
            );
        }
        notation.is_certain = unclear.is_some() || decimal == DecimalMark::Comma;
        self.notation = notation;
        Ok(())
    }

    /// Spreadsheets often have units in their first row and sums in their last.
    fn check_ends(&self) -> Result<()> {
        let rows = &self.sample.rows;
        let (first, last) = (&rows[0], &rows[rows.len() - 1]);
        let is_alone =
            |field: usize, text: &str| self.values(field).filter(|v| *v == text).count() == 1;
        let numeric: Vec<_> = (0..self.names.len())
            .filter(|&at| self.is_numeric(at, &self.notation))
            .collect();
        let is_word = |&&at: &&usize| {
            self.number(&first.cells[at]).is_none() && is_alone(at, &first.cells[at])
        };
        ensure!(
            numeric.iter().filter(is_word).count() * 2 <= numeric.len(),
            "{} has words where the other rows have numbers, like a row of units or a second header; remove it",
            self.sample.position(first)
        );
        ensure!(
            !(is_total(last.cells[0].as_bytes()) && is_alone(0, &last.cells[0])),
            "{} holds totals, not data; remove it",
            self.sample.position(last)
        );
        Ok(())
    }
}
