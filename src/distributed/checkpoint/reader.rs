//! A checkpoint's weights for those who use the model. Memory does not grow with the tables.

use std::sync::Arc;

use anyhow::Result;

use super::cursor::{RowCursor, value_of};
use super::sorted::{SortedRows, Sorter};
use super::{Manifest, ModelDir, Part};
use crate::distributed::ps::PartContents;
use crate::distributed::variables::{Layout, Table};

/// Rows are sorted this much at a time. Tables of up to twice as much stay in memory.
pub(super) const SORT_BYTES: usize = 32 << 20;
/// Each run is this many times the next, or they are merged. So a look-up searches only a few.
const RUN_RATIO: u64 = 4;
/// No run counts as smaller than this share of what is sorted at a time.
const LEAST_RUN_ONE_IN: usize = 128;

pub struct Reader {
    layout: Layout,
    dense: Vec<f32>,
    /// Oldest first. The first has no removals.
    runs: Vec<Run>,
    budget: usize,
}

#[derive(Clone)]
struct Run {
    rows: Arc<SortedRows>,
    /// Of the chain whose rows this run and those before it have.
    digest: Option<String>,
}

impl Reader {
    pub fn open(dir: &ModelDir, manifest: &Manifest) -> Result<Self> {
        Self::open_within(dir, manifest, SORT_BYTES)
    }

    pub(super) fn open_within(dir: &ModelDir, manifest: &Manifest, budget: usize) -> Result<Self> {
        Self::read(dir, manifest, &[], budget)
    }

    /// The reader of any other checkpoint. It shares the rows that this one, which stays usable,
    /// has of that checkpoint's chain, and reads only the dense weights and the later deltas.
    pub fn updated(&self, dir: &ModelDir, manifest: &Manifest) -> Result<Self> {
        fn shapes(layout: &Layout) -> impl Iterator<Item = (&str, usize)> {
            layout.tables.iter().map(|it| (&*it.name, it.dim))
        }
        let fits = shapes(&self.layout).eq(shapes(&manifest.layout));
        let held = if fits { &self.runs[..] } else { &[] };
        Self::read(dir, manifest, held, self.budget)
    }

    fn read(dir: &ModelDir, manifest: &Manifest, held: &[Run], budget: usize) -> Result<Self> {
        let (chain, digests) = (&manifest.chain, manifest.digests());
        let shared = (0..held.len()).rev().find_map(|run| {
            let digest = held[run].digest.as_ref()?;
            let is_held = |&at: &usize| chain[at].digest == *digest || digests[at] == *digest;
            Some((run + 1, (0..chain.len()).rfind(is_held)? + 1))
        });
        let (runs, deltas) = shared.unwrap_or_default();
        let mut reader = Self {
            layout: manifest.layout.clone(),
            dense: vec![0.0; manifest.layout.dense_len()],
            runs: held[..runs].to_vec(),
            budget,
        };
        let last_held = chain[..deltas].last().map(|delta| delta.version.number);
        let is_new = |part: &&Part| part.delta.is_none() || part.delta > last_held;
        let mut parts = Vec::from_iter(manifest.parts.iter().filter(is_new));
        // A base in a run of its own also serves the checkpoints that do not descend from this one.
        if deltas == 0 && chain.len() > 1 {
            let is_later = |part: &&Part| part.delta > Some(chain[0].version.number);
            let (later, base): (Vec<&Part>, Vec<&Part>) = parts.iter().copied().partition(is_later);
            let bytes = |parts: &[&Part]| parts.iter().map(|part| part.size).sum::<u64>();
            if bytes(&base) > RUN_RATIO * bytes(&later) {
                reader.add_run(dir, &base, Some(digests[0].clone()))?;
                parts = later;
            }
        }
        reader.add_run(dir, &parts, chain.last().map(|last| last.digest.clone()))?;
        Ok(reader)
    }

    fn add_run(&mut self, dir: &ModelDir, parts: &[&Part], digest: Option<String>) -> Result<()> {
        let weight_bytes = |table: &Table| table.dim * size_of::<f32>();
        let mut sorter = Sorter::new(self.layout.tables.iter().map(weight_bytes), self.budget);
        let (layout, dense) = (&self.layout, &mut self.dense);
        for part in parts {
            dir.visit_part(layout, part, |it| take(layout, &it, dense, &mut sorter))?;
        }
        let rows = SortedRows::new(sorter.sorted()?, !self.runs.is_empty(), 2 * self.budget)?;
        drop(sorter);
        let rows = Arc::new(rows);
        self.runs.push(Run { rows, digest });
        self.merge_last_runs()
    }

    fn merge_last_runs(&mut self) -> Result<()> {
        let least = (self.budget / LEAST_RUN_ONE_IN) as u64;
        let bytes = |run: &Run| run.rows.bytes().max(least);
        let last = self.runs.len() - 1;
        let (mut first, mut merged) = (last, bytes(&self.runs[last]));
        while first > 0 && bytes(&self.runs[first - 1]) <= RUN_RATIO * merged {
            first -= 1;
            merged += bytes(&self.runs[first]);
        }
        if first < last {
            let tables = (0..self.layout.tables.len()).map(|it| rows_of(&self.runs[first..], it));
            let rows = SortedRows::new(tables.collect(), first > 0, 2 * self.budget)?;
            self.runs.drain(first..last);
            self.runs[first].rows = Arc::new(rows);
        }
        Ok(())
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn dense(&self) -> &[f32] {
        &self.dense
    }

    /// How many rows of the table are stored.
    pub fn count(&self, table: usize) -> Result<u64> {
        if let [only] = &self.runs[..] {
            return Ok(only.rows.count(table));
        }
        let (mut rows, mut count) = (self.rows(table), 0);
        while rows.advance()?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    /// The weights of `ids`. One that is not stored reads as its seeded first value.
    pub fn pull(&self, table: usize, ids: &[u64]) -> Result<Vec<f32>> {
        let spec = &self.layout.tables[table];
        let (mut weights, mut buffer) = (vec![0.0; ids.len() * spec.dim], Vec::new());
        'ids: for (&id, row) in ids.iter().zip(weights.chunks_exact_mut(spec.dim)) {
            for run in self.runs.iter().rev() {
                match run.rows.find(table, id, &mut buffer)?.map(value_of) {
                    Some(Some(stored)) => {
                        bytemuck::cast_slice_mut(row).copy_from_slice(stored);
                        continue 'ids;
                    }
                    Some(None) => break,
                    None => {}
                }
            }
            spec.init.fill_row(id, row);
        }
        Ok(weights)
    }

    /// The stored rows, ascending by their ids as signed numbers.
    pub fn rows(&self, table: usize) -> RowCursor<'_> {
        rows_of(&self.runs, table)
    }

    #[cfg(test)]
    pub(super) fn run_bytes(&self) -> Vec<u64> {
        self.runs.iter().map(|run| run.rows.bytes()).collect()
    }
}

fn rows_of(runs: &[Run], table: usize) -> RowCursor<'_> {
    RowCursor::new(runs.iter().map(|run| run.rows.records(table)).collect())
}

fn take(layout: &Layout, part: &PartContents, dense: &mut [f32], rows: &mut Sorter) -> Result<()> {
    for slice in &part.dense {
        let start = layout.variables[slice.variable].offset + slice.start;
        dense[start..][..slice.len].copy_from_slice(&slice.values[..slice.len]);
    }
    for removed in &part.removed {
        for &id in &*removed.ids {
            rows.add(removed.table, id, None)?;
        }
    }
    for stored in &part.rows {
        for (id, weights) in stored.weights(layout) {
            rows.add(stored.table, id, Some(bytemuck::cast_slice(weights)))?;
        }
    }
    Ok(())
}
