//! The name of one process in a cluster.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Numbered as in `proto/link.proto`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, prost::Enumeration,
)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Chief = 0,
    Coordinator = 1,
    Evaluator = 2,
    Ps = 3,
    Worker = 4,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Chief => "chief",
            Self::Coordinator => "coordinator",
            Self::Evaluator => "evaluator",
            Self::Ps => "ps",
            Self::Worker => "worker",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub role: Role,
    pub index: u32,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role.name(), self.index)
    }
}
