//! The messages between processes, as plain types.
//!
//! A *member* is any process but a ps. Three kinds of link exist: member to shard (`exchange`),
//! leader to shard (`command`) and member to leader (`orders`). Every message may be repeated.

mod command;
mod exchange;
mod greeting;
mod ledger;
mod limits;
mod orders;
mod outcome;
mod overview;
mod packet;
mod saved;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use command::{Command, JobInfo, Load, Notice, Status, Transfer};
pub use exchange::{Answer, Pull, Push, Reply, Request, Tensors};
pub use greeting::{Hello, PROTOCOL, Peer, Purpose, Refusal};
pub use ledger::Ledger;
pub use orders::{Brief, Chore, Finding, Losses, Orders, Report, Share, Staleness, Watched};
pub use outcome::{Code, Outcome};
pub use overview::{
    Bottleneck, BottleneckKind, Effort, MemberState, MemberView, Overview, Served, Snapshot, Times,
};
pub use packet::{Blob, Packet};
pub use saved::{Name, Part};

/// The time since the shards were last initialised or restored, named by the leader that did it.
pub type Era = Name;

/// One stream between two processes, as one of them numbers it.
pub type LinkId = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Hello(Box<Hello>),
    Welcome,
    Refuse(Refusal),
    /// A sign of life, which also says how long a silence its sender puts up with.
    Beat {
        silence_secs: f64,
    },
    /// Where the shards are, for a worker that joins.
    Directory(Vec<Peer>),

    Request(Request),
    Reply(Reply),
    Notice(Box<Notice>),

    Command {
        generation: u64,
        serial: u64,
        command: Box<Command>,
    },
    Status(Box<Status>),
    Transfer(Transfer),

    Brief(Box<Brief>),
    Orders(Box<Orders>),
    Report(Box<Report>),
    Found {
        chore: u64,
        finding: Box<Finding>,
    },
    /// A member cannot go on. With `ends_job`, nobody can.
    Trouble {
        outcome: Outcome,
        ends_job: bool,
    },
    /// A member leaves of its own accord.
    Bye,

    End {
        generation: u64,
        outcome: Outcome,
    },
}

impl Message {
    pub fn into_packet(mut self) -> Packet {
        let head = serde_json::to_vec(&self)
            .expect("messages have only text keys")
            .into();
        let blobs = self
            .tensors()
            .flat_map(|tensors| std::mem::take(&mut tensors.0))
            .collect();
        Packet { head, blobs }
    }

    pub fn from_packet(packet: Packet) -> Result<Self> {
        limits::check_head(&packet.head)?;
        let mut message: Self = serde_json::from_slice(&packet.head)?;
        let named: usize = message.tensors().map(|tensors| tensors.0.len()).sum();
        ensure!(
            named == packet.blobs.len(),
            "{named} tensors named, {} sent",
            packet.blobs.len()
        );
        let places = message.tensors().flat_map(|tensors| &mut tensors.0);
        places
            .zip(packet.blobs)
            .for_each(|(place, blob)| *place = blob);
        Ok(message)
    }

    fn tensors(&mut self) -> impl Iterator<Item = &mut Tensors> {
        let found = match self {
            Self::Request(Request { push, pull, .. }) => [
                push.as_mut().map(|push| &mut push.gradients),
                pull.as_mut().map(|pull| &mut pull.ids),
            ],
            Self::Reply(Reply {
                answer: Answer::Done(weights),
                ..
            }) => [Some(weights), None],
            Self::Transfer(Transfer::Put { bytes, .. } | Transfer::Got { bytes, .. }) => {
                [Some(bytes), None]
            }
            _ => [None, None],
        };
        found.into_iter().flatten()
    }
}
