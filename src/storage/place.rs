//! Paths that may name a place on S3: those that start with `s3://`.

use std::io;
use std::path::{Component, Path, PathBuf};

pub(super) const SCHEME: &str = "s3://";

pub fn is_remote(path: &Path) -> bool {
    path.as_os_str()
        .as_encoded_bytes()
        .starts_with(SCHEME.as_bytes())
}

/// Like `Path::join`, with a remote path counting as absolute.
pub fn join(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    if is_remote(path) {
        return path.to_owned();
    }
    let joined = base.join(path);
    if is_remote(&joined) {
        tidy(&joined)
    } else {
        joined
    }
}

pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    if is_remote(path) {
        Ok(tidy(path))
    } else {
        std::path::absolute(path)
    }
}

/// S3 gives `.`, `..` and doubled slashes no meaning, so they are resolved here.
fn tidy(remote: &Path) -> PathBuf {
    let mut parts = Vec::new();
    for part in remote.components().skip(1) {
        match part {
            Component::Normal(name) => parts.push(name.to_string_lossy()),
            Component::ParentDir if parts.len() > 1 => drop(parts.pop()),
            _ => {}
        }
    }
    format!("{SCHEME}{}", parts.join("/")).into()
}

/// The bucket and the key of a remote path.
pub(super) fn split(remote: &Path) -> (String, String) {
    let text = tidy(remote).to_string_lossy()[SCHEME.len()..].to_owned();
    let (bucket, key) = text.split_once('/').unwrap_or((&text, ""));
    (bucket.into(), key.into())
}
