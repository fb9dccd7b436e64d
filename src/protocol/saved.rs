//! How messages and manifests name a checkpoint and its files.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Unique in a job, since only one leader has each generation. Later ones sort higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    pub generation: u64,
    pub sequence: u64,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06}-{:06}", self.generation, self.sequence)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// Relative to `model_dir`.
    pub file: String,
    pub size: u64,
    pub checksum: String,
}
