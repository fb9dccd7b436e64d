//! Every decision of every role, as one state machine for each process: `Node::handle` takes the
//! time and an event and returns actions. Sockets, threads, clocks and files belong to its caller,
//! which is `role` in the product and a seeded simulation in the tests.

mod blueprint;
mod evaluator;
mod io;
mod leader;
mod links;
mod member;
mod meters;
mod node;
mod waiting;
mod work;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub use blueprint::{Blueprint, Kit, Unit};
pub use leader::{Best, Chronicle, EARLY_STOPPING, Progress, Summary};
pub use node::{Node, Settings};
pub use work::{
    Computed, Done, Halt, LeaderDone, LeaderWork, MemberDone, MemberWork, Opened, Opening, Pulled,
    Scored, Work,
};

use crate::model::Metrics;
use crate::protocol::{LinkId, Message, Outcome, Overview, Watched};

/// Time since the process started.
pub type Now = Duration;

pub enum Event {
    Tick,
    /// SIGTERM or Ctrl-C.
    Terminate,
    Opened(LinkId),
    Closed(LinkId, String),
    /// The peer did not accept our secret.
    Denied(LinkId, String),
    /// Part of a long message came.
    Heard(LinkId),
    Message(LinkId, Message),
    /// Something came that is no message of this version.
    Garbled(LinkId, String),
    Done(Done),
}

pub enum Action {
    Dial(LinkId, String),
    Send(LinkId, Message),
    Close(LinkId),
    Run(Work),
    Show(Shown),
    Exit(Outcome),
}

/// What a process has to tell the user. All but the overview comes from the leader.
pub enum Shown {
    Overview(Arc<Overview>),
    Chronicle(Chronicle),
    Progress(Progress),
    Watched(Watched),
    Evaluated {
        step: u64,
        metrics: Box<Metrics>,
    },
    Summary(Value),
    /// The evaluator's result for one checkpoint.
    Score(Value),
}

fn seconds(secs: f64) -> Duration {
    Duration::try_from_secs_f64(secs).unwrap_or(Duration::MAX / 4)
}
