//! One shard's weights and optimizer state, in separately locked stripes.

mod budget;
mod changes;
mod dense;
#[cfg(test)]
mod growth_tests;
mod index;
mod merge;
mod row_store;
mod slabs;
mod snapshot;
mod table;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use crate::distributed::protocol::Version;
use crate::distributed::variables::{Layout, Variable, shard_of};
use crate::kernels;
pub use budget::Budget;
use changes::FIRST_VERSION;
use dense::Dense;
use merge::{GradientSum, RowGradients};
use snapshot::Cursor;
pub use snapshot::{DenseSlice, PartContents, Rows};
use table::SparseTable;
pub use table::bytes_per_row;

/// The floats in a MiB, which is a whole number of stripes.
const PIECE_LEN: usize = 16 * dense::STRIPE_LEN;

/// The memory for a shard's dense weights, their optimizer state, a gradient and a copy being pulled.
pub fn dense_bytes(layout: &Layout, index: usize, count: usize) -> usize {
    let held = layout.slices(index, count);
    let floats = (layout.variables.iter())
        .map(|variable| variable.range_in(&held).len() * (variable.rule.slots() + 3));
    floats.sum::<usize>() * size_of::<f32>()
}

/// This shard's share of one batch's gradient.
#[derive(Clone, Debug, Default)]
pub struct ShardGradient<'a> {
    /// The batch's share of the step. At zero the slices are not read.
    pub weight: f32,
    /// The updates since its weights were pulled. A table's row has had few of them, so it counts
    /// only for dense variables.
    pub staleness: u64,
    pub dense: &'a [f32],
    /// The variables that it has nothing for, ascending.
    pub skipped: &'a [u32],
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
    /// The steps applied, by which ids age. It wraps.
    steps: AtomicU32,
    /// The number of the next snapshot's version.
    version: AtomicU32,
    /// The versions of the deltas that it was made to load.
    chain: Vec<Version>,
}

impl Store {
    /// Shard `index` of `count`, at its initial values.
    pub fn new(layout: Arc<Layout>, index: usize, count: usize) -> Self {
        assert!(index < count, "there is no shard {index} of {count}");
        let version = FIRST_VERSION + 1;
        let table = |spec| SparseTable::new(spec, count, version);
        Self {
            dense: Dense::new(&layout, &layout.slices(index, count)),
            tables: layout.tables.iter().map(table).collect(),
            snapshot: Mutex::default(),
            budget: Budget::new(layout.memory, dense_bytes(&layout, index, count)),
            steps: AtomicU32::new(0),
            version: version.into(),
            chain: Vec::new(),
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

    /// The rows of `ids`, which are given per table, one after another.
    pub fn rows(&self, ids: &[&[u64]]) -> Vec<f32> {
        let (mut rows, steps) = (vec![0.0; self.work(ids)], self.steps());
        let (work, mut rest) = (rows.len(), &mut rows[..]);
        let tables = (self.tables.iter().zip(&self.layout.tables).zip(ids))
            .filter(|(_, ids)| !ids.is_empty())
            .filter_map(|((table, spec), ids)| {
                Some((table, ids, rest.split_off_mut(..ids.len() * spec.dim)?))
            });
        kernels::parallel_for(work, tables, |(table, ids, out)| {
            table.pull(out, ids, steps)
        });
        rows
    }

    /// The `number`th MiB of this shard's slice of a variable. Empty beyond its end.
    pub fn piece_of(&self, variable: &Variable, number: usize) -> Vec<f32> {
        let held = self.layout.slices(self.index, self.count);
        let in_shard = |at: usize| -> usize {
            (held
                .iter()
                .map(|slice| at.clamp(slice.start, slice.end) - slice.start))
            .sum()
        };
        let end = in_shard(variable.range().end);
        let start = (in_shard(variable.offset) + number * PIECE_LEN).min(end);
        self.dense.pull(start..end.min(start + PIECE_LEN))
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

    pub fn rounded_len(&self) -> usize {
        let [trained, _] = self.layout.slices(self.index, self.count);
        self.layout.rounded_in(trained)
    }

    pub fn frozen_weights(&self) -> Vec<f32> {
        self.dense.pull(self.dense.trained_len()..self.dense.len())
    }

    #[cfg(test)]
    pub fn apply(&self, t: u64, rate_factor: f32, parts: &[ShardGradient]) {
        self.apply_except(t, rate_factor, parts, &[]);
    }

    /// Makes step `t`, counted from 1, with the weighted sum of `parts` in the order given.
    /// `rate_factor` multiplies every learning rate. Each part must have passed [`Self::check`].
    /// What a shard in `spared` would hold, by its index and count, stays as it is.
    pub fn apply_except(
        &self,
        t: u64,
        rate_factor: f32,
        parts: &[ShardGradient],
        spared: &[(usize, usize)],
    ) {
        let parts: Vec<_> = parts.iter().filter(|part| part.weight != 0.0).collect();
        if parts.is_empty() {
            return;
        }
        self.dense
            .apply(&self.layout, t, rate_factor, &parts, spared, &self.budget);
        let steps = self.steps.fetch_add(1, Relaxed);
        let work = parts.iter().map(|part| self.work(&part.ids)).sum();
        let is_touched =
            |&(number, _): &(usize, _)| parts.iter().any(|part| !part.ids[number].is_empty());
        let tables = self.tables.iter().enumerate().filter(is_touched);
        kernels::parallel_for(work, tables, |(number, table)| {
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
            let gradients = Vec::from_iter(gradients);
            if spared.is_empty() {
                return table.apply(update, steps, &gradients, &self.budget);
            }
            let is_due = |id| {
                spared
                    .iter()
                    .all(|&(index, count)| shard_of(id, count) != index)
            };
            let dim = self.layout.tables[number].dim;
            let due = GradientSum::new(&gradients, dim).only(is_due, dim);
            table.apply(update, steps, &[due.gradients()], &self.budget);
        });
    }

    pub fn check(&self, part: &ShardGradient) -> Result<()> {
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
        let variables = self.layout.variables.len();
        ensure!(
            part.skipped.is_sorted_by(|a, b| a < b)
                && part.skipped.iter().all(|&at| (at as usize) < variables),
            "a gradient skips variables out of order, or beyond the model's {variables}"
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
