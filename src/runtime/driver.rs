//! The loop that feeds a process its events and carries out its actions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};

use super::Signals;
use super::executor::Executor;
use super::placement::{Placement, Steady};
use crate::distributed::control::{Action, Done, Event, Now, Process, Telemetry, Work};
use crate::distributed::protocol::{LinkEvent, Outcome};
use crate::distributed::rpc::Network;
use crate::report::Console;

const TICK: Duration = Duration::from_millis(50);
/// Processes that start together find each other sooner with quick ticks.
const FIRST_TICKS: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));
/// Time in which this process did not run is not held against its peers.
const LONGEST_COUNTED_PAUSE: Duration = Duration::from_millis(250);
/// After this many messages in a row that came this soon, the loop polls as long for the next. To
/// sleep and be woken would take longer than such a step.
const BRISK: (u32, Duration) = (8, Duration::from_micros(200));
/// A chain of inline work lets sockets and timers run this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

type Finished = (Done, Option<(Steady, Duration)>);

fn timed(executor: &Executor, work: Work) -> Finished {
    let (kind, start) = (Steady::of(&work), Instant::now());
    (executor.run(work), kind.map(|kind| (kind, start.elapsed())))
}

pub async fn drive(
    mut process: Process,
    executor: Arc<Executor>,
    network: Network,
    mut net_events: mpsc::Receiver<LinkEvent>,
    mut signals: Signals,
    mut console: Console,
    mut placement: Placement,
) -> Outcome {
    // Bounded by the work that the process has asked for.
    let (finish, mut finished) = mpsc::unbounded_channel::<Finished>();
    let mut finished_inline = VecDeque::new();
    let mut ticks = ticker(FIRST_TICKS.0);
    let mut brisk_messages = 0;
    let (mut now, mut last_event, mut last_poll) = (Now::ZERO, Instant::now(), Instant::now());
    loop {
        let mut took = |(done, time): Finished| {
            if let Some((kind, time)) = time {
                placement.end(kind, time);
            }
            Event::Done(done)
        };
        let is_brisk = brisk_messages >= BRISK.0 && last_event.elapsed() < BRISK.1;
        let may_skip_poll = last_event.saturating_duration_since(last_poll) < POLL_INTERVAL;
        let event = match finished_inline.pop_front_if(|_| may_skip_poll) {
            Some(done) => took(done),
            None => tokio::select! {
                biased;
                _ = signals.next() => super::memory::failure().map_or(Event::Terminate, Event::Exhausted),
                _ = ticks.tick() => Event::Tick,
                Some(done) = finished.recv() => took(done),
                Some(event) = net_events.recv() => Event::Link(event),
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
            Event::Link(LinkEvent::Opened(_) | LinkEvent::Accepted(..)) => placement.meet_peer(),
            Event::Link(LinkEvent::Message(..)) if at - last_event < BRISK.1 => {
                brisk_messages = BRISK.0.min(brisk_messages + 1)
            }
            Event::Link(LinkEvent::Message(..)) => brisk_messages = 0,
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
        for action in process.handle(now, event) {
            match action {
                Action::Dial(link, service, address) => network.dial(link, service, &address),
                Action::Send(link, message) => network.send(link, message),
                Action::Close(link) => network.close(link),
                Action::Show(shown) => {
                    if let Telemetry::ProcessStatus(status) = &shown {
                        network.publish(status.clone());
                    }
                    console.show(shown);
                }
                Action::Run(work) => {
                    let has_backlog = !net_events.is_empty();
                    if Steady::of(&work).is_some_and(|kind| placement.begin(kind, has_backlog)) {
                        finished_inline.push_back(timed(&executor, work));
                    } else {
                        let (executor, finish) = (executor.clone(), finish.clone());
                        tokio::task::spawn_blocking(move || {
                            drop(finish.send(timed(&executor, work)))
                        });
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
