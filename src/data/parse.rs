//! Checks a record's cells. This alone decides which rows are bad, for the survey and for training.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::data_of;
use super::date::read_date;
use super::number::{NotRead, Notation};
use super::record::Record;
use super::spelling::Names;
use crate::job::{
    DatePart, DecimalMark, FeatureType, Job, LabelType, MAX_IDS, signed_log, suggest,
};

/// Longer values are cut short in messages.
const MAX_SHOWN_CHARS: usize = 60;
/// How many absent columns an error lists.
const MAX_LISTED_COLUMNS: usize = 10;
/// Above this, a number with a decimal point no longer names one id.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Missing,
    Number(f64),
    Id(u64),
    /// Text or pixels, among the record's bytes.
    Bytes(Range<usize>),
}

/// What a reader does with the label column.
#[derive(Clone, Copy)]
pub(super) enum Labels<'a> {
    /// It may be absent.
    Ignored,
    /// Classes must be among these, if they are known yet.
    Read(Option<&'a [String]>),
}

enum Kind {
    Number,
    /// Its sign times ln(1 + its size).
    Logarithm,
    Date {
        format: String,
        part: DatePart,
        is_id: bool,
    },
    Id {
        size: u64,
    },
    Text,
    Pixels,
    Class {
        known: Names,
        names: Vec<String>,
    },
}

struct Cell {
    column: String,
    field: usize,
    kind: Kind,
}

/// Reads one value for each column of each feature, in the job's order, then the row's weight if
/// the job has one, and then the label.
pub(super) struct Parser {
    cells: Vec<Cell>,
    weight: Option<Cell>,
    label: Option<Cell>,
    label_suffix: String,
    missing: Vec<String>,
    notation: Notation,
    width: usize,
}

impl Parser {
    /// `columns` are the names of one file's fields.
    pub fn new(
        job: &Job,
        columns: &[String],
        labels: Labels,
        decimal: DecimalMark,
    ) -> Result<Self> {
        let data = data_of(job)?;
        let (mut cells, mut finder) = (Vec::new(), ColumnFinder::new(columns));
        for feature in &job.features {
            for column in feature.sources() {
                let kind = match feature.kind {
                    kind if let Some(format) = &feature.date => Kind::Date {
                        format: format.clone(),
                        part: feature.part.unwrap_or_default(),
                        is_id: kind == FeatureType::Identity,
                    },
                    FeatureType::Numeric if feature.log == Some(true) => Kind::Logarithm,
                    FeatureType::Numeric | FeatureType::Bucketized => Kind::Number,
                    FeatureType::Identity => Kind::Id {
                        size: feature.size.unwrap_or(MAX_IDS),
                    },
                    FeatureType::Image => Kind::Pixels,
                    _ => Kind::Text,
                };
                let user = format!("the feature {:?}", feature.name);
                cells.push(finder.cell(column, kind, &user));
            }
        }
        let kind = match (labels, data.label.kind) {
            (Labels::Ignored, _) => None,
            (_, LabelType::Number) => Some(Kind::Number),
            (Labels::Read(None), _) => Some(Kind::Text),
            (Labels::Read(Some(names)), _) => Some(Kind::Class {
                known: Names::new(names),
                names: names.to_vec(),
            }),
        };
        let label = kind.map(|kind| finder.cell(&data.label.column, kind, "data.label"));
        let weight = data.weight.as_ref().filter(|_| label.is_some());
        let weight = weight.map(|column| finder.cell(column, Kind::Number, "data.weight"));
        finder.finish()?;
        Ok(Self {
            cells,
            weight,
            label,
            label_suffix: data.label.strip_suffix.clone().unwrap_or_default(),
            missing: data.missing.clone(),
            notation: Notation {
                decimal,
                is_certain: data.decimal.is_some(),
                units: data.units.clone(),
            },
            width: columns.len(),
        })
    }

    /// Fills `values`, or says what is wrong with the row.
    pub fn parse(&self, record: &Record, values: &mut Vec<Value>) -> Result<(), String> {
        if let Some(fault) = &record.fault {
            return Err(fault.clone());
        }
        if record.fields.len() != self.width {
            return Err(record.wrong_width(self.width));
        }
        let mut named = self.cells.iter().chain(&self.label);
        // One column alone may hold its own name by chance.
        if named.clone().count() > 1 && named.all(|cell| cell.holds_own_name(record)) {
            return Err("the header line appears again".into());
        }
        values.clear();
        for cell in &self.cells {
            values.push(self.value(cell, record, record.fields[cell.field].clone())?);
        }
        if let Some(cell) = &self.weight {
            values.push(self.weight(cell, record)?);
        }
        if let Some(cell) = &self.label {
            values.push(self.label(cell, record)?);
        }
        Ok(())
    }

    fn weight(&self, cell: &Cell, record: &Record) -> Result<Value, String> {
        match self.value(cell, record, record.fields[cell.field].clone()) {
            Ok(Value::Number(weight)) if weight >= 0.0 => Ok(Value::Number(weight)),
            _ => Err(cell.fault(
                record.field(cell.field),
                "is not a weight; use a number, 0 or more",
            )),
        }
    }

    fn label(&self, cell: &Cell, record: &Record) -> Result<Value, String> {
        let text = record.field(cell.field);
        let mut range = record.fields[cell.field].clone();
        if text.ends_with(self.label_suffix.as_bytes()) {
            range.end -= self.label_suffix.len();
        }
        match self.value(cell, record, range)? {
            Value::Missing => {
                Err(cell.fault(text, "is a missing value, but a row needs its label"))
            }
            value => Ok(value),
        }
    }

    #[inline]
    fn value(&self, cell: &Cell, record: &Record, range: Range<usize>) -> Result<Value, String> {
        let text = &record.bytes[range.clone()];
        let is_missing = || text.is_empty() || self.missing.iter().any(|m| m.as_bytes() == text);
        let problem = match &cell.kind {
            Kind::Pixels => return Ok(Value::Bytes(range)),
            _ if is_missing() => return Ok(Value::Missing),
            Kind::Number | Kind::Logarithm => match self.notation.read(text) {
                Ok(number) if matches!(cell.kind, Kind::Logarithm) => {
                    return Ok(Value::Number(signed_log(number)));
                }
                Ok(number) if (number as f32).is_finite() => return Ok(Value::Number(number)),
                Ok(_) => "is too large for a 32-bit number".into(),
                Err(NotRead::UnclearMark) => format!(
                    "may not have {:?} as its decimal mark; write all numbers one way, and set data.decimal to \".\" or \",\"",
                    self.notation.decimal.as_char()
                ),
                Err(NotRead::NotANumber) => {
                    "is not a number (if it means a missing one, list it in data.missing)".into()
                }
            },
            Kind::Date {
                format,
                part,
                is_id,
            } => match read_date(&String::from_utf8_lossy(text), format, *part) {
                Some(number) if *is_id => return Ok(Value::Id(number as u64)),
                Some(number) => return Ok(Value::Number(number)),
                None => format!("is not a date of the form {format}"),
            },
            Kind::Id { size } => match whole_number(text) {
                Some(id) if id < *size => return Ok(Value::Id(id)),
                _ => format!("is not a whole number from 0 to {}", size - 1),
            },
            Kind::Text => return Ok(Value::Bytes(range)),
            Kind::Class { known, names } => match known.find(text) {
                Some(class) => return Ok(Value::Id(class)),
                None => {
                    let advice = suggest(&String::from_utf8_lossy(text), names);
                    format!("is not one of the classes ({advice})")
                }
            },
        };
        Err(cell.fault(text, &problem))
    }
}

/// Looks columns up in a header, and then reports all that it lacks.
pub(super) struct ColumnFinder<'a> {
    columns: &'a [String],
    names: Names,
    problems: Vec<String>,
    unlisted: usize,
}

impl<'a> ColumnFinder<'a> {
    pub fn new(columns: &'a [String]) -> Self {
        Self {
            columns,
            names: Names::new(columns),
            problems: Vec::new(),
            unlisted: 0,
        }
    }

    /// Of no use unless [`Self::finish`] succeeds.
    pub fn field(&mut self, column: &str, user: &str) -> usize {
        if let Some(field) = self.names.find(column.as_bytes()) {
            return field as usize;
        }
        if self.problems.len() == MAX_LISTED_COLUMNS {
            self.unlisted += 1;
        } else if self.names.has(column) {
            let problem =
                format!("two columns are named {column:?}, which {user} reads; rename one");
            self.problems.push(problem);
        } else {
            let names: Vec<String> = self.columns.iter().map(|name| shorten(name)).collect();
            let advice = suggest(column, &names);
            let mut problem = format!("no column is named {column:?}, which {user} reads");
            if !self
                .problems
                .iter()
                .any(|earlier| earlier.ends_with(&advice))
            {
                problem = format!("{problem}; {advice}");
            }
            self.problems.push(problem);
        }
        0
    }

    fn cell(&mut self, column: &str, kind: Kind, user: &str) -> Cell {
        Cell {
            field: self.field(column, user),
            column: column.to_owned(),
            kind,
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if self.unlisted > 0 {
            self.problems
                .push(format!("and so for {} more", self.unlisted));
        }
        ensure!(self.problems.is_empty(), self.problems.join("\n  "));
        Ok(())
    }
}

impl Cell {
    fn holds_own_name(&self, record: &Record) -> bool {
        record.field(self.field) == self.column.as_bytes()
    }

    #[cold]
    fn fault(&self, text: &[u8], problem: &str) -> String {
        format!(
            "column {} ({}): {} {problem}",
            self.field + 1,
            self.column,
            show(text)
        )
    }
}

/// Accepts `7.0` too, which is how pandas writes a column of ids that has gaps.
fn whole_number(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?;
    text.parse().ok().or_else(|| {
        let number: f64 = text.parse().ok()?;
        let is_whole = number.fract() == 0.0 && (0.0..MAX_EXACT_FLOAT).contains(&number);
        is_whole.then_some(number as u64)
    })
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A value in quotes, safe to print.
pub(super) fn show(text: &[u8]) -> String {
    format!("{:?}", shorten(&String::from_utf8_lossy(text)))
}
