//! What a `model_dir` holds, and how it is written and read. `docs/model-dir.md` has the formats.

mod chain;
#[cfg(test)]
mod chain_tests;
mod claim;
mod commit;
mod cursor;
mod digest;
mod ending;
mod manifest;
mod model_dir;
mod parity;
mod part;
mod prune;
mod reader;
mod running;
mod segments;
mod sorted;
mod spill;
#[cfg(test)]
mod tests;
mod visit;

use std::fmt;

use anyhow::{Result, ensure};

pub use crate::distributed::protocol::{CheckpointId, Part};
pub use chain::SavePlan;
pub use claim::{Claim, model_dir_of_claim};
pub use manifest::Manifest;
pub use model_dir::{ModelDir, SCORES};
pub use part::{encode_part, load_part, next_part};
pub use reader::Reader;

const CHECKPOINTS: &str = "checkpoints/";

/// A checkpoint's file is missing or is not what was written. An earlier checkpoint may serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damaged {
    pub file: String,
    pub reason: String,
}

impl Damaged {
    fn new(file: &str, reason: impl fmt::Display) -> Self {
        Self {
            file: file.into(),
            reason: reason.to_string(),
        }
    }
}

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is damaged: {}", self.file, self.reason)
    }
}

impl std::error::Error for Damaged {}

fn checksum(bytes: &[u8]) -> String {
    format!("xxh3-128:{:032x}", xxhash_rust::xxh3::xxh3_128(bytes))
}

fn file_in(checkpoint: CheckpointId, file: &str) -> String {
    format!("{CHECKPOINTS}{checkpoint}/{file}")
}

/// The inverse of [`file_in`].
fn checkpoint_of(path: &str) -> Option<(CheckpointId, &str)> {
    let (folder, file) = path.strip_prefix(CHECKPOINTS)?.split_once('/')?;
    let (generation, sequence) = folder.split_once('-')?;
    let name = CheckpointId {
        generation: generation.parse().ok()?,
        sequence: sequence.parse().ok()?,
    };
    (name.to_string() == folder && !file.contains('/')).then_some((name, file))
}

/// Looks only at the version, since nothing else is known about a later format.
pub fn refuse_newer_format(file: &str, document: &serde_json::Value, newest: u32) -> Result<()> {
    let format = document["format"].as_u64().unwrap_or_default();
    ensure!(
        format <= u64::from(newest),
        "{file} has format {format}, but this gradwell reads up to format {newest}; use a newer gradwell"
    );
    Ok(())
}
