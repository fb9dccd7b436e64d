//! One term of leadership. The leader keeps nothing that a successor cannot rebuild from `model_dir`
//! and the shards.
//!
//! `Leader` hands each event to the part that it concerns: `Startup` until the job is claimed, then
//! the `Session`, which is the monitored loop, and last the `Shutdown`. Events only record facts;
//! `advance` then does whatever those facts call for.

mod aux_tasks;
mod checkpoints;
mod dealing;
mod era;
mod evaluation;
mod follow;
mod hooks;
mod session;
mod shards;
mod shutdown;
mod startup;
mod status;
mod term;
mod workers;

use std::time::Duration;

use tracing::{info, warn};

pub use follow::{IDLE, REPLAYED};
pub use hooks::Best;
pub use session::EARLY_STOPPING;
pub use status::{
    Progress, Summary, TrainingEvent, explain, saved_best, saved_evaluation, saved_metrics,
};

use super::links::{Links, Signal, Target};
use super::waiting::Waiting;
use super::{Halt, LeaderDone, LeaderWork, Now, Opening, Settings, Telemetry, seconds};
use crate::distributed::protocol::{
    Code, JobStatus, Ledger, LinkId, MemberState, Members, Message, Outcome, Peer, Report,
};
use follow::Watcher;
use session::Session;
use shutdown::{End, Shutdown};
use startup::Startup;
use status::StatusTracker;
use term::Term;
use workers::WorkerState;

/// After SIGTERM, how long it may take to claim a running job, for its shards to answer, and for
/// them to agree on a cut.
const STOP_CLAIM_LIMIT: Duration = Duration::from_secs(12);
const STOP_GATHER_LIMIT: Duration = Duration::from_secs(2);
const STOP_CUT_LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Opening,
    /// For the lease and the list of files.
    Listing,
    /// For the first of those that are followed.
    AwaitingFiles,
    Surveying,
    /// For a worker to describe the model.
    Describing,
    Resolving,
    /// For a worker to find that its data matches the survey.
    Verifying,
    Claiming,
    /// For every shard to say where it stands.
    Gathering,
    FindingCheckpoint,
    /// For a worker's first values.
    Initialising,
    Loading,
    Training,
    Evaluating,
    Ending,
}

pub struct Leader {
    term: Term,
    startup: Startup,
    session: Option<Session>,
    shutdown: Option<Shutdown>,
    status: StatusTracker,
    /// As of the last event.
    phase: Phase,
    /// For a worker, while there is none.
    lonely: Waiting,
}

impl Leader {
    pub fn new(
        term: u64,
        opening: Opening,
        shards: Vec<Peer>,
        members: Members,
        settings: &Settings,
        links: &mut Links,
    ) -> Self {
        let mut term = Term::new(term, shards, settings);
        term.shards.members = members;
        Self {
            startup: Startup::new(opening, &term, links),
            term,
            session: None,
            shutdown: None,
            status: StatusTracker::default(),
            phase: Phase::Opening,
            lonely: Waiting::default(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.shutdown.as_ref().is_some_and(|end| end.is_over)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.shutdown.as_ref().map(|end| &end.outcome)
    }

    /// An end that holds for this process even if another one leads on.
    pub fn own_failure(&self) -> Option<&Outcome> {
        let end = self.shutdown.as_ref()?;
        (!end.is_unconfirmed_finish()).then_some(&end.outcome)
    }

    /// It has not claimed the job and cannot reach the lease, so another may be leading.
    pub fn is_shut_out(&self) -> bool {
        self.session.is_none()
            && self.shutdown.is_none()
            && self.term.shards.unreachable() == Some(0)
    }

    /// It has claimed the job and lost a shard, so a successor may even have finished.
    pub fn is_cut_off(&self) -> bool {
        self.has_claimed() && self.shutdown.is_none() && self.term.shards.unreachable().is_some()
    }

    pub fn has_claimed(&self) -> bool {
        self.session.is_some()
    }

    /// It found no job in `model_dir`, and has not yet stored its own.
    pub fn is_beginning_job(&self) -> bool {
        !self.has_claimed() && (self.startup.opened.as_ref()).is_some_and(|opened| opened.is_new)
    }

    pub fn stop(&mut self, now: Now) {
        self.term.stopping = Some(now);
    }

    pub fn step_down(&mut self, links: &mut Links) {
        self.term.shards.hang_up(links);
        self.term.workers.hang_up(links);
    }

    pub fn worker_joined(
        &mut self,
        link: LinkId,
        peer: Peer,
        links: &mut Links,
    ) -> Result<(), Halt> {
        self.status.arrived(peer.identity(), links);
        if peer != self.term.settings.me {
            info!("{peer} has joined");
        }
        self.term.workers.join(link, peer);
        Ok(())
    }

    /// `None` also once the job is ending, when going is no news.
    fn remove_worker(
        &mut self,
        link: LinkId,
        how: MemberState,
        links: &mut Links,
    ) -> Option<WorkerState> {
        let worker = self
            .term
            .workers
            .remove(link)
            .filter(|_| self.shutdown.is_none())?;
        self.status.departed(&worker.peer, how, links);
        Some(worker)
    }

    pub fn worker_gone(&mut self, link: LinkId, links: &mut Links) -> Result<(), Halt> {
        let Some(worker) = self.remove_worker(link, MemberState::Lost, links) else {
            return Ok(());
        };
        if worker.works && self.term.workers.has_worker() {
            warn!("lost {}; others take over its work", worker.peer);
        } else {
            warn!("lost {}", worker.peer);
        }
        if let (
            Phase::Training,
            Some(Session {
                dealer, job, era, ..
            }),
        ) = (self.phase, &mut self.session)
        {
            dealer.count_death(&worker, job, &era.done)?;
        }
        Ok(())
    }

    pub fn worker_message(
        &mut self,
        link: LinkId,
        message: Message,
        links: &mut Links,
    ) -> Result<(), Halt> {
        match message {
            Message::Report(report) => self.reported(link, report, links),
            Message::AuxResult(result) if result.is_of_watch => {
                if self.awaits_files() {
                    self.term.stalled.end();
                }
                self.term.watch.found(result.number, result.result);
            }
            Message::AuxResult(result) => {
                self.term.stalled.end();
                self.term.aux.found(result.number, result.result);
            }
            Message::Leave(_)
                if let Some(worker) = self.remove_worker(link, MemberState::Left, links) =>
            {
                info!(
                    "{} has left, and handed its work back",
                    worker.peer.identity()
                );
            }
            Message::WorkerError(error)
                if let Some(worker) = self.remove_worker(link, MemberState::Lost, links) =>
            {
                let message = format!("{}: {}", worker.peer.identity(), error.message);
                self.term.workers.failed.insert(worker.peer.identity());
                let listed = self
                    .startup
                    .opened
                    .as_ref()
                    .map_or(0, |opened| self.term.listed_workers(&opened.job));
                let workers = &self.term.workers;
                if error.ends_job || (!workers.has_worker() && workers.failed.len() >= listed) {
                    return Err(Outcome::new(error.code(), message).into());
                }
                warn!("going on without {message}");
            }
            _ => {}
        }
        Ok(())
    }

    fn reported(&mut self, link: LinkId, mut report: Report, links: &mut Links) {
        if let Some(Session { job, plan, era, .. }) = &mut self.session
            && report.era.is_some()
            && report.era == era.id
        {
            // A step outside the plan would reach no shard, and every later cut would wait for it.
            let planned = Ledger::from(0..plan.steps());
            era.add_steps(&report.finished.intersection(&planned), &mut self.term);
            self.status.reported(&report, job, links.io.now);
            for watched in report.watched.drain(..) {
                links.io.show(Telemetry::Watched(watched));
            }
        }
        if let Some(worker) = self.term.workers.get_mut(link) {
            if report.stuck_reading && !worker.report.stuck_reading {
                let cause = report
                    .unreadable
                    .as_ref()
                    .map(|it| format!(" ({})", it.cause));
                warn!(
                    "{} is stuck reading{}; others take over its work",
                    worker.peer,
                    cause.unwrap_or_default()
                );
            }
            if report.stuck_computing && !worker.report.stuck_computing {
                warn!(
                    "a step by {} takes unusually long (timeouts.read_secs); any other worker may \
                     take over its work until it ends",
                    worker.peer
                );
            }
            worker.report = report;
        }
    }

    pub fn shard_signal(&mut self, signal: Signal, links: &mut Links) -> Result<(), Halt> {
        let term = &mut self.term;
        let session = self.session.as_mut().filter(|_| self.shutdown.is_none());
        match signal {
            Signal::Up(Target::Control(shard)) => {
                self.status
                    .arrived(term.shards.peers[shard].identity(), links);
                term.shards.came_up(shard, links);
            }
            Signal::Down(Target::Control(shard)) => {
                let peer = &term.shards.peers[shard];
                let is_told =
                    (self.shutdown.as_ref()).is_some_and(|end| end.told_shards.contains(&shard));
                if is_told {
                    links.hang_up(Target::Control(shard));
                }
                if term.shards.is_up(shard) {
                    let has_left =
                        is_told || term.shards.status(shard).is_some_and(|it| it.leaving);
                    let how = if has_left {
                        MemberState::Left
                    } else {
                        MemberState::Lost
                    };
                    self.status.departed(peer, how, links);
                }
                if let Some(session) = session.filter(|_| self.phase != Phase::Gathering) {
                    warn!("lost {peer}; training waits for its return");
                    session.lose_shard(term);
                }
                term.shards.went_down(shard);
            }
            Signal::Heard(Target::Control(shard), Message::ClusterState(state)) => {
                term.shards.take_cluster_state(shard, &state, links);
            }
            Signal::Heard(Target::Control(shard), Message::ShardStatus(status)) => {
                term.shards.reported(shard, status);
                if let Some(Session { job, era, .. }) = session {
                    era.count_ledgers(job.job.train.is_sync(), term);
                }
            }
            Signal::Heard(Target::Control(shard), message) if let Some(session) = session => {
                term.stalled.end();
                session.transfer(shard, message, term, links)?;
            }
            Signal::Failed(_, outcome) => return Err(outcome.into()),
            _ => {}
        }
        Ok(())
    }

    pub fn done(&mut self, done: LeaderDone, links: &mut Links) -> Result<(), Halt> {
        let (term, now) = (&mut self.term, links.io.now);
        if let LeaderDone::Committed(saved) = &done {
            info!(
                "saved checkpoint {}, at step {}",
                saved.name,
                saved.ledger.count()
            );
        }
        match (done, &mut self.session) {
            (LeaderDone::Summarised(summary), _) => self.summarised(Some(summary), links),
            (LeaderDone::NotSummarised(outcome), _) => {
                self.fail(outcome, links);
                self.summarised(None, links);
            }
            _ if self.shutdown.is_some() => {}
            (LeaderDone::Opened(opened), _) => {
                let finished = self.startup.open(opened, term, links);
                term.restart_stopping(now);
                self.shutdown = finished.map(|outcome| Shutdown::new(outcome, false, now));
            }
            (LeaderDone::NotMerged(cause), _) => self.startup.not_merged(cause)?,
            (LeaderDone::Untrained(job_id), _) => self.startup.ask_if_running(&job_id, term, links),
            (
                LeaderDone::Claimed {
                    generation,
                    first_generation,
                    nonce,
                    decisions,
                },
                _,
            ) if let Some(job) = self.startup.job_info(term) => {
                let model_dir = job.model_dir.clone();
                TrainingEvent::Claimed {
                    model_dir,
                    generation,
                }
                .show(links);
                term.shards.attach(generation, job, nonce, links);
                term.first_generation = first_generation;
                term.restart_stopping(now);
                let job = self.startup.resolved().cloned();
                let session = job.map(|job| Session::new(job, decisions));
                self.session = session.transpose().map_err(bad_input)?;
                self.find_held_steps(links);
            }
            (
                LeaderDone::Decided(from, stored),
                Some(Session {
                    follower: Some(follower),
                    plan,
                    ..
                }),
            ) => {
                for event in follower.stored((from, stored), plan).map_err(bad_input)? {
                    self.status.note(event, links);
                }
            }
            (
                LeaderDone::HeldSteps(held),
                Some(Session {
                    follower: Some(follower),
                    ..
                }),
            ) => follower.held = held,
            (
                LeaderDone::Checkpoint { latest, is_best },
                Some(Session {
                    job, era, hooks, ..
                }),
            ) => {
                if let Some(best) = latest.as_ref().filter(|_| is_best) {
                    hooks.marked_best = Some(best.ledger.count());
                }
                era.load(latest, job, hooks, term, links)?
            }
            (LeaderDone::NeedsFirstValues, Some(session)) => session.era.ask_for_first_values(term),
            (LeaderDone::ForShard(shard, message), _) => {
                links.send(Target::Control(shard), *message)
            }
            (LeaderDone::PartDamaged { era, message }, Some(session)) => {
                session.era.skip_damaged(era, &message, term, links)
            }
            (LeaderDone::Moved { path, cause }, Some(session)) => {
                session.move_to(path, &cause, term, links);
            }
            (LeaderDone::Pruned, Some(session)) => {
                session.checkpoints.pruned();
                term.restart_stopping(now);
            }
            (LeaderDone::ChainLost, Some(session)) => {
                session.checkpoints.lose_chain();
                term.restart_stopping(now);
            }
            (LeaderDone::Committed(saved), Some(session)) => {
                let is_current = session.checkpoints.committed(&saved, term, links);
                if is_current {
                    TrainingEvent::Saved(saved).show(links);
                }
                self.find_held_steps(links);
            }
            (done, _) => self.startup.done(done, term),
        }
        Ok(())
    }

    fn find_held_steps(&self, links: &mut Links) {
        if (self.session.as_ref()).is_some_and(|session| session.follower.is_some()) {
            self.term.run(LeaderWork::FindHeldSteps, links);
        }
    }

    fn watcher(&self) -> Option<&Watcher> {
        match &self.session {
            Some(session) => Some(&session.follower.as_ref()?.watcher),
            None => Some(&self.startup.first_files.as_ref()?.watcher),
        }
    }

    /// That is no stall, as long as the files can be listed.
    fn awaits_files(&self) -> bool {
        let is_listed = (self.watcher()).is_some_and(|watcher| !watcher.folder.latest.has_failed);
        let in_session = self.session.as_ref().is_some_and(Session::awaits_files);
        is_listed && self.shutdown.is_none() && (self.phase == Phase::AwaitingFiles || in_session)
    }

    fn current_phase(&self) -> Phase {
        match &self.session {
            _ if self.shutdown.is_some() => Phase::Ending,
            Some(session) => session.phase(),
            None => self.startup.phase,
        }
    }

    pub fn advance(&mut self, links: &mut Links) -> Result<(), Halt> {
        let mut end = self.cannot_save_in_time(links).then_some(End::Stopped);
        match &mut self.session {
            _ if end.is_some() || self.shutdown.is_some() => {}
            Some(session) => {
                let advanced = session.advance(&mut self.term, links);
                self.status.observe(session, &self.term, links);
                end = advanced?;
            }
            None => self.startup.advance(&mut self.term, links)?,
        }
        if let Some(end) = end {
            let (outcome, reason) = end.outcome(self.session.as_ref());
            self.shut_down(outcome, reason, links);
        }
        if self.phase != self.current_phase() {
            self.phase = self.current_phase();
            self.term.stalled.end();
        }
        match &mut self.shutdown {
            Some(shutdown) => shutdown.announce(&self.term, links),
            None => self.assign_work(links),
        }
        self.show_end(links);
        Ok(())
    }

    fn assign_work(&mut self, links: &mut Links) {
        let (
            Term {
                workers,
                aux,
                settings,
                ..
            },
            now,
        ) = (&mut self.term, links.io.now);
        workers.send_jobs(links);
        if let (
            Phase::Training,
            Some(Session {
                dealer,
                job,
                plan,
                era,
                ..
            }),
        ) = (self.phase, &mut self.session)
        {
            dealer.deal(&job.job.train, plan, &era.done, workers, now);
        }
        // A leader that works says which files and which code the job has.
        let job = self.startup.opened.as_ref().map(|opened| &opened.job);
        let is_own = job.is_some_and(|job| {
            settings.works(job)
                && match self.phase {
                    Phase::Listing => true,
                    Phase::Surveying => job.has_dataset(),
                    Phase::Describing | Phase::Initialising => job.is_python(),
                    _ => false,
                }
        });
        let can_do = |worker: &WorkerState| match self.phase {
            _ if is_own => worker.peer == settings.me,
            Phase::Initialising => worker.works && worker.report.ready,
            Phase::Evaluating => worker.can_train(),
            _ => worker.works,
        };
        let patience = seconds(links.io.timeouts.read_secs);
        aux.deal(workers, |it| &mut it.aux_task, can_do, now, patience);
        let watcher = match &mut self.session {
            Some(session) => session.follower.as_mut().map(|it| &mut it.watcher),
            None => self.startup.first_files.as_mut().map(|it| &mut it.watcher),
        };
        if let Some(watcher) = watcher {
            watcher.deal(&mut self.term, now, patience);
        }
        self.term.workers.send_assignments(
            self.session.as_ref().and_then(|session| session.era.id),
            links,
        );
    }

    /// After SIGTERM.
    fn cannot_save_in_time(&self, links: &Links) -> bool {
        let Some(waited) = self.term.stopping.map(|since| links.io.now - since) else {
            return false;
        };
        match (self.current_phase(), &self.session) {
            // An evaluation gives way to the last checkpoint by itself.
            (Phase::Evaluating | Phase::Ending, _) => false,
            (_, None) if self.startup.is_running(&self.term) => {
                match self.term.shards.unreachable() {
                    Some(_) => waited >= STOP_GATHER_LIMIT,
                    None => waited >= STOP_CLAIM_LIMIT,
                }
            }
            (Phase::Claiming | Phase::Gathering, _) => waited >= STOP_GATHER_LIMIT,
            (Phase::Training, Some(Session { checkpoints, .. })) => {
                waited >= STOP_CUT_LIMIT && !checkpoints.is_under_way()
            }
            _ => true,
        }
    }

    pub fn fail(&mut self, outcome: Outcome, links: &mut Links) {
        if let Some(shutdown) = &mut self.shutdown {
            return shutdown.fail(outcome, &self.term, links.io.now);
        }
        if !self.term.shards.has_asked_for_lease() {
            // The lease is how waiting processes can be told not to wait.
            self.term.shards.ask_for_lease("unopened", links);
        }
        self.shut_down(outcome.clone(), &outcome.message, links);
    }

    fn shut_down(&mut self, outcome: Outcome, stop_reason: &str, links: &mut Links) {
        // Only a leader with a claim writes a summary.
        if let Some(session) = &self.session {
            let work = shutdown::summarise(
                session,
                &self.status.progress,
                &outcome,
                stop_reason,
                links.io.failure.as_ref(),
            );
            self.term.run(work, links);
        }
        self.shutdown = Some(Shutdown::new(outcome, self.session.is_some(), links.io.now));
    }

    fn summarised(&mut self, summary: Option<serde_json::Value>, links: &mut Links) {
        if let Some(shutdown) = &mut self.shutdown {
            shutdown.summarised(links.io.now);
        }
        if let Some(summary) = summary {
            links.io.show(Telemetry::Summary(summary.clone()));
            self.status.summary = Some(summary);
        }
    }

    /// Once the outcome is certain.
    fn show_end(&mut self, links: &mut Links) {
        let is_certain = |end: &&Shutdown| end.is_over || !end.awaits_summary;
        let end = self.shutdown.as_ref().filter(is_certain);
        if let (Some(end), None) = (end, &self.status.last) {
            let (session, term) = (self.session.as_ref(), &self.term);
            (self.status).end(&end.outcome, &self.startup, session, term, links);
        }
    }

    /// Bounds every wait that is not for a link.
    pub fn tick(&mut self, links: &mut Links) -> Result<(), Halt> {
        let (now, unreachable) = (links.io.now, self.term.shards.unreachable());
        if let Some(session) = &mut self.session {
            self.status.tick(session, self.phase, &self.term, links);
            let shard = unreachable.filter(|_| self.shutdown.is_none());
            session.era.resign_if_cut_off(shard, &self.term, links)?;
        }
        // These two waits have limits of their own.
        if unreachable.is_some()
            || self
                .shutdown
                .as_ref()
                .is_some_and(|end| !end.awaits_summary)
        {
            self.term.stalled.end();
            return Ok(());
        }
        if self.lacks_workers() {
            self.term.stalled.end();
            let whom = || format!("a worker to call {}", self.term.settings.me);
            return Ok(self.lonely.check(now, links.io.peer_limit(), whom)?);
        }
        self.lonely.end();
        if self.awaits_files() && !self.watcher().is_some_and(Watcher::is_asking) {
            self.term.stalled.end();
            return Ok(());
        }
        let (whom, limit) = (self.awaited(), ("stall_secs", links.io.timeouts.stall_secs));
        Ok(self.term.stalled.check(now, limit, || whom.clone())?)
    }

    fn lacks_workers(&self) -> bool {
        let needs_workers = match (self.phase, &self.session) {
            (Phase::Listing | Phase::AwaitingFiles | Phase::Surveying | Phase::Describing, _)
            | (Phase::Verifying | Phase::Initialising | Phase::Evaluating, _) => true,
            (Phase::Training, Some(session)) => !session.checkpoints.is_under_way(),
            _ => false,
        };
        needs_workers && !self.term.workers.has_worker()
    }

    fn awaited(&self) -> String {
        let is_saving = self
            .session
            .as_ref()
            .is_some_and(|s| !s.checkpoints.is_idle());
        match self.phase {
            Phase::Listing | Phase::Surveying => {
                format!("the survey by {}", self.term.workers.busy())
            }
            Phase::Describing => format!("the model's description by {}", self.term.workers.busy()),
            Phase::Initialising => format!("the first values from {}", self.term.workers.busy()),
            Phase::Verifying => "a worker to check its data".into(),
            Phase::Gathering | Phase::Loading => "the shards to load".into(),
            Phase::Training if is_saving => "the shards to save".into(),
            Phase::AwaitingFiles => "a worker to list data.train".into(),
            Phase::Training if self.session.as_ref().is_some_and(Session::awaits_files) => {
                "a worker to list data.train and survey its new files".into()
            }
            Phase::Training => format!("a step by {}", self.term.workers.busy()),
            Phase::Evaluating => format!("the evaluation by {}", self.term.workers.busy()),
            _ => "model_dir".into(),
        }
    }

    pub fn job_status(&mut self, links: &Links) -> JobStatus {
        if let Some(Session {
            follower: Some(follower),
            job,
            plan,
            era,
            ..
        }) = &mut self.session
        {
            follower.refresh_status((&job.job, plan), &era.done, links.io.now);
        }
        let (phase, session) = (self.phase_name(), self.session.as_ref());
        self.status
            .job_status(phase, &self.startup, session, &self.term, links.io.now)
    }

    fn phase_name(&self) -> &'static str {
        match self.phase {
            Phase::Ending => "ending",
            _ if self.term.shards.unreachable().is_some() => "waiting for a shard",
            _ if self.lacks_workers() => "waiting for a worker",
            _ if self.awaits_files() => "waiting for data",
            Phase::Listing | Phase::Surveying => "surveying the data",
            Phase::Gathering | Phase::FindingCheckpoint | Phase::Initialising | Phase::Loading => {
                "loading"
            }
            Phase::Training => "training",
            Phase::Evaluating => "evaluating",
            _ => "starting",
        }
    }
}

fn bad_input(error: anyhow::Error) -> Outcome {
    Outcome::from_error(Code::BadInput, &error)
}
