//! A model's shapes, parameters and memory, as lines of text.

use indicatif::{BinaryBytes, HumanCount};

use crate::data::{InputKind, Schema};
use crate::model::{Model, Op};
use crate::shard::bytes_per_row;

const FLOAT_BYTES: u64 = 4;

/// A table has a row for each id that training meets. A feature brings at most one in each of the
/// `train_rows`, unless it is a list.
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
    let (mut table_parameters, mut bytes, mut is_guess) = (0, 0, false);
    for variable in &layout.variables {
        bytes += FLOAT_BYTES * (variable.len() * (1 + variable.rule.slots())) as u64;
        lines.push(line(&variable.name, format!("{:?}", variable.shape)));
    }
    for (number, table) in layout.tables.iter().enumerate() {
        let (mut met, mut most, mut has_list) = (0, 0, false);
        for node in &graph.nodes {
            if let Op::Embedding { table, feature, .. } = node.op
                && table == number
            {
                met += train_rows;
                has_list |= schema.inputs[feature].is_list;
                most = match schema.inputs[feature].kind {
                    InputKind::Categorical {
                        size: Some(size), ..
                    } => size.max(most),
                    _ => u64::MAX,
                };
            }
        }
        let rows = if has_list && most < u64::MAX {
            most
        } else {
            met.min(most)
        };
        let is_bounded = !has_list || most < u64::MAX;
        is_guess |= !is_bounded;
        table_parameters = rows
            .saturating_mul(table.dim as u64)
            .saturating_add(table_parameters);
        bytes = rows
            .saturating_mul(bytes_per_row(table) as u64)
            .saturating_add(bytes);
        lines.push(line(
            &table.name,
            format!(
                "[{} {rows}, {}]",
                if is_bounded { "at most" } else { "perhaps" },
                table.dim
            ),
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
    if is_guess {
        lines.push("lists without a size can bring more ids than these figures allow for".into());
    }
    lines
}
