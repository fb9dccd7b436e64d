//! Each layer as ONNX operations. Values keep their channels last, as in training.

use super::builder::{Attribute, Builder, Value};
use super::features::{Encoded, PaddedIds};
use super::proto::DataType;
use super::tables;
use crate::engine::native::{LinearKind, Node, Op};
use crate::export::Export;
use crate::job::{Activation, Combiner};
use crate::kernels::Sliding;

fn ints(numbers: impl IntoIterator<Item = usize>) -> Attribute {
    Attribute::Ints(numbers.into_iter().map(|number| number as i64).collect())
}

pub struct Layers<'a> {
    pub export: &'a Export<'a>,
    pub onnx: &'a Builder,
    pub features: Vec<Encoded>,
    /// A list of one number: the rows in the batch.
    pub rows: Value,
    /// Of the nodes so far.
    pub values: Vec<Value>,
}

impl Layers<'_> {
    pub fn layer(&self, node: &Node) -> Value {
        let onnx = self.onnx;
        let inputs = Vec::from_iter(node.inputs.iter().map(|&input| self.values[input]));
        match node.op {
            Op::Input(feature) => self.features[feature].floats(),
            Op::Variable(variable) => {
                let ones = onnx.list(&vec![1i64; node.shape.len()]);
                let (values, shape) = (self.variable(variable), onnx.concat(&[self.rows, ones], 0));
                onnx.op("Expand", &[values, shape])
            }
            Op::Linear(linear) => {
                let kernel = self.variable(linear.kernel);
                let mut output = match linear.kind {
                    LinearKind::Dense => onnx.op("MatMul", &[inputs[0], kernel]),
                    LinearKind::Conv(window) => self.convolve(node, inputs[0], kernel, window, 1),
                    LinearKind::Depthwise(window) => {
                        self.convolve(node, inputs[0], kernel, window, node.channels())
                    }
                };
                if let Some(bias) = linear.bias {
                    output = onnx.op("Add", &[output, self.variable(bias)]);
                }
                self.activate(output, linear.activation)
            }
            Op::MaxPool(window) => self.pool("MaxPool", node, inputs[0], window),
            Op::AveragePool(window) => self.pool("AveragePool", node, inputs[0], window),
            Op::BatchNorm(norm) => {
                let [scale, bias, mean, variance] = norm.variables.map(|at| self.variable(at));
                let deviation = onnx.op("Sqrt", &[onnx.op_scalar("Add", variance, norm.epsilon)]);
                let factor = onnx.op("Div", &[scale, deviation]);
                let shift = onnx.op("Sub", &[bias, onnx.op("Mul", &[mean, factor])]);
                let scaled = onnx.op("Mul", &[inputs[0], factor]);
                self.activate(onnx.op("Add", &[scaled, shift]), norm.activation)
            }
            Op::Embedding(layer) => {
                let (table, rows) = self.export.table(layer.table);
                let PaddedIds { ids, weights } = self.features[layer.feature].ids();
                let sum = self.weighted_sum(tables::lookup(onnx, ids, table, rows), weights);
                let total = onnx.unsqueeze(match layer.combiner {
                    Combiner::Sum => return sum,
                    Combiner::Mean => onnx.sum(weights, 1),
                    Combiner::Sqrtn => {
                        onnx.op("Sqrt", &[onnx.sum(onnx.op("Mul", &[weights, weights]), 1)])
                    }
                });
                let (is_empty, zero) = (onnx.op_scalar("Equal", total, 0f32), onnx.scalar(0f32));
                onnx.op("Where", &[is_empty, zero, onnx.op("Div", &[sum, total])])
            }
            Op::OneHot(feature) => {
                let PaddedIds { ids, weights } = self.features[feature].ids();
                let all: Vec<i64> = (0..node.width() as i64).collect();
                let each = onnx.op("Equal", &[onnx.unsqueeze(ids), onnx.list(&all)]);
                self.weighted_sum(onnx.cast(each, DataType::Float), weights)
            }
            Op::Activation(activation) => self.activate(inputs[0], activation),
            Op::Dropout { .. } => inputs[0],
            Op::Concat => onnx.concat(&inputs, -1),
            Op::Add(activation) => self.activate(onnx.op("Sum", &inputs), activation),
            Op::Ensemble => onnx.op("Mean", &inputs),
            Op::Multiply => onnx.op("Mul", &inputs),
            Op::Reshape => onnx.reshape_rows(inputs[0], &node.shape),
            Op::Slice(start) => {
                let end = start + node.channels();
                onnx.slice(inputs[0], node.shape.len(), start as i64, end as i64)
            }
            Op::Sum => onnx.unsqueeze(onnx.sum(inputs[0], node.shape.len())),
            Op::Fm => {
                let square = |value| onnx.op("Mul", &[value, value]);
                let of_sum = square(onnx.sum(inputs[0], 1));
                let of_each = onnx.sum(square(inputs[0]), 1);
                onnx.op_scalar("Mul", onnx.op("Sub", &[of_sum, of_each]), 0.5f32)
            }
            Op::Dot => {
                let fields = self.export.graph.first_input(node).shape[0];
                let all = onnx.op("MatMul", &[inputs[0], self.transpose(inputs[0], [0, 2, 1])]);
                let pairs = (0..fields).flat_map(|later| {
                    (0..later).map(move |earlier| (later * fields + earlier) as i64)
                });
                let all = onnx.reshape_rows(all, &[fields * fields]);
                let pairs = onnx.list(&Vec::from_iter(pairs));
                onnx.op_with("Gather", &[all, pairs], [("axis", Attribute::Int(1))])
            }
        }
    }

    fn transpose(&self, value: Value, axes: impl IntoIterator<Item = usize>) -> Value {
        self.onnx
            .op_with("Transpose", &[value], [("perm", ints(axes))])
    }

    /// Of each row's vectors.
    fn weighted_sum(&self, vectors: Value, weights: Value) -> Value {
        let weights = self.onnx.unsqueeze(weights);
        self.onnx.sum(self.onnx.op("Mul", &[vectors, weights]), 1)
    }

    fn pool(&self, op: &str, node: &Node, input: Value, window: Sliding) -> Value {
        let pool = |input, attributes| self.onnx.op_with(op, &[input], attributes);
        let output = self.slide(node, input, window, pool);
        self.onnx.reshape_rows(output, &node.shape)
    }

    /// ONNX's windows want the channels first. Runtimes cancel the transposes between two of them.
    fn slide(
        &self,
        node: &Node,
        input: Value,
        window: Sliding,
        op: impl FnOnce(Value, [(&'static str, Attribute); 3]) -> Value,
    ) -> Value {
        let rank = self.export.graph.first_input(node).shape.len() - 1;
        let own = |sides: [usize; 3]| sides[3 - rank..].to_vec();
        let attributes = [
            ("kernel_shape", ints(own(window.size))),
            ("strides", ints(own(window.stride))),
            ("pads", ints(own(window.padding).repeat(2))),
        ];
        let input = self.transpose(input, [0, rank + 1].into_iter().chain(1..=rank));
        let output = op(input, attributes);
        self.transpose(output, [0].into_iter().chain(2..rank + 2).chain([1]))
    }

    fn convolve(
        &self,
        node: &Node,
        input: Value,
        kernel: Value,
        window: Sliding,
        groups: usize,
    ) -> Value {
        let rank = node.shape.len() - 1;
        let kernel = self.transpose(kernel, [rank + 1, rank].into_iter().chain(0..rank));
        self.slide(node, input, window, |input, [size, strides, pads]| {
            let attributes = [
                size,
                strides,
                pads,
                ("group", Attribute::Int(groups as i64)),
            ];
            self.onnx.op_with("Conv", &[input, kernel], attributes)
        })
    }

    fn variable(&self, index: usize) -> Value {
        let (variable, values) = self.export.variable(index);
        self.onnx.weights(&variable.name, &variable.shape, values)
    }

    fn activate(&self, value: Value, activation: Activation) -> Value {
        match activation {
            Activation::Linear => value,
            Activation::Relu => self.onnx.op("Relu", &[value]),
            Activation::Relu6 => self.onnx.op(
                "Clip",
                &[value, self.onnx.scalar(0f32), self.onnx.scalar(6f32)],
            ),
            Activation::Sigmoid => self.onnx.op("Sigmoid", &[value]),
            Activation::Tanh => self.onnx.op("Tanh", &[value]),
        }
    }
}
