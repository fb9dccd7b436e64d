//! Tells whether two machines hold the same file.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::files::{self, Found};
use super::parquet;
use crate::storage::{Input, is_remote};

/// How much a process hashes in full when it opens a data set. Other files are sampled.
pub(super) const FULL_HASH_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 64 << 10;
/// Spread evenly from the first piece to the last.
const SAMPLED_PIECES: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    /// `None` when the samples cover the file, or it is too large, remote or Parquet.
    whole: Option<u64>,
    samples: u64,
}

impl Fingerprint {
    pub fn of(file: &Found) -> Result<Self> {
        let path = &file.path;
        if let Some(pictures) = &file.pictures {
            // Each picture's content is checked when it is decoded.
            let add = |hash: u64, picture: &Found| {
                xxh3_64_with_seed(picture.name.as_bytes(), hash ^ picture.size)
            };
            return Ok(Self {
                whole: None,
                samples: pictures.iter().fold(0, add),
            });
        }
        with_input(path, |input| {
            if let Some(footer) = parquet::footer(input)? {
                return Ok(Self {
                    whole: None,
                    samples: xxh3_64_with_seed(&footer, input.size()),
                });
            }
            let pieces = input.size().div_ceil(PIECE_BYTES);
            let in_full =
                pieces > SAMPLED_PIECES && input.size() <= FULL_HASH_BYTES && !is_remote(path);
            Ok(Self {
                whole: in_full.then(|| hash(input, 0..pieces)).transpose()?,
                samples: hash_samples(input)?,
            })
        })
    }

    /// Hashes the whole file if `budget` has room for it, and takes that from the budget.
    pub fn matches(&self, file: &Found, budget: &mut u64) -> Result<bool> {
        let path = &file.path;
        if file.pictures.is_some() {
            return Ok(*self == Self::of(file)?);
        }
        with_input(path, |input| {
            Ok(match self.whole {
                Some(whole) if input.size() <= *budget && !is_remote(path) => {
                    *budget -= input.size();
                    whole == hash(input, 0..input.size().div_ceil(PIECE_BYTES))?
                }
                _ => {
                    self.samples
                        == match parquet::footer(input)? {
                            Some(footer) => xxh3_64_with_seed(&footer, input.size()),
                            None => hash_samples(input)?,
                        }
                }
            })
        })
    }
}

fn with_input<T>(path: &Path, read: impl FnOnce(&Input) -> Result<T>) -> Result<T> {
    files::open(path)
        .and_then(|input| read(&input))
        .with_context(|| format!("cannot read {}", path.display()))
}

fn hash_samples(input: &Input) -> Result<u64> {
    let pieces = input.size().div_ceil(PIECE_BYTES);
    if pieces <= SAMPLED_PIECES {
        return hash(input, 0..pieces);
    }
    let spread = |sample| sample * (pieces - 1) / (SAMPLED_PIECES - 1);
    hash(input, (0..SAMPLED_PIECES).map(spread))
}

fn hash(input: &Input, pieces: impl Iterator<Item = u64>) -> Result<u64> {
    pieces
        .map(|piece| piece * PIECE_BYTES)
        .try_fold(input.size(), |hash, start| {
            Ok(xxh3_64_with_seed(
                &input.read(start..input.size().min(start + PIECE_BYTES))?,
                hash,
            ))
        })
}
