//! Every decision of every role, as one state machine for each process: `Process::handle` takes the
//! time and an event and returns actions. Sockets, threads, clocks and files belong to its caller,
//! which is `runtime` in the product and a seeded simulation in the tests.

mod assignment;
mod evaluator;
mod io;
mod leader;
mod links;
mod meters;
mod process;
mod waiting;
mod work;
mod worker;
mod workload;

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::Value;

pub use leader::{
    Best, EARLY_STOPPING, IDLE, Progress, REPLAYED, Summary, TrainingEvent, explain, saved_best,
    saved_evaluation, saved_metrics,
};
pub use process::{Process, Settings};
pub use work::{
    Claiming, Done, Halt, LastLeader, LeaderDone, LeaderWork, Opened, Opening, Scored, Work,
    WorkerDone, WorkerWork,
};

pub use workload::{
    Accumulator, Computed, JobDetails, Minibatch, Pulled, ResolvedJob, WatchedValues, Workload,
};

use crate::cluster::Identity;
use crate::distributed::protocol::{
    JobStatus, LinkEvent, LinkId, Message, Outcome, Peer, Service, ShardStats, Watched, WorkerStats,
};
use crate::distributed::ps::Store;

/// Time since the process started.
pub type Now = Duration;

pub enum Event {
    Tick,
    /// SIGTERM or Ctrl-C.
    Terminate,
    /// The process cannot go on. It stops as for a signal, but this is how it ends.
    Exhausted(Outcome),
    Link(LinkEvent),
    Done(Done),
}

pub enum Action {
    Dial(LinkId, Service, String),
    Send(LinkId, Message),
    Close(LinkId),
    Run(Work),
    Show(Telemetry),
    Exit(Outcome),
}

/// What a process has to tell the user. All but the status comes from the leader.
pub enum Telemetry {
    ProcessStatus(Arc<ProcessStatus>),
    TrainingEvent(TrainingEvent),
    Progress(Progress),
    Watched(Watched),
    Evaluated {
        step: u64,
        metrics: Value,
    },
    Summary(Value),
    /// The evaluator's result for one checkpoint.
    Score(Value),
}

/// What a process says about itself, several times a second.
pub struct ProcessStatus {
    pub me: Identity,
    /// The leader, or else shard 0, which knows the leader.
    pub ask: Option<Peer>,
    /// Empty until it has met the job.
    pub shards: Vec<Peer>,
    /// Of its own shard, with the steps that it has taken. A rollback frees it.
    pub store: Option<(Weak<Store>, u64)>,
    pub stats: Option<WorkerStats>,
    pub served: Option<ShardStats>,
    /// Where it serves its page, and then where each process does that it has a link to.
    pub pages: Vec<(Peer, SocketAddr)>,
    /// Only in the leader.
    pub job: Option<JobStatus>,
}

fn seconds(secs: f64) -> Duration {
    Duration::try_from_secs_f64(secs).unwrap_or(Duration::MAX / 4)
}
