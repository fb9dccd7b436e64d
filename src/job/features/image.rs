//! How an image feature reads its files.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::FeatureSpec;
use crate::job::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ImageFormat {
    Jpeg,
    Png,
    Webp,
    Bmp,
    Tiff,
    Gif,
    Npy,
    Nifti,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum VolumeOrientation {
    /// The axes run to the subject's right, front and top.
    #[default]
    Ras,
    /// The axes are the file's.
    Stored,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Animations {
    #[default]
    Refuse,
    FirstFrame,
}

/// Whether a job that leaves this key out takes it from the one that it goes on from.
pub fn is_inherited_image_key(key: &str) -> bool {
    let names = [".formats", ".bit_depth", ".orientation", ".animations"];
    key.starts_with("features.") && names.iter().any(|name| key.ends_with(name))
}

impl Job {
    /// Where it does not say how image files are read, it reads them as `earlier` did.
    pub fn read_images_like(&mut self, earlier: &Job) {
        let feature = self.features.iter_mut().find(|f| f.reads_image_files());
        if let (Some(feature), Some(earlier)) = (feature, earlier.image_feature()) {
            feature.formats = feature.formats.take().or(earlier.formats.clone());
            feature.bit_depth = feature.bit_depth.or(earlier.bit_depth);
            feature.orientation = feature.orientation.or(earlier.orientation);
            feature.animations = feature.animations.or(earlier.animations);
        }
    }

    /// `formats` chooses the job's own rows, and need not limit what its model is given later.
    pub fn taking_every_image_format(&self) -> Self {
        let mut job = self.clone();
        for feature in &mut job.features {
            feature.formats = None;
        }
        job
    }
}

impl FeatureSpec {
    pub fn takes_format(&self, format: ImageFormat) -> bool {
        (self.formats.as_ref()).is_none_or(|formats| formats.contains(&format))
    }

    pub fn rounds_to_8_bits(&self) -> bool {
        self.bit_depth == Some(8)
    }

    pub(super) fn check_image_files(&self, key: &str) -> Result<()> {
        if let Some(bits) = self.bit_depth {
            ensure!(
                [8, 16].contains(&bits),
                "{key}.bit_depth is {bits}; use 8 or 16, or leave it out"
            );
        }
        ensure!(
            self.formats.as_ref().is_none_or(|list| !list.is_empty()),
            "{key}.formats is empty; fill or remove it"
        );
        Ok(())
    }
}
