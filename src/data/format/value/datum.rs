//! A cell as its format has it: text, or a typed value.

use std::ops::Range;

use chrono::NaiveDate;

use super::date::Moment;
use super::number::is_infinity;
use super::single::widen;

/// A place among a record's bytes or items. Unlike a `Range`, it is `Copy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span(pub usize, pub usize);

impl Span {
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.0..self.1
    }
}

impl From<Range<usize>> for Span {
    #[inline]
    fn from(range: Range<usize>) -> Self {
        Self(range.start, range.end)
    }
}

// A tag of a whole word aligns every variant, so that a copy moves whole words.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u64)]
pub enum Datum {
    Null,
    Bool(bool),
    Int(i64),
    Unsigned(u64),
    /// NaN stands for a missing one.
    Float(f64),
    Single(f32),
    /// A decimal, or a whole number beyond 64 bits: its exact digits, with a point.
    Digits(Span),
    Date(NaiveDate),
    Time(Moment),
    /// Composed UTF-8 without blanks at its ends.
    Text(Span),
    Bytes(Span),
    /// Among the record's items, none of which is a list.
    List(Span),
}

/// How a cell was written, where its value no longer shows that. An export must know.
#[derive(Clone, Debug, PartialEq)]
pub enum Note {
    /// Text that reading changed by more than [`super::key`]'s rules for numbers and booleans.
    Respelled(String),
    /// A value that has no spelling of its own, such as bytes.
    Unspelled(String),
    Time {
        has_zone: bool,
    },
}

/// The notes on a record, each with its field.
pub type Notes = Vec<(usize, Note)>;

#[inline]
pub fn append(bytes: &mut Vec<u8>, text: impl AsRef<[u8]>) -> Span {
    let start = bytes.len();
    bytes.extend_from_slice(text.as_ref());
    Span(start, bytes.len())
}

impl Datum {
    /// `None` unless it is a typed number. `bytes` are its record's.
    #[inline(always)]
    pub fn number(self, bytes: &[u8]) -> Option<f64> {
        match self {
            Self::Float(number) => Some(number),
            Self::Single(number) => Some(widen(number)),
            Self::Int(number) => Some(number as f64),
            Self::Unsigned(number) => Some(number as f64),
            Self::Digits(digits) => fast_float2::parse(&bytes[digits.range()]).ok(),
            _ => None,
        }
    }

    pub fn is_infinite(self, bytes: &[u8]) -> bool {
        match self {
            Self::Text(text) => is_infinity(&bytes[text.range()]),
            _ => self.number(bytes).is_some_and(f64::is_infinite),
        }
    }

    /// Where `bytes` has the text that a CSV file would, after adding it if need be.
    pub fn spell(self, bytes: &mut Vec<u8>) -> Span {
        match self {
            Self::Text(span) | Self::Digits(span) | Self::Bytes(span) => span,
            Self::Bool(truth) => append(bytes, if truth { "true" } else { "false" }),
            Self::Int(number) => append(bytes, itoa::Buffer::new().format(number)),
            Self::Unsigned(number) => append(bytes, itoa::Buffer::new().format(number)),
            Self::Float(number) if !number.is_nan() => {
                append(bytes, ryu::Buffer::new().format(number))
            }
            Self::Single(number) if !number.is_nan() => {
                append(bytes, ryu::Buffer::new().format(number))
            }
            Self::Date(day) => append(bytes, day.to_string()),
            Self::Time(moment) => append(bytes, moment.clock.to_string()),
            Self::Null | Self::Float(_) | Self::Single(_) | Self::List(_) => Span(0, 0),
        }
    }

    /// Its spelling, with bytes that are not text as hexadecimal digits.
    pub fn text(self, bytes: &[u8]) -> String {
        let mut own = Vec::new();
        let text = match self {
            Self::Bytes(span) if !is_text(&bytes[span.range()]) => {
                return format!("0x{}", hex::encode(&bytes[span.range()]));
            }
            Self::Text(span) | Self::Digits(span) | Self::Bytes(span) => &bytes[span.range()],
            typed => {
                typed.spell(&mut own);
                &own
            }
        };
        String::from_utf8_lossy(text).into_owned()
    }

    /// Differs between values, given the record's bytes.
    #[inline]
    pub fn bits(self) -> u64 {
        match self {
            Self::Null => u64::MAX / 3,
            Self::Bool(truth) => truth.into(),
            Self::Int(number) => number.cast_unsigned(),
            Self::Unsigned(number) => number,
            Self::Float(number) => number.to_bits(),
            Self::Single(number) => number.to_bits().into(),
            Self::Date(day) => day.to_epoch_days().cast_unsigned().into(),
            Self::Time(moment) => moment.clock.and_utc().timestamp_micros().cast_unsigned(),
            Self::Digits(span) | Self::Text(span) | Self::Bytes(span) | Self::List(span) => {
                span.1 as u64
            }
        }
    }
}

/// UTF-8 without control characters, but for white space.
pub fn is_text(bytes: &[u8]) -> bool {
    let is_control = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    !bytes.iter().any(is_control) && str::from_utf8(bytes).is_ok()
}
