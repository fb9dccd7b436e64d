//! Finds files on a disk.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};

use super::file::DataFile;
use super::pattern::{
    check_file_count, has_hidden_part, has_image_extension, warn_of_hidden_images,
};

/// Deeper folders are taken for a loop of links.
const MAX_DEPTH: usize = 32;
/// This ends a walk through a loop of links, too.
const MAX_PASSED_OVER: usize = 10_000;

#[derive(Default)]
pub struct Found {
    pub files: Vec<DataFile>,
    /// The name of each file or folder that was passed over, and what is wrong with it.
    pub errors: Vec<(String, Error)>,
}

impl Found {
    pub fn expand(&mut self, base: &Path, rest: &Path) -> Result<()> {
        let base = std::path::absolute(Path::new(".").join(base))?;
        let fixed = glob::Pattern::escape(&base.to_string_lossy());
        let pattern = Path::new(&fixed).join(rest);
        let matches = glob::glob(&pattern.to_string_lossy())
            .with_context(|| format!("{} is not a valid glob", rest.display()))?;
        let (wants_hidden, mut hidden) = (has_hidden_part(rest), Vec::new());
        for path in matches {
            let path = match path {
                Ok(path) => path,
                Err(error) => {
                    let path = error.path().to_owned();
                    self.pass_over(&base, &path, error.into())?;
                    continue;
                }
            };
            if wants_hidden || !has_hidden_part(path.strip_prefix(&base)?) {
                self.visit(&base, &path, 0)?;
            } else {
                hidden.extend(itself_and_contents(&base, &path));
            }
        }
        warn_of_hidden_images(&base, hidden);
        Ok(())
    }

    fn visit(&mut self, base: &Path, path: &Path, depth: usize) -> Result<()> {
        (self.walk(base, path, depth)).or_else(|error| self.pass_over(base, path, error))
    }

    fn pass_over(&mut self, base: &Path, path: &Path, error: Error) -> Result<()> {
        if self.errors.len() == MAX_PASSED_OVER {
            return Err(error);
        }
        let name = path.strip_prefix(base).unwrap_or(Path::new(""));
        self.errors.push((name.to_string_lossy().into(), error));
        Ok(())
    }

    pub fn walk(&mut self, base: &Path, path: &Path, depth: usize) -> Result<()> {
        let shown = path.display();
        let unreadable = || format!("cannot read {shown}");
        // A link to an image that is gone becomes a bad row.
        let as_link = |error| match has_image_extension(&path.to_string_lossy()) {
            true => path.symlink_metadata(),
            false => Err(error),
        };
        let about = match path.metadata().or_else(as_link) {
            // A writer has renamed its temporary file since the folder was listed.
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(());
            }
            about => about.with_context(unreadable)?,
        };
        if about.is_dir() {
            ensure!(
                depth < MAX_DEPTH,
                "{shown} is more than {MAX_DEPTH} folders deep; look for a link to a parent folder"
            );
            for entry in path.read_dir().with_context(unreadable)? {
                let entry = entry.with_context(unreadable)?;
                if has_hidden_part(Path::new(&entry.file_name())) {
                    warn_of_hidden_images(base, itself_and_contents(base, &entry.path()));
                } else {
                    self.visit(base, &entry.path(), depth + 1)?;
                }
            }
            return Ok(());
        }
        check_file_count(base, self.files.len() + 1)?;
        let name = path.strip_prefix(base)?.to_str();
        let name = name.with_context(|| format!("the name of {shown} is not UTF-8; rename it"))?;
        let file = DataFile::file(path.to_owned(), name.to_owned(), about.len());
        self.files.push(file.modified_at(about.modified()?));
        Ok(())
    }
}

/// Named from `base`, in order.
fn itself_and_contents(base: &Path, path: &Path) -> BTreeSet<PathBuf> {
    let entries = path.read_dir().into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path()).chain([path.to_owned()]);
    paths
        .filter_map(|path| Some(path.strip_prefix(base).ok()?.to_owned()))
        .collect()
}
