//! What follows from a job and its survey, the same in every process.

use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::data::{Batch, Dataset, Survey};
use crate::job::{Job, Mode};
use crate::model::{LocalState, Lookup, Model, Workspace};
use crate::plan::Plan;
use crate::protocol::Blob;

pub struct Blueprint {
    pub job: Job,
    pub survey: Survey,
    pub model: Model,
    pub plan: Plan,
}

impl Blueprint {
    pub fn new(job: Job, survey: Survey) -> Result<Self> {
        let model = Model::build(&job, &survey.schema(&job)?)?;
        let plan = Plan::new(&job, &survey);
        if job.evaluate.runs_in_training() {
            ensure!(
                plan.eval_batches() > 0,
                "the job has an evaluate section but no rows to score; set data.eval or data.holdout"
            );
            ensure!(
                model.has_metric(job.evaluate.metric),
                "this model has no such evaluate.metric; use loss, or auc for two classes, accuracy for classes, or rmse for numbers"
            );
        }
        Ok(Self {
            job,
            survey,
            model,
            plan,
        })
    }

    pub fn mode(&self) -> Mode {
        self.job.train.mode.unwrap_or(Mode::Sync)
    }
}

/// All that a worker needs to read and to compute.
pub struct Kit {
    pub blueprint: Blueprint,
    pub dataset: Dataset,
    pub shards: usize,
    pub workspace: Mutex<Workspace>,
    pub local: Mutex<LocalState>,
}

/// One lane of one step, ready to be computed.
pub struct Unit {
    /// Several with local steps, and none in an empty lane.
    pub batches: Vec<(Batch, Lookup)>,
    /// For each shard, the distinct ids of all the batches in each table.
    pub ids: Vec<Vec<Blob>>,
    /// Beside `ids`, how often each occurs. Empty where sightings are not counted.
    pub counts: Vec<Vec<Blob>>,
}

impl Unit {
    pub fn new(kit: &Kit, batches: Vec<Batch>) -> Arc<Self> {
        let model = &kit.blueprint.model;
        let lookups: Vec<_> = batches
            .iter()
            .map(|batch| model.lookup(batch, kit.shards))
            .collect();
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
            Blob::new(ids)
        };
        let tables = 0..model.layout().tables.len();
        let ids: Vec<Vec<_>> = (0..kit.shards)
            .map(|shard| tables.clone().map(|table| ids_of(shard, table)).collect())
            .collect();
        let mut counts = vec![Vec::new(); kit.shards];
        let is_counted = model.layout().counts_sightings();
        for (table, spec) in model
            .layout()
            .tables
            .iter()
            .enumerate()
            .filter(|_| is_counted)
        {
            let counted = lookups.iter().filter(|_| spec.retention.is_some());
            let batches: Vec<_> = counted
                .map(|lookup| (lookup, lookup.counts(table)))
                .collect();
            for (shard, counts) in counts.iter_mut().enumerate() {
                counts.push(Blob::new(sightings(
                    &batches,
                    table,
                    shard,
                    ids[shard][table].values(),
                )));
            }
        }
        Arc::new(Self {
            ids,
            counts,
            batches: batches.into_iter().zip(lookups).collect(),
        })
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(|(batch, _)| batch.rows).sum()
    }

    /// In the order of the pulled rows.
    pub fn ids_in(&self, table: usize) -> impl Iterator<Item = &u64> {
        self.ids.iter().flat_map(move |shard| shard[table].values())
    }
}

/// Adds up the batches' counts of a shard's `ids`, which are sorted if there are several batches.
fn sightings(batches: &[(&Lookup, Vec<u32>)], table: usize, shard: usize, ids: &[u64]) -> Vec<u32> {
    match batches {
        [] => Vec::new(),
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
