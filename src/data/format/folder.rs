//! The records of a folder of images.

use std::path::Path;
use std::sync::Arc;

use super::record::{Position, RawRecord};
use super::value::compose;
use crate::data::source::DataFile;

/// The column in which `predict` names each image of a folder.
pub const PATH_COLUMN: &str = "path";

/// Yields each image's name and class, or else its path. What is trained on has no path, which
/// differs between machines.
pub struct FolderReader {
    images: Arc<[DataFile]>,
    class: Option<String>,
    /// The names of the fields.
    pub columns: Vec<String>,
    done: usize,
}

impl FolderReader {
    pub fn new(
        folder: &DataFile,
        images: Arc<[DataFile]>,
        column: &str,
        label: Option<&str>,
        is_predicting: bool,
    ) -> Self {
        let mut columns = vec![column.to_owned(), label.unwrap_or(PATH_COLUMN).to_owned()];
        columns.dedup();
        let class = (!is_predicting).then(|| compose(folder.name.trim_ascii().into()).into_owned());
        Self {
            images,
            class,
            columns,
            done: 0,
        }
    }

    /// That of the latest record.
    pub fn path(&self) -> &Path {
        &self.images[self.done.saturating_sub(1)].path
    }

    pub fn read(&mut self, record: &mut RawRecord) -> bool {
        let Some(image) = self.images.get(self.done) else {
            return false;
        };
        self.done += 1;
        record.position = Position {
            offset: 0,
            line: self.done as u64,
        };
        match &self.class {
            Some(class) => {
                record.set_fields([&image.name, class].into_iter().take(self.columns.len()))
            }
            None => record.set_fields(self.columns.iter().map(|_| image.path.to_string_lossy())),
        }
        true
    }
}
