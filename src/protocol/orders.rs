//! Between the leader and a member. Orders and reports state the whole position, not a change, so
//! the latest one is all that either side needs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Effort, Era, Ledger};
use crate::data::{FileName, FileSurvey, Survey};
use crate::job::Job;
use crate::model::Tally;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Brief {
    pub job: Job,
    /// `None` while the survey is being made.
    pub survey: Option<Survey>,
    /// For a member that was given no place for the data.
    pub data_root: String,
    pub shards: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub version: u64,
    pub era: Option<Era>,
    pub share: Share,
    /// With bounded staleness: no step may begin once the worker's clock has reached this.
    pub clock_limit: Option<u64>,
    pub chore: Option<(u64, Chore)>,
}

/// A worker's part of the training.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    #[default]
    Nothing,
    /// Async: runs of steps, each inside one task, to be done in this order.
    Leases(Vec<Range<u64>>),
    /// Sync: these lanes of every step from `steps.start`, which every shard can reach.
    Lanes { lanes: Vec<u32>, steps: Range<u64> },
}

/// Work beside training, with a result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Chore {
    List,
    Survey(FileName),
    Evaluate { step: u64, batch: usize },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Files(Vec<FileName>),
    Survey(Box<FileSurvey>),
    Tally(Tally),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Of the orders being followed.
    pub version: u64,
    pub era: Option<Era>,
    /// Has checked its data against the survey.
    pub ready: bool,
    pub reaches_shards: bool,
    pub stuck_reading: bool,
    pub effort: Effort,
    /// For each shard, the seconds in all for which only its answer was missing.
    pub lags: Vec<f64>,
    /// Has computed in this era.
    pub started: bool,
    /// Steps of its share that every shard has answered.
    pub finished: Ledger,
    /// How many steps the process has finished.
    pub clock: u64,
    /// A moving mean of the time to compute one lane.
    pub batch_micros: u64,
    /// Since the last report.
    pub losses: Losses,
    pub staleness: Staleness,
    pub watched: Vec<Watched>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    pub sum: f64,
    pub rows: u64,
}

/// A layer's output with the weights after `step` steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Watched {
    pub step: u64,
    pub name: String,
    pub values: Vec<f32>,
}

/// How many steps of other workers came between a pull and its push, over `count` pushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Staleness {
    pub sum: u64,
    pub count: u64,
    pub max: u64,
}

impl Staleness {
    pub fn add(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
        self.max = self.max.max(other.max);
    }

    pub fn mean(self) -> f64 {
        self.sum as f64 / self.count.max(1) as f64
    }
}
