//! Keeps the batches of the current and the next task ready.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::calls::Calls;
use crate::control::io::Io;
use crate::control::links::Links;
use crate::control::{Kit, MemberWork, Now, Unit, seconds};

/// Steps of one lane, inside one task.
pub type Run = (u32, Range<u64>);

#[derive(Default)]
pub struct Reading {
    ready: Vec<(Run, Vec<Arc<Unit>>)>,
    under_way: Option<(u64, Run, Now)>,
    slowest: Duration,
}

impl Reading {
    pub fn unit(&self, step: u64, lane: u32) -> Option<Arc<Unit>> {
        self.ready.iter().find_map(|((of, steps), units)| {
            (*of == lane && steps.contains(&step))
                .then(|| units[(step - steps.start) as usize].clone())
        })
    }

    /// Drops what is no longer wanted, and reads the first of `wanted` that is missing.
    pub fn advance(
        &mut self,
        wanted: &[Run],
        kit: &Arc<Kit>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let holds = |(lane, held): &Run, (of, steps): &Run| {
            lane == of && held.start <= steps.start && steps.end <= held.end
        };
        self.ready
            .retain(|(held, _)| wanted.iter().any(|run| holds(held, run)));
        if self.under_way.is_some() {
            return;
        }
        let missing = wanted
            .iter()
            .find(|run| !self.ready.iter().any(|(held, _)| holds(held, run)));
        if let Some((lane, steps)) = missing.cloned() {
            debug!(
                "reading steps {} to {} of lane {lane}",
                steps.start,
                steps.end - 1
            );
            let work = MemberWork::Read {
                kit: kit.clone(),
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

    pub fn done(&mut self, units: Vec<Arc<Unit>>, now: Now) {
        if let Some((_, run, since)) = self.under_way.take() {
            self.slowest = self.slowest.max(now - since);
            self.ready.push((run, units));
        }
    }

    /// Patience grows with slow reads that did end, so that a slow disk still makes progress.
    pub fn is_stuck(&self, io: &Io) -> bool {
        let patience = seconds(io.timeouts.read_secs).max(self.slowest * 2);
        self.under_way
            .as_ref()
            .is_some_and(|(.., since)| io.now - *since >= patience)
    }
}
