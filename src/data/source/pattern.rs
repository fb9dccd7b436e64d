//! Which names a folder or a glob takes in, on a disk and on S3 alike.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::job::ImageFormat;
use crate::storage::{is_remote, join};

/// In one folder or glob, images included.
const MAX_FILES: usize = 5_000_000;

pub fn check_file_count(base: &Path, count: usize) -> Result<()> {
    ensure!(
        count <= MAX_FILES,
        "{} has more than {MAX_FILES} files; split the data, or join files",
        base.display()
    );
    Ok(())
}

/// The format that a file's name ends like, in any letter case.
pub fn image_format_of(name: &str) -> Option<ImageFormat> {
    let name = name.to_ascii_lowercase();
    Some(match name.rsplit_once('.')? {
        (_, "jpg" | "jpeg" | "jpe" | "jfif") => ImageFormat::Jpeg,
        (_, "png") => ImageFormat::Png,
        (_, "webp") => ImageFormat::Webp,
        (_, "bmp") => ImageFormat::Bmp,
        (_, "tif" | "tiff") => ImageFormat::Tiff,
        (_, "gif") => ImageFormat::Gif,
        (_, "npy") => ImageFormat::Npy,
        (_, "nii") => ImageFormat::Nifti,
        (stem, "gz") if stem.ends_with(".nii") => ImageFormat::Nifti,
        _ => return None,
    })
}

pub fn has_image_extension(name: &str) -> bool {
    image_format_of(name).is_some()
}

/// Cuts a glob before its first wildcard. A folder that exists is no wildcard, whatever its name.
pub fn split_glob(place: &Path) -> Option<(PathBuf, PathBuf)> {
    let mut base = PathBuf::new();
    for part in place.components() {
        let is_wild = part.as_os_str().to_string_lossy().contains(['*', '?', '[']);
        if is_wild && !base.join(part).exists() {
            let rest = place.strip_prefix(&base).ok()?.to_owned();
            if is_remote(place) {
                // Its components have lost a slash.
                base = place.ancestors().nth(rest.components().count())?.to_owned();
            }
            return Some((base, rest));
        }
        base.push(part);
    }
    None
}

/// Hidden files, those that Windows and Excel leave, and the markers and work folders that Spark and Hadoop leave, such as `_SUCCESS`.
pub fn has_hidden_part(path: &Path) -> bool {
    path.components().any(|part| match part {
        Component::Normal(name) => {
            // `_day=1` is a partition, and cameras name photos like `_DSC0001.JPG`.
            let is_marker = name.as_encoded_bytes().starts_with(b"_")
                && !name.as_encoded_bytes().contains(&b'=')
                && !has_image_extension(&name.to_string_lossy());
            is_marker
                || matches!(name.as_encoded_bytes(), [b'.', ..] | [b'~', b'$', ..])
                || ["Thumbs.db", "desktop.ini"]
                    .iter()
                    .any(|litter| name == *litter)
        }
        _ => false,
    })
}

/// A class may be called `_other`, so its images must not vanish unsaid. `hidden` are named from `base`.
pub fn warn_of_hidden_images(base: &Path, hidden: impl IntoIterator<Item = PathBuf>) {
    let is_litter = |part: &OsStr| part == "__MACOSX" || part.as_encoded_bytes().starts_with(b".");
    let mut images = hidden
        .into_iter()
        .filter(|name| has_image_extension(&name.to_string_lossy()) && !name.iter().any(is_litter));
    if let Some(first) = images.next() {
        warn_once(format!(
            "passing over {} image(s) in a folder whose name starts with _, such as {}; rename it to use them",
            1 + images.count(),
            join(base, first).display()
        ));
    }
}

/// A process lists its folders several times, and says each thing once.
pub fn warn_once(warning: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(warning.clone()) {
        tracing::warn!("{warning}");
    }
}

/// What comes before any wildcard.
pub fn fixed_part(place: &Path) -> PathBuf {
    split_glob(place).map_or(place.to_owned(), |(base, _)| base)
}
