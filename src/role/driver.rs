//! The loop that feeds a node its events and carries out its actions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use super::host::Host;
use crate::control::{Action, Done, Event, MemberWork, Node, Now, Shown, Work};
use crate::job::Mode;
use crate::protocol::{Message, Outcome};
use crate::report::Console;
use crate::rpc::{NetEvent, Network};
use crate::shard::Task;

const TICK: Duration = Duration::from_millis(50);
/// Processes that start together find each other sooner with quick ticks.
const FIRST_TICKS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// Time in which this process did not run is not held against its peers.
const LONGEST_COUNTED_PAUSE: Duration = Duration::from_millis(250);
/// Work that last took less than this runs on the loop's own thread, since a hop to another would
/// cost about as much.
const INLINE_LIMIT: Duration = Duration::from_micros(500);
/// A process without peers owes nobody an answer, so it keeps longer work on that thread too.
const INLINE_LIMIT_ALONE: Duration = Duration::from_millis(40);
/// Where one machine's processes have a core each at most, a hop costs far more: the woken thread
/// often queues behind a busy one while another core idles.
const INLINE_LIMIT_CROWDED: Duration = Duration::from_millis(20);
/// After this many packets in a row that came this soon, the loop polls as long for the next. To
/// sleep and be woken would take longer than such a step.
const BRISK: (u32, Duration) = (8, Duration::from_micros(200));
/// A chain of inline work lets sockets and timers run this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A parser's error may quote the whole of a garbled message.
const QUOTED_CHARS: usize = 200;

pub struct Signals([Signal; 3]);

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            // A scheduler's warning that the time is nearly up.
            signal(SignalKind::user_defined1())?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt, warning] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = warning.recv() => {}
        }
    }
}

/// Work that never waits for a disk, and whose time follows from the job.
#[derive(Clone, Copy)]
enum Steady {
    Compute,
    Apply,
    Gather,
}

impl Steady {
    fn of(work: &Work) -> Option<Self> {
        match work {
            Work::Member(_, MemberWork::Compute { unit, .. }) if !unit.batches.is_empty() => {
                Some(Self::Compute)
            }
            Work::Shard(Task::Serve(serve)) if serve.applies() => Some(Self::Apply),
            Work::Shard(Task::Serve(_)) => Some(Self::Gather),
            _ => None,
        }
    }
}

/// Whether the job counts on this process to answer, or to push and pull, while it does this work.
fn needs_free_loop(work: &Work) -> bool {
    let Work::Member(_, MemberWork::Compute { kit, .. }) = work else {
        return false;
    };
    let train = &kit.blueprint.job.train;
    kit.blueprint.mode() == Mode::Sync
        || train.max_staleness.is_some()
        || train.overlap == Some(true)
}

type Finished = (Done, Option<(Steady, Duration)>);

fn timed(host: &Host, work: Work) -> Finished {
    let (kind, start) = (Steady::of(&work), Instant::now());
    (host.run(work), kind.map(|kind| (kind, start.elapsed())))
}

pub async fn drive(
    mut node: Node,
    host: Arc<Host>,
    network: Network,
    mut net_events: mpsc::Receiver<NetEvent>,
    mut signals: Signals,
    mut console: Console,
    is_crowded: bool,
) -> Outcome {
    // Bounded by the work that the node has asked for.
    let (finish, mut finished) = mpsc::unbounded_channel::<Finished>();
    let mut finished_inline = VecDeque::new();
    let mut last_times = [Duration::MAX; 3];
    let mut steady_elsewhere = 0_usize;
    let mut ticks = ticker(FIRST_TICKS.0);
    let (mut inline_limit, mut brisk_packets) = (INLINE_LIMIT_ALONE, 0);
    let (mut now, mut last_event, mut last_poll) = (Now::ZERO, Instant::now(), Instant::now());
    loop {
        let mut took = |(done, time): Finished| {
            if let Some((kind, time)) = time {
                last_times[kind as usize] = time;
            }
            Event::Done(done)
        };
        let is_brisk = brisk_packets >= BRISK.0 && last_event.elapsed() < BRISK.1;
        let may_skip_poll = last_event.saturating_duration_since(last_poll) < POLL_INTERVAL;
        let event = match finished_inline.pop_front_if(|_| may_skip_poll) {
            Some(done) => took(done),
            None => tokio::select! {
                biased;
                () = signals.next() => Event::Terminate,
                _ = ticks.tick() => Event::Tick,
                Some(done) = finished.recv() => {
                    steady_elsewhere -= usize::from(done.1.is_some());
                    took(done)
                }
                Some(event) = net_events.recv() => translate(event),
                () = tokio::task::yield_now(), if !finished_inline.is_empty() || is_brisk => {
                    if finished_inline.is_empty() {
                        std::thread::yield_now();
                    }
                    last_poll = Instant::now();
                    continue;
                }
            },
        };
        let at = Instant::now();
        match event {
            Event::Opened(_) => inline_limit = INLINE_LIMIT,
            Event::Message(..) if at - last_event < BRISK.1 => {
                brisk_packets = BRISK.0.min(brisk_packets + 1)
            }
            Event::Message(..) => brisk_packets = 0,
            _ => {}
        }
        now += (at - last_event).min(LONGEST_COUNTED_PAUSE);
        last_event = at;
        if finished_inline.is_empty() && !matches!(event, Event::Done(_)) {
            last_poll = at;
        }
        if now >= FIRST_TICKS.1 && ticks.period() != TICK {
            ticks = ticker(TICK);
        }
        for action in node.handle(now, event) {
            match action {
                Action::Dial(link, address) => network.dial(link, &address),
                Action::Send(link, message) => network.send(link, message.into_packet()),
                Action::Close(link) => network.close(link),
                Action::Show(shown) => {
                    if let Shown::Overview(overview) = &shown {
                        network.publish(overview.clone());
                    }
                    console.show(shown);
                }
                Action::Run(work) => {
                    // A ps that has several requests still serves them side by side.
                    let is_all = steady_elsewhere == 0 && net_events.is_empty();
                    let limit = match is_crowded && is_all && !needs_free_loop(&work) {
                        true => inline_limit.max(INLINE_LIMIT_CROWDED),
                        false => inline_limit,
                    };
                    let kind = Steady::of(&work);
                    if kind.is_some_and(|kind| last_times[kind as usize] < limit) {
                        finished_inline.push_back(timed(&host, work));
                    } else {
                        steady_elsewhere += usize::from(kind.is_some());
                        let (host, finish) = (host.clone(), finish.clone());
                        tokio::task::spawn_blocking(move || drop(finish.send(timed(&host, work))));
                    }
                }
                Action::Exit(outcome) => {
                    drop(net_events);
                    network.shutdown().await;
                    return outcome;
                }
            }
        }
    }
}

fn ticker(period: Duration) -> tokio::time::Interval {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn translate(event: NetEvent) -> Event {
    match event {
        NetEvent::Opened { link } => Event::Opened(link),
        NetEvent::Heard { link } => Event::Heard(link),
        NetEvent::Closed { link, reason } => Event::Closed(link, reason),
        NetEvent::Denied { link, reason } => Event::Denied(link, reason),
        NetEvent::Packet { link, packet } => match Message::from_packet(packet) {
            Ok(message) => Event::Message(link, message),
            Err(error) => Event::Garbled(link, format!("{:.QUOTED_CHARS$}", error.to_string())),
        },
    }
}
