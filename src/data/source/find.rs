//! Finds the files that a job's paths, folders and globs stand for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::class_folders::{class_folder, group_by_class, is_image_of, warn_of_passed_over};
use super::file::{DataFile, FileName, Split, file_size};
use super::idx_labels::is_idx_labels;
use super::local::Found;
use super::pattern::{has_image_extension, split_glob};
use super::remote;
use super::spec::{data_of, reads_idx};
use super::table_formats::refuse_versioned_table;
use crate::job::{DataRoot, FeatureSpec, Job};
use crate::storage::{is_remote, join};

const MAX_TABLES: usize = 100_000;

/// What a new job reads: the training files and then the evaluation files, each in a fixed order.
pub fn list_files(job: &Job, root: impl Into<DataRoot>) -> Result<Vec<FileName>> {
    let files = find_all(job, &root.into(), find_files)?;
    Ok(files.into_iter().map(|(name, _)| name).collect())
}

/// What the paths of a surveyed job lead to now. Its survey says which of that it reads.
pub fn list_again(job: &Job, root: &DataRoot) -> Result<Vec<(FileName, DataFile)>> {
    find_all(job, root, files_at)
}

type Finder = fn(&Path) -> Result<Vec<DataFile>>;

fn find_all(job: &Job, root: &DataRoot, find: Finder) -> Result<Vec<(FileName, DataFile)>> {
    let Some(data) = &job.data else {
        return Ok(Vec::new());
    };
    let mut files = Vec::new();
    for split in Split::ALL {
        let mut seen = BTreeSet::new();
        for (entry, pattern) in split.patterns(data).iter().enumerate() {
            let found = find_under(job, root, pattern, find).with_context(|| split.to_string())?;
            for file in found {
                let (path, name, size) = (&file.path, file.name.clone(), file.size);
                let shown = path.display();
                ensure!(
                    is_remote(path) || file.images.is_some() || path.is_file(),
                    "{split}: {shown} is a pipe or a device, which cannot be read twice; save it to a file"
                );
                let real = if is_remote(path) {
                    Ok(path.clone())
                } else {
                    path.canonicalize()
                };
                ensure!(
                    seen.insert(real.with_context(|| shown.to_string())?),
                    "{split} reaches {shown} twice, so its rows would count twice; list it once"
                );
                let name = FileName {
                    split,
                    entry,
                    number: seen.len() - 1,
                    name,
                    size,
                    modified: None,
                };
                files.push((name, file));
            }
        }
    }
    Ok(files)
}

/// Where a listed file lies on this machine, without listing its neighbours again.
pub fn locate_file(job: &Job, root: &DataRoot, file: &FileName) -> Result<DataFile> {
    let FileName { split, name, .. } = file;
    let pattern = split.patterns(data_of(job)?).get(file.entry);
    let pattern = pattern.with_context(|| format!("{split} does not list {name}"))?;
    for place in root.places(pattern) {
        if let Some(feature) = job.image_feature()
            && let Some(folder) = class_folder_at(&place, name, feature)?
        {
            return Ok(folder);
        }
        let path = match place.metadata() {
            _ if is_remote(&place) => remote::locate(&place, name)?,
            Ok(about) if about.is_dir() => Some(place.join(name)),
            Ok(_) => Some(place),
            Err(_) => split_glob(&place).map(|(base, _)| base.join(name)),
        };
        if let Some(path) = path.filter(|path| is_remote(path) || path.is_file()) {
            let size =
                file_size(&path).with_context(|| format!("cannot read {}", path.display()))?;
            return Ok(DataFile::file(path, name.clone(), size));
        }
    }
    bail!(
        "{split}: cannot find {name} at {}; copy it there, or say where it is with --data_root",
        join(&root.folder, pattern).display()
    )
}

/// The class folder `name`, with the images that `place` takes from it. Images without labels are
/// all in one, which has no name.
fn class_folder_at(place: &Path, name: &str, feature: &FeatureSpec) -> Result<Option<DataFile>> {
    let is_glob = split_glob(place).is_some();
    let prefix = if name.is_empty() {
        String::new()
    } else {
        format!("{name}/")
    };
    let folder = (!is_glob && !name.is_empty()).then(|| join(place, name));
    let mut images = find_files(folder.as_deref().unwrap_or(place))?;
    for file in images.iter_mut().filter(|_| !is_glob) {
        file.name.insert_str(0, &prefix);
    }
    images.retain(|file| file.name.starts_with(&prefix) && is_image_of(feature, file));
    Ok((!images.is_empty()).then(|| class_folder(name.into(), images)))
}

fn find_under(job: &Job, root: &DataRoot, pattern: &str, find: Finder) -> Result<Vec<DataFile>> {
    let written = join(&root.folder, pattern);
    for place in root.places(pattern) {
        let found = read_by(job, &place, find(&place)?, true)?;
        if !found.is_empty() {
            if place != written {
                let (written, place) = (written.display(), place.display());
                tracing::info!("{written} is not there; reading {place}");
            }
            return Ok(found);
        }
    }
    let mut problem = nothing_at(&written);
    if root.is_explicit {
        problem += &format!(", nor is there a match under {}", root.folder.display());
    }
    bail!("{problem}; check the path, or say where the data is with --data_root")
}

pub fn nothing_at(place: &Path) -> String {
    let shown = place.display();
    match place.metadata() {
        Ok(_) => format!("the folder {shown} has no data files"),
        Err(_) if split_glob(place).is_some() => format!("no file matches {shown}"),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            format!("{shown} does not exist")
        }
        Err(error) => format!("{shown} cannot be reached ({error})"),
    }
}

/// What the job reads at `place`.
pub fn find_data_files(job: &Job, place: &Path, with_labels: bool) -> Result<Vec<DataFile>> {
    read_by(job, place, find_files(place)?, with_labels)
}

fn read_by(
    job: &Job,
    place: &Path,
    mut found: Vec<DataFile>,
    with_labels: bool,
) -> Result<Vec<DataFile>> {
    if let Some(feature) = job.image_feature().filter(|_| !found.is_empty()) {
        let has_label = job.data.as_ref().is_some_and(|data| data.label.is_some());
        found = group_by_class(found, feature, with_labels && has_label);
        ensure!(
            !found.is_empty(),
            "{} has no class folders; put each class's images in a folder of its own, or name a table of paths and labels",
            place.display()
        );
    } else if reads_idx(job) && !found.iter().any(|file| file.path == place) {
        found.retain(|file| !is_idx_labels(&file.path));
    }
    ensure!(
        found.len() <= MAX_TABLES,
        "{} has more than {MAX_TABLES} files; join them into fewer",
        place.display()
    );
    Ok(found)
}

/// The file, the folder's files or the glob's matches at `place`, sorted by name.
pub fn find_files(place: &Path) -> Result<Vec<DataFile>> {
    let found = files_at(place)?;
    refuse_versioned_table(place, &found)?;
    Ok(found)
}

fn files_at(place: &Path) -> Result<Vec<DataFile>> {
    let Found { files, errors } = readable_files_at(place)?;
    errors
        .into_iter()
        .next()
        .map_or(Ok(files), |(_, error)| Err(error))
}

pub(super) fn readable_files_at(place: &Path) -> Result<Found> {
    let mut found = Found::default();
    match (place.metadata(), split_glob(place)) {
        _ if is_remote(place) => match remote::file_at(place)? {
            Some(file) => found.files.push(file),
            None => found.files = remote::list(place)?,
        },
        (Ok(about), _) if about.is_dir() => found.walk(place, place, 0)?,
        (Ok(_), _) => found.walk(place.parent().unwrap_or(place), place, 0)?,
        (Err(_), Some((base, rest))) => found.expand(&base, &rest)?,
        (Err(_), None) => {}
    }
    found.files.sort_by(|a, b| a.name.cmp(&b.name));
    // `**` matches a folder and also the files in it.
    found.files.dedup_by(|a, b| a.name == b.name);
    Ok(found)
}

/// The images at `place`, each with its name below it. Where they are under a quarter of the files,
/// which leaves room for sidecar files, they are not the data if it `may_be_tables`.
pub fn images_at(place: &Path, may_be_tables: bool) -> Result<Vec<(String, PathBuf)>> {
    let found = find_files(place)?.into_iter();
    let (images, others): (Vec<_>, _) = found.partition(|file| has_image_extension(&file.name));
    if images.is_empty() || (may_be_tables && 3 * images.len() < others.len()) {
        return Ok(Vec::new());
    }
    warn_of_passed_over(&images, &others, true);
    Ok(Vec::from_iter(
        images.into_iter().map(|file| (file.name, file.path)),
    ))
}
