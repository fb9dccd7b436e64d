//! From one cell, or one item of a list, to the value that its feature reads.

use std::ops::Range;
use std::sync::LazyLock;

use super::date::{Moment, date_part, read_clock, read_moment, read_other_form};
use super::datum::{Datum, Note, Notes, append};
use super::key::{MAX_EXACT_FLOAT, RoundedId, is_plain, key};
use super::missing::Missing;
use super::number::{NumberError, NumberFormat};
use super::single::widen;
use super::spelling::{NameIndex, compose, decode_cell, show};
use crate::job::{
    DataSpec, DatePart, DecimalMark, FeatureSpec, FeatureType, Zone, signed_log, suggest,
};

/// The id -1, which stands for a missing one.
pub const NO_ID: u64 = u64::MAX;
const ROUNDED_ID: &str = "is an id that a float has rounded, so its last digits are lost; save the column as whole numbers or as text";

/// Most counts are small, and a logarithm costs more than all else in reading them.
static SMALL_LOGS: LazyLock<Vec<f64>> =
    LazyLock::new(|| (0..4096).map(|count| signed_log(count.into())).collect());

/// The same whichever format held it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Missing,
    Number(f64),
    Id(u64),
    /// A category's key, a path or pixels, among the record's bytes.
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

pub enum CellType {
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
    Category,
    Pixels,
    Path,
    Class(Box<(NameIndex, Vec<String>)>),
}

impl CellType {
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
            FeatureType::Image if feature.reads_image_files() => Self::Path,
            FeatureType::Image => Self::Pixels,
            _ => Self::Category,
        }
    }
}

/// A column, where one file has it, and what is read from it.
pub struct Cell {
    pub column: String,
    pub field: usize,
    pub kind: CellType,
    pub missing: Missing,
    /// Its place among the fields is one that the user knows.
    pub is_numbered: bool,
}

impl Cell {
    pub fn new(data: &DataSpec, column: &str, field: usize, kind: CellType) -> Self {
        let is_category = matches!(kind, CellType::Category | CellType::Class(_));
        let date_format = match &kind {
            CellType::Date { format, .. } => Some(&**format),
            _ => None,
        };
        Self {
            column: column.to_owned(),
            field,
            missing: Missing::new(data, column, is_category, date_format),
            kind,
            is_numbered: true,
        }
    }

    #[cold]
    pub fn error(&self, text: &str, problem: &str) -> String {
        let (column, text) = (&self.column, show(text.as_bytes()));
        match self.is_numbered {
            true => format!("column {} ({column}): {text} {problem}", self.field + 1),
            false => format!("column {column}: {text} {problem}"),
        }
    }
}

pub struct CellReader {
    number_format: NumberFormat,
    zone: Zone,
    /// See [`DataSpec::reads_as_text`].
    as_text: bool,
    /// Whether a date may be in another form than its feature's.
    takes_other_dates: bool,
    small_logs: &'static [f64],
}

impl CellReader {
    /// Without a `decimal` mark it takes the job's, but no point for a mark between thousands alone.
    pub fn new(data: &DataSpec, decimal: Option<DecimalMark>, is_predicting: bool) -> Self {
        let is_stated = decimal.is_some() || data.reads_as_text();
        Self {
            number_format: NumberFormat {
                decimal: decimal.or(data.decimal).unwrap_or_default(),
                is_certain: (data.decimal)
                    .is_some_and(|mark| is_stated || mark == DecimalMark::Point),
                units: data.units.clone(),
            },
            zone: data.timezone.unwrap_or_default(),
            as_text: data.reads_as_text(),
            takes_other_dates: is_predicting || !data.reads_as_text(),
            small_logs: &SMALL_LOGS,
        }
    }

    /// Takes the commonest cells, which are text, counts and floats, by a short way. False for any
    /// other, which is left to [`Self::value`]. It reads and writes in place, since an enum that is
    /// built and then copied stalls the processor for longer than it takes to read a cell.
    /// `kind` is the cell's: a loop that passes a constant has no branch on it.
    #[inline(always)]
    pub fn read_usual(
        &self,
        cell: &Cell,
        kind: &CellType,
        datum: &Datum,
        bytes: &[u8],
        value: &mut Value,
    ) -> bool {
        match *datum {
            Datum::Text(span) => self.read_usual_text(cell, kind, span.range(), bytes, value),
            _ if self.as_text => false,
            Datum::Float(number) => usual_number(cell, kind, number, value),
            Datum::Single(number) => usual_number(cell, kind, widen(number), value),
            Datum::Int(number) => usual_number(cell, kind, number as f64, value),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn read_usual_text(
        &self,
        cell: &Cell,
        kind: &CellType,
        place: Range<usize>,
        bytes: &[u8],
        value: &mut Value,
    ) -> bool {
        let text = &bytes[place.clone()];
        match *kind {
            CellType::Path => return false,
            CellType::Pixels => *value = Value::Bytes(place),
            _ if cell.missing.has_text(text) => *value = Value::Missing,
            CellType::Category if is_plain(text) => *value = Value::Bytes(place),
            CellType::Number if let Some(count) = count(text) => {
                *value = Value::Number(count as f64)
            }
            CellType::Logarithm if let Some(count) = count(text) => {
                let known = self.small_logs.get(count as usize).copied();
                *value = Value::Number(known.unwrap_or_else(|| signed_log(count as f64)));
            }
            CellType::Number | CellType::Logarithm
                if self.number_format.decimal == DecimalMark::Point =>
            {
                return fast_float2::parse(text)
                    .is_ok_and(|number| usual_number(cell, kind, number, value));
            }
            CellType::Id { size }
                if let Some(id) = count(text)
                    && size.is_none_or(|size| id < size) =>
            {
                *value = Value::Id(id)
            }
            _ => return false,
        }
        true
    }

    /// `bytes` are the record's, and gain the key if it is not among them.
    pub fn value(
        &self,
        cell: &Cell,
        datum: Datum,
        bytes: &mut Vec<u8>,
        notes: &mut Notes,
    ) -> Result<Value, String> {
        let datum = self.as_read(datum, bytes);
        let note = &mut |note| notes.push((cell.field, note));
        self.any_value(cell, datum, bytes, note)
            .map_err(|problem| cell.error(&datum.text(bytes), &problem))
    }

    /// What `"values": "text"` makes of a typed value. A number keeps its point as its decimal mark.
    pub fn as_read(&self, datum: Datum, bytes: &mut Vec<u8>) -> Datum {
        match datum {
            _ if !self.as_text => datum,
            Datum::Bytes(span) => {
                let text = decode_cell(bytes[span.range()].trim_ascii(), true).unwrap_or_default();
                let text = compose(text).into_owned();
                Datum::Text(append(bytes, text))
            }
            Datum::Float(_) | Datum::Single(_) | Datum::Digits(_) => {
                Datum::Digits(datum.spell(bytes))
            }
            _ => Datum::Text(datum.spell(bytes)),
        }
    }

    fn any_value(
        &self,
        cell: &Cell,
        datum: Datum,
        bytes: &mut Vec<u8>,
        note: &mut dyn FnMut(Note),
    ) -> Result<Value, String> {
        let is_missing = match datum {
            Datum::Null => true,
            Datum::Float(number) => number.is_nan(),
            Datum::Single(number) => number.is_nan(),
            Datum::Text(text) | Datum::Digits(text) | Datum::Bytes(text) => {
                cell.missing.has_text(&bytes[text.range()])
            }
            _ => false,
        };
        match &cell.kind {
            _ if is_missing => Ok(Value::Missing),
            CellType::Date { .. } | CellType::Id { .. }
                if !self.as_text && datum.is_infinite(bytes) =>
            {
                Ok(Value::Missing)
            }
            CellType::Pixels | CellType::Path => Ok(Value::Bytes(datum.spell(bytes).range())),
            CellType::Number | CellType::Logarithm => self.number(cell, datum, bytes),
            CellType::Date {
                format,
                part,
                is_id,
            } => {
                // A day such as 20310125 may have become a float.
                let is_number = datum.number(bytes).is_some() || format == "%Y%m%d";
                let moment = match datum {
                    Datum::Date(day) => Moment::as_written(day.into()),
                    Datum::Time(moment) => moment,
                    _ => {
                        let Some(text) = self.key(cell, datum, bytes, note, is_number)? else {
                            return Ok(Value::Missing);
                        };
                        let text = String::from_utf8_lossy(&bytes[text]);
                        if text
                            .parse()
                            .is_ok_and(|count| cell.missing.has_number(count))
                        {
                            return Ok(Value::Missing);
                        }
                        self.moment(&text, format)?
                    }
                };
                let local = moment.in_zone(self.zone);
                if cell.missing.has_time(moment.clock) || cell.missing.has_time(local) {
                    return Ok(Value::Missing);
                }
                note(Note::Time {
                    has_zone: moment.has_zone,
                });
                let number = date_part(local, *part);
                Ok(match is_id {
                    true => Value::Id(number as u64),
                    false => Value::Number(number),
                })
            }
            kind => {
                let Some(key) = self.key(cell, datum, bytes, note, true)? else {
                    return Ok(Value::Missing);
                };
                let text = &bytes[key.clone()];
                match kind {
                    CellType::Id { size } => id(text, *size),
                    CellType::Class(classes) => {
                        classes.0.find(text).map(Value::Id).ok_or_else(|| {
                            let advice = suggest(&String::from_utf8_lossy(text), &classes.1);
                            format!("is not one of the classes ({advice})")
                        })
                    }
                    _ => Ok(Value::Bytes(key)),
                }
            }
        }
    }

    /// Its key, or its spelling if it needs none. `None` if that counts as missing, as -999.0 may.
    fn key(
        &self,
        cell: &Cell,
        datum: Datum,
        bytes: &mut Vec<u8>,
        note: &mut dyn FnMut(Note),
        needs_key: bool,
    ) -> Result<Option<Range<usize>>, String> {
        if self.as_text || !needs_key {
            return Ok(Some(datum.spell(bytes).range()));
        }
        let is_listed = (datum.number(bytes)).is_some_and(|number| cell.missing.has_number(number));
        if is_listed {
            return Ok(None);
        }
        let key = key(datum, bytes, note).map_err(|RoundedId| ROUNDED_ID)?;
        Ok(Some(key).filter(|key| !cell.missing.has_text(&bytes[key.clone()])))
    }

    fn number(&self, cell: &Cell, datum: Datum, bytes: &[u8]) -> Result<Value, String> {
        let number = match datum {
            Datum::Text(text) | Datum::Bytes(text) => {
                self.number_format.read(bytes[text.range()].trim_ascii())
            }
            _ => datum.number(bytes).ok_or(NumberError::NotANumber),
        };
        match number {
            Ok(number) if cell.missing.has_number(number) => Ok(Value::Missing),
            Ok(number) if number.is_finite() && matches!(cell.kind, CellType::Logarithm) => {
                Ok(Value::Number(signed_log(number)))
            }
            Ok(number) if (number as f32).is_finite() => Ok(Value::Number(number)),
            _ if !self.as_text && datum.is_infinite(bytes) => Ok(Value::Missing),
            Ok(_) => Err("is too large for a 32-bit number".into()),
            Err(NumberError::UnclearMark) => Err(format!(
                "may not have {:?} as its decimal mark; write all numbers one way, and set data.decimal to \".\" or \",\"",
                self.number_format.decimal.as_char()
            )),
            Err(NumberError::NotANumber) => Err(
                "is not a number (if it means a missing one, list it in data.missing_in)".into(),
            ),
        }
    }

    fn moment(&self, text: &str, format: &str) -> Result<Moment, String> {
        let own = match self.as_text {
            true => read_clock(text, format).map(|(clock, _)| Moment::as_written(clock)),
            false => read_moment(text, format).map(|(moment, _)| moment),
        };
        own.or_else(|| read_other_form(text, format).filter(|_| self.takes_other_dates))
            .ok_or_else(|| {
                format!("is not a date of the form {format}, nor one that can be read in only one way; write it as 2031-01-25")
            })
    }
}

#[inline(always)]
fn usual_number(cell: &Cell, kind: &CellType, number: f64, value: &mut Value) -> bool {
    let is_usual = number.abs() <= f32::MAX.into() && !cell.missing.has_number(number);
    match kind {
        CellType::Number if is_usual => *value = Value::Number(number),
        CellType::Logarithm if is_usual => *value = Value::Number(signed_log(number)),
        _ => return false,
    }
    true
}

fn id(key: &[u8], size: Option<u64>) -> Result<Value, String> {
    match (read_id(key), size) {
        (Some(NO_ID), _) => Ok(Value::Missing),
        (Some(id), size) if size.is_none_or(|size| id < size) => Ok(Value::Id(id)),
        (_, Some(size)) => Err(format!("is not a whole number from 0 to {}", size - 1)),
        (_, None) => {
            Err("is not a whole number of at most 64 bits; the type \"hashed\" takes any id".into())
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
