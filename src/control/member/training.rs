//! A worker's loop: pull, compute, push. One round is one step, with all of the worker's lanes.
//!
//! A round can be dropped at any moment and begun again, since shards ignore repeats.

use std::ops::Range;
use std::sync::Arc;

use tracing::debug;

use super::calls::{Calls, Response};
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

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Pulling(Round),
    /// At the lane with this position.
    Computing(Round, Arc<[Tensors]>, usize),
    /// With the next round, if its pull went with the push.
    Pushing(Round, Option<Round>),
}

#[derive(Default)]
pub struct Training {
    stage: Stage,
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
    /// The steps that shard 0 had taken when the round's weights were pulled.
    pulled_at: u64,
    staleness: Staleness,
    computing_since: Now,
    batch_micros: u64,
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
        (self.stage, self.computed) = (Stage::Idle, None);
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
            let micros = (now - self.computing_since).as_micros() as u64;
            self.batch_micros = (self.batch_micros * 7 + micros) / 8;
        }
        match done {
            MemberDone::Read(units) => self.reading.done(units, now),
            MemberDone::Computed(computed) if matches!(self.stage, Stage::Computing(..)) => {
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
        match std::mem::take(&mut self.stage) {
            Stage::Computing(round, answers, position) => match self.computed.take() {
                Some(computed) => {
                    let next = may_begin.then_some(share);
                    self.push(
                        kit,
                        (round, answers, position),
                        computed,
                        next,
                        calls,
                        links,
                    );
                }
                None => self.stage = Stage::Computing(round, answers, position),
            },
            Stage::Idle => {}
            waiting => match calls.take_response() {
                Some(response) => self.responded(kit, share, waiting, response, calls, links),
                None => self.stage = waiting,
            },
        }
        if !may_begin {
            return;
        }
        if matches!(self.stage, Stage::Idle)
            && self.computing.is_none()
            && let Some(round) = self.next_round(share, None)
        {
            calls.request(
                kit.shards,
                kit.blueprint.job.train.wire,
                |_| None,
                Some((round.step, &round.units)),
                links,
            );
            self.stage = Stage::Pulling(round);
        }
        let wanted = self.wanted(kit, share);
        self.reading.advance(&wanted, kit, calls, links);
    }

    /// A lane taken over in mid-step must be pushed in that step, or nobody moves on.
    fn lacks_a_lane_of(&self, share: &Share) -> bool {
        let Share::Lanes { lanes, .. } = share else {
            return false;
        };
        let lacks = |round: &Round| lanes.iter().any(|lane| !round.lanes.contains(lane));
        match &self.stage {
            Stage::Idle => false,
            Stage::Pulling(round) | Stage::Computing(round, ..) => lacks(round),
            Stage::Pushing(round, next) => lacks(round) || next.as_ref().is_some_and(lacks),
        }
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

    /// The first unfinished step other than `pushed`, if its batches are read.
    fn next_round(&self, share: &Share, pushed: Option<u64>) -> Option<Round> {
        let clock = self.clock + u64::from(pushed.is_some());
        if self.clock_limit.is_some_and(|limit| clock >= limit) {
            return None;
        }
        let step = self
            .remaining(share)
            .flatten()
            .find(|step| Some(*step) != pushed)?;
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

    fn responded(
        &mut self,
        kit: &Arc<Kit>,
        share: &Share,
        stage: Stage,
        response: Response,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let unfinished = self.remaining(share).count();
        let mut pulled = None;
        match (stage, response) {
            (_, Response::MoveOn(step)) => self.finished.add(0..step),
            (Stage::Pulling(round), Response::Done(answers)) => pulled = Some((round, answers)),
            (Stage::Pushing(Round { step, .. }, next), Response::Done(answers)) => {
                let (first, missed) = match kit.blueprint.mode() {
                    Mode::Sync => (0, 0),
                    Mode::Async => (step, calls.shard_steps.saturating_sub(self.pulled_at + 1)),
                };
                self.staleness.add(Staleness {
                    sum: missed,
                    count: 1,
                    max: missed,
                });
                self.clock += 1;
                self.urgent |= self.clock_limit.is_some();
                self.finished.add(first..step + 1);
                pulled = next.map(|round| (round, answers));
            }
            _ => {}
        }
        self.urgent |= self.remaining(share).count() < unfinished;
        if let Some((round, answers)) = pulled {
            (self.started, self.pulled_at) = (true, calls.shard_steps);
            self.compute(kit, (round, answers, 0), calls, links);
        }
    }

    fn compute(
        &mut self,
        kit: &Arc<Kit>,
        (round, answers, position): (Round, Arc<[Tensors]>, usize),
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let work = MemberWork::Compute {
            kit: kit.clone(),
            unit: round.units[position].clone(),
            pulled: calls.pulled(answers.clone(), position),
            step: round.step,
            lane: round.lanes[position],
        };
        (self.computing, self.computing_since) = (Some(calls.run(work, links)), links.io.now);
        self.stage = Stage::Computing(round, answers, position);
    }

    fn push(
        &mut self,
        kit: &Arc<Kit>,
        (round, answers, position): (Round, Arc<[Tensors]>, usize),
        Computed {
            mut gradients,
            pass,
        }: Computed,
        next_from: Option<&Share>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let (step, lane) = (round.step, round.lanes[position]);
        let rows = round.units[position].rows() as u32;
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
        // With several shards, naming the next sync step must wait until all have answered this one.
        let is_sync = kit.blueprint.mode() == Mode::Sync;
        let next = next_from
            .filter(|_| is_last && (!is_sync || kit.shards == 1))
            .and_then(|share| self.next_round(share, Some(step)))
            .filter(|next| !is_sync || next.step > step);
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
            self.stage = Stage::Pushing(round, next);
        } else {
            calls.cancel();
            self.compute(kit, (round, answers, position + 1), calls, links);
        }
    }

    pub fn is_pushing(&self) -> bool {
        matches!(self.stage, Stage::Pushing(..))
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
            self.batch_micros,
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
