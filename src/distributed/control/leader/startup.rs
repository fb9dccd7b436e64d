//! From an opened `model_dir` to a claim on it. Nothing is written before the job and the data are
//! known to be right.

use std::sync::Arc;

use tracing::info;

use super::follow::FirstFiles;
use super::{Phase, Term};
use crate::cluster::Role;
use crate::distributed::control::links::Links;
use crate::distributed::control::{Claiming, LeaderDone, LeaderWork, Opened, Opening, ResolvedJob};
use crate::distributed::protocol::{
    AuxKind, Blob, Code, Empty, JobAssignment, JobInfo, Outcome, StoredJob,
};
use crate::job::Mode;

pub struct Startup {
    pub phase: Phase,
    pub opened: Option<Box<Opened>>,
    opening: Opening,
    /// Whether `model_dir` is opened again once shard 0 has answered.
    awaits_lease: bool,
    /// Of a new job with `data.follow`.
    pub first_files: Option<FirstFiles>,
}

impl Startup {
    pub fn new(opening: Opening, term: &Term, links: &mut Links) -> Self {
        term.run(LeaderWork::Open(Box::new(opening.clone())), links);
        Self {
            phase: Phase::Opening,
            opened: None,
            opening,
            awaits_lease: false,
            first_files: None,
        }
    }

    /// Whether the shards may hold steps that a checkpoint should save.
    pub fn is_running(&self, term: &Term) -> bool {
        term.shards.found_running().or(self.opening.is_running) == Some(true)
    }

    pub fn ask_if_running(&mut self, job_id: &str, term: &mut Term, links: &mut Links) {
        term.shards.ask_for_lease(job_id, links);
        self.awaits_lease = true;
    }

    /// Returns the outcome of a job that has nothing left to do.
    pub fn open(
        &mut self,
        mut opened: Box<Opened>,
        term: &mut Term,
        links: &mut Links,
    ) -> Option<Outcome> {
        links.set_timeouts(opened.job.timeouts);
        term.shards.ask_for_lease(&opened.job_id, links);
        if opened.finished {
            let message = format!(
                "the job in {} has already finished; raise {} to go on",
                opened.model_dir,
                opened.job.keys_that_extend()
            );
            return Some(Outcome::new(Code::Done, message));
        }
        let reason = settle_mode(&mut opened, term);
        info!("leading the job in {}", opened.model_dir);
        match (opened.job.train.mode, opened.job.train.batches_per_step) {
            (Some(Mode::Sync), Some(lanes)) => {
                info!("mode: sync, with batches_per_step {lanes}, because {reason}");
            }
            _ => info!("mode: async, because {reason}"),
        }
        self.phase = match &opened.resolved {
            // Its code may have been edited, unless the job is running. Shard 0 will tell.
            Some(_) if opened.job.is_python() => {
                self.opened = Some(opened);
                return None;
            }
            Some(_) => Phase::Verifying,
            None if opened.survey.data.is_empty() => ask(AuxKind::ListFiles, Phase::Listing, term),
            None => ask(AuxKind::DescribeModel, Phase::Describing, term),
        };
        assign_job(self.opened.insert(opened), term);
        None
    }

    pub fn done(&mut self, done: LeaderDone, term: &mut Term) {
        let Some(opened) = &mut self.opened else {
            return;
        };
        self.phase = match done {
            LeaderDone::Merged(survey) => {
                (opened.survey, self.first_files) = (survey, None);
                ask(AuxKind::DescribeModel, Phase::Describing, term)
            }
            LeaderDone::Resolved(resolved) => {
                opened.job = resolved.job.clone();
                opened.resolved = Some(resolved);
                Phase::Verifying
            }
            _ => return,
        };
        assign_job(opened, term);
    }

    pub fn not_merged(&mut self, cause: Option<String>) -> Result<(), Outcome> {
        self.phase = Phase::AwaitingFiles;
        (self.first_files.as_ref()).map_or(Ok(()), |first| first.not_merged(cause))
    }

    pub fn resolved(&self) -> Option<&Arc<ResolvedJob>> {
        self.opened.as_ref()?.resolved.as_ref()
    }

    pub fn advance(&mut self, term: &mut Term, links: &mut Links) -> Result<(), Outcome> {
        let is_running = term.shards.found_running();
        if is_running.is_some() && std::mem::take(&mut self.awaits_lease) {
            self.opening.is_running = is_running;
            term.run(LeaderWork::Open(Box::new(self.opening.clone())), links);
        }
        let Some(opened) = &mut self.opened else {
            return Ok(());
        };
        if let (Phase::Opening, true, Some(is_running)) =
            (self.phase, opened.job.is_python(), is_running)
        {
            opened.resolved.take_if(|_| !is_running);
            self.phase = match is_running {
                true => Phase::Verifying,
                false => ask(AuxKind::DescribeModel, Phase::Describing, term),
            };
            assign_job(opened, term);
        }
        let opened = &*opened;
        // Before the claim, this ends only the newcomer. A successor has the job that was running.
        if let Some(resolved) = opened
            .resolved
            .as_ref()
            .filter(|_| !self.opening.is_takeover)
        {
            let (reached, plan) = (term.shards.found_reached, &resolved.plan);
            (plan.refuse_ending_before(reached))
                .map_err(|error| Outcome::from_error(Code::BadInput, &error))?;
        }
        if self.phase == Phase::Listing && term.aux.is_finished() {
            let files = term.aux.gathered[0].parse::<Vec<String>>();
            let files = files.map_err(|error| Outcome::from_error(Code::Failed, &error))?;
            let tasks = files.into_iter().map(AuxKind::SurveyFile).collect();
            if opened.job.follows() {
                self.first_files = Some(FirstFiles::new(tasks, links.io.now));
                self.phase = Phase::AwaitingFiles;
            } else {
                term.aux.replace(tasks);
                self.phase = Phase::Surveying;
            }
        }
        if let (Phase::AwaitingFiles, Some(first), Some(data)) =
            (self.phase, &mut self.first_files, opened.job.followed())
            && let Some(tasks) = first.advance(data, term, links.io.now)?
        {
            term.aux.replace(tasks);
            self.phase = Phase::Surveying;
        }
        if self.phase == Phase::Surveying && term.aux.is_finished() {
            let files = std::mem::take(&mut term.aux.gathered);
            term.run(
                LeaderWork::MergeSurveys(opened.job.clone().into(), files),
                links,
            );
            self.phase = Phase::Resolving;
        }
        if self.phase == Phase::Describing
            && let Some(model) = term.aux.gathered.pop()
        {
            term.run(
                LeaderWork::Resolve(JobAssignment {
                    model,
                    ..assignment(opened, term)
                }),
                links,
            );
            self.phase = Phase::Resolving;
        }
        if let (Phase::Verifying, Some(resolved)) = (self.phase, &opened.resolved)
            && is_verified(opened, term)
            && is_running.is_some()
            && term.shards.unreachable().is_none()
        {
            let claiming = Claiming {
                opened: (**opened).clone(),
                resolved: resolved.clone(),
                is_takeover: self.opening.is_takeover,
                cluster: self.opening.cluster.clone(),
                me: term.settings.me.clone(),
                incarnation: term.settings.incarnation,
                members: term.shards.members.clone(),
            };
            term.run(LeaderWork::Claim(Box::new(claiming)), links);
            self.phase = Phase::Claiming;
        }
        Ok(())
    }

    /// What the shards are told once the claim is made.
    pub fn job_info(&self, term: &Term) -> Option<JobInfo> {
        self.opened.as_ref().map(|opened| JobInfo {
            id: opened.job_id.clone(),
            model_dir: opened.model_dir.clone(),
            shards: term.shards.peers.clone(),
            timeouts: opened.job.timeouts.into(),
        })
    }
}

fn ask(task: fn(Empty) -> AuxKind, phase: Phase, term: &mut Term) -> Phase {
    term.aux.replace(vec![task(Empty {})]);
    phase
}

fn assignment(opened: &Opened, term: &Term) -> JobAssignment {
    let model = opened.resolved.as_ref().map(|known| known.model.clone());
    JobAssignment {
        job: Blob::json(&opened.job),
        survey: opened.survey.clone(),
        model: model.unwrap_or_default(),
        data_root: opened.data_root.folder.to_string_lossy().into_owned(),
        data_root_is_explicit: opened.data_root.is_explicit,
        shards: term.shards.count() as u32,
        stored: (!opened.is_new).then(|| StoredJob {
            id: opened.job_id.clone(),
            model_dir: opened.model_dir.clone(),
        }),
    }
}

fn assign_job(opened: &Opened, term: &mut Term) {
    let assignment = assignment(opened, term);
    term.workers.assign_job(assignment, opened.job.clone());
}

/// A leader that works goes by its own copy of the data. Any other trusts a job that is running,
/// which may need a checkpoint while it has no worker, and so does one that only stays to make it.
fn is_verified(opened: &Opened, term: &Term) -> bool {
    let mut ready = term.workers.iter().filter(|worker| worker.report.ready);
    if term.settings.works(&opened.job) && term.stopping.is_none() {
        ready.any(|worker| worker.peer == term.settings.me)
    } else {
        ready.next().is_some() || term.shards.found_running() == Some(true)
    }
}

/// Fills in what the job leaves to the cluster, and returns the reason for the mode.
fn settle_mode(opened: &mut Opened, term: &Term) -> String {
    let workers = term.listed_workers(&opened.job).max(1) as u32;
    let has_ps = term.shards.peers[0].identity().role == Role::Ps;
    let train = &mut opened.job.train;
    let (mode, reason) = match train.mode {
        Some(mode) if !opened.is_new => (mode, "the job began so".into()),
        Some(mode) => (mode, "train.mode says so".into()),
        None if let Some((mode, key)) = train.implied_mode() => (mode, format!("{key} is set")),
        None if has_ps => (
            Mode::Async,
            "the cluster has a ps and train.mode is not set".into(),
        ),
        None => (
            Mode::Sync,
            "the cluster has no ps and train.mode is not set".into(),
        ),
    };
    train.mode = Some(mode);
    if mode == Mode::Sync {
        train
            .batches_per_step
            .get_or_insert(if train.lane_rates.is_empty() {
                workers
            } else {
                train.lane_rates.len() as u32
            });
    }
    reason
}
