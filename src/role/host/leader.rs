//! The leader's use of `model_dir`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::Host;
use crate::checkpoint::{Claim, Damaged, Manifest, ModelDir, Name, Record};
use crate::control::{
    Best, Blueprint, EARLY_STOPPING, Halt, LeaderDone, LeaderWork, Opened, Opening, Summary,
};
use crate::data::Dataset;
use crate::job::{Job, WarmStartSpec};
use crate::protocol::{Code, Outcome};
use crate::storage::{self, Hold};
use crate::warm::Source;

/// A term's claim on `model_dir`.
pub struct Tenure {
    term: u64,
    model_dir: ModelDir,
    generation: u64,
    nonce: String,
    record: Box<Record>,
    /// Kept from the opening until it is used.
    source: Mutex<Option<Box<Source>>>,
    _hold: Hold,
}

impl Tenure {
    /// With no checkpoint to go back to, a job with a warm start makes one.
    fn checkpoint(&self, skip: &[Name]) -> Result<Option<Manifest>> {
        let (latest, source) = (self.model_dir.latest(skip)?, self.source.lock().take());
        let (None, Some(spec)) = (&latest, &self.record.job.warm_start) else {
            return Ok(latest);
        };
        let name = Name {
            generation: self.generation,
            sequence: 0,
        };
        let source = source.map_or_else(|| Source::open(spec).map(Box::new), Ok)?;
        ensure!(
            !skip.contains(&name),
            "the warm start's checkpoint {name} is damaged; check the disk, and start the job again"
        );
        source.write(&self.record, &self.model_dir, name).map(Some)
    }
}

/// The source of the job's warm start, unless it has a checkpoint of its own.
fn source_for(job: &Job, model_dir: &ModelDir) -> Result<Option<Box<Source>>> {
    match &job.warm_start {
        Some(spec) if model_dir.latest(&[])?.is_none() => Ok(Some(Box::new(Source::open(spec)?))),
        _ => Ok(None),
    }
}

fn failing(code: Code) -> impl Fn(anyhow::Error) -> Halt {
    move |error| Outcome::from_error(code, &error).into()
}

impl Host {
    pub(super) fn for_leader(&self, term: u64, work: LeaderWork) -> Result<LeaderDone, Halt> {
        match work {
            LeaderWork::Open(opening) => match self.open(&opening) {
                Ok(opened) => Ok(LeaderDone::Opened(Box::new(opened))),
                // A worker that cannot take over can still work.
                Err(error) if opening.job_id.is_some() => Err(Halt::Resign(format!("{error:#}"))),
                Err(error) => Err(failing(Code::BadInput)(error)),
            },
            LeaderWork::Claim {
                model_dir,
                record,
                source,
                is_new,
                is_takeover,
                cluster,
            } => match self.claim(
                term,
                self.model_dir(&model_dir),
                record,
                source,
                is_new,
                cluster,
            ) {
                Err(Halt::Fail(outcome)) if is_takeover => Err(Halt::Resign(outcome.message)),
                claimed => claimed,
            },
            work => {
                let tenure = self
                    .tenure
                    .lock()
                    .clone()
                    .filter(|tenure| tenure.term == term);
                let superseded = || Halt::Resign("model_dir has a later claim".into());
                let tenure = tenure.ok_or_else(superseded)?;
                let latest = tenure
                    .model_dir
                    .latest_claim()
                    .map_err(failing(Code::Failed))?;
                if latest.is_some_and(|(generation, ..)| generation > tenure.generation) {
                    return Err(superseded());
                }
                // Writing on would leave checkpoints without a job, or among those of another.
                if !tenure.model_dir.has_claim(tenure.generation, &tenure.nonce) {
                    return Err(failing(Code::Failed)(anyhow::anyhow!(
                        "{} was deleted or replaced while the job ran, or cannot be read; put it \
                         back and start the job again",
                        tenure.model_dir.describe()
                    )));
                }
                in_tenure(&tenure, work).map_err(failing(Code::Failed))
            }
        }
    }

    fn open(&self, opening: &Opening) -> Result<Opened> {
        let path = match &opening.model_dir {
            Some(path) => path.clone(),
            None => {
                let path = std::path::absolute(storage::new_run_dir()?)?
                    .display()
                    .to_string();
                info!("no --model_dir was given, so this run is in {path}");
                path
            }
        };
        let model_dir = self.model_dir(&path);
        let record = model_dir.record()?;
        if let Some(id) = &opening.job_id {
            let is_ours = record.as_ref().is_some_and(|record| record.job_id == *id);
            ensure!(is_ours, "this process does not see the job in {path}");
        }
        refuse_if_in_use(&model_dir, &opening.cluster)?;
        let Some(record) = record else {
            ensure!(
                model_dir.latest(&[])?.is_none(),
                "{path} has checkpoints but no job.json; put it back, or choose another --model_dir"
            );
            let job = opening.job.clone().context("no job was given")?;
            return Ok(Opened {
                source: source_for(&job, &model_dir)?,
                model_dir: path,
                data_root: opening.data_root.clone().unwrap_or_default(),
                job_id: self.random_name(),
                job,
                stored: None,
                finished: false,
            });
        };
        let (job_id, data_root) = (record.job_id.clone(), record.data_root.clone());
        // This is also where members without a root of their own look, so a takeover keeps it.
        let own_root = opening
            .data_root
            .clone()
            .filter(|_| opening.job_id.is_none());
        let data_root = own_root.unwrap_or(data_root);
        let stored = resumed(record, opening.job.as_ref(), &path)?;
        let finished = is_finished(&model_dir, &stored)?;
        if !finished {
            refuse_shorter_plan(&model_dir, &stored)?;
        } else if opening.has_data && opening.job_id.is_none() {
            // No worker will check the data of a finished job.
            Dataset::open(&stored.job, &stored.survey, Path::new(&data_root))?;
        }
        let source = source_for(&stored.job, &model_dir)?;
        if let Some(source) = &source {
            source.confirm(&stored.job, &stored.survey)?;
        }
        Ok(Opened {
            source,
            finished,
            model_dir: path,
            data_root,
            job_id,
            job: stored.job.clone(),
            stored: Some(Arc::new(stored)),
        })
    }

    pub(super) fn has_finished(
        &self,
        path: &str,
        job: Option<&Job>,
        sets: &[String],
    ) -> Result<bool> {
        let model_dir = self.model_dir(path);
        if finished_summary(&model_dir)?.is_none() {
            return Ok(false);
        }
        let record = model_dir.record()?.context("no job")?;
        let job = job.map_or_else(|| record.job.with_sets(sets), |job| Ok(job.clone()))?;
        is_finished(&model_dir, &resumed(record, Some(&job), path)?)
    }

    fn claim(
        &self,
        term: u64,
        model_dir: ModelDir,
        record: Box<Record>,
        source: Option<Box<Source>>,
        is_new: bool,
        cluster: String,
    ) -> Result<LeaderDone, Halt> {
        let bad_input = failing(Code::BadInput);
        refuse_if_in_use(&model_dir, &cluster).map_err(&bad_input)?;
        let stored = model_dir.record().map_err(&bad_input)?;
        if is_new && stored.is_some() {
            return Err(Halt::Resign(
                "another process began a job in model_dir meanwhile".into(),
            ));
        }
        let nonce = self.random_name();
        let leader = format!("process {}", std::process::id());
        let claim = Claim {
            leader,
            cluster,
            nonce: nonce.clone(),
        };
        let write = || {
            let (generation, hold) = model_dir.claim(&claim)?;
            // Two jobs may have passed the check above at the same moment. The later one yields.
            if let Some(rival) = model_dir.held_claim(generation - 1)? {
                ensure!(rival.cluster == claim.cluster, in_use(&model_dir, &rival));
            }
            model_dir.remove_summary()?;
            if stored.as_ref() != Some(&record) {
                model_dir.put_record(&record)?;
            }
            Ok((generation, hold))
        };
        let (generation, hold) = write().map_err(&bad_input)?;
        let mut tenure = self.tenure.lock();
        if tenure.as_ref().is_none_or(|tenure| tenure.term < term) {
            *tenure = Some(Arc::new(Tenure {
                term,
                model_dir,
                generation,
                nonce: nonce.clone(),
                record,
                source: Mutex::new(source),
                _hold: hold,
            }));
        }
        Ok(LeaderDone::Claimed { generation, nonce })
    }
}

fn in_tenure(tenure: &Tenure, work: LeaderWork) -> Result<LeaderDone> {
    let model_dir = &tenure.model_dir;
    Ok(match work {
        LeaderWork::FindCheckpoint { skip } => {
            LeaderDone::Checkpoint(tenure.checkpoint(&skip)?.map(Arc::new))
        }
        LeaderWork::ReadPart { shard, era, part } => match model_dir.read_part(&part) {
            Ok(bytes) => LeaderDone::PartRead {
                shard,
                era,
                file: part.file,
                bytes,
            },
            Err(error) if error.is::<Damaged>() => LeaderDone::PartDamaged {
                era,
                message: format!("{error:#}"),
            },
            Err(error) => return Err(error),
        },
        LeaderWork::WritePart { shard, part, bytes } => {
            model_dir.put_part(&part, &bytes)?;
            LeaderDone::PartWritten {
                shard,
                file: part.file,
            }
        }
        LeaderWork::Commit {
            manifest,
            keep,
            best,
        } => {
            model_dir.mark_best(best)?;
            model_dir.commit(&manifest, keep)?;
            LeaderDone::Committed(manifest)
        }
        LeaderWork::Summarise {
            mut summary,
            manifest,
            best,
        } => {
            if let Some(manifest) = manifest {
                describe_model(model_dir, &manifest, best.map(|best| *best), &mut summary)?;
            }
            let summary = serde_json::to_value(summary)?;
            model_dir.put_summary(&summary)?;
            LeaderDone::Summarised(summary)
        }
        LeaderWork::Open(_) | LeaderWork::Claim { .. } => unreachable!("these need no tenure"),
    })
}

/// The model is the best checkpoint if one is kept and sound, else the last.
fn describe_model(
    model_dir: &ModelDir,
    last: &Manifest,
    best: Option<Best>,
    summary: &mut Summary,
) -> Result<()> {
    if let Some(Best {
        step,
        metrics,
        checkpoint: Some(name),
    }) = best
    {
        match model_dir
            .read_manifest(name)
            .and_then(|best| model_dir.weights_sha256(&best))
        {
            Ok(digest) => {
                (summary.best_step, summary.eval) = (Some(step), Some(metrics));
                summary.weights_sha256 = Some(digest);
                return model_dir.mark_best(Some(name));
            }
            Err(error) => warn!("the best checkpoint is lost, so the model is the last: {error:#}"),
        }
    }
    summary.weights_sha256 = Some(model_dir.weights_sha256(last)?);
    model_dir.mark_best(None)
}

fn in_use(model_dir: &ModelDir, claim: &Claim) -> String {
    format!(
        "{} is in use by another job, led by {}; stop that job, or choose another --model_dir",
        model_dir.describe(),
        claim.leader
    )
}

/// A frozen leader of our own cluster still holds its claim, and may be superseded.
fn refuse_if_in_use(model_dir: &ModelDir, cluster: &str) -> Result<()> {
    match model_dir.latest_claim()? {
        Some((_, claim, true)) if claim.cluster != cluster => bail!(in_use(model_dir, &claim)),
        _ => Ok(()),
    }
}

/// The stored job, with those changes in `given` that its checkpoints can follow.
fn resumed(record: Record, given: Option<&Job>, path: &str) -> Result<Blueprint> {
    let mut job = given.unwrap_or(&record.job).clone();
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
        .map(|began| match job.warm_start.take() {
            Some(given) => WarmStartSpec {
                adam_steps: began.adam_steps,
                ..given
            },
            None => began,
        });
    job.train.mode = record.job.train.mode;
    job.train.batches_per_step = record.job.train.batches_per_step;
    job.validate()
        .with_context(|| format!("with the mode that the job in {path} began with"))?;
    Blueprint::new(job, record.survey)
}

fn refuse_shorter_plan(model_dir: &ModelDir, Blueprint { plan, .. }: &Blueprint) -> Result<()> {
    let last = model_dir
        .latest(&[])?
        .and_then(|latest| latest.ledger.ranges().last());
    let reached = last.map_or(0, |steps| steps.end);
    ensure!(
        reached <= plan.steps(),
        "the job in {} has reached step {reached}, but would now end at step {}; raise train.epochs or train.max_steps, or choose another --model_dir",
        model_dir.describe(),
        plan.steps()
    );
    Ok(())
}

fn finished_summary(model_dir: &ModelDir) -> Result<Option<serde_json::Value>> {
    Ok(model_dir
        .summary()?
        .filter(|summary| summary["status"] == "finished"))
}

fn is_finished(model_dir: &ModelDir, Blueprint { job, plan, .. }: &Blueprint) -> Result<bool> {
    let Some(summary) = finished_summary(model_dir)? else {
        return Ok(false);
    };
    let Some(latest) = model_dir.latest(&[])? else {
        return Ok(false);
    };
    let is_as_patient =
        |record: Record| record.job.evaluate.early_stopping == job.evaluate.early_stopping;
    let stopped_early =
        summary["stop_reason"] == EARLY_STOPPING && model_dir.record()?.is_some_and(is_as_patient);
    Ok(stopped_early || latest.ledger.covers(0..plan.steps()))
}
