//! A checkpoint's weights for those who use the model. Memory does not grow with the tables.

use anyhow::Result;

use super::sorted::{Records, Sorted, Sorter};
use super::{Manifest, ModelDir};
use crate::model::Layout;

/// Rows are sorted this much at a time. Tables of up to twice as much stay in memory.
const SORT_BYTES: usize = 32 << 20;

pub struct Reader {
    layout: Layout,
    dense: Vec<f32>,
    rows: Sorted,
}

impl Reader {
    pub fn open(dir: &ModelDir, manifest: &Manifest) -> Result<Self> {
        Self::open_within(dir, manifest, SORT_BYTES)
    }

    pub(super) fn open_within(dir: &ModelDir, manifest: &Manifest, budget: usize) -> Result<Self> {
        let layout = manifest.layout.clone();
        let mut dense = vec![0.0; layout.dense_len()];
        let mut sorter = Sorter::new(layout.tables.iter().map(|table| table.dim), budget);
        dir.each_portion(manifest, |portion| {
            for run in &portion.runs {
                let start = layout.variables[run.variable].offset + run.start;
                dense[start..][..run.len].copy_from_slice(&run.values[..run.len]);
            }
            for rows in &portion.rows {
                for (id, weights) in rows.weights(&layout) {
                    sorter.add(rows.table, id, weights)?;
                }
            }
            Ok(())
        })?;
        Ok(Self {
            layout,
            dense,
            rows: sorter.finish()?,
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn dense(&self) -> &[f32] {
        &self.dense
    }

    /// How many rows of the table are stored.
    pub fn count(&self, table: usize) -> u64 {
        self.rows.count(table)
    }

    /// The weights of `ids`. One that is not stored reads as its seeded first value.
    pub fn pull(&self, table: usize, ids: &[u64]) -> Result<Vec<f32>> {
        let spec = &self.layout.tables[table];
        let (mut weights, mut spare) = (vec![0.0; ids.len() * spec.dim], Vec::new());
        for (&id, row) in ids.iter().zip(weights.chunks_exact_mut(spec.dim)) {
            if !self.rows.find(table, id, &mut spare, row)? {
                spec.init.fill_row(id, row);
            }
        }
        Ok(weights)
    }

    /// The stored rows, ascending by their ids as signed numbers.
    pub fn rows(&self, table: usize) -> Records<'_> {
        self.rows.records(table)
    }
}
