//! Whether the job that a `model_dir` holds is replaced, goes on, or has finished.

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use super::Executor;
use super::claim::refuse_other_cluster;
use super::follow::has_ended;
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::control::EARLY_STOPPING;
use crate::distributed::protocol::Code;
use crate::job::{DataRoot, Difference, Job, WarmStartSpec};
use crate::model::Record;
use crate::warm_start::Source;

/// The job in a folder that the cluster of this name may use.
pub fn open_record(model_dir: &ModelDir, cluster: &str) -> Result<Option<Record>> {
    let record = model_dir.record()?;
    refuse_other_cluster(model_dir, cluster)?;
    ensure!(
        record.is_some() || model_dir.latest(&[])?.is_none(),
        "{} has checkpoints but no job.json; put it back, or choose another --model_dir",
        model_dir.describe()
    );
    Ok(record)
}

/// Whether `job` takes the place of a stored one that has saved no step. A warm start that has its
/// checkpoint of step 0 resumes from that instead, if its source has gone.
pub fn begins_anew(model_dir: &ModelDir, record: &Record, job: &Job) -> Result<bool> {
    // The files that have come since would count as first files, and get their epochs.
    let has_failed = |summary: serde_json::Value| summary["exit_code"] == Code::BadInput as u8;
    if job.follows()
        && job.resume_conflict(&record.job).is_none()
        && !model_dir.summary()?.is_some_and(has_failed)
    {
        return Ok(false);
    }
    let has_lost_source = || match (&job.warm_start, &record.job.warm_start) {
        (Some(given), Some(began)) => {
            (&given.from, &given.pretrained) == (&began.from, &began.pretrained)
                && Source::open(given).is_err()
        }
        _ => false,
    };
    Ok(model_dir.is_untrained()? && (model_dir.checkpoints()?.is_empty() || !has_lost_source()))
}

/// A stored job that is started again.
pub struct Reopened {
    pub job: Job,
    pub finished: bool,
}

/// Refuses each change in `given` that the job in `model_dir` could not follow.
pub fn reopen(
    model_dir: &ModelDir,
    record: &Record,
    given: &Job,
    root: &DataRoot,
) -> Result<Reopened> {
    let path = model_dir.describe();
    let job = resumed(record, given, &path)?;
    // Only an engine knows its layers, and a wrong name would end every worker of a running job.
    if job.model.watch != record.job.model.watch {
        crate::engine::build(
            &job,
            &record.survey,
            record.model.as_ref(),
            &Default::default(),
        )?;
    }
    // A job whose model is damaged goes on from the checkpoint before.
    let finished =
        is_finished(model_dir, record, &job, Some(root))? && model_dir.has_final_model()?;
    if !finished {
        if record.job.evaluate.keep_best && !job.evaluate.keep_best {
            warn!(
                "the job in {path} had evaluate.keep_best; without it, its best checkpoint will be deleted"
            );
        }
        let reached = model_dir.latest(&[])?.map_or(0, |last| last.reached());
        record.survey.plan(&job).refuse_ending_before(reached)?;
        for Difference { key, ours, theirs } in job.changes_from(&record.job) {
            info!("{key} was {theirs}, and is {ours} from here on");
        }
        return Ok(Reopened { job, finished });
    }
    let mut asked = job.clone();
    asked.warm_start = (asked.warm_start).or_else(|| given.warm_start.clone());
    if let Some(change) = asked.changes_from(&record.job).first() {
        bail!(
            "the job in {path} has already finished, with other settings: {change}; choose another \
             --model_dir to train with these, or raise {} to go on with them",
            job.keys_that_extend()
        );
    }
    if let Some(change) = asked.first_difference(&record.job) {
        warn!("{change}, in {path}; that has no effect, since the job has finished");
    }
    Ok(Reopened { job, finished })
}

/// The stored job, with those changes in `given` that its checkpoints can follow.
fn resumed(record: &Record, given: &Job, path: &str) -> Result<Job> {
    let mut job = given.clone();
    if let Some(conflict) = job.resume_conflict(&record.job) {
        bail!(
            "{path} holds another job: {} is {} there but {} here; undo that change, or choose \
             another --model_dir",
            conflict.key,
            conflict.theirs,
            conflict.ours
        );
    }
    // The source may have moved, but a job that began warm stays so, and one that did not cannot.
    job.warm_start = record
        .job
        .warm_start
        .clone()
        .map(|began| match job.warm_start.take() {
            Some(given) => WarmStartSpec {
                adam_steps: began.adam_steps,
                holdout: began.holdout,
                ..given
            },
            None => began,
        });
    job.read_like(&record.job);
    job.fill_in_from(&record.job);
    job.validate()
        .with_context(|| format!("with the mode that the job in {path} began with"))?;
    Ok(job)
}

/// With a `root`, a job that follows files goes on if there are new ones.
fn is_finished(
    model_dir: &ModelDir,
    record: &Record,
    job: &Job,
    root: Option<&DataRoot>,
) -> Result<bool> {
    let Some(summary) = model_dir.finished_summary()? else {
        return Ok(false);
    };
    let Some(latest) = model_dir.latest(&[])? else {
        return Ok(false);
    };
    let stop_reason = summary["stop_reason"].as_str().unwrap_or_default();
    let stopped_early = stop_reason == EARLY_STOPPING
        && record.job.evaluate.early_stopping == job.evaluate.early_stopping;
    let (plan, history) = model_dir.history(record, job)?;
    if let Some(history) = history.filter(|_| plan.can_grow())
        && !has_ended(stop_reason, (job, &record.job), &history, root)
    {
        return Ok(false);
    }
    Ok(stopped_early || latest.ledger.covers(0..plan.steps()))
}

impl Executor {
    pub(super) fn has_finished(
        &self,
        path: &str,
        job: Option<&Job>,
        sets: &[String],
        own_root: Option<DataRoot>,
        is_newcomer: bool,
    ) -> Result<bool> {
        let model_dir = self.model_dir(path);
        if model_dir.finished_summary()?.is_none() {
            return Ok(false);
        }
        let record = model_dir.record()?.context("no job")?;
        let job = job.map_or_else(|| record.job.with_sets(sets), |job| Ok(job.clone()))?;
        let job = resumed(&record, &job, path)?;
        let root = is_newcomer.then(|| record.data_root(own_root));
        let finished = is_finished(&model_dir, &record, &job, root.as_ref())?
            && (!is_newcomer || model_dir.has_final_model()?);
        if let Some(change) = job.changes_from(&record.job).first().filter(|_| finished) {
            warn!("{change}, in {path}; that has no effect, since the job has finished");
        }
        Ok(finished)
    }
}
