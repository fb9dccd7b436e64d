//! Processes, a clock, and a scheduler that restarts what exits with a code that asks for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::arrivals::Arrival;
use super::faults::Fault;
use super::network::{End, Network};
use super::scenario::Shape;
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::control::{
    Action, Event, Now, Process, Settings, Telemetry, Work, WorkerWork,
};
use crate::distributed::protocol::{Code, Era, LinkEvent, LinkId, Message, Outcome};
use crate::distributed::ps::ShardWork;
use crate::job::Job;
use crate::kernels::Rng;
use crate::runtime::executor::Executor;
use crate::storage::Memory;

const TICK: Duration = Duration::from_millis(100);
/// The path of `World::replayed`.
pub const REPLAYED: &str = "/replayed";
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// One run of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Incarnation {
    pub slot: usize,
    number: u64,
}

pub enum Scheduled {
    Start(usize),
    Event(Incarnation, Event),
    Arrival(End, Incarnation, Event),
    Work(Incarnation, Work),
    Kill(Incarnation),
    Fault(Fault),
    /// The files that are due.
    Arrivals,
}

struct Running {
    incarnation: Incarnation,
    process: Process,
    executor: Executor,
    /// Its own clock, which stands still while it is frozen, and the world's when it last ran.
    clock: (Now, Now),
    /// The era of the last request on each link.
    eras: BTreeMap<(LinkId, u64), Era>,
}

pub struct Slot {
    pub settings: Settings,
    running: Option<Running>,
    /// It is gone, frozen or stuck for so long that the job cannot count on it.
    pub is_retired: bool,
    /// Its steps never end.
    pub hangs: bool,
    pub frozen_until: Now,
    pub read_delay: Duration,
    pub step_delay: Duration,
    pub disk_delay: Duration,
}

pub struct World {
    pub now: Now,
    pub rng: Rng,
    pub job: Job,
    pub disk: Memory,
    pub replayed: Memory,
    pub network: Network,
    pub slots: Vec<Slot>,
    pub only_leader_sees_disk: bool,
    /// Otherwise only the first leader has a job file.
    pub all_have_job: bool,
    /// The last step that the present cluster has shown.
    pub shown_step: u64,
    /// No shard may exit before a checkpoint has this many steps.
    pub owed_steps: u64,
    /// The first leader was given fewer epochs, which may be refused.
    pub is_shortened: bool,
    pub shape: Shape,
    pub data_root: String,
    /// Each with the time until it happens.
    pub arrivals: Vec<(Duration, Arrival)>,
    agenda: BTreeMap<(Now, u64), Scheduled>,
    counter: u64,
}

impl World {
    pub fn new(seed: u64, job: &Job, data_root: &str, shape: Shape, disk: Memory) -> Self {
        let mut world = Self {
            now: Now::ZERO,
            rng: Rng::new(seed),
            job: job.clone(),
            disk,
            replayed: Memory::default(),
            network: Network::default(),
            slots: Vec::new(),
            only_leader_sees_disk: false,
            all_have_job: false,
            shown_step: 0,
            owed_steps: 0,
            is_shortened: false,
            shape,
            data_root: data_root.into(),
            arrivals: Vec::new(),
            agenda: BTreeMap::new(),
            counter: 0,
        };
        world.start_cluster(shape);
        world
    }

    pub fn start_cluster(&mut self, shape: Shape) {
        self.agenda
            .retain(|_, scheduled| !matches!(scheduled, Scheduled::Start(_) | Scheduled::Kill(_)));
        let state = |settings| Slot {
            settings,
            running: None,
            is_retired: false,
            hangs: false,
            frozen_until: Now::ZERO,
            read_delay: Duration::ZERO,
            step_delay: Duration::ZERO,
            disk_delay: Duration::ZERO,
        };
        self.slots = shape
            .settings(&self.job, &self.data_root)
            .into_iter()
            .map(state)
            .collect();
        (self.shape, self.shown_step, self.is_shortened) = (shape, 0, false);
        for slot in 0..self.slots.len() {
            let delay = self.millis(200);
            self.after(delay, Scheduled::Start(slot));
        }
    }

    pub fn millis(&mut self, longest: u64) -> Duration {
        Duration::from_micros(self.rng.below(longest * 1000))
    }

    pub fn after(&mut self, delay: Duration, scheduled: Scheduled) {
        self.counter += 1;
        self.agenda
            .insert((self.now + delay, self.counter), scheduled);
    }

    pub fn incarnation(&self, slot: usize) -> Option<Incarnation> {
        Some(self.slots.get(slot)?.running.as_ref()?.incarnation)
    }

    pub fn listener(&self, address: &str) -> Option<Incarnation> {
        self.incarnation(
            self.slots
                .iter()
                .position(|state| state.settings.me.address == address)?,
        )
    }

    /// Runs until every process has exited for good. Returns how many faults hit.
    pub fn run(&mut self) -> Result<usize> {
        self.run_until(|_| false)
    }

    pub fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) -> Result<usize> {
        let mut hits = 0;
        while !is_over(self)
            && let Some(((at, order), scheduled)) = self.agenda.pop_first()
        {
            self.now = at;
            ensure!(at < TIME_LIMIT, "the job did not end");
            let incarnation = match &scheduled {
                Scheduled::Start(slot) => {
                    self.start(*slot);
                    continue;
                }
                Scheduled::Arrivals => {
                    self.deliver();
                    continue;
                }
                Scheduled::Fault(fault) => {
                    hits += usize::from(!self.has_finished() && self.strike(*fault)?);
                    continue;
                }
                Scheduled::Arrival(from, ..) if self.network.is_lost(*from) => continue,
                Scheduled::Event(incarnation, _)
                | Scheduled::Kill(incarnation)
                | Scheduled::Arrival(_, incarnation, _)
                | Scheduled::Work(incarnation, _) => *incarnation,
            };
            if self.incarnation(incarnation.slot) != Some(incarnation) {
                continue;
            }
            let thaw = self.slots[incarnation.slot].frozen_until;
            if at < thaw {
                self.agenda.insert((thaw, order), scheduled);
                continue;
            }
            self.happen(incarnation, scheduled)?;
        }
        Ok(hits)
    }

    pub fn model_dir(&self) -> ModelDir {
        ModelDir::new(Arc::new(self.disk.clone()))
    }

    fn has_finished(&self) -> bool {
        self.model_dir().final_step().unwrap().is_some()
    }

    fn start(&mut self, slot: usize) {
        self.counter += 1;
        let incarnation = Incarnation {
            slot,
            number: self.counter,
        };
        let state = &mut self.slots[slot];
        let sees_disk = state.settings.is_chief || !self.only_leader_sees_disk;
        let disk = if sees_disk {
            self.disk.clone()
        } else {
            Memory::default()
        };
        let replayed = self.replayed.clone();
        let random = Mutex::new(Rng::new(self.rng.next_u64()));
        let mut settings = state.settings.clone();
        settings.incarnation = self.rng.next_u64();
        if self.all_have_job {
            (settings.job, settings.data_root) =
                (Some(self.job.clone()), Some(self.data_root.as_str().into()));
        }
        state.frozen_until = Now::ZERO;
        state.running = Some(Running {
            incarnation,
            process: Process::new(settings),
            executor: Executor::new(
                move |path| Arc::new(if path == REPLAYED { &replayed } else { &disk }.clone()),
                move || random.lock().next_u64(),
            ),
            clock: (Now::ZERO, self.now),
            eras: BTreeMap::new(),
        });
        self.after(Duration::ZERO, Scheduled::Event(incarnation, Event::Tick));
    }

    /// Some of what it had sent is lost, so a push may reach only some shards.
    pub fn kill(&mut self, incarnation: Incarnation) {
        for end in self.network.ends_in(incarnation) {
            match self.rng.below(8) {
                0 => self.network.lose(end),
                1..=3 => self.reset(end),
                _ => self.close(end),
            }
        }
        self.slots[incarnation.slot].running = None;
    }

    fn happen(&mut self, incarnation: Incarnation, scheduled: Scheduled) -> Result<()> {
        let state = &mut self.slots[incarnation.slot];
        let Some(running) = &mut state.running else {
            return Ok(());
        };
        let (now, me) = (self.now, state.settings.me.identity());
        let span = tracing::debug_span!("at", ?now, %me).entered();
        let event = match scheduled {
            Scheduled::Work(_, work) => {
                let done = Event::Done(running.executor.run(work));
                let delay = self.millis(3);
                self.after(delay, Scheduled::Event(incarnation, done));
                return Ok(());
            }
            Scheduled::Event(_, event) | Scheduled::Arrival(.., event) => event,
            Scheduled::Kill(_) => {
                self.kill(incarnation);
                let delay = self.millis(6000);
                self.after(delay, Scheduled::Start(incarnation.slot));
                return Ok(());
            }
            Scheduled::Start(_) | Scheduled::Fault(_) | Scheduled::Arrivals => return Ok(()),
        };
        if let Event::Link(LinkEvent::Message(link, Message::Request(request))) = &event {
            running.eras.insert((*link, request.id), request.era);
        }
        let is_tick = matches!(event, Event::Tick);
        running.clock = (
            running.clock.0 + (self.now - running.clock.1).min(TICK),
            self.now,
        );
        let actions = running.process.handle(running.clock.0, event);
        for action in &actions {
            if let Action::Run(Work::Shard(ShardWork::Serve(serve))) = action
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
            self.after(TICK, Scheduled::Event(incarnation, Event::Tick));
        }
        actions
            .into_iter()
            .try_for_each(|action| self.act(incarnation, action))
    }

    fn act(&mut self, incarnation: Incarnation, action: Action) -> Result<()> {
        match action {
            Action::Dial(link, service, address) => {
                self.dial((incarnation, link), service, &address)
            }
            Action::Send(link, message) => self.send((incarnation, link), message),
            Action::Close(link) => self.close((incarnation, link)),
            Action::Show(Telemetry::Progress(progress)) => self.shown_step = progress.step,
            Action::Show(_) => {}
            Action::Run(Work::Worker(_, WorkerWork::Compute { .. }))
                if self.slots[incarnation.slot].hangs => {}
            Action::Run(work) => {
                let state = &mut self.slots[incarnation.slot];
                let blocked = match &work {
                    Work::Shard(ShardWork::Serve(_)) => Duration::ZERO,
                    Work::Worker(_, WorkerWork::Compute { .. }) => {
                        std::mem::take(&mut state.step_delay)
                    }
                    Work::Worker(..) => std::mem::take(&mut state.read_delay),
                    _ => std::mem::take(&mut state.disk_delay),
                };
                let delay = blocked + self.millis(20);
                self.after(delay, Scheduled::Work(incarnation, work));
            }
            Action::Exit(outcome) => return self.exit(incarnation, &outcome),
        }
        Ok(())
    }

    fn exit(&mut self, incarnation: Incarnation, outcome: &Outcome) -> Result<()> {
        self.network
            .ends_in(incarnation)
            .into_iter()
            .for_each(|end| self.close(end));
        if self.slots[incarnation.slot].settings.hosts_shard && self.owed_steps > 0 {
            let saved = self
                .model_dir()
                .latest(&[])?
                .map_or(0, |it| it.ledger.count());
            let owed = std::mem::take(&mut self.owed_steps);
            ensure!(
                saved >= owed,
                "SIGTERM at step {owed} saved only {saved} steps"
            );
        }
        let state = &mut self.slots[incarnation.slot];
        state.running = None;
        let (name, Outcome { code, message }) = (state.settings.me.identity(), outcome);
        tracing::info!("{:?} {name} exits {code:?}: {message}", self.now);
        let is_blind = self.only_leader_sees_disk && !state.settings.is_chief;
        match code {
            Code::Done => ensure!(
                self.has_finished(),
                "{name} exited 0 before the job finished"
            ),
            Code::Terminated => {
                let delay = self.millis(1500);
                self.after(delay, Scheduled::Start(incarnation.slot));
            }
            // It missed the end, and has no way to see it.
            Code::PeerAway if is_blind && self.has_finished() => {}
            Code::BadInput if self.is_shortened && self.has_finished() => {}
            Code::BadInput if self.is_shortened => self.replace_cluster(),
            _ => bail!("{name} exited with {code:?}: {message}"),
        }
        Ok(())
    }
}
