//! The work behind `data.follow`: watching the files, beginning with the first ones, and replaying.

use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Executor;
use crate::data::{self, Lister};
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::control::{IDLE, REPLAYED, Workload};
use crate::distributed::follow::{Decision, Findings, History};
use crate::distributed::protocol::{Blob, JobAssignment, ListedFile, Watch};
use crate::job::{DataRoot, Job};
use crate::model::Record;

/// What stands for the survey of a first file that is not used.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Unused {
    /// `None`: it has no rows.
    cause: Option<String>,
}

pub fn survey_first_file(assigned: &JobAssignment, file: &ListedFile) -> Result<Blob> {
    let survey = data::survey_first_file(&assigned.job.parse()?, assigned.root(), file);
    Ok(match survey {
        Ok(Some(survey)) => Blob::json(&survey),
        other => Blob::json(&Unused {
            cause: other.err().map(|error| format!("{error:#}")),
        }),
    })
}

/// Takes the first files that are not used out of `surveys`, and gives the first one's error.
/// Once the job has begun it sets them aside, like any later file.
pub fn drop_unused(surveys: &mut Vec<Blob>) -> Option<String> {
    let mut first = None;
    surveys.retain(|survey| match survey.parse() {
        Ok(Unused { cause }) => {
            first = first.take().or(cause);
            false
        }
        Err(_) => true,
    });
    first
}

impl Executor {
    pub(super) fn watch(
        &self,
        assigned: &JobAssignment,
        workload: Option<&dyn Workload>,
        watch: &Watch,
    ) -> Result<Blob> {
        let survey = |file| {
            let survey = workload.context("it is not ready")?.survey(file);
            Ok(survey.map_err(|error| format!("{error:#}")))
        };
        let surveyed = watch.survey.par_iter().map(survey).collect::<Result<_>>()?;
        // A listing that hangs must not hold up the next.
        let mut lister = std::mem::take(&mut *self.lister.lock());
        lister.reused_names.clone_from(&watch.reused_names);
        let listing = lister.list(&assigned.job.parse()?, &assigned.root(), watch.since)?;
        *self.lister.lock() = lister;
        Ok(Blob::json(&Findings { surveyed, listing }))
    }

    /// What a leader that has just claimed `model_dir` starts from.
    pub(super) fn first_decisions(
        &self,
        model_dir: &ModelDir,
        record: &Record,
        is_new: bool,
    ) -> Result<Vec<Decision>> {
        let log = model_dir.segment_log(record.first_generation);
        if is_new {
            log.clear()?;
            if let Some(source) = replayed(&mut record.job.clone(), |path| self.model_dir(path))? {
                let dir = self.model_dir(record.job.replay().unwrap_or_default());
                return log.append(0, dir.segment_log(source.first_generation).read(0)?);
            }
        } else if record.job.follows() {
            log.remove_leftovers()?;
            return log.read(0);
        }
        Ok(Vec::new())
    }
}

/// The job that `job` replays, whose mode and lanes it takes.
pub fn replayed(job: &mut Job, open: impl Fn(&str) -> ModelDir) -> Result<Option<Record>> {
    let Some(path) = job.replay().map(str::to_owned) else {
        return Ok(None);
    };
    let record = open(&path).record()?;
    let record = record.filter(|record| record.job.follows()).with_context(|| {
            format!("data.replay is {path}, which holds no job with data.follow; give such a job's model_dir")
        })?;
    if let Some(conflict) = job.resume_conflict(&record.job) {
        bail!("data.replay is {path}, which holds another job: {conflict}; undo that change");
    }
    job.fill_in_from(&record.job);
    Ok(Some(record))
}

/// Whether a job that has trained all its files, and stopped for this reason, has nothing to go on for.
/// With a `root`, that includes new files.
pub fn has_ended(
    stop_reason: &str,
    (job, stored): (&Job, &Job),
    history: &History,
    root: Option<&DataRoot>,
) -> bool {
    let idle_secs = |job: &Job| job.followed()?.idle_secs;
    let is_as_patient = idle_secs(job).is_some() && idle_secs(job) <= idle_secs(stored);
    let has_no_news = |root| {
        Lister::after(history)
            .list(job, root, 0)
            .is_ok_and(|listing| {
                let mut files = listing.changed.iter();
                listing.folders.iter().any(|(_, is_seen)| *is_seen)
                    && !listing.has_failed
                    && !files.any(|(file, stamp)| history.is_new(file, *stamp) && !stamp.is_open)
            })
    };
    match stop_reason {
        REPLAYED => job.replay().is_some(),
        IDLE => is_as_patient && allows_as_much(job, stored) && root.is_none_or(has_no_news),
        _ => false,
    }
}

/// Else a file that was set aside may be good now.
fn allows_as_much(job: &Job, stored: &Job) -> bool {
    let allowed = |job: &Job| job.followed().map(|data| data.max_bad_rows);
    allowed(job) <= allowed(stored)
}
