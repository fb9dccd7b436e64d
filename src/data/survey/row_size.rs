//! How many bytes a row will take once it is encoded. The plan and the caches are sized by that.

use crate::data::format::ParsedRow;
use crate::job::{FeatureSpec, FeatureType, Job};

pub const NUMBER_BYTES: usize = size_of::<f32>();
pub const ID_BYTES: usize = size_of::<u64>();
/// Stands in for an image's hash and path, whose length differs between machines.
const IMAGE_TAIL_BYTES: usize = 128;

pub fn fixed_bytes(job: &Job, image_shape: &[usize]) -> usize {
    let features = job.features.iter().map(|f| feature_bytes(f, image_shape));
    let rest = job.data.as_ref().map_or(0, |data| {
        NUMBER_BYTES * (data.labels().count() + data.weight.iter().len())
            + ID_BYTES * data.group.iter().len()
    });
    features.sum::<usize>() + rest
}

pub fn tail_bytes(row: &ParsedRow) -> usize {
    let has_image = !row.image.0.as_os_str().is_empty();
    IMAGE_TAIL_BYTES * usize::from(has_image)
        + ID_BYTES * row.items.len()
        + NUMBER_BYTES * row.item_weights.len()
}

pub fn feature_bytes(feature: &FeatureSpec, image_shape: &[usize]) -> usize {
    match feature.kind {
        FeatureType::Numeric => NUMBER_BYTES * feature.width(),
        FeatureType::Image if !feature.reads_image_files() => image_shape.iter().product(),
        _ => ID_BYTES,
    }
}
