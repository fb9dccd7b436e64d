//! One shard's weights and optimizer state, in separately locked stripes.

mod budget;
mod dense;
#[cfg(test)]
mod growth_tests;
mod index;
mod merge;
mod shelf;
mod slabs;
mod snapshot;
mod table;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use crate::kernels;
use crate::model::{Layout, shard_of};
pub use budget::Budget;
use dense::Dense;
use merge::RowGradients;
use snapshot::Cursor;
pub use snapshot::{Portion, Rows, Run};
use table::SparseTable;
pub use table::bytes_per_row;

/// The part of the flat dense vector that shard `index` of `count` holds.
pub fn dense_range(dense_len: usize, index: usize, count: usize) -> Range<usize> {
    dense_len * index / count..dense_len * (index + 1) / count
}

/// The memory for a shard's dense weights, their optimizer state, a gradient and a copy being pulled.
pub fn dense_bytes(layout: &Layout, index: usize, count: usize) -> usize {
    let held = dense_range(layout.dense_len(), index, count);
    let floats = layout.variables.iter().map(|variable| {
        let all = variable.range();
        let here = all.start.max(held.start)..all.end.min(held.end);
        here.len() * (variable.rule.slots() + 3)
    });
    floats.sum::<usize>() * size_of::<f32>()
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pulled {
    pub dense: Vec<f32>,
    /// Per table, in the order of the ids asked for.
    pub rows: Vec<Vec<f32>>,
}

/// This shard's share of one batch's gradient.
#[derive(Clone, Debug, Default)]
pub struct Contribution<'a> {
    /// The batch's share of the step. At zero the slices are not read.
    pub weight: f32,
    pub dense: &'a [f32],
    /// Per table, as are `rows` and `counts`. A table's ids are distinct.
    pub ids: Vec<&'a [u64]>,
    pub rows: Vec<&'a [f32]>,
    /// How often each id occurred. Where there are none, each did once.
    pub counts: Vec<&'a [u32]>,
}

pub struct Store {
    layout: Arc<Layout>,
    index: usize,
    count: usize,
    dense: Dense,
    tables: Vec<SparseTable>,
    snapshot: Mutex<Option<Cursor>>,
    budget: Budget,
    /// The steps applied since this store was made, by which ids age. It wraps.
    steps: AtomicU32,
}

impl Store {
    /// Shard `index` of `count`, at its initial values.
    pub fn new(layout: Arc<Layout>, index: usize, count: usize) -> Self {
        assert!(index < count, "there is no shard {index} of {count}");
        Self {
            dense: Dense::new(&layout, dense_range(layout.dense_len(), index, count)),
            tables: layout.tables.iter().map(SparseTable::new).collect(),
            snapshot: Mutex::default(),
            budget: Budget::new(layout.memory, dense_bytes(&layout, index, count)),
            steps: AtomicU32::new(0),
            layout,
            index,
            count,
        }
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    fn steps(&self) -> u32 {
        self.steps.load(Relaxed)
    }

    /// Reads the rows of `ids`, given per table, and the dense weights if asked.
    pub fn pull(&self, ids: &[&[u64]], dense: bool) -> Pulled {
        let (mut rows, steps) = (
            vec![Vec::new(); ids.len().min(self.tables.len())],
            self.steps(),
        );
        let tables = self.tables.iter().zip(ids).zip(&mut rows);
        kernels::share(self.work(ids), tables, |((table, ids), rows)| {
            *rows = table.pull(ids, steps)
        });
        Pulled {
            dense: if dense {
                self.dense.pull(0..self.dense.len())
            } else {
                Vec::new()
            },
            rows,
        }
    }

    /// The weights that these ids touch.
    fn work(&self, ids: &[&[u64]]) -> usize {
        self.layout
            .tables
            .iter()
            .zip(ids)
            .map(|(table, ids)| table.dim * ids.len())
            .sum()
    }

    pub fn trained_weights(&self) -> Vec<f32> {
        self.dense.pull(0..self.dense.trained_len())
    }

    pub fn frozen_weights(&self) -> Vec<f32> {
        self.dense.pull(self.dense.trained_len()..self.dense.len())
    }

    /// Makes step `t`, counted from 1, with the weighted sum of `parts` in the order given.
    /// `rate_factor` multiplies every learning rate. Each part must have passed [`Self::check`].
    pub fn apply(&self, t: u64, rate_factor: f32, parts: &[Contribution]) {
        let parts: Vec<_> = parts.iter().filter(|part| part.weight != 0.0).collect();
        if parts.is_empty() {
            return;
        }
        self.dense
            .apply(&self.layout, t, rate_factor, &parts, &self.budget);
        let steps = self.steps.fetch_add(1, Relaxed);
        let work = parts.iter().map(|part| self.work(&part.ids)).sum();
        kernels::share(work, self.tables.iter().enumerate(), |(number, table)| {
            let gradients = parts.iter().map(|part| RowGradients {
                weight: part.weight,
                ids: part.ids[number],
                counts: part.counts.get(number).copied().unwrap_or_default(),
                values: part.rows[number],
            });
            let update = self.layout.tables[number]
                .rule
                .at_step(t)
                .scaled(rate_factor);
            table.apply(update, steps, &Vec::from_iter(gradients), &self.budget);
        });
    }

    pub fn check(&self, part: &Contribution) -> Result<()> {
        let weight = part.weight;
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "a gradient has the weight {weight}; it must be finite and not negative"
        );
        if weight == 0.0 {
            return Ok(());
        }
        ensure!(
            part.dense.len() == self.dense.trained_len(),
            "a gradient has {} dense values, but shard {} of {} holds {}",
            part.dense.len(),
            self.index,
            self.count,
            self.dense.trained_len()
        );
        let tables = &self.layout.tables;
        ensure!(
            part.ids.len() == tables.len() && part.rows.len() == tables.len(),
            "a gradient has ids for {} tables and rows for {}, but the model has {}",
            part.ids.len(),
            part.rows.len(),
            tables.len()
        );
        for ((table, ids), counts) in tables.iter().zip(&part.ids).zip(&part.counts) {
            ensure!(
                counts.is_empty() || counts.len() == ids.len(),
                "a gradient has {} counts for {} ids of table {}",
                counts.len(),
                ids.len(),
                table.name
            );
        }
        for ((table, ids), rows) in tables.iter().zip(&part.ids).zip(&part.rows) {
            ensure!(
                rows.len() == ids.len() * table.dim,
                "a gradient has {} values for {} rows of table {}, whose rows are {} wide",
                rows.len(),
                ids.len(),
                table.name,
                table.dim
            );
        }
        self.check_ids(&part.ids)
    }

    /// Accepts a list for every table, or none at all.
    pub fn check_ids(&self, ids: &[&[u64]]) -> Result<()> {
        ensure!(
            ids.is_empty() || ids.len() == self.tables.len(),
            "a request has ids for {} tables, but the model has {}",
            ids.len(),
            self.tables.len()
        );
        for (table, ids) in self.layout.tables.iter().zip(ids) {
            if let Some(id) = ids.iter().find(|&&id| !self.owns(id)) {
                bail!(
                    "id {id} of table {} does not belong to shard {} of {}",
                    table.name,
                    self.index,
                    self.count
                );
            }
        }
        Ok(())
    }

    fn owns(&self, id: u64) -> bool {
        self.count == 1 || shard_of(id, self.count) == self.index
    }
}
