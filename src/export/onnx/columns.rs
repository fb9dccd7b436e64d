//! The graph's inputs, one for each raw column, and how their cells are read.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::builder::{ANY_LENGTH, Attribute, Builder, Value};
use super::proto::DataType;
use super::text;
use crate::data::{Encoding, FeatureEncoding, missing_numbers, missing_words, widen};
use crate::job::DataSpec;

/// The id of a missing value.
pub const NO_ID: i64 = -1;

/// What a feature takes a column for. If features disagree, the input is of the last such kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Id,
    Number,
    Text,
    Pixels,
    DeepPixels,
    Voxels,
}

/// The shape of a row of a list that is padded to any length.
const LIST: &[usize] = &[ANY_LENGTH];

#[derive(Clone, Copy)]
enum Cells {
    Id(Value),
    Number(Value),
    Text { keys: Value },
    Pixels(Value),
}

pub struct Columns<'a> {
    onnx: &'a Builder,
    cells: BTreeMap<&'a str, Cells>,
    pub data: &'a DataSpec,
    /// A list of one number: the rows in the batch.
    pub rows: Value,
}

/// Each with the shape of one row.
fn columns_of(feature: &FeatureEncoding) -> Vec<(&str, Kind, Vec<usize>)> {
    let each = if feature.list { LIST } else { &[] };
    let (column, kind, shape) = match &feature.encoding {
        Encoding::Numeric { columns, .. } => {
            return columns
                .iter()
                .map(|scaled| (&*scaled.column, Kind::Number, Vec::new()))
                .collect();
        }
        Encoding::NumericList { column, means, .. } => (column, Kind::Number, vec![means.len()]),
        Encoding::Image {
            column,
            shape,
            divisor,
            ..
        } => (
            column,
            match divisor {
                255.0 => Kind::Pixels,
                65535.0 => Kind::DeepPixels,
                _ => Kind::Voxels,
            },
            shape.clone(),
        ),
        Encoding::Bucketized { column, .. } | Encoding::Piecewise { column, .. } => {
            (column, Kind::Number, Vec::new())
        }
        Encoding::Text { column } => (column, Kind::Text, Vec::new()),
        Encoding::Vocabulary { column, .. } | Encoding::Hashed { column, .. } => {
            (column, Kind::Text, each.into())
        }
        Encoding::Identity { column, .. } if feature.date.is_some() => {
            (column, Kind::Number, each.into())
        }
        Encoding::Identity { column, .. } => (column, Kind::Id, each.into()),
        Encoding::Crossed { .. } => return Vec::new(),
    };
    let weights = feature
        .weights
        .as_deref()
        .map(|column| (column, Kind::Number, LIST.into()));
    [(column.as_str(), kind, shape)]
        .into_iter()
        .chain(weights)
        .collect()
}

impl<'a> Columns<'a> {
    /// Declares the inputs, in the order of their first use. There must be a feature.
    pub fn new(onnx: &'a Builder, features: &'a [FeatureEncoding], data: &'a DataSpec) -> Self {
        let (mut order, mut kinds) = (Vec::new(), BTreeMap::new());
        for (column, kind, shape) in features.iter().flat_map(columns_of) {
            let widest = kinds.entry(column).or_insert_with(|| {
                order.push((column, shape));
                kind
            });
            *widest = kind.max(*widest);
        }
        let declare = |(column, shape): &(&str, Vec<usize>)| {
            let element = match kinds[column] {
                Kind::Id => DataType::Int64,
                Kind::Number => DataType::Double,
                Kind::Text => DataType::String,
                Kind::Pixels => DataType::Uint8,
                Kind::DeepPixels => DataType::Uint16,
                Kind::Voxels => DataType::Float,
            };
            onnx.input(column, element, shape)
        };
        let inputs: Vec<Value> = order.iter().map(declare).collect();
        let read = |(&(column, _), &input): (&(&'a str, _), &Value)| {
            let cells = match kinds[column] {
                Kind::Id => Cells::Id(input),
                Kind::Number => Cells::Number(input),
                Kind::Text if data.reads_as_text() => Cells::Text {
                    keys: text::trimmed(onnx, input),
                },
                Kind::Text => Cells::Text {
                    keys: text::keys(onnx, text::trimmed(onnx, input)),
                },
                Kind::Pixels | Kind::DeepPixels | Kind::Voxels => Cells::Pixels(input),
            };
            (column, cells)
        };
        Self {
            onnx,
            cells: order.iter().zip(&inputs).map(read).collect(),
            data,
            rows: onnx.op_with("Shape", &inputs[..1], [("end", Attribute::Int(1))]),
        }
    }

    pub fn pixels(&self, column: &str) -> Value {
        let Cells::Pixels(pixels) = self.cells[column] else {
            unreachable!("no other feature reads an image's column")
        };
        pixels
    }

    /// The categories' keys, and which of them are missing.
    pub fn keys(&self, column: &str) -> (Value, Value) {
        let Cells::Text { keys } = self.cells[column] else {
            unreachable!("a column that any feature reads as text is text")
        };
        let words = missing_words(self.data, column, true);
        (keys, text::is_among(self.onnx, keys, &words))
    }

    /// Doubles, with NaN for a missing one, which an infinity is too.
    pub fn finite(&self, column: &str) -> Value {
        let onnx = self.onnx;
        let numbers = match self.cells[column] {
            Cells::Text { keys } => {
                let words = missing_words(self.data, column, false);
                let missing = text::is_among(onnx, keys, &words);
                parse(onnx, keys, missing, "NaN", DataType::Double)
            }
            Cells::Number(numbers) => numbers,
            Cells::Id(_) | Cells::Pixels(_) => unreachable!("a column of numbers is declared so"),
        };
        let is_finite = onnx.op_scalar("Less", onnx.op("Abs", &[numbers]), f64::INFINITY);
        onnx.op("Where", &[is_finite, numbers, onnx.scalar(f64::NAN)])
    }

    /// The same, with NaN also for a number such as -999 that is listed as missing.
    pub fn number(&self, column: &str) -> Value {
        let onnx = self.onnx;
        // A caller may have widened a 32-bit float, which does not give the double of its digits.
        let listed = missing_numbers(self.data, column);
        let widened = listed.iter().map(|&mark| (mark, f64::from(mark as f32)));
        let widened =
            widened.filter(|&(mark, single)| single != mark && widen(single as f32) == mark);
        let marks = listed
            .iter()
            .copied()
            .chain(widened.map(|(_, single)| single));
        marks.fold(self.finite(column), |numbers, mark| {
            let is_mark = onnx.op_scalar("Equal", numbers, mark);
            onnx.op("Where", &[is_mark, onnx.scalar(f64::NAN), numbers])
        })
    }

    /// Integers, with [`NO_ID`] for a missing one.
    pub fn id(&self, column: &str) -> Value {
        let onnx = self.onnx;
        match self.cells[column] {
            Cells::Text { keys } => {
                let missing = onnx.op("IsNaN", &[self.finite(column)]);
                parse(onnx, keys, missing, "-1", DataType::Int64)
            }
            Cells::Id(ids) => self.missing_as::<i64>(column).fold(ids, |ids, mark| {
                without(onnx, ids, onnx.op_scalar("Equal", ids, mark))
            }),
            Cells::Number(_) | Cells::Pixels(_) => whole(onnx, self.number(column)),
        }
    }

    fn missing_as<T: FromStr>(&self, column: &str) -> impl Iterator<Item = T> {
        let words = missing_words(self.data, column, false).into_iter();
        words.filter_map(|text| text.parse().ok())
    }
}

fn parse(onnx: &Builder, texts: Value, missing: Value, stand_in: &str, to: DataType) -> Value {
    let stand_in = onnx.texts(&[stand_in.into()]);
    onnx.cast(onnx.op("Where", &[missing, stand_in, texts]), to)
}

/// Doubles as ids, with [`NO_ID`] for NaN.
pub fn whole(onnx: &Builder, numbers: Value) -> Value {
    let ids = onnx.cast(numbers, DataType::Int64);
    without(onnx, ids, onnx.op("IsNaN", &[numbers]))
}

/// `ids`, but [`NO_ID`] where `missing` is true.
pub fn without(onnx: &Builder, ids: Value, missing: Value) -> Value {
    onnx.op("Where", &[missing, onnx.scalar(NO_ID), ids])
}
