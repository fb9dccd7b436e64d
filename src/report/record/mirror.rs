//! Objects cannot be appended to, so a remote `model_dir` gets copies of files that grow here.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::storage::Storage;

const PAUSE: Duration = Duration::from_secs(5);
/// Long files are copied less often, so that they cost at most this much.
const BYTES_PER_SECOND: u64 = 100_000;

pub struct Mirror {
    folder: TempDir,
    copied: BTreeMap<String, (u64, SystemTime)>,
    next: Instant,
}

impl Mirror {
    /// Starts with the remote file `name`, if there is one.
    pub fn new(remote: &dyn Storage, name: &str) -> Result<Self> {
        let folder = TempDir::with_prefix("gradwell-curves-")
            .context("cannot make a temporary folder; set TMPDIR")?;
        match remote.read(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            read => read
                .and_then(|bytes| fs::write(folder.path().join(name), bytes))
                .with_context(|| format!("cannot fetch {}/{name}", remote.describe()))?,
        }
        Ok(Self {
            folder,
            copied: BTreeMap::new(),
            next: Instant::now(),
        })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }

    /// Copies the files that have changed.
    pub fn copy(&mut self, remote: &dyn Storage) -> Result<()> {
        self.next = Instant::now() + PAUSE;
        for entry in fs::read_dir(self.folder())? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let found = entry.metadata()?;
            let state = (found.len(), found.modified()?);
            if self.copied.get(&name) != Some(&state) {
                let written = remote.put(&name, &fs::read(entry.path())?);
                written.with_context(|| format!("cannot write {}/{name}", remote.describe()))?;
                self.copied.insert(name, state);
                self.next += Duration::from_secs(found.len() / BYTES_PER_SECOND);
            }
        }
        Ok(())
    }
}
