//! Checks a record's cells. This alone decides which rows are bad, for the survey and for training.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::data_of;
use super::record::Record;
use crate::job::{FeatureType, Job, LabelType, MAX_IDS, suggest};

/// Longer values are cut short in messages.
const MAX_SHOWN_CHARS: usize = 60;
/// Above this, a number with a decimal point no longer names one id.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;

/// Numbers for a list of names. Only looked up, so its order reaches no result.
pub(super) type Numbering = hashbrown::HashMap<Box<[u8]>, u64, foldhash::fast::RandomState>;

pub(super) fn numbering(names: &[String]) -> Numbering {
    let keys = names.iter().map(|name| name.as_bytes().into());
    keys.zip(0..).collect()
}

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
    Id {
        size: u64,
    },
    Text,
    Pixels,
    Class {
        known: Numbering,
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
    width: usize,
}

impl Parser {
    /// `columns` are the names of one file's fields.
    pub fn new(job: &Job, columns: &[String], labels: Labels) -> Result<Self> {
        let data = data_of(job)?;
        let mut cells = Vec::new();
        for feature in &job.features {
            for column in feature.sources() {
                let kind = match feature.kind {
                    FeatureType::Numeric | FeatureType::Bucketized => Kind::Number,
                    FeatureType::Identity => Kind::Id {
                        size: feature.size.unwrap_or(MAX_IDS),
                    },
                    FeatureType::Image => Kind::Pixels,
                    _ => Kind::Text,
                };
                let user = format!("the feature {:?}", feature.name);
                cells.push(Cell::new(columns, column, kind, &user)?);
            }
        }
        let kind = match (labels, data.label.kind) {
            (Labels::Ignored, _) => None,
            (_, LabelType::Number) => Some(Kind::Number),
            (Labels::Read(None), _) => Some(Kind::Text),
            (Labels::Read(Some(names)), _) => Some(Kind::Class {
                known: numbering(names),
                names: names.to_vec(),
            }),
        };
        let label = kind.map(|kind| Cell::new(columns, &data.label.column, kind, "data.label"));
        let weight = data.weight.as_ref().filter(|_| label.is_some());
        let weight = weight.map(|column| Cell::new(columns, column, Kind::Number, "data.weight"));
        Ok(Self {
            cells,
            weight: weight.transpose()?,
            label: label.transpose()?,
            label_suffix: data.label.strip_suffix.clone().unwrap_or_default(),
            missing: data.missing.clone(),
            width: columns.len(),
        })
    }

    /// Fills `values`, or says what is wrong with the row.
    pub fn parse(&self, record: &Record, values: &mut Vec<Value>) -> Result<(), String> {
        if record.fields.len() != self.width {
            let (found, line) = (record.fields.len(), record.texts().join(","));
            let line = show(line.as_bytes());
            return Err(format!(
                "{line} has {found} fields where {} belong",
                self.width
            ));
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
            Kind::Number => match fast_float2::parse::<f64, _>(text) {
                Ok(number) if (number as f32).is_finite() => return Ok(Value::Number(number)),
                Ok(number) if number.is_finite() => "is too large for a 32-bit number".into(),
                _ => "is not a number (if it means a missing one, list it in data.missing)".into(),
            },
            Kind::Id { size } => match whole_number(text) {
                Some(id) if id < *size => return Ok(Value::Id(id)),
                _ => format!("is not a whole number from 0 to {}", size - 1),
            },
            Kind::Text if text.is_ascii() || str::from_utf8(text).is_ok() => {
                return Ok(Value::Bytes(range));
            }
            Kind::Text => "is not UTF-8 text (save the file as UTF-8)".into(),
            Kind::Class { known, names } => match known.get(text) {
                Some(&class) => return Ok(Value::Id(class)),
                None => {
                    let advice = suggest(&String::from_utf8_lossy(text), names);
                    format!("is not one of the classes ({advice})")
                }
            },
        };
        Err(cell.fault(text, &problem))
    }
}

impl Cell {
    fn new(columns: &[String], column: &str, kind: Kind, user: &str) -> Result<Self> {
        let mut fields = (0..columns.len()).filter(|&field| columns[field] == column);
        let Some(field) = fields.next() else {
            let names: Vec<String> = columns.iter().map(|name| shorten(name)).collect();
            bail!(
                "no column is named {column:?}, which {user} reads; {}",
                suggest(column, &names)
            );
        };
        ensure!(
            fields.next().is_none(),
            "two columns are named {column:?}, which {user} reads; rename one"
        );
        let column = column.to_owned();
        Ok(Self {
            column,
            field,
            kind,
        })
    }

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
