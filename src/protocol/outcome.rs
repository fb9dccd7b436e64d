//! How a process or a job ends.

use serde::{Deserialize, Serialize};

/// The exit codes of the contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    PeerAway = 138,
    Terminated = 143,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub code: Code,
    pub message: String,
}

impl Outcome {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    pub fn from_error(code: Code, error: &anyhow::Error) -> Self {
        Self::new(code, format!("{error:#}"))
    }
}
