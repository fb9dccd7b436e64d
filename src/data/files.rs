//! Finds the files that a job's paths, folders and globs stand for.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::gallery::picture_feature;
use super::{data_of, folder, idx, remote};
use crate::job::{DataSpec, Job};
use crate::pictures::has_picture_extension;
use crate::storage::{Input, is_remote, join};

const MAX_TABLES: usize = 100_000;
/// In one folder or glob, pictures included.
pub(super) const MAX_FILES: usize = 5_000_000;
/// Deeper folders are taken for a loop of links.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    Train,
    Eval,
}

impl Split {
    pub(super) const ALL: [Split; 2] = [Split::Train, Split::Eval];

    pub(super) fn patterns(self, data: &DataSpec) -> &[String] {
        match self {
            Self::Train => &data.train,
            Self::Eval => &data.eval,
        }
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Train => "data.train",
            Self::Eval => "data.eval",
        })
    }
}

/// A file as every machine knows it, wherever its copy lies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileName {
    pub split: Split,
    /// Which of the split's paths found it.
    pub entry: usize,
    /// Its position among the split's files.
    #[serde(default)]
    pub number: usize,
    /// Its path below that folder, or below the fixed part of that glob.
    pub name: String,
    pub size: u64,
}

/// A file as this machine reaches it.
pub(super) struct Found {
    pub path: PathBuf,
    pub name: String,
    pub size: u64,
    /// What it holds, if it is a folder of pictures.
    pub pictures: Option<Arc<[Found]>>,
}

impl Found {
    pub fn file(path: PathBuf, name: String, size: u64) -> Self {
        Self {
            path,
            name,
            size,
            pictures: None,
        }
    }
}

/// The training files and then the evaluation files, each in a fixed order.
pub fn list_files(job: &Job, root: &Path) -> Result<Vec<FileName>> {
    let files = find_all(job, root)?;
    Ok(files.into_iter().map(|(name, _)| name).collect())
}

pub(super) fn find_all(job: &Job, root: &Path) -> Result<Vec<(FileName, Found)>> {
    let Some(data) = &job.data else {
        return Ok(Vec::new());
    };
    let mut files = Vec::new();
    for split in Split::ALL {
        let mut seen = BTreeSet::new();
        for (entry, pattern) in split.patterns(data).iter().enumerate() {
            let found = find_under(job, root, pattern).with_context(|| split.to_string())?;
            for file in found {
                let (path, name, size) = (&file.path, file.name.clone(), file.size);
                let shown = path.display();
                ensure!(
                    is_remote(path) || file.pictures.is_some() || path.is_file(),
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
                files.push((
                    FileName {
                        split,
                        entry,
                        number: seen.len() - 1,
                        name,
                        size,
                    },
                    file,
                ));
            }
        }
    }
    Ok(files)
}

pub(super) fn open(path: &Path) -> Result<Input> {
    Input::open(path).context("cannot open it")
}

pub(super) fn size(path: &Path) -> io::Result<u64> {
    Input::open(path).map(|input| input.size())
}

/// Where a listed file lies on this machine, without listing its neighbours again.
pub(super) fn locate(job: &Job, root: &Path, file: &FileName) -> Result<Found> {
    let FileName { split, name, .. } = file;
    let pattern = split.patterns(data_of(job)?).get(file.entry);
    let pattern = pattern.with_context(|| format!("{split} does not list {name}"))?;
    for place in places(root, pattern) {
        if picture_feature(job).is_some()
            && let Some(folder) = class_at(&place, name)?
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
            let size = size(&path).with_context(|| format!("cannot read {}", path.display()))?;
            return Ok(Found::file(path, name.clone(), size));
        }
    }
    bail!(
        "{split}: cannot find {name} at {}; copy it there, or say where it is with --data_root",
        join(root, pattern).display()
    )
}

/// The class folder `name`, with the pictures that `place` takes from it.
fn class_at(place: &Path, name: &str) -> Result<Option<Found>> {
    let (is_glob, prefix) = (split_glob(place).is_some(), format!("{name}/"));
    let mut pictures = find(&if is_glob {
        place.to_owned()
    } else {
        join(place, name)
    })?;
    if !is_glob {
        pictures
            .iter_mut()
            .for_each(|file| file.name.insert_str(0, &prefix));
    }
    pictures.retain(|file| file.name.starts_with(&prefix) && has_picture_extension(&file.name));
    Ok((!pictures.is_empty()).then(|| folder::class_folder(name.into(), pictures)))
}

/// The path as written, then what is left under the root as its leading folders are dropped.
/// So a root may mirror the job's tree or hold just the files.
fn places<'a>(root: &'a Path, pattern: &'a str) -> impl Iterator<Item = PathBuf> + 'a {
    let parts: Vec<Component> = Path::new(pattern).components().collect();
    let shorter = (1..parts.len()).filter_map(move |dropped| {
        let rest = &parts[dropped..];
        matches!(rest[0], Component::Normal(_)).then(|| join(root, PathBuf::from_iter(rest)))
    });
    std::iter::once(join(root, pattern)).chain(shorter)
}

fn find_under(job: &Job, root: &Path, pattern: &str) -> Result<Vec<Found>> {
    let written = join(root, pattern);
    for place in places(root, pattern) {
        let found = find_for(job, &place, true)?;
        if !found.is_empty() {
            if place != written {
                tracing::info!(
                    "{} is not there; reading {}",
                    written.display(),
                    place.display()
                );
            }
            return Ok(found);
        }
    }
    bail!(
        "{}, nor is there a match under {}; check the path, or say where the data is with --data_root",
        nothing_at(&written),
        root.display()
    )
}

pub(super) fn nothing_at(place: &Path) -> String {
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
pub(super) fn find_for(job: &Job, place: &Path, with_labels: bool) -> Result<Vec<Found>> {
    let mut found = find(place)?;
    if picture_feature(job).is_some() && !found.is_empty() {
        found = folder::gather(found, with_labels);
        ensure!(
            !found.is_empty(),
            "{} has no class folders; put each class's pictures in a folder of its own, or name a table of paths and labels",
            place.display()
        );
    } else if idx::applies(job) && !found.iter().any(|file| file.path == place) {
        found.retain(|file| !idx::is_labels_file(&file.path));
    }
    ensure!(
        found.len() <= MAX_TABLES,
        "{} has more than {MAX_TABLES} files; join them into fewer",
        place.display()
    );
    Ok(found)
}

/// The file, the folder's files or the glob's matches at `place`, sorted by name.
pub(super) fn find(place: &Path) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    match (place.metadata(), split_glob(place)) {
        _ if is_remote(place) => match remote::file_at(place)? {
            Some(file) => return Ok(vec![file]),
            None => found = remote::list(place)?,
        },
        (Ok(about), _) if about.is_dir() => walk(place, place, 0, &mut found)?,
        (Ok(_), _) => {
            walk(place.parent().unwrap_or(place), place, 0, &mut found)?;
            return Ok(found);
        }
        (Err(_), Some((base, rest))) => expand(&base, &rest, &mut found)?,
        (Err(_), None) => {}
    }

    found.sort_by(|a, b| a.name.cmp(&b.name));
    // `**` matches a folder and also the files in it.
    found.dedup_by(|a, b| a.name == b.name);
    Ok(found)
}

/// Cuts a glob before its first wildcard. A folder that exists is no wildcard, whatever its name.
pub(super) fn split_glob(place: &Path) -> Option<(PathBuf, PathBuf)> {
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

fn expand(base: &Path, rest: &Path, found: &mut Vec<Found>) -> Result<()> {
    let base = std::path::absolute(Path::new(".").join(base))?;
    let fixed = glob::Pattern::escape(&base.to_string_lossy());
    let pattern = Path::new(&fixed).join(rest);
    let matches = glob::glob(&pattern.to_string_lossy())
        .with_context(|| format!("{} is not a valid glob", rest.display()))?;
    let wants_hidden = has_hidden_part(rest);
    for path in matches {
        let path = path?;
        if wants_hidden || !has_hidden_part(path.strip_prefix(&base)?) {
            walk(&base, &path, 0, found)?;
        }
    }
    Ok(())
}

/// Hidden files, those that Windows and Excel leave, and the markers and work folders that Spark and Hadoop leave, such as `_SUCCESS`.
pub(super) fn has_hidden_part(path: &Path) -> bool {
    path.components().any(|part| match part {
        Component::Normal(name) => {
            // Cameras name photos like `_DSC0001.JPG`.
            let is_marker = name.as_encoded_bytes().starts_with(b"_")
                && !has_picture_extension(&name.to_string_lossy());
            is_marker
                || matches!(name.as_encoded_bytes(), [b'.', ..] | [b'~', b'$', ..])
                || ["Thumbs.db", "desktop.ini"]
                    .iter()
                    .any(|litter| name == *litter)
        }
        _ => false,
    })
}

fn walk(base: &Path, path: &Path, depth: usize, found: &mut Vec<Found>) -> Result<()> {
    let shown = path.display();
    let unreadable = || format!("cannot read {shown}");
    // A link to a picture that is gone becomes a bad row.
    let as_link = |error| match has_picture_extension(&path.to_string_lossy()) {
        true => path.symlink_metadata(),
        false => Err(error),
    };
    let about = path.metadata().or_else(as_link).with_context(unreadable)?;
    if about.is_dir() {
        ensure!(
            depth < MAX_DEPTH,
            "{shown} is more than {MAX_DEPTH} folders deep; look for a link to a parent folder"
        );
        for entry in path.read_dir().with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            if !has_hidden_part(Path::new(&entry.file_name())) {
                walk(base, &entry.path(), depth + 1, found)?;
            }
        }
        return Ok(());
    }
    ensure!(
        found.len() < MAX_FILES,
        "{} has more than {MAX_FILES} files; split the data, or join files",
        base.display()
    );
    let name = path.strip_prefix(base)?.to_str();
    let name = name.with_context(|| format!("the name of {shown} is not UTF-8; rename it"))?;
    found.push(Found::file(path.to_owned(), name.to_owned(), about.len()));
    Ok(())
}
