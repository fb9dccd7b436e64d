//! Storage for tests and simulations, with a disk that can be made to fail.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Entry, LockGuard, Storage};

/// Clones share their files.
#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<Disk>>);

#[derive(Default)]
struct Disk {
    files: BTreeMap<String, Bytes>,
    locked: BTreeSet<String>,
    /// How many more changes succeed, and how the rest fail.
    failure: Option<(usize, ErrorKind)>,
}

impl Disk {
    fn allow_change(&mut self) -> io::Result<()> {
        match &mut self.failure {
            Some((0, kind)) => return Err((*kind).into()),
            Some((left, _)) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Memory {
    /// Lets `changes` more writes or deletions succeed, then fails each with `kind`.
    pub fn fail_after(&self, changes: usize, kind: ErrorKind) {
        self.0.lock().failure = Some((changes, kind));
    }

    pub fn repair(&self) {
        self.0.lock().failure = None;
    }
}

impl Storage for Memory {
    fn list(&self, prefix: &str) -> io::Result<Vec<Entry>> {
        let disk = self.0.lock();
        let from_prefix = (Bound::Included(prefix), Bound::Unbounded);
        let files = disk.files.range::<str, _>(from_prefix);
        Ok(files
            .take_while(|(name, _)| name.starts_with(prefix))
            .map(|(name, bytes)| Entry {
                name: name.clone(),
                size: bytes.len() as u64,
            })
            .collect())
    }

    fn read(&self, name: &str) -> io::Result<Bytes> {
        let bytes = self.0.lock().files.get(name).cloned();
        bytes.ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.allow_change()?;
        disk.files.insert(name.into(), bytes.to_vec().into());
        Ok(())
    }

    fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let mut disk = self.0.lock();
        disk.allow_change()?;
        if disk.files.contains_key(name) {
            return Ok(false);
        }
        disk.files.insert(name.into(), bytes.to_vec().into());
        Ok(true)
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        let mut disk = self.0.lock();
        disk.allow_change()?;
        disk.files.remove(name);
        Ok(())
    }

    fn lock(&self, name: &str) -> io::Result<LockGuard> {
        let mut disk = self.0.lock();
        disk.allow_change()?;
        if !disk.locked.insert(name.into()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        disk.files.entry(name.into()).or_default();
        Ok(Box::new(Guard(self.clone(), name.into())))
    }

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        Ok(self.0.lock().locked.contains(name))
    }

    fn describe(&self) -> String {
        "memory".into()
    }
}

struct Guard(Memory, String);

impl Drop for Guard {
    fn drop(&mut self) {
        let Self(Memory(disk), name) = self;
        disk.lock().locked.remove(name);
    }
}
