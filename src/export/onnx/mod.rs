//! The whole model as an ONNX graph: raw `columns`, their `features`, the layers and the heads.

mod builder;
mod columns;
mod dates;
mod features;
mod files;
mod hashing;
mod layers;
mod proto;
mod tables;
mod text;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, json};

use super::Export;
use crate::data::{FeatureEncoding, missing_words};
use crate::job::{DataSpec, Job, Zone};

use crate::model::{Head, output_name};
use builder::{Attribute, Builder, Value};
use columns::Columns;
use files::OnnxModel;
use layers::Layers;
use proto::DataType;

const PREDICTION: &str = "prediction";

/// Refuses a model whose graph would not agree with `predict` on its training files.
pub fn check_onnx<'a>(job: &'a Job, features: &[FeatureEncoding]) -> Result<&'a DataSpec> {
    let data = (job.data.as_ref())
        .context("this model was trained without data, so an ONNX graph would have no inputs")?;
    for (FeatureEncoding { name, written, .. }, spec) in features.iter().zip(&job.features) {
        if let Some(cell) = &written.unexportable {
            bail!("a graph cannot follow the feature {name:?}: it reads {cell}");
        }
        let zone = data.timezone.unwrap_or_default();
        ensure!(
            !(written.has_zones && written.lacks_zones) || zone == Zone::default(),
            "the feature {name:?} reads times with and without a zone, which a graph cannot tell apart; write all one way"
        );
        ensure!(
            spec.all_columns().all(|column| column != PREDICTION),
            "a feature reads the column {PREDICTION:?}, but that is the name of the ONNX model's output, and \
             an input cannot share it; rename the column"
        );
        ensure!(
            spec.all_columns().all(|column| !column.is_empty()),
            "the feature {name:?} reads a column without a name, but an ONNX input needs one; name the column"
        );
        let dates = spec.sources().iter().filter(|_| spec.date.is_some());
        for column in dates {
            let mut others = job.features.iter().filter(|other| other.date.is_none());
            if let Some(other) = others.find(|other| other.sources().contains(column)) {
                bail!(
                    "the feature {name:?} reads {column:?} as dates and {:?} does not, but an input has one type; copy the column",
                    other.name
                );
            }
        }
    }
    Ok(data)
}

impl Export<'_> {
    pub fn onnx(&self) -> Result<OnnxModel> {
        let data = check_onnx(self.job, &self.features)
            .map_err(|error| anyhow!("{error}. Then train again, or use --format safetensors"))?;
        let onnx = Builder::default();
        let columns = Columns::new(&onnx, &self.features, data);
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
        let heads = &self.graph.description.heads;
        for (index, (head, &node)) in heads.iter().zip(&self.graph.outputs).enumerate() {
            add_outputs(&onnx, index, head, layers.values[node]);
        }
        let classes = heads.iter().find_map(Head::classes);
        let classes = classes.map(|classes| ("classes".into(), json!(classes).to_string()));
        Ok(onnx.finish(
            classes
                .into_iter()
                .chain(self.input_metadata(data))
                .collect(),
        ))
    }

    /// What a caller needs to turn cells into numbers: the spellings of a missing one, which are dates,
    /// the zone to which a time with a zone is converted, and the zone in which to count a clock's seconds.
    fn input_metadata(&self, data: &DataSpec) -> [(String, String); 4] {
        let (mut missing, mut dates, mut zones) = (Map::new(), Map::new(), Map::new());
        for (feature, encoding) in self.job.features.iter().zip(&self.features) {
            for column in feature.all_columns() {
                missing.insert(column.clone(), json!(missing_words(data, column, false)));
                if let Some(form) = &feature.date {
                    let zone = data.timezone.filter(|_| encoding.written.has_zones);
                    dates.insert(column.clone(), json!(form));
                    zones.insert(column.clone(), json!(zone.unwrap_or_default()));
                }
            }
        }
        let timezone = (!data.reads_as_text()).then(|| data.timezone.unwrap_or_default());
        [
            ("missing", json!(missing)),
            ("dates", json!(dates)),
            ("timezone", json!(timezone)),
            ("zones", json!(zones)),
        ]
        .map(|(key, value)| (key.into(), value.to_string()))
    }
}

/// A regression's values in the label's units.
fn unscaled(onnx: &Builder, head: &Head, values: Value) -> Value {
    let stretch = |values| {
        onnx.op_scalar(
            "Add",
            onnx.op_scalar("Mul", values, head.deviation),
            head.mean,
        )
    };
    if !head.log {
        return stretch(values);
    }
    let limit = Head::MAX_LOG_DEVIATIONS;
    let logarithm = stretch(onnx.op("Clip", &[values, onnx.scalar(-limit), onnx.scalar(limit)]));
    let size = onnx.op_scalar("Sub", onnx.op("Exp", &[onnx.op("Abs", &[logarithm])]), 1f32);
    onnx.op("Mul", &[onnx.op("Sign", &[logarithm]), size])
}

fn add_outputs(onnx: &Builder, index: usize, head: &Head, values: Value) {
    let shape: &[usize] = if head.width == 1 { &[] } else { &[head.width] };
    let values = onnx.reshape_rows(values, shape);
    let prediction = output_name(index, PREDICTION);
    let Some(classes) = head.classes() else {
        let values = unscaled(onnx, head, values);
        return onnx.output(&prediction, values, DataType::Float, shape);
    };
    let (class, name, probabilities) = if head.width == 1 {
        let class = onnx.cast(onnx.op_scalar("Greater", values, 0f32), DataType::Int64);
        (class, "probability", onnx.op("Sigmoid", &[values]))
    } else {
        let attributes = [("axis", Attribute::Int(1)), ("keepdims", Attribute::Int(0))];
        let class = onnx.op_with("ArgMax", &[values], attributes);
        (class, "probabilities", onnx.op("Softmax", &[values]))
    };
    let label = onnx.op("Gather", &[onnx.texts(classes), class]);
    onnx.output(&prediction, label, DataType::String, &[]);
    let name = output_name(index, name);
    onnx.output(&name, probabilities, DataType::Float, shape);
}
