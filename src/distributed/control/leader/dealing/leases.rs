//! Async mode: leases of steps, and bounded staleness.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use tracing::debug;

use crate::distributed::control::Now;
use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::leader::workers::{WorkerState, Workers};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Ledger, LinkId};

/// An idle worker takes over part of a share that has not changed for this long.
const SLOW_SHARE: Duration = Duration::from_secs(1);
/// Near a gate leases shrink, so that workers end together, but not below this part of a task, or of
/// the steps between two gates.
const SMALLEST_LEASE_DIVISOR: u64 = 8;
/// Steps of a task that is kept whole are taken over only if they outlast its reading so many times.
/// A few of them are only if their owner is also so many times slower.
const LEAST_GAIN: u64 = 2;

#[derive(Default)]
pub struct Leases {
    gate: u64,
    /// The steps that were to do when the gate last moved.
    span: u64,
    /// What is leased, and what was done at the last look.
    taken: Ledger,
    /// Of each worker that works, ready or not. They are taken back from here once it has gone.
    held: BTreeMap<LinkId, Vec<Range<u64>>>,
    /// The workers that can train and have no lease, and those that have one.
    wanting: [BTreeSet<LinkId>; 2],
}

impl Leases {
    pub fn move_gate(&mut self, gate: u64, done: &Ledger) {
        (self.gate, self.span) = (gate, gate.saturating_sub(done.count()));
    }

    /// Ends the leases that these workers have finished or cannot finish.
    pub fn update(
        &mut self,
        changed: &BTreeSet<LinkId>,
        workers: &mut Workers,
        done: &Ledger,
        now: Now,
    ) {
        for &link in changed {
            let can_train = workers.get(link).is_some_and(WorkerState::can_train);
            let mut kept = self.held.get(&link).cloned().unwrap_or_default();
            kept.retain(|lease| can_train && !done.covers(lease.clone()));
            self.set(link, kept, workers, now);
        }
    }

    fn set(&mut self, link: LinkId, leases: Vec<Range<u64>>, workers: &mut Workers, now: Now) {
        let worker = workers.get(link).filter(|worker| worker.works);
        for (count, wanting) in self.wanting.iter_mut().enumerate() {
            match leases.len() == count && worker.is_some_and(WorkerState::can_train) {
                true => wanting.insert(link),
                false => wanting.remove(&link),
            };
        }
        let before = match worker {
            Some(_) => self.held.insert(link, leases.clone()),
            None => self.held.remove(&link),
        };
        (before.into_iter().flatten()).for_each(|lease| self.taken.remove(lease));
        (leases.iter()).for_each(|lease| self.taken.add(lease.clone()));
        let share = match leases.is_empty() {
            true => StepAssignment::Nothing,
            false => StepAssignment::Leases(leases),
        };
        if workers
            .get(link)
            .is_some_and(|worker| worker.share != share)
            && let Some(worker) = workers.get_mut(link)
        {
            (worker.share, worker.shared_at) = (share, now);
        }
    }

    fn add(&mut self, link: LinkId, lease: Range<u64>, workers: &mut Workers, now: Now) {
        if let Some(worker) = workers.get(link) {
            let (first, last) = (lease.start, lease.end - 1);
            debug!(
                "leased steps {first} to {last} to {}",
                worker.peer.identity()
            );
        }
        self.set(
            link,
            [&self.held[&link], &[lease][..]].concat(),
            workers,
            now,
        );
    }

    /// Each part of a task with files of its own costs a reading of them all. So such tasks stay
    /// whole, if there is one for each worker.
    fn keeps_whole(&self, plan: &Plan, step: u64) -> bool {
        plan.has_whole_files(step)
            && self.span.div_ceil(plan.task_steps(step)) >= self.held.len() as u64
    }

    /// Every worker gets a lease, and a second to read ahead while plenty is left.
    pub fn deal(&mut self, workers: &mut Workers, plan: &Plan, done: &Ledger, now: Now) {
        if self.wanting.iter().all(BTreeSet::is_empty) {
            return;
        }
        self.taken.add_all(done);
        let sharers = self.held.len() as u64;
        for holding in [0, 1] {
            while let Some(&link) = self.wanting[holding].first()
                && let Some(gap) = self.taken.first_gap(0..self.gate)
            {
                let fair = self
                    .gate
                    .saturating_sub(self.taken.count())
                    .div_ceil(sharers);
                let task_steps = plan.task_steps(gap.start);
                if holding > 0 && sharers > 1 && fair < task_steps {
                    break;
                }
                let size = match self.keeps_whole(plan, gap.start) {
                    true => task_steps,
                    false => fair.max(
                        task_steps
                            .min(self.span)
                            .max(1)
                            .div_ceil(SMALLEST_LEASE_DIVISOR),
                    ),
                };
                let end = (gap.end.min(plan.rest_of_task(gap.start).end))
                    .min(gap.start.saturating_add(size));
                self.add(link, gap.start..end, workers, now);
            }
        }
        while let Some(&idle) = self.wanting[0].first()
            && let Some((owner, steps)) = self.spare_steps(idle, workers, plan, done, now)
        {
            let mut kept = self.held[&owner].clone();
            let shortened = kept.pop().map(|last| last.start..steps.start);
            kept.extend(shortened.filter(|lease| !done.covers(lease.clone())));
            self.set(owner, kept, workers, now);
            self.add(idle, steps, workers, now);
        }
    }

    /// The most that a slow worker could leave to an idle one.
    fn spare_steps(
        &self,
        idle: LinkId,
        workers: &Workers,
        plan: &Plan,
        done: &Ledger,
        now: Now,
    ) -> Option<(LinkId, Range<u64>)> {
        let own = &workers.get(idle)?.report;
        let spare = self.held.iter().filter_map(|(&link, leases)| {
            let (last, owner) = (leases.last()?, workers.get(link)?);
            let rest =
                (done.first_gap(last.clone())).filter(|_| now - owner.shared_at >= SLOW_SHARE)?;
            let start = match leases.len() > 1 {
                true => rest.start,
                false => rest.start + (rest.end - rest.start).div_ceil(2),
            };
            let (steps, pace) = (rest.end - start, owner.report.batch_micros);
            let reading = own.read_micros.max(owner.report.read_micros);
            let is_worth_reading = !self.keeps_whole(plan, rest.start)
                || (steps.saturating_mul(pace) > reading.saturating_mul(LEAST_GAIN)
                    && (steps >= plan.task_steps(rest.start) / 4
                        || pace > own.batch_micros.saturating_mul(LEAST_GAIN)));
            (start < rest.end && is_worth_reading).then_some((link, start..rest.end))
        });
        spare.max_by_key(|(_, steps)| steps.end - steps.start)
    }
}

/// A worker may begin a step only while it is at most `bound` steps ahead of the slowest.
/// One that has nothing to do holds nobody back, and comes back level with the slowest.
pub fn bound_staleness(workers: &mut Workers, bound: Option<u64>) {
    let Some(bound) = bound else { return };
    let clock = |worker: &WorkerState| Some(worker.report.clock as i64 + worker.clock_offset?);
    for worker in workers
        .iter_to_assign()
        .filter(|f| f.share == StepAssignment::Nothing)
    {
        worker.clock_offset = None;
    }
    let slowest = workers.iter().filter_map(clock).min().unwrap_or(0);
    for worker in workers
        .iter_to_assign()
        .filter(|f| f.share != StepAssignment::Nothing)
    {
        let offset = *worker
            .clock_offset
            .get_or_insert(slowest - worker.report.clock as i64);
        worker.clock_limit = Some(((slowest - offset).max(0) as u64).saturating_add(bound + 1));
    }
}
