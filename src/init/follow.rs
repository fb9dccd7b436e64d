//! `--follow`: turns a job for the files at hand into one for data without an end.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tracing::info;

use super::print::{drop_nulls, rounded};

/// The model is sized and penalised for at least so many rows, since more will come.
pub const LEAST_ROWS: u64 = 100_000;
/// Of the first files. Many would fit those too closely, with no decay to end them.
pub const EPOCHS: u64 = 2;
/// A rate that stays must be lower than one that decays.
const RATE_FACTOR: f64 = 0.4;
const CHECKPOINT_SECS: u32 = 10;

pub fn check_path(path: &Path) -> Result<()> {
    ensure!(
        !path.is_file(),
        "--follow takes a folder or a quoted glob, and {} is one file; give its folder",
        path.display()
    );
    Ok(())
}

pub fn adapt(job: &mut Value) {
    job["data"]["follow"] = true.into();
    for feature in job["features"].as_array_mut().into_iter().flatten() {
        if feature["type"] == "vocabulary" {
            feature["type"] = "hashed".into();
        }
    }
    let optimizer = &mut job["optimizer"];
    lower_rate(optimizer);
    let groups = optimizer["groups"].as_array_mut().into_iter().flatten();
    groups
        .filter(|it| it["type"] != "ftrl")
        .for_each(lower_rate);
    job["train"]["epochs"] = EPOCHS.into();
    job["evaluate"] = Value::Null;
    job["checkpoint"] = json!({"every_secs": CHECKPOINT_SECS});
    drop_nulls(job);
    info!(
        "each new file is trained once, and scored just before; categories are hashed, so that new values are learnt"
    );
}

fn lower_rate(section: &mut Value) {
    if let Some(rate) = section["learning_rate"].as_f64() {
        section["learning_rate"] = rounded(rate * RATE_FACTOR, rate / 100.0);
    }
    section["schedule"] = Value::Null;
    drop_nulls(section);
}
