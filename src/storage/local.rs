//! A folder on a local or mounted disk.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use tempfile::NamedTempFile;

use super::{Entry, Hold, Storage};

/// `is_held` takes the lock for an instant, so `hold` believes a refusal only if it lasts.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(5);

pub struct Local {
    root: PathBuf,
}

impl Local {
    /// Creates nothing until the first write.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    fn path(&self, name: &str) -> io::Result<PathBuf> {
        let plain = |part| matches!(part, Component::Normal(_));
        if !Path::new(name).components().all(plain) {
            let message = format!("{name:?} is not a name inside {}", self.describe());
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(self.root.join(name))
    }

    fn walk(&self, folder: &str, prefix: &str, found: &mut Vec<Entry>) -> io::Result<()> {
        let Some(entries) = unless_missing(fs::read_dir(self.path(folder)?))? else {
            return Ok(());
        };
        for entry in entries {
            let entry = entry?;
            let name = format!("{folder}{}", entry.file_name().to_string_lossy());
            if !name.starts_with(prefix) {
                continue;
            }
            // Another process may delete a file while we list.
            let Some(metadata) = unless_missing(fs::metadata(entry.path()))? else {
                continue;
            };
            if metadata.is_dir() {
                self.walk(&format!("{name}/"), prefix, found)?;
            } else {
                let size = metadata.len();
                found.push(Entry { name, size });
            }
        }
        Ok(())
    }
}

impl Storage for Local {
    fn list(&self, prefix: &str) -> io::Result<Vec<Entry>> {
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let mut found = Vec::new();
        self.walk(folder, prefix, &mut found)?;
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    fn read(&self, name: &str) -> io::Result<Bytes> {
        fs::read(self.path(name)?).map(Bytes::from)
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(name)?;
        write_beside(&path, bytes)?.persist(&path)?;
        sync_folder(folder_of(&path))
    }

    fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        let path = self.path(name)?;
        match write_beside(&path, bytes)?.persist_noclobber(&path) {
            Ok(_) => sync_folder(folder_of(&path)).map(|()| true),
            Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(refusal) => Err(refusal.error),
        }
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        let path = self.path(name)?;
        unless_missing(fs::remove_file(&path))?;
        if name.contains('/') {
            // Succeeds only when the folder's last file has gone.
            let _ = fs::remove_dir(folder_of(&path));
        }
        Ok(())
    }

    fn hold(&self, name: &str) -> io::Result<Hold> {
        let path = self.path(name)?;
        make_folder(folder_of(&path))?;
        let file = File::options().append(true).create(true).open(path)?;
        for _ in 0..LOCK_ATTEMPTS {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) if !lacks_locks(&error) => return Err(error),
                _ => return Ok(Box::new(Locked(file))),
            }
        }
        Err(ErrorKind::WouldBlock.into())
    }

    fn is_held(&self, name: &str) -> io::Result<bool> {
        let Some(file) = unless_missing(File::open(self.path(name)?))? else {
            return Ok(false);
        };
        match file.try_lock_shared() {
            Ok(()) => file.unlock().map(|()| false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) if lacks_locks(&error) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn describe(&self) -> String {
        self.root.display().to_string()
    }
}

/// Unlocks rather than only closing, since a child being started shares the descriptor.
struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Some network file systems have no locks. A job runs there all the same, unguarded.
fn lacks_locks(error: &io::Error) -> bool {
    error.kind() == ErrorKind::Unsupported || error.raw_os_error() == Some(libc::ENOLCK)
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// A synced temporary file in the folder of `path`, which is deleted unless it is persisted.
fn write_beside(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let folder = folder_of(path);
    make_folder(folder)?;
    let mut file = tempfile::Builder::new()
        .prefix(".partial-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Like `create_dir_all`, but each new folder is durable.
fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let parent = folder_of(folder);
    if parent != folder {
        make_folder(parent)?;
    }
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        Err(_) if !folder.is_dir() => Err(ErrorKind::NotADirectory.into()),
        _ => sync_folder(parent),
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some file systems cannot sync a folder, and one may be writable but not readable.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
            Ok(())
        }
        other => other,
    }
}
