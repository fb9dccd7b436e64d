//! The weights as safetensors, with a description of the features and layers in the header.

use std::collections::HashMap;
use std::io::Write;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use super::Export;
use crate::model::{Head, Node, Op};

const DESCRIPTION_FORMAT: u32 = 1;
/// Readers refuse a longer one.
const MAX_HEADER_BYTES: usize = 100_000_000;

impl Export<'_> {
    pub fn write_safetensors(&self, out: &mut dyn Write) -> Result<()> {
        let layout = &self.graph.layout;
        let tables = || (0..layout.tables.len()).map(|index| self.table(index));
        let listed = || tables().filter(|(_, rows)| !rows.is_whole);
        let (mut tensors, mut end) = (Vec::new(), 0);
        let mut declare = |name: String, dtype: Dtype, shape: Vec<usize>| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            tensors.push((
                name,
                TensorInfo {
                    dtype,
                    shape,
                    data_offsets: (start, end),
                },
            ));
        };
        // The widest numbers come first, so that every tensor is aligned.
        for (table, rows) in listed() {
            declare(
                format!("{}:ids", table.name),
                Dtype::I64,
                vec![rows.count as usize],
            );
        }
        for variable in &layout.variables {
            declare(variable.name.clone(), Dtype::F32, variable.shape.clone());
        }
        for (table, rows) in tables() {
            declare(
                table.name.clone(),
                Dtype::F32,
                vec![rows.count as usize, table.dim],
            );
        }
        // With a single key, the map's order cannot reach the file.
        let metadata = HashMap::from([("gradwell".to_string(), self.description().to_string())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(metadata), tensors)?)?;
        header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
        ensure!(
            header.len() <= MAX_HEADER_BYTES,
            "the model's description takes {} bytes, but safetensors allows {MAX_HEADER_BYTES}; hash the features with the largest vocabularies",
            header.len()
        );
        out.write_all(&(header.len() as u64).to_le_bytes())?;
        out.write_all(&header)?;
        listed().try_for_each(|(_, rows)| self.write_ids(rows, out))?;
        out.write_all(cast_slice(self.weights.dense()))?;
        tables().try_for_each(|(_, rows)| self.write_rows(rows, out))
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
