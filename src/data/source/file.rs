//! One file of a job: the name that all machines share, and this machine's copy.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::distributed::protocol::ListedFile;
use crate::job::{DataSpec, TextEncoding};
use crate::storage::{Input, join};

pub const CHANGED_ADVICE: &str =
    "give every machine the same files, or train on the new data in another model_dir";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    Train,
    Eval,
}

impl Split {
    pub const ALL: [Split; 2] = [Split::Train, Split::Eval];

    pub fn patterns(self, data: &DataSpec) -> &[String] {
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
    /// Of a followed file, as its stamp has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<u64>,
}

impl From<&ListedFile> for FileName {
    fn from(file: &ListedFile) -> Self {
        Self {
            split: Split::Train,
            entry: file.entry as usize,
            number: 0,
            name: file.name.clone(),
            size: file.size,
            modified: Some(file.modified),
        }
    }
}

/// A file as this machine reaches it.
#[derive(Clone)]
pub struct DataFile {
    pub path: PathBuf,
    pub name: String,
    pub size: u64,
    /// In nanoseconds since 1970, if a listing has told.
    pub modified: u64,
    /// What it holds, if it is a folder of images.
    pub images: Option<Arc<[DataFile]>>,
    /// That of its text unless it is UTF-8, if a survey has told.
    pub encoding: Option<TextEncoding>,
    /// It is new to a job whose `data.decimal` was stated only for files that commas do not delimit.
    pub may_have_points: bool,
}

impl DataFile {
    pub fn file(path: PathBuf, name: String, size: u64) -> Self {
        Self {
            path,
            name,
            size,
            modified: 0,
            images: None,
            encoding: None,
            may_have_points: false,
        }
    }

    pub(super) fn modified_at(self, time: SystemTime) -> Self {
        let modified = nanos_since_1970(time);
        Self { modified, ..self }
    }
}

pub(super) fn nanos_since_1970(time: SystemTime) -> u64 {
    (time.duration_since(UNIX_EPOCH)).map_or(0, |since| since.as_nanos() as u64)
}

pub fn open_file(path: &Path) -> Result<Input> {
    Input::open(path).context("cannot open it")
}

pub fn file_size(path: &Path) -> io::Result<u64> {
    Input::open(path).map(|input| input.size())
}

/// Where an image lies that `table` names. Its paths start at its own folder.
pub fn image_path(table: &Path, written: &str) -> PathBuf {
    let folder = table.parent().unwrap_or(Path::new(""));
    join(folder, written.replace('\\', "/"))
}
