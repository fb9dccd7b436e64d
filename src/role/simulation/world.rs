//! Processes, a clock, and a scheduler that restarts what exits with a code that asks for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::network::{End, Network};
use super::scenario::Shape;
use crate::checkpoint::ModelDir;
use crate::control::{Action, Event, MemberWork, Node, Now, Settings, Shown, Work};
use crate::job::Job;
use crate::kernels::Rng;
use crate::protocol::{Code, Era, LinkId, Message, Outcome};
use crate::role::host::Host;
use crate::shard::Task;
use crate::storage::Memory;

const TICK: Duration = Duration::from_millis(100);
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// One run of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Life {
    pub slot: usize,
    number: u64,
}

pub enum Occurrence {
    Start(usize),
    Event(Life, Event),
    Arrival(End, Life, Event),
    Work(Life, Work),
    Fault,
}

struct Running {
    life: Life,
    node: Node,
    host: Host,
    /// Its own clock, which stands still while it is frozen, and the world's when it last ran.
    clock: (Now, Now),
    /// The era of the last request on each link.
    eras: BTreeMap<(LinkId, u64), Era>,
}

pub struct Process {
    pub settings: Settings,
    running: Option<Running>,
    pub is_retired: bool,
    pub frozen_until: Now,
    pub read_delay: Duration,
    pub disk_delay: Duration,
}

pub struct World {
    pub now: Now,
    pub rng: Rng,
    pub job: Job,
    pub disk: Memory,
    pub network: Network,
    pub processes: Vec<Process>,
    pub only_leader_sees_disk: bool,
    /// Whether the present cluster has shown progress.
    pub has_trained: bool,
    data_root: String,
    agenda: BTreeMap<(Now, u64), Occurrence>,
    counter: u64,
}

impl World {
    pub fn new(seed: u64, job: &Job, data_root: &str, shape: Shape, disk: Memory) -> Self {
        let mut world = Self {
            now: Now::ZERO,
            rng: Rng::new(seed),
            job: job.clone(),
            disk,
            network: Network::default(),
            processes: Vec::new(),
            only_leader_sees_disk: false,
            has_trained: false,
            data_root: data_root.into(),
            agenda: BTreeMap::new(),
            counter: 0,
        };
        world.start_cluster(shape);
        world
    }

    pub fn start_cluster(&mut self, shape: Shape) {
        self.agenda
            .retain(|_, occurrence| !matches!(occurrence, Occurrence::Start(_)));
        let process = |settings| Process {
            settings,
            running: None,
            is_retired: false,
            frozen_until: Now::ZERO,
            read_delay: Duration::ZERO,
            disk_delay: Duration::ZERO,
        };
        self.processes = shape
            .settings(&self.job, &self.data_root)
            .into_iter()
            .map(process)
            .collect();
        self.has_trained = false;
        for slot in 0..self.processes.len() {
            let delay = self.millis(200);
            self.after(delay, Occurrence::Start(slot));
        }
    }

    pub fn millis(&mut self, longest: u64) -> Duration {
        Duration::from_micros(self.rng.below(longest * 1000))
    }

    pub fn after(&mut self, delay: Duration, occurrence: Occurrence) {
        self.counter += 1;
        self.agenda
            .insert((self.now + delay, self.counter), occurrence);
    }

    pub fn life(&self, slot: usize) -> Option<Life> {
        Some(self.processes.get(slot)?.running.as_ref()?.life)
    }

    pub fn listener(&self, address: &str) -> Option<Life> {
        self.life(
            self.processes
                .iter()
                .position(|process| process.settings.me.address == address)?,
        )
    }

    /// Runs until every process has exited for good. Returns how many faults hit.
    pub fn run(&mut self) -> Result<usize> {
        let mut hits = 0;
        while let Some(((at, order), occurrence)) = self.agenda.pop_first() {
            self.now = at;
            ensure!(at < TIME_LIMIT, "the job did not end");
            let life = match &occurrence {
                Occurrence::Start(slot) => {
                    self.start(*slot);
                    continue;
                }
                Occurrence::Fault => {
                    hits += usize::from(!self.has_finished() && self.strike());
                    continue;
                }
                Occurrence::Arrival(from, ..) if self.network.is_lost(*from) => continue,
                Occurrence::Event(life, _)
                | Occurrence::Arrival(_, life, _)
                | Occurrence::Work(life, _) => *life,
            };
            if self.life(life.slot) != Some(life) {
                continue;
            }
            let thaw = self.processes[life.slot].frozen_until;
            if at < thaw {
                self.agenda.insert((thaw, order), occurrence);
                continue;
            }
            self.happen(life, occurrence)?;
        }
        Ok(hits)
    }

    fn has_finished(&self) -> bool {
        let summary = ModelDir::new(Arc::new(self.disk.clone()))
            .summary()
            .unwrap();
        summary.is_some_and(|summary| summary["status"] == "finished")
    }

    /// The first leader is gone for good, and so is every member that could have succeeded it.
    fn is_orphaned(&self) -> bool {
        let is_heir = |process: &Process| {
            let knows_job = process
                .running
                .as_ref()
                .is_some_and(|running| running.node.job().is_some());
            knows_job && process.settings.works(&self.job)
        };
        let is_lost_leader = |process: &Process| process.is_retired && process.settings.is_chief;
        self.processes.iter().any(is_lost_leader) && !self.processes.iter().any(is_heir)
    }

    fn start(&mut self, slot: usize) {
        self.counter += 1;
        let life = Life {
            slot,
            number: self.counter,
        };
        let process = &mut self.processes[slot];
        let sees_disk = process.settings.is_chief || !self.only_leader_sees_disk;
        let disk = if sees_disk {
            self.disk.clone()
        } else {
            Memory::default()
        };
        let random = Mutex::new(Rng::new(self.rng.next_u64()));
        process.frozen_until = Now::ZERO;
        process.running = Some(Running {
            life,
            node: Node::new(Settings {
                incarnation: life.number,
                ..process.settings.clone()
            }),
            host: Host::new(
                move |_| Arc::new(disk.clone()),
                move || random.lock().next_u64(),
            ),
            clock: (Now::ZERO, self.now),
            eras: BTreeMap::new(),
        });
        self.after(Duration::ZERO, Occurrence::Event(life, Event::Tick));
    }

    /// Some of what it had sent is lost, so a push may reach only some shards.
    pub fn kill(&mut self, life: Life) {
        for end in self.network.ends_in(life) {
            match self.rng.below(8) {
                0 => self.network.lose(end),
                1..=3 => self.reset(end),
                _ => self.close(end),
            }
        }
        self.processes[life.slot].running = None;
    }

    fn happen(&mut self, life: Life, occurrence: Occurrence) -> Result<()> {
        let process = &mut self.processes[life.slot];
        let Some(running) = &mut process.running else {
            return Ok(());
        };
        let (now, me) = (self.now, process.settings.me.identity);
        let span = tracing::debug_span!("at", ?now, %me).entered();
        let event = match occurrence {
            Occurrence::Work(_, work) => {
                let done = Event::Done(running.host.run(work));
                let delay = self.millis(3);
                self.after(delay, Occurrence::Event(life, done));
                return Ok(());
            }
            Occurrence::Event(_, event) | Occurrence::Arrival(.., event) => event,
            Occurrence::Start(_) | Occurrence::Fault => return Ok(()),
        };
        if let Event::Message(link, Message::Request(request)) = &event {
            running.eras.insert((*link, request.id), request.era);
        }
        let is_tick = matches!(event, Event::Tick);
        running.clock = (
            running.clock.0 + (self.now - running.clock.1).min(TICK),
            self.now,
        );
        let actions = running.node.handle(running.clock.0, event);
        for action in &actions {
            if let Action::Run(Work::Shard(Task::Serve(serve))) = action
                && let Some(caller) = &serve.caller
                && let Some(era) = running.eras.get(&(caller.link, caller.id))
            {
                ensure!(
                    *era == serve.era || !serve.applies(),
                    "a gradient of discarded weights was applied"
                );
            }
        }
        drop(span);
        if is_tick {
            self.after(TICK, Occurrence::Event(life, Event::Tick));
        }
        actions
            .into_iter()
            .try_for_each(|action| self.act(life, action))
    }

    fn act(&mut self, life: Life, action: Action) -> Result<()> {
        match action {
            Action::Dial(link, address) => self.dial((life, link), &address),
            Action::Send(link, message) => self.send((life, link), message),
            Action::Close(link) => self.close((life, link)),
            Action::Show(shown) => self.has_trained |= matches!(shown, Shown::Progress(_)),
            Action::Run(work) => {
                let process = &mut self.processes[life.slot];
                let blocked = match &work {
                    Work::Member(_, MemberWork::Compute { .. }) | Work::Shard(Task::Serve(_)) => {
                        Duration::ZERO
                    }
                    Work::Member(..) => std::mem::take(&mut process.read_delay),
                    _ => std::mem::take(&mut process.disk_delay),
                };
                let delay = blocked + self.millis(20);
                self.after(delay, Occurrence::Work(life, work));
            }
            Action::Exit(outcome) => return self.exit(life, &outcome),
        }
        Ok(())
    }

    fn exit(&mut self, life: Life, outcome: &Outcome) -> Result<()> {
        self.network
            .ends_in(life)
            .into_iter()
            .for_each(|end| self.close(end));
        let is_orphaned = self.is_orphaned();
        let process = &mut self.processes[life.slot];
        process.running = None;
        let (name, Outcome { code, message }) = (process.settings.me.identity, outcome);
        tracing::info!("{:?} {name} exits {code:?}: {message}", self.now);
        let is_blind = self.only_leader_sees_disk && !process.settings.is_chief;
        match code {
            Code::Done => ensure!(
                self.has_finished(),
                "{name} exited 0 before the job finished"
            ),
            Code::Terminated => {
                let delay = self.millis(1500);
                self.after(delay, Occurrence::Start(life.slot));
            }
            // It missed the end, and has no way to see it.
            Code::PeerAway if is_blind && self.has_finished() => {}
            Code::PeerAway if is_orphaned => self.replace_cluster(),
            _ => bail!("{name} exited with {code:?}: {message}"),
        }
        Ok(())
    }
}
