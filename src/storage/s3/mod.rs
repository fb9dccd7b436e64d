//! A folder in an S3 bucket. `docs/s3.md` has the settings.

mod bucket;
mod cache;
mod errors;
mod listing;
mod object;
mod settings;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use object_store::PutMode;

use super::paths::{self, SCHEME};
use super::{Entry, LockGuard, Storage, heartbeat, unless_missing};
use bucket::Bucket;
pub use bucket::outages;
pub use object::Object;

#[derive(Clone)]
pub struct S3 {
    bucket: String,
    /// Empty, or with a slash at its end.
    prefix: String,
}

impl S3 {
    /// Asks nothing of the server until it is used.
    pub fn new(path: &Path) -> Self {
        let (bucket, key) = paths::split(path);
        let prefix = if key.is_empty() { key } else { key + "/" };
        Self { bucket, prefix }
    }

    pub fn list_with_times(&self, prefix: &str) -> io::Result<Vec<(Entry, SystemTime)>> {
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let objects = self.bucket()?.list(&self.key(folder))?;
        let mut found: Vec<_> = objects
            .iter()
            .filter_map(|object| {
                let name = object.location.as_ref().strip_prefix(&self.prefix)?;
                let entry = Entry {
                    name: name.into(),
                    size: object.size,
                };
                let nanos = object.last_modified.timestamp_nanos_opt().unwrap_or(0);
                let time = UNIX_EPOCH + Duration::from_nanos(nanos.max(0) as u64);
                name.starts_with(prefix).then_some((entry, time))
            })
            .collect();
        found.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        // Consoles and Hadoop mark a folder with an empty object of its name.
        let is_marker = |entry: &Entry| {
            let inside = format!("{}/", entry.name);
            let next = found.get(found.partition_point(|(other, _)| other.name < inside));
            next.is_some_and(|(next, _)| next.name.starts_with(&inside))
        };
        let is_file = |(entry, _): &&(Entry, _)| entry.size > 0 || !is_marker(entry);
        Ok(found.iter().filter(is_file).cloned().collect())
    }

    fn bucket(&self) -> io::Result<Arc<Bucket>> {
        Bucket::named(&self.bucket)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn url(&self, name: &str) -> String {
        format!("{SCHEME}{}/{}", self.bucket, self.key(name))
    }
}

/// The text of the first element with this name in a server's answer, still escaped.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    xml.split_once(&format!("<{name}>"))?.1.split('<').next()
}

impl Storage for S3 {
    fn list(&self, prefix: &str) -> io::Result<Vec<Entry>> {
        let found = self.list_with_times(prefix)?;
        Ok(found.into_iter().map(|(entry, _)| entry).collect())
    }

    fn read(&self, name: &str) -> io::Result<Bytes> {
        self.bucket()?.get(&self.key(name), None, None)
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.bucket()?
            .put(&self.key(name), bytes, PutMode::Overwrite)
    }

    /// If the answer to a first attempt was lost, the second finds the file there: false.
    fn create(&self, name: &str, bytes: &[u8]) -> io::Result<bool> {
        match self.bucket()?.put(&self.key(name), bytes, PutMode::Create) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            written => written.map(|()| true),
        }
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        unless_missing(self.bucket()?.delete(&self.key(name))).map(drop)
    }

    fn lock(&self, name: &str) -> io::Result<LockGuard> {
        heartbeat::lock(self, name)
    }

    fn is_locked(&self, name: &str) -> io::Result<bool> {
        heartbeat::is_locked(self, name)
    }

    fn describe(&self) -> String {
        self.url("").trim_end_matches('/').into()
    }
}
