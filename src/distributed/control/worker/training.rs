//! A worker's loop: pull, compute, push. One round is one step, with all of the worker's lanes.
//!
//! With overlap, a push brings the weights for the round after next, and the next is computed meanwhile.
//! A round can be dropped at any moment and begun again, since shards ignore repeats.

use std::ops::Range;
use std::sync::Arc;

use tracing::debug;

use super::calls::{Calls, Response};
use super::pace::Pace;
use super::patience::Patience;
use super::reading::{LaneSteps, Reading};
use super::segments::Segments;
use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::io::Io;
use crate::distributed::control::links::Links;
use crate::distributed::control::{Computed, Minibatch, Now, WorkerDone, WorkerWork, Workload};
use crate::distributed::protocol::{
    Ledger, Losses, Push, Report, ShardWeights, Staleness, Watched,
};

/// Watched values beyond this many in one report are dropped.
const MAX_WATCHED: usize = 4096;

struct Round {
    step: u64,
    lanes: Vec<u32>,
    inputs: Vec<Arc<dyn Minibatch>>,
}

/// A round with its weights.
struct Loaded {
    round: Round,
    answers: Arc<[ShardWeights]>,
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
    pub reading: Reading,
    pub segments: Segments,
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
    patience: Patience,
    pub pace: Pace,
}

impl Training {
    pub fn reset(&mut self) {
        *self = Self {
            clock: self.clock,
            clock_limit: self.clock_limit,
            patience: self.patience,
            segments: std::mem::take(&mut self.segments),
            ..Self::default()
        };
    }

    pub fn interrupt(&mut self) {
        (self.exchange, self.ready, self.current, self.computed) = (None, None, None, None);
    }

    pub fn awaits(&self, token: u64) -> bool {
        self.computing == Some(token) || self.reading.awaits(token)
    }

    pub fn done(&mut self, token: u64, done: WorkerDone, now: Now) {
        if self
            .computing
            .take_if(|computing| *computing == token)
            .is_some()
        {
            self.pace.computed(now - self.computing_since);
            self.patience.finished(now - self.computing_since);
        }
        match done {
            WorkerDone::Read(inputs) => self.reading.done(inputs, now),
            WorkerDone::Computed(computed) if self.current.is_some() => {
                self.computed = Some(computed);
            }
            _ => {}
        }
    }

    pub fn advance(
        &mut self,
        workload: &Arc<dyn Workload>,
        share: &StepAssignment,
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
            self.responded(workload, share, response, calls);
        }
        let (train, is_sync) = (&workload.job().train, workload.job().train.is_sync());
        let overlaps = self.pace.overlaps(train);
        if self.exchange.is_none()
            && let Some(computed) = self.computed.take()
        {
            // With several shards, naming the next sync step must wait until all have answered this one.
            let may_pull =
                may_begin && (overlaps || self.ready.is_none()) && (!is_sync || calls.shards == 1);
            self.push(workload, computed, may_pull.then_some(share), calls, links);
        }
        if !may_begin {
            return;
        }
        if self.current.is_none()
            && self.computing.is_none()
            && let Some(loaded) = self.ready.take()
        {
            self.compute(workload, loaded, calls, links);
        }
        if self.exchange.is_none()
            && self.ready.is_none()
            && (overlaps || self.computing.is_none())
            && let Some(round) = self.next_round(share)
        {
            calls.pull(train.wire, round.step, &round.inputs, links);
            self.exchange = Some(Exchange {
                pushed: None,
                pulled: Some(round),
            });
        }
        let wanted = self.wanted(workload, share);
        (self.reading).advance(&wanted, workload, &self.segments, calls, links);
    }

    /// A lane taken over in mid-step must be pushed in that step, or nobody moves on.
    fn lacks_a_lane_of(&self, share: &StepAssignment) -> bool {
        let lacks = |round: &Round| share.lanes().iter().any(|lane| !round.lanes.contains(lane));
        self.in_hand().any(lacks)
    }

    /// The rounds that have begun and are not finished.
    fn in_hand(&self) -> impl Iterator<Item = &Round> {
        let exchange = self.exchange.as_ref();
        let pushed = exchange.and_then(|exchange| exchange.pushed.as_ref());
        let pulled = exchange.and_then(|exchange| exchange.pulled.as_ref());
        let loaded = pushed.into_iter().chain(&self.current).chain(&self.ready);
        loaded.map(|loaded| &loaded.round).chain(pulled)
    }

    /// What is left of the share, in order.
    fn remaining<'a>(&'a self, share: &'a StepAssignment) -> impl Iterator<Item = Range<u64>> + 'a {
        (share.ranges().iter()).filter_map(|run| self.finished.first_gap(run.clone()))
    }

    fn wanted(&self, workload: &Arc<dyn Workload>, share: &StepAssignment) -> Vec<LaneSteps> {
        let rest_of_task = |step| self.segments.rest_of_task(workload.plan(), step);
        let StepAssignment::Lanes { lanes, steps } = share else {
            return self.remaining(share).map(|steps| (0, steps)).collect();
        };
        // A gate that has not yet been moved lies before steps whose files may be deleted by now.
        let next = self.remaining(share).next();
        let current = rest_of_task(next.map_or(steps.end.max(steps.start), |steps| steps.start));
        let tasks = [current.clone(), rest_of_task(current.end)];
        let tasks = tasks.into_iter().filter(|task| !task.is_empty());
        tasks
            .flat_map(|task| lanes.iter().map(move |&lane| (lane, task.clone())))
            .collect()
    }

    /// The first unfinished step that has not begun, if its batches are read.
    fn next_round(&self, share: &StepAssignment) -> Option<Round> {
        let clock = self.clock + self.in_hand().count() as u64;
        if self.clock_limit.is_some_and(|limit| clock >= limit) {
            return None;
        }
        let step = self
            .remaining(share)
            .flatten()
            .find(|&step| self.in_hand().all(|round| round.step != step))?;
        let lanes = match share {
            StepAssignment::Lanes { lanes, .. } => lanes.clone(),
            _ => vec![0],
        };
        let inputs = lanes
            .iter()
            .map(|&lane| self.reading.input(step, lane))
            .collect::<Option<_>>()?;
        Some(Round {
            step,
            lanes,
            inputs,
        })
    }

    fn responded(
        &mut self,
        workload: &Arc<dyn Workload>,
        share: &StepAssignment,
        response: Response,
        calls: &Calls,
    ) {
        let Some(Exchange { pushed, pulled }) = self.exchange.take() else {
            return;
        };
        let unfinished = self.remaining(share).count();
        match response {
            Response::MoveOn(step) => self.finished.add(0..step),
            Response::Done(answers) => {
                if let Some((step, pulled_at)) = pushed.map(|it| (it.round.step, it.pulled_at)) {
                    let (first, missed) = match workload.job().train.is_sync() {
                        true => (0, 0),
                        false => (step, calls.shard_steps.saturating_sub(pulled_at + 1)),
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

    fn compute(
        &mut self,
        workload: &Arc<dyn Workload>,
        loaded: Loaded,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let (round, position, train) = (&loaded.round, loaded.position, &workload.job().train);
        let work = WorkerWork::Compute {
            needs_free_loop: train.is_sync()
                || train.max_staleness.is_some()
                || train.overlap == Some(true),
            input: round.inputs[position].clone(),
            pulled: calls.pulled(loaded.answers.clone(), position),
            step: round.step,
            lane: round.lanes[position],
        };
        (self.computing, self.computing_since) = (Some(calls.run(work, links)), links.io.now);
        self.current = Some(loaded);
    }

    /// After a round's last lane, it also pulls for the next round of `next_from`.
    fn push(
        &mut self,
        workload: &Arc<dyn Workload>,
        mut computed: Computed,
        next_from: Option<&StepAssignment>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let next = next_from.and_then(|share| self.next_round(share));
        let Some(mut loaded) = self.current.take() else {
            return;
        };
        let (round, position, job) = (&loaded.round, loaded.position, workload.job());
        let (step, lane) = (round.step, round.lanes[position]);
        let rows = round.inputs[position].rows() as u32;
        if rows > 0 {
            self.losses.sum += f64::from(computed.loss) * f64::from(rows);
            self.losses.rows += u64::from(rows);
            let is_shown = lane == 0 && step > 0 && step % job.log.watch_every_steps == 0;
            if is_shown && self.watched.len() < MAX_WATCHED {
                let watched = computed.watched.into_iter();
                self.watched
                    .extend(watched.map(|(name, values)| Watched { step, name, values }));
                self.urgent |= self.watched.len() == MAX_WATCHED / 2;
            }
        }
        let is_last = position + 1 == round.lanes.len();
        let next = next.filter(|next| is_last && (!job.train.is_sync() || next.step > step));
        debug!("pushing step {step}, lane {lane}: {rows} rows");
        let push = |shard: usize| {
            Some(Push {
                step,
                lane,
                examples: rows,
                gradient: std::mem::take(&mut computed.gradients[shard]),
                pulled_at: loaded.pulled_at,
            })
        };
        let pull = next.as_ref().map(|next| (next.step, &next.inputs[..]));
        calls.request(job.train.wire, push, pull, links);
        if is_last {
            loaded.answers = Arc::default();
            self.exchange = Some(Exchange {
                pushed: Some(loaded),
                pulled: next,
            });
        } else {
            calls.cancel();
            loaded.position += 1;
            self.compute(workload, loaded, calls, links);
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

    pub fn has_started(&self) -> bool {
        self.started
    }

    /// The step goes on and is pushed if it ends, so one that is only slow loses nothing.
    pub fn is_stuck_computing(&self, io: &Io) -> bool {
        self.is_computing() && self.patience.has_run_out(self.computing_since, io)
    }

    pub fn has_news(&self) -> bool {
        self.losses.rows > 0
    }

    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.urgent)
    }

    /// Adds the progress since the last report, and forgets finished steps outside `share`.
    pub fn complete(&mut self, state: Report, share: &StepAssignment) -> Report {
        let finished = self.finished.clone();
        if let StepAssignment::Leases(leases) = share {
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
            read_micros: self.reading.took.as_micros() as u64,
            losses,
            staleness,
            watched,
            ..state
        }
    }
}
