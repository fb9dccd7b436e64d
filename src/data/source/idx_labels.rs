//! Pairs a file of IDX images with the file of its labels.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::file::file_size;

pub fn is_idx_labels(path: &Path) -> bool {
    file_name(path).contains("labels")
}

fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

pub fn idx_labels_path(images: &Path) -> Result<PathBuf> {
    let name = file_name(images);
    ensure!(
        name.contains("images"),
        "its labels are found by its name, which must contain \"images\", as in train-images-idx3-ubyte with train-labels-idx1-ubyte"
    );
    let name = name.replace("images", "labels");
    let name = name.replace("idx3", "idx1").replace("idx4", "idx1");
    let other_packing = match name.strip_suffix(".gz") {
        Some(plain) => plain.to_owned(),
        None => format!("{name}.gz"),
    };
    let paths = [&name, &other_packing].map(|name| images.with_file_name(name));
    let found = paths.into_iter().find(|path| file_size(path).is_ok());
    found.with_context(|| format!("its labels file {name} is missing; put it in the same folder"))
}
