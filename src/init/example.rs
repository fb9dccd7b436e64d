//! The jobs of `configs/` and their small data files, built into the binary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracing::info;

use crate::storage::absolute_text;

/// Python files, by name.
type Files = &'static [(&'static str, &'static str)];

/// Each job's name, text and files, listed by `build.rs`.
const JOBS: &[(&str, &str, Files)] = &include!(concat!(env!("OUT_DIR"), "/examples.rs"));
const DATA: [(&str, &[u8]); 3] = [
    ("adult.data.gz", include_bytes!("../../data/adult.data.gz")),
    ("adult.test.gz", include_bytes!("../../data/adult.test.gz")),
    (
        "count_rows.csv.gz",
        include_bytes!("../../data/count_rows.csv.gz"),
    ),
];

pub fn names() -> Vec<&'static str> {
    JOBS.iter().map(|(name, ..)| *name).collect()
}

/// With a `folder`, writes the job's data there.
pub fn job(name: &str, folder: Option<&Path>) -> Result<String> {
    let found = JOBS.iter().find(|(own, ..)| *own == name);
    let &(_, text, files) = found.with_context(|| format!("no example is named {name:?}"))?;
    if !files.is_empty() {
        return with_python_files(text, files, folder.unwrap_or(".".as_ref()));
    }
    let mut text = text.to_owned();
    for (file, bytes) in DATA {
        let written = format!("\"../data/{file}\"");
        if !text.contains(&written) {
            continue;
        }
        let Some(folder) = folder else {
            info!("this job reads ../data/{file}; to get it, add --save_data DIR");
            continue;
        };
        let path = folder.join(file);
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, bytes))
            .with_context(|| format!("cannot write {}", path.display()))?;
        text = text.replace(&written, &Value::from(absolute_text(&path)?).to_string());
    }
    Ok(text)
}

/// Such a job is of no use without its files, so they are always written. The folder gets the job
/// too, since its relative paths start there.
fn with_python_files(job: &str, files: Files, folder: &Path) -> Result<String> {
    let files = || files.iter().copied().chain([("job.json", job)]);
    for (name, text) in files() {
        let path = folder.join(name);
        // An empty one is where the shell sends the printed job.
        let found = fs::read(&path).unwrap_or_default();
        ensure!(
            found.is_empty() || found == text.as_bytes(),
            "{} exists and differs from the example's; use an empty folder, or name one with --save_data",
            path.display()
        );
    }
    for (name, text) in files() {
        let path = folder.join(name);
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
        info!("wrote {}", path.display());
    }
    let model = Value::from(absolute_text(&folder.join("model.py"))?);
    Ok(job.replace(r#""model.py""#, &model.to_string()))
}
