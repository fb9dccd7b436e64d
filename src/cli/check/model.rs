//! A model's shapes, parameters and memory, as lines of text.

use anyhow::{Result, ensure};
use indicatif::{BinaryBytes, HumanCount};

use crate::data::Schema;
use crate::distributed::ps::bytes_per_row;
use crate::engine::native::Graph;
use crate::job::Job;
use crate::model::{ModelDescription, name_list};
use crate::worker::WorkerContext;

const FLOAT_BYTES: u64 = 4;
const MAX_NAMES_LISTED: usize = 8;

/// A table has a row for each id that training meets. A feature brings at most one in each of the
/// `train_rows`, unless it is a list.
pub fn describe(
    job: &Job,
    schema: &Schema,
    model: &ModelDescription,
    train_rows: u64,
    shards: usize,
) -> Result<Vec<String>> {
    let graph = Graph::of_any_model(job, schema, Some(model))?;
    // No size depends on the length of a schedule.
    let layout = graph.description.layout(job, 1.into())?;
    let layers = graph.nodes.iter().map(|node| &*node.name);
    let width = layout.names().chain(layers).map(str::len).max();
    let line = |name: &str, text: String| format!("  {name:0$}  {text}", width.unwrap_or(0));
    let mut lines =
        Vec::from_iter((!job.is_python()).then(|| "layers, with the shape of one row:".to_owned()));
    for node in &graph.nodes {
        lines.push(line(&node.name, format!("{:?}", node.shape)));
    }
    lines.push("weights:".into());
    let (mut table_parameters, mut bytes, mut is_guess) = (0, 0, false);
    for (variable, described) in layout.variables.iter().zip(&model.variables) {
        bytes += FLOAT_BYTES * (variable.len() * (1 + variable.rule.slots())) as u64;
        lines.push(line(&variable.name, described.summary()));
    }
    for (table, described) in layout.tables.iter().zip(&graph.description.tables) {
        let met = train_rows * described.features.len() as u64;
        let mut features = described.features.iter();
        let has_list = features.any(|&at| schema.inputs[at].is_list);
        let (bound, rows) = match (described.id_limit(schema), has_list) {
            (Some(size), true) => ("at most", size),
            (None, true) => ("perhaps", met),
            (size, false) => ("at most", met.min(size.unwrap_or(met))),
        };
        is_guess |= bound == "perhaps";
        table_parameters = rows
            .saturating_mul(table.dim as u64)
            .saturating_add(table_parameters);
        bytes = rows
            .saturating_mul(bytes_per_row(table) as u64)
            .saturating_add(bytes);
        let shape = format!("[{bound} {rows}, {}]", table.dim);
        lines.push(line(&table.name, shape));
    }
    lines.push(format!(
        "parameters: {} dense, and at most {} in tables",
        HumanCount(
            model
                .variables
                .iter()
                .map(|it| it.shape.iter().product::<usize>() as u64)
                .sum()
        ),
        HumanCount(table_parameters)
    ));
    lines.push(format!(
        "memory for each ps (of {shards}): about {} at most, with the optimizer's state",
        BinaryBytes(bytes.div_ceil(shards as u64))
    ));
    if job.is_python() {
        let sent = BinaryBytes(FLOAT_BYTES * layout.trained_len() as u64);
        lines.push(format!(
            "each push and each pull: {sent} of dense weights and buffers"
        ));
    }
    if is_guess {
        lines.push("lists without a size can bring more ids than these figures allow for".into());
    }
    Ok(lines)
}

/// Only a user's code can fail on a batch once its shapes are known.
pub fn run_one_batch(context: &WorkerContext) -> Result<Vec<String>> {
    let Some(python) = context.engine.python() else {
        return Ok(Vec::new());
    };
    let batch = &context.training_batches(0..1, 0)?[0];
    let (loss, unused) = python.rehearse_step(batch, &context.layout)?;
    ensure!(
        loss.is_finite(),
        "the loss of the first batch is {loss}, before any training; check loss() and the data"
    );
    let mut lines = vec![format!(
        "one batch of {} rows gave the loss {loss:.4}",
        batch.rows
    )];
    if !unused.is_empty() {
        lines.push(format!(
            "it gave no gradient to {}",
            name_list(&unused, MAX_NAMES_LISTED)
        ));
    }
    Ok(lines)
}
