//! Any process but a ps: it finds the leader through shard 0, and does what it is told.

mod calls;
mod chores;
mod pace;
mod reading;
mod training;

use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, info};

use super::links::{Line, Links, Signal};
use super::meters::{Activity, Stopwatch};
use super::{Kit, MemberDone, MemberWork, Now, Settings};
use crate::protocol::{
    Brief, Code, Effort, JobInfo, Message, Notice, Orders, Outcome, Peer, Purpose, Report,
};
use calls::Calls;
use chores::Chores;
use training::Training;

const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// A worker with no news still says where its time goes.
const IDLE_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// After SIGTERM, how long a begun push may take.
const LEAVING_LIMIT: Duration = Duration::from_secs(1);

pub struct Member {
    settings: Settings,
    shards: Vec<Peer>,
    job: Option<JobInfo>,
    /// `None` while shard 0 is out of reach.
    notice: Option<(Notice, Now)>,
    leader: Option<Peer>,
    brief: Option<Brief>,
    equipping: Option<u64>,
    kit: Option<Arc<Kit>>,
    orders: Orders,
    calls: Calls,
    chores: Chores,
    training: Training,
    reported: (Option<Report>, Now),
    leaving_since: Option<Now>,
    has_left: bool,
    job_end: Option<Outcome>,
    stopwatch: Stopwatch,
}

impl Member {
    pub fn new(settings: &Settings, links: &mut Links) -> Self {
        let mut member = Self {
            settings: settings.clone(),
            shards: Vec::new(),
            job: None,
            notice: None,
            leader: None,
            brief: None,
            equipping: None,
            kit: None,
            orders: Orders::default(),
            calls: Calls::default(),
            chores: Chores::default(),
            training: Training::default(),
            reported: (None, Now::ZERO),
            leaving_since: None,
            has_left: false,
            job_end: None,
            stopwatch: Stopwatch::default(),
        };
        match &settings.join {
            Some(address) => links.dial(Line::Ask, None, address, Purpose::Ask),
            None => member.call_shards(settings.shards.clone(), links),
        }
        member
    }

    fn call_shards(&mut self, shards: Vec<Peer>, links: &mut Links) {
        for (index, shard) in shards.iter().enumerate() {
            links.dial_peer(Line::Exchange(index), shard, Purpose::Exchange);
        }
        self.shards = shards;
    }

    pub fn hang_up(self, links: &mut Links) {
        links.send(Line::Follow, Message::Bye);
        let lines = (0..self.shards.len())
            .map(Line::Exchange)
            .chain([Line::Follow, Line::Ask]);
        lines.for_each(|line| links.hang_up(line));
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

    pub fn effort(&self) -> Effort {
        self.stopwatch.effort
    }

    pub fn has_notice(&self) -> bool {
        self.notice.is_some()
    }

    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Since when shard 0 says that nobody holds the lease.
    pub fn vacant_since(&self) -> Option<Now> {
        self.notice
            .as_ref()
            .filter(|(notice, _)| notice.leader.is_none())
            .map(|(_, since)| *since)
    }

    pub fn reaches_shards(&self, links: &Links) -> bool {
        (0..self.shards.len()).all(|shard| links.is_up(Line::Exchange(shard)))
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
            Signal::Heard(Line::Exchange(shard), Message::Reply(reply)) => {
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
            Signal::Heard(Line::Exchange(shard), Message::Notice(notice)) => {
                self.noticed(shard, *notice, links)?;
            }
            Signal::Heard(Line::Follow, Message::Brief(brief)) => self.briefed(brief, links)?,
            Signal::Heard(Line::Follow, Message::Orders(orders)) => self.ordered(*orders),
            Signal::Heard(Line::Ask, Message::Directory(shards)) if !shards.is_empty() => {
                links.hang_up(Line::Ask);
                self.call_shards(shards, links);
            }
            Signal::Heard(_, Message::End { outcome, .. }) => self.job_end = Some(outcome),
            Signal::Down(Line::Exchange(shard)) => {
                self.notice.take_if(|_| shard == 0);
                self.interrupt();
            }
            // The leader has given our work to others, and a new link numbers its orders anew.
            Signal::Down(Line::Follow) => self.forget_leader(),
            // Shard 0 may name an address that has passed to another process, and will correct it.
            Signal::Failed(Line::Follow, outcome) if outcome.code == Code::BadInput => {
                debug!("{}", outcome.message);
            }
            Signal::Failed(_, outcome) => return Err(outcome),
            _ => {}
        }
        self.advance(links);
        Ok(())
    }

    fn forget_leader(&mut self) {
        self.orders.version = 0;
        self.reported.0 = None;
        self.chores.assign(None);
    }

    /// Whatever was under way on the shards starts again, which is always safe.
    fn interrupt(&mut self) {
        self.calls.cancel();
        self.training.interrupt();
        self.chores.interrupt();
    }

    fn noticed(&mut self, shard: usize, notice: Notice, links: &mut Links) -> Result<(), Outcome> {
        if let Some(job) = &notice.job {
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
            links.set_timeouts(job.timeouts);
            self.job = Some(job.clone());
        }
        if shard == 0 {
            if notice.leader != self.leader {
                self.leader.clone_from(&notice.leader);
                self.forget_leader();
                match &self.leader {
                    Some(leader) => links.dial_peer(Line::Follow, leader, Purpose::Follow),
                    None => links.hang_up(Line::Follow),
                }
            }
            self.notice = Some((notice, links.io.now));
        }
        Ok(())
    }

    fn briefed(&mut self, brief: Box<Brief>, links: &mut Links) -> Result<(), Outcome> {
        if self.brief.as_ref() == Some(&brief) {
            return Ok(());
        }
        self.compare_jobs(&brief)
            .map_err(|error| Outcome::from_error(Code::BadInput, &error))?;
        links.set_timeouts(brief.job.timeouts);
        (self.brief, self.kit, self.equipping) = (Some((*brief).clone()), None, None);
        self.interrupt();
        self.training.reset();
        if brief.survey.is_some() && self.settings.works(&brief.job) {
            let data_root = self.data_root(&brief);
            self.equipping = Some(
                self.calls
                    .run(MemberWork::Equip { brief, data_root }, links),
            );
        }
        Ok(())
    }

    fn compare_jobs(&self, brief: &Brief) -> anyhow::Result<()> {
        let own = match &self.settings.job {
            Some(job) => job.clone(),
            None => brief.job.with_sets(&self.settings.sets)?,
        };

        if let Some(difference) = own.first_difference(&brief.job) {
            anyhow::bail!(
                "this process's job differs from the leader's: {} is {} here and {} there; give \
                 both the same job, or give this one none",
                difference.key,
                difference.ours,
                difference.theirs
            );
        }
        anyhow::ensure!(
            brief.shards == self.shards.len(),
            "the leader has {} shards but this process's cluster has {}; give every process the \
             same cluster",
            brief.shards,
            self.shards.len()
        );
        Ok(())
    }

    fn data_root(&self, brief: &Brief) -> String {
        self.settings
            .data_root
            .clone()
            .unwrap_or_else(|| brief.data_root.clone())
    }

    fn ordered(&mut self, orders: Orders) {
        if orders.version <= self.orders.version {
            return;
        }
        if orders.era != self.orders.era {
            self.interrupt();
            self.training.reset();
        }
        self.training.clock_limit = orders.clock_limit;
        self.calls.enter(orders.era);
        self.chores.assign(orders.chore.clone());
        self.orders = orders;
    }

    pub fn done(
        &mut self,
        token: u64,
        result: Result<MemberDone, Outcome>,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        let is_chore = self.chores.awaits(token);
        let is_wanted = is_chore || self.equipping == Some(token) || self.training.awaits(token);
        match result {
            _ if !is_wanted => {}
            Ok(MemberDone::Equipped(kit)) => {
                if kit.blueprint.job.has_data() {
                    info!("the data matches the survey; ready to work");
                }
                (self.kit, self.equipping) = (Some(kit), None);
            }
            Ok(done) if is_chore => self.chores.done(done, links),
            Ok(done) => self.training.done(token, done, links.io.now),
            Err(outcome) => {
                // Bad data of its own ends only this worker, unless the job needs its shard.
                let ends_job = (is_chore && self.kit.is_none())
                    || outcome.code == Code::Failed
                    || self.settings.hosts_shard;
                links.send(
                    Line::Follow,
                    Message::Trouble {
                        outcome: outcome.clone(),
                        ends_job,
                    },
                );
                return Err(outcome);
            }
        }
        self.advance(links);
        Ok(())
    }

    fn advance(&mut self, links: &mut Links) {
        if self.has_left {
            return;
        }
        let reaches_shards = self.reaches_shards(links);
        let kit = self
            .kit
            .as_ref()
            .filter(|_| reaches_shards && self.calls.is_in_era());
        if let Some(brief) = self.brief.as_ref().filter(|_| self.leaving_since.is_none()) {
            let data_root = || {
                self.settings
                    .data_root
                    .as_ref()
                    .unwrap_or(&brief.data_root)
                    .clone()
            };
            self.chores
                .advance(&brief.job, data_root, kit, &mut self.calls, links);
        }
        if let Some(kit) = kit.filter(|_| self.orders.chore.is_none()) {
            let may_begin = self.leaving_since.is_none();
            self.training
                .advance(kit, &self.orders.share, may_begin, &mut self.calls, links);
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
            links.send(Line::Follow, Message::Bye);
        }
    }

    fn activity(&self) -> Activity {
        match self.orders.chore {
            None if self.training.is_computing() => Activity::Computing,
            _ if self.calls.open_request().is_some() => Activity::Exchanging,
            Some(_) => Activity::Chore,
            None if self.training.is_reading() => Activity::Reading,
            None => Activity::Waiting,
        }
    }

    /// At once if the leader may have to act on it, else now and then.
    fn report(&mut self, reaches_shards: bool, links: &mut Links) {
        if !links.is_up(Line::Follow) {
            return;
        }
        let state = Report {
            version: self.orders.version,
            era: self.orders.era,
            ready: self.kit.is_some(),
            reaches_shards,
            stuck_reading: self.training.is_stuck(&links.io),
            started: self.training.has_started(),
            ..Report::default()
        };
        let now = links.io.now;
        let is_urgent = self.training.take_urgency() || self.reported.0.as_ref() != Some(&state);
        let is_due = self.training.has_news() && now >= self.reported.1 + REPORT_INTERVAL;
        let is_overdue = state.started && now >= self.reported.1 + IDLE_REPORT_INTERVAL;
        if is_urgent || is_due || is_overdue || self.has_left {
            let mut report = self.training.complete(state.clone(), &self.orders.share);
            self.stopwatch.effort.rows += report.losses.rows;
            (report.effort, report.lags) = (self.effort(), self.stopwatch.lags.clone());
            links.send(Line::Follow, Message::Report(Box::new(report)));
            self.reported = (Some(state), now);
        }
    }
}
