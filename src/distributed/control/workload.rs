//! All that the core asks of a job's data and model, which it knows only through these traits.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use crate::distributed::follow::{FileKey, Measures, Stamp, Surveyed};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Blob, Gradient, ListedFile, Segment, ShardWeights, TableIds};
use crate::distributed::variables::Layout;
use crate::job::Job;

/// Each layer of `model.watch`, with its values for the first row.
pub type WatchedValues = Vec<(String, Vec<f32>)>;

/// A job as a worker holds it. Its methods, and those of its minibatches, may block.
pub trait Workload: Send + Sync {
    fn job(&self) -> &Job;
    /// Without segments.
    fn plan(&self) -> &Plan;
    /// A minibatch for each of these steps, which lie in one task, and in `segment` if in any.
    fn read(
        self: Arc<Self>,
        segment: Option<&Segment>,
        steps: Range<u64>,
        lane: u32,
    ) -> Result<Vec<Arc<dyn Minibatch>>>;
    fn read_eval(self: Arc<Self>, batch: usize) -> Result<Arc<dyn Minibatch>>;
    /// It rises while a long read goes on. It does not block.
    fn blocks_read(&self) -> u64;
    /// Of a file that has arrived.
    fn survey(&self, file: &ListedFile) -> Result<Surveyed>;
    /// A report's `progressive`. It does not block.
    fn take_progressive_sums(&self) -> Option<String>;
}

/// The rows of one lane of one step, or of one batch of an evaluation, ready to be computed.
pub trait Minibatch: Send + Sync {
    fn rows(&self) -> usize;
    /// Whether it takes about as long as the one before. A user's code may hang at any time.
    fn is_steady(&self) -> bool;
    /// The table rows to pull from this shard.
    fn ids(&self, shard: usize) -> &TableIds;
    fn gradients(&self, weights: &Pulled, step: u64, lane: u32) -> Result<Computed>;
    /// What an [`Accumulator`] adds up.
    fn evaluate(&self, weights: &Pulled) -> Result<Blob>;
}

/// One minibatch's weights in the answers to a pull.
pub struct Pulled {
    /// One for each shard.
    pub answers: Arc<[ShardWeights]>,
    /// The frozen variables, which an earlier pull may have brought.
    pub frozen: Arc<Vec<f32>>,
    /// Which minibatch of the pull.
    pub position: usize,
}

#[derive(Default)]
pub struct Computed {
    /// One for each shard.
    pub gradients: Vec<Gradient>,
    /// The mean over the rows.
    pub loss: f32,
    pub watched: WatchedValues,
}

/// A job as the leader holds it: with what follows from its data and its model.
pub struct ResolvedJob {
    pub job: Job,
    /// Without segments. A leader's `Session` has the whole.
    pub plan: Plan,
    pub layout: Layout,
    pub bad_rows: u64,
    /// Its description, as JSON for the workers and `model_dir`.
    pub model: Blob,
    pub details: Box<dyn JobDetails>,
}

pub trait JobDetails: Send + Sync {
    /// Names a block of training rows, for a message.
    fn describe_block(&self, block: usize) -> String;
    fn accumulator(&self) -> Box<dyn Accumulator>;
    /// With `data.follow`: the files that the survey is made of.
    fn first_files(&self, job: &Job) -> Vec<(FileKey, Stamp, Measures)>;
}

/// Adds up an evaluation, batch after batch.
pub trait Accumulator {
    fn add(&mut self, batch: &Blob) -> Result<()>;
    /// The metrics by name, as `summary.json` has them.
    fn finish(&self) -> (Value, WatchedValues);
}
