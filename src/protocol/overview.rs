//! What a process says about itself and, if it leads, about the job. Nothing is decided from it.

use serde::{Deserialize, Serialize};

use super::Peer;
use crate::cluster::Identity;
use crate::job::Mode;

/// What a worker has done since its process began. Its seconds add up to the time since then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Effort {
    pub rows: u64,
    pub seconds: Times,
    /// The part of `seconds.computing` that went into surveys and evaluations.
    pub chore_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    /// Idle because the next batch is still being read.
    pub reading: f64,
    pub computing: f64,
    /// Requests and replies on their way.
    pub network: f64,
    /// For a shard to apply and gather, for other lanes, for a cut, or for work.
    pub waiting: f64,
}

impl Times {
    pub const NAMES: [&str; 4] = ["reading", "computing", "network", "waiting"];

    pub fn to_array(self) -> [f64; 4] {
        [self.reading, self.computing, self.network, self.waiting]
    }

    pub fn from_fn(part: impl Fn(usize) -> f64) -> Self {
        Self {
            reading: part(0),
            computing: part(1),
            network: part(2),
            waiting: part(3),
        }
    }

    pub fn total(self) -> f64 {
        self.to_array().iter().sum()
    }

    /// As parts of one.
    pub fn shares(self) -> Option<Self> {
        let total = self.total();
        (total > 0.0).then(|| Self::from_fn(|part| self.to_array()[part] / total))
    }
}

/// What a shard has done since its process began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub requests: u64,
    pub updates: u64,
    /// With at least one update or pull under way.
    pub busy_seconds: f64,
}

#[derive(Clone, Debug)]
pub struct Overview {
    pub me: Identity,
    /// The leader, or else shard 0, which knows the leader.
    pub ask: Option<Peer>,
    pub effort: Option<Effort>,
    pub served: Option<Served>,
    /// Only in the leader.
    pub job: Option<Snapshot>,
}

/// The job as its leader sees it. `gradwell status --json` prints this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub model_dir: String,
    pub phase: String,
    pub mode: Option<Mode>,
    /// The names of the model's features.
    pub features: Vec<String>,
    pub generation: u64,
    pub recoveries: u64,
    pub step: u64,
    pub steps: u64,
    /// From 1.
    pub epoch: u64,
    pub epochs: u64,
    pub seconds_left: Option<f64>,
    pub loss: Option<f64>,
    pub staleness: Option<f64>,
    pub examples_per_second: f64,
    /// The shares of the workers' recent time.
    pub time: Option<Times>,
    pub members: Vec<MemberView>,
    pub bottlenecks: Vec<Bottleneck>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberView {
    pub name: String,
    pub address: String,
    pub leads: bool,
    pub state: MemberState,
    pub examples_per_second: Option<f64>,
    pub time: Option<Times>,
    /// The share of recent time in which its shard was applying or gathering.
    pub busy: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    /// Listed in the cluster, but this leader has not heard from it.
    Absent,
    Starting,
    Training,
    Evaluating,
    Serving,
    Idle,
    /// On a read, or out of reach of a shard.
    Stuck,
    Left,
    Lost,
}

impl MemberState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Starting => "starting",
            Self::Training => "training",
            Self::Evaluating => "evaluating",
            Self::Serving => "serving",
            Self::Idle => "idle",
            Self::Stuck => "stuck",
            Self::Left => "left",
            Self::Lost => "lost",
        }
    }

    pub fn is_up(self) -> bool {
        !matches!(self, Self::Absent | Self::Left | Self::Lost)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bottleneck {
    pub kind: BottleneckKind,
    pub member: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BottleneckKind {
    Straggler,
    OverloadedPs,
}
