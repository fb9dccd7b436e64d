//! How a link opens.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cluster::Identity;

/// Raised whenever two builds could not train together. `Refusal::Mismatch` never changes its form,
/// so that any version can tell any other.
pub const PROTOCOL: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub identity: Identity,
    pub address: String,
}

impl Peer {
    pub fn is_on_loopback(&self) -> bool {
        self.address.is_empty()
            || ["localhost:", "127.", "[::1]:"]
                .iter()
                .any(|host| self.address.starts_with(host))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.identity, self.address)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub from: Peer,
    /// Random for each process, which tells a restart or a twin from a new link.
    pub incarnation: u64,
    /// Whom the caller expects to reach.
    pub to: Option<Identity>,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A member calls a shard.
    Exchange,
    /// A leader calls a shard. On shard 0 the link is the leadership lease.
    Lead { job_id: String, holds_lease: bool },
    /// A member calls the leader.
    Follow,
    /// A joining worker calls anyone.
    Ask,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// Another version, job or cluster. Calling again will not help.
    Mismatch(String),
    /// A live process has the caller's identity.
    Twin(String),
    /// Another process leads.
    Superseded,
    NotYet,
}
