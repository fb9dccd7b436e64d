//! A model goes on reading image files as the one that it starts from did.

use anyhow::{Result, ensure};
use serde_json::json;
use tracing::info;

use super::{Kind, Source};
use crate::data::Survey;
use crate::job::Job;

impl Source {
    /// Before the survey, which decodes the files.
    pub(super) fn hand_on_image_settings(&self, job: &mut Job) {
        let Kind::Checkpoint(source) = &self.kind else {
            return;
        };
        let is_open = job.image_feature().is_some_and(|f| f.bit_depth.is_none());
        job.read_images_like(&source.model.job.taking_every_image_format());
        if let Some(feature) = job.image_feature().filter(|f| f.rounds_to_8_bits())
            && is_open
        {
            info!(
                "photos are read at 8 bits, as that model's were; for full depth, set features.{}.bit_depth to 16",
                feature.name
            );
        }
    }
}

pub fn check_orientation(job: &Job, survey: &Survey, earlier: &Job) -> Result<()> {
    let (Some(feature), Some(earlier)) = (job.image_feature(), earlier.image_feature()) else {
        return Ok(());
    };
    let [ours, theirs] = [feature, earlier].map(|f| json!(f.orientation.unwrap_or_default()));
    ensure!(
        ours == theirs || !survey.has_scans(),
        "features.{}.orientation is {ours}, but that model learned with {theirs}; remove the key, or train without a warm start",
        feature.name
    );
    Ok(())
}
