//! What the leader needs to know of a job's data and model.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::data::{Split, Survey};
use crate::distributed::control::{Accumulator, JobDetails, ResolvedJob, WatchedValues};
use crate::distributed::follow::{FileKey, Measures, Stamp};
use crate::distributed::protocol::Blob;
use crate::job::Job;
use crate::model::{MetricAccumulator, ModelDescription};
use crate::warm_start::Source;

/// A new job's survey, from those of its files. A warm start adds what the two inherit.
pub fn merge_surveys(job: &Job, files: &[Blob], source: Option<&Source>) -> Result<Survey> {
    let mut survey = match files {
        [whole] if job.has_dataset() => whole.parse()?,
        _ => Survey::merge(job, files.iter().map(Blob::parse).collect::<Result<_>>()?)?,
    };
    if let Some(source) = source {
        source.inherit(job, &mut survey)?;
    }
    if job.has_data() || job.has_dataset() {
        let (train, eval) = (survey.rows(Split::Train), survey.rows(Split::Eval));
        info!("survey: {train} rows to train on, {eval} to evaluate");
    }
    if survey.bad_rows() > 0 {
        warn!(
            "left out {} bad rows, as data.max_bad_rows allows",
            survey.bad_rows()
        );
    }
    Ok(survey)
}

pub fn resolve(mut job: Job, survey: Survey, model: ModelDescription) -> Result<Arc<ResolvedJob>> {
    job.model.threads = model.python.as_ref().map(|python| python.threads);
    let model = Arc::new(model);
    let plan = survey.plan(&job);
    let layout = model.layout(&job, plan.schedule_steps())?;
    ensure!(
        plan.eval_batches() > 0 || !job.evaluate.runs_in_training(),
        "the job has an evaluate section but no rows to score; {}",
        job.cure_for_no_eval_rows()
    );
    Ok(Arc::new(ResolvedJob {
        job,
        plan,
        layout,
        bad_rows: survey.bad_rows(),
        model: Blob::json(&*model),
        details: Box::new(Details { survey, model }),
    }))
}

struct Details {
    survey: Survey,
    model: Arc<ModelDescription>,
}

impl JobDetails for Details {
    fn describe_block(&self, block: usize) -> String {
        self.survey.describe_block(Split::Train, block)
    }

    fn accumulator(&self) -> Box<dyn Accumulator> {
        Box::new((self.model.clone(), MetricAccumulator::default()))
    }

    fn first_files(&self, job: &Job) -> Vec<(FileKey, Stamp, Measures)> {
        self.survey.first_files(job)
    }
}

impl Accumulator for (Arc<ModelDescription>, MetricAccumulator) {
    fn add(&mut self, batch: &Blob) -> Result<()> {
        self.1.merge(&batch.parse()?);
        Ok(())
    }

    fn finish(&self) -> (Value, WatchedValues) {
        let (model, sums) = self;
        (json!(model.metrics(sums)), sums.watched().to_vec())
    }
}
