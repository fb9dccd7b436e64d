//! A shard as a state machine: whom it obeys, and what it does for them.

mod parts;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

use super::exchange::{Exchange, reply};
use super::transfer::{Disk, Loading, PartProgress, Saving};
use super::{Budget, Serve, Store};
use crate::model::Layout;
use crate::protocol::{
    Answer, Code, Command, Era, Hello, LinkId, Message, Name, Notice, Outcome, Part, Purpose,
    Refusal, Reply, Status,
};

/// Ledgers reach the leader this often while they change.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);

pub enum Output {
    Send(LinkId, Message),
    Run(Task),
    Refuse(LinkId, Refusal),
    /// The job is over.
    End(Outcome),
}

pub enum Task {
    Serve(Serve),
    Initialise {
        era: Era,
        layout: Layout,
        index: usize,
        count: usize,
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
        name: Name,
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
        name: Name,
        progress: PartProgress,
    },
}

#[derive(Default)]
pub struct Shard {
    /// If the process was given a `model_dir`, no leader can make it use another.
    own_model_dir: Option<String>,
    notice: Notice,
    callers: BTreeSet<LinkId>,
    leaders: BTreeSet<LinkId>,
    lease: Option<LinkId>,
    generation: u64,
    serial: u64,
    /// The link of the leader being obeyed, and its claim.
    attached: Option<(LinkId, Disk)>,
    loading: Option<Loading>,
    exchange: Option<Exchange>,
    saving: Option<Saving>,
    /// A part of a save is being made. The next save's snapshot must not start under it.
    making_part: bool,
    deferred: Vec<Command>,
    place: (usize, usize),
    layout: u64,
    hooks: Value,
    unsaved: bool,
    /// It has stayed closed since a save began, so the leader means to release it.
    awaits_release: bool,
    leaving: bool,
    reported: (Status, Duration),
}

impl Shard {
    pub fn new(own_model_dir: Option<String>) -> Self {
        Self {
            own_model_dir,
            ..Self::default()
        }
    }

    pub fn notice(&self) -> &Notice {
        &self.notice
    }

    pub fn has_leader(&self) -> bool {
        !self.leaders.is_empty()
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
        self.report(out);
    }

    pub fn refusal(&self, hello: &Hello) -> Option<Refusal> {
        let Purpose::Lead {
            job_id,
            holds_lease,
        } = &hello.purpose
        else {
            return None;
        };
        if let Some(job) = self.notice.job.as_ref().filter(|job| job.id != *job_id) {
            return Some(Refusal::Mismatch(format!(
                "it belongs to another job, whose model_dir is {}; use that model_dir, or restart it",
                job.model_dir
            )));
        }
        (*holds_lease && self.lease.is_some()).then_some(Refusal::Superseded)
    }

    pub fn link_opened(&mut self, link: LinkId, hello: &Hello, out: &mut Vec<Output>) {
        self.callers.insert(link);
        if let Purpose::Lead { holds_lease, .. } = hello.purpose {
            self.leaders.insert(link);
            if holds_lease {
                self.lease = Some(link);
                self.notice.leader = Some(hello.from.clone());
                return self.announce(out);
            }
        }
        out.push(Output::Send(
            link,
            Message::Notice(Box::new(self.notice.clone())),
        ));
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
        if self.lease.take_if(|holder| *holder == link).is_some() {
            self.notice.leader = None;
            self.announce(out);
        }
        if let Some(exchange) = &mut self.exchange {
            exchange.link_closed(link);
        }
    }

    fn announce(&self, out: &mut Vec<Output>) {
        self.broadcast(&Message::Notice(Box::new(self.notice.clone())), out);
    }

    fn broadcast(&self, message: &Message, out: &mut Vec<Output>) {
        out.extend(
            self.callers
                .iter()
                .map(|&link| Output::Send(link, message.clone())),
        );
    }

    pub fn message(&mut self, link: LinkId, message: Message, out: &mut Vec<Output>) {
        let leads = self.leaders.contains(&link);
        match message {
            Message::Request(request) => match &mut self.exchange {
                Some(exchange) => exchange.request(link, request, out),
                None => out.push(reply(link, request.id, Answer::WrongEra)),
            },
            Message::Command {
                generation,
                serial,
                command,
            } if leads => {
                self.command(link, generation, serial, *command, out);
            }
            Message::Transfer(transfer) if leads => self.transfer(transfer, out),
            Message::End {
                generation,
                outcome,
            } if leads => {
                // That the job is done stands in `model_dir`, so it is true whoever says it.
                if generation >= self.generation || outcome.code == Code::Done {
                    self.broadcast(
                        &Message::End {
                            generation,
                            outcome: outcome.clone(),
                        },
                        out,
                    );
                    out.push(Output::End(outcome));
                } else {
                    out.push(Output::Refuse(link, Refusal::Superseded));
                }
            }
            _ => {}
        }
    }

    fn command(
        &mut self,
        link: LinkId,
        generation: u64,
        serial: u64,
        command: Command,
        out: &mut Vec<Output>,
    ) {
        if generation < self.generation {
            return out.push(Output::Refuse(link, Refusal::Superseded));
        }
        if generation == self.generation && serial <= self.serial {
            return;
        }
        if let Command::Attach { job, nonce } = command {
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
                out.push(Output::Refuse(old, Refusal::Superseded));
            }
            if self.notice.job.as_ref() != Some(&job) {
                self.notice.job = Some(job);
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

    fn obey(&mut self, command: Command, out: &mut Vec<Output>) {
        let must_wait = self.making_part && matches!(command, Command::Save(_));
        if must_wait || !self.deferred.is_empty() {
            return self.deferred.push(command);
        }
        match (command, &mut self.exchange, &self.attached) {
            (Command::Load(load), ..) => self.load(load, out),
            (Command::Open { hooks, rate_factor }, Some(exchange), _) => {
                (self.hooks, self.unsaved, exchange.rate_factor) = (hooks, true, rate_factor);
                self.awaits_release = false;
                exchange.set_admission(None, out);
            }
            (Command::Close { admit }, Some(exchange), _) => {
                exchange.set_admission(Some(admit), out)
            }
            (Command::Save(name), Some(exchange), Some((_, disk))) => {
                exchange.store.freeze();
                self.awaits_release = true;
                out.push(
                    self.saving
                        .insert(Saving::new(name))
                        .next_task(&exchange.store, disk),
                );
                self.making_part = true;
            }
            (Command::Release, ..) => self.unsaved = false,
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

    fn status(&self) -> Status {
        let exchange = self.exchange.as_ref();
        Status {
            serial: self.serial,
            era: exchange.map(|exchange| exchange.era),
            place: self.place,
            layout: self.layout,
            ledger: exchange
                .map(|exchange| exchange.ledger.clone())
                .unwrap_or_default(),
            settled: exchange.is_some_and(Exchange::is_settled),
            leaving: self.leaving,
            full: exchange
                .map(|exchange| exchange.store.budget())
                .filter(|budget| budget.is_full())
                .map(Budget::complaint),
            served: Default::default(),
            hooks: self.hooks.clone(),
        }
    }

    fn report(&mut self, out: &mut Vec<Output>) {
        if let Some((leader, _)) = self.attached {
            self.reported.0 = self.status();
            out.push(Output::Send(
                leader,
                Message::Status(Box::new(self.reported.0.clone())),
            ));
        }
    }
}
