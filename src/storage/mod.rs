//! The few file operations that a `model_dir` needs, small enough for an object store to offer.

mod local;
#[cfg(test)]
mod memory;
mod new_run;
#[cfg(test)]
mod tests;

use std::io;

use bytes::Bytes;

pub use local::Local;
#[cfg(test)]
pub use memory::Memory;
pub use new_run::new_run_dir;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub size: u64,
}

/// Keeps an advisory lock until it is dropped.
pub type Hold = Box<dyn Send + Sync>;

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

    /// Locks `name`, as a new empty file if need be, until the hold is dropped or the process
    /// dies. Fails with `WouldBlock` if it is held already.
    fn hold(&self, name: &str) -> io::Result<Hold>;

    fn is_held(&self, name: &str) -> io::Result<bool>;

    /// The place, for messages.
    fn describe(&self) -> String;
}
