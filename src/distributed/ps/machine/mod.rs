//! A shard as a state machine: whom it obeys, and what it does for them.

mod parts;

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;

use super::exchange::{Exchange, reply};
use super::transfer::{Disk, Loading, PartProgress, Saving};
use super::{Budget, Serve, Store};
use crate::distributed::protocol::{
    Answer, Attach, CheckpointId, ClusterState, Code, Command, CommandKind, Empty, Era, Hello,
    LinkId, Members, Message, Open, Outcome, Part, Reason, Refusal, Reply, ShardStatus, Version,
};
use crate::distributed::variables::Layout;

/// Ledgers reach the leader this often while they change.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

pub enum Output {
    Send(LinkId, Message),
    Run(ShardWork),
    Refuse(LinkId, Refusal),
    /// The job is over.
    End(Outcome),
}

pub enum ShardWork {
    Serve(Serve),
    Initialise {
        era: Era,
        layout: Layout,
        index: usize,
        count: usize,
        chain: Vec<Version>,
    },
    /// Without `bytes`, the part is read from the disk.
    LoadPart {
        era: Era,
        store: Arc<Store>,
        part: Part,
        disk: Disk,
        bytes: Option<Bytes>,
    },
    SavePart {
        name: CheckpointId,
        number: u32,
        store: Arc<Store>,
        disk: Disk,
    },
}

pub enum Done {
    Served {
        era: Era,
        applied: bool,
        reply: Option<(LinkId, Reply)>,
    },
    Initialised {
        era: Era,
        store: Arc<Store>,
    },
    LoadedPart {
        era: Era,
        progress: PartProgress,
    },
    SavedPart {
        name: CheckpointId,
        progress: PartProgress,
    },
}

#[derive(Default)]
pub struct Shard {
    /// If the process was given a `model_dir`, no leader can make it use another.
    own_model_dir: Option<String>,
    cluster_state: ClusterState,
    callers: BTreeSet<LinkId>,
    leaders: BTreeSet<LinkId>,
    /// With its holder's incarnation.
    lease: Option<(LinkId, u64)>,
    members: Members,
    generation: u64,
    serial: u64,
    /// The link of the leader being obeyed, and its claim.
    attached: Option<(LinkId, Disk)>,
    loading: Option<Loading>,
    exchange: Option<Exchange>,
    saving: Option<Saving>,
    /// A part of a save is being made. The next save's snapshot must not start under it.
    making_part: bool,
    parts_done: u64,
    deferred: Vec<CommandKind>,
    place: (u32, u32),
    layout: u64,
    hooks: String,
    unsaved: bool,
    /// It has stayed closed since a save began, so the leader means to release it.
    awaits_release: bool,
    leaving: bool,
    reported: (ShardStatus, Duration),
}

impl Shard {
    pub fn new(own_model_dir: Option<String>) -> Self {
        Self {
            own_model_dir,
            ..Self::default()
        }
    }

    pub fn cluster_state(&self) -> &ClusterState {
        &self.cluster_state
    }

    /// With the steps that it has taken.
    pub fn store(&self) -> Option<(Weak<Store>, u64)> {
        let exchange = self.exchange.as_ref()?;
        Some((Arc::downgrade(&exchange.store), exchange.ledger.count()))
    }

    pub fn has_leader(&self) -> bool {
        !self.leaders.is_empty()
    }

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }

    /// Whether exiting now would lose steps.
    pub fn is_unsaved(&self) -> bool {
        self.unsaved
    }

    pub fn is_saving(&self) -> bool {
        self.saving.is_some() || (self.awaits_release && self.attached.is_some())
    }

    pub fn leave(&mut self, out: &mut Vec<Output>) {
        self.leaving = true;
        self.announce(out);
        self.report(out);
    }

    pub fn refusal(&self, hello: &Hello) -> Option<Refusal> {
        let job_id = hello.job_id.as_ref()?;
        if let Some(job) = self
            .cluster_state
            .job
            .as_ref()
            .filter(|job| job.id != *job_id)
        {
            let message = format!(
                "it belongs to another job, whose model_dir is {}; use that model_dir, or restart it",
                job.model_dir
            );
            return Some(Refusal {
                model_dir: Some(job.model_dir.clone()),
                ..Refusal::new(Reason::Mismatch, message)
            });
        }
        (hello.holds_lease && self.lease.is_some()).then(Refusal::superseded)
    }

    pub fn link_opened(&mut self, link: LinkId, hello: &Hello, out: &mut Vec<Output>) {
        self.callers.insert(link);
        self.members.add(hello.incarnation);
        if hello.job_id.is_some() {
            self.leaders.insert(link);
            if hello.holds_lease {
                self.lease = Some((link, hello.incarnation));
                self.cluster_state.leader = Some(hello.from.clone());
                return self.announce(out);
            }
        }
        out.push(self.state_for(link));
    }

    pub fn link_closed(&mut self, link: LinkId, out: &mut Vec<Output>) {
        self.callers.remove(&link);
        self.leaders.remove(&link);
        if self
            .attached
            .take_if(|(leader, _)| *leader == link)
            .is_some()
        {
            self.drop_transfers(out);
        }
        if self.lease.take_if(|(holder, _)| *holder == link).is_some() {
            self.cluster_state.leader = None;
            self.announce(out);
        }
        if let Some(exchange) = &mut self.exchange {
            exchange.link_closed(link);
        }
    }

    fn announce(&self, out: &mut Vec<Output>) {
        out.extend(self.callers.iter().map(|&link| self.state_for(link)));
    }

    fn state_for(&self, link: LinkId) -> Output {
        let state = ClusterState {
            members: match self.leaders.contains(&link) {
                true => self.members.iter().collect(),
                false => self.lease.iter().map(|&(_, holder)| holder).collect(),
            },
            reached: (self.exchange.as_ref()).map_or(0, |exchange| exchange.ledger.end()),
            awaits_save: self.leaving && self.unsaved,
            ..self.cluster_state.clone()
        };
        Output::Send(link, Message::ClusterState(state))
    }

    fn broadcast(&self, message: &Message, out: &mut Vec<Output>) {
        out.extend(
            self.callers
                .iter()
                .map(|&link| Output::Send(link, message.clone())),
        );
    }

    pub fn message(&mut self, link: LinkId, message: Message, out: &mut Vec<Output>) {
        match message {
            Message::Request(request) => match &mut self.exchange {
                Some(exchange) => exchange.request(link, request, out),
                None => out.push(reply(link, request.id, Answer::WrongEra(Empty {}))),
            },
            _ if !self.leaders.contains(&link) => {}
            Message::Command(command) => self.command(link, command, out),
            Message::PartFetched(fetched) => self.part_fetched(fetched, out),
            Message::PartStored(file) => self.part_stored(&file, out),
            // That the job is done stands in `model_dir`, so it is true whoever says it.
            Message::End(end) if end.generation >= self.generation || end.code() == Code::Done => {
                self.broadcast(&Message::End(end.clone()), out);
                out.push(Output::End(Outcome::new(end.code(), end.message)));
            }
            Message::End(_) => out.push(Output::Refuse(link, Refusal::superseded())),
            _ => {}
        }
    }

    fn command(&mut self, link: LinkId, command: Command, out: &mut Vec<Output>) {
        let Command {
            generation,
            serial,
            kind: Some(command),
        } = command
        else {
            return;
        };
        if generation < self.generation {
            return out.push(Output::Refuse(link, Refusal::superseded()));
        }
        if generation == self.generation && serial <= self.serial {
            return;
        }
        if let CommandKind::Attach(Attach { job, nonce }) = command {
            self.drop_transfers(out);
            let disk = Disk {
                model_dir: self
                    .own_model_dir
                    .as_ref()
                    .unwrap_or(&job.model_dir)
                    .clone(),
                generation,
                nonce,
            };
            if let Some((old, _)) = self.attached.replace((link, disk))
                && generation > self.generation
            {
                out.push(Output::Refuse(old, Refusal::superseded()));
            }
            if self.cluster_state.job.as_ref() != Some(&job) {
                self.cluster_state.job = Some(job);
                self.announce(out);
            }
        } else if self
            .attached
            .as_ref()
            .is_some_and(|(leader, _)| *leader == link)
        {
            self.obey(command, out);
        } else {
            return;
        }
        (self.generation, self.serial) = (generation, serial);
        self.report(out);
    }

    fn obey(&mut self, command: CommandKind, out: &mut Vec<Output>) {
        let must_wait = self.making_part && matches!(command, CommandKind::Save(_));
        if must_wait || !self.deferred.is_empty() {
            return self.deferred.push(command);
        }
        match (command, &mut self.exchange, &self.attached) {
            (CommandKind::Load(load), ..) => self.load(load, out),
            (CommandKind::Open(Open { hooks, rate_factor }), Some(exchange), _) => {
                (self.hooks, self.unsaved, exchange.rate_factor) = (hooks, true, rate_factor);
                self.awaits_release = false;
                exchange.set_admission(None, out);
            }
            (CommandKind::Close(admit), Some(exchange), _) => {
                exchange.set_admission(Some(admit), out)
            }
            (CommandKind::Save(save), Some(exchange), Some((_, disk))) => {
                let name = save.checkpoint;
                if let Err(error) = exchange.store.start_save(&save) {
                    return self.fail(name, false, error.to_string(), out);
                }
                self.awaits_release = true;
                out.push(
                    self.saving
                        .insert(Saving::new(name))
                        .next_task(&exchange.store, disk),
                );
                self.making_part = true;
            }
            (CommandKind::Release(_), ..) => {
                self.unsaved = false;
                if self.leaving {
                    self.announce(out);
                }
            }
            _ => {}
        }
    }

    pub fn done(&mut self, done: Done, out: &mut Vec<Output>) {
        match done {
            Done::Served {
                era,
                applied,
                reply: answer,
            } => {
                out.extend(answer.map(|(link, reply)| Output::Send(link, Message::Reply(reply))));
                if let Some(exchange) = self.exchange.as_mut().filter(|e| applied && e.era == era) {
                    exchange.applied(out);
                    if exchange.is_settled() {
                        self.report(out);
                    }
                }
            }
            Done::Initialised { era, store } => {
                if let Some(loading) = self.loading.as_mut().filter(|l| l.load.era == era) {
                    loading.store = Some(store);
                    self.load_next_part(out);
                }
            }
            Done::LoadedPart { era, progress } => self.loaded_part(era, progress, out),
            Done::SavedPart { name, progress } => {
                self.making_part = false;
                self.saved_part(name, progress, out);
                for command in std::mem::take(&mut self.deferred) {
                    self.obey(command, out);
                }
                if let Some(exchange) = &mut self.exchange {
                    exchange.advance(out);
                }
            }
        }
    }

    pub fn tick(&mut self, now: Duration, out: &mut Vec<Output>) {
        if now >= self.reported.1 + STATUS_INTERVAL && self.status() != self.reported.0 {
            self.reported.1 = now;
            self.report(out);
        }
    }

    fn status(&self) -> ShardStatus {
        let exchange = self.exchange.as_ref();
        ShardStatus {
            serial: self.serial,
            era: exchange.map(|exchange| exchange.era),
            index: self.place.0,
            count: self.place.1,
            layout_digest: self.layout,
            ledger: exchange
                .map(|exchange| exchange.ledger.clone())
                .unwrap_or_default(),
            settled: exchange.is_some_and(Exchange::is_settled),
            leaving: self.leaving,
            full: exchange
                .map(|exchange| exchange.store.budget())
                .filter(|budget| budget.is_full())
                .map(Budget::full_message),
            stats: Default::default(),
            hooks: self.hooks.clone(),
            partial: exchange.map_or_else(Vec::new, |exchange| exchange.partial.clone()),
            tables: exchange
                .filter(|exchange| exchange.is_settled())
                .map(|exchange| exchange.store.table_status()),
            parts_done: self.parts_done,
        }
    }

    fn report(&mut self, out: &mut Vec<Output>) {
        if let Some((leader, _)) = self.attached {
            self.reported.0 = self.status();
            out.push(Output::Send(
                leader,
                Message::ShardStatus(self.reported.0.clone()),
            ));
        }
    }
}
