//! A folder in an S3 bucket. `docs/s3.md` has the settings.

mod bucket;
mod cache;
mod hold;
mod object;
mod settings;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use object_store::PutMode;

use super::place::{self, SCHEME};
use super::{Entry, Hold, Storage};
use bucket::Bucket;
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
        let (bucket, key) = place::split(path);
        let prefix = if key.is_empty() { key } else { key + "/" };
        Self { bucket, prefix }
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

impl Storage for S3 {
    fn list(&self, prefix: &str) -> io::Result<Vec<Entry>> {
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let objects = self.bucket()?.list(&self.key(folder))?;
        let mut found: Vec<_> = objects
            .iter()
            .filter_map(|object| {
                let name = object.location.as_ref().strip_prefix(&self.prefix)?;
                name.starts_with(prefix).then(|| Entry {
                    name: name.into(),
                    size: object.size,
                })
            })
            .collect();
        found.sort_by(|a, b| a.name.cmp(&b.name));
        // Consoles and Hadoop mark a folder with an empty object of its name.
        let is_marker = |entry: &Entry| {
            let inside = format!("{}/", entry.name);
            let next = found.get(found.partition_point(|other| other.name < inside));
            next.is_some_and(|next| next.name.starts_with(&inside))
        };
        Ok(found
            .iter()
            .filter(|entry| entry.size > 0 || !is_marker(entry))
            .cloned()
            .collect())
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
        match self.bucket()?.delete(&self.key(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => deleted,
        }
    }

    fn hold(&self, name: &str) -> io::Result<Hold> {
        hold::hold(self, name)
    }

    fn is_held(&self, name: &str) -> io::Result<bool> {
        hold::is_held(self, name)
    }

    fn describe(&self) -> String {
        self.url("").trim_end_matches('/').into()
    }
}
