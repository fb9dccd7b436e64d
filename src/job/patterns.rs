//! Choosing variables and tables by name.

use anyhow::{Result, anyhow, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::suggest;

/// A name or a pattern such as `wide/*`, or a list of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "OneOrMany")]
pub struct Patterns(Vec<String>);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a name, a pattern or a list of them")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMany> for Patterns {
    fn from(given: OneOrMany) -> Self {
        match given {
            OneOrMany::One(pattern) => Self(vec![pattern]),
            OneOrMany::Many(patterns) => Self(patterns),
        }
    }
}

pub(super) fn matches(pattern: &str, name: &str) -> bool {
    pattern == name || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
}

pub(super) fn validate(key: &str, pattern: &str) -> Result<()> {
    glob::Pattern::new(pattern)
        .map(drop)
        .map_err(|error| anyhow!("{key} is {pattern:?}: {}", error.msg))
}

impl Patterns {
    pub(super) fn validate(&self, key: &str) -> Result<()> {
        self.0.iter().try_for_each(|pattern| validate(key, pattern))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, name))
    }

    /// A pattern that matches nothing is most likely a typo.
    pub fn check_each_matches(&self, key: &str, names: &[&str]) -> Result<()> {
        for pattern in &self.0 {
            if !names.iter().any(|name| matches(pattern, name)) {
                bail!(
                    "{key} has {pattern:?}, which matches no variable of the model; {}",
                    suggest(pattern, names)
                );
            }
        }
        Ok(())
    }
}
