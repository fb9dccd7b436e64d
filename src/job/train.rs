//! The job's sections that steer the loop: `train`, `checkpoint`, `log` and `timeouts`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{OptimizerSpec, WindowKind};
use crate::kernels::Precision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Async,
    Sync,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TrainSpec {
    /// Left out: async with a ps and sync without, fixed at the job's first start.
    pub mode: Option<Mode>,
    /// Left out: one epoch, or as many as `max_steps` needs.
    pub epochs: Option<u64>,
    /// More epochs after the last evaluation, on the held-out rows too. Schedules run once more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refit_epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub batch_size: u32,
    /// Sync only. Left out: the number of working processes at the job's first start.
    pub batches_per_step: Option<u32>,
    /// Async only: how many steps a worker may be ahead of the slowest.
    pub max_staleness: Option<u64>,
    /// Async only: a worker computes while its last push travels, on weights that are one step
    /// older. Left out: when the network takes a noticeable part of a step.
    pub overlap: Option<bool>,
    /// Sync only: workers without a lane repeat the slowest lanes.
    pub backups: bool,
    /// Sync SGD only: a factor on the learning rate for each lane.
    pub lane_rates: Vec<f32>,
    /// Batches that a worker trains on a private copy of the weights, for each push.
    pub local_steps: u32,
    /// Left out: the job's optimizer, or Adam if `window` is `change`.
    pub local_optimizer: Option<OptimizerSpec>,
    pub window: WindowKind,
    /// Of the weights and gradients that cross the network.
    pub wire: Precision,
    /// Of the factors in training's products, on a processor that is faster in it. Weights and sums are f32.
    pub precision: Precision,
    pub shuffle: bool,
    pub step_delay_ms: u64,
    pub chief_works: bool,
}

impl TrainSpec {
    /// The key that asks for a mode where `mode` is left out.
    pub fn implied_mode(&self) -> Option<(Mode, &'static str)> {
        if self.max_staleness.is_some() {
            Some((Mode::Async, "train.max_staleness"))
        } else if self.overlap == Some(true) {
            Some((Mode::Async, "train.overlap"))
        } else if !self.lane_rates.is_empty() {
            Some((Mode::Sync, "train.lane_rates"))
        } else if self.window == WindowKind::Change {
            Some((Mode::Sync, "train.window"))
        } else {
            self.batches_per_step
                .map(|_| (Mode::Sync, "train.batches_per_step"))
        }
    }

    /// The leader fills in the mode before anything trains.
    pub fn is_sync(&self) -> bool {
        self.mode != Some(Mode::Async)
    }
}

impl Default for TrainSpec {
    fn default() -> Self {
        Self {
            mode: None,
            epochs: None,
            refit_epochs: None,
            max_steps: None,
            batch_size: 128,
            batches_per_step: None,
            max_staleness: None,
            overlap: None,
            backups: true,
            lane_rates: Vec::new(),
            local_steps: 1,
            local_optimizer: None,
            window: WindowKind::Mean,
            wire: Precision::F32,
            precision: Precision::F32,
            shuffle: true,
            step_delay_ms: 0,
            chief_works: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CheckpointSpec {
    pub every_secs: f64,
    pub every_steps: Option<u64>,
    pub keep: usize,
}

impl Default for CheckpointSpec {
    fn default() -> Self {
        Self {
            every_secs: 60.0,
            every_steps: None,
            keep: 3,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct LogSpec {
    /// Between two progress lines.
    pub every_secs: f64,
    /// Between two prints of the layers in `model.watch`.
    pub watch_every_steps: u64,
}

impl Default for LogSpec {
    fn default() -> Self {
        Self {
            every_secs: 2.0,
            watch_every_steps: 10,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TimeoutSpec {
    /// A peer that sends nothing for this long counts as gone.
    pub silence_secs: f64,
    /// A process that waits this long for a peer exits with 138.
    pub peer_secs: f64,
    /// A worker whose read or step takes this long hands its work back.
    pub read_secs: f64,
    /// A job whose members all answer, but that gets no further for this long, exits with 138.
    pub stall_secs: f64,
}

impl Default for TimeoutSpec {
    fn default() -> Self {
        Self {
            silence_secs: 5.0,
            peer_secs: 600.0,
            read_secs: 8.0,
            stall_secs: 3600.0,
        }
    }
}
