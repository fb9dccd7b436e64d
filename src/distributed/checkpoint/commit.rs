//! Committing and finding checkpoints.

use anyhow::{Context, Result, bail};

use super::manifest::MANIFEST;
use super::{CHECKPOINTS, CheckpointId, Damaged, Manifest, ModelDir, checkpoint_of, file_in};

use crate::storage::Entry;

const BEST: &str = "best.json";

impl ModelDir {
    /// Reads the new parts back, sees that the inherited ones are there, writes the manifest, and
    /// then deletes earlier checkpoints until `keep` are left, this one included.
    pub fn commit(&self, manifest: &Manifest, keep: usize) -> Result<()> {
        let (name, mut new, mut inherited) = (manifest.name, Vec::new(), Vec::new());
        for part in &manifest.parts {
            match checkpoint_of(&part.file) {
                Some((owner, _)) if owner == name => new.push(part),
                Some((owner, _)) if owner < name && part.parity.is_some() => inherited.push(part),
                _ => bail!("{:?} is not a part of checkpoint {name}", part.file),
            }
        }
        (self.check_new_parts(&new))
            .and_then(|()| self.check_inherited_parts(&inherited))
            .with_context(|| format!("checkpoint {name} was not saved"))?;
        self.write_once(&file_in(name, MANIFEST), &manifest.encode()?)?;
        if let Err(error) = self.prune(name, keep.saturating_sub(1)) {
            tracing::warn!(
                "checkpoint {name} is saved, but earlier ones were not deleted: {error:#}"
            );
        }
        Ok(())
    }

    /// Those that have a manifest, newest first.
    pub fn checkpoints(&self) -> Result<Vec<CheckpointId>> {
        Ok(newest_first(&self.list(CHECKPOINTS)?))
    }

    /// Names the checkpoint that pruning spares and that readers of the model take.
    pub fn mark_best(&self, best: Option<CheckpointId>) -> Result<()> {
        match best {
            _ if best == self.best()? => Ok(()),
            Some(name) => self.replace(BEST, &serde_json::to_vec(&name)?),
            None => self.delete(BEST),
        }
    }

    pub fn best(&self) -> Result<Option<CheckpointId>> {
        Ok(self
            .read(BEST)?
            .and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// The newest checkpoint with a sound manifest, other than those in `skip`.
    pub fn latest(&self, skip: &[CheckpointId]) -> Result<Option<Manifest>> {
        for name in self.checkpoints()? {
            if skip.contains(&name) {
                continue;
            }
            if let Some(manifest) = unless_damaged(name, self.read_manifest(name))? {
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }

    pub fn read_manifest(&self, name: CheckpointId) -> Result<Manifest> {
        let file = file_in(name, MANIFEST);
        let path = self.path(&file);
        let bytes = self
            .read(&file)?
            .ok_or_else(|| Damaged::new(&path, "it is missing"))?;
        let manifest = Manifest::decode(&path, &bytes)?;
        if manifest.name != name {
            return Err(
                Damaged::new(&path, format!("it describes checkpoint {}", manifest.name)).into(),
            );
        }
        Ok(manifest)
    }
}

/// The checkpoints that have a manifest among `files`.
pub(super) fn newest_first(files: &[Entry]) -> Vec<CheckpointId> {
    let files = files.iter().filter_map(|entry| checkpoint_of(&entry.name));
    let mut names: Vec<_> = files
        .filter(|&(_, file)| file == MANIFEST)
        .map(|(name, _)| name)
        .collect();
    names.sort_unstable_by(|a, b| b.cmp(a));
    names
}

pub(super) fn unless_damaged<T>(name: CheckpointId, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Damaged>() => {
            tracing::warn!("passing over checkpoint {name}: {error:#}");
            Ok(None)
        }
        other => other.map(Some),
    }
}
