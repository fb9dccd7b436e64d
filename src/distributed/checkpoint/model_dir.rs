//! A job's folder: its files, and errors that say what to do.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use serde_json::Value;

use super::running::Copies;
use super::{CheckpointId, Damaged, Part, checkpoint_of, part};
use crate::storage::{self, Entry, Storage};

const SUMMARY: &str = "summary.json";
pub const SCORES: &str = "scores/";

#[derive(Clone)]
pub struct ModelDir {
    pub(super) storage: Arc<dyn Storage>,
    /// Read in place of the folder's own.
    pub(super) copies: Option<Arc<Copies>>,
}

impl ModelDir {
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self {
            storage,
            copies: None,
        }
    }

    /// On a disk or on S3. Nothing is touched until it is used.
    pub fn at(path: &Path) -> Self {
        Self::new(storage::open(path))
    }

    pub fn describe(&self) -> String {
        self.storage.describe()
    }

    /// Writing a part again succeeds. Writing other bytes under its name does not.
    pub fn put_part(&self, part: &Part, bytes: &[u8]) -> Result<()> {
        ensure!(
            checkpoint_of(&part.file).is_some_and(|(_, file)| file.ends_with(part::EXTENSION)),
            "{:?} is not the name of a checkpoint's part",
            part.file
        );
        part::verify(part, bytes)?;
        self.write_once(&part.file, bytes)
    }

    /// A part that is missing or differs from its description is a [`Damaged`] error, unless it can
    /// be rebuilt from its parity file.
    pub fn read_part(&self, part: &Part) -> Result<Bytes> {
        if let Some(bytes) = self
            .copies
            .as_ref()
            .and_then(|copies| copies.read(&part.file))
        {
            return bytes;
        }
        Ok(self.read_or_rebuild(part)?.0)
    }

    pub(super) fn read_as_stored(&self, part: &Part) -> Result<Bytes> {
        let damaged = |reason| Damaged::new(&self.path(&part.file), reason);
        let bytes = self.read(&part.file)?;
        let bytes = bytes.ok_or_else(|| damaged("it is missing".into()))?;
        part::verify(part, &bytes).map_err(|damage| damaged(damage.reason))?;
        Ok(bytes)
    }

    /// The summary can be made again, so one that cannot be parsed counts as absent.
    pub fn summary(&self) -> Result<Option<Value>> {
        Ok(self.read(SUMMARY)?.and_then(|bytes| {
            serde_json::from_slice(&bytes)
                .inspect_err(|error| tracing::warn!("ignoring {}: {error}", self.path(SUMMARY)))
                .ok()
        }))
    }

    pub fn put_summary(&self, summary: &Value) -> Result<()> {
        self.replace(SUMMARY, format!("{summary:#}\n").as_bytes())
    }

    /// The evaluator's result for one checkpoint.
    pub fn put_score(&self, checkpoint: CheckpointId, score: &Value) -> Result<()> {
        self.replace(
            &format!("{SCORES}{checkpoint}.json"),
            format!("{score:#}\n").as_bytes(),
        )
    }

    pub fn remove_summary(&self) -> Result<()> {
        self.delete(SUMMARY)
    }

    pub fn remove_files(&self, is_chosen: fn(&str) -> bool) -> Result<()> {
        let mut chosen = self
            .list("")?
            .into_iter()
            .filter(|entry| is_chosen(&entry.name));
        chosen.try_for_each(|entry| self.delete(&entry.name))
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.describe().trim_end_matches('/'))
    }

    pub(super) fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let entries = self.storage.list(prefix);
        entries.with_context(|| format!("cannot list {}", self.path(prefix)))
    }

    pub fn read(&self, name: &str) -> Result<Option<Bytes>> {
        match self.storage.read(name) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) if error.kind() == ErrorKind::NotADirectory => Err(anyhow!(
                "cannot read {}: {error}; --model_dir must name a folder",
                self.path(name)
            )),
            Err(error) => Err(anyhow!("cannot read {}: {error}", self.path(name))),
        }
    }

    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let written = self.storage.put(name, bytes);
        written.map_err(|error| self.write_error(name, &error))
    }

    pub(super) fn create(&self, name: &str, bytes: &[u8]) -> Result<bool> {
        let created = self.storage.create(name, bytes);
        created.map_err(|error| self.write_error(name, &error))
    }

    pub(super) fn write_once(&self, name: &str, bytes: &[u8]) -> Result<()> {
        ensure!(
            self.create(name, bytes)? || self.read(name)?.is_some_and(|found| found == bytes),
            "{} exists with other contents, and a checkpoint is never overwritten",
            self.path(name)
        );
        Ok(())
    }

    pub(super) fn delete(&self, name: &str) -> Result<()> {
        let deleted = self.storage.delete(name);
        deleted.map_err(|error| self.write_error(name, &error))
    }

    pub(super) fn write_error(&self, name: &str, error: &io::Error) -> anyhow::Error {
        let advice = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "the disk is full; free some space or keep fewer checkpoints, then run the same command again"
            }
            ErrorKind::ReadOnlyFilesystem => {
                "the disk is read-only; mount it for writing or choose another --model_dir"
            }
            ErrorKind::PermissionDenied => {
                "the folder is read-only for this user; change its permissions or choose another --model_dir"
            }
            ErrorKind::NotADirectory => {
                "a file stands where a folder is needed; choose another --model_dir"
            }
            ErrorKind::TimedOut => "run the same command again when the storage is back",
            _ => "check the disk or choose another --model_dir",
        };
        anyhow!("cannot write {} ({error}): {advice}", self.path(name))
    }
}
