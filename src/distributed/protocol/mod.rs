//! The messages between processes. `proto/` defines and explains them; this adds their methods.

mod blob;
mod ledger;
mod limits;
mod members;
mod message;
mod methods;
mod outcome;
mod status;

#[allow(dead_code, reason = "not every generated method is needed")]
mod generated {
    tonic::include_proto!("gradwell.cluster");
}

pub use generated::aux_task::Kind as AuxKind;
pub use generated::command::Kind as CommandKind;
pub use generated::link_message::Kind as LinkKind;
pub use generated::refusal::Reason;
pub use generated::reply::Answer;
pub use generated::*;
pub use ledger::Ledger;
pub use members::Members;
pub use message::{Envelope, LinkEvent, LinkId, Message, Service};
pub use outcome::Outcome;
pub use status::{
    Bottleneck, BottleneckKind, FollowStatus, JobStatus, MemberState, MemberView, Scores, SetAside,
};

/// The time since the shards were last initialised or restored, named by the leader that did it.
pub type Era = CheckpointId;

/// The version and a hash of the source. Processes of different builds do not work together.
pub const BUILD: &str = env!("GRADWELL_BUILD");
