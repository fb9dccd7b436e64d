//! A model's shapes, parameters and memory, as lines of text.

use indicatif::{BinaryBytes, HumanCount};

use crate::data::{InputKind, Schema};
use crate::model::{Model, Op};
use crate::shard::bytes_per_row;

const FLOAT_BYTES: u64 = 4;

/// A table has a row for each id that training meets. Each feature is taken to bring a new one in
/// each of the `train_rows`, which lists can exceed.
pub fn describe(model: &Model, schema: &Schema, train_rows: u64, shards: usize) -> Vec<String> {
    let (graph, layout) = (model.graph(), model.layout());
    let width = layout
        .names()
        .chain(graph.nodes.iter().map(|node| &*node.name))
        .map(str::len)
        .max();
    let line = |name: &str, text: String| format!("  {name:0$}  {text}", width.unwrap_or(0));
    let mut lines = vec!["layers, with the shape of one row:".to_owned()];
    lines.extend(
        graph
            .nodes
            .iter()
            .map(|node| line(&node.name, format!("{:?}", node.shape))),
    );
    lines.push("weights:".into());
    let (mut table_parameters, mut bytes) = (0, 0);
    for variable in &layout.variables {
        bytes += FLOAT_BYTES * (variable.len() * (1 + variable.rule.slots())) as u64;
        lines.push(line(&variable.name, format!("{:?}", variable.shape)));
    }
    for (number, table) in layout.tables.iter().enumerate() {
        let (mut met, mut most) = (0, 0);
        for node in &graph.nodes {
            if let Op::Embedding { table, feature, .. } = node.op
                && table == number
            {
                met += train_rows;
                most = match schema.inputs[feature].kind {
                    InputKind::Categorical {
                        size: Some(size), ..
                    } => size.max(most),
                    _ => u64::MAX,
                };
            }
        }
        let rows = met.min(most);
        table_parameters += rows * table.dim as u64;
        bytes += rows * bytes_per_row(table) as u64;
        lines.push(line(
            &table.name,
            format!("[at most {rows}, {}]", table.dim),
        ));
    }
    lines.push(format!(
        "parameters: {} dense, and at most {} in tables",
        HumanCount(layout.dense_len() as u64),
        HumanCount(table_parameters)
    ));
    lines.push(format!(
        "memory for each ps (of {shards}): about {} at most, with the optimizer's state",
        BinaryBytes(bytes.div_ceil(shards as u64))
    ));
    lines
}
