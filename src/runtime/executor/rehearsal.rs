//! The steps of a job's start, without a cluster and without writing, for `gradwell check`.

use std::sync::Arc;

use anyhow::Result;

use super::resolve::resolve;
use super::{shard, worker};
use crate::data::Survey;
use crate::engine::Engine;
use crate::job::{DataRoot, Job};
use crate::worker::WorkerContext;

/// Does what the leader, each shard and a worker do before the first step.
pub fn rehearse(
    job: &Job,
    survey: &Survey,
    engine: Arc<dyn Engine>,
    root: &DataRoot,
    shards: usize,
    are_shards_here: bool,
) -> Result<Arc<WorkerContext>> {
    let resolved = resolve(job.clone(), survey.clone(), engine.description().clone())?;
    for index in 0..shards {
        shard::check_budget(&resolved.layout, index, shards)?;
        if are_shards_here {
            shard::check_room(&resolved.layout, index, shards)?;
        }
    }
    worker::context(job.clone(), survey, engine, root.clone(), shards)
}
