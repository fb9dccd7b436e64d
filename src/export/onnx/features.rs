//! From raw columns to what the layers read, as `data::encode` does it.

use std::collections::BTreeMap;

use super::builder::{Builder, Value};
use super::columns::{Columns, NO_ID, whole, without};
use super::dates::date_part;
use super::hashing::{cross_key, text_ids, text_key};
use super::proto::DataType;
use super::text::vocabulary_ids;
use crate::data::{Encoding, FeatureEncoding, Pieces, Ramp, ScaledColumn, missing_times, twin_of};
use crate::job::DataSpec;

#[derive(Clone, Copy)]
pub enum Encoded {
    Floats(Value),
    Ids(PaddedIds),
}

/// A categorical feature. Each tensor is [rows, n], where n is 1 unless the feature is a list.
#[derive(Clone, Copy)]
pub struct PaddedIds {
    /// Integers. 0 where there is none.
    pub ids: Value,
    /// Floats: each id's weight, and 0 where there is none.
    pub weights: Value,
}

impl Encoded {
    pub fn floats(self) -> Value {
        match self {
            Self::Floats(floats) => floats,
            Self::Ids(_) => unreachable!("the model was built on these features"),
        }
    }

    pub fn ids(self) -> PaddedIds {
        match self {
            Self::Ids(ids) => ids,
            Self::Floats(_) => unreachable!("the model was built on these features"),
        }
    }
}

/// One for each feature.
pub fn encode(onnx: &Builder, columns: &Columns, features: &[FeatureEncoding]) -> Vec<Encoded> {
    let mut encoded: BTreeMap<&str, Value> = BTreeMap::new();
    for feature in features {
        let number = |column: &str| match &feature.date {
            Some((format, part)) => {
                let zone = columns.data.timezone.filter(|_| feature.written.has_zones);
                let missing = missing_times(columns.data, column, format);
                date_part(onnx, columns.finite(column), *part, zone, &missing)
            }
            None => columns.number(column),
        };
        let value = match &feature.encoding {
            Encoding::Numeric {
                columns: scaled,
                shape,
                clip,
            } => {
                let scale = |of: &ScaledColumn| {
                    let numbers = onnx.unsqueeze(number(&of.column));
                    let scaling: [&[f64]; 3] = [&[of.mean], &[of.deviation], &[of.default]];
                    scale(onnx, numbers, of.log, scaling, *clip)
                };
                let parts = Vec::from_iter(scaled.iter().map(scale));
                onnx.reshape_rows(onnx.concat(&parts, 1), shape)
            }
            Encoding::NumericList {
                column,
                shape,
                log,
                means,
                deviations,
                defaults,
                clip,
            } => {
                let (numbers, scaling) = (number(column), [&**means, deviations, defaults]);
                onnx.reshape_rows(scale(onnx, numbers, *log, scaling, *clip), shape)
            }
            Encoding::Piecewise {
                column,
                range: [least, most],
                mean,
                deviation,
                default,
                pieces,
            } => {
                let numbers = onnx.unsqueeze(number(column));
                let numbers = default.map_or(numbers, |it| or_default(onnx, numbers, &[it]));
                let is_missing = onnx.op("IsNaN", &[numbers]);
                let bounded = onnx.op("Clip", &[numbers, onnx.scalar(*least), onnx.scalar(*most)]);
                let known = onnx.op("Where", &[is_missing, onnx.scalar(*mean), bounded]);
                let scaled = scale(
                    onnx,
                    known,
                    false,
                    [&[*mean], &[*deviation], &[*mean]],
                    None,
                );
                let mark = onnx.cast(is_missing, DataType::Float);
                onnx.concat(&[scaled, ramps(onnx, scaled, pieces), mark], 1)
            }
            Encoding::Text { column } => {
                let (texts, missing) = columns.keys(column);
                without(onnx, text_ids(onnx, texts), onnx.unsqueeze(missing))
            }
            Encoding::Image {
                column,
                shape: _,
                divisor,
                mean,
                deviation,
            } => {
                let pixels = onnx.cast(columns.pixels(column), DataType::Float);
                let values = onnx.op_scalar("Div", pixels, *divisor);
                let centred = onnx.op("Sub", &[values, onnx.list(mean)]);
                onnx.op("Div", &[centred, onnx.list(deviation)])
            }
            Encoding::Bucketized {
                column,
                boundaries,
                default,
            } => bucket(onnx, columns.data, number(column), boundaries, *default),
            Encoding::Vocabulary { column, values } => {
                let ((keys, missing), written) = (columns.keys(column), &feature.written.spellings);
                without(
                    onnx,
                    vocabulary_ids(onnx, keys, columns.data, values, written),
                    missing,
                )
            }
            Encoding::Identity { column, .. } if feature.date.is_some() => {
                whole(onnx, number(column))
            }
            Encoding::Identity { column, size: None } => columns.id(column),
            Encoding::Identity {
                column,
                size: Some(size),
            } => {
                let ids = columns.id(column);
                let too_large = onnx.op_scalar("GreaterOrEqual", ids, *size as i64);
                let is_outside = onnx.op("Or", &[onnx.op_scalar("Less", ids, 0i64), too_large]);
                without(onnx, ids, is_outside)
            }
            Encoding::Hashed { column, size } => {
                let (texts, missing) = columns.keys(column);
                without(onnx, fold(onnx, text_key(onnx, texts), *size), missing)
            }
            Encoding::Crossed { of, size } => {
                let parts: Vec<_> = of.iter().map(|name| encoded[name.as_str()]).collect();
                let missing = parts
                    .iter()
                    .map(|&part| onnx.op_scalar("Equal", part, NO_ID));
                let missing = missing
                    .reduce(|a, b| onnx.op("Or", &[a, b]))
                    .expect("a cross has parts");
                without(onnx, fold(onnx, cross_key(onnx, &parts), *size), missing)
            }
        };
        encoded.insert(&feature.name, value);
    }
    let finish = |feature: &FeatureEncoding| {
        let value = encoded[feature.name.as_str()];
        match feature.encoding {
            Encoding::Numeric { .. }
            | Encoding::NumericList { .. }
            | Encoding::Piecewise { .. }
            | Encoding::Image { .. } => Encoded::Floats(value),
            _ => Encoded::Ids(padded_ids(onnx, columns, feature, value)),
        }
    };
    features.iter().map(finish).collect()
}

fn padded_ids(
    onnx: &Builder,
    columns: &Columns,
    feature: &FeatureEncoding,
    ids: Value,
) -> PaddedIds {
    let ids = if feature.list {
        ids
    } else {
        onnx.unsqueeze(ids)
    };
    let is_there = onnx.op("Not", &[onnx.op_scalar("Equal", ids, NO_ID)]);
    let present = onnx.cast(is_there, DataType::Float);
    let given = |column: &String| {
        let weights = onnx.cast(columns.number(column), DataType::Float);
        onnx.op("Where", &[is_there, weights, onnx.scalar(0f32)])
    };
    PaddedIds {
        ids: onnx.op("Where", &[is_there, ids, onnx.scalar(0i64)]),
        weights: feature.weights.as_ref().map_or(present, given),
    }
}

fn or_default(onnx: &Builder, numbers: Value, defaults: &[f64]) -> Value {
    onnx.op(
        "Where",
        &[onnx.op("IsNaN", &[numbers]), onnx.list(defaults), numbers],
    )
}

/// `numbers` is [rows, n], and each of the lists has n values.
fn scale(
    onnx: &Builder,
    numbers: Value,
    log: bool,
    [means, deviations, defaults]: [&[f64]; 3],
    clip: Option<f32>,
) -> Value {
    let numbers = if log {
        signed_log(onnx, numbers)
    } else {
        numbers
    };
    let centred = onnx.op(
        "Sub",
        &[or_default(onnx, numbers, defaults), onnx.list(means)],
    );
    let floats = onnx.cast(
        onnx.op("Div", &[centred, onnx.list(deviations)]),
        DataType::Float,
    );
    let clip = clip.unwrap_or(f32::MAX);
    onnx.op("Clip", &[floats, onnx.scalar(-clip), onnx.scalar(clip)])
}

fn ramps(onnx: &Builder, scaled: Value, pieces: &Pieces) -> Value {
    let each = |part: fn(&Ramp) -> f32| onnx.list(&Vec::from_iter(pieces.ramps.iter().map(part)));
    let beyond = onnx.op("Sub", &[scaled, each(|ramp| ramp.start)]);
    let risen = onnx.op("Mul", &[beyond, each(|ramp| ramp.slope)]);
    let risen = onnx.op(
        "Clip",
        &[risen, onnx.scalar(0f32), onnx.scalar(pieces.height)],
    );
    onnx.op("Sub", &[risen, each(|ramp| ramp.offset)])
}

/// NaN stays NaN.
fn signed_log(onnx: &Builder, numbers: Value) -> Value {
    let size = onnx.op(
        "Log",
        &[onnx.op_scalar("Add", onnx.op("Abs", &[numbers]), 1f64)],
    );
    onnx.op("Mul", &[onnx.op("Sign", &[numbers]), size])
}

/// Counts the boundaries that each number has reached.
fn bucket(
    onnx: &Builder,
    data: &DataSpec,
    numbers: Value,
    boundaries: &[f64],
    default: Option<f64>,
) -> Value {
    let numbers = default.map_or(numbers, |default| or_default(onnx, numbers, &[default]));
    let column = onnx.reshape_rows(numbers, &[1]);
    let mut reached = onnx.op("GreaterOrEqual", &[column, onnx.list(boundaries)]);
    if !data.reads_as_text() {
        let twins = Vec::from_iter(boundaries.iter().map(|&edge| twin_of(edge)));
        let is_twin = onnx.op("Equal", &[column, onnx.list(&twins)]);
        reached = onnx.op("Or", &[reached, is_twin]);
    }
    let count = onnx.sum(onnx.cast(reached, DataType::Int64), 1);
    without(onnx, count, onnx.op("IsNaN", &[numbers]))
}

fn fold(onnx: &Builder, keys: Value, size: Option<u64>) -> Value {
    size.map_or(keys, |size| onnx.op_scalar("Mod", keys, size as i64))
}
