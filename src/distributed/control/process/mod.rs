//! One process: a shard, a worker and a leader, or some of them, and when it exits.

mod candidacy;
mod exiting;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::{info, warn};

use super::evaluator::Evaluator;
use super::io::Io;
use super::leader::Leader;
use super::links::{Links, Signal, Target};
use super::meters::ShardMeter;
use super::waiting::Waiting;
use super::worker::Worker;
use super::{Action, Done, Event, Halt, Now, ProcessStatus, Telemetry, Work};
use crate::cluster::{Identity, Role};
use crate::distributed::protocol::{
    ClusterState, Code, Directory, Hello, JobInfo, LinkId, Message, Outcome, Peer, Reason, Refusal,
    Service,
};
use crate::distributed::ps::{Output, Shard};
use crate::job::{DataRoot, Job, TimeoutSpec};
use candidacy::Candidacy;

const STATUS_INTERVAL: Duration = Duration::from_millis(250);
const FINISH_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A process with no job file cannot know whether its leader comes with more epochs.
const FINISH_GRACE_WITHOUT_JOB: Duration = Duration::from_secs(6);

#[derive(Clone, Default)]
pub struct Settings {
    pub me: Peer,
    pub incarnation: u64,
    /// Empty in a worker that joins, and in an evaluator outside a cluster.
    pub shards: Vec<Peer>,
    pub hosts_shard: bool,
    pub join: Option<String>,
    /// The cluster's chief, coordinator and workers.
    pub listed: Vec<Identity>,
    pub is_chief: bool,
    pub job: Option<Job>,
    /// `--set`, for a process without a job file.
    pub sets: Vec<String>,
    pub model_dir: Option<String>,
    pub data_root: Option<DataRoot>,
    pub timeouts: TimeoutSpec,
    /// Where it serves HTTP.
    pub page: Option<SocketAddr>,
}

impl Settings {
    pub fn works(&self, job: &Job) -> bool {
        role_works(self.me.identity().role, job)
    }
}

pub fn role_works(role: Role, job: &Job) -> bool {
    role == Role::Worker || (role == Role::Chief && job.train.chief_works)
}

pub struct Process {
    settings: Settings,
    links: Links,
    shard: Option<Shard>,
    worker: Option<Worker>,
    leader: Option<Leader>,
    evaluator: Option<Evaluator>,
    candidacy: Candidacy,
    alone: Waiting,
    /// `None` while a check runs.
    next_finish_check: Option<Now>,
    /// Until then, a process that has not met the job makes no such check.
    finish_grace: Now,
    /// Why and since when the process is on its way out.
    ending: Option<(Outcome, Now)>,
    shard_may_go: bool,
    meter: ShardMeter,
    next_status: Now,
}

impl Process {
    pub fn new(settings: Settings) -> Self {
        let mut io = Io::default();
        io.timeouts = settings.timeouts;
        let mut links = Links::new(io, settings.me.clone(), settings.incarnation);
        links.page = settings.page;
        let role = settings.me.identity().role;
        let has_worker =
            role != Role::Ps && (settings.join.is_some() || !settings.shards.is_empty());
        let grace = if settings.job.is_some() || (role == Role::Evaluator && !has_worker) {
            FINISH_CHECK_INTERVAL
        } else {
            FINISH_GRACE_WITHOUT_JOB
        };
        Self {
            shard: settings
                .hosts_shard
                .then(|| Shard::new(settings.model_dir.clone())),
            worker: has_worker.then(|| Worker::new(&settings, &mut links)),
            leader: None,
            evaluator: (role == Role::Evaluator).then(Evaluator::default),
            candidacy: Candidacy::default(),
            alone: Waiting::default(),
            next_finish_check: Some(Now::ZERO),
            finish_grace: grace,
            ending: None,
            shard_may_go: false,
            meter: ShardMeter::default(),
            next_status: Now::ZERO,
            links,
            settings,
        }
    }

    pub fn handle(&mut self, now: Now, event: Event) -> Vec<Action> {
        self.links.io.now = now;
        self.take(event);
        loop {
            if let Some(signal) = self.links.signals.pop_front() {
                self.route(signal);
            } else if let Some(event) = self.links.io.looped.pop_front() {
                self.links.handle(event);
            } else {
                break;
            }
        }
        if let Some(outcome) = self.exit() {
            self.links.io.actions.push(Action::Exit(outcome));
        }
        std::mem::take(&mut self.links.io.actions)
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Tick => self.tick(),
            Event::Terminate => self.terminate(),
            Event::Exhausted(failure) => {
                self.links.io.failure = Some(failure);
                self.terminate();
            }
            Event::Link(event) => self.links.handle(event),
            Event::Done(Done::Shard(done)) => {
                self.meter.done(&done, self.links.io.now);
                self.with_shard(|shard, out| shard.done(done, out));
            }
            Event::Done(Done::Worker(token, result)) => {
                self.with_worker(|worker, links| worker.done(token, result, links));
            }
            Event::Done(Done::Leader(term, result)) if term == self.candidacy.terms => {
                self.with_leader(|leader, links| leader.done(result?, links));
            }
            Event::Done(Done::Leader(..)) => {}
            Event::Done(Done::Scored(scored)) => {
                let Some(evaluator) = &mut self.evaluator else {
                    return;
                };
                if let Err(outcome) =
                    scored.and_then(|scored| evaluator.done(scored, &mut self.links.io))
                {
                    // This outweighs a finish that it has already heard of.
                    self.ending.take_if(|(ending, _)| ending.code == Code::Done);
                    self.end(outcome);
                }
            }
            Event::Done(Done::Finished(finished)) => self.saw_if_finished(finished),
        }
    }

    fn route(&mut self, signal: Signal) {
        match signal {
            Signal::Caller(link, service, hello) => self.admit(link, service, hello),
            Signal::CallerGone(link, Service::Follow) => {
                self.with_leader(|leader, links| leader.worker_gone(link, links));
            }
            Signal::FromCaller(link, Service::Follow, message) => {
                self.with_leader(|leader, links| leader.worker_message(link, message, links));
            }
            Signal::CallerGone(link, _) => {
                self.meter.link_closed(link);
                self.with_shard(|shard, out| shard.link_closed(link, out))
            }
            Signal::FromCaller(link, _, message) => {
                self.meter.heard(link, &message, self.links.io.now);
                self.with_shard(|shard, out| shard.message(link, message, out));
            }
            Signal::Superseded => {
                self.with_leader(|_, _| Err(Halt::Resign("another process leads".into())));
            }
            Signal::OtherJob(target, model_dir, outcome) => {
                self.met_other_job(target, &model_dir, outcome);
            }
            Signal::Up(Target::Control(_))
            | Signal::Down(Target::Control(_))
            | Signal::Heard(Target::Control(_), _)
            | Signal::Failed(Target::Control(_), _) => {
                self.with_leader(|leader, links| leader.shard_signal(signal, links));
            }
            signal => self.with_worker(|worker, links| worker.signal(signal, links)),
        }
    }

    fn admit(&mut self, link: LinkId, service: Service, hello: Hello) {
        let not_yet = || Refusal::new(Reason::NotYet, "not ready");
        let refusal = match (service, &self.shard) {
            (Service::Discover, _) => {
                let of_worker = self.worker.as_ref().map(Worker::shards);
                let of_job = self.job().map(|job| &job.shards[..]);
                if let Some(shards) = of_worker.filter(|known| !known.is_empty()).or(of_job) {
                    let shards = shards.to_vec();
                    self.links
                        .reply(link, Message::Directory(Directory { shards }));
                }
                Some(not_yet())
            }
            (Service::Follow, _) => self.leader.is_none().then(not_yet),
            (_, Some(shard)) => shard.refusal(&hello),
            (_, None) => Some(Refusal::new(
                Reason::Mismatch,
                "it hosts no shard; give every process the same cluster",
            )),
        };
        if let Some(refusal) = refusal {
            return self.links.refuse(link, refusal);
        }
        self.links.accept(link, service, hello.clone());
        if service == Service::Follow {
            self.with_leader(|leader, links| leader.worker_joined(link, hello.from, links));
        } else {
            self.with_shard(|shard, out| shard.link_opened(link, &hello, out));
        }
    }

    /// As its own shard knows it.
    fn cluster_state(&self) -> Option<&ClusterState> {
        self.shard.as_ref().map(Shard::cluster_state)
    }

    /// The running job that this process has met.
    pub fn job(&self) -> Option<&JobInfo> {
        let of_shard = self.cluster_state().and_then(|state| state.job.as_ref());
        of_shard.or(self.worker.as_ref().and_then(Worker::job))
    }

    fn has_leader(&self) -> bool {
        self.leader
            .as_ref()
            .is_some_and(|leader| !leader.is_shut_out())
            || self.links.is_up(Target::Follow)
            || self.shard.as_ref().is_some_and(Shard::has_leader)
    }

    fn with_shard(&mut self, act: impl FnOnce(&mut Shard, &mut Vec<Output>)) {
        let Some(shard) = &mut self.shard else { return };
        let mut out = Vec::new();
        act(shard, &mut out);
        if let Some(job) = &shard.cluster_state().job {
            self.links.set_timeouts(job.timeouts.into());
        }
        for mut output in out {
            self.meter.stamp(&mut output, self.links.io.now);
            match output {
                Output::Send(link, message) => self.links.reply(link, message),
                Output::Run(task) => self.links.io.run(Work::Shard(task)),
                Output::Refuse(link, refusal) => self.links.refuse(link, refusal),
                Output::End(outcome) => {
                    self.shard_may_go = true;
                    self.end(outcome);
                }
            }
        }
    }

    fn with_worker(&mut self, act: impl FnOnce(&mut Worker, &mut Links) -> Result<(), Outcome>) {
        let Some(worker) = &mut self.worker else {
            return;
        };
        let result = act(worker, &mut self.links);
        let told = worker.job_end().cloned();
        match (result, told) {
            (Ok(()), None) => self.stand_for_leader(),
            (Ok(()), Some(outcome)) => self.end(outcome),
            (Err(outcome), _) => self.give_up(outcome),
        }
    }

    fn with_leader(&mut self, act: impl FnOnce(&mut Leader, &mut Links) -> Result<(), Halt>) {
        let Some(leader) = &mut self.leader else {
            return;
        };
        let mut result =
            act(leader, &mut self.links).and_then(|()| leader.advance(&mut self.links));
        while let Err(Halt::Fail(outcome)) = result {
            leader.fail(outcome, &mut self.links);
            result = leader.advance(&mut self.links);
        }
        let (outcome, reason) = match result {
            Ok(()) if !leader.is_over() => return,
            Ok(()) => (leader.outcome().cloned(), String::new()),
            Err(Halt::Resign(reason)) => {
                info!("not leading: {reason}");
                (leader.own_failure().cloned(), reason)
            }
            Err(Halt::Fail(_)) => unreachable!("handled above"),
        };
        leader.step_down(&mut self.links);
        let had_claimed = leader.has_claimed();
        self.leader = None;
        match outcome {
            // The leader knows best why the job ended, except that SIGTERM cannot undo a finish.
            Some(outcome) => {
                self.end(outcome.clone());
                self.ending = Some((outcome, self.links.io.now));
            }
            None => self.resigned(had_claimed, &reason),
        }
    }

    fn tick(&mut self) {
        let now = self.links.io.now;
        self.links.tick();
        self.with_shard(|shard, out| shard.tick(now, out));
        self.with_worker(Worker::tick);
        self.with_leader(Leader::tick);
        self.show_status();
        let model_dir = self.model_dir();
        if let Some(evaluator) = &mut self.evaluator {
            let finished = self.ending.is_some();
            let data_root = self.settings.data_root.clone();
            evaluator.tick(model_dir, data_root, finished, &mut self.links.io);
            if finished || (evaluator.sees_life && self.worker.is_none()) {
                return self.alone.end();
            }
        }
        self.see_if_finished();
        if self.has_leader() {
            return self.alone.end();
        }
        // A worker that cannot reach shard 0 or the leader already says so.
        let sees_no_vacancy = |worker: &Worker| worker.vacant_since().is_none();
        if self.ending.is_none() && self.worker.as_ref().is_some_and(sees_no_vacancy) {
            return self.alone.end();
        }
        let address = &self.settings.me.address;
        let whom = || match &self.worker {
            None if self.evaluator.is_some() => "a job to train in model_dir".into(),
            None => format!("a leader to call {address}"),
            Some(worker) => format!("a leader to register with {}", worker.shards()[0]),
        };
        if let Err(outcome) = self.alone.check(now, self.links.io.peer_limit(), whom) {
            warn!("no leader came");
            self.give_up(outcome);
        }
    }

    fn show_status(&mut self) {
        let now = self.links.io.now;
        if now < self.next_status {
            return;
        }
        self.next_status = now + STATUS_INTERVAL;
        let (me, worker) = (&self.settings.me, self.worker.as_ref());
        let of_shard = self.cluster_state().and_then(|state| state.leader.as_ref());
        let ask = (worker.and_then(Worker::leader).or(of_shard))
            .or_else(|| self.job()?.shards.first())
            .filter(|peer| peer.identity() != me.identity());
        let status = ProcessStatus {
            me: me.identity(),
            ask: ask.cloned(),
            shards: self.job().map(|job| job.shards.clone()).unwrap_or_default(),
            store: self.shard.as_ref().and_then(Shard::store),
            stats: worker.map(Worker::stats),
            served: self.shard.is_some().then(|| self.meter.served(now)),
            pages: self.links.pages(),
            job: self
                .leader
                .as_mut()
                .map(|leader| leader.job_status(&self.links)),
        };
        self.links
            .io
            .show(Telemetry::ProcessStatus(Arc::new(status)));
    }

    fn model_dir(&self) -> Option<String> {
        self.settings
            .model_dir
            .clone()
            .or_else(|| Some(self.job()?.model_dir.clone()))
    }
}
