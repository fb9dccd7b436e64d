//! The depths of a job's image files.

use anyhow::{Result, anyhow};

use super::merged::Survey;
use crate::data::images::{Depth, Depths};
use crate::job::Job;

impl Survey {
    /// Whether any file holds plain numbers.
    pub fn has_scans(&self) -> bool {
        self.files.iter().any(|file| file.has_scans)
    }

    pub(in crate::data) fn image_depths(&self) -> Depths {
        let mut depths = Depths::default();
        for file in &self.files {
            for (depth, name) in file.depths.iter() {
                depths.add(depth, || format!("{name} of {}", file.name.name));
            }
        }
        // Then the photos were rounded.
        if depths.is_empty() && !self.has_scans() {
            depths.add(Depth::Eight, String::new);
        }
        depths
    }

    /// What an exported model divides its images' values by.
    pub(in crate::data) fn image_divisor(&self) -> f32 {
        if self.has_scans() {
            1.0
        } else if self.image_depths().has_16_bits() {
            u16::MAX.into()
        } else {
            u8::MAX.into()
        }
    }

    pub(super) fn check_image_depths(&self, job: &Job) -> Result<()> {
        let Some(feature) = job.image_feature().filter(|f| f.bit_depth.is_none()) else {
            return Ok(());
        };
        let name = &feature.name;
        (self.image_depths().check_one_scale()).map_err(|error| {
            anyhow!("{error}, or set features.{name}.bit_depth to 16 to take them as they are")
        })
    }
}
