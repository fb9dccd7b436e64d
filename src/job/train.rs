//! The job's sections that steer the loop: `train`, `checkpoint`, `log` and `timeouts`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Async,
    Sync,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TrainSpec {
    /// Left out: async with a ps and sync without, fixed at the job's first start.
    pub mode: Option<Mode>,
    /// Left out: one epoch, or as many as `max_steps` needs.
    pub epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub batch_size: u32,
    /// Sync only. Left out: the number of working processes at the job's first start.
    pub batches_per_step: Option<u32>,
    pub shuffle: bool,
    pub step_delay_ms: u64,
    pub chief_works: bool,
}

impl Default for TrainSpec {
    fn default() -> Self {
        Self {
            mode: None,
            epochs: None,
            max_steps: None,
            batch_size: 128,
            batches_per_step: None,
            shuffle: true,
            step_delay_ms: 0,
            chief_works: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct TimeoutSpec {
    /// A peer that sends nothing for this long counts as gone.
    pub silence_secs: f64,
    /// A process that waits this long for a peer exits with 138.
    pub peer_secs: f64,
    /// A worker whose read takes this long hands its work back.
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
