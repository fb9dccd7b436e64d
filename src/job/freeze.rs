//! The job's `freeze` section. See `docs/warm-start.md`.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Patterns;

/// The weights that training leaves as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct FreezeSpec {
    /// Names of variables and tables, or patterns such as `wide/*`.
    pub variables: Patterns,
    /// Also the weights of every layer before this one.
    pub before: Option<String>,
}

impl FreezeSpec {
    pub fn validate(&self) -> Result<()> {
        self.variables.validate("freeze.variables")
    }
}
