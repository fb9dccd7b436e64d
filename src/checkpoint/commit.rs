//! Committing, finding and pruning checkpoints.

use anyhow::{Context, Result, ensure};

use super::manifest::MANIFEST;
use super::{CHECKPOINTS, Damaged, Manifest, ModelDir, Name, checkpoint_of, file_in};

use crate::storage::Entry;

const BEST: &str = "best.json";

impl ModelDir {
    /// Reads the parts back, writes the manifest, and then deletes earlier checkpoints until
    /// `keep` are left, this one included.
    pub fn commit(&self, manifest: &Manifest, keep: usize) -> Result<()> {
        let name = manifest.name;
        for part in &manifest.parts {
            ensure!(
                checkpoint_of(&part.file).is_some_and(|(owner, _)| owner == name),
                "{:?} is not a part of checkpoint {name}",
                part.file
            );
            self.read_part(part)
                .with_context(|| format!("checkpoint {name} was not saved"))?;
        }
        self.write_once(&file_in(name, MANIFEST), &manifest.encode()?)?;
        if let Err(error) = self.prune(name, keep) {
            tracing::warn!(
                "checkpoint {name} is saved, but earlier ones were not deleted: {error:#}"
            );
        }
        Ok(())
    }

    /// Those that have a manifest, newest first.
    pub fn checkpoints(&self) -> Result<Vec<Name>> {
        Ok(newest_first(&self.list(CHECKPOINTS)?))
    }

    /// Names the checkpoint that pruning spares and that readers of the model take.
    pub fn mark_best(&self, best: Option<Name>) -> Result<()> {
        match best {
            _ if best == self.best()? => Ok(()),
            Some(name) => self.replace(BEST, &serde_json::to_vec(&name)?),
            None => self.delete(BEST),
        }
    }

    fn best(&self) -> Result<Option<Name>> {
        Ok(self
            .read(BEST)?
            .and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// What `read` makes of the best checkpoint, or else of the newest in which it finds no damage.
    pub fn read_model<T>(
        &self,
        mut read: impl FnMut(&Self, &Manifest) -> Result<T>,
    ) -> Result<Option<(Manifest, T)>> {
        let best = self.best()?;
        let others = self
            .checkpoints()?
            .into_iter()
            .filter(|&name| Some(name) != best);
        for name in best.into_iter().chain(others) {
            let attempt = self
                .read_manifest(name)
                .and_then(|manifest| read(self, &manifest).map(|found| (manifest, found)));
            if let Some(found) = unless_damaged(name, attempt)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The newest checkpoint with a sound manifest, other than those in `skip`.
    pub fn latest(&self, skip: &[Name]) -> Result<Option<Manifest>> {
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

    pub fn read_manifest(&self, name: Name) -> Result<Manifest> {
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

    /// Deletes what precedes `newest` and is not kept, unfinished checkpoints included.
    fn prune(&self, newest: Name, keep: usize) -> Result<()> {
        // A successor may be restoring from what this leader would delete.
        if matches!(self.latest_claim()?, Some((generation, _, true)) if generation > newest.generation)
        {
            return Ok(());
        }
        let files = self.list(CHECKPOINTS)?;
        let (mut kept, best) = (vec![newest], self.best()?);
        for name in newest_first(&files)
            .into_iter()
            .filter(|&name| name < newest && Some(name) != best)
        {
            if kept.len() < keep && unless_damaged(name, self.read_manifest(name))?.is_some() {
                kept.push(name);
            } else {
                // First, so that a crash leaves no manifest without its parts.
                self.delete(&file_in(name, MANIFEST))?;
            }
        }
        for entry in &files {
            if let Some((name, file)) = checkpoint_of(&entry.name)
                && name < newest
                && file != MANIFEST
                && !kept.contains(&name)
                && Some(name) != best
            {
                self.delete(&entry.name)?;
            }
        }
        Ok(())
    }
}

/// The checkpoints that have a manifest among `files`.
fn newest_first(files: &[Entry]) -> Vec<Name> {
    let files = files.iter().filter_map(|entry| checkpoint_of(&entry.name));
    let mut names: Vec<_> = files
        .filter(|&(_, file)| file == MANIFEST)
        .map(|(name, _)| name)
        .collect();
    names.sort_unstable_by(|a, b| b.cmp(a));
    names
}

fn unless_damaged<T>(name: Name, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is::<Damaged>() => {
            tracing::warn!("passing over checkpoint {name}: {error:#}");
            Ok(None)
        }
        other => other.map(Some),
    }
}
