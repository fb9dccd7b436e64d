//! Keeps the batches of the current and the next task ready.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::calls::Calls;
use super::patience::Patience;
use super::segments::Segments;
use crate::distributed::control::io::Io;
use crate::distributed::control::links::Links;
use crate::distributed::control::{Minibatch, Now, WorkerWork, Workload};
use crate::distributed::protocol::{Segment, Unreadable};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Steps of one lane, inside one task.
pub type LaneSteps = (u32, Range<u64>);

/// A read of a segment, whose file may yet appear on this machine.
struct Failed {
    run: LaneSteps,
    segment: Arc<Segment>,
    unreadable: Unreadable,
    retry_at: Now,
}

#[derive(Default)]
pub struct Reading {
    ready: Vec<(LaneSteps, Vec<Arc<dyn Minibatch>>)>,
    under_way: Option<(u64, LaneSteps, Now)>,
    /// Of the read that is under way.
    segment: Option<Arc<Segment>>,
    /// The workload's count of what it has read, and when that last rose or a read began.
    progress: (u64, Now),
    /// The last read's time.
    pub took: Duration,
    patience: Patience,
    failed: Option<Failed>,
}

impl Reading {
    pub fn input(&self, step: u64, lane: u32) -> Option<Arc<dyn Minibatch>> {
        self.ready.iter().find_map(|((of, steps), inputs)| {
            (*of == lane && steps.contains(&step))
                .then(|| inputs[(step - steps.start) as usize].clone())
        })
    }

    /// Drops what is no longer wanted, and reads the first of `wanted` that is missing.
    pub fn advance(
        &mut self,
        wanted: &[LaneSteps],
        workload: &Arc<dyn Workload>,
        segments: &Segments,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let holds = |(lane, held): &LaneSteps, (of, steps): &LaneSteps| {
            lane == of && held.start <= steps.start && steps.end <= held.end
        };
        self.ready
            .retain(|(held, _)| wanted.iter().any(|run| holds(held, run)));
        let blocks = workload.blocks_read();
        if blocks != self.progress.0 || self.under_way.is_none() {
            self.progress = (blocks, links.io.now);
        }
        if self.under_way.is_some() {
            return;
        }
        // The leader sends a segment again when its file is moved or given up.
        self.failed
            .take_if(|Failed { segment, .. }| segments.at(segment.first_step) != Some(segment));
        let missing = match &self.failed {
            Some(failed) => (links.io.now >= failed.retry_at).then_some(&failed.run),
            None => {
                (wanted.iter()).find(|run| !self.ready.iter().any(|(held, _)| holds(held, run)))
            }
        };
        if let Some((lane, steps)) = missing.cloned() {
            debug!(
                "reading steps {} to {} of lane {lane}",
                steps.start,
                steps.end - 1
            );
            self.segment = segments.at(steps.start).cloned();
            let work = WorkerWork::Read {
                workload: workload.clone(),
                segment: self.segment.clone(),
                steps: steps.clone(),
                lane,
            };
            self.under_way = Some((calls.run(work, links), (lane, steps), links.io.now));
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    pub fn awaits(&self, token: u64) -> bool {
        self.under_way
            .as_ref()
            .is_some_and(|(running, ..)| *running == token)
    }

    pub fn done(&mut self, inputs: Vec<Arc<dyn Minibatch>>, now: Now) {
        if let Some((_, run, since)) = self.under_way.take() {
            self.patience.finished(now - self.progress.1);
            self.took = now - since;
            self.ready.push((run, inputs));
            self.failed = None;
        }
    }

    /// Returns false if these steps were of the first files, for which the error stands.
    pub fn retry(&mut self, cause: &str, workload: &dyn Workload, now: Now) -> bool {
        let first_steps = workload.plan().first_steps();
        let is_of_segment = |(_, (_, steps), _): &mut (_, LaneSteps, _)| {
            workload.job().follows() && steps.start >= first_steps
        };
        let Some((_, run, _)) = self.under_way.take_if(is_of_segment) else {
            return false;
        };
        self.failed = self.segment.take().map(|segment| Failed {
            run,
            unreadable: Unreadable {
                first_step: segment.first_step,
                cause: cause.to_owned(),
            },
            segment,
            retry_at: now + RETRY_INTERVAL,
        });
        true
    }

    pub fn unreadable(&self) -> Option<&Unreadable> {
        self.failed.as_ref().map(|failed| &failed.unreadable)
    }

    pub fn is_stuck(&self, io: &Io) -> bool {
        self.failed.is_some()
            || (self.is_under_way() && self.patience.has_run_out(self.progress.1, io))
    }
}
