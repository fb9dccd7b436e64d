//! From raw columns to what the layers read, as `data::encode` does it.

use std::collections::BTreeMap;

use super::builder::{Builder, Setting, Value};
use super::columns::{Columns, NO_ID, without};
use super::proto::DataType;
use crate::data::{CROSS_LANES, Encoding, Recipe, ScaledColumn};

#[derive(Clone, Copy)]
pub enum Encoded {
    Floats(Value),
    Ids(Bag),
}

/// A categorical feature. Each tensor is [rows, n], where n is 1 unless the feature is a list.
#[derive(Clone, Copy)]
pub struct Bag {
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

    pub fn bag(self) -> Bag {
        match self {
            Self::Ids(bag) => bag,
            Self::Floats(_) => unreachable!("the model was built on these features"),
        }
    }
}

/// One for each feature.
pub fn encode(onnx: &Builder, columns: &Columns, features: &[Recipe]) -> Vec<Encoded> {
    let mut encoded: BTreeMap<&str, Value> = BTreeMap::new();
    for feature in features {
        let value = match &feature.encoding {
            Encoding::Numeric {
                columns: scaled,
                shape,
            } => {
                let scale = |&ScaledColumn {
                                 ref column,
                                 log,
                                 mean,
                                 deviation,
                                 default,
                             }: &ScaledColumn| {
                    scale(
                        onnx,
                        onnx.unsqueeze(columns.number(column)),
                        log,
                        [&[mean], &[deviation], &[default]],
                    )
                };
                onnx.reshape_rows(
                    onnx.concat(&scaled.iter().map(scale).collect::<Vec<_>>(), 1),
                    shape,
                )
            }
            Encoding::NumericList {
                column,
                shape,
                log,
                means,
                deviations,
                defaults,
            } => onnx.reshape_rows(
                scale(
                    onnx,
                    columns.number(column),
                    *log,
                    [means, deviations, defaults],
                ),
                shape,
            ),
            Encoding::Image {
                column,
                shape: _,
                divisor,
                mean,
                deviation,
            } => {
                let values = onnx.by(
                    "Div",
                    onnx.cast(columns.pixels(column), DataType::Float),
                    *divisor,
                );
                onnx.op(
                    "Div",
                    &[
                        onnx.op("Sub", &[values, onnx.list(mean)]),
                        onnx.list(deviation),
                    ],
                )
            }
            Encoding::Bucketized {
                column,
                boundaries,
                default,
            } => bucket(onnx, columns.number(column), boundaries, *default),
            Encoding::Vocabulary { column, values } => {
                let (texts, missing) = columns.text(column);

                // The operator needs a key, and the empty text is missing anyway.
                let keys = if values.is_empty() {
                    vec![String::new()]
                } else {
                    values.clone()
                };
                without(
                    onnx,
                    onnx.by("Add", onnx.find(texts, Setting::Texts(keys), -1), 1i64),
                    missing,
                )
            }
            Encoding::Identity { column, size: None } => columns.id(column),
            Encoding::Identity {
                column,
                size: Some(size),
            } => {
                let ids = columns.id(column);
                let too_large = onnx.by("GreaterOrEqual", ids, *size as i64);
                without(
                    onnx,
                    ids,
                    onnx.op("Or", &[onnx.by("Less", ids, 0i64), too_large]),
                )
            }
            Encoding::Hashed { column, size } => {
                let (texts, missing) = columns.text(column);
                without(onnx, fold(onnx, text_key(onnx, texts), *size), missing)
            }
            Encoding::Crossed { of, size } => {
                let parts: Vec<_> = of.iter().map(|name| encoded[name.as_str()]).collect();
                let missing = parts.iter().map(|&part| onnx.by("Equal", part, NO_ID));
                let missing = missing
                    .reduce(|a, b| onnx.op("Or", &[a, b]))
                    .expect("a cross has parts");
                without(onnx, fold(onnx, cross_key(onnx, &parts), *size), missing)
            }
        };
        encoded.insert(&feature.name, value);
    }
    features
        .iter()
        .map(
            |feature| match (&feature.encoding, encoded[feature.name.as_str()]) {
                (
                    Encoding::Numeric { .. }
                    | Encoding::NumericList { .. }
                    | Encoding::Image { .. },
                    floats,
                ) => Encoded::Floats(floats),
                (_, ids) => Encoded::Ids(bag(onnx, columns, feature, ids)),
            },
        )
        .collect()
}

fn bag(onnx: &Builder, columns: &Columns, feature: &Recipe, ids: Value) -> Bag {
    let ids = if feature.list {
        ids
    } else {
        onnx.unsqueeze(ids)
    };
    let is_there = onnx.op("Not", &[onnx.by("Equal", ids, NO_ID)]);
    let present = onnx.cast(is_there, DataType::Float);
    let given = |column: &String| {
        let weights = onnx.cast(columns.number(column), DataType::Float);
        onnx.op("Where", &[is_there, weights, onnx.scalar(0f32)])
    };
    Bag {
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
    onnx.op(
        "Clip",
        &[floats, onnx.scalar(f32::MIN), onnx.scalar(f32::MAX)],
    )
}

/// In floats, for which every runtime has `Log`. NaN stays NaN.
fn signed_log(onnx: &Builder, numbers: Value) -> Value {
    let floats = onnx.cast(numbers, DataType::Float);
    let size = onnx.op("Log", &[onnx.by("Add", onnx.op("Abs", &[floats]), 1f32)]);
    onnx.cast(
        onnx.op("Mul", &[onnx.op("Sign", &[floats]), size]),
        DataType::Double,
    )
}

/// Counts the boundaries that each number has reached.
fn bucket(onnx: &Builder, numbers: Value, boundaries: &[f64], default: Option<f64>) -> Value {
    let numbers = default.map_or(numbers, |default| or_default(onnx, numbers, &[default]));
    let reached = onnx.op(
        "GreaterOrEqual",
        &[onnx.reshape_rows(numbers, &[1]), onnx.list(boundaries)],
    );
    let inputs = [onnx.cast(reached, DataType::Int64), onnx.list(&[1i64])];
    let count = onnx.op_with("ReduceSum", &inputs, [("keepdims", Setting::Int(0))]);
    without(onnx, count, onnx.op("IsNaN", &[numbers]))
}

fn fold(onnx: &Builder, keys: Value, size: Option<u64>) -> Value {
    size.map_or(keys, |size| onnx.by("Mod", keys, size as i64))
}

fn text_key(onnx: &Builder, texts: Value) -> Value {
    let [high, low] = [0, 1].map(|seed| {
        let settings = [("seed", Setting::Int(seed)), ("positive", Setting::Int(1))];
        onnx.cast(
            onnx.op_with("MurmurHash3", &[texts], settings),
            DataType::Int64,
        )
    });
    let high = onnx.by("Mul", onnx.by("Mod", high, 1i64 << 31), 1i64 << 32);
    onnx.op("Add", &[high, low])
}

fn cross_key(onnx: &Builder, parts: &[Value]) -> Value {
    let [high, low] = CROSS_LANES.map(|(prime, multiplier)| {
        let reduced = |value| onnx.by("Mod", value, prime as i64);
        parts.iter().fold(onnx.scalar(0i64), |sum, &id| {
            let sum = onnx.by("Add", onnx.op("Add", &[sum, reduced(id)]), 1i64);
            let mixed = reduced(onnx.by("Mul", sum, multiplier as i64));
            let squared = reduced(onnx.op("Mul", &[mixed, mixed]));
            reduced(onnx.op("Mul", &[squared, mixed]))
        })
    });
    onnx.op("Add", &[onnx.by("Mul", high, CROSS_LANES[1].0 as i64), low])
}
