//! One shard's weights and optimizer state, in separately locked stripes.

mod dense;
mod slabs;
mod snapshot;
mod table;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use crate::model::{Layout, shard_of};
use dense::Dense;
use snapshot::{CopiedBytes, Cursor};
pub use snapshot::{Portion, Rows, Run};
use table::{RowGradients, SparseTable};

/// The part of the flat dense vector that shard `index` of `count` holds.
pub fn dense_range(dense_len: usize, index: usize, count: usize) -> Range<usize> {
    dense_len * index / count..dense_len * (index + 1) / count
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
    /// Per table, as is `rows`.
    pub ids: Vec<&'a [u64]>,
    pub rows: Vec<&'a [f32]>,
}

pub struct Store {
    layout: Arc<Layout>,
    index: usize,
    count: usize,
    dense: Dense,
    tables: Vec<SparseTable>,
    snapshot: Mutex<Option<Cursor>>,
    copied: CopiedBytes,
}

impl Store {
    /// Shard `index` of `count`, at its initial values.
    pub fn new(layout: Arc<Layout>, index: usize, count: usize) -> Self {
        assert!(index < count, "there is no shard {index} of {count}");
        Self {
            dense: Dense::new(&layout, dense_range(layout.dense_len(), index, count)),
            tables: layout.tables.iter().map(SparseTable::new).collect(),
            snapshot: Mutex::default(),
            copied: CopiedBytes::default(),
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

    /// The ids whose rows have been trained, ascending.
    #[cfg(test)]
    pub fn stored_ids(&self, table: usize) -> Vec<u64> {
        self.tables[table].stored_ids()
    }

    /// Reads the rows of `ids`, given per table, and the dense weights if asked.
    pub fn pull(&self, ids: &[&[u64]], dense: bool) -> Pulled {
        let tables = self.tables.iter().zip(ids);
        Pulled {
            dense: if dense {
                self.dense.pull(0..self.dense.len())
            } else {
                Vec::new()
            },
            rows: tables.map(|(table, ids)| table.pull(ids)).collect(),
        }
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
            .apply(&self.layout, t, rate_factor, &parts, &self.copied);
        let mut gradients = Vec::new();
        for (number, table) in self.tables.iter().enumerate() {
            gradients.clear();
            gradients.extend(parts.iter().map(|part| RowGradients {
                weight: part.weight,
                ids: part.ids[number],
                values: part.rows[number],
            }));
            table.apply(t, rate_factor, &gradients, &self.copied);
        }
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
