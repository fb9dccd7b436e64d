//! A worker's loop: pull, compute, push. One round is one step, with all of the worker's lanes.
//!
//! With overlap, a push brings the weights for the round after next, and the next is computed meanwhile.
//! A round can be dropped at any moment and begun again, since shards ignore repeats.

use std::ops::Range;
use std::sync::Arc;

use tracing::debug;

use super::calls::{Calls, Response};
use super::pace::Pace;
use super::reading::{Reading, Run};
use crate::control::io::Io;
use crate::control::links::Links;
use crate::control::{Computed, Kit, MemberDone, MemberWork, Now, Unit};
use crate::job::Mode;
use crate::protocol::{Ledger, Losses, Push, Report, Share, Staleness, Tensors, Watched};

/// Watched values beyond this many in one report are dropped.
const MAX_WATCHED: usize = 4096;

struct Round {
    step: u64,
    lanes: Vec<u32>,
    units: Vec<Arc<Unit>>,
}

/// A round with its weights.
struct Loaded {
    round: Round,
    answers: Arc<[Tensors]>,
    /// The steps that shard 0 had taken when they were pulled.
    pulled_at: u64,
    /// Of the lane whose turn it is.
    position: usize,
}

/// The request that is out with the shards.
struct Exchange {
    pushed: Option<Loaded>,
    pulled: Option<Round>,
}

#[derive(Default)]
pub struct Training {
    exchange: Option<Exchange>,
    ready: Option<Loaded>,
    current: Option<Loaded>,
    reading: Reading,
    /// Outlives a dropped round, so that only one batch is ever being computed.
    computing: Option<u64>,
    computed: Option<Computed>,
    finished: Ledger,
    started: bool,
    urgent: bool,
    losses: Losses,
    watched: Vec<Watched>,
    /// Finished steps, in all eras.
    clock: u64,
    pub clock_limit: Option<u64>,

    staleness: Staleness,
    computing_since: Now,
    pub pace: Pace,
}

impl Training {
    pub fn reset(&mut self) {
        *self = Self {
            clock: self.clock,
            clock_limit: self.clock_limit,
            ..Self::default()
        };
    }

    pub fn interrupt(&mut self) {
        (self.exchange, self.ready, self.current, self.computed) = (None, None, None, None);
    }

    pub fn awaits(&self, token: u64) -> bool {
        self.computing == Some(token) || self.reading.awaits(token)
    }

    pub fn done(&mut self, token: u64, done: MemberDone, now: Now) {
        if self
            .computing
            .take_if(|computing| *computing == token)
            .is_some()
        {
            self.pace.computed(now - self.computing_since);
        }
        match done {
            MemberDone::Read(units) => self.reading.done(units, now),
            MemberDone::Computed(computed) if self.current.is_some() => {
                self.computed = Some(computed);
            }
            _ => {}
        }
    }

    pub fn advance(
        &mut self,
        kit: &Arc<Kit>,
        share: &Share,
        may_begin: bool,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        if self.lacks_a_lane_of(share) {
            self.interrupt();
        }
        if self.exchange.is_some()
            && let Some(response) = calls.take_response()
        {
            self.responded(kit, share, response, calls);
        }
        let (train, is_sync) = (&kit.blueprint.job.train, kit.blueprint.mode() == Mode::Sync);
        let overlaps = self.pace.overlaps(train);
        if self.exchange.is_none()
            && let Some(computed) = self.computed.take()
        {
            // With several shards, naming the next sync step must wait until all have answered this one.
            let may_pull =
                may_begin && (overlaps || self.ready.is_none()) && (!is_sync || kit.shards == 1);
            self.push(kit, computed, may_pull.then_some(share), calls, links);
        }
        if !may_begin {
            return;
        }
        if self.current.is_none()
            && self.computing.is_none()
            && let Some(loaded) = self.ready.take()
        {
            self.compute(kit, loaded, calls, links);
        }
        if self.exchange.is_none()
            && self.ready.is_none()
            && (overlaps || self.computing.is_none())
            && let Some(round) = self.next_round(share)
        {
            calls.request(
                kit.shards,
                train.wire,
                |_| None,
                Some((round.step, &round.units)),
                links,
            );
            self.exchange = Some(Exchange {
                pushed: None,
                pulled: Some(round),
            });
        }
        let wanted = self.wanted(kit, share);
        self.reading.advance(&wanted, kit, calls, links);
    }

    /// A lane taken over in mid-step must be pushed in that step, or nobody moves on.
    fn lacks_a_lane_of(&self, share: &Share) -> bool {
        let Share::Lanes { lanes, .. } = share else {
            return false;
        };
        self.in_hand()
            .any(|round| lanes.iter().any(|lane| !round.lanes.contains(lane)))
    }

    /// The rounds that have begun and are not finished.
    fn in_hand(&self) -> impl Iterator<Item = &Round> {
        let exchange = self.exchange.as_ref();
        let loaded = exchange
            .and_then(|exchange| exchange.pushed.as_ref())
            .into_iter()
            .chain(&self.current)
            .chain(&self.ready);
        loaded
            .map(|loaded| &loaded.round)
            .chain(exchange.and_then(|exchange| exchange.pulled.as_ref()))
    }

    /// What is left of the share, in order.
    fn remaining<'a>(&'a self, share: &'a Share) -> impl Iterator<Item = Range<u64>> + 'a {
        let runs = match share {
            Share::Nothing => &[],
            Share::Leases(leases) => &leases[..],
            Share::Lanes { steps, .. } => std::slice::from_ref(steps),
        };
        runs.iter()
            .filter_map(|run| self.finished.first_gap(run.clone()))
    }

    fn wanted(&self, kit: &Kit, share: &Share) -> Vec<Run> {
        let plan = &kit.blueprint.plan;
        let Share::Lanes { lanes, steps } = share else {
            return self.remaining(share).map(|steps| (0, steps)).collect();
        };
        let current =
            plan.rest_of_task(self.remaining(share).next().map_or(steps.end, |s| s.start));
        let tasks = [current.clone(), plan.rest_of_task(current.end)];
        let tasks = tasks.into_iter().filter(|task| !task.is_empty());
        tasks
            .flat_map(|task| lanes.iter().map(move |&lane| (lane, task.clone())))
            .collect()
    }

    /// The first unfinished step that has not begun, if its batches are read.
    fn next_round(&self, share: &Share) -> Option<Round> {
        let clock = self.clock + self.in_hand().count() as u64;
        if self.clock_limit.is_some_and(|limit| clock >= limit) {
            return None;
        }
        let step = self
            .remaining(share)
            .flatten()
            .find(|&step| self.in_hand().all(|round| round.step != step))?;
        let lanes = match share {
            Share::Lanes { lanes, .. } => lanes.clone(),
            _ => vec![0],
        };
        let units = lanes
            .iter()
            .map(|&lane| self.reading.unit(step, lane))
            .collect::<Option<_>>()?;
        Some(Round { step, lanes, units })
    }

    fn responded(&mut self, kit: &Kit, share: &Share, response: Response, calls: &Calls) {
        let Some(Exchange { pushed, pulled }) = self.exchange.take() else {
            return;
        };
        let unfinished = self.remaining(share).count();
        match response {
            Response::MoveOn(step) => self.finished.add(0..step),
            Response::Done(answers) => {
                if let Some(Loaded {
                    round: Round { step, .. },
                    pulled_at,
                    ..
                }) = pushed
                {
                    let (first, missed) = match kit.blueprint.mode() {
                        Mode::Sync => (0, 0),
                        Mode::Async => (step, calls.shard_steps.saturating_sub(pulled_at + 1)),
                    };
                    self.staleness.add(Staleness {
                        sum: missed,
                        count: 1,
                        max: missed,
                    });
                    self.clock += 1;
                    self.urgent |= self.clock_limit.is_some();
                    self.finished.add(first..step + 1);
                }
                if let Some(round) = pulled {
                    self.started = true;
                    self.ready = Some(Loaded {
                        round,
                        answers,
                        pulled_at: calls.shard_steps,
                        position: 0,
                    });
                }
            }
        }
        self.urgent |= self.remaining(share).count() < unfinished;
    }

    fn compute(&mut self, kit: &Arc<Kit>, loaded: Loaded, calls: &mut Calls, links: &mut Links) {
        let Loaded {
            round,
            answers,
            position,
            ..
        } = &loaded;
        let work = MemberWork::Compute {
            kit: kit.clone(),
            unit: round.units[*position].clone(),
            pulled: calls.pulled(answers.clone(), *position),
            step: round.step,
            lane: round.lanes[*position],
        };
        (self.computing, self.computing_since) = (Some(calls.run(work, links)), links.io.now);
        self.current = Some(loaded);
    }

    /// After a round's last lane, it also pulls for the next round of `next_from`.
    fn push(
        &mut self,
        kit: &Arc<Kit>,
        Computed {
            mut gradients,
            pass,
        }: Computed,
        next_from: Option<&Share>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let next = next_from.and_then(|share| self.next_round(share));
        let Some(mut loaded) = self.current.take() else {
            return;
        };
        let Loaded {
            round, position, ..
        } = &loaded;
        let (step, lane, rows) = (
            round.step,
            round.lanes[*position],
            round.units[*position].rows() as u32,
        );
        if let Some(pass) = pass {
            self.losses.sum += f64::from(pass.loss) * f64::from(rows);
            self.losses.rows += u64::from(rows);
            let is_shown =
                lane == 0 && step > 0 && step % kit.blueprint.job.log.watch_every_steps == 0;
            if is_shown && self.watched.len() < MAX_WATCHED {
                let watched = pass.watched.into_iter();
                self.watched
                    .extend(watched.map(|(name, values)| Watched { step, name, values }));
                self.urgent |= self.watched.len() == MAX_WATCHED / 2;
            }
        }
        let is_last = position + 1 == round.lanes.len();
        let next = next
            .filter(|next| is_last && (kit.blueprint.mode() == Mode::Async || next.step > step));
        debug!("pushing step {step}, lane {lane}: {rows} rows");
        let push = |shard: usize| {
            Some(Push {
                step,
                lane,
                rows,
                gradients: std::mem::take(&mut gradients[shard]),
            })
        };
        calls.request(
            kit.shards,
            kit.blueprint.job.train.wire,
            push,
            next.as_ref().map(|next| (next.step, &next.units[..])),
            links,
        );
        if is_last {
            loaded.answers = Arc::default();
            self.exchange = Some(Exchange {
                pushed: Some(loaded),
                pulled: next,
            });
        } else {
            calls.cancel();
            loaded.position += 1;
            self.compute(kit, loaded, calls, links);
        }
    }

    pub fn is_pushing(&self) -> bool {
        self.exchange
            .as_ref()
            .is_some_and(|exchange| exchange.pushed.is_some())
    }

    pub fn is_computing(&self) -> bool {
        self.computing.is_some()
    }

    pub fn is_reading(&self) -> bool {
        self.reading.is_under_way()
    }

    pub fn has_started(&self) -> bool {
        self.started
    }

    pub fn is_stuck(&self, io: &Io) -> bool {
        self.reading.is_stuck(io)
    }

    pub fn has_news(&self) -> bool {
        self.losses.rows > 0
    }

    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.urgent)
    }

    /// Adds the progress since the last report, and forgets finished steps outside `share`.
    pub fn complete(&mut self, state: Report, share: &Share) -> Report {
        let finished = self.finished.clone();
        if let Share::Leases(leases) = share {
            let held: Vec<_> = leases
                .iter()
                .map(|lease| (lease.start, lease.end))
                .collect();
            self.finished = finished.intersection(&held.into());
        }
        let (losses, watched) = (
            std::mem::take(&mut self.losses),
            std::mem::take(&mut self.watched),
        );
        let (clock, batch_micros, staleness) = (
            self.clock,
            self.pace.batch.as_micros() as u64,
            std::mem::take(&mut self.staleness),
        );
        Report {
            finished,
            clock,
            batch_micros,
            losses,
            staleness,
            watched,
            ..state
        }
    }
}
