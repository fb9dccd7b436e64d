//! From the text of one cell, or of one item of a list, to its value.

use std::ops::Range;
use std::sync::LazyLock;

use super::date::read_date;
use super::finder::{ColumnFinder, show};
use super::number::{NotRead, Notation};
use super::spelling::Names;
use crate::job::{DataSpec, DatePart, DecimalMark, FeatureSpec, FeatureType, signed_log, suggest};

/// Above this, a number with a decimal point no longer names one id.
const MAX_EXACT_FLOAT: f64 = (1u64 << 53) as f64;
/// The id -1, which stands for a missing one.
pub(super) const NO_ID: u64 = u64::MAX;

/// Most counts are small, and a logarithm costs more than all else in reading them.
static SMALL_LOGS: LazyLock<Vec<f64>> =
    LazyLock::new(|| (0..4096).map(|count| signed_log(count.into())).collect());

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Missing,
    Number(f64),
    Id(u64),
    /// Text or pixels, among the record's bytes.
    Bytes(Range<usize>),
    /// Among the row's items, and its items' weights if it has any.
    List {
        items: Range<u32>,
        first_weight: u32,
    },
}

impl Value {
    #[inline]
    pub fn text<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        match self {
            Self::Bytes(range) => Some(&bytes[range.clone()]),
            _ => None,
        }
    }
}

pub(super) enum Kind {
    Number,
    /// Its sign times ln(1 + its size).
    Logarithm,
    Date {
        format: String,
        part: DatePart,
        is_id: bool,
    },
    Id {
        size: Option<u64>,
    },
    Text,
    Pixels,
    Path,
    Class(Box<(Names, Vec<String>)>),
}

impl Kind {
    pub fn of(feature: &FeatureSpec) -> Self {
        match feature.kind {
            kind if let Some(format) = &feature.date => Self::Date {
                format: format.clone(),
                part: feature.part.unwrap_or_default(),
                is_id: kind == FeatureType::Identity,
            },
            FeatureType::Numeric if feature.log == Some(true) => Self::Logarithm,
            FeatureType::Numeric | FeatureType::Bucketized => Self::Number,
            FeatureType::Identity => Self::Id { size: feature.size },
            FeatureType::Image if feature.reads_picture_files() => Self::Path,
            FeatureType::Image => Self::Pixels,
            _ => Self::Text,
        }
    }
}

/// A column, where one file has it, and what is read from it.
pub(super) struct Cell {
    pub column: String,
    pub field: usize,
    pub kind: Kind,
}

impl Cell {
    pub fn find(finder: &mut ColumnFinder, column: &str, kind: Kind, user: &str) -> Self {
        Self {
            field: finder.field(column, user),
            column: column.to_owned(),
            kind,
        }
    }

    #[cold]
    pub fn fault(&self, text: &[u8], problem: &str) -> String {
        format!(
            "column {} ({}): {} {problem}",
            self.field + 1,
            self.column,
            show(text)
        )
    }
}

pub(super) struct CellReader {
    missing: Vec<String>,
    /// By first byte: whether any of `missing` starts so.
    may_be_missing: [bool; 256],
    notation: Notation,
    small_logs: &'static [f64],
}

impl CellReader {
    pub fn new(data: &DataSpec, decimal: DecimalMark) -> Self {
        let starts_one = |byte| {
            data.missing
                .iter()
                .any(|text| text.as_bytes().first() == Some(&(byte as u8)))
        };
        Self {
            missing: data.missing.clone(),
            may_be_missing: std::array::from_fn(starts_one),
            notation: Notation {
                decimal,
                is_certain: data.decimal.is_some(),
                units: data.units.clone(),
            },
            small_logs: &SMALL_LOGS,
        }
    }

    #[inline(always)]
    pub fn is_missing(&self, text: &[u8]) -> bool {
        text.first().is_none_or(|&first| {
            self.may_be_missing[usize::from(first)]
                && self.missing.iter().any(|m| m.as_bytes() == text)
        })
    }

    pub fn value(&self, cell: &Cell, bytes: &[u8], range: Range<usize>) -> Result<Value, String> {
        let mut value = Value::Missing;
        self.read(cell, bytes, range, &mut value).map(|()| value)
    }

    /// Takes the commonest cells, text and counts, by a short way. It writes in place, since a value
    /// that is returned and then copied stalls the processor for longer than it took to read.
    #[inline(always)]
    pub fn read(
        &self,
        cell: &Cell,
        bytes: &[u8],
        range: Range<usize>,
        value: &mut Value,
    ) -> Result<(), String> {
        let text = &bytes[range.clone()];
        match cell.kind {
            Kind::Pixels => *value = Value::Bytes(range),
            Kind::Path if self.is_missing(text) => {
                return Err(cell.fault(text, "is a missing value, but a row needs its picture"));
            }
            _ if self.is_missing(text) => *value = Value::Missing,
            Kind::Text | Kind::Path => *value = Value::Bytes(range),
            Kind::Number if let Some(count) = count(text) => *value = Value::Number(count as f64),
            Kind::Logarithm if let Some(count) = count(text) => {
                let known = self.small_logs.get(count as usize).copied();
                *value = Value::Number(known.unwrap_or_else(|| signed_log(count as f64)));
            }
            Kind::Id { size }
                if let Some(id) = count(text)
                    && size.is_none_or(|size| id < size) =>
            {
                *value = Value::Id(id)
            }
            _ => {
                *value = self
                    .any_value(&cell.kind, text)
                    .map_err(|problem| cell.fault(text, &problem))?
            }
        }
        Ok(())
    }

    fn any_value(&self, kind: &Kind, text: &[u8]) -> Result<Value, String> {
        match kind {
            Kind::Number | Kind::Logarithm => match self.notation.read(text) {
                Ok(number) if matches!(kind, Kind::Logarithm) => {
                    Ok(Value::Number(signed_log(number)))
                }
                Ok(number) if (number as f32).is_finite() => Ok(Value::Number(number)),
                Ok(_) => Err("is too large for a 32-bit number".into()),
                Err(NotRead::UnclearMark) => Err(format!(
                    "may not have {:?} as its decimal mark; write all numbers one way, and set data.decimal to \".\" or \",\"",
                    self.notation.decimal.as_char()
                )),
                Err(NotRead::NotANumber) => Err(
                    "is not a number (if it means a missing one, list it in data.missing)".into(),
                ),
            },
            Kind::Date {
                format,
                part,
                is_id,
            } => match read_date(&String::from_utf8_lossy(text), format, *part) {
                Some(number) if *is_id => Ok(Value::Id(number as u64)),
                Some(number) => Ok(Value::Number(number)),
                None => Err(format!("is not a date of the form {format}")),
            },
            Kind::Id { size } => match (read_id(text), *size) {
                (Some(NO_ID), _) => Ok(Value::Missing),
                (Some(id), size) if size.is_none_or(|size| id < size) => Ok(Value::Id(id)),
                (_, Some(size)) => Err(format!("is not a whole number from 0 to {}", size - 1)),
                (_, None) => Err("is not a whole number of at most 64 bits".into()),
            },
            Kind::Class(classes) => classes.0.find(text).map(Value::Id).ok_or_else(|| {
                let advice = suggest(&String::from_utf8_lossy(text), &classes.1);
                format!("is not one of the classes ({advice})")
            }),
            Kind::Text | Kind::Pixels | Kind::Path => unreachable!("these are taken as they are"),
        }
    }
}

/// Digits alone, and too few of them to overflow.
#[inline(always)]
fn count(text: &[u8]) -> Option<u64> {
    let add = |count: u64, byte: &u8| {
        byte.is_ascii_digit()
            .then(|| 10 * count + u64::from(byte - b'0'))
    };
    (text.len() < 20).then(|| text.iter().try_fold(0, add))?
}

/// A negative id is its two's complement. Accepts `7.0` too, which is how pandas writes a column
/// of ids that has gaps.
pub fn read_id(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?;
    let signed = || {
        text.parse::<i64>().ok().or_else(|| {
            let number: f64 = text.parse().ok()?;
            (number.fract() == 0.0 && number.abs() < MAX_EXACT_FLOAT).then_some(number as i64)
        })
    };
    text.parse()
        .ok()
        .or_else(|| signed().map(i64::cast_unsigned))
}
