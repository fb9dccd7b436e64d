//! From an opened `model_dir` to a claim on it. Nothing is written before the job and the data are
//! known to be right.

use std::sync::Arc;

use tracing::{info, warn};

use super::{Chronicle, Leader, Phase};
use crate::checkpoint::Record;
use crate::cluster::Role;
use crate::control::links::Links;
use crate::control::node::role_works;
use crate::control::{Blueprint, Halt, LeaderWork, Opened};
use crate::data::{Split, Survey};
use crate::job::{Job, Mode};
use crate::protocol::{Brief, Chore, Code, Finding, JobInfo, Outcome};

impl Leader {
    pub(super) fn opened(&mut self, mut opened: Box<Opened>, links: &mut Links) {
        if !matches!(self.phase, Phase::Opening) {
            return;
        }
        links.set_timeouts(opened.job.timeouts);
        self.shards.ask_for_lease(&opened.job_id, links);
        if opened.finished {
            let keys = match opened.job.evaluate.early_stopping {
                Some(_) => "evaluate.early_stopping.patience, train.epochs",
                None => "train.epochs",
            };
            let message = format!(
                "the job in {} has already finished; raise {keys} or train.max_steps to go on",
                opened.model_dir
            );
            return self.end(Outcome::new(Code::Done, message), links);
        }
        let reason = self.settle_mode(&mut opened);
        info!("leading the job in {}", opened.model_dir);
        match (opened.job.train.mode, opened.job.train.batches_per_step) {
            (Some(Mode::Sync), Some(lanes)) => {
                info!("mode: sync, with batches_per_step {lanes}, because {reason}");
            }
            _ => info!("mode: async, because {reason}"),
        }
        self.blueprint = opened.stored.take();
        self.opened = Some(opened);
        self.brief();
        if self.blueprint.is_some() {
            self.enter(Phase::Verifying);
        } else {
            self.chores.replace(vec![Chore::List]);
            self.enter(Phase::Listing);
        }
    }

    fn listed_workers(&self, job: &Job) -> usize {
        self.settings
            .listed
            .iter()
            .filter(|member| role_works(member.role, job))
            .count()
    }

    /// Fills in what the job leaves to the cluster, and returns the reason for the mode.
    fn settle_mode(&self, opened: &mut Opened) -> String {
        let workers = self.listed_workers(&opened.job).max(1) as u32;
        let has_ps = self.shards.peers[0].identity.role == Role::Ps;
        let train = &mut opened.job.train;
        let (mode, reason) = match train.mode {
            Some(mode) if opened.stored.is_some() => (mode, "the job began so".into()),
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

    pub(super) fn has_lost_all_workers_to_trouble(&self) -> bool {
        let listed = self
            .opened
            .as_ref()
            .map_or(0, |opened| self.listed_workers(&opened.job));
        !self.crew.has_worker() && self.crew.troubled.len() >= listed
    }

    fn brief(&mut self) {
        let Some(opened) = &self.opened else { return };
        self.crew.set_brief(Brief {
            job: opened.job.clone(),
            survey: self
                .blueprint
                .as_ref()
                .map(|blueprint| blueprint.survey.clone()),
            data_root: opened.data_root.clone(),
            shards: self.shards.count(),
        });
    }

    pub(super) fn start(&mut self, links: &mut Links) -> Result<(), Halt> {
        match self.phase {
            Phase::Listing if self.chores.is_finished() => {
                let Some(Finding::Files(files)) = self.chores.gathered.pop() else {
                    return Ok(());
                };
                self.chores
                    .replace(files.into_iter().map(Chore::Survey).collect());
                self.enter(Phase::Surveying);
            }
            Phase::Surveying if self.chores.is_finished() => {
                self.merge_survey()
                    .map_err(|error| Outcome::from_error(Code::BadInput, &error))?;
                self.brief();
                self.enter(Phase::Verifying);
            }
            Phase::Verifying => self.claim_once_verified(links),
            _ => {}
        }
        Ok(())
    }

    fn merge_survey(&mut self) -> anyhow::Result<()> {
        let Some(opened) = &mut self.opened else {
            return Ok(());
        };
        let files = self
            .chores
            .gathered
            .drain(..)
            .filter_map(|finding| match finding {
                Finding::Survey(file) => Some(*file),
                _ => None,
            });
        let mut survey = Survey::merge(&opened.job, files.collect())?;
        if let Some(source) = &opened.source {
            source.prepare(&mut opened.job, &mut survey)?;
        }
        if opened.job.has_data() {
            let (train, eval) = (survey.rows(Split::Train), survey.rows(Split::Eval));
            info!("survey: {train} rows to train on, {eval} to evaluate");
        }
        if survey.bad_rows() > 0 {
            warn!(
                "left out {} bad rows, as data.max_bad_rows allows",
                survey.bad_rows()
            );
        }
        self.blueprint = Some(Arc::new(Blueprint::new(opened.job.clone(), survey)?));
        self.is_new = true;
        Ok(())
    }

    fn claim_once_verified(&mut self, links: &mut Links) {
        let Some(opened) = &self.opened else { return };
        // A leader that works goes by its own copy. Any other trusts a job that is running, which
        // may need a checkpoint while it has no worker.
        let mut ready = self
            .crew
            .followers
            .values()
            .filter(|follower| follower.report.ready);
        let is_verified = if self.settings.works(&opened.job) {
            ready.any(|follower| follower.peer == self.settings.me)
        } else {
            ready.next().is_some() || self.shards.found_running() == Some(true)
        };
        if !is_verified || self.shards.unreachable().is_some() {
            return;
        }
        let Blueprint { job, survey, .. } = &*self.blueprint();
        let (id, data_root) = (opened.job_id.clone(), opened.data_root.clone());
        let claim = LeaderWork::Claim {
            model_dir: opened.model_dir.clone(),
            source: self.opened.as_mut().and_then(|opened| opened.source.take()),
            record: Box::new(Record::new(id, job.clone(), survey.clone(), data_root)),
            is_new: self.is_new,
            is_takeover: !self.settings.is_chief,
            cluster: self.cluster.clone(),
        };
        self.run(claim, links);
        self.enter(Phase::Claiming);
    }

    pub(super) fn claimed(&mut self, generation: u64, nonce: String, links: &mut Links) {
        let (Phase::Claiming, Some(opened)) = (&self.phase, &self.opened) else {
            return;
        };
        let job = JobInfo {
            id: opened.job_id.clone(),
            model_dir: opened.model_dir.clone(),
            shards: self.shards.peers.clone(),
            timeouts: opened.job.timeouts,
        };
        let model_dir = opened.model_dir.clone();
        self.shards.attach(generation, job, nonce, links);
        self.chronicle(
            Chronicle::Claimed {
                model_dir,
                generation,
            },
            links,
        );
        self.enter(Phase::Gathering);
    }
}
