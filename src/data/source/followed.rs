//! Lists the paths of a job with `data.follow`, again and again. One that has nothing yet, or a file
//! that cannot be read, is no error here.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use xxhash_rust::xxh3::Xxh3;

use super::file::{DataFile, nanos_since_1970};
use super::find::{nothing_at, readable_files_at};
use super::pattern::{fixed_part, has_image_extension};
use super::spec::data_of;
use super::table_formats::refuse_versioned_table;
use crate::distributed::checkpoint::model_dir_of_claim;
use crate::distributed::follow::{FileKey, History, Listing, Stamp};
use crate::job::{DataRoot, Job};
use crate::storage::{is_remote, open_for_writing};

/// What browsers, editors, Flink, Hadoop and others add to a name until the file is whole.
const UNFINISHED: [&str; 10] = [
    ".tmp",
    ".temp",
    ".part",
    ".partial",
    ".filepart",
    ".crdownload",
    ".download",
    ".inprogress",
    "._copying_",
    "~",
];

/// Of each path, in one listing.
const MAX_PROBLEMS: usize = 100;

#[derive(Default)]
pub struct Lister {
    /// A file under one of these would not be trained, so it is listed under another if it has one.
    pub reused_names: Vec<String>,
    digest: u64,
    files: BTreeMap<FileKey, Stamp>,
    /// The paths whose files are known not to be a versioned table's.
    plain: BTreeSet<usize>,
}

impl Lister {
    pub fn after(history: &History) -> Self {
        Self {
            reused_names: history.reused_names(),
            ..Self::default()
        }
    }

    /// Gives only the changes if `since` is the digest of its last listing.
    pub fn list(&mut self, job: &Job, root: &DataRoot, since: u64) -> Result<Listing> {
        let (mut listing, mut distinct) = (Listing::default(), BTreeMap::new());
        for (entry, pattern) in data_of(job)?.train.iter().enumerate() {
            let place = place_of(root, pattern);
            let files = data_files(job, &place, &mut listing);
            if !files.is_empty() && !self.plain.contains(&entry) {
                refuse_versioned_table(&place, &files)?;
                self.plain.insert(entry);
            }
            for file in files {
                let real = (file.path.canonicalize()).unwrap_or_else(|_| file.path.clone());
                // A link such as `latest.csv` must not bring a file's rows a second time.
                let is_link = !real.ends_with(&file.name)
                    || file.path.is_symlink()
                    || self.reused_names.contains(&file.name);
                let identity = match real.metadata() {
                    Ok(about) if about.nlink() > 1 => Ok((about.dev(), about.ino())),
                    _ => Err(real.clone()),
                };
                let kept = distinct.get(&identity);
                if kept.is_none_or(|&(_, _, _, was_link)| was_link && !is_link) {
                    distinct.insert(identity, (real, entry as u32, file, is_link));
                }
            }
        }
        let (mut files, mut writers) = (BTreeMap::new(), None);
        for (real, entry, file, _) in distinct.into_values() {
            let name = file.name.into();
            let key = FileKey { entry, name };
            let mut stamp = Stamp {
                size: file.size,
                modified: file.modified,
                is_open: false,
            };
            if self.files.get(&key) != Some(&stamp) && !is_remote(&real) {
                stamp.is_open = writers.get_or_insert_with(open_for_writing).contains(&real);
            }
            files.insert(key, stamp);
        }
        let earlier = std::mem::replace(&mut self.files, files);
        let earlier = (since == self.digest).then_some(earlier);
        let is_news = |(file, stamp): &(&FileKey, &Stamp)| {
            (earlier.as_ref()).is_none_or(|earlier| earlier.get(file) != Some(stamp))
        };
        let changed = self.files.iter().filter(is_news);
        listing.changed = Vec::from_iter(changed.map(|(file, stamp)| (file.clone(), *stamp)));
        let is_gone = |file: &FileKey| !self.files.contains_key(file);
        listing.gone = earlier.map(|earlier| earlier.into_keys().filter(is_gone).collect());
        let mut hasher = Xxh3::new();
        self.files.hash(&mut hasher);
        self.digest = hasher.digest();
        (listing.digest, listing.now) = (self.digest, nanos_since_1970(SystemTime::now()));
        Ok(listing)
    }
}

/// The choice must not change when a folder is emptied, so it goes by the folders that exist. A
/// glob keeps at least one of its own, or it would match what merely lies in `--data_root`.
fn place_of(root: &DataRoot, pattern: &str) -> PathBuf {
    let mut places = root.places(pattern);
    let exists = |place: &PathBuf| match is_remote(place) {
        true => readable_files_at(place).is_ok_and(|found| !found.files.is_empty()),
        false => fixed_part(place).exists(),
    };
    let written = places.remove(0);
    places.retain(|place| fixed_part(place) != root.folder);
    match places.is_empty() || exists(&written) {
        true => written,
        false => places.into_iter().find(exists).unwrap_or(written),
    }
}

/// Also notes in `listing` the folder, and what is wrong.
fn data_files(job: &Job, place: &Path, listing: &mut Listing) -> Vec<DataFile> {
    let mut folder = Path::new(".").join(fixed_part(place));
    let mut is_seen = is_remote(place) || folder.exists();
    let mut found = readable_files_at(place).unwrap_or_else(|error| {
        listing.problems.push(format!("{error:#}"));
        (listing.has_failed, is_seen) = (true, false);
        Default::default()
    });
    if !is_seen && !listing.has_failed {
        listing.problems.push(nothing_at(&fixed_part(place)));
    }
    if is_remote(place) {
        folder = fixed_part(place);
    }
    if matches!(&found.files[..], [only] if only.path == place) {
        folder.pop();
    }
    let shown = std::path::absolute(&folder)
        .ok()
        .filter(|_| !is_remote(place));
    (listing.folders).push((shown.unwrap_or(folder).display().to_string(), is_seen));
    (listing.problems).extend(
        found
            .errors
            .iter()
            .take(MAX_PROBLEMS)
            .map(|(_, error)| format!("{error:#}")),
    );
    let entry = listing.folders.len() as u32 - 1;
    let unread = found.errors.iter().map(|(name, _)| FileKey {
        entry,
        name: name.as_str().into(),
    });
    listing.unread.extend(unread);

    // A job's own records would be set aside, which writes more of them.
    let names = found.files.iter().map(|file| &file.name);
    let model_dirs = names.filter_map(|name| Some(model_dir_of_claim(name)?.to_owned()));
    let model_dirs = BTreeSet::from_iter(model_dirs);
    found.files.retain(|file| {
        let name = file.name.to_ascii_lowercase();
        !UNFINISHED.iter().any(|ending| name.ends_with(ending))
            && !name.contains(".tmp.")
            && !name.contains(".tmp/")
            && !model_dirs.iter().any(|dir| file.name.starts_with(dir))
    });
    if job.image_feature().is_some() && !found.files.is_empty() {
        found.files.retain(|file| !has_image_extension(&file.name));
        if found.files.is_empty() {
            listing.problems.push(format!(
                "{} has images but no table; data.follow takes tables of paths and labels, and no class folders",
                place.display()
            ));
        }
    }
    found.files
}
