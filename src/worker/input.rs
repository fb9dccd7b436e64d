//! The batches of one lane of one step, with the table rows that they need from each shard.

use std::sync::Arc;

use anyhow::Result;

use super::WorkerContext;
use crate::data::Batch;
use crate::distributed::control::{Computed, Minibatch, Pulled};
use crate::distributed::protocol::{Blob, TableIds};
use crate::model::Lookup;

/// One lane of one step, ready to be computed.
pub struct StepInput {
    pub context: Arc<WorkerContext>,
    /// Several with local steps, and none in an empty lane.
    pub batches: Vec<(Batch, Lookup)>,
    /// For each shard, the distinct ids of all the batches in each table.
    pub ids: Vec<TableIds>,
    /// For each shard, as a push has them.
    pub counts: Vec<Blob>,
}

impl StepInput {
    pub fn prepare(context: &Arc<WorkerContext>, batches: Vec<Batch>) -> Arc<dyn Minibatch> {
        let (model, tables) = (context.engine.description(), &context.layout.tables);
        let lookup = |batch| Lookup::new(model, batch, context.shards);
        let lookups: Vec<_> = batches.iter().map(lookup).collect();
        let ids_of = |shard: usize, table: usize| {
            let lists = lookups
                .iter()
                .map(|lookup| &lookup.ids[table][lookup.range(table, shard)]);
            let mut ids = lists.collect::<Vec<_>>().concat();
            // A single batch keeps the order of its lookup, in which the model wants the rows.
            if lookups.len() > 1 {
                ids.sort_unstable();
                ids.dedup();
            }
            ids
        };
        let of_shard = |shard| TableIds::new((0..tables.len()).map(|at| ids_of(shard, at)));
        let ids: Vec<_> = (0..context.shards).map(of_shard).collect();
        let mut counts = vec![Vec::new(); context.shards];
        for (table, spec) in tables.iter().enumerate() {
            if spec.retention.is_some() && !spec.rule.is_frozen() {
                let batches =
                    Vec::from_iter(lookups.iter().map(|lookup| (lookup, lookup.counts(table))));
                for (shard, counts) in counts.iter_mut().enumerate() {
                    counts.extend(sum_counts(&batches, table, shard, ids[shard].table(table)));
                }
            }
        }
        Arc::new(Self {
            context: context.clone(),
            ids,
            counts: counts.into_iter().map(Blob::new).collect(),
            batches: batches.into_iter().zip(lookups).collect(),
        })
    }

    /// In the order of the pulled rows.
    pub fn ids_in(&self, table: usize) -> impl Iterator<Item = &u64> {
        self.ids.iter().flat_map(move |shard| shard.table(table))
    }
}

impl Minibatch for StepInput {
    fn rows(&self) -> usize {
        self.batches.iter().map(|(batch, _)| batch.rows).sum()
    }

    fn is_steady(&self) -> bool {
        self.rows() > 0 && !self.context.job.is_python()
    }

    fn ids(&self, shard: usize) -> &TableIds {
        &self.ids[shard]
    }

    fn gradients(&self, weights: &Pulled, step: u64, lane: u32) -> Result<Computed> {
        self.compute(weights, step, lane)
    }

    fn evaluate(&self, weights: &Pulled) -> Result<Blob> {
        Ok(Blob::json(&self.score(weights)?))
    }
}

/// Adds up the batches' counts of a shard's `ids`, which are sorted if there are several batches.
fn sum_counts(
    batches: &[(&Lookup, Vec<u32>)],
    table: usize,
    shard: usize,
    ids: &[u64],
) -> Vec<u32> {
    match batches {
        [(lookup, counts)] => counts[lookup.range(table, shard)].to_vec(),
        _ => {
            let mut sums = vec![0; ids.len()];
            for (lookup, counts) in batches {
                for at in lookup.range(table, shard) {
                    sums[ids.partition_point(|&id| id < lookup.ids[table][at])] += counts[at];
                }
            }
            sums
        }
    }
}
