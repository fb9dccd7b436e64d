//! The weights as safetensors, with a description of the features and layers in the header.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::Export;
use crate::model::{Head, Node, Op};

const DESCRIPTION_FORMAT: u32 = 1;

impl Export<'_> {
    pub fn safetensors(&self) -> Result<Vec<u8>> {
        let floats =
            |shape, values| TensorView::new(Dtype::F32, shape, cast_slice::<f32, u8>(values));
        let layout = &self.graph.layout;
        let tables: Vec<_> = (0..layout.tables.len())
            .map(|index| self.table(index))
            .collect();
        let mut tensors = Vec::new();
        for (variable, values) in (0..layout.variables.len()).map(|index| self.variable(index)) {
            tensors.push((
                variable.name.clone(),
                floats(variable.shape.clone(), values)?,
            ));
        }
        for (table, rows) in &tables {
            let count = rows.values.len() / table.dim;
            tensors.push((
                table.name.clone(),
                floats(vec![count, table.dim], &rows.values)?,
            ));
            if let Some(ids) = &rows.ids {
                // Ids have at most 63 bits, and more readers take signed numbers.
                let ids = TensorView::new(Dtype::I64, vec![count], cast_slice(ids))?;
                tensors.push((format!("{}:ids", table.name), ids));
            }
        }
        // With a single key, the map's order cannot reach the file.
        let metadata = HashMap::from([("gradwell".to_string(), self.description().to_string())]);
        safetensors::serialize(tensors, Some(metadata)).context(
            "cannot write the model as safetensors; if its vocabularies are huge, hash them",
        )
    }

    fn description(&self) -> Value {
        let head = |head: &Head| json!({"input": self.graph.nodes[head.node].name, "classes": head.classes(), "mean": head.mean, "deviation": head.deviation, "log": head.log});
        json!({
            "format": DESCRIPTION_FORMAT,
            "missing": self.missing,
            "features": self.features,
            "layers": Value::from_iter(self.graph.nodes.iter().filter_map(|node| self.describe(node))),
            "heads": Value::from_iter(self.graph.heads.iter().map(head)),
        })
    }

    /// A layer much as a job file would write it. A feature's own node is no layer.
    fn describe(&self, node: &Node) -> Option<Value> {
        let feature_name = |feature: usize| [&self.features[feature].name];
        let name_of = |variable| &self.variable(variable).0.name;
        let own = match node.op {
            Op::Input { .. } => return None,
            Op::Variable { .. } => json!({"type": "variable"}),
            Op::Dense {
                kernel,
                bias,
                activation,
            } => json!({
                "type": "dense", "kernel": name_of(kernel), "bias": bias.map(name_of), "activation": activation,
            }),
            Op::Embedding {
                feature,
                table,
                combiner,
            } => json!({
                "type": "embedding", "inputs": feature_name(feature), "combiner": combiner,
                "init": self.graph.layout.tables[table].init.distribution,
            }),
            Op::OneHot { feature } => json!({"type": "one_hot", "inputs": feature_name(feature)}),
            Op::Activation(activation) => json!({"type": activation}),
            Op::Dropout { .. } => json!({"type": "dropout"}),
            Op::Concat => json!({"type": "concat"}),
            Op::Add => json!({"type": "add"}),
            Op::Flatten => json!({"type": "flatten"}),
        };
        let inputs: Vec<_> = node
            .inputs
            .iter()
            .map(|&input| &self.graph.nodes[input].name)
            .collect();
        let mut layer = json!({"name": node.name, "inputs": inputs, "shape": node.shape});
        for (key, value) in own.as_object()? {
            layer[key] = value.clone();
        }
        Some(layer)
    }
}
