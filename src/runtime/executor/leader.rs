//! The leader's use of `model_dir`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::Executor;
use super::claim::{ClaimedDir, last_leader, superseded};
use super::follow::{drop_unused, replayed};
use super::reopen::{Reopened, begins_anew, open_record, reopen};
use super::resolve::{merge_surveys, resolve};
use crate::data::{Dataset, NoRows};
use crate::distributed::checkpoint::{CheckpointId, Damaged, Manifest, ModelDir};
use crate::distributed::control::{
    Best, Halt, LastLeader, LeaderDone, LeaderWork, Opened, Opening, Summary,
};
use crate::distributed::protocol::{Blob, Code, JobAssignment, Message, Outcome, PartFetched};
use crate::job::{Job, WarmStartSpec};
use crate::model::{ModelDescription, Record};
use crate::storage;
use crate::warm_start::{Source, write_first_checkpoint};

impl ClaimedDir {
    /// With no checkpoint to go back to, a job with a warm start or a Python model makes one.
    fn checkpoint(
        &self,
        skip: &[CheckpointId],
        first_values: Option<Blob>,
        source: &Mutex<Option<Source>>,
    ) -> Result<LeaderDone> {
        // A shard that comes and goes has this asked again, while a large one is still being written.
        let _alone = self.parts.write();
        let (latest, job) = (self.model_dir().latest(skip)?, &self.record.job);
        if latest.is_some() || (job.warm_start.is_none() && !job.is_python()) {
            let best = self.model_dir().best()?;
            return Ok(LeaderDone::Checkpoint {
                is_best: latest.as_ref().is_some_and(|it| Some(it.name) == best),
                latest: latest.map(Arc::new),
            });
        }
        if job.is_python() && first_values.is_none() {
            return Ok(LeaderDone::NeedsFirstValues);
        }
        let name = CheckpointId {
            generation: self.generation,
            sequence: 0,
        };
        ensure!(
            !skip.contains(&name),
            "the first checkpoint, {name}, is damaged; check the disk, and start the job again"
        );
        let source = source.lock().take().map(Ok);
        let source = source
            .or_else(|| job.warm_start.as_ref().map(Source::open))
            .transpose()?;
        let first_values = first_values.as_ref().map(Blob::values);
        let manifest =
            write_first_checkpoint(&self.record, source, first_values, self.model_dir(), name)?;
        Ok(LeaderDone::Checkpoint {
            latest: Some(Arc::new(manifest)),
            is_best: false,
        })
    }
}

/// The source of the job's warm start, unless it has a checkpoint of its own.
fn source_for(job: &Job, model_dir: &ModelDir) -> Result<Option<Source>> {
    match &job.warm_start {
        Some(spec) if model_dir.latest(&[])?.is_none() => Source::open(spec).map(Some),
        _ => Ok(None),
    }
}

pub(super) fn failing(code: Code) -> impl Fn(anyhow::Error) -> Halt {
    move |error| Outcome::from_error(code, &error).into()
}

impl Executor {
    pub(super) fn for_leader(&self, term: u64, work: LeaderWork) -> Result<LeaderDone, Halt> {
        let is_summary = matches!(work, LeaderWork::Summarise { .. });
        match self.lead(term, work) {
            Err(Halt::Fail(outcome)) if is_summary => Ok(LeaderDone::NotSummarised(outcome)),
            done => done,
        }
    }

    fn lead(&self, term: u64, work: LeaderWork) -> Result<LeaderDone, Halt> {
        match work {
            LeaderWork::Open(opening) => match self.open(&opening) {
                Ok(done) => Ok(done),
                Err(error) if opening.is_takeover => Err(Halt::Resign(format!("{error:#}"))),
                Err(error) => Err(failing(Code::BadInput)(error)),
            },
            LeaderWork::MergeSurveys(job, files) => {
                self.merge(&job, files).map_err(failing(Code::BadInput))
            }
            LeaderWork::Resolve(known) => self.fit(&known).map_err(failing(Code::BadInput)),
            LeaderWork::Claim(claiming) => match self.claim(term, &claiming) {
                Err(Halt::Fail(outcome)) if claiming.is_takeover => {
                    Err(Halt::Resign(outcome.message))
                }
                claimed => claimed,
            },
            work => {
                let claimed = self
                    .claimed
                    .lock()
                    .clone()
                    .filter(|claimed| claimed.term == term);
                let claimed = claimed.ok_or_else(superseded)?;
                let is_saving = matches!(
                    work,
                    LeaderWork::Prune { .. }
                        | LeaderWork::Decide(..)
                        | LeaderWork::FindHeldSteps
                        | LeaderWork::WritePart { .. }
                        | LeaderWork::Commit { .. }
                );
                if claimed.is_in_place()? {
                    let done = under_claim(&claimed, work, &self.source);
                    // The cause may be a successor, which deletes what this leader was writing.
                    if done.is_ok() || claimed.is_in_place()? {
                        return done.map_err(failing(Code::Failed));
                    }
                }
                (self.lose_claim(&claimed, is_saving)).map_err(failing(Code::Failed))
            }
        }
    }

    fn open(&self, opening: &Opening) -> Result<LeaderDone> {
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
        let found = last_leader(&model_dir)?;
        let record = open_record(&model_dir, &opening.cluster)?;
        if let Some(id) = &opening.job_id {
            let is_ours = record.as_ref().is_some_and(|record| record.job_id == *id);
            ensure!(is_ours, "this process does not see the job in {path}");
        }
        let begin = |job_id| self.begin(opening, path.clone(), job_id, found);
        let resume = |record| self.resume(opening, path.clone(), record, found);
        let Some(record) = record else {
            return Ok(LeaderDone::Opened(Box::new(begin(self.random_name())?)));
        };
        let may_replace = match opening.job.as_ref().filter(|_| opening.may_begin) {
            Some(job) => begins_anew(&model_dir, &record, job)?,
            None => false,
        };
        let opened = match opening.is_running {
            None if may_replace => return Ok(LeaderDone::Untrained(record.job_id)),
            // It keeps the id, since workers that have met the earlier start may still run.
            Some(false) if may_replace => {
                let opened = begin(record.job_id)?;
                info!("no step was saved in {path}, so the job begins anew");
                opened
            }
            _ => resume(record)?,
        };
        Ok(LeaderDone::Opened(Box::new(opened)))
    }

    fn begin(
        &self,
        opening: &Opening,
        path: String,
        job_id: String,
        found: LastLeader,
    ) -> Result<Opened> {
        let job = opening.job.clone().filter(|_| opening.may_begin);
        let mut job = job.with_context(|| format!("this process sees no job in {path}"))?;
        let replayed = replayed(&mut job, |path| self.model_dir(path))?;
        job.fix_threads_with_lanes();
        let source = job.warm_start.as_ref().map(Source::open).transpose()?;
        if let Some(source) = &source {
            source.hand_on(&mut job)?;
        }
        *self.source.lock() = source;
        Ok(Opened {
            model_dir: path,
            data_root: opening.data_root.clone().unwrap_or_default(),
            job_id,
            job,
            is_new: true,
            survey: replayed.map_or_else(Blob::default, |it| Blob::json(&it.survey)),
            resolved: None,
            finished: false,
            found,
        })
    }

    fn resume(
        &self,
        opening: &Opening,
        path: String,
        record: Record,
        found: LastLeader,
    ) -> Result<Opened> {
        let model_dir = self.model_dir(&path);
        let job_id = record.job_id.clone();
        // This is also where members without a root of their own look, so a takeover keeps it.
        let own_root = opening.data_root.clone().filter(|_| !opening.is_takeover);
        let data_root = record.data_root(own_root);
        let given =
            (opening.job.clone()).map_or_else(|| record.job.with_sets(&opening.sets), Ok)?;
        let Reopened { job, finished } = reopen(&model_dir, &record, &given, &data_root)?;
        let survey = record.survey;
        let resolved =
            (record.model.clone()).map(|model| resolve(job.clone(), survey.clone(), model));
        let resolved = resolved.transpose()?;
        if finished && opening.has_data && !opening.is_takeover && !job.follows() {
            // No worker will check the data of a finished job.
            Dataset::check(&job, &survey, &data_root)?;
        }
        let source = source_for(&job, &model_dir)?;
        if let Some(source) = &source {
            source.confirm(&job, &survey, record.model.as_ref())?;
        }
        *self.source.lock() = source;
        Ok(Opened {
            finished,
            model_dir: path,
            data_root,
            job_id,
            job,
            is_new: false,
            survey: Blob::json(&survey),
            resolved,
            found,
        })
    }

    /// With the source of the job's warm start, if it has one.
    fn with_source<T>(
        &self,
        spec: Option<WarmStartSpec>,
        call: impl FnOnce(Option<&Source>) -> Result<T>,
    ) -> Result<T> {
        let mut source = self.source.lock();
        // The opening of an earlier term may have ended late, and taken it away.
        if let (None, Some(spec)) = (&*source, spec) {
            *source = Some(Source::open(&spec)?);
        }
        call(source.as_ref())
    }

    fn merge(&self, job: &Job, mut files: Vec<Blob>) -> Result<LeaderDone> {
        let cause = job.follows().then(|| drop_unused(&mut files)).flatten();
        let survey = self.with_source(job.warm_start.clone(), |source| {
            merge_surveys(job, &files, source)
        });
        match survey {
            Err(error) if job.follows() => {
                let other = (!error.is::<NoRows>()).then(|| format!("{error:#}"));
                Ok(LeaderDone::NotMerged(other.or(cause)))
            }
            survey => Ok(LeaderDone::Merged(Blob::json(&survey?))),
        }
    }

    /// Fits a model that a worker has just described to the stored one, or to a new job's warm start.
    fn fit(&self, known: &JobAssignment) -> Result<LeaderDone> {
        let (mut job, survey, model): (Job, _, ModelDescription) = (
            known.job.parse()?,
            known.survey.parse()?,
            known.model.parse()?,
        );
        if let Some(stored) = &known.stored {
            let record = self.model_dir(&stored.model_dir).record()?;
            if let Some(stored) = record.and_then(|record| record.model) {
                model.check_resume(&stored, &job)?;
            }
        } else {
            self.with_source(job.warm_start.clone(), |source| {
                source
                    .map(|source| source.prepare(&mut job, &survey, Some(&model)))
                    .transpose()
            })?;
        }
        resolve(job, survey, model).map(LeaderDone::Resolved)
    }
}

fn under_claim(
    claimed: &ClaimedDir,
    work: LeaderWork,
    source: &Mutex<Option<Source>>,
) -> Result<LeaderDone> {
    let model_dir = claimed.model_dir();
    Ok(match work {
        LeaderWork::FindCheckpoint { skip, first_values } => {
            claimed.checkpoint(&skip, first_values, source)?
        }
        LeaderWork::ReadPart { shard, era, part } => match model_dir.read_and_repair(&part) {
            Ok(bytes) => {
                let (file, contents) = (part.file, bytes.into());
                let fetched = PartFetched {
                    era,
                    file,
                    contents,
                };
                LeaderDone::ForShard(shard, Message::PartFetched(fetched).into())
            }
            Err(error) if error.is::<Damaged>() => LeaderDone::PartDamaged {
                era,
                message: format!("{error:#}"),
            },
            Err(error) => return Err(error),
        },
        LeaderWork::WritePart { shard, part, bytes } => {
            let _writing = claimed.parts.read();
            model_dir.put_part(&part, &bytes)?;
            LeaderDone::ForShard(shard, Message::PartStored(part.file).into())
        }
        LeaderWork::Decide(from, decisions) => {
            let log = model_dir.segment_log(claimed.record.first_generation);
            LeaderDone::Decided(from, log.append(from, decisions)?)
        }
        // Without it, no file is called deletable.
        LeaderWork::FindHeldSteps => {
            LeaderDone::HeldSteps(model_dir.steps_held_by_all().unwrap_or(0))
        }
        LeaderWork::Prune { keep } => {
            claimed.make_room(|end| model_dir.prune(end, keep));
            LeaderDone::Pruned
        }
        LeaderWork::Commit {
            manifest,
            keep,
            best,
        } => {
            model_dir.mark_best(best)?;
            match model_dir.commit(&manifest, keep) {
                Err(error) if error.is::<Damaged>() && manifest.chain.len() > 1 => {
                    warn!("{error:#}; all rows are saved again");
                    LeaderDone::ChainLost
                }
                committed => committed.map(|()| LeaderDone::Committed(manifest))?,
            }
        }
        LeaderWork::Summarise {
            mut summary,
            manifest,
            best,
            is_committing,
        } => {
            if !is_committing {
                claimed.make_room(|end| model_dir.remove_unfinished(end));
            }
            let best = best.map(|best| *best);
            describe_model(model_dir, manifest.as_deref(), best, &mut summary)?;
            let summary = serde_json::to_value(summary)?;
            model_dir.put_summary(&summary)?;
            LeaderDone::Summarised(summary)
        }
        LeaderWork::Open(_)
        | LeaderWork::MergeSurveys(..)
        | LeaderWork::Resolve(_)
        | LeaderWork::Claim(_) => {
            unreachable!("these need no claim")
        }
    })
}

/// The model is the best checkpoint if one is kept and sound, else the last.
fn describe_model(
    model_dir: &ModelDir,
    last: Option<&Manifest>,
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
            Err(error) if error.is::<Damaged>() => {
                warn!("the best checkpoint is lost, so the model is the last: {error:#}")
            }
            Err(error) => return Err(error),
        }
    }
    let Some(last) = last else { return Ok(()) };
    summary.weights_sha256 = Some(model_dir.weights_sha256(last)?);
    model_dir.mark_best(None)
}
