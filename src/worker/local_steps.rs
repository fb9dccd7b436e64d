//! Local steps: several batches trained on a private copy of the weights, whose gradients or
//! change travel as one. A Python model makes them in its own process.

use anyhow::Result;
use foldhash::HashMap;

use super::clip::clip;
use crate::engine::{Engine, Inputs, Window};
use crate::job::WindowKind;
use crate::kernels::add_scaled;
use crate::model::{Gradients, TrainOutput, Weights};
use crate::optim::{Rule, Update};

/// The private optimizer. Rows of tables start afresh in each window, which bounds its memory.
#[derive(Default)]
pub struct LocalState {
    updates: u64,
    /// For each variable.
    dense: Vec<Vec<f32>>,
}

/// A private copy of the rows that a window needs of one table.
struct LocalTable<'a> {
    dim: usize,
    rule: &'a Rule,
    positions: HashMap<u64, usize>,
    rows: Vec<f32>,
    state: Vec<f32>,
}

impl LocalTable<'_> {
    fn gather(&self, ids: &[u64]) -> Vec<f32> {
        let row = |id| &self.rows[self.positions[id] * self.dim..][..self.dim];
        ids.iter().flat_map(row).copied().collect()
    }

    fn step(&mut self, update: Update, ids: &[u64], gradient: &[f32], share: f32, sum: &mut [f32]) {
        let dim = self.dim;
        let state_len = dim * self.rule.slots();
        for (id, gradient) in ids.iter().zip(gradient.chunks_exact(dim)) {
            let at = self.positions[id];
            add_scaled(&mut sum[at * dim..][..dim], gradient, share);
            let state = &mut self.state[at * state_len..][..state_len];
            update.apply(&mut self.rows[at * dim..][..dim], state, gradient);
        }
    }
}

/// The loss is the mean over the window's rows; the watched values are its first batch's. Without
/// local steps it gives the mean gradient, unclipped.
pub fn run(
    window: &Window,
    engine: &dyn Engine,
    local: &mut LocalState,
    weights: Weights,
    out: &mut Gradients,
) -> Result<TrainOutput> {
    let (layout, kind) = (weights.layout, window.job.train.window);
    let variables = layout.variables.iter().zip(window.rules);
    let trained = variables.filter(|(variable, _)| !variable.rule.is_frozen());
    let variables = Vec::from_iter(trained.map(|(variable, rule)| (variable.range(), rule)));
    if local.updates == 0 {
        let states = variables
            .iter()
            .map(|(range, rule)| rule.initial_state(range.len()));
        local.dense = states.collect();
    }
    let (mut dense, mut tables) = (weights.dense.to_vec(), copy_tables(window, weights));
    out.dense.fill(0.0);
    out.zero_tables(window.ids);

    let all_rows: usize = window.batches.iter().map(|(batch, _)| batch.rows).sum();
    let (mut whole, mut step) = (TrainOutput::default(), Gradients::new(layout));
    for (index, (batch, lookup)) in (0..).zip(window.batches) {
        let rows = tables.iter().zip(&lookup.ids);
        let rows = Vec::from_iter(rows.map(|(table, ids)| table.gather(ids).into()));
        let weights = Weights {
            dense: &dense,
            tables: &rows,
            ..weights
        };
        let inputs = Inputs {
            batch,
            lookup,
            weights,
        };
        let output = engine.gradients(inputs, window.first_batch_number + index, &mut step)?;
        if kind != WindowKind::Accumulate {
            clip(
                &mut step,
                |table| lookup.by_first_use(table),
                &window.job.optimizer,
            );
        }

        let of_rows = batch.rows as f32 / all_rows as f32;
        whole.loss += output.loss * of_rows;
        if index == 0 {
            whole.watched = output.watched;
        }
        let share = if kind == WindowKind::Sum {
            1.0
        } else {
            of_rows
        };
        let (sums, averages) = out.dense.split_at_mut(layout.optimized_len());
        add_scaled(averages, &step.dense[sums.len()..], of_rows);
        add_scaled(sums, &step.dense[..layout.optimized_len()], share);
        local.updates += 1;
        let update = |rule: &Rule, updates| rule.at(window.schedule_step(index, updates), updates);
        for ((range, rule), state) in variables.iter().zip(&mut local.dense) {
            update(rule, local.updates).apply(
                &mut dense[range.clone()],
                state,
                &step.dense[range.clone()],
            );
        }
        for (at, (table, sum)) in tables.iter_mut().zip(&mut out.tables).enumerate() {
            table.step(
                update(table.rule, index + 1),
                &lookup.ids[at],
                &step.tables[at],
                share,
                sum,
            );
        }
    }
    if kind == WindowKind::Change {
        let starts = weights
            .tables
            .iter()
            .map(|rows| &**rows)
            .chain([weights.dense]);
        let ends = tables.iter().map(|table| &table.rows).chain([&dense]);
        for ((changes, start), end) in out.trainable().zip(starts).zip(ends) {
            for ((change, start), end) in changes.iter_mut().zip(start).zip(end) {
                *change = start - end;
            }
        }
    }
    Ok(whole)
}

fn copy_tables<'a>(window: &Window<'a>, weights: Weights) -> Vec<LocalTable<'a>> {
    let rules = &window.rules[weights.layout.variables.len()..];
    let tables = weights.layout.tables.iter().zip(rules).zip(weights.tables);
    let copies = tables
        .zip(window.ids)
        .map(|(((table, rule), rows), ids)| LocalTable {
            dim: table.dim,
            positions: ids.iter().copied().zip(0..).collect(),
            rows: rows.to_vec(),
            state: rule.initial_state(table.dim).repeat(ids.len()),
            rule,
        });
    copies.collect()
}
