//! The whole model as an ONNX graph: raw `columns`, their `features`, the layers and the heads.

mod builder;
mod columns;
mod features;
mod files;
mod layers;
mod proto;
mod tables;

use anyhow::{Result, ensure};

use super::Export;

use crate::model::Head;
use builder::{Builder, Setting, Value};
use columns::Columns;
use files::Draft;
use layers::Layers;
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
