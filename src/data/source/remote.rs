//! Finds files on S3, by the rules that `local` has for a disk.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::file::{DataFile, file_size};
use super::pattern::{
    check_file_count, fixed_part, has_hidden_part, has_image_extension, split_glob,
    warn_of_hidden_images,
};
use crate::storage::{join, list_remote};

/// The object that has exactly this name, if there is one.
pub fn file_at(place: &Path) -> Result<Option<DataFile>> {
    // The scheme and the bucket are two components.
    if place.components().count() <= 2 {
        return Ok(None);
    }
    let name = place.file_name().unwrap_or_default().to_string_lossy();
    match file_size(place) {
        // Some tools mark a folder with an empty object.
        Ok(0) => Ok(None),
        Ok(size) => Ok(Some(DataFile::file(place.into(), name.into(), size))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", place.display())),
    }
}

/// The objects in a folder, or those that a glob matches, itself or by one of their folders.
pub fn list(place: &Path) -> Result<Vec<DataFile>> {
    let (base, rest) = split_glob(place).unwrap_or((place.to_owned(), "*".into()));
    let pattern = glob::Pattern::new(&rest.to_string_lossy())
        .with_context(|| format!("{} is not a valid glob", rest.display()))?;
    let options = glob::MatchOptions {
        require_literal_separator: true,
        ..glob::MatchOptions::new()
    };
    let mut entries =
        list_remote(&base).with_context(|| format!("cannot list {}", base.display()))?;
    entries.retain(|(entry, _)| {
        let name = Path::new(&entry.name);
        let mut places = name
            .ancestors()
            .filter(|place| !place.as_os_str().is_empty());
        (entry.size > 0 || has_image_extension(&entry.name))
            && places.any(|place| pattern.matches_path_with(place, options))
    });
    if !has_hidden_part(&rest) {
        let hidden = entries.extract_if(.., |(entry, _)| has_hidden_part(Path::new(&entry.name)));
        warn_of_hidden_images(
            &base,
            Vec::from_iter(hidden.map(|(entry, _)| entry.name.into())),
        );
    }
    check_file_count(&base, entries.len())?;
    Ok(entries
        .into_iter()
        .map(|(entry, time)| {
            DataFile::file(join(&base, &entry.name), entry.name, entry.size).modified_at(time)
        })
        .collect())
}

/// Where the file `name` lies, if `place` has it.
pub fn locate(place: &Path, name: &str) -> Result<Option<PathBuf>> {
    let base = fixed_part(place);
    if place.ends_with(name) && file_at(place)?.is_some() {
        return Ok(Some(place.to_owned()));
    }
    Ok(file_at(&join(&base, name))?.map(|file| file.path))
}
