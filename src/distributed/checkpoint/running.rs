//! Reading the model of a job that goes on saving checkpoints and deleting earlier ones.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use bytes::Bytes;

use super::commit::unless_damaged;
use super::spill::SpillBuffer;
use super::{Manifest, ModelDir};

const MAX_ATTEMPTS: usize = 20;
/// A larger copy goes to a temporary file.
const COPY_MEMORY_BYTES: usize = 8 << 20;

/// The parts of one checkpoint.
pub(super) struct Copies {
    bytes: SpillBuffer,
    places: BTreeMap<String, Range<u64>>,
}

impl Copies {
    pub fn read(&self, file: &str) -> Option<Result<Bytes>> {
        let mut bytes = Vec::new();
        let read = self.bytes.read(self.places.get(file)?.clone(), &mut bytes);
        Some(read.map(|()| bytes.into()))
    }
}

impl ModelDir {
    /// The same folder, in which this checkpoint's parts stay readable after it is pruned.
    pub fn with_copy_of(&self, manifest: &Manifest) -> Result<Self> {
        if self.copies.is_some() {
            return Ok(self.clone());
        }
        let (mut bytes, mut places) = (SpillBuffer::new(COPY_MEMORY_BYTES), BTreeMap::new());
        let mut parts = Vec::from_iter(&manifest.parts);
        // In the order in which the job will prune them.
        parts.sort_by_key(|part| part.delta.map(Reverse));
        for part in parts {
            let start = bytes.len();
            bytes.append(&self.read_part(part)?)?;
            places.insert(part.file.clone(), start..bytes.len());
        }
        Ok(Self {
            copies: Some(Arc::new(Copies { bytes, places })),
            ..self.clone()
        })
    }

    /// What `read` makes of the best checkpoint, or else of the newest in which it finds no damage.
    ///
    /// If the job prunes that one first, the next is copied before it is read. A part is copied
    /// faster than the job can replace it, so that keeps pace however slow `read` is.
    pub fn read_model<T>(
        &self,
        mut read: impl FnMut(&Self, &Manifest) -> Result<T>,
    ) -> Result<Option<(Manifest, T)>> {
        'listing: for attempt in 0..MAX_ATTEMPTS {
            let listed = (self.best()?, self.checkpoints()?);
            let (best, all) = &listed;
            let others = all.iter().filter(|&&name| Some(name) != *best);
            for &name in best.iter().chain(others) {
                let found = self.read_manifest(name).and_then(|manifest| {
                    let found = match attempt {
                        0 => read(self, &manifest)?,
                        _ => read(&self.with_copy_of(&manifest)?, &manifest)?,
                    };
                    Ok((manifest, found))
                });
                if found.is_err() && (self.best()?, self.checkpoints()?) != listed {
                    continue 'listing;
                }
                if let Some(found) = unless_damaged(name, found)? {
                    return Ok(Some(found));
                }
            }
            // A listing is not one moment, so it may have missed both the old and the new.
            if self.checkpoints()? == *all {
                return Ok(None);
            }
        }
        bail!(
            "the job in {} deleted {MAX_ATTEMPTS} checkpoints in a row before they could be read; raise its checkpoint.keep or checkpoint.every_secs",
            self.describe()
        )
    }
}
