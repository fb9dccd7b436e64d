//! An image feature's pictures: fetched, decoded, kept for the next epoch, and drawn into batches.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::files;
use super::scan::CHANGED_ADVICE;
use crate::job::{DataSpec, FeatureSpec, Job};
use crate::kernels::mix;
use crate::pictures::{DEFAULT_MAX_PIXELS, Picture, Renderer, is_photo};

/// Stands for the hash of a file that cannot be decoded, or has not been tried.
pub(super) const NO_HASH: u32 = 0;
/// With room for a header, no file within `data.max_pixels` is larger.
const MAX_PIXEL_BYTES: u64 = 16;
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// The job's feature that reads picture files.
pub fn picture_feature(job: &Job) -> Option<&FeatureSpec> {
    job.features
        .iter()
        .find(|feature| feature.reads_picture_files())
}

pub fn read_picture_file(path: &Path, max_pixels: u64) -> Result<Bytes> {
    let input = files::open(path)?;
    ensure!(
        input.size()
            <= max_pixels
                .saturating_mul(MAX_PIXEL_BYTES)
                .saturating_add(MAX_HEADER_BYTES),
        "its {} bytes are too many for {max_pixels} pixels; shrink it, or raise data.max_pixels",
        input.size()
    );
    Ok(input.read(0..input.size())?)
}

/// What came of decoding the picture of each row that is otherwise good.
#[derive(Default)]
pub(super) struct Verdicts {
    pub hashes: Vec<u32>,
    /// By row, why it has [`NO_HASH`].
    pub problems: BTreeMap<usize, String>,
    /// Some file holds plain numbers, and is no photo.
    pub has_scans: bool,
}

/// Fills up once and evicts nothing, which is best when every epoch reads every picture once.
#[derive(Default)]
struct Cache {
    pictures: BTreeMap<PathBuf, Arc<Picture>>,
    room: usize,
}

pub(super) struct Gallery {
    renderer: Renderer,
    /// Of one picture in a batch.
    values: usize,
    is_random: bool,
    max_pixels: u64,
    cache: Mutex<Cache>,
}

impl Gallery {
    /// `shape` is the model's.
    pub fn new(data: &DataSpec, feature: &FeatureSpec, shape: &[usize]) -> Self {
        let [mean, deviation] =
            [&feature.mean, &feature.deviation].map(|values| values.as_deref().unwrap_or_default());
        let mut renderer = Renderer::new(shape, feature.augment.as_ref(), mean, deviation);
        if let (Some(sides), true) = (&feature.resize, feature.reads_picture_files()) {
            renderer = renderer.cutting_from(sides);
        }
        Self {
            is_random: feature.augment.is_some() || renderer.stored_shape() != shape,
            renderer,
            values: shape.iter().product(),
            max_pixels: data.max_pixels.unwrap_or(DEFAULT_MAX_PIXELS),
            cache: Mutex::default(),
        }
    }

    pub fn allow_cache(&self, bytes: u64) {
        self.cache.lock().room = bytes as usize;
    }

    /// Decodes the files on all threads, and adds what came of it. Storage that fails is no
    /// picture's fault, so that is an error and not a verdict.
    pub fn judge(&self, paths: &[PathBuf], verdicts: &mut Verdicts) -> Result<()> {
        let is_outage = |error: &io::Error| {
            !matches!(
                error.kind(),
                io::ErrorKind::NotFound
                    | io::ErrorKind::IsADirectory
                    | io::ErrorKind::NotADirectory
            )
        };
        let outcomes =
            paths
                .par_iter()
                .map(|path| match read_picture_file(path, self.max_pixels) {
                    Err(error) if error.downcast_ref().is_some_and(is_outage) => {
                        Err(error.context(path.display().to_string()))
                    }
                    read => Ok(read.and_then(|bytes| {
                        self.decode(path, &bytes)
                            .map(|_| (hash(&bytes), is_photo(&bytes)))
                    })),
                });
        for (path, outcome) in paths.iter().zip(outcomes.collect::<Result<Vec<_>>>()?) {
            if let Err(error) = &outcome {
                verdicts.problems.insert(
                    verdicts.hashes.len(),
                    format!("{}: {error:#}", path.display()),
                );
            }
            let (hash, is_photo) = outcome.unwrap_or((NO_HASH, true));
            verdicts.hashes.push(hash);
            verdicts.has_scans |= !is_photo;
        }
        Ok(())
    }

    /// The file's picture. Unless `expected` is [`NO_HASH`], the file must have that hash.
    pub fn load(&self, path: &Path, expected: u32) -> Result<Arc<Picture>> {
        if let Some(picture) = self.cache.lock().pictures.get(path) {
            return Ok(picture.clone());
        }
        let load = || {
            let bytes = read_picture_file(path, self.max_pixels)?;
            ensure!(
                [NO_HASH, hash(&bytes)].contains(&expected),
                "it has changed since the job first saw it; {CHANGED_ADVICE}"
            );
            self.decode(path, &bytes)
        };
        load().with_context(|| path.display().to_string())
    }

    pub fn stretch(&self, pixels: &[u8], shape: &[usize]) -> Arc<Picture> {
        Arc::new(Picture::from_pixels(
            pixels,
            shape,
            self.renderer.stored_shape(),
        ))
    }

    fn decode(&self, path: &Path, bytes: &[u8]) -> Result<Arc<Picture>> {
        let picture = Arc::new(Picture::decode(
            bytes,
            self.renderer.stored_shape(),
            self.max_pixels,
        )?);
        let mut cache = self.cache.lock();
        if let Some(room) = cache
            .room
            .checked_sub(picture.memory_bytes() + path.as_os_str().len())
        {
            cache.room = room;
            cache.pictures.insert(path.to_owned(), picture.clone());
        }
        Ok(picture)
    }

    /// Each row's picture in turn, made on all threads. Training gives the batch's seed.
    pub fn render(
        &self,
        rows: &[&[u8]],
        seed: Option<u64>,
        picture_of: impl Fn(&[u8]) -> Result<Arc<Picture>> + Sync,
    ) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.values];
        let draw = |(row, out): (usize, &mut [f32])| {
            let seed = seed
                .filter(|_| self.is_random)
                .map(|seed| mix(seed, row as u64));
            picture_of(rows[row])
                .map(|picture| self.renderer.render(&picture, seed, out))
                .err()
        };
        let first_error = values
            .par_chunks_mut(self.values)
            .enumerate()
            .find_map_first(draw);
        first_error.map_or(Ok(values), Err)
    }
}

fn hash(bytes: &[u8]) -> u32 {
    (xxh3_64(bytes) as u32).max(NO_HASH + 1)
}
