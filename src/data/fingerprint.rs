//! Tells whether two machines hold the same file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// How much a process hashes in full when it opens a data set. Other files are sampled.
pub(super) const FULL_HASH_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 64 << 10;
/// Spread evenly from the first piece to the last.
const SAMPLED_PIECES: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    /// `None` when the samples cover the file, or it is too large.
    whole: Option<u64>,
    samples: u64,
}

impl Fingerprint {
    pub fn of(path: &Path, size: u64) -> Result<Self> {
        let pieces = size.div_ceil(PIECE_BYTES);
        let in_full = pieces > SAMPLED_PIECES && size <= FULL_HASH_BYTES;
        Ok(Self {
            whole: in_full.then(|| hash(path, size, 0..pieces)).transpose()?,
            samples: hash_samples(path, size)?,
        })
    }

    /// Hashes the whole file if `budget` has room for it, and takes that from the budget.
    pub fn matches(&self, path: &Path, size: u64, budget: &mut u64) -> Result<bool> {
        match self.whole {
            Some(whole) if size <= *budget => {
                *budget -= size;
                Ok(whole == hash(path, size, 0..size.div_ceil(PIECE_BYTES))?)
            }
            _ => Ok(self.samples == hash_samples(path, size)?),
        }
    }
}

fn hash_samples(path: &Path, size: u64) -> Result<u64> {
    let pieces = size.div_ceil(PIECE_BYTES);
    if pieces <= SAMPLED_PIECES {
        return hash(path, size, 0..pieces);
    }
    let spread = |sample| sample * (pieces - 1) / (SAMPLED_PIECES - 1);
    hash(path, size, (0..SAMPLED_PIECES).map(spread))
}

fn hash(path: &Path, size: u64, pieces: impl Iterator<Item = u64>) -> Result<u64> {
    let unreadable = || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    let mut buffer = vec![0; size.min(PIECE_BYTES) as usize];
    let mut hash = size;
    for offset in pieces.map(|piece| piece * PIECE_BYTES) {
        let piece = &mut buffer[..(size - offset).min(PIECE_BYTES) as usize];
        file.read_exact_at(piece, offset).with_context(unreadable)?;
        hash = xxh3_64_with_seed(piece, hash);
    }
    Ok(hash)
}
