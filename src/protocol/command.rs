//! Between the leader and a shard.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Era, Ledger, Name, Part, Peer, Served, Tensors};
use crate::job::{Mode, TimeoutSpec};
use crate::model::Layout;

/// What a shard knows of its job: enough for a newcomer to find it, and to lead it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    pub id: String,
    pub model_dir: String,
    pub shards: Vec<Peer>,
    pub timeouts: TimeoutSpec,
}

/// Sent to everyone who calls a shard, and again when it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub job: Option<JobInfo>,
    /// The holder of the lease, which only shard 0 knows.
    pub leader: Option<Peer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Obey this leader from now on. A shard that finds `nonce` in its claim shares its disk.
    Attach {
        job: JobInfo,
        nonce: String,
    },
    Load(Load),
    /// Take new steps, and keep the hooks' state for a later leader.
    Open {
        hooks: Value,
        rate_factor: f32,
    },
    /// Take no step but these.
    Close {
        admit: Ledger,
    },
    /// Save the weights as they are now, while later commands go on.
    Save(Name),
    /// All that the shard holds is in a checkpoint, or lost anyway, so it may exit.
    Release,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub era: Era,
    pub layout: Layout,
    pub index: usize,
    pub count: usize,
    pub mode: Mode,
    pub lanes: u32,
    pub ledger: Ledger,
    pub hooks: Value,
    /// Empty for the initial weights.
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The last command obeyed.
    pub serial: u64,
    /// `None` until the shard is fully loaded.
    pub era: Option<Era>,
    /// The shard's index and the number of shards that it was loaded for.
    pub place: (usize, usize),
    /// The digest of the layout that it was loaded with.
    pub layout: u64,
    pub ledger: Ledger,
    /// Closed, with every step of the ledger in the weights.
    pub settled: bool,
    /// Its process got SIGTERM.
    pub leaving: bool,
    /// Its tables have filled its memory budget, in words for the user. It takes no new step.
    pub full: Option<String>,
    pub served: Served,
    pub hooks: Value,
}

/// The course of a load or a save. Parts pass through the leader if a shard has no access to
/// `model_dir`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transfer {
    Put {
        name: Name,
        part: Part,
        bytes: Tensors,
    },
    Stored {
        file: String,
    },
    Saved {
        name: Name,
        parts: Vec<Part>,
    },
    Get {
        era: Era,
        part: Part,
    },
    Got {
        era: Era,
        file: String,
        bytes: Tensors,
    },
    /// `name` is that of the save, or the era of the load.
    Failed {
        name: Name,
        damaged: bool,
        message: String,
    },
}
