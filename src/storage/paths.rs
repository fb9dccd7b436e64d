//! Paths that may name a place on S3: those that start with `s3://`.

use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;

pub(super) const SCHEME: &str = "s3://";

pub fn is_remote(path: &Path) -> bool {
    path.as_os_str()
        .as_encoded_bytes()
        .starts_with(SCHEME.as_bytes())
}

/// Refuses a URL other than S3's, which the system would take for a relative path.
pub fn check_scheme(path: &Path) -> io::Result<()> {
    let text = path.to_string_lossy();
    // Hadoop and Databricks write one slash. One letter is a drive.
    let is_scheme = |word: &&str| {
        word.len() > 1
            && word.starts_with(|first: char| first.is_ascii_alphabetic())
            && (word.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"+-._:".contains(&byte))
    };
    let scheme = text.split_once(":/").map(|(scheme, _)| scheme);
    let Some(scheme) = scheme.filter(is_scheme).filter(|_| !is_remote(path)) else {
        return Ok(());
    };
    let cure = match &*scheme.to_lowercase() {
        "file" => "give the plain path",
        "s3" | "s3a" | "s3n" => "write s3://BUCKET/PATH",
        "http" | "https" | "ftp" => "download the file, and give its path",
        _ => "use a folder on a disk, which may be a mounted one, or s3://BUCKET/PATH",
    };
    let message = format!("{text} is a URL, and gradwell does not serve {scheme}:; {cure}");
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// Like `Path::join`, with a remote path counting as absolute.
pub fn join(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    if is_remote(path) {
        return path.to_owned();
    }
    let joined = base.join(path);
    if is_remote(&joined) {
        normalize(&joined)
    } else {
        joined
    }
}

pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    check_scheme(path)?;
    if is_remote(path) {
        Ok(normalize(path))
    } else {
        std::path::absolute(path)
    }
}

/// For a job file or a message to another process, which hold only text.
pub fn absolute_text(path: &Path) -> anyhow::Result<String> {
    let full = absolute(path).with_context(|| format!("bad path {}", path.display()))?;
    let text = full.to_str().map(str::to_owned);
    text.with_context(|| format!("{} is not UTF-8; rename it", full.display()))
}

/// S3 gives `.`, `..` and doubled slashes no meaning, so they are resolved here.
fn normalize(remote: &Path) -> PathBuf {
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
    let text = normalize(remote).to_string_lossy()[SCHEME.len()..].to_owned();
    let (bucket, key) = text.split_once('/').unwrap_or((&text, ""));
    (bucket.into(), key.into())
}
