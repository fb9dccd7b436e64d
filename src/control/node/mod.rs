//! One process: a shard, a member and a leader, or some of them, and when it exits.

mod candidacy;
mod exiting;

use std::sync::Arc;
use std::time::Duration;

use tracing::{info, warn};

use super::evaluator::Evaluator;
use super::io::Io;
use super::leader::Leader;
use super::links::{Line, Links, Signal};
use super::member::Member;
use super::meters::ShardMeter;
use super::waiting::Waiting;
use super::{Action, Done, Event, Halt, Now, Shown, Work};
use crate::cluster::{Identity, Role};
use crate::job::{Job, TimeoutSpec};
use crate::protocol::{
    Code, Hello, JobInfo, LinkId, Message, Outcome, Overview, Peer, Purpose, Refusal,
};
use crate::shard::{Output, Shard};

/// Time for a restarted leader to return before a worker takes its place.
const TAKEOVER_GRACE: Duration = Duration::from_secs(2);
const OVERVIEW_INTERVAL: Duration = Duration::from_millis(250);
const FINISH_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A process with no job file cannot know whether its leader comes with more epochs.
const FINISH_GRACE_WITHOUT_JOB: Duration = Duration::from_secs(6);

#[derive(Clone)]
pub struct Settings {
    pub me: Peer,
    pub incarnation: u64,
    /// Empty in a worker that joins, and in a ps.
    pub shards: Vec<Peer>,
    pub hosts_shard: bool,
    pub join: Option<String>,
    /// The members that the cluster lists.
    pub listed: Vec<Identity>,
    pub is_chief: bool,
    pub job: Option<Job>,
    /// `--set`, for a process without a job file.
    pub sets: Vec<String>,
    pub model_dir: Option<String>,
    pub data_root: Option<String>,
    pub timeouts: TimeoutSpec,
}

impl Settings {
    pub fn works(&self, job: &Job) -> bool {
        role_works(self.me.identity.role, job)
    }
}

pub fn role_works(role: Role, job: &Job) -> bool {
    role == Role::Worker || (role == Role::Chief && job.train.chief_works)
}

pub struct Node {
    settings: Settings,
    links: Links,
    shard: Option<Shard>,
    member: Option<Member>,
    leader: Option<Leader>,
    evaluator: Option<Evaluator>,
    terms: u64,
    next_candidacy: Now,
    alone: Waiting,
    /// `None` while a check runs.
    next_finish_check: Option<Now>,
    /// Why and since when the process is on its way out.
    ending: Option<(Outcome, Now)>,
    shard_may_go: bool,
    meter: ShardMeter,
    next_overview: Now,
}

impl Node {
    pub fn new(settings: Settings) -> Self {
        let mut io = Io::default();
        io.timeouts = settings.timeouts;
        let mut links = Links::new(io, settings.me.clone(), settings.incarnation);
        let role = settings.me.identity.role;
        let is_member =
            role != Role::Ps && (settings.join.is_some() || !settings.shards.is_empty());
        let grace = if settings.job.is_some() || (role == Role::Evaluator && !is_member) {
            FINISH_CHECK_INTERVAL
        } else {
            FINISH_GRACE_WITHOUT_JOB
        };
        Self {
            shard: settings
                .hosts_shard
                .then(|| Shard::new(settings.model_dir.clone())),
            member: is_member.then(|| Member::new(&settings, &mut links)),
            leader: None,
            evaluator: (role == Role::Evaluator).then(Evaluator::default),
            terms: 0,
            next_candidacy: Now::ZERO,
            alone: Waiting::default(),
            next_finish_check: Some(grace),
            ending: None,
            shard_may_go: false,
            meter: ShardMeter::default(),
            next_overview: Now::ZERO,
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
                self.take(event);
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
            Event::Opened(link) => self.links.opened(link),
            Event::Closed(link, reason) => self.links.closed(link, &reason),
            Event::Denied(link, reason) => self.links.denied(link, reason),
            Event::Heard(link) => self.links.heard(link),
            Event::Message(link, message) => self.links.message(link, message),
            Event::Garbled(link, error) => self.links.garbled(link, &error),
            Event::Done(Done::Shard(done)) => {
                self.meter.done(&done, self.links.io.now);
                self.with_shard(|shard, out| shard.done(done, out));
            }
            Event::Done(Done::Member(token, result)) => {
                self.with_member(|member, links| member.done(token, result, links));
            }
            Event::Done(Done::Leader(term, result)) if term == self.terms => {
                self.with_leader(|leader, links| leader.done(result?, links));
            }
            Event::Done(Done::Leader(..)) => {}
            Event::Done(Done::Scored(scored)) => {
                let Some(evaluator) = &mut self.evaluator else {
                    return;
                };
                let scored = scored.map_err(|error| Outcome::from_error(Code::BadInput, &error));
                if let Err(outcome) =
                    scored.and_then(|scored| evaluator.done(scored, &mut self.links.io))
                {
                    // This outweighs a finish that it has already heard of.
                    self.ending.take_if(|(ending, _)| ending.code == Code::Done);
                    self.end(outcome);
                }
            }
            Event::Done(Done::Finished(finished)) => {
                self.next_finish_check = Some(self.links.io.now + FINISH_CHECK_INTERVAL);
                if finished && !self.has_leader() {
                    self.give_up(Outcome::new(
                        Code::Done,
                        "model_dir shows that the job has finished",
                    ));
                }
            }
        }
    }

    fn route(&mut self, signal: Signal) {
        match signal {
            Signal::Caller(link, hello) => self.admit(link, hello),
            Signal::CallerGone(link, Purpose::Follow) => {
                self.with_leader(|leader, links| leader.member_gone(link, links));
            }
            Signal::FromCaller(link, Purpose::Follow, message) => {
                self.with_leader(|leader, links| leader.member_message(link, message, links));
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
            Signal::Up(Line::Lead(_))
            | Signal::Down(Line::Lead(_))
            | Signal::Heard(Line::Lead(_), _)
            | Signal::Failed(Line::Lead(_), _) => {
                self.with_leader(|leader, links| leader.shard_signal(signal, links));
            }
            signal => self.with_member(|member, links| member.signal(signal, links)),
        }
    }

    fn admit(&mut self, link: LinkId, hello: Box<Hello>) {
        let refusal = match (&hello.purpose, &self.shard) {
            (Purpose::Ask, _) => {
                let of_member = self
                    .member
                    .as_ref()
                    .map(Member::shards)
                    .filter(|s| !s.is_empty());
                if let Some(shards) = of_member.or(self.job().map(|job| &job.shards[..])) {
                    self.links.reply(link, Message::Directory(shards.to_vec()));
                }
                Some(Refusal::NotYet)
            }
            (Purpose::Follow, _) => self.leader.is_none().then_some(Refusal::NotYet),
            (_, Some(shard)) => shard.refusal(&hello),
            (_, None) => Some(Refusal::Mismatch(
                "it hosts no shard; give every process the same cluster".into(),
            )),
        };
        if let Some(refusal) = refusal {
            return self.links.refuse(link, refusal);
        }
        self.links.accept(link, hello.clone());
        if hello.purpose == Purpose::Follow {
            self.with_leader(|leader, links| leader.member_joined(link, hello.from, links));
        } else {
            self.with_shard(|shard, out| shard.link_opened(link, &hello, out));
        }
    }

    /// The running job that this process has met.
    pub fn job(&self) -> Option<&JobInfo> {
        let of_shard = self
            .shard
            .as_ref()
            .and_then(|shard| shard.notice().job.as_ref());
        of_shard.or(self.member.as_ref().and_then(Member::job))
    }

    fn has_leader(&self) -> bool {
        self.leader
            .as_ref()
            .is_some_and(|leader| !leader.is_shut_out())
            || self.links.is_up(Line::Follow)
            || self.shard.as_ref().is_some_and(Shard::has_leader)
    }

    fn with_shard(&mut self, act: impl FnOnce(&mut Shard, &mut Vec<Output>)) {
        let Some(shard) = &mut self.shard else { return };
        let mut out = Vec::new();
        act(shard, &mut out);
        if let Some(job) = &shard.notice().job {
            self.links.set_timeouts(job.timeouts);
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

    fn with_member(&mut self, act: impl FnOnce(&mut Member, &mut Links) -> Result<(), Outcome>) {
        let Some(member) = &mut self.member else {
            return;
        };
        let result = act(member, &mut self.links);
        let told = member.job_end().cloned();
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
        let outcome = match result {
            Ok(()) if !leader.is_over() => return,
            Ok(()) => leader.outcome().cloned(),
            Err(Halt::Resign(reason)) => {
                info!("not leading: {reason}");
                leader.own_failure().cloned()
            }
            Err(Halt::Fail(_)) => unreachable!("handled above"),
        };
        leader.step_down(&mut self.links);
        self.leader = None;
        self.next_candidacy = self.links.io.now + TAKEOVER_GRACE;
        match outcome {
            // The leader knows best why the job ended, except that SIGTERM cannot undo a finish.
            Some(outcome) => {
                self.end(outcome.clone());
                self.ending = Some((outcome, self.links.io.now));
            }
            None => self.alone.end(),
        }
    }

    fn tick(&mut self) {
        let now = self.links.io.now;
        self.links.tick();
        self.with_shard(|shard, out| shard.tick(now, out));
        self.with_member(Member::tick);
        self.with_leader(Leader::tick);
        self.show_overview();
        let model_dir = self.model_dir();
        if let Some(evaluator) = &mut self.evaluator {
            let finished = self.ending.is_some();
            evaluator.tick(
                model_dir,
                self.settings.data_root.clone(),
                finished,
                &mut self.links.io,
            );
            if finished || (evaluator.sees_life && self.member.is_none()) {
                return self.alone.end();
            }
        }
        if self.has_leader() {
            return self.alone.end();
        }
        self.see_if_finished();
        // A member that cannot reach shard 0 or the leader already says so.
        if self.ending.is_none()
            && self
                .member
                .as_ref()
                .is_some_and(|m| m.vacant_since().is_none())
        {
            return self.alone.end();
        }
        let address = &self.settings.me.address;
        let whom = || match &self.member {
            None if self.evaluator.is_some() => "a job to train in model_dir".into(),
            None => format!("a leader to call {address}"),
            Some(member) => format!("a leader to register with {}", member.shards()[0]),
        };
        if let Err(outcome) = self.alone.check(now, self.links.io.peer_limit(), whom) {
            warn!("no leader came");
            self.give_up(outcome);
        }
    }

    fn show_overview(&mut self) {
        let now = self.links.io.now;
        if now < self.next_overview {
            return;
        }
        self.next_overview = now + OVERVIEW_INTERVAL;
        let (me, member) = (&self.settings.me, self.member.as_ref());
        let of_shard = self
            .shard
            .as_ref()
            .and_then(|shard| shard.notice().leader.as_ref());
        let ask = (member.and_then(Member::leader).or(of_shard))
            .or_else(|| self.job()?.shards.first())
            .filter(|peer| peer.identity != me.identity);
        let overview = Overview {
            me: me.identity,
            ask: ask.cloned(),
            effort: member.map(Member::effort),
            served: self.shard.is_some().then(|| self.meter.served(now)),
            job: self
                .leader
                .as_mut()
                .map(|leader| leader.snapshot(&self.links)),
        };
        self.links.io.show(Shown::Overview(Arc::new(overview)));
    }

    fn model_dir(&self) -> Option<String> {
        self.settings
            .model_dir
            .clone()
            .or_else(|| Some(self.job()?.model_dir.clone()))
    }
}
