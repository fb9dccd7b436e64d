//! A feature's images: fetched, decoded, kept for the next epoch, and transformed into batches.

use std::collections::BTreeMap;
use std::io;
use std::io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::depth::Depths;
use super::limits::read_image_file;
use super::options::DecodeOptions;
use super::pixels::Image;
use super::transform::ImageTransform;
use crate::data::source::CHANGED_ADVICE;
use crate::job::{DataSpec, FeatureSpec, Job};
use crate::kernels::mix;

/// Stands for the hash of a file that cannot be decoded, or has not been tried.
pub const NO_HASH: u32 = 0;

/// What came of decoding the image of each row that is otherwise good.
#[derive(Default)]
pub struct ImageChecks {
    pub hashes: Vec<u32>,
    /// By row, a hash of the decoded pixels, which no lossless format changes.
    pub pixel_hashes: BTreeMap<usize, u64>,
    /// By row, why it has [`NO_HASH`].
    pub problems: BTreeMap<usize, String>,
    pub depths: Depths,
}

/// Fills up once and evicts nothing, which is best when every epoch reads every image once.
#[derive(Default)]
struct Entries {
    images: BTreeMap<PathBuf, Arc<Image>>,
    room: usize,
}

pub struct ImageCache {
    transform: ImageTransform,
    /// Of one image in a batch.
    values: usize,
    is_random: bool,
    options: DecodeOptions,
    /// Those of the images that the model was trained on, once they are known.
    trained_on: Depths,
    entries: Mutex<Entries>,
}

impl ImageCache {
    /// `shape` is the model's.
    pub fn new(data: &DataSpec, feature: &FeatureSpec, shape: &[usize]) -> Self {
        let [mean, deviation] =
            [&feature.mean, &feature.deviation].map(|values| values.as_deref().unwrap_or_default());
        let mut transform = ImageTransform::new(shape, feature.augment.as_ref(), mean, deviation);
        if let (Some(sides), true) = (&feature.resize, feature.reads_image_files()) {
            transform = transform.cropping_from(sides);
        }
        Self {
            is_random: feature.augment.is_some() || transform.stored_shape() != shape,
            transform,
            values: shape.iter().product(),
            options: DecodeOptions::new(data, feature),
            trained_on: Depths::default(),
            entries: Mutex::default(),
        }
    }

    /// For a job of image files, before any is known.
    pub fn for_survey(job: &Job) -> Option<Self> {
        let (data, feature) = (job.data.as_ref()?, job.image_feature()?);
        Some(Self::new(data, feature, &feature.image_shape(&[])))
    }

    /// Refuses files whose values lie on another scale than these.
    pub fn trained_on(self, trained_on: Depths) -> Self {
        Self { trained_on, ..self }
    }

    pub fn set_capacity(&self, bytes: u64) {
        self.entries.lock().room = bytes as usize;
    }

    /// Decodes the files on all threads, and adds what came of it. Storage that fails is no
    /// image's fault, so that is an error and not a bad row.
    pub fn check(&self, paths: &[PathBuf], checks: &mut ImageChecks) -> Result<()> {
        let is_outage =
            |error: &io::Error| !matches!(error.kind(), NotFound | IsADirectory | NotADirectory);
        let outcomes =
            paths.par_iter().map(
                |path| match read_image_file(path, self.options.max_pixels) {
                    Err(error) if error.downcast_ref().is_some_and(is_outage) => {
                        Err(error.context(path.display().to_string()))
                    }
                    read => Ok(read.and_then(|bytes| {
                        self.decode(path, &bytes)
                            .map(|image| (hash(&bytes), xxh3_64(image.bytes()), image.depth))
                    })),
                },
            );
        for (path, outcome) in paths.iter().zip(outcomes.collect::<Result<Vec<_>>>()?) {
            match outcome {
                Ok((hash, pixel_hash, depth)) => {
                    checks.pixel_hashes.insert(checks.hashes.len(), pixel_hash);
                    let name = || path.file_name().unwrap_or_default().display().to_string();
                    checks.depths.add(depth, name);
                    checks.hashes.push(hash);
                }
                Err(error) => {
                    let problem = format!("{}: {error:#}", path.display());
                    checks.problems.insert(checks.hashes.len(), problem);
                    checks.hashes.push(NO_HASH);
                }
            }
        }
        Ok(())
    }

    /// The file's image. Unless `expected` is [`NO_HASH`], the file must have that hash.
    pub fn load(&self, path: &Path, expected: u32) -> Result<Arc<Image>> {
        if let Some(image) = self.entries.lock().images.get(path) {
            return Ok(image.clone());
        }
        let load = || {
            let bytes = read_image_file(path, self.options.max_pixels)?;
            ensure!(
                [NO_HASH, hash(&bytes)].contains(&expected),
                "it has changed since the job first saw it; {CHANGED_ADVICE}"
            );
            self.decode(path, &bytes)
        };
        load().with_context(|| path.display().to_string())
    }

    pub fn resize(&self, pixels: &[u8], shape: &[usize]) -> Arc<Image> {
        let stored = self.transform.stored_shape();
        Arc::new(Image::from_pixels(pixels, shape, stored))
    }

    /// The image in a file's bytes. It is not kept.
    pub fn decode_bytes(&self, bytes: &[u8]) -> Result<Image> {
        let image = Image::decode(bytes, self.transform.stored_shape(), &self.options)?;
        self.trained_on.check_fits(image.depth)?;
        Ok(image)
    }

    fn decode(&self, path: &Path, bytes: &[u8]) -> Result<Arc<Image>> {
        let image = Arc::new(self.decode_bytes(bytes)?);
        let size = image.bytes().len() + path.as_os_str().len();
        let mut entries = self.entries.lock();
        if let Some(room) = entries.room.checked_sub(size) {
            entries.room = room;
            entries.images.insert(path.to_owned(), image.clone());
        }
        Ok(image)
    }

    /// Each row's image in turn, made on all threads. Training gives the batch's seed.
    pub fn batch<Row: Sync>(
        &self,
        rows: &[Row],
        seed: Option<u64>,
        image_of: impl Fn(&Row) -> Result<Arc<Image>> + Sync,
    ) -> Result<Vec<f32>> {
        let mut values = vec![0.0; rows.len() * self.values];
        let fill = |(row, out): (usize, &mut [f32])| {
            let seed = seed
                .filter(|_| self.is_random)
                .map(|seed| mix(seed, row as u64));
            image_of(&rows[row])
                .map(|image| self.transform.apply(&image, seed, out))
                .err()
        };
        let first_error = values
            .par_chunks_mut(self.values)
            .enumerate()
            .find_map_first(fill);
        first_error.map_or(Ok(values), Err)
    }
}

fn hash(bytes: &[u8]) -> u32 {
    (xxh3_64(bytes) as u32).max(NO_HASH + 1)
}
