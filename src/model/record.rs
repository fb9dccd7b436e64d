//! `job.json`: the job that a `model_dir` belongs to.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::ModelDescription;
use super::migration::{FORMAT, migrate};
use crate::data::Survey;
use crate::distributed::checkpoint::{Manifest, ModelDir, refuse_newer_format};
use crate::distributed::follow::History;
use crate::distributed::plan::Plan;
use crate::job::{DataRoot, Job};

const RECORD: &str = "job.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub job_id: String,
    /// If the job has replaced one that saved no step, the generation of the leader that did so.
    /// Shards of an earlier one hold that other job.
    #[serde(default)]
    pub first_generation: u64,
    /// With `train.mode` and `train.batches_per_step` filled in.
    pub job: Job,
    pub survey: Survey,
    /// Earlier versions stored none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<ModelDescription>,
    /// Where the leader looked for the job's relative data paths.
    pub data_root: String,
    /// It came from `--data_root`.
    pub data_root_is_explicit: bool,
}

impl Record {
    pub fn new(
        job_id: String,
        job: Job,
        survey: Survey,
        model: ModelDescription,
        data_root: DataRoot,
    ) -> Self {
        Self {
            format: FORMAT,
            job_id,
            first_generation: 0,
            job,
            survey,
            model: Some(model),
            data_root: data_root.folder.to_string_lossy().into_owned(),
            data_root_is_explicit: data_root.is_explicit,
        }
    }

    /// Where a process with this root of its own finds the job's data.
    pub fn data_root(&self, own: Option<DataRoot>) -> DataRoot {
        let stored = DataRoot {
            folder: self.data_root.clone().into(),
            is_explicit: self.data_root_is_explicit,
        };
        DataRoot::own_or(own, stored)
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
        let mut document = serde_json::from_slice(&bytes).with_context(advice)?;
        refuse_newer_format(&path, &document, FORMAT)?;
        migrate(&mut document);
        serde_json::from_value(document)
            .map(Some)
            .with_context(advice)
    }

    /// The plan of `job`, which resumes `record`, with every file that it has taken.
    pub fn history(&self, record: &Record, job: &Job) -> Result<(Plan, Option<History>)> {
        let mut plan = record.survey.plan(job);
        let history = job.follows().then(|| {
            let decisions = self.segment_log(record.first_generation).read(0)?;
            History::new(record.survey.first_files(job), decisions, &mut plan)
        });
        history.transpose().map(|history| (plan, history))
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
        let final_step = self.final_step()?;
        let model = self.read_model(read)?;
        let step = model.as_ref().map(|(manifest, _)| manifest.ledger.count());
        // The job may have been taken further meanwhile.
        if let Some(wanted) = final_step.filter(|&wanted| step != Some(wanted))
            && self.final_step()? == final_step
        {
            bail!(
                "the job in {place} has finished, but its model, the checkpoint of step {wanted}, is \
                 damaged or missing; run the training command again to repair it, or delete \
                 summary.json to use another checkpoint"
            );
        }
        let (manifest, found) = model.with_context(|| {
            format!("{place} has no usable checkpoint; train until one is saved, or restore the folder from a backup")
        })?;
        Ok((record, manifest, found))
    }
}
