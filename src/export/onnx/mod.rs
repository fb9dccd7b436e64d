//! The whole model as an ONNX graph: raw `columns`, their `features`, the layers and the heads.

mod builder;
mod columns;
mod features;
mod files;
mod proto;
mod tables;

use anyhow::{Result, ensure};

use super::Export;
use crate::job::Activation;
use crate::model::{Head, Node, Op};
use builder::{Builder, Setting, Value};
use columns::Columns;
use files::Draft;
use proto::DataType;

const PREDICTION: &str = "prediction";

impl Export<'_> {
    pub fn onnx(&self) -> Result<Draft> {
        ensure!(
            !self.features.is_empty(),
            "this model was trained without data, so an ONNX graph would have no inputs; use --format safetensors"
        );
        if let Some(feature) = self.features.iter().find(|feature| feature.date.is_some()) {
            anyhow::bail!(
                "the feature {:?} reads dates, which ONNX cannot parse; give the column as a number and train again, or use --format safetensors",
                feature.name
            );
        }
        let onnx = Builder::default();
        let columns = Columns::new(&onnx, &self.features, self.missing);
        ensure!(
            !onnx.has_name(PREDICTION),
            "a feature reads the column {PREDICTION:?}, but that is the name of the ONNX model's output, and \
             an input cannot share it; rename the column and train again, or use --format safetensors"
        );
        let mut layers = Layers {
            export: self,
            onnx: &onnx,
            features: features::encode(&onnx, &columns, &self.features),
            rows: columns.rows,
            values: Vec::new(),
        };
        for node in &self.graph.nodes {
            layers.values.push(layers.layer(node));
        }
        for (index, head) in self.graph.heads.iter().enumerate() {
            let prefix = if index == 0 {
                String::new()
            } else {
                format!("head_{index}_")
            };
            add_outputs(&onnx, head, layers.values[head.node], &prefix);
        }
        let classes = self.graph.heads.iter().find_map(Head::classes);
        let classes =
            classes.map(|classes| ("classes".into(), serde_json::json!(classes).to_string()));
        Ok(onnx.finish(classes.into_iter().collect()))
    }
}

struct Layers<'a> {
    export: &'a Export<'a>,
    onnx: &'a Builder,
    features: Vec<features::Encoded>,
    /// A list of one number: the rows in the batch.
    rows: Value,
    /// Of the nodes so far.
    values: Vec<Value>,
}

impl Layers<'_> {
    fn layer(&self, node: &Node) -> Value {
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
            Op::Dense {
                kernel,
                bias,
                activation,
            } => {
                let product = onnx.op("MatMul", &[inputs[0], self.variable(kernel)]);
                let sum = bias.map_or(product, |bias| {
                    onnx.op("Add", &[product, self.variable(bias)])
                });
                self.activate(sum, activation)
            }
            // A row has at most one id, so its sum is its mean.
            Op::Embedding {
                feature,
                table,
                combiner: _,
            } => {
                let (table, rows) = self.export.table(table);
                let bag = self.features[feature].bag();
                self.pool(tables::lookup(onnx, bag.ids, table, rows), bag.weights)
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
            Op::Add => onnx.op("Sum", &inputs),
            Op::Flatten => onnx.reshape_rows(inputs[0], &node.shape),
        }
    }

    /// The weighted sum of each row's vectors.
    fn pool(&self, vectors: Value, weights: Value) -> Value {
        let onnx = self.onnx;
        let inputs = [
            onnx.op("Mul", &[vectors, onnx.unsqueeze(weights)]),
            onnx.list(&[1i64]),
        ];
        onnx.op_with("ReduceSum", &inputs, [("keepdims", Setting::Int(0))])
    }

    fn variable(&self, index: usize) -> Value {
        let (variable, values) = self.export.variable(index);
        self.onnx.weights(&variable.name, &variable.shape, values)
    }

    fn activate(&self, value: Value, activation: Activation) -> Value {
        match activation {
            Activation::Linear => value,
            Activation::Relu => self.onnx.op("Relu", &[value]),
            Activation::Sigmoid => self.onnx.op("Sigmoid", &[value]),
            Activation::Tanh => self.onnx.op("Tanh", &[value]),
        }
    }
}

/// A regression's values in the label's units.
fn unscaled(onnx: &Builder, head: &Head, values: Value) -> Value {
    let stretch = |values| onnx.by("Add", onnx.by("Mul", values, head.deviation), head.mean);
    if !head.log {
        return stretch(values);
    }
    let limit = Head::MAX_LOG_DEVIATIONS;
    let logarithm = stretch(onnx.op("Clip", &[values, onnx.scalar(-limit), onnx.scalar(limit)]));
    let size = onnx.by("Sub", onnx.op("Exp", &[onnx.op("Abs", &[logarithm])]), 1f32);
    onnx.op("Mul", &[onnx.op("Sign", &[logarithm]), size])
}

fn add_outputs(onnx: &Builder, head: &Head, values: Value, prefix: &str) {
    let shape: &[usize] = if head.width == 1 { &[] } else { &[head.width] };
    let values = onnx.reshape_rows(values, shape);
    let prediction = format!("{prefix}{PREDICTION}");
    let Some(classes) = head.classes() else {
        return onnx.output(
            &prediction,
            unscaled(onnx, head, values),
            DataType::Float,
            shape,
        );
    };
    let (class, name, probabilities) = if head.width == 1 {
        let class = onnx.cast(onnx.by("Greater", values, 0f32), DataType::Int64);
        (class, "probability", onnx.op("Sigmoid", &[values]))
    } else {
        let class = onnx.op_with(
            "ArgMax",
            &[values],
            [("axis", Setting::Int(1)), ("keepdims", Setting::Int(0))],
        );
        (class, "probabilities", onnx.op("Softmax", &[values]))
    };
    let label = onnx.op("Gather", &[onnx.texts(classes), class]);
    onnx.output(&prediction, label, DataType::String, &[]);
    onnx.output(
        &format!("{prefix}{name}"),
        probabilities,
        DataType::Float,
        shape,
    );
}
