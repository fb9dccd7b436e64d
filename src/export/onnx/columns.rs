//! The graph's inputs, one for each raw column, and how their cells are read.

use std::collections::BTreeMap;

use super::builder::{ANY_LENGTH, Builder, Setting, Value};
use super::proto::DataType;
use crate::data::{Encoding, Recipe};

/// The id of a missing value.
pub const NO_ID: i64 = -1;
/// From the first to the last character that is not ASCII white space.
const TRIMMED: &str = r"(?s)\S(.*\S)?";

/// What a feature takes a column for. If features disagree, the input is of the last such kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Id,
    Number,
    Text,
    Pixels,
    Voxels,
}

/// The shape of a row of a list that is padded to any length.
const LIST: &[usize] = &[ANY_LENGTH];

#[derive(Clone, Copy)]
enum Cells {
    Id(Value),
    Number(Value),
    Text { trimmed: Value, missing: Value },
    Pixels(Value),
}

pub struct Columns<'a> {
    onnx: &'a Builder,
    cells: BTreeMap<&'a str, Cells>,
    missing: &'a [String],
    /// A list of one number: the rows in the batch.
    pub rows: Value,
}

/// Each with the shape of one row.
fn columns_of(feature: &Recipe) -> Vec<(&str, Kind, Vec<usize>)> {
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
            if *divisor == 1.0 {
                Kind::Voxels
            } else {
                Kind::Pixels
            },
            shape.clone(),
        ),
        Encoding::Bucketized { column, .. } => (column, Kind::Number, Vec::new()),
        Encoding::Vocabulary { column, .. } | Encoding::Hashed { column, .. } => {
            (column, Kind::Text, each.into())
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
    pub fn new(onnx: &'a Builder, features: &'a [Recipe], missing: &'a [String]) -> Self {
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
                Kind::Voxels => DataType::Float,
            };
            onnx.input(column, element, shape)
        };
        let inputs: Vec<Value> = order.iter().map(declare).collect();
        let read = |(&(column, _), &input): (&(&'a str, _), &Value)| {
            let cells = match kinds[column] {
                Kind::Id => Cells::Id(input),
                Kind::Number => Cells::Number(input),
                Kind::Text => read_text(onnx, input, missing),
                Kind::Pixels | Kind::Voxels => Cells::Pixels(input),
            };
            (column, cells)
        };
        Self {
            onnx,
            cells: order.iter().zip(&inputs).map(read).collect(),
            missing,
            rows: onnx.op_with("Shape", &inputs[..1], [("end", Setting::Int(1))]),
        }
    }

    pub fn pixels(&self, column: &str) -> Value {
        let Cells::Pixels(pixels) = self.cells[column] else {
            unreachable!("no other feature reads an image's column")
        };
        pixels
    }

    /// The trimmed texts, and which of them are missing.
    pub fn text(&self, column: &str) -> (Value, Value) {
        let Cells::Text { trimmed, missing } = self.cells[column] else {
            unreachable!("a column that any feature reads as text is text")
        };
        (trimmed, missing)
    }

    /// Doubles, with NaN for a missing one.
    pub fn number(&self, column: &str) -> Value {
        let onnx = self.onnx;
        match self.cells[column] {
            Cells::Text { trimmed, missing } => {
                self.parse(trimmed, missing, "NaN", DataType::Double)
            }
            Cells::Number(numbers) => {
                // Such as "-999" in `data.missing`.
                let marks = self
                    .missing
                    .iter()
                    .filter_map(|text| text.parse::<f64>().ok());
                marks
                    .filter(|mark| mark.is_finite())
                    .fold(numbers, |numbers, mark| {
                        onnx.op(
                            "Where",
                            &[
                                onnx.by("Equal", numbers, mark),
                                onnx.scalar(f64::NAN),
                                numbers,
                            ],
                        )
                    })
            }
            Cells::Id(_) | Cells::Pixels(_) => unreachable!("a column of numbers is declared so"),
        }
    }

    /// Integers, with [`NO_ID`] for a missing one.
    pub fn id(&self, column: &str) -> Value {
        let onnx = self.onnx;
        match self.cells[column] {
            Cells::Text { trimmed, missing } => self.parse(trimmed, missing, "-1", DataType::Int64),
            Cells::Id(ids) => {
                let marks = self
                    .missing
                    .iter()
                    .filter_map(|text| text.parse::<i64>().ok());
                marks.fold(ids, |ids, mark| {
                    without(onnx, ids, onnx.by("Equal", ids, mark))
                })
            }
            Cells::Number(_) | Cells::Pixels(_) => {
                let numbers = self.number(column);
                without(
                    onnx,
                    onnx.cast(numbers, DataType::Int64),
                    onnx.op("IsNaN", &[numbers]),
                )
            }
        }
    }

    fn parse(&self, texts: Value, missing: Value, stand_in: &str, to: DataType) -> Value {
        let stand_in = self.onnx.texts(&[stand_in.into()]);
        self.onnx
            .cast(self.onnx.op("Where", &[missing, stand_in, texts]), to)
    }
}

/// `ids`, but [`NO_ID`] where `missing` is true.
pub fn without(onnx: &Builder, ids: Value, missing: Value) -> Value {
    onnx.op("Where", &[missing, onnx.scalar(NO_ID), ids])
}

fn read_text(onnx: &Builder, input: Value, missing: &[String]) -> Cells {
    // An extra row with a token keeps the tokenizer's output one wide when all others are blank.
    let padded = onnx.concat(
        &[onnx.reshape_rows(input, &[]), onnx.texts(&["x".into()])],
        0,
    );
    let settings = [
        ("tokenexp", Setting::Text(TRIMMED)),
        ("pad_value", Setting::Text("")),
        ("mincharnum", Setting::Int(1)),
        ("mark", Setting::Int(0)),
    ];
    let tokens = onnx.reshape_rows(onnx.op_with("Tokenizer", &[padded], settings), &[]);
    let trimmed = onnx.op("Slice", &[tokens, onnx.list(&[0i64]), onnx.list(&[-1i64])]);
    let trimmed = onnx.op_with(
        "Reshape",
        &[trimmed, onnx.op("Shape", &[input])],
        [("allowzero", Setting::Int(1))],
    );
    let mut spellings = [missing, &[String::new()]].concat();
    spellings.sort();
    spellings.dedup();
    let place = onnx.find(trimmed, Setting::Texts(spellings), -1);
    Cells::Text {
        trimmed,
        missing: onnx.by("GreaterOrEqual", place, 0i64),
    }
}
