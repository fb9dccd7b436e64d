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
        let ids =
            (0..kit.shards).map(|shard| tables.clone().map(|table| ids_of(shard, table)).collect());
        Arc::new(Self {
            ids: ids.collect(),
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
