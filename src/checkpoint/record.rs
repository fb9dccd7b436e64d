//! `job.json`: the job that a `model_dir` belongs to.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{FORMAT, Manifest, ModelDir, refuse_newer_format};
use crate::data::Survey;
use crate::job::Job;

const RECORD: &str = "job.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub job_id: String,
    /// With `train.mode` and `train.batches_per_step` filled in.
    pub job: Job,
    pub survey: Survey,
    /// Where the leader looked for the job's relative data paths.
    pub data_root: String,
}

impl Record {
    pub fn new(job_id: String, job: Job, survey: Survey, data_root: String) -> Self {
        Self {
            format: FORMAT,
            job_id,
            job,
            survey,
            data_root,
        }
    }
}

impl ModelDir {
    pub fn record(&self) -> Result<Option<Record>> {
        let Some(bytes) = self.read(RECORD)? else {
            return Ok(None);
        };
        let path = self.path(RECORD);
        let advice = || {
            format!(
                "{path} is not a job record as gradwell writes it; restore it or choose another --model_dir"
            )
        };
        let document = serde_json::from_slice(&bytes).with_context(advice)?;
        refuse_newer_format(&path, &document)?;
        serde_json::from_slice(&bytes)
            .map(Some)
            .with_context(advice)
    }

    /// Replaces the record atomically.
    pub fn put_record(&self, record: &Record) -> Result<()> {
        self.replace(RECORD, &serde_json::to_vec_pretty(record)?)
    }

    /// The job, and [`Self::read_model`].
    pub fn open_model<T>(
        &self,
        read: impl FnMut(&Self, &Manifest) -> Result<T>,
    ) -> Result<(Record, Manifest, T)> {
        let place = self.describe();
        let record = self.record()?.with_context(|| {
            format!("{place} has no {RECORD}; give the --model_dir that a job was trained with")
        })?;
        let (manifest, found) = self.read_model(read)?.with_context(|| {
            format!("{place} has no usable checkpoint; train until one is saved, or restore the folder from a backup")
        })?;
        Ok((record, manifest, found))
    }
}
