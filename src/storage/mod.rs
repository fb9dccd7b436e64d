//! Files on a local disk or on S3: the few operations that a `model_dir` needs, and reading data.

mod heartbeat;
mod input;
mod local;
#[cfg(test)]
mod memory;
mod new_run;
mod paths;
mod s3;
#[cfg(test)]
mod tests;
mod writers;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

pub use input::Input;
pub use local::{Local, temporary_file};
#[cfg(test)]
pub use memory::Memory;
pub use new_run::new_run_dir;
pub use paths::{absolute, absolute_text, check_scheme, is_remote, join};
pub use s3::outages;
pub use writers::open_for_writing;

/// Begins the name of a file that is still being written, or whose writer was killed.
pub const TEMPORARY_PREFIX: &str = ".partial-";

/// A local or remote folder. Nothing is touched until it is used.
pub fn open(path: &Path) -> Arc<dyn Storage> {
    if is_remote(path) {
        Arc::new(s3::S3::new(path))
    } else {
        Arc::new(Local::new(path))
    }
}

/// Every object in a remote folder, at any depth, sorted, with names relative to that folder.
/// Each comes with the time of its upload. A folder that does not exist is empty.
pub fn list_remote(folder: &Path) -> io::Result<Vec<(Entry, SystemTime)>> {
    s3::S3::new(folder).list_with_times("")
}

/// Must precede the making of an HTTP client, which takes the process's ciphers.
#[expect(
    deprecated,
    reason = "ring has no post-quantum ciphers, but is the one TLS stack here"
)]
pub fn prepare_https() {
    // It fails only if they are installed already.
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
}

/// Turns `NotFound` into `None`.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub size: u64,
}

/// Keeps an advisory lock until it is dropped.
pub type LockGuard = Box<dyn Send + Sync>;

/// Names are relative, with `/` between folders.
pub trait Storage: Send + Sync {
    /// Every file whose name starts with `prefix`, at any depth, sorted by name.
    fn list(&self, prefix: &str) -> io::Result<Vec<Entry>>;

    fn read(&self, name: &str) -> io::Result<Bytes>;

    /// Writes or replaces a file. Readers see all of it or none, and it is durable on return.
    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Like `put`, but changes nothing and returns false if the file exists.
    fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool>;

    /// Deleting a file that is not there succeeds.
    fn delete(&self, name: &str) -> io::Result<()>;

    /// Locks `name`, as a new empty file if need be, until the guard is dropped or the process
    /// dies. Fails with `WouldBlock` if it is held already.
    fn lock(&self, name: &str) -> io::Result<LockGuard>;

    fn is_locked(&self, name: &str) -> io::Result<bool>;

    /// The place, for messages.
    fn describe(&self) -> String;
}
