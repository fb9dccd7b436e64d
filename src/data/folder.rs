//! Folders of pictures. Each class folder counts as one file, whose rows are its pictures.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::files::{self, Found};
use super::record::{Place, Record};
use super::spelling::compose;
use crate::pictures::has_picture_extension;

/// The column in which `predict` names each picture of a folder.
pub const PATH_COLUMN: &str = "path";

/// The pictures at `place`, each with its name below it, unless they are under a quarter of
/// the files. Each may come with a sidecar file or two.
pub fn pictures_at(place: &Path) -> Result<Vec<(String, PathBuf)>> {
    let found = files::find(place)?;
    let files = found.len();
    let pictures = found
        .into_iter()
        .filter(|file| has_picture_extension(&file.name));
    let pictures = Vec::from_iter(pictures.map(|file| (file.name, file.path)));
    Ok(if 4 * pictures.len() >= files {
        pictures
    } else {
        Vec::new()
    })
}

/// Gathers the pictures by class folder, or all as one without `by_class`, and drops other files.
/// Where there is no picture, the files are tables of paths, and stay as they are.
pub(super) fn gather(mut found: Vec<Found>, by_class: bool) -> Vec<Found> {
    if !found.iter().any(|file| has_picture_extension(&file.name)) {
        return found;
    }
    found.retain(|file| has_picture_extension(&file.name));
    let mut classes: BTreeMap<String, Vec<Found>> = BTreeMap::new();
    for file in found {
        let class = file
            .name
            .split_once('/')
            .filter(|_| by_class)
            .map_or("", |(class, _)| class);
        classes.entry(class.into()).or_default().push(file);
    }
    if by_class && let Some(strays) = classes.remove("") {
        tracing::warn!(
            "{} picture(s) have no class, since they are in no class folder, such as {}",
            strays.len(),
            strays[0].path.display()
        );
    }
    classes
        .into_iter()
        .map(|(name, pictures)| class_folder(name, pictures))
        .collect()
}

/// `pictures` has at least one, named from the folder above the class folder.
pub(super) fn class_folder(name: String, pictures: Vec<Found>) -> Found {
    let below = Path::new(&pictures[0].name).components().count() - usize::from(!name.is_empty());
    Found {
        path: pictures[0]
            .path
            .ancestors()
            .nth(below)
            .unwrap_or(Path::new(""))
            .to_owned(),
        name,
        size: pictures.iter().map(|picture| picture.size).sum(),
        pictures: Some(pictures.into()),
    }
}

/// Yields each picture's name and class, or else its path.
pub(super) struct FolderReader {
    pictures: Arc<[Found]>,
    class: Option<String>,
    width: usize,
    done: usize,
}

impl FolderReader {
    /// Also returns the names of the fields.
    pub fn new(
        folder: &Found,
        pictures: Arc<[Found]>,
        column: &str,
        label: Option<&str>,
    ) -> (Self, Vec<String>) {
        let mut columns = vec![column.to_owned(), label.unwrap_or(PATH_COLUMN).to_owned()];
        columns.dedup();
        let class = label.map(|_| compose(folder.name.trim_ascii().into()).into_owned());
        (
            Self {
                pictures,
                class,
                width: columns.len(),
                done: 0,
            },
            columns,
        )
    }

    /// That of the latest record.
    pub fn path(&self) -> &Path {
        &self.pictures[self.done.saturating_sub(1)].path
    }

    pub fn read(&mut self, record: &mut Record) -> bool {
        let Some(picture) = self.pictures.get(self.done) else {
            return false;
        };
        self.done += 1;
        record.place = Place {
            offset: 0,
            line: self.done as u64,
        };
        match &self.class {
            Some(class) => record.set_fields([&picture.name, class].into_iter()),
            None => record.set_fields(std::iter::repeat_n(
                picture.path.to_string_lossy(),
                self.width,
            )),
        }
        true
    }
}
