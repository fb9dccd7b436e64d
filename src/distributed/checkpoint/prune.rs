//! Deleting old checkpoints, and what a killed process left half written.

use std::collections::BTreeSet;

use anyhow::Result;

use super::claim::LEADERS;
use super::commit::{newest_first, unless_damaged};
use super::manifest::MANIFEST;
use super::model_dir::SCORES;
use super::parity::{self, size_in};
use super::{CHECKPOINTS, CheckpointId, Damaged, Manifest, ModelDir, checkpoint_of, file_in};
use crate::storage::TEMPORARY_PREFIX;

impl ModelDir {
    /// Of the checkpoints before `end`, leaves only the best and the last `keep` that are whole.
    pub fn prune(&self, end: CheckpointId, keep: usize) -> Result<()> {
        // A successor may be restoring from what this leader would delete, and may have taken this
        // leader's last checkpoint for an unfinished one.
        if self.last_generation()? > Some(end.generation) {
            return Ok(());
        }
        let (files, best) = (self.list(CHECKPOINTS)?, self.best()?);
        let exists = |file: &str| size_in(&files, file).is_some();
        let is_whole = |manifest: Manifest| {
            // A parity file stands in for one part.
            let mut used = BTreeSet::new();
            let mut missing = manifest.parts.iter().filter(|part| !exists(&part.file));
            missing
                .all(|part| parity::file_of(part).is_some_and(|it| exists(&it) && used.insert(it)))
        };
        let mut kept = 0;
        for name in newest_first(&files) {
            if name >= end || Some(name) == best {
                continue;
            }
            if kept < keep && unless_damaged(name, self.read_manifest(name))?.is_some_and(is_whole)
            {
                kept += 1;
            } else {
                // First, so that a crash leaves no manifest without its parts.
                self.delete(&file_in(name, MANIFEST))?;
            }
        }
        self.remove_unfinished(end)
    }

    /// Deletes the files in the folders before `end` that no checkpoint needs.
    pub fn remove_unfinished(&self, end: CheckpointId) -> Result<()> {
        self.remove_unneeded(end, end.generation)
    }

    /// Does nothing once a generation after `leader` has a claim.
    fn remove_unneeded(&self, end: CheckpointId, leader: u64) -> Result<()> {
        let files = self.list(CHECKPOINTS)?;
        let (finished, mut needed, mut unread) = (newest_first(&files), BTreeSet::new(), None);
        for &name in &finished {
            match self.read_manifest(name) {
                Ok(manifest) => {
                    needed.extend(manifest.parts.iter().filter_map(parity::file_of));
                    needed.extend(manifest.parts.into_iter().map(|part| part.file));
                }
                // It may need any earlier file, and so may a checkpoint that has just replaced it.
                Err(error) if error.is::<Damaged>() => unread = unread.max(Some(name)),
                Err(error) => return Err(error),
            }
        }
        // The listing may have missed the checkpoints of a successor.
        if self.last_generation()? > Some(leader) {
            return Ok(());
        }
        for entry in &files {
            if let Some((name, file)) = checkpoint_of(&entry.name)
                && name < end
                && (file.starts_with(TEMPORARY_PREFIX)
                    || !(finished.contains(&name)
                        || Some(name) < unread
                        || needed.contains(&entry.name)))
            {
                self.delete(&entry.name)?;
            }
        }
        Ok(())
    }

    /// Deletes all that the leaders up to this generation, and their jobs, left half written.
    pub fn remove_leftovers(&self, generation: u64) -> Result<()> {
        for folder in ["", LEADERS, SCORES] {
            for entry in self.list(&format!("{folder}{TEMPORARY_PREFIX}"))? {
                self.delete(&entry.name)?;
            }
        }
        self.remove_unneeded(
            CheckpointId::after(generation),
            generation.saturating_add(1),
        )
    }
}
