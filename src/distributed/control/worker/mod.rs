//! A worker finds the leader through shard 0, and does what it is assigned. A coordinator and an
//! evaluator run this too, and are assigned nothing.

mod aux_tasks;
mod calls;
mod pace;
mod patience;
mod reading;
mod segments;
mod training;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, info};

use super::assignment::StepAssignment;
use super::links::{Links, Signal, Target};
use super::meters::{Activity, Stopwatch};
use super::{Now, Settings, WorkerDone, WorkerWork, Workload};
use crate::distributed::protocol::{
    ClusterState, Code, Empty, JobAssignment, JobInfo, Members, Message, Outcome, Peer, Report,
    StoredJob, WorkAssignment, WorkerError, WorkerStats,
};
use crate::job::{DataRoot, Job};
use aux_tasks::AuxRunner;
use calls::Calls;
use training::Training;

const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// A worker with no news still says where its time goes.
const IDLE_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// After SIGTERM, how long a begun push may take.
const LEAVING_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Worker {
    settings: Settings,
    shards: Vec<Peer>,
    job: Option<JobInfo>,
    /// `None` while shard 0 is out of reach.
    cluster_state: Option<(ClusterState, Now)>,
    leader: Option<Peer>,
    /// The leaders that it has heard of.
    leaders: Members,
    /// The shards that got SIGTERM, and stay only for a checkpoint.
    unsaved_shards: BTreeSet<usize>,
    /// Of the last assigned job, unless that was new.
    stored_job: Option<StoredJob>,
    /// With the job that it holds.
    assigned_job: Option<(JobAssignment, Job)>,
    preparing: Option<u64>,
    workload: Option<Arc<dyn Workload>>,
    assignment: WorkAssignment,
    steps: StepAssignment,
    calls: Calls,
    aux: AuxRunner,
    watch: AuxRunner,
    training: Training,
    reported: (Option<Report>, Now),
    leaving_since: Option<Now>,
    has_left: bool,
    job_end: Option<Outcome>,
    stopwatch: Stopwatch,
}

impl Worker {
    pub fn new(settings: &Settings, links: &mut Links) -> Self {
        let mut worker = Self {
            settings: settings.clone(),
            ..Self::default()
        };
        match &settings.join {
            Some(address) => links.dial(Target::Discover, None, address, None),
            None => worker.call_shards(settings.shards.clone(), links),
        }
        worker
    }

    fn call_shards(&mut self, shards: Vec<Peer>, links: &mut Links) {
        for (index, shard) in shards.iter().enumerate() {
            links.dial_peer(Target::PushPull(index), shard, None);
        }
        (self.calls.shards, self.shards) = (shards.len(), shards);
    }

    pub fn hang_up(self, links: &mut Links) {
        links.send(Target::Follow, Message::Leave(Empty {}));
        let targets = (0..self.shards.len())
            .map(Target::PushPull)
            .chain([Target::Follow, Target::Discover]);
        targets.for_each(|target| links.hang_up(target));
    }

    pub fn shards(&self) -> &[Peer] {
        &self.shards
    }

    pub fn job(&self) -> Option<&JobInfo> {
        self.job.as_ref()
    }

    pub fn job_end(&self) -> Option<&Outcome> {
        self.job_end.as_ref()
    }

    pub fn leader(&self) -> Option<&Peer> {
        self.leader.as_ref()
    }

    pub fn known_leaders(&self) -> &Members {
        &self.leaders
    }

    /// The job that a leader last sent, and where it is stored, unless it was new.
    pub fn assigned_job(&self) -> Option<(&Job, Option<&StoredJob>)> {
        let (_, job) = self.assigned_job.as_ref()?;
        Some((job, self.stored_job.as_ref()))
    }

    /// Whether it follows a leader that has loaded the shards.
    pub fn is_led(&self) -> bool {
        self.assignment.version > 0 && self.assignment.era.is_some()
    }

    pub fn is_save_awaited(&self) -> bool {
        !self.unsaved_shards.is_empty()
    }

    pub fn stats(&self) -> WorkerStats {
        self.stopwatch.stats
    }

    pub fn has_cluster_state(&self) -> bool {
        self.cluster_state.is_some()
    }

    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Since when shard 0 says that nobody holds the lease.
    pub fn vacant_since(&self) -> Option<Now> {
        self.cluster_state
            .as_ref()
            .filter(|(cluster_state, _)| cluster_state.leader.is_none())
            .map(|(_, since)| *since)
    }

    pub fn reaches_shards(&self, links: &Links) -> bool {
        (0..self.shards.len()).all(|shard| links.is_up(Target::PushPull(shard)))
    }

    pub fn leave(&mut self, links: &mut Links) -> Result<(), Outcome> {
        self.leaving_since = Some(links.io.now);
        self.advance(links);
        Ok(())
    }

    pub fn tick(&mut self, links: &mut Links) -> Result<(), Outcome> {
        self.advance(links);
        Ok(())
    }

    pub fn signal(&mut self, signal: Signal, links: &mut Links) -> Result<(), Outcome> {
        match signal {
            Signal::Heard(Target::PushPull(shard), Message::Reply(reply)) => {
                let is_awaited = self.calls.open_request() == Some(reply.id);
                let held = Duration::from_micros(reply.held_micros);
                self.calls.answered(shard, reply)?;
                if is_awaited {
                    let is_last = self.calls.open_request().is_none();
                    self.stopwatch.answered(shard, held, is_last, links.io.now);
                    // On one machine a trip is work for the same cores, which overlap cannot hide.
                    if is_last && !self.shards.iter().all(Peer::is_on_loopback) {
                        self.training
                            .pace
                            .travelled((links.io.now - self.calls.sent_at).saturating_sub(held));
                    }
                }
            }
            Signal::Heard(Target::PushPull(shard), Message::ClusterState(cluster_state)) => {
                self.take_cluster_state(shard, cluster_state, links)?;
            }
            Signal::Heard(Target::Follow, Message::JobAssignment(assigned_job)) => {
                self.take_job(assigned_job, links)
                    .map_err(|error| Outcome::from_error(Code::BadInput, &error))?;
            }
            Signal::Heard(Target::Follow, Message::WorkAssignment(assignment)) => {
                self.take_work(assignment);
            }
            Signal::Heard(Target::Follow, Message::Segment(segment)) => {
                self.training.segments.add(segment);
            }
            Signal::Heard(Target::Discover, Message::Directory(found))
                if !found.shards.is_empty() =>
            {
                links.hang_up(Target::Discover);
                self.call_shards(found.shards, links);
            }
            Signal::Heard(_, Message::End(end)) => {
                self.job_end = Some(Outcome::new(end.code(), end.message))
            }
            Signal::Down(Target::PushPull(shard)) => {
                self.cluster_state.take_if(|_| shard == 0);
                self.unsaved_shards.remove(&shard);
                self.interrupt();
            }
            // The leader has given our work to others, and a new link numbers its assignments anew.
            Signal::Down(Target::Follow) if self.vacant_since().is_some() => {
                self.follow(None, links)
            }
            Signal::Down(Target::Follow) => self.forget_leader(),
            // Shard 0 may name an address that has passed to another process, and will correct it.
            Signal::Failed(Target::Follow, outcome) if outcome.code == Code::BadInput => {
                debug!("{}", outcome.message);
            }
            Signal::Failed(_, outcome) => return Err(outcome),
            _ => {}
        }
        self.advance(links);
        Ok(())
    }

    fn follow(&mut self, leader: Option<Peer>, links: &mut Links) {
        self.leader = leader;
        self.forget_leader();
        match &self.leader {
            Some(leader) => links.dial_peer(Target::Follow, leader, None),
            None => links.hang_up(Target::Follow),
        }
    }

    fn forget_leader(&mut self) {
        self.assignment.version = 0;
        self.reported.0 = None;
        self.aux.assign(None);
        self.watch.assign(None);
    }

    /// Whatever was under way on the shards starts again, which is always safe.
    fn interrupt(&mut self) {
        self.calls.cancel();
        self.calls.end_evaluation();
        self.training.interrupt();
        self.aux.interrupt();
    }

    fn take_cluster_state(
        &mut self,
        shard: usize,
        cluster_state: ClusterState,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        if let Some(job) = &cluster_state.job {
            let peer = &self.shards[shard];
            let mismatch = |message| Err(Outcome::new(Code::BadInput, message));
            if self.job.as_ref().is_some_and(|ours| ours.id != job.id) {
                return mismatch(format!(
                    "{peer} belongs to another job, whose model_dir is {}; check the cluster's \
                     addresses",
                    job.model_dir
                ));
            }
            if job.shards.len() != self.shards.len() {
                return mismatch(format!(
                    "the job has {} shards but this process's cluster has {}; give every process \
                     the same cluster",
                    job.shards.len(),
                    self.shards.len()
                ));
            }
            links.set_timeouts(job.timeouts.into());
            self.job = Some(job.clone());
        }
        match cluster_state.awaits_save {
            true => self.unsaved_shards.insert(shard),
            false => self.unsaved_shards.remove(&shard),
        };
        if shard == 0 {
            (cluster_state.members.iter()).for_each(|&leader| self.leaders.add(leader));
            // The lease also lapses when shard 0 was away. To hang up then would look like a death.
            let stays = cluster_state.leader.is_none() && links.is_up(Target::Follow);
            if cluster_state.leader != self.leader && !stays {
                self.follow(cluster_state.leader.clone(), links);
            }
            self.cluster_state = Some((cluster_state, links.io.now));
        }
        Ok(())
    }

    fn take_job(&mut self, mut assigned: JobAssignment, links: &mut Links) -> anyhow::Result<()> {
        self.stored_job = assigned.stored.take();
        let root = DataRoot::own_or(self.settings.data_root.clone(), assigned.root());
        assigned.data_root = root.folder.to_string_lossy().into_owned();
        assigned.data_root_is_explicit = root.is_explicit;
        if (self.assigned_job.as_ref()).is_some_and(|(known, _)| *known == assigned) {
            return Ok(());
        }
        let job: Job = assigned.job.parse()?;
        self.compare_jobs(&job, assigned.shards as usize)?;
        links.set_timeouts(job.timeouts);
        self.interrupt();
        self.training.reset();
        self.training.segments = Default::default();
        // The new plan may end before them.
        self.steps = StepAssignment::Nothing;
        let can_prepare = !assigned.model.data.is_empty() && self.settings.works(&job);
        let prepare = can_prepare.then(|| WorkerWork::Prepare(assigned.clone()));
        self.preparing = prepare.map(|work| self.calls.run(work, links));
        (self.assigned_job, self.workload) = (Some((assigned, job)), None);
        Ok(())
    }

    fn compare_jobs(&self, job: &Job, shards: usize) -> anyhow::Result<()> {
        let own = match &self.settings.job {
            Some(job) => job.clone(),
            None => job.with_sets(&self.settings.sets)?,
        };
        if let Some(difference) = own.first_difference(job) {
            anyhow::bail!(
                "this process's job differs from the leader's: {} is {} here and {} there; give \
                 both the same job, or give this one none",
                difference.key,
                difference.ours,
                difference.theirs
            );
        }
        anyhow::ensure!(
            shards == self.shards.len(),
            "the leader has {shards} shards but this process's cluster has {}; give every process the \
             same cluster",
            self.shards.len()
        );
        Ok(())
    }

    fn take_work(&mut self, assignment: WorkAssignment) {
        if assignment.version <= self.assignment.version {
            return;
        }
        if assignment.era != self.assignment.era {
            self.interrupt();
            self.training.reset();
        }
        self.training.clock_limit = assignment.clock_limit;
        self.calls.enter(assignment.era);
        self.aux.assign(assignment.aux_task.clone());
        self.watch.assign(assignment.watch_task.clone());
        (self.training.segments).forget_before(assignment.segments_from);
        (self.steps, self.assignment) = (StepAssignment::of(&assignment), assignment);
    }

    pub fn done(
        &mut self,
        token: u64,
        result: Result<WorkerDone, Outcome>,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        let is_watch = self.watch.awaits(token);
        let is_aux_task = is_watch || self.aux.awaits(token);
        let is_wanted = is_aux_task || self.preparing == Some(token) || self.training.awaits(token);
        match result {
            _ if !is_wanted => {}
            Ok(WorkerDone::Prepared(workload)) => {
                if workload.job().has_data() && !workload.job().follows() {
                    info!("the data matches the survey; ready to work");
                }
                (self.workload, self.preparing) = (Some(workload), None);
            }
            Ok(done) if is_watch => self.watch.done(done, links),
            Ok(done) if is_aux_task => self.aux.done(done, links),
            Ok(done) => self.training.done(token, done, links.io.now),
            Err(outcome) if self.retries(token, &outcome, links.io.now) => {}
            Err(outcome) => {
                // Bad data of its own ends only this worker, unless the job needs its shard.
                let ends_job = (is_aux_task && self.workload.is_none())
                    || outcome.code == Code::Failed
                    || self.settings.hosts_shard;
                links.send(
                    Target::Follow,
                    Message::WorkerError(WorkerError {
                        code: outcome.code.into(),
                        message: outcome.message.clone(),
                        ends_job,
                    }),
                );
                return Err(outcome);
            }
        }
        self.advance(links);
        Ok(())
    }

    /// A segment that cannot be read ends no worker. The leader decides what becomes of it.
    fn retries(&mut self, token: u64, failure: &Outcome, now: Now) -> bool {
        let reading = &mut self.training.reading;
        let workload = self.workload.as_deref();
        let workload = workload.filter(|_| reading.awaits(token) && failure.code != Code::PeerAway);
        workload.is_some_and(|workload| reading.retry(&failure.message, workload, now))
    }

    fn advance(&mut self, links: &mut Links) {
        if self.has_left {
            return;
        }
        let reaches_shards = self.reaches_shards(links);
        let workload = self
            .workload
            .as_ref()
            .filter(|_| reaches_shards && self.calls.is_in_era());
        if let (Some((assigned, _)), None) = (&self.assigned_job, self.leaving_since) {
            self.aux.advance(assigned, workload, &mut self.calls, links);
            (self.watch).advance(assigned, self.workload.as_ref(), &mut self.calls, links);
        }
        if let Some(workload) = workload.filter(|_| self.assignment.aux_task.is_none()) {
            let may_begin = self.leaving_since.is_none();
            self.calls.end_evaluation();
            self.training
                .advance(workload, &self.steps, may_begin, &mut self.calls, links);
        } else {
            self.training.interrupt();
        }
        let now = links.io.now;
        self.has_left = self
            .leaving_since
            .is_some_and(|since| !self.training.is_pushing() || now - since >= LEAVING_LIMIT);
        self.stopwatch.turn_to(self.activity(), now);
        self.report(reaches_shards, links);
        if self.has_left {
            links.send(Target::Follow, Message::Leave(Empty {}));
        }
    }

    fn activity(&self) -> Activity {
        match self.assignment.aux_task {
            None if self.training.is_computing() => Activity::Computing,
            _ if self.calls.open_request().is_some() => Activity::Exchanging,
            Some(_) => Activity::AuxTask,
            None if self.training.reading.is_under_way() => Activity::Reading,
            None => Activity::Waiting,
        }
    }

    /// At once if the leader may have to act on it, else now and then.
    fn report(&mut self, reaches_shards: bool, links: &mut Links) {
        if !links.is_up(Target::Follow) {
            return;
        }
        let state = Report {
            version: self.assignment.version,
            era: self.assignment.era,
            ready: self.workload.is_some(),
            reaches_shards,
            stuck_reading: self.training.reading.is_stuck(&links.io),
            unreadable: self.training.reading.unreadable().cloned(),
            stuck_computing: self.training.is_stuck_computing(&links.io),
            started: self.training.has_started(),
            ..Report::default()
        };
        let now = links.io.now;
        let is_urgent = self.training.take_urgency() || self.reported.0.as_ref() != Some(&state);
        let pause = Duration::from_millis(self.assignment.report_millis).max(REPORT_INTERVAL);
        let is_due = self.training.has_news() && now >= self.reported.1 + pause;
        let is_overdue = state.started && now >= self.reported.1 + IDLE_REPORT_INTERVAL;
        if is_urgent || is_due || is_overdue || self.has_left {
            let mut report = self.training.complete(state.clone(), &self.steps);
            self.stopwatch.stats.rows += report.losses.rows;
            (report.stats, report.lags) = (self.stats(), self.stopwatch.lags.clone());
            report.progressive = (self.workload.as_ref()).and_then(|it| it.take_progressive_sums());
            links.send(Target::Follow, Message::Report(report));
            self.reported = (Some(state), now);
        }
    }
}
