//! What a `model_dir` holds, and how it is written and read. `docs/model-dir.md` has the formats.

mod claim;
mod commit;
mod digest;
mod manifest;
mod model_dir;
mod part;
mod reader;
mod record;
mod scratch;
mod sorted;
#[cfg(test)]
mod tests;
mod visit;

use std::fmt;

use anyhow::{Result, ensure};

pub use crate::protocol::{Name, Part};
pub use claim::Claim;
pub use manifest::Manifest;
pub use model_dir::ModelDir;
pub use part::{encode_part, load_part, next_part};
pub use reader::Reader;
pub use record::Record;

/// The version of `job.json`, manifests and parts that this program writes.
pub const FORMAT: u32 = 1;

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

fn file_in(checkpoint: Name, file: &str) -> String {
    format!("{CHECKPOINTS}{checkpoint}/{file}")
}

/// The inverse of [`file_in`].
fn checkpoint_of(path: &str) -> Option<(Name, &str)> {
    let (folder, file) = path.strip_prefix(CHECKPOINTS)?.split_once('/')?;
    let (generation, sequence) = folder.split_once('-')?;
    let name = Name {
        generation: generation.parse().ok()?,
        sequence: sequence.parse().ok()?,
    };
    (name.to_string() == folder && !file.contains('/')).then_some((name, file))
}

/// Looks only at the version, since nothing else is known about a later format.
fn refuse_newer_format(file: &str, document: &serde_json::Value) -> Result<()> {
    let format = document["format"].as_u64().unwrap_or_default();
    ensure!(
        format <= u64::from(FORMAT),
        "{file} has format {format}, but this gradwell reads up to format {FORMAT}; use a newer gradwell"
    );
    Ok(())
}
