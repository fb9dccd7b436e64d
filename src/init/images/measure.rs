//! Decodes some of the images, to find their shape, their scale and how many are broken.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde_json::Value;
use tracing::warn;

use crate::data::images::{
    DEFAULT_MAX_PIXELS, DecodeOptions, Depth, Depths, Image, ImageTransform, is_array,
    read_image_file, shape_of,
};
use crate::init::print::rounded;

/// How many images tell the shape and the scale. Of up to `MAX_TRIED`, all are tried.
pub const MEASURED: usize = 64;
const MAX_TRIED: usize = 2000;
/// The share of bad files allowed among those that were not tried.
const UNSEEN_BAD_SHARE: f64 = 0.001;
/// The longest side of a photo and of a volume. A small network gains little from more.
const LONGEST_SIDES: [usize; 2] = [64, 32];
/// A channel whose deviation is a smaller share of its mean differs only by rounding.
const LEAST_DEVIATION: f64 = 1e-6;

pub struct ImageFile {
    pub path: PathBuf,
    /// That of its folder, if it is trained on.
    pub class: Option<String>,
}

pub struct Measures {
    pub shape: Vec<usize>,
    /// For each channel.
    pub mean: Vec<Value>,
    pub deviation: Vec<Value>,
    /// How many to allow for.
    pub bad_rows: u64,
    pub has_8_bits_only: bool,
}

fn evenly_spaced<T>(items: &[T], most: usize) -> Vec<&T> {
    items
        .iter()
        .step_by(items.len().div_ceil(most).max(1))
        .collect()
}

/// The usual shape among the images, shrunk.
fn usual_shape(files: &[ImageFile]) -> Result<Vec<usize>> {
    let look = |file: &ImageFile| {
        let bytes = read_image_file(&file.path, DEFAULT_MAX_PIXELS)?;
        Ok((shape_of(&bytes)?, is_array(&bytes)))
    };
    let mut shapes = Vec::from_iter(evenly_spaced(files, MEASURED).into_iter().flat_map(look));
    shapes.sort();
    let middle = shapes.get(shapes.len() / 2).cloned();
    let (mut shape, are_arrays) = middle
        .map_or_else(|| look(&files[0]), Ok::<_, anyhow::Error>)
        .with_context(|| files[0].path.display().to_string())?;
    let axes = shape.len() - 1;
    let (longest, limit) = (
        shape[..axes].iter().copied().fold(1, usize::max),
        LONGEST_SIDES[axes - 2],
    );
    for side in &mut shape[..axes] {
        *side = (*side * limit.min(longest)).div_ceil(longest);
    }
    if !are_arrays {
        let has_colour = shapes.iter().any(|(shape, _)| shape.last() > Some(&2));
        shape[axes] = if has_colour { 3 } else { 1 };
    }
    Ok(shape)
}

/// The file's depth, and each channel's mean and mean square.
fn moments(path: &Path, shape: &[usize]) -> Result<(Depth, Vec<[f64; 2]>)> {
    let bytes = read_image_file(path, DEFAULT_MAX_PIXELS)?;
    let image = Image::decode(&bytes, shape, &DecodeOptions::DEFAULT)?;
    let (mut values, channels) = (vec![0.0; shape.iter().product()], shape[shape.len() - 1]);
    ImageTransform::new(shape, None, &[], &[]).apply(&image, None, &mut values);
    let mean = |channel: usize, power| {
        let each = values[channel..]
            .iter()
            .step_by(channels)
            .map(|&value| f64::from(value).powi(power));
        each.sum::<f64>() / (values.len() / channels) as f64
    };
    let moments = (0..channels).map(|channel| [mean(channel, 1), mean(channel, 2)]);
    Ok((image.depth, moments.collect()))
}

/// `files` are those of `rows` rows, or a sample of them.
pub fn measure(files: &[ImageFile], rows: usize) -> Result<Measures> {
    let shape = usual_shape(files)?;
    let tried = evenly_spaced(
        files,
        if rows <= MAX_TRIED {
            MAX_TRIED
        } else {
            MEASURED
        },
    );
    let outcomes: Vec<_> = tried
        .par_iter()
        .map(|file| moments(&file.path, &shape))
        .collect();
    let (mut good, mut broken) = (Vec::new(), Vec::new());
    let (mut depths, mut readable) = (Depths::default(), BTreeSet::new());
    for (file, outcome) in tried.iter().zip(outcomes) {
        let name = || file.path.display().to_string();
        match outcome.with_context(name) {
            Ok((depth, moments)) => {
                depths.add(depth, name);
                readable.insert(&file.class);
                good.push(moments);
            }
            Err(error) => broken.push((&file.class, error)),
        }
    }
    let untried = rows.saturating_sub(tried.len());
    if let Some((_, first)) = broken.first() {
        ensure!(
            broken.len() < good.len(),
            "{first:#}, and {} of {} files cannot be read either",
            broken.len() - 1,
            tried.len()
        );
        let lost = broken
            .iter()
            .find(|(class, _)| class.is_some() && !readable.contains(class));
        if let (Some((Some(class), error)), 0) = (lost, untried) {
            bail!("no image of the class {class:?} can be read: {error:#}");
        }
        warn!(
            "training will skip {} broken file(s), such as {first:#}",
            broken.len()
        );
    }
    depths.check_one_scale()?;
    let unseen_share = 2.0 * broken.len() as f64 / tried.len() as f64 + UNSEEN_BAD_SHARE;
    let scale = |channel: usize| {
        let [mean, square] = [0, 1].map(|power| {
            good.iter().map(|each| each[channel][power]).sum::<f64>() / good.len() as f64
        });
        let deviation = (square - mean * mean).sqrt();
        if deviation > LEAST_DEVIATION * mean.abs() {
            [mean, deviation]
                .map(|number| rounded(number, deviation / 100.0))
                .into()
        } else {
            (rounded(mean, 0.01), 1.into())
        }
    };
    let (mean, deviation) = (0..shape[shape.len() - 1]).map(scale).unzip();
    Ok(Measures {
        shape,
        mean,
        deviation,
        bad_rows: broken.len() as u64 + (unseen_share * untried as f64) as u64,
        has_8_bits_only: depths.iter().all(|(depth, _)| depth == Depth::Eight),
    })
}
