//! Tells whether two machines hold the same file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::file::{DataFile, open_file};
use super::signature::parquet_footer;
use crate::storage::{Input, is_remote};

/// How much a process hashes in full when it opens a data set. Other files are sampled.
pub const FULL_HASH_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 64 << 10;
/// Spread evenly from the first piece to the last.
const SAMPLED_PIECES: u64 = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// `None` when the samples cover the file, or it is too large, remote or Parquet.
    whole: Option<u64>,
    samples: u64,
    /// See [`Self::add_pages`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pages: Option<u64>,
    /// Of a class folder: a hash of each image's name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    names: Vec<u32>,
}

impl Fingerprint {
    pub fn of(file: &DataFile) -> Result<Self> {
        let path = &file.path;
        if let Some(images) = &file.images {
            // Each image's content is checked when it is decoded.
            let add = |hash: u64, image: &DataFile| {
                xxh3_64_with_seed(image.name.as_bytes(), hash ^ image.size)
            };
            return Ok(Self {
                whole: None,
                samples: images.iter().fold(0, add),
                pages: None,
                names: images.iter().map(name_hash).collect(),
            });
        }
        with_input(path, |input| {
            let (samples, is_parquet) = hash_samples(input)?;
            let is_small = input.size() <= FULL_HASH_BYTES && !is_remote(path);
            let in_full = is_small && !is_parquet && input.size() > SAMPLED_PIECES * PIECE_BYTES;
            let whole = in_full.then(|| hash_whole(input)).transpose()?;
            Ok(Self {
                whole,
                samples,
                pages: None,
                names: Vec::new(),
            })
        })
    }

    /// Two Parquet files of other rows may have one footer. That matters where the digest tells
    /// whether a file is new, and only there is it worth the reads.
    pub fn add_pages(&mut self, path: &Path) -> Result<()> {
        let pages = |input: &Input| {
            parquet_footer(input)?
                .map(|_| hash_spread(input))
                .transpose()
        };
        self.pages = with_input(path, pages)?;
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        self.samples ^ self.whole.or(self.pages).unwrap_or(0).rotate_left(1)
    }

    /// Takes out of a class folder the images that it did not have, and gives their paths.
    pub fn drop_new_images(&self, folder: &mut DataFile) -> Vec<PathBuf> {
        let Some(images) = folder.images.as_ref().filter(|_| !self.names.is_empty()) else {
            return Vec::new();
        };
        let names = BTreeSet::from_iter(&self.names);
        let (known, new): (Vec<_>, Vec<_>) =
            (images.iter().cloned()).partition(|image| names.contains(&name_hash(image)));
        folder.size = known.iter().map(|image| image.size).sum();
        folder.images = Some(known.into());
        new.into_iter().map(|image| image.path).collect()
    }

    /// Hashes the whole file if `budget` has room for it, and takes that from the budget.
    pub fn matches(&self, file: &DataFile, budget: &mut u64) -> Result<bool> {
        let path = &file.path;
        if file.images.is_some() {
            return Ok(self.samples == Self::of(file)?.samples);
        }
        with_input(path, |input| match self.whole {
            Some(whole) if input.size() <= *budget && !is_remote(path) => {
                *budget -= input.size();
                Ok(whole == hash_whole(input)?)
            }
            _ => Ok(self.samples == hash_samples(input)?.0),
        })
    }
}

fn name_hash(image: &DataFile) -> u32 {
    xxh3_64(image.name.as_bytes()) as u32
}

fn with_input<T>(path: &Path, read: impl FnOnce(&Input) -> Result<T>) -> Result<T> {
    open_file(path)
        .and_then(|input| read(&input))
        .with_context(|| format!("cannot read {}", path.display()))
}

fn hash_whole(input: &Input) -> Result<u64> {
    hash(input, 0..input.size().div_ceil(PIECE_BYTES))
}

/// Of a Parquet file it takes the footer, and says so.
fn hash_samples(input: &Input) -> Result<(u64, bool)> {
    Ok(match parquet_footer(input)? {
        Some(footer) => (xxh3_64_with_seed(&footer, input.size()), true),
        None => (hash_spread(input)?, false),
    })
}

fn hash_spread(input: &Input) -> Result<u64> {
    let pieces = input.size().div_ceil(PIECE_BYTES);
    let spread = |sample| sample * (pieces - 1) / (SAMPLED_PIECES - 1);
    match pieces <= SAMPLED_PIECES {
        true => hash_whole(input),
        false => hash(input, (0..SAMPLED_PIECES).map(spread)),
    }
}

fn hash(input: &Input, pieces: impl Iterator<Item = u64>) -> Result<u64> {
    let mut hash = input.size();
    for start in pieces.map(|piece| piece * PIECE_BYTES) {
        let end = input.size().min(start + PIECE_BYTES);
        hash = xxh3_64_with_seed(&input.read(start..end)?, hash);
    }
    Ok(hash)
}
