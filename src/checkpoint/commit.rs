//! Committing, finding and pruning checkpoints.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::manifest::MANIFEST;
use super::{CHECKPOINTS, Damaged, Manifest, ModelDir, Name, checkpoint_of, file_in, part};
use crate::shard::Store;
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

    pub(super) fn load_best(&self) -> Result<Option<(Manifest, Store)>> {
        let Some(name) = self.best()? else {
            return Ok(None);
        };
        let load = |manifest| self.load(&manifest).map(|store| (manifest, store));
        unless_damaged(name, self.read_manifest(name).and_then(load))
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

    /// Loads the newest checkpoint that is sound throughout, as a single shard.
    pub fn load_latest(&self) -> Result<Option<(Manifest, Store)>> {
        let mut damaged = Vec::new();
        while let Some(manifest) = self.latest(&damaged)? {
            if let Some(store) = unless_damaged(manifest.name, self.load(&manifest))? {
                return Ok(Some((manifest, store)));
            }
            damaged.push(manifest.name);
        }
        Ok(None)
    }

    pub fn load(&self, manifest: &Manifest) -> Result<Store> {
        let store = Store::new(Arc::new(manifest.layout.clone()), 0, 1);
        for part in &manifest.parts {
            store.load(&part::decode(
                &manifest.layout,
                part,
                &self.read_part(part)?,
            )?);
        }
        Ok(store)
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
