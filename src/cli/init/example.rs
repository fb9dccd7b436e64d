//! The jobs of `configs/` and their small data files, built into the binary.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use serde_json::Value;
use tracing::info;

/// Each job's name and text, listed by `build.rs`.
const JOBS: &[(&str, &str)] = &include!(concat!(env!("OUT_DIR"), "/examples.rs"));
const DATA: [(&str, &[u8]); 3] = [
    (
        "adult.data.gz",
        include_bytes!("../../../data/adult.data.gz"),
    ),
    (
        "adult.test.gz",
        include_bytes!("../../../data/adult.test.gz"),
    ),
    (
        "count_rows.csv.gz",
        include_bytes!("../../../data/count_rows.csv.gz"),
    ),
];

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(JOBS.iter().map(|(name, _)| *name))
}

/// With a `folder`, writes the job's data there.
pub fn job(name: &str, folder: Option<&Path>) -> Result<String> {
    let found = JOBS.iter().find(|(own, _)| *own == name);
    let mut text = found
        .with_context(|| format!("no example is named {name:?}"))?
        .1
        .to_owned();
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
        text = text.replace(&written, &Value::from(super::absolute(&path)?).to_string());
    }
    Ok(text)
}
