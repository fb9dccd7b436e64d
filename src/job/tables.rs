//! The job's `tables` section. See `docs/tables.md`.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::patterns;

/// Ages are kept in 32 bits, with room to sweep a row before its age wraps.
const MAX_EXPIRY_STEPS: u32 = 1_000_000_000;
const MIN_MEMORY_MB: u64 = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct TablesSpec {
    /// An id gets a row once it has occurred this often in training.
    pub admit_after: u32,
    /// An id is forgotten after this many steps without it. 0: never.
    pub expire_after_steps: u32,
    /// The first group that matches a table overrides those two.
    pub groups: Vec<TableGroup>,
    /// For each ps. Left out: 70% of the memory that its process may use.
    pub memory_mb: Option<u64>,
    pub when_full: WhenFull,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableGroup {
    /// The pattern that its tables' names match, such as `*/user`.
    pub variables: String,
    pub admit_after: Option<u32>,
    pub expire_after_steps: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenFull {
    /// Save a checkpoint and fail.
    #[default]
    Stop,
    /// Forget the rarest ids. The weights then depend on the cluster.
    Evict,
}

impl Default for TablesSpec {
    fn default() -> Self {
        Self {
            admit_after: 1,
            expire_after_steps: 0,
            groups: Vec::new(),
            memory_mb: None,
            when_full: WhenFull::Stop,
        }
    }
}

impl TableGroup {
    pub fn matches(&self, table: &str) -> bool {
        patterns::matches(&self.variables, table)
    }
}

impl TablesSpec {
    pub fn validate(&self) -> Result<()> {
        check_ranges("tables", self.admit_after, self.expire_after_steps)?;
        for (index, group) in self.groups.iter().enumerate() {
            let (key, pattern) = (format!("tables.groups[{index}]"), &group.variables);
            patterns::validate(&format!("{key}.variables"), pattern)?;
            check_ranges(
                &key,
                group.admit_after.unwrap_or(1),
                group.expire_after_steps.unwrap_or(0),
            )?;
        }
        if let Some(megabytes) = self.memory_mb {
            ensure!(
                megabytes >= MIN_MEMORY_MB,
                "tables.memory_mb is {megabytes}, but it covers the whole process of a ps; use at least {MIN_MEMORY_MB}"
            );
        }
        Ok(())
    }
}

fn check_ranges(key: &str, admit_after: u32, expire_after_steps: u32) -> Result<()> {
    ensure!(
        admit_after >= 1,
        "{key}.admit_after is 0; use 1 to admit every id at once, or more"
    );
    ensure!(
        expire_after_steps <= MAX_EXPIRY_STEPS,
        "{key}.expire_after_steps is {expire_after_steps}; use at most {MAX_EXPIRY_STEPS}, or 0 for never"
    );
    Ok(())
}
