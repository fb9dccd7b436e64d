//! Parquet's values as the text that a CSV file would have.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::data_type::{ByteArray, FixedLenByteArray, Int96};
use parquet::schema::types::ColumnDescriptor;

use crate::data::record::{push_float, push_integer};

const MILLION: i64 = 1_000_000;
const BILLION: i64 = 1_000_000_000;

/// What a column's stored values stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    Plain,
    Unsigned,
    Decimal { scale: usize },
    Date,
    Time { per_second: i64 },
    Timestamp { per_second: i64 },
    Half,
    Uuid,
}

impl Meaning {
    pub fn of(column: &ColumnDescriptor) -> Self {
        use ConvertedType as Old;
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1000,
            TimeUnit::MICROS => MILLION,
            TimeUnit::NANOS => BILLION,
        };
        match (column.logical_type_ref(), column.converted_type()) {
            (Some(LogicalType::Timestamp(time)), _) => Self::Timestamp {
                per_second: per_second(&time.unit),
            },
            (Some(LogicalType::Time(time)), _) => Self::Time {
                per_second: per_second(&time.unit),
            },
            (Some(LogicalType::Float16), _) => Self::Half,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (_, Old::TIMESTAMP_MILLIS) => Self::Timestamp { per_second: 1000 },
            (_, Old::TIMESTAMP_MICROS) => Self::Timestamp {
                per_second: MILLION,
            },
            (_, Old::TIME_MILLIS) => Self::Time { per_second: 1000 },
            (_, Old::TIME_MICROS) => Self::Time {
                per_second: MILLION,
            },
            (_, Old::UINT_8 | Old::UINT_16 | Old::UINT_32 | Old::UINT_64) => Self::Unsigned,
            (_, Old::DECIMAL) => Self::Decimal {
                scale: column.type_scale().clamp(0, 100) as usize,
            },
            (_, Old::DATE) => Self::Date,
            _ => Self::Plain,
        }
    }
}

pub trait Render {
    fn render(&self, meaning: Meaning, out: &mut Vec<u8>);
}

impl Render for bool {
    fn render(&self, _: Meaning, out: &mut Vec<u8>) {
        out.extend_from_slice(if *self { b"true" } else { b"false" });
    }
}

impl Render for f32 {
    fn render(&self, _: Meaning, out: &mut Vec<u8>) {
        push_float(out, *self);
    }
}

impl Render for f64 {
    fn render(&self, _: Meaning, out: &mut Vec<u8>) {
        push_float(out, *self);
    }
}

impl Render for i32 {
    fn render(&self, meaning: Meaning, out: &mut Vec<u8>) {
        match meaning {
            Meaning::Unsigned => push_integer(out, self.cast_unsigned()),
            _ => i64::from(*self).render(meaning, out),
        }
    }
}

impl Render for i64 {
    fn render(&self, meaning: Meaning, out: &mut Vec<u8>) {
        let instant = |per_second: i64| {
            let nanoseconds = self.rem_euclid(per_second) * (BILLION / per_second);
            DateTime::from_timestamp(self.div_euclid(per_second), nanoseconds as u32)
                .map(|time| time.naive_utc())
        };
        let text = match meaning {
            Meaning::Unsigned => return push_integer(out, self.cast_unsigned()),
            Meaning::Decimal { scale } => return push_decimal(out, (*self).into(), scale),
            Meaning::Date => TimeDelta::try_days(*self)
                .and_then(|days| NaiveDate::default().checked_add_signed(days))
                .map(|day| day.to_string()),
            Meaning::Time { per_second } => {
                instant(per_second).map(|time| NaiveTime::to_string(&time.time()))
            }
            Meaning::Timestamp { per_second } => instant(per_second).map(|time| time.to_string()),
            Meaning::Plain | Meaning::Half | Meaning::Uuid => None,
        };
        match text {
            Some(text) => out.extend(text.bytes()),
            None => push_integer(out, *self),
        }
    }
}

impl Render for Int96 {
    fn render(&self, _: Meaning, out: &mut Vec<u8>) {
        self.to_micros().render(
            Meaning::Timestamp {
                per_second: MILLION,
            },
            out,
        );
    }
}

impl Render for ByteArray {
    fn render(&self, meaning: Meaning, out: &mut Vec<u8>) {
        match (meaning, self.data()) {
            (Meaning::Decimal { scale }, bytes @ [first, rest @ ..]) => {
                let top = first.cast_signed();
                let whole = rest.iter().try_fold(i128::from(top), |sum, &byte| {
                    Some(sum.checked_mul(256)? + i128::from(byte))
                });
                let roughly = || {
                    bytes[1..]
                        .iter()
                        .fold(f64::from(top), |sum, &byte| sum * 256.0 + f64::from(byte))
                };
                match whole {
                    Some(whole) => push_decimal(out, whole, scale),
                    None => push_float(out, roughly() / libm::exp10(scale as f64)),
                }
            }
            (Meaning::Half, &[low, high]) => {
                push_float(out, half::f16::from_le_bytes([low, high]).to_f32())
            }
            (Meaning::Uuid, bytes) if bytes.len() == 16 => {
                let groups =
                    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group]));
                out.extend(groups.join("-").bytes());
            }
            (_, text) => out.extend_from_slice(text.trim_ascii()),
        }
    }
}

impl Render for FixedLenByteArray {
    fn render(&self, meaning: Meaning, out: &mut Vec<u8>) {
        ByteArray::render(self, meaning, out);
    }
}

fn push_decimal(out: &mut Vec<u8>, unscaled: i128, scale: usize) {
    let sign = if unscaled < 0 { "-" } else { "" };
    out.extend(format!("{sign}{:01$}", unscaled.unsigned_abs(), scale + 1).bytes());
    if scale > 0 {
        out.insert(out.len() - scale, b'.');
    }
}
