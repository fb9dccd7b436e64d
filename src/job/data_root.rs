//! Where a job's data paths start on one machine.

use std::path::{Component, Path, PathBuf};

use crate::storage::join;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DataRoot {
    pub folder: PathBuf,
    /// It comes from `--data_root`, so it may hold the files without their leading folders.
    pub is_explicit: bool,
}

impl DataRoot {
    pub fn explicit(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            is_explicit: true,
        }
    }

    /// A process's own root, or else the job's. Both mean the same by one folder.
    pub fn own_or(own: Option<Self>, of_job: Self) -> Self {
        own.filter(|own| own.is_explicit || own.folder != of_job.folder)
            .unwrap_or(of_job)
    }

    /// The path as written. Under an explicit root, then what is left as its leading folders are
    /// dropped, so that the root may mirror the job's tree or hold just the files.
    pub fn places(&self, pattern: &str) -> Vec<PathBuf> {
        let parts = Vec::from_iter(Path::new(pattern).components());
        let shorter = (1..parts.len())
            .map(|dropped| &parts[dropped..])
            .filter(|rest| self.is_explicit && matches!(rest[0], Component::Normal(_)))
            .map(|rest| join(&self.folder, PathBuf::from_iter(rest)));
        Vec::from_iter(std::iter::once(join(&self.folder, pattern)).chain(shorter))
    }
}

/// A job file's folder, from which paths are taken as written.
impl<P: AsRef<Path> + ?Sized> From<&P> for DataRoot {
    fn from(folder: &P) -> Self {
        Self {
            folder: folder.as_ref().to_owned(),
            is_explicit: false,
        }
    }
}
