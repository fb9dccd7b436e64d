//! Embeddings. An id that training never saw reads as its seeded first value, here as in `predict`.

use std::f32::consts::TAU;

use super::builder::{Attribute, Builder, Value};

use super::files::TableTensor;
use super::proto::DataType;
use crate::distributed::variables::Table;
use crate::export::ExportedRows;
use crate::job::InitSpec;
use crate::kernels::{GOLDEN_GAMMA, SCRAMBLE_MULTIPLIERS, SCRAMBLE_SHIFTS};

/// A graph cannot draw again without end. All of these fall beyond two deviations once in 10¹⁰.
const TRUNCATED_DRAWS: u64 = 8;

pub fn lookup(onnx: &Builder, ids: Value, table: &Table, rows: ExportedRows) -> Value {
    // A last row of zeros stands for a missing value. Gather reads it at the place -1.
    let count = rows.count as usize;
    let weights = onnx.streamed(
        &table.name,
        DataType::Float,
        &[count + 1, table.dim],
        TableTensor::Weights(rows),
    );
    if rows.is_whole {
        return onnx.op("Gather", &[weights, ids]);
    }
    let keys = match count {
        0 => onnx.list(&[-1i64]),
        _ => onnx.streamed(
            &format!("{}:ids", table.name),
            DataType::Int64,
            &[count],
            TableTensor::Ids(rows),
        ),
    };
    let places = search(onnx, keys, count, ids);
    let is_trained = onnx.op("Equal", &[onnx.op("Gather", &[keys, places]), ids]);
    let is_trained = onnx.unsqueeze(is_trained);
    let trained = onnx.op("Gather", &[weights, places]);
    let first = Random(onnx).first_values(ids, table);
    onnx.op("Where", &[is_trained, trained, first])
}

/// The place of the last key that is not above each id, or else 0. An unrolled binary search needs
/// no index, which a runtime would have to build and hold.
fn search(onnx: &Builder, keys: Value, mut count: usize, ids: Value) -> Value {
    let mut places = onnx.op_scalar("Mul", ids, 0i64);
    while count > 1 {
        let middle = onnx.op_scalar("Add", places, (count / 2) as i64);
        let is_before = onnx.op("Less", &[ids, onnx.op("Gather", &[keys, middle])]);
        places = onnx.op("Where", &[is_before, places, middle]);
        count -= count / 2;
    }
    places
}

/// `kernels::random` and `Init::fill_row`, in unsigned integers that wrap.
#[derive(Clone, Copy)]
struct Random<'a>(&'a Builder);

impl Random<'_> {
    fn first_values(self, ids: Value, table: &Table) -> Value {
        let onnx = self.0;
        let bits = || {
            let ids = onnx.unsqueeze(onnx.cast(ids, DataType::Uint64));
            let positions: Vec<u64> = (0..table.dim as u64).collect();
            self.mix(
                self.mix(onnx.scalar(table.init.seed), ids),
                onnx.list(&positions),
            )
        };
        match table.init.distribution {
            InitSpec::Zeros => onnx.scalar(0f32),
            InitSpec::Constant(value) => onnx.scalar(value),
            InitSpec::Uniform(limit) => {
                let signed =
                    onnx.op_scalar("Sub", onnx.op_scalar("Mul", self.unit(bits()), 2f32), 1f32);
                onnx.op_scalar("Mul", signed, limit)
            }
            InitSpec::Normal(deviation) => onnx.op_scalar("Mul", self.normal(bits(), 1), deviation),
            InitSpec::TruncatedNormal(deviation) => {
                onnx.op_scalar("Mul", self.normal(bits(), TRUNCATED_DRAWS), deviation)
            }
        }
    }

    /// The first of `draws` standard normal values that lies within ±2, or else the last.
    fn normal(self, bits: Value, draws: u64) -> Value {
        let (onnx, state) = (self.0, self.scramble(bits));
        let unit = |number: u64| {
            self.unit(self.scramble(onnx.op_scalar(
                "Add",
                state,
                GOLDEN_GAMMA.wrapping_mul(number),
            )))
        };
        let draw = |draw: u64| {
            let above_zero = onnx.op("Sub", &[onnx.scalar(1f32), unit(2 * draw + 1)]);
            let log = onnx.op("Log", &[above_zero]);
            let radius = onnx.op("Sqrt", &[onnx.op_scalar("Mul", log, -2f32)]);
            let angle = onnx.op_scalar("Mul", unit(2 * draw + 2), TAU);
            onnx.op("Mul", &[radius, onnx.op("Cos", &[angle])])
        };
        (0..draws - 1)
            .rev()
            .map(draw)
            .fold(draw(draws - 1), |later, value| {
                let within = onnx.op_scalar("LessOrEqual", onnx.op("Abs", &[value]), 2f32);
                onnx.op("Where", &[within, value, later])
            })
    }

    fn mix(self, a: Value, b: Value) -> Value {
        let onnx = self.0;
        let stream = self.scramble(onnx.op_scalar("Add", a, GOLDEN_GAMMA));
        let offset = onnx.op_scalar("Mul", onnx.op_scalar("Add", b, 1u64), GOLDEN_GAMMA);
        self.scramble(onnx.op("Add", &[stream, offset]))
    }

    fn scramble(self, mut bits: Value) -> Value {
        let folded = |bits, shift| {
            self.0
                .op("BitwiseXor", &[bits, self.shift_right(bits, shift)])
        };
        for (shift, multiplier) in SCRAMBLE_SHIFTS.into_iter().zip(SCRAMBLE_MULTIPLIERS) {
            bits = self.0.op_scalar("Mul", folded(bits, shift), multiplier);
        }
        folded(bits, SCRAMBLE_SHIFTS[2])
    }

    fn unit(self, bits: Value) -> Value {
        let top = self.0.cast(self.shift_right(bits, 40), DataType::Float);
        self.0.op_scalar("Div", top, (1 << 24) as f32)
    }

    fn shift_right(self, bits: Value, by: u64) -> Value {
        self.0.op_with(
            "BitShift",
            &[bits, self.0.scalar(by)],
            [("direction", Attribute::Text("RIGHT"))],
        )
    }
}
