//! One term of leadership: the monitored training loop.
//!
//! The leader keeps nothing that a successor cannot rebuild from `model_dir` and the shards. Events
//! only record facts; `advance` then does whatever those facts call for.

mod chores;
mod crew;
mod dealing;
mod ending;
mod judge;
mod monitor;
mod pacing;
mod panel;
mod restoring;
mod saving;
mod shards;
mod starting;
mod training;

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::{info, warn};

pub use judge::Best;
pub use monitor::{Progress, Summary};
pub use panel::Chronicle;

use super::links::{Line, Links, Signal};
use super::waiting::Waiting;
use super::{Blueprint, Halt, LeaderDone, LeaderWork, Now, Opened, Opening, Settings, Work};
use crate::checkpoint::Manifest;
use crate::protocol::{
    Blob, Code, Era, Ledger, LinkId, MemberState, Message, Name, Outcome, Peer, Tensors, Transfer,
};
use chores::Chores;
use crew::Crew;
use ending::Ending;
use monitor::Monitor;
use panel::Panel;
use saving::Saving;
use shards::Shards;
pub use training::EARLY_STOPPING;

enum Phase {
    Opening,
    /// For the lease, the list of files, and their surveys.
    Listing,
    Surveying,
    /// For a worker to find that its data matches the survey.
    Verifying,
    Claiming,
    /// For every shard to say where it stands.
    Gathering,
    FindingCheckpoint,
    /// From this checkpoint, or from the start.
    Loading(Era, Option<Arc<Manifest>>),
    Training,
    Evaluating,
    Ending(Ending),
}

pub struct Leader {
    term: u64,
    settings: Settings,
    cluster: String,
    phase: Phase,
    opened: Option<Box<Opened>>,
    blueprint: Option<Arc<Blueprint>>,
    /// The survey was made in this term.
    is_new: bool,
    shards: Shards,
    crew: Crew,
    chores: Chores,
    monitor: Monitor,
    panel: Panel,
    saving: Saving,
    /// Numbers this term's eras and checkpoints.
    sequence: u64,
    era: Option<Era>,
    /// Steps that no worker needs to compute again in this era.
    done: Ledger,
    /// No step from this one on is given out until the hooks that are due there have run.
    gate: u64,
    next_leasing: Now,
    /// The next steps at which a checkpoint and an evaluation are due.
    save_step: u64,
    eval_step: u64,
    /// An evaluation's decisions have not yet been sent to the shards.
    has_news_for_shards: bool,
    /// The live shards were loaded with other update rules than the job now has.
    must_reload: bool,
    damaged: Vec<Name>,
    /// Since when, after SIGTERM.
    stopping: Option<Now>,
    lonely: Waiting,
    stalled: Waiting,
    /// Since when a shard answers the workers but not the leader.
    cut_off: Option<Now>,
    is_rolling_back: bool,
    /// How many workers died at each step and lane.
    deaths: BTreeMap<(u64, u32), u32>,
}

impl Leader {
    pub fn new(
        term: u64,
        opening: Opening,
        shards: Vec<Peer>,
        settings: &Settings,
        links: &mut Links,
    ) -> Self {
        let leader = Self {
            term,
            settings: settings.clone(),
            cluster: opening.cluster.clone(),
            phase: Phase::Opening,
            opened: None,
            blueprint: None,
            is_new: false,
            shards: Shards::new(shards),
            crew: Crew::default(),
            chores: Chores::default(),
            monitor: Monitor::default(),
            panel: Panel::default(),
            saving: Saving::default(),
            sequence: 0,
            era: None,
            done: Ledger::default(),
            gate: 0,
            next_leasing: Now::ZERO,
            save_step: 0,
            eval_step: 0,
            has_news_for_shards: false,
            must_reload: false,
            damaged: Vec::new(),
            stopping: None,
            lonely: Waiting::default(),
            stalled: Waiting::default(),
            cut_off: None,
            is_rolling_back: false,
            deaths: BTreeMap::new(),
        };
        leader.run(LeaderWork::Open(Box::new(opening)), links);
        leader
    }

    fn run(&self, work: LeaderWork, links: &mut Links) {
        links.io.run(Work::Leader(self.term, work));
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.stalled.end();
    }

    fn next_name(&mut self) -> Name {
        self.sequence += 1;
        Name {
            generation: self.shards.generation(),
            sequence: self.sequence,
        }
    }

    fn blueprint(&self) -> Arc<Blueprint> {
        self.blueprint
            .clone()
            .expect("phases after the survey have a blueprint")
    }

    /// It has not claimed the job and cannot reach the lease, so another may be leading.
    pub fn is_shut_out(&self) -> bool {
        self.shards.generation() == 0
            && self.shards.unreachable() == Some(0)
            && !matches!(self.phase, Phase::Ending(_))
    }

    pub fn stop(&mut self, links: &mut Links) -> Result<(), Halt> {
        self.stopping = Some(links.io.now);
        Ok(())
    }

    pub fn step_down(&mut self, links: &mut Links) {
        self.shards.hang_up(links);
        self.crew.hang_up(links);
    }

    pub fn member_joined(
        &mut self,
        link: LinkId,
        peer: Peer,
        links: &mut Links,
    ) -> Result<(), Halt> {
        self.note_arrival(peer.identity, links);
        if peer != self.settings.me {
            info!("{peer} has joined");
        }
        self.crew.join(link, peer);
        Ok(())
    }

    pub fn member_gone(&mut self, link: LinkId, links: &mut Links) -> Result<(), Halt> {
        let is_ending = matches!(self.phase, Phase::Ending(_));
        let Some(member) = self.crew.remove(link).filter(|_| !is_ending) else {
            return Ok(());
        };
        self.note_departure(&member.peer, MemberState::Lost, links);
        if member.works && self.crew.has_worker() {
            warn!("lost {}; others take over its work", member.peer);
        } else {
            warn!("lost {}", member.peer);
        }
        self.count_death(&member)
    }

    pub fn member_message(
        &mut self,
        link: LinkId,
        message: Message,
        links: &mut Links,
    ) -> Result<(), Halt> {
        match message {
            Message::Report(report) => self.reported(link, *report, links),
            Message::Found { chore, finding } => {
                self.stalled.end();
                self.chores.found(chore, *finding);
            }
            Message::Bye => {
                if let Some(peer) = self.crew.followers.get(&link).map(|f| f.peer.clone()) {
                    self.note_departure(&peer, MemberState::Left, links);
                }
                self.crew.part(link, matches!(self.phase, Phase::Ending(_)));
            }
            Message::Trouble { outcome, ends_job } => {
                let Some(member) = self.crew.remove(link) else {
                    return Ok(());
                };
                let message = format!("{}: {}", member.peer.identity, outcome.message);
                self.note_departure(&member.peer, MemberState::Lost, links);
                self.crew.troubled.insert(member.peer.identity);
                if ends_job || self.has_lost_all_workers_to_trouble() {
                    return Err(Outcome::new(outcome.code, message).into());
                }
                warn!("going on without {message}");
            }
            _ => {}
        }
        Ok(())
    }

    pub fn shard_signal(&mut self, signal: Signal, links: &mut Links) -> Result<(), Halt> {
        match signal {
            Signal::Up(Line::Lead(shard)) => {
                self.note_arrival(self.shards.peers[shard].identity, links);
                self.shards.came_up(shard, links);
            }
            Signal::Down(Line::Lead(shard)) => {
                if self.shards.is_up(shard) && !self.has_dismissed(shard) {
                    self.note_departure(
                        &self.shards.peers[shard].clone(),
                        MemberState::Lost,
                        links,
                    );
                }
                self.shards.went_down(shard);
                self.lost_shard(shard);
                if self.has_dismissed(shard) {
                    links.hang_up(Line::Lead(shard));
                }
            }
            Signal::Heard(Line::Lead(shard), Message::Notice(notice)) => {
                self.shards.noticed(shard, &notice, links);
            }
            Signal::Heard(Line::Lead(shard), Message::Status(status)) => {
                self.shards.reported(shard, *status);
                self.count_ledgers();
            }
            Signal::Heard(Line::Lead(shard), Message::Transfer(transfer)) => {
                self.stalled.end();
                return self.transfer(shard, transfer, links);
            }
            Signal::Failed(_, outcome) => return Err(outcome.into()),
            _ => {}
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        shard: usize,
        transfer: Transfer,
        links: &mut Links,
    ) -> Result<(), Halt> {
        match transfer {
            Transfer::Get { era, part } if self.is_loading(era) => {
                self.run(LeaderWork::ReadPart { shard, era, part }, links);
            }
            Transfer::Put { name, part, bytes } if self.saving.is_writing(name) => {
                let bytes = bytes
                    .0
                    .first()
                    .map(|blob| blob.bytes().clone())
                    .unwrap_or_default();
                self.run(LeaderWork::WritePart { shard, part, bytes }, links);
            }
            Transfer::Saved { name, parts } => self.saving.shard_saved(shard, name, parts),
            Transfer::Failed {
                name,
                damaged: true,
                message,
            } => self.damaged(name, &message, links),
            Transfer::Failed { name, message, .. }
                if self.is_loading(name) || self.saving.is_writing(name) =>
            {
                let message = format!("{}: {message}", self.shards.peers[shard]);
                return Err(Outcome::new(Code::Failed, message).into());
            }
            _ => {}
        }
        Ok(())
    }

    pub fn done(&mut self, done: LeaderDone, links: &mut Links) -> Result<(), Halt> {
        let mut tell = |shard, transfer| links.send(Line::Lead(shard), Message::Transfer(transfer));
        match done {
            LeaderDone::PartRead {
                shard,
                era,
                file,
                bytes,
            } => {
                let bytes = Tensors(vec![Blob::from_bytes(bytes)]);
                tell(shard, Transfer::Got { era, file, bytes });
            }
            LeaderDone::PartWritten { shard, file } => tell(shard, Transfer::Stored { file }),
            LeaderDone::PartDamaged { era, message } => self.damaged(era, &message, links),
            LeaderDone::Opened(opened) => self.opened(opened, links),
            LeaderDone::Claimed { generation, nonce } => self.claimed(generation, nonce, links),
            LeaderDone::Checkpoint(manifest) => self.load(manifest, links)?,
            LeaderDone::Committed(manifest) => self.committed(manifest, links),
            LeaderDone::Summarised(summary) => self.summarised(summary, links),
        }
        Ok(())
    }

    pub fn advance(&mut self, links: &mut Links) -> Result<(), Halt> {
        self.stop_if_nothing_can_be_saved(links);
        // One phase may end and the next with it.
        loop {
            let before = std::mem::discriminant(&self.phase);
            match self.phase {
                Phase::Opening | Phase::Claiming | Phase::FindingCheckpoint => {}
                Phase::Listing | Phase::Surveying | Phase::Verifying => self.start(links)?,
                Phase::Gathering => self.gather(links),
                Phase::Loading(..) => self.finish_loading(links),
                Phase::Training => self.train(links),
                Phase::Evaluating => self.evaluate(links)?,
                Phase::Ending(_) => self.announce_end(links),
            }
            if std::mem::discriminant(&self.phase) == before {
                break;
            }
        }
        self.give_orders(links);
        Ok(())
    }

    /// Bounds every wait that is not for a link.
    pub fn tick(&mut self, links: &mut Links) -> Result<(), Halt> {
        let (now, timeouts) = (links.io.now, links.io.timeouts);
        self.show_progress(links);
        self.plot_if_due(links);
        if self.is_announcing() {
            return Ok(());
        }
        if let Some(shard) = self.shards.unreachable() {
            self.stalled.end();
            return self.resign_if_cut_off(shard, links);
        }
        self.cut_off = None;
        if self.needs_workers() && !self.crew.has_worker() {
            self.stalled.end();
            let whom = || format!("a worker to call {}", self.settings.me);
            return Ok(self.lonely.check(now, links.io.peer_limit(), whom)?);
        }
        self.lonely.end();
        let whom = self.awaited();
        Ok(self
            .stalled
            .check(now, ("stall_secs", timeouts.stall_secs), || whom.clone())?)
    }

    fn needs_workers(&self) -> bool {
        match self.phase {
            Phase::Listing | Phase::Surveying | Phase::Verifying | Phase::Evaluating => true,
            Phase::Training => !self.saving.is_under_way(),
            _ => false,
        }
    }

    fn awaited(&self) -> String {
        match &self.phase {
            Phase::Listing | Phase::Surveying => format!("the survey by {}", self.crew.busy()),
            Phase::Verifying => "a worker to check its data".into(),
            Phase::Gathering | Phase::Loading(..) => "the shards to load".into(),
            Phase::Training if self.saving.is_idle() => format!("a step by {}", self.crew.busy()),
            Phase::Training => "the shards to save".into(),
            Phase::Evaluating => format!("the evaluation by {}", self.crew.busy()),
            Phase::Opening | Phase::Claiming | Phase::FindingCheckpoint | Phase::Ending(_) => {
                "model_dir".into()
            }
        }
    }
}
