//! What follows from a job and its survey, the same in every process.

use anyhow::Result;
use parking_lot::Mutex;

use crate::data::{Batch, Dataset, Survey};
use crate::job::{Job, Mode};
use crate::model::{Lookup, Model, Workspace};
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
}

/// A batch that is ready to be computed.
pub struct Unit {
    pub batch: Batch,
    /// `None` for an empty lane.
    pub lookup: Option<Lookup>,
    /// For each shard, the batch's ids in each table.
    pub ids: Vec<Vec<Blob>>,
}
