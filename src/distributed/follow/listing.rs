//! What a worker sees under `data.train`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Measures;
use crate::distributed::protocol::ListedFile;

/// A file as every machine knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileKey {
    /// Which of `data.train`'s paths leads to it.
    pub entry: u32,
    /// Its path below that one.
    pub name: Arc<str>,
}

/// A file that is written to gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// In nanoseconds since 1970.
    pub modified: u64,
    /// A process holds it open for writing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_open: bool,
}

pub fn listed_file(file: &FileKey, stamp: Stamp) -> ListedFile {
    ListedFile {
        entry: file.entry,
        name: file.name.to_string(),
        size: stamp.size,
        modified: stamp.modified,
    }
}

/// The files, or how they differ from an earlier listing's.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub digest: u64,
    /// `None`: `changed` has all files.
    pub gone: Option<Vec<FileKey>>,
    pub changed: Vec<(FileKey, Stamp)>,
    /// For each of `data.train`'s paths: the folder in which its names start, and whether it was seen.
    pub folders: Vec<(String, bool)>,
    pub problems: Vec<String>,
    /// The files and folders that could not be looked at.
    pub unread: Vec<FileKey>,
    /// A path could not be listed, though it may have files.
    pub has_failed: bool,
    /// The worker's time, in the unit of a stamp.
    pub now: u64,
}

/// What a `Watch` gives.
#[derive(Serialize, Deserialize)]
pub struct Findings {
    /// For each file that it names: its survey, or why it is bad.
    pub surveyed: Vec<Result<Surveyed, String>>,
    /// Made after those, so it shows a file that changed meanwhile.
    pub listing: Listing,
}

#[derive(Serialize, Deserialize)]
pub struct Surveyed {
    pub measures: Measures,
    /// As JSON, for the workers.
    pub survey: String,
}

/// The listings so far, added up.
#[derive(Default)]
pub struct Folder {
    pub files: BTreeMap<FileKey, Stamp>,
    /// Without its files.
    pub latest: Listing,
}

impl Folder {
    /// Gives the files that are new, changed or gone.
    pub fn update(&mut self, mut listing: Listing) -> Vec<FileKey> {
        let changed = BTreeMap::from_iter(std::mem::take(&mut listing.changed));
        let mut touched = listing.gone.take().unwrap_or_else(|| {
            let others = self.files.keys().filter(|file| !changed.contains_key(file));
            others.cloned().collect()
        });
        touched.retain(|file| self.files.remove(file).is_some());
        for (file, stamp) in changed {
            if self.files.insert(file.clone(), stamp) != Some(stamp) {
                touched.push(file);
            }
        }
        self.latest = listing;
        touched
    }

    /// Whether the file would be listed if it existed: others under its path are, and its folder can be read.
    pub fn would_show(&self, file: &FileKey) -> bool {
        let hides =
            |it: &FileKey| it.entry == file.entry && Path::new(&*file.name).starts_with(&*it.name);
        if self.latest.unread.iter().any(hides) {
            return false;
        }
        let first = FileKey {
            entry: file.entry,
            name: "".into(),
        };
        (self.files.range(first..).next()).is_some_and(|(other, _)| other.entry == file.entry)
    }

    pub fn path(&self, file: &FileKey) -> String {
        match self.latest.folders.get(file.entry as usize) {
            Some((folder, _)) => format!("{}/{}", folder.trim_end_matches('/'), file.name),
            None => file.name.to_string(),
        }
    }
}
