//! The weights as safetensors, with a description of the features and layers in the header.

use std::io::Write;

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::{Value, json};

use super::Export;
use crate::engine::native::{LinearKind, Node, Op};
use crate::kernels::Sliding;
use crate::model::Head;

const DESCRIPTION_FORMAT: u32 = 1;
/// Readers refuse a longer one.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// For these tensors, whose bytes follow in the same order.
pub(super) fn write_header(
    tensors: Vec<(String, Dtype, Vec<usize>)>,
    metadata: Value,
    out: &mut dyn Write,
) -> Result<()> {
    let (mut header, mut end) = (json!({"__metadata__": metadata}), 0);
    for (name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        header[name] = json!(TensorInfo {
            dtype,
            shape,
            data_offsets: (start, end)
        });
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    ensure!(
        header.len() <= MAX_HEADER_BYTES,
        "the model's description takes {} bytes, but safetensors allows {MAX_HEADER_BYTES}; hash the features with the largest vocabularies",
        header.len()
    );
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    Ok(out.write_all(&header)?)
}

impl Export<'_> {
    /// Of a Python model it has only the tables, since its module would refuse them.
    pub fn write_safetensors(&self, out: &mut dyn Write) -> Result<()> {
        let layout = self.weights.layout();
        let variables = if self.job.is_python() {
            &[]
        } else {
            &layout.variables[..]
        };
        let tables = || (0..layout.tables.len()).map(|index| self.table(index));
        let listed = || tables().filter(|(_, rows)| !rows.is_whole);
        // The widest numbers come first, so that every tensor is aligned.
        let mut tensors = Vec::from_iter(listed().map(|(table, rows)| {
            (
                format!("{}:ids", table.name),
                Dtype::I64,
                vec![rows.count as usize],
            )
        }));
        let torch = match self.graph.has_torch_names {
            true => self.graph.torch_tensors(),
            false => Vec::new(),
        };
        for (index, variable) in variables.iter().enumerate() {
            let shape = torch
                .get(index)
                .map_or(&variable.shape, |tensor| &tensor.shape);
            tensors.push((variable.name.clone(), Dtype::F32, shape.clone()));
        }
        for (table, rows) in tables() {
            tensors.push((
                table.name.clone(),
                Dtype::F32,
                vec![rows.count as usize, table.dim],
            ));
        }
        write_header(
            tensors,
            json!({"gradwell": self.description().to_string()}),
            out,
        )?;
        listed().try_for_each(|(_, rows)| self.write_ids(rows, out))?;
        for index in 0..variables.len() {
            let (_, values) = self.variable(index);
            let arranged = torch.get(index).map(|tensor| tensor.export(values));
            out.write_all(cast_slice(arranged.as_deref().unwrap_or(values)))?;
        }
        tables().try_for_each(|(_, rows)| self.write_rows(rows, out))
    }

    pub(super) fn description(&self) -> Value {
        let data = self.job.data.as_ref();
        let input = |at: usize| {
            self.graph
                .outputs
                .get(at)
                .map_or("predict", |&node| &self.graph.nodes[node].name)
        };
        let head = |(at, head): (usize, &Head)| json!({"input": input(at), "classes": head.classes(), "mean": head.mean, "deviation": head.deviation, "log": head.log});
        json!({
            "format": DESCRIPTION_FORMAT,
            "layout": if self.graph.has_torch_names { "torch" } else { "gradwell" },
            "values": data.and_then(|data| data.values).map_or(json!("typed"), |rules| json!(rules)),
            "missing": data.map_or(Vec::new(), |data| data.missing_words("", true)),
            "missing_in": data.map(|data| &data.missing_in),
            "timezone": data.and_then(|data| data.timezone).unwrap_or_default(),
            "features": self.features,
            "layers": Value::from_iter(self.graph.nodes.iter().filter_map(|node| self.describe(node))),
            "heads": Value::from_iter(self.graph.description.heads.iter().enumerate().map(head)),
        })
    }

    /// A layer much as a job file would write it. A feature's own node is no layer.
    fn describe(&self, node: &Node) -> Option<Value> {
        let feature_name = |feature: usize| [&self.features[feature].name];
        let name_of = |variable| &self.variable(variable).0.name;
        let sliding = |kind: &str, window: Sliding| {
            let absent = 4 - self.graph.first_input(node).shape.len();
            json!({"type": kind, "size": window.size[absent..], "stride": window.stride[absent..], "padding": window.padding[absent..]})
        };
        let own = match node.op {
            Op::Input(_) => return None,
            Op::Variable(_) => json!({"type": "variable"}),
            Op::Linear(linear) => {
                let mut layer = match linear.kind {
                    LinearKind::Dense => json!({"type": "dense"}),
                    LinearKind::Conv(window) => sliding("conv", window),
                    LinearKind::Depthwise(window) => sliding("depthwise_conv", window),
                };
                layer["kernel"] = json!(name_of(linear.kernel));
                layer["bias"] = json!(linear.bias.map(name_of));
                layer["activation"] = json!(linear.activation);
                layer
            }
            Op::MaxPool(window) => sliding("max_pool", window),
            Op::AveragePool(window) => sliding("average_pool", window),
            Op::BatchNorm(norm) => {
                let [scale, bias, mean, variance] = norm.variables.map(name_of);
                json!({"type": "batch_norm", "scale": scale, "bias": bias, "mean": mean, "variance": variance, "epsilon": norm.epsilon, "activation": norm.activation})
            }
            Op::Embedding(layer) => json!({
                "type": "embedding", "inputs": feature_name(layer.feature), "combiner": layer.combiner,
                "table": self.graph.description.tables[layer.table].name,
                "init": self.graph.description.tables[layer.table].init,
            }),
            Op::OneHot(feature) => json!({"type": "one_hot", "inputs": feature_name(feature)}),
            Op::Activation(activation) => json!({"type": activation}),
            Op::Dropout { .. } => json!({"type": "dropout"}),
            Op::Concat => json!({"type": "concat"}),
            Op::Add(activation) => json!({"type": "add", "activation": activation}),
            Op::Ensemble => json!({"type": "ensemble"}),
            Op::Multiply => json!({"type": "multiply"}),
            Op::Reshape => json!({"type": "reshape"}),
            Op::Slice(start) => json!({"type": "slice", "start": start}),
            Op::Sum => json!({"type": "sum"}),
            Op::Fm => json!({"type": "fm"}),
            Op::Dot => json!({"type": "dot"}),
        };
        let inputs = Vec::from_iter(node.inputs.iter().map(|&at| &self.graph.nodes[at].name));
        let mut layer = json!({"name": node.name, "inputs": inputs, "shape": node.shape});
        for (key, value) in own.as_object()? {
            layer[key] = value.clone();
        }
        Some(layer)
    }
}
