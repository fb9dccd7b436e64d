//! Each layer as ONNX operations. Values keep their channels last, as in training.

use super::builder::{Builder, Setting, Value};
use super::proto::DataType;
use super::{features, tables};
use crate::export::Export;
use crate::job::{Activation, Combiner};
use crate::kernels::Sliding;
use crate::model::{Linear, Node, Op};

fn ints(numbers: impl IntoIterator<Item = usize>) -> Setting {
    Setting::Ints(numbers.into_iter().map(|number| number as i64).collect())
}

pub struct Layers<'a> {
    pub export: &'a Export<'a>,
    pub onnx: &'a Builder,
    pub features: Vec<features::Encoded>,
    /// A list of one number: the rows in the batch.
    pub rows: Value,
    /// Of the nodes so far.
    pub values: Vec<Value>,
}

impl Layers<'_> {
    pub fn layer(&self, node: &Node) -> Value {
        let onnx = self.onnx;
        let inputs: Vec<Value> = node
            .inputs
            .iter()
            .map(|&input| self.values[input])
            .collect();
        match node.op {
            Op::Input { feature } => self.features[feature].floats(),
            Op::Variable { variable } => {
                let ones = onnx.list(&vec![1i64; node.shape.len()]);
                onnx.op(
                    "Expand",
                    &[self.variable(variable), onnx.concat(&[self.rows, ones], 0)],
                )
            }
            Op::Linear {
                kind,
                kernel,
                bias,
                activation,
            } => {
                let kernel = self.variable(kernel);
                let product = match kind {
                    Linear::Dense => onnx.op("MatMul", &[inputs[0], kernel]),
                    Linear::Conv(window) => self.convolve(node, inputs[0], kernel, window, 1),
                    Linear::Depthwise(window) => {
                        self.convolve(node, inputs[0], kernel, window, node.channels())
                    }
                };
                self.activate(
                    bias.map_or(product, |bias| {
                        onnx.op("Add", &[product, self.variable(bias)])
                    }),
                    activation,
                )
            }
            Op::Pool { window, is_max } => {
                let pool = |input, settings| {
                    onnx.op_with(
                        if is_max { "MaxPool" } else { "AveragePool" },
                        &[input],
                        settings,
                    )
                };
                onnx.reshape_rows(self.slide(node, inputs[0], window, pool), &node.shape)
            }
            Op::BatchNorm {
                variables,
                epsilon,
                activation,
            } => {
                let [scale, bias, mean, variance] = variables.map(|at| self.variable(at));
                let factor = onnx.op(
                    "Div",
                    &[scale, onnx.op("Sqrt", &[onnx.by("Add", variance, epsilon)])],
                );
                let shift = onnx.op("Sub", &[bias, onnx.op("Mul", &[mean, factor])]);
                self.activate(
                    onnx.op("Add", &[onnx.op("Mul", &[inputs[0], factor]), shift]),
                    activation,
                )
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => {
                let (table, rows) = self.export.table(table);
                let bag = self.features[feature].bag();
                let sum = self.pool(tables::lookup(onnx, bag.ids, table, rows), bag.weights);
                if combiner == Combiner::Sum {
                    return sum;
                }
                let total = onnx.unsqueeze(self.sum(bag.weights, 1));
                onnx.op(
                    "Where",
                    &[
                        onnx.by("Equal", total, 0f32),
                        onnx.scalar(0f32),
                        onnx.op("Div", &[sum, total]),
                    ],
                )
            }
            Op::OneHot { feature } => {
                let bag = self.features[feature].bag();
                let ids = onnx.unsqueeze(bag.ids);
                let all: Vec<i64> = (0..node.width() as i64).collect();
                let each = onnx.cast(onnx.op("Equal", &[ids, onnx.list(&all)]), DataType::Float);
                self.pool(each, bag.weights)
            }
            Op::Activation(activation) => self.activate(inputs[0], activation),
            Op::Dropout { .. } => inputs[0],
            Op::Concat => onnx.concat(&inputs, -1),
            Op::Add(activation) => self.activate(onnx.op("Sum", &inputs), activation),
            Op::Multiply => onnx.op("Mul", &inputs),
            Op::Reshape => onnx.reshape_rows(inputs[0], &node.shape),
            Op::Slice { start } => {
                let [start, end, axis] = [start, start + node.channels(), node.shape.len()]
                    .map(|at| onnx.list(&[at as i64]));
                onnx.op("Slice", &[inputs[0], start, end, axis])
            }
            Op::Sum => onnx.unsqueeze(self.sum(inputs[0], node.shape.len())),
            Op::Fm => {
                let square = |value| onnx.op("Mul", &[value, value]);
                onnx.by(
                    "Mul",
                    onnx.op(
                        "Sub",
                        &[
                            square(self.sum(inputs[0], 1)),
                            self.sum(square(inputs[0]), 1),
                        ],
                    ),
                    0.5f32,
                )
            }
            Op::Dot => {
                let fields = self.export.graph.nodes[node.inputs[0]].shape[0];
                let all = onnx.op("MatMul", &[inputs[0], self.transpose(inputs[0], [0, 2, 1])]);
                let pairs = (0..fields).flat_map(|later| {
                    (0..later).map(move |earlier| (later * fields + earlier) as i64)
                });
                onnx.op_with(
                    "Gather",
                    &[
                        onnx.reshape_rows(all, &[fields * fields]),
                        onnx.list(&Vec::from_iter(pairs)),
                    ],
                    [("axis", Setting::Int(1))],
                )
            }
        }
    }

    fn sum(&self, value: Value, axis: usize) -> Value {
        self.onnx.op_with(
            "ReduceSum",
            &[value, self.onnx.list(&[axis as i64])],
            [("keepdims", Setting::Int(0))],
        )
    }

    fn transpose(&self, value: Value, axes: impl IntoIterator<Item = usize>) -> Value {
        self.onnx
            .op_with("Transpose", &[value], [("perm", ints(axes))])
    }

    /// The weighted sum of each row's vectors.
    fn pool(&self, vectors: Value, weights: Value) -> Value {
        self.sum(
            self.onnx
                .op("Mul", &[vectors, self.onnx.unsqueeze(weights)]),
            1,
        )
    }

    /// ONNX's windows want the channels first. Runtimes cancel the transposes between two of them.
    fn slide(
        &self,
        node: &Node,
        input: Value,
        window: Sliding,
        op: impl FnOnce(Value, [(&'static str, Setting); 3]) -> Value,
    ) -> Value {
        let rank = self.export.graph.nodes[node.inputs[0]].shape.len() - 1;
        let own = |sides: [usize; 3]| sides[3 - rank..].to_vec();
        let settings = [
            ("kernel_shape", ints(own(window.size))),
            ("strides", ints(own(window.stride))),
            ("pads", ints(own(window.padding).repeat(2))),
        ];
        let output = op(
            self.transpose(input, [0, rank + 1].into_iter().chain(1..=rank)),
            settings,
        );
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
            self.onnx.op_with(
                "Conv",
                &[input, kernel],
                [size, strides, pads, ("group", Setting::Int(groups as i64))],
            )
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
