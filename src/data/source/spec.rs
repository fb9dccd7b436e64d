//! What kind of files a job reads.

use anyhow::{Context, Result};

use crate::job::{DataSpec, FeatureType, Job};

pub fn data_of(job: &Job) -> Result<&DataSpec> {
    job.data
        .as_ref()
        .context("this job has no data section, so it cannot read files")
}

pub fn reads_idx(job: &Job) -> bool {
    job.features
        .iter()
        .any(|f| f.kind == FeatureType::Image && !f.reads_image_files())
}
