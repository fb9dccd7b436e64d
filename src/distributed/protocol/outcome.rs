//! How a process or a job ends.

use super::Code;

#[derive(Clone, Debug, PartialEq, Eq)]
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
