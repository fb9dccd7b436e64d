//! How a leader gets a generation that no other has.

use std::io::ErrorKind;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{CHECKPOINTS, ModelDir, checkpoint_of};
use crate::storage::Hold;

const LEADERS: &str = "leaders/";

/// An attempt fails only when a rival's succeeds.
const MAX_ATTEMPTS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub leader: String,
    pub cluster: String,
    /// A shard that finds this in its own `model_dir` knows that it shares the leader's.
    pub nonce: String,
}

fn claim_file(generation: u64) -> String {
    format!("{LEADERS}{generation:06}.json")
}

fn lock_file(generation: u64) -> String {
    format!("{LEADERS}{generation:06}.lock")
}

impl ModelDir {
    /// Takes a generation above every earlier one. It shows as held until the hold is dropped.
    pub fn claim(&self, claim: &Claim) -> Result<(u64, Hold)> {
        let bytes = serde_json::to_vec_pretty(claim)?;
        // Checkpoints count too, since they may have been copied here without the claims.
        let files = self.list(CHECKPOINTS)?;
        let saved = files.iter().filter_map(|file| checkpoint_of(&file.name));
        let saved = saved.map(|(name, _)| name.generation).max();
        let last = self.last_generation()?.max(saved).unwrap_or(0);

        for generation in (last..u64::MAX).map(|taken| taken + 1).take(MAX_ATTEMPTS) {
            // The lock comes first, so that a live leader's claim is never seen without it.
            let lock = lock_file(generation);
            let hold = match self.storage.hold(&lock) {
                Ok(hold) => hold,
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) => return Err(self.write_error(&lock, &error)),
            };
            if self.create(&claim_file(generation), &bytes)? {
                return Ok((generation, hold));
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
        let held = self.is_held(generation)?;
        Ok(Some((
            generation,
            self.read_claim(generation)?.unwrap_or_default(),
            held,
        )))
    }

    pub fn held_claim(&self, generation: u64) -> Result<Option<Claim>> {
        if self.is_held(generation)? {
            self.read_claim(generation)
        } else {
            Ok(None)
        }
    }

    fn is_held(&self, generation: u64) -> Result<bool> {
        let lock = lock_file(generation);
        let held = self.storage.is_held(&lock);
        held.with_context(|| format!("cannot test the lock {}", self.path(&lock)))
    }

    pub fn has_claim(&self, generation: u64, nonce: &str) -> bool {
        matches!(self.read_claim(generation), Ok(Some(claim)) if claim.nonce == nonce)
    }

    /// A damaged claim names nobody, but its generation stays taken.
    fn read_claim(&self, generation: u64) -> Result<Option<Claim>> {
        let bytes = self.read(&claim_file(generation))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    fn last_generation(&self) -> Result<Option<u64>> {
        let generation = |name: &str| {
            name.strip_prefix(LEADERS)?
                .strip_suffix(".json")?
                .parse()
                .ok()
        };
        Ok(self
            .list(LEADERS)?
            .iter()
            .filter_map(|file| generation(&file.name))
            .max())
    }
}
