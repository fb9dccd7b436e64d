//! `segments/`: the decisions of a job with `data.follow`, each created under the next number.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::commit::unless_damaged;
use super::{ModelDir, checksum};
use crate::distributed::follow::Decision;
use crate::storage::TEMPORARY_PREFIX;

const SEGMENTS: &str = "segments/";
/// So many decisions are copied into one index, which spares a successor as many reads.
const INDEXED: usize = 256;

#[derive(Serialize, Deserialize)]
struct Stored {
    decisions: Vec<Decision>,
    checksum: String,
}

pub struct SegmentLog<'a> {
    dir: &'a ModelDir,
    /// It keeps out what the leader of a replaced job still writes.
    first_generation: u64,
}

impl ModelDir {
    pub fn segment_log(&self, first_generation: u64) -> SegmentLog<'_> {
        SegmentLog {
            dir: self,
            first_generation,
        }
    }

    /// The step before which every checkpoint holds all steps.
    pub fn steps_held_by_all(&self) -> Result<u64> {
        let mut held = Vec::new();
        for name in self.checkpoints()? {
            let manifest = self.read_manifest(name);
            // One that has been pruned meanwhile needs nothing.
            if manifest.is_ok() || self.checkpoints()?.contains(&name) {
                held.extend(unless_damaged(name, manifest)?.map(|it| it.ledger.first_open()));
            }
        }
        Ok(held.into_iter().min().unwrap_or(0))
    }
}

impl SegmentLog<'_> {
    /// All from this number on.
    pub fn read(&self, from: usize) -> Result<Vec<Decision>> {
        let mut decisions = Vec::new();
        loop {
            let next = from + decisions.len();
            let index = next
                .is_multiple_of(INDEXED)
                .then(|| self.get(&self.index(next)));
            // An index is only a copy.
            let found = match index {
                Some(Ok(Some(indexed))) => Some(indexed),
                _ => self.get(&self.record(next))?,
            };
            match found {
                Some(found) => decisions.extend(found),
                None => return Ok(decisions),
            }
        }
    }

    /// Stores `decisions` from this number on, until it meets one of an earlier leader. Gives all
    /// that the log then has from `from` on.
    pub fn append(&self, from: usize, mut decisions: Vec<Decision>) -> Result<Vec<Decision>> {
        let mut stored = 0;
        for (number, decision) in (from..).zip(&decisions) {
            if !self.put(&self.record(number), vec![decision.clone()])? {
                break;
            }
            stored += 1;
            if let Some(first) = (number + 1)
                .checked_sub(INDEXED)
                .filter(|it| it % INDEXED == 0)
            {
                let mut indexed = self.read(first)?;
                indexed.truncate(INDEXED);
                self.put(&self.index(first), indexed)?;
            }
        }
        if stored == 0 || stored < decisions.len() {
            decisions.truncate(stored);
            decisions.extend(self.read(from + stored)?);
        }
        Ok(decisions)
    }

    /// Deletes what a killed leader left half written.
    pub fn remove_leftovers(&self) -> Result<()> {
        self.remove(&format!("{SEGMENTS}{TEMPORARY_PREFIX}"))
    }

    /// Deletes the decisions of every job.
    pub fn clear(&self) -> Result<()> {
        self.remove(SEGMENTS)
    }

    fn remove(&self, prefix: &str) -> Result<()> {
        (self.dir.list(prefix)?.iter()).try_for_each(|entry| self.dir.delete(&entry.name))
    }

    fn record(&self, number: usize) -> String {
        format!("{SEGMENTS}{:06}-{number:09}.json", self.first_generation)
    }

    fn index(&self, first: usize) -> String {
        format!(
            "{SEGMENTS}{:06}-index-{first:09}.json",
            self.first_generation
        )
    }

    fn put(&self, name: &str, decisions: Vec<Decision>) -> Result<bool> {
        let checksum = checksum(&serde_json::to_vec(&decisions)?);
        let stored = Stored {
            decisions,
            checksum,
        };
        self.dir.create(name, &serde_json::to_vec(&stored)?)
    }

    fn get(&self, name: &str) -> Result<Option<Vec<Decision>>> {
        let Some(bytes) = self.dir.read(name)? else {
            return Ok(None);
        };
        let is_sound = |stored: &Stored| {
            let bytes = serde_json::to_vec(&stored.decisions).unwrap_or_default();
            stored.checksum == checksum(&bytes) && !stored.decisions.is_empty()
        };
        match serde_json::from_slice(&bytes).ok().filter(is_sound) {
            Some(stored) => Ok(Some(stored.decisions)),
            None => Err(anyhow!(
                "{} is damaged, so it is not known which files were trained; restore it from a backup, or warm-start a job on new files from this one",
                self.dir.path(name)
            )),
        }
    }
}
