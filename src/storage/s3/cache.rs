//! Ranges of objects on the local disk, shared by one user's processes.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use tracing::warn;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::settings;

const DEFAULT_MB: u64 = 4096;
/// A process that fetches for longer may be suspended, so others stop waiting for it.
const WAIT_LIMIT: Duration = Duration::from_secs(10);
const WAIT_PAUSE: Duration = Duration::from_millis(2);
/// A process evicts whenever it has added this share of the limit.
const SWEEPS: u64 = 32;
const DISK_BLOCK: u64 = 4096;
const CHECKSUM_BYTES: usize = 8;

pub struct Cache {
    folder: PathBuf,
    limit: u64,
    unswept: AtomicU64,
}

impl Cache {
    /// None if it is switched off or has no place.
    pub fn shared() -> Option<&'static Self> {
        static CACHE: OnceLock<Option<Cache>> = OnceLock::new();
        let open = || {
            let limit = settings::whole_number("GRADWELL_S3_CACHE_MB", DEFAULT_MB)? * 1_000_000;
            let parent = std::env::var_os("GRADWELL_S3_CACHE_DIR")
                .map_or_else(std::env::temp_dir, PathBuf::from);
            (limit > 0)
                .then(|| Self::inside(&parent, limit))
                .transpose()
        };
        let warned = |error: io::Error| {
            warn!("reading from S3 without a cache: {error}");
            None
        };
        CACHE.get_or_init(|| open().unwrap_or_else(warned)).as_ref()
    }

    fn inside(parent: &Path, limit: u64) -> io::Result<Self> {
        // SAFETY: the call has no arguments and cannot fail.
        let user = unsafe { libc::geteuid() };
        let folder = parent.join(format!("gradwell-s3-{user}"));
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        let found = made.and_then(|()| fs::symlink_metadata(&folder));
        if !found
            .is_ok_and(|found| found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0)
        {
            return Err(io::Error::other(format!(
                "{} is not a folder of this user alone; set GRADWELL_S3_CACHE_DIR",
                folder.display()
            )));
        }
        Ok(Self {
            folder,
            limit,
            unswept: AtomicU64::new(limit),
        })
    }

    /// The bytes known by `key`. One process fetches them while the others wait. Trouble with the
    /// disk only costs a fetch.
    pub fn get(
        &self,
        key: &str,
        length: u64,
        fetch: impl FnOnce() -> io::Result<Bytes>,
    ) -> io::Result<Bytes> {
        let path = self
            .folder
            .join(format!("{:032x}", xxh3_128(key.as_bytes())));
        if let Some(bytes) = read(&path) {
            return Ok(bytes);
        }
        let Some(mut file) = (length <= self.limit / 4).then(|| lock(&path)).flatten() else {
            return fetch();
        };
        if let Some(bytes) = read(&path) {
            return Ok(bytes);
        }
        let bytes = fetch()?;
        self.evict(length);
        let written = file
            .set_len(0)
            .and_then(|()| file.write_all(&bytes))
            .and_then(|()| file.write_all(&xxh3_64(&bytes).to_le_bytes()));
        if written.is_err() {
            let _ = fs::remove_file(&path);
        }
        Ok(bytes)
    }

    /// Deletes what was used longest ago.
    fn evict(&self, length: u64) {
        let added = length + DISK_BLOCK;
        if self.unswept.fetch_add(added, Ordering::Relaxed) + added < self.limit / SWEEPS {
            return;
        }
        self.unswept.store(0, Ordering::Relaxed);
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries
            .filter_map(|entry| {
                let found = entry.metadata().ok()?;
                Some((
                    found.modified().ok()?,
                    found.len() + DISK_BLOCK,
                    entry.path(),
                ))
            })
            .collect();
        files.sort_unstable();
        let mut kept = added + self.limit / SWEEPS;
        for (_, size, path) in files.iter().rev() {
            kept += size;
            if kept > self.limit {
                let _ = fs::remove_file(path);
            }
        }
    }
}

/// None unless the file is whole.
fn read(path: &Path) -> Option<Bytes> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    file.read_to_end(&mut bytes).ok()?;
    let checksum = bytes.split_off(bytes.len().checked_sub(CHECKSUM_BYTES)?);
    let _ = file.set_modified(SystemTime::now());
    (checksum == xxh3_64(&bytes).to_le_bytes()).then(|| bytes.into())
}

fn lock(path: &Path) -> Option<File> {
    let file = File::options().append(true).create(true).open(path).ok()?;
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Some(file),
            Err(TryLockError::WouldBlock) if began.elapsed() < WAIT_LIMIT => {
                std::thread::sleep(WAIT_PAUSE)
            }
            Err(_) => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_range_is_fetched_once_unless_it_is_damaged_or_crowded_out() {
        let parent = tempfile::tempdir().unwrap();
        let cache = Cache::inside(parent.path(), 1_000_000).unwrap();
        let fetches = AtomicU64::new(0);
        let get = |key: u8| {
            let fetch = || {
                fetches.fetch_add(1, Ordering::Relaxed);
                Ok(vec![key; 50_000].into())
            };
            assert_eq!(
                cache.get(&key.to_string(), 50_000, fetch).unwrap(),
                vec![key; 50_000]
            );
        };
        let files = || {
            fs::read_dir(&cache.folder)
                .unwrap()
                .map(|entry| entry.unwrap().path())
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| get(0)))));
        assert_eq!(fetches.load(Ordering::Relaxed), 1);
        fs::write(files().next().unwrap(), vec![7; 50_008]).unwrap();
        (0..2).for_each(|_| get(0));
        assert_eq!(fetches.load(Ordering::Relaxed), 2);
        (1..100).for_each(get);
        let size: u64 = files().map(|file| file.metadata().unwrap().len()).sum();
        assert!((500_000..=1_000_000).contains(&size), "{size}");

        fs::set_permissions(&cache.folder, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(Cache::inside(parent.path(), 1).is_err());
    }
}
