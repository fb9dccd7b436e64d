//! The job's keys that bear on decoding.

use super::limits::DEFAULT_MAX_PIXELS;
use crate::job::{Animations, DataSpec, FeatureSpec, ImageFormat, VolumeOrientation};

#[derive(Clone, Debug)]
pub struct DecodeOptions {
    pub max_pixels: u64,
    pub formats: Option<Vec<ImageFormat>>,
    pub rounds_to_8_bits: bool,
    pub orientation: VolumeOrientation,
    pub animations: Animations,
}

impl DecodeOptions {
    pub const DEFAULT: Self = Self {
        max_pixels: DEFAULT_MAX_PIXELS,
        formats: None,
        rounds_to_8_bits: false,
        orientation: VolumeOrientation::Ras,
        animations: Animations::Refuse,
    };

    pub fn new(data: &DataSpec, feature: &FeatureSpec) -> Self {
        Self {
            max_pixels: data.max_pixels.unwrap_or(DEFAULT_MAX_PIXELS),
            formats: feature.formats.clone(),
            rounds_to_8_bits: feature.rounds_to_8_bits(),
            orientation: feature.orientation.unwrap_or_default(),
            animations: feature.animations.unwrap_or_default(),
        }
    }
}
