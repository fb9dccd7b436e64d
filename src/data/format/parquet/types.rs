//! What Parquet's stored values stand for.

use chrono::{DateTime, NaiveDate};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::data_type::{ByteArray, FixedLenByteArray, Int96};
use parquet::schema::types::ColumnDescriptor;

use crate::data::format::value::{Datum, Moment, append};

const MILLION: i64 = 1_000_000;
const BILLION: i64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum ValueType {
    Plain,
    Text,
    Unsigned,
    /// With its digits after the point.
    Decimal(usize),
    Date,
    /// With its units in a second.
    Time(i64),
    Timestamp {
        per_second: i64,
        has_zone: bool,
    },
    Half,
    Uuid,
}

impl ValueType {
    pub fn of(column: &ColumnDescriptor) -> Self {
        use ConvertedType as Old;
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1000,
            TimeUnit::MICROS => MILLION,
            TimeUnit::NANOS => BILLION,
        };
        let timestamp = |per_second, has_zone| Self::Timestamp {
            per_second,
            has_zone,
        };
        match (column.logical_type_ref(), column.converted_type()) {
            (Some(LogicalType::Timestamp(time)), _) => {
                timestamp(per_second(&time.unit), time.is_adjusted_to_u_t_c)
            }
            (Some(LogicalType::Time(time)), _) => Self::Time(per_second(&time.unit)),
            (Some(LogicalType::Float16), _) => Self::Half,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (Some(LogicalType::String), _) | (_, Old::UTF8 | Old::ENUM | Old::JSON) => Self::Text,
            (_, Old::TIMESTAMP_MILLIS) => timestamp(1000, true),
            (_, Old::TIMESTAMP_MICROS) => timestamp(MILLION, true),
            (_, Old::TIME_MILLIS) => Self::Time(1000),
            (_, Old::TIME_MICROS) => Self::Time(MILLION),
            (_, Old::UINT_8 | Old::UINT_16 | Old::UINT_32 | Old::UINT_64) => Self::Unsigned,
            (_, Old::DECIMAL) => Self::Decimal(column.type_scale().clamp(0, 100) as usize),
            (_, Old::DATE) => Self::Date,
            _ => Self::Plain,
        }
    }
}

pub trait ToDatum {
    /// Its text or digits go to `bytes`.
    fn to_datum(&self, value_type: ValueType, bytes: &mut Vec<u8>) -> Datum;
}

impl ToDatum for bool {
    fn to_datum(&self, _: ValueType, _: &mut Vec<u8>) -> Datum {
        Datum::Bool(*self)
    }
}

impl ToDatum for f32 {
    #[inline]
    fn to_datum(&self, _: ValueType, _: &mut Vec<u8>) -> Datum {
        Datum::Single(*self)
    }
}

impl ToDatum for f64 {
    #[inline]
    fn to_datum(&self, _: ValueType, _: &mut Vec<u8>) -> Datum {
        Datum::Float(*self)
    }
}

impl ToDatum for i32 {
    fn to_datum(&self, value_type: ValueType, bytes: &mut Vec<u8>) -> Datum {
        match value_type {
            ValueType::Unsigned => Datum::Unsigned(self.cast_unsigned().into()),
            ValueType::Date if let Some(day) = NaiveDate::from_epoch_days(*self) => {
                Datum::Date(day)
            }
            _ => i64::from(*self).to_datum(value_type, bytes),
        }
    }
}

impl ToDatum for i64 {
    fn to_datum(&self, value_type: ValueType, bytes: &mut Vec<u8>) -> Datum {
        let clock = |per_second: i64| {
            let nanoseconds = self.rem_euclid(per_second) * (BILLION / per_second);
            DateTime::from_timestamp(self.div_euclid(per_second), nanoseconds as u32)
                .map(|time| time.naive_utc())
        };
        match value_type {
            ValueType::Unsigned => Datum::Unsigned(self.cast_unsigned()),
            ValueType::Decimal(scale) => decimal((*self).into(), scale, bytes),
            ValueType::Time(per_second) if let Some(clock) = clock(per_second) => {
                Datum::Text(append(bytes, clock.time().to_string()))
            }
            ValueType::Timestamp {
                per_second,
                has_zone,
            } if let Some(clock) = clock(per_second) => Datum::Time(Moment { clock, has_zone }),
            _ => Datum::Int(*self),
        }
    }
}

impl ToDatum for Int96 {
    /// Spark, which still writes these, means an instant.
    fn to_datum(&self, _: ValueType, bytes: &mut Vec<u8>) -> Datum {
        let micros = ValueType::Timestamp {
            per_second: MILLION,
            has_zone: true,
        };
        self.to_micros().to_datum(micros, bytes)
    }
}

impl ToDatum for ByteArray {
    fn to_datum(&self, value_type: ValueType, bytes: &mut Vec<u8>) -> Datum {
        match (value_type, self.data()) {
            (ValueType::Decimal(scale), [first, rest @ ..]) => {
                let top = first.cast_signed();
                let whole = rest.iter().try_fold(i128::from(top), |sum, &byte| {
                    Some(sum.checked_mul(256)? + i128::from(byte))
                });
                let add = |sum: f64, &byte: &u8| sum * 256.0 + f64::from(byte);
                match whole {
                    Some(whole) => decimal(whole, scale, bytes),
                    None => {
                        Datum::Float(rest.iter().fold(top.into(), add) / libm::exp10(scale as f64))
                    }
                }
            }
            (ValueType::Half, &[low, high]) => {
                Datum::Single(half::f16::from_le_bytes([low, high]).to_f32())
            }
            (ValueType::Uuid, own) if own.len() == 16 => {
                let groups =
                    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&own[group]));
                Datum::Text(append(bytes, groups.join("-")))
            }
            (ValueType::Text, text) => Datum::Text(append(bytes, text)),
            (_, own) => Datum::Bytes(append(bytes, own)),
        }
    }
}

impl ToDatum for FixedLenByteArray {
    fn to_datum(&self, value_type: ValueType, bytes: &mut Vec<u8>) -> Datum {
        ByteArray::to_datum(self, value_type, bytes)
    }
}

fn decimal(unscaled: i128, scale: usize, bytes: &mut Vec<u8>) -> Datum {
    let sign = if unscaled < 0 { "-" } else { "" };
    let mut digits = format!("{sign}{:01$}", unscaled.unsigned_abs(), scale + 1);
    if scale > 0 {
        digits.insert(digits.len() - scale, '.');
    }
    Datum::Digits(append(bytes, digits))
}
