//! A folder on a local or mounted disk.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use tempfile::{NamedTempFile, TempPath};

use super::{Entry, LockGuard, Storage, TEMPORARY_PREFIX, heartbeat, unless_missing};

/// `is_locked` takes the lock for an instant, so `lock` believes a refusal only if it lasts.
const LOCK_ATTEMPTS: u32 = 20;
const LOCK_PAUSE: Duration = Duration::from_millis(5);
/// The kernel's own "not supported", which Cray's DVS passes on. libc has no name for it.
const ENOTSUPP: i32 = 524;

#[derive(Clone)]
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
        let placed = match write_beside(&path, bytes)?.persist_noclobber(&path) {
            Err(failure) if is_unsupported(&failure.error) => persist_reserved(failure.path, &path),
            placed => placed.map_err(io::Error::from),
        };
        match placed {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            placed => placed.and_then(|()| sync_folder(folder_of(&path)).map(|()| true)),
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

    fn lock(&self, name: &str) -> io::Result<LockGuard> {
        let path = self.path(name)?;
        make_folder(folder_of(&path))?;
        if !has_shared_locks(folder_of(&path))? {
            return heartbeat::lock(self, name);
        }
        let file = File::options().append(true).create(true).open(path)?;
        for _ in 0..LOCK_ATTEMPTS {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => return Err(error),
                Ok(()) => return Ok(Box::new(Guard(file))),
            }
        }
        Err(ErrorKind::WouldBlock.into())
    }

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        let Some(file) = unless_missing(File::open(self.path(name)?))? else {
            return Ok(false);
        };
        // Only a heartbeat has content. Its holder may have mounted the folder in another way.
        if file.metadata()?.len() > 0 {
            return heartbeat::is_locked(self, name);
        }
        match file.try_lock_shared() {
            Ok(()) => file.unlock().map(|()| false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) if is_unsupported(&error) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    fn describe(&self) -> String {
        self.root.display().to_string()
    }
}

/// Unlocks rather than only closing, since a child being started shares the descriptor.
struct Guard(File);

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// The ways in which file systems refuse a lock or a hard link that they do not have.
fn is_unsupported(error: &io::Error) -> bool {
    let codes = [libc::ENOLCK, libc::EOPNOTSUPP, libc::EPERM, ENOTSUPP];
    error.kind() == ErrorKind::Unsupported
        || (error.raw_os_error()).is_some_and(|code| codes.contains(&code))
}

/// Whether other machines would see an `flock` in this folder. A mounted bucket grants one that
/// only this machine knows of, and gives itself away by having no hard links.
fn has_shared_locks(folder: &Path) -> io::Result<bool> {
    let probe = temporary_file(folder)?;
    let link = probe.path().with_extension("link");
    let locked = probe.as_file().try_lock().map_err(io::Error::from);
    match locked.and_then(|()| fs::hard_link(&probe, &link)) {
        Err(error) if is_unsupported(&error) => Ok(false),
        linked => linked.and_then(|()| unless_missing(fs::remove_file(link)).map(|_| true)),
    }
}

/// `persist_noclobber` for a file system with neither `RENAME_NOREPLACE` nor hard links. A folder
/// reserves the name: on gcsfuse only one machine can make it, which is not so for `O_EXCL`.
/// If its maker dies, the name stays taken.
fn persist_reserved(file: TempPath, path: &Path) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default();
    let reservation = path.with_file_name(format!(".reserved-{}", name.display()));
    fs::create_dir(&reservation)?;
    let persist = || {
        // A listing, since a mount may remember that the name itself was not found.
        for entry in fs::read_dir(folder_of(path))? {
            if entry?.file_name() == name {
                return Err(ErrorKind::AlreadyExists.into());
            }
        }
        file.persist(path).map_err(io::Error::from)
    };
    let persisted = persist();
    let _ = fs::remove_dir(reservation);
    persisted
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// A file that gets the usual permissions, and is deleted unless it is persisted.
pub fn temporary_file(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

/// A synced temporary file in the folder of `path`. It is closed, since gcsfuse stores a file only
/// then, and some of its versions rename none that is open.
fn write_beside(path: &Path, bytes: &[u8]) -> io::Result<TempPath> {
    let folder = folder_of(path);
    make_folder(folder)?;
    let mut file = temporary_file(folder)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_of_many_creators_wins_by_reservation_too() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("x");
        let wins = |n| match persist_reserved(write_beside(path, &[n]).unwrap(), path) {
            Ok(()) => Some(n),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
            Err(error) => panic!("{error}"),
        };
        let winners: Vec<u8> = std::thread::scope(|scope| {
            let attempts = Vec::from_iter((0..8).map(|n| scope.spawn(move || wins(n))));
            let outcomes = attempts.into_iter().map(|attempt| attempt.join().unwrap());
            outcomes.flatten().collect()
        });
        assert_eq!(wins(8), None);
        assert_eq!(fs::read(path).unwrap(), winners);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
