//! What the leader says about the job. Nothing is decided from it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Times;
use crate::job::Mode;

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

/// The job as its leader sees it. `gradwell status --json` prints this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobStatus {
    pub model_dir: String,
    pub phase: String,
    /// Why the job, or this leader's part in it, has ended.
    pub reason: Option<String>,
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
    /// The best if `evaluate.keep_best` keeps it, else the latest.
    pub evaluation: Option<Scores>,
    /// For each learning rate's curve, the variables that it applies to.
    pub learning_rates: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follow: Option<FollowStatus>,
}

/// How a job with `data.follow` stands to its files. A list may be shorter than its count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FollowStatus {
    /// Those in the plan, the first ones too.
    pub files: u64,
    /// Those of them that are not trained to their end, and the rows that are left.
    pub untrained_files: u64,
    pub untrained_rows: u64,
    /// Files that are there, and not yet in the plan.
    pub arriving_files: u64,
    /// The age of the oldest file of those two kinds.
    pub lag_seconds: f64,
    pub set_aside_files: u64,
    pub set_aside: Vec<SetAside>,
    /// Files that are still there, and that every kept checkpoint holds.
    pub deletable_files: u64,
    pub deletable: Vec<String>,
    /// What the latest listing could not see.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAside {
    pub file: String,
    pub reason: String,
}

/// The single numbers of one evaluation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    pub step: u64,
    /// `evaluate.keep_best` keeps this step as the model.
    pub is_kept: bool,
    pub metrics: Map<String, Value>,
}

impl Scores {
    pub fn new(step: u64, metrics: &Value, is_kept: bool) -> Self {
        let mut metrics = metrics.as_object().cloned().unwrap_or_default();
        metrics.retain(|_, value| value.is_number());
        Self {
            step,
            is_kept,
            metrics,
        }
    }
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
    /// Repeats a slow worker's lanes.
    Backup,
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
            Self::Backup => "backup",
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
