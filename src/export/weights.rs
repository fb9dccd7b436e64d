//! The weights as safetensors, with a description of the features and layers in the header.

use std::collections::HashMap;
use std::io::Write;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use super::Export;
use crate::kernels::Sliding;
use crate::model::{Head, Linear, Node, Op};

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
        let torch = if self.graph.has_torch_names {
            self.graph.torch_tensors()
        } else {
            Vec::new()
        };
        for (index, variable) in layout.variables.iter().enumerate() {
            let shape = torch
                .get(index)
                .map_or(&variable.shape, |tensor| &tensor.shape);
            declare(variable.name.clone(), Dtype::F32, shape.clone());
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
        for index in 0..layout.variables.len() {
            let (_, values) = self.variable(index);
            let arranged = torch.get(index).map(|tensor| tensor.export(values));
            out.write_all(cast_slice(arranged.as_deref().unwrap_or(values)))?;
        }
        tables().try_for_each(|(_, rows)| self.write_rows(rows, out))
    }

    fn description(&self) -> Value {
        let head = |head: &Head| json!({"input": self.graph.nodes[head.node].name, "classes": head.classes(), "mean": head.mean, "deviation": head.deviation, "log": head.log});
        json!({
            "format": DESCRIPTION_FORMAT,
            "layout": if self.graph.has_torch_names { "torch" } else { "gradwell" },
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
        let sliding = |kind: &str, window: Sliding| {
            let absent = 4 - self.graph.nodes[node.inputs[0]].shape.len();
            json!({"type": kind, "size": window.size[absent..], "stride": window.stride[absent..], "padding": window.padding[absent..]})
        };
        let own = match node.op {
            Op::Input { .. } => return None,
            Op::Variable { .. } => json!({"type": "variable"}),
            Op::Linear {
                kind,
                kernel,
                bias,
                activation,
            } => {
                let mut layer = match kind {
                    Linear::Dense => json!({"type": "dense"}),
                    Linear::Conv(window) => sliding("conv", window),
                    Linear::Depthwise(window) => sliding("depthwise_conv", window),
                };
                (layer["kernel"], layer["bias"], layer["activation"]) = (
                    json!(name_of(kernel)),
                    json!(bias.map(name_of)),
                    json!(activation),
                );
                layer
            }
            Op::Pool { window, is_max } => {
                sliding(if is_max { "max_pool" } else { "average_pool" }, window)
            }
            Op::BatchNorm {
                variables,
                epsilon,
                activation,
            } => {
                let [scale, bias, mean, variance] = variables.map(name_of);
                json!({"type": "batch_norm", "scale": scale, "bias": bias, "mean": mean, "variance": variance, "epsilon": epsilon, "activation": activation})
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => json!({
                "type": "embedding", "inputs": feature_name(feature), "combiner": combiner,
                "table": self.graph.layout.tables[table].name,
                "init": self.graph.layout.tables[table].init.distribution,
            }),
            Op::OneHot { feature } => json!({"type": "one_hot", "inputs": feature_name(feature)}),
            Op::Activation(activation) => json!({"type": activation}),
            Op::Dropout { .. } => json!({"type": "dropout"}),
            Op::Concat => json!({"type": "concat"}),
            Op::Add(activation) => json!({"type": "add", "activation": activation}),
            Op::Multiply => json!({"type": "multiply"}),
            Op::Reshape => json!({"type": "reshape"}),
            Op::Slice { start } => json!({"type": "slice", "start": start}),
            Op::Sum => json!({"type": "sum"}),
            Op::Fm => json!({"type": "fm"}),
            Op::Dot => json!({"type": "dot"}),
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
