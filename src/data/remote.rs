//! Finds files on S3, by the rules that `files` has for a disk.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::files::{self, Found, MAX_FILES, has_hidden_part, split_glob};
use crate::pictures::has_picture_extension;
use crate::storage::{join, list_remote};

/// The object that has exactly this name, if there is one.
pub(super) fn file_at(place: &Path) -> Result<Option<Found>> {
    // The scheme and the bucket are two components.
    if place.components().count() <= 2 {
        return Ok(None);
    }
    let name = place
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    match files::size(place) {
        // Some tools mark a folder with an empty object.
        Ok(0) => Ok(None),
        Ok(size) => Ok(Some(Found::file(place.to_owned(), name, size))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", place.display())),
    }
}

/// The objects in a folder, or those that a glob matches, itself or by one of their folders.
pub(super) fn list(place: &Path) -> Result<Vec<Found>> {
    let (base, rest) = split_glob(place).unwrap_or((place.to_owned(), "*".into()));
    let pattern = glob::Pattern::new(&rest.to_string_lossy())
        .with_context(|| format!("{} is not a valid glob", rest.display()))?;
    let options = glob::MatchOptions {
        require_literal_separator: true,
        ..glob::MatchOptions::new()
    };
    let mut entries =
        list_remote(&base).with_context(|| format!("cannot list {}", base.display()))?;
    entries.retain(|entry| {
        let name = Path::new(&entry.name);
        let mut places = name
            .ancestors()
            .filter(|place| !place.as_os_str().is_empty());
        (entry.size > 0 || has_picture_extension(&entry.name))
            && (has_hidden_part(&rest) || !has_hidden_part(name))
            && places.any(|place| pattern.matches_path_with(place, options))
    });
    ensure!(
        entries.len() <= MAX_FILES,
        "{} has more than {MAX_FILES} files; split the data, or join files",
        base.display()
    );
    Ok(entries
        .into_iter()
        .map(|entry| Found::file(join(&base, &entry.name), entry.name, entry.size))
        .collect())
}

/// Where the file `name` lies, if `place` has it.
pub(super) fn locate(place: &Path, name: &str) -> Result<Option<PathBuf>> {
    let base = split_glob(place).map_or(place.to_owned(), |(base, _)| base);
    let itself = if place.ends_with(name) {
        file_at(place)?
    } else {
        None
    };
    let found = if itself.is_some() {
        itself
    } else {
        file_at(&join(&base, name))?
    };
    Ok(found.map(|file| file.path))
}
