//! Local steps: several batches trained on a private copy of the weights, whose gradients travel
//! as one.

use foldhash::HashMap;

use super::{Gradients, Lookup, Model, Pass, Weights, Workspace};
use crate::data::Batch;
use crate::job::{OptimizerSpec, WindowSum};
use crate::kernels::add_scaled;
use crate::optim::Rule;

/// The private optimizer. Rows of tables start afresh in each window, which bounds its memory.
#[derive(Default)]
pub struct LocalState {
    updates: u64,
    /// For each variable.
    dense: Vec<Vec<f32>>,
}

pub struct Window<'a> {
    pub batches: &'a [(Batch, Lookup)],
    /// For each table, the ids of the rows in the weights and in the gradients.
    pub ids: &'a [Vec<u64>],
    pub first_batch_number: u64,
    pub optimizer: &'a OptimizerSpec,
    pub sum: WindowSum,
}

fn fresh_state(rule: &Rule, len: usize) -> Vec<f32> {
    (0..rule.slots())
        .flat_map(|slot| std::iter::repeat_n(rule.initial_slot(slot), len))
        .collect()
}

/// A private copy of the rows that a window needs of one table.
struct LocalTable {
    dim: usize,
    rule: Rule,
    positions: HashMap<u64, usize>,
    rows: Vec<f32>,
    state: Vec<f32>,
}

impl LocalTable {
    fn gather(&self, ids: &[u64]) -> Vec<f32> {
        ids.iter()
            .flat_map(|id| &self.rows[self.positions[id] * self.dim..][..self.dim])
            .copied()
            .collect()
    }

    fn step(&mut self, number: u64, ids: &[u64], gradient: &[f32], share: f32, sum: &mut [f32]) {
        let (dim, update, state_len) = (
            self.dim,
            self.rule.at_step(number),
            self.dim * self.rule.slots(),
        );
        for (id, gradient) in ids.iter().zip(gradient.chunks_exact(dim)) {
            let at = self.positions[id];
            add_scaled(&mut sum[at * dim..][..dim], gradient, share);
            let state = &mut self.state[at * state_len..][..state_len];
            update.apply(&mut self.rows[at * dim..][..dim], state, gradient);
        }
    }
}

impl Model {
    /// The loss is the mean over the window's rows; the watched values are its first batch's.
    pub fn window_gradients(
        &self,
        workspace: &mut Workspace,
        local: &mut LocalState,
        window: &Window,
        weights: Weights,
        out: &mut Gradients,
    ) -> Pass {
        let layout = self.layout();
        let rule = |name: &str, own: &Rule| {
            if own.is_optimizer() {
                Rule::for_variable(window.optimizer, name)
            } else {
                own.clone()
            }
        };
        let trained = layout
            .variables
            .iter()
            .filter(|variable| !variable.rule.is_frozen());
        let variables: Vec<_> = trained
            .map(|v| (v.range(), rule(&v.name, &v.rule)))
            .collect();
        if local.updates == 0 {
            local.dense = variables
                .iter()
                .map(|(range, rule)| fresh_state(rule, range.len()))
                .collect();
        }
        let tables = layout.tables.iter().zip(window.ids).zip(weights.rows);
        let mut tables: Vec<_> = tables
            .map(|((table, ids), rows)| {
                let rule = rule(&table.name, &table.rule);
                let positions = ids.iter().enumerate().map(|(at, &id)| (id, at)).collect();
                let state = fresh_state(&rule, table.dim).repeat(ids.len());
                LocalTable {
                    dim: table.dim,
                    rule,
                    positions,
                    rows: rows.to_vec(),
                    state,
                }
            })
            .collect();
        let mut dense = weights.dense.to_vec();
        out.dense = vec![0.0; dense.len()];
        out.rows = tables
            .iter()
            .map(|table| {
                vec![
                    0.0;
                    if table.rule.is_frozen() {
                        0
                    } else {
                        table.rows.len()
                    }
                ]
            })
            .collect();

        let all_rows: usize = window.batches.iter().map(|(batch, _)| batch.rows).sum();
        let (mut whole, mut step) = (
            Pass {
                loss: 0.0,
                watched: Vec::new(),
            },
            Gradients::default(),
        );
        for (index, (batch, lookup)) in (0..).zip(window.batches) {
            let rows: Vec<_> = tables
                .iter()
                .zip(&lookup.ids)
                .map(|(table, ids)| table.gather(ids))
                .collect();
            let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
            let (weights, number) = (
                Weights {
                    dense: &dense,
                    frozen: weights.frozen,
                    rows: &rows,
                },
                window.first_batch_number + index,
            );
            let pass = self.gradients(workspace, batch, lookup, weights, number, &mut step);

            let of_rows = batch.rows as f32 / all_rows as f32;
            whole.loss += pass.loss * of_rows;
            if index == 0 {
                whole.watched = pass.watched;
            }
            let share = if window.sum == WindowSum::Mean {
                of_rows
            } else {
                1.0
            };
            let (sums, averages) = out.dense.split_at_mut(layout.optimized_len());
            add_scaled(averages, &step.dense[sums.len()..], of_rows);
            add_scaled(sums, &step.dense[..layout.optimized_len()], share);
            local.updates += 1;
            for ((range, rule), state) in variables.iter().zip(&mut local.dense) {
                rule.at_step(local.updates).apply(
                    &mut dense[range.clone()],
                    state,
                    &step.dense[range.clone()],
                );
            }
            for (at, table) in tables.iter_mut().enumerate() {
                table.step(
                    index + 1,
                    &lookup.ids[at],
                    &step.rows[at],
                    share,
                    &mut out.rows[at],
                );
            }
        }
        whole
    }
}
