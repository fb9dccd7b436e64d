//! How a leader gets a generation that no other has.

use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{CHECKPOINTS, ModelDir, checkpoint_of};
use crate::distributed::protocol::BUILD;
use crate::storage::{Entry, LockGuard};

pub(super) const LEADERS: &str = "leaders/";

/// An attempt fails only when a rival's succeeds.
const MAX_ATTEMPTS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub leader: String,
    /// The address of shard 0. A cluster on another network may have the same.
    pub cluster: String,
    /// The leader's role, index and address.
    pub member: String,
    /// Of the leader's process, by which the shards that it has called know it.
    pub incarnation: u64,
    /// A shard that finds this in its own `model_dir` knows that it shares the leader's.
    pub nonce: String,
}

fn claim_file(generation: u64) -> String {
    format!("{LEADERS}{generation:06}.json")
}

fn lock_file(generation: u64) -> String {
    format!("{LEADERS}{generation:06}.lock")
}

/// The start of a name such as `run/leaders/000001.json`.
pub fn model_dir_of_claim(name: &str) -> Option<&str> {
    let (folder, file) = name.rsplit_once(LEADERS)?;
    let number = file.strip_suffix(".json").or(file.strip_suffix(".lock"))?;
    let is_claim = number.len() == 6 && number.bytes().all(|byte| byte.is_ascii_digit());
    (is_claim && (folder.is_empty() || folder.ends_with('/'))).then_some(folder)
}

impl ModelDir {
    /// Takes a generation above every earlier one. It stays locked until the guard is dropped.
    pub fn claim(&self, claim: &Claim) -> Result<(u64, LockGuard)> {
        let mut document = serde_json::to_value(claim)?;
        document["version"] = BUILD.into();
        let bytes = serde_json::to_vec_pretty(&document)?;
        // Checkpoints count too, since they may have been copied here without the claims.
        let files = self.list(CHECKPOINTS)?;
        let saved = files.iter().filter_map(|file| checkpoint_of(&file.name));
        let saved = saved.map(|(name, _)| name.generation).max();
        let last = self.last_generation()?.max(saved).unwrap_or(0);

        for generation in (last..u64::MAX).map(|taken| taken + 1).take(MAX_ATTEMPTS) {
            // The lock comes first, so that a live leader's claim is never seen without it.
            let file = lock_file(generation);
            let lock = match self.storage.lock(&file) {
                Ok(lock) => lock,
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) => return Err(self.write_error(&file, &error)),
            };
            if self.create(&claim_file(generation), &bytes)? {
                return Ok((generation, lock));
            }
        }
        bail!(
            "other processes keep claiming {}; give each job its own --model_dir",
            self.describe()
        )
    }

    /// The highest generation, its claim, and whether its leader still holds it.
    pub fn latest_claim(&self) -> Result<Option<(u64, Claim, bool)>> {
        let Some(generation) = self.last_generation()? else {
            return Ok(None);
        };
        let locked = self.is_locked(generation)?;
        let claim = self.read_claim(generation)?.unwrap_or_default();
        Ok(Some((generation, claim, locked)))
    }

    pub fn locked_claim(&self, generation: u64) -> Result<Option<Claim>> {
        if self.is_locked(generation)? {
            self.read_claim(generation)
        } else {
            Ok(None)
        }
    }

    fn is_locked(&self, generation: u64) -> Result<bool> {
        let lock = lock_file(generation);
        let locked = self.storage.is_locked(&lock);
        locked.with_context(|| format!("cannot test the lock {}", self.path(&lock)))
    }

    pub fn has_claim(&self, generation: u64, nonce: &str) -> bool {
        matches!(self.read_claim(generation), Ok(Some(claim)) if claim.nonce == nonce)
    }

    /// Of the gradwell that led this generation. Only 0.1.0 wrote none into its claims.
    pub fn version_of(&self, generation: u64) -> Result<Option<String>> {
        let bytes = self.read(&claim_file(generation))?.unwrap_or_default();
        let claim = serde_json::from_slice::<serde_json::Value>(&bytes).ok();
        Ok(claim.map(|claim| claim["version"].as_str().unwrap_or("0.1.0").to_owned()))
    }

    /// A damaged claim names nobody, but its generation stays taken.
    pub fn read_claim(&self, generation: u64) -> Result<Option<Claim>> {
        let bytes = self.read(&claim_file(generation))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub fn last_generation(&self) -> Result<Option<u64>> {
        let generation = |file: &Entry| {
            let number = file.name.strip_prefix(LEADERS)?.strip_suffix(".json")?;
            number.parse().ok()
        };
        Ok(self.list(LEADERS)?.iter().filter_map(generation).max())
    }
}
