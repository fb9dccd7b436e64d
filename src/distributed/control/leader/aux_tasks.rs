//! A list of auxiliary tasks, spread over the workers, whose results are taken in list order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::workers::{WorkerState, Workers};
use crate::distributed::control::Now;
use crate::distributed::protocol::{AuxKind, AuxTask, Blob};

/// Bounds the results that wait for an earlier one.
const MAX_AHEAD: usize = 1024;

#[derive(Default)]
pub struct AuxQueue {
    /// The number of the list's first task. Numbers are never used twice in a term.
    first: u64,
    list: Vec<AuxKind>,
    taken: usize,
    results: BTreeMap<usize, Blob>,
    dealt_at: BTreeMap<usize, Now>,
    /// The list is finished, and no worker holds a task of it.
    is_over: bool,
    pub gathered: Vec<Blob>,
}

impl AuxQueue {
    pub fn replace(&mut self, list: Vec<AuxKind>) {
        *self = Self {
            first: self.first + self.list.len() as u64,
            list,
            ..Self::default()
        };
    }

    fn open_position(&self, number: u64) -> Option<usize> {
        let position = usize::try_from(number.checked_sub(self.first)?).ok()?;
        let is_open = (self.taken..self.list.len()).contains(&position);
        (is_open && !self.results.contains_key(&position)).then_some(position)
    }

    pub fn found(&mut self, number: u64, result: Blob) {
        let Some(position) = self.open_position(number) else {
            return;
        };
        self.dealt_at.remove(&position);
        self.results.insert(position, result);
        while let Some(result) = self.results.remove(&self.taken) {
            self.taken += 1;
            self.gathered.push(result);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.taken == self.list.len()
    }

    /// A task that has taken longer than `patience` also goes to a worker with nothing in its `slot`.
    pub fn deal(
        &mut self,
        workers: &mut Workers,
        slot: fn(&mut WorkerState) -> &mut Option<AuxTask>,
        can_do: impl Fn(&WorkerState) -> bool,
        now: Now,
        patience: Duration,
    ) {
        if self.is_over {
            return;
        }
        self.is_over = self.is_finished();
        let mut held = BTreeSet::new();
        for worker in workers.iter_to_assign() {
            let position = slot(worker)
                .as_ref()
                .and_then(|task| self.open_position(task.number));
            match position.filter(|_| can_do(worker)) {
                Some(position) => drop(held.insert(position)),
                None => *slot(worker) = None,
            }
        }
        for worker in workers.iter_to_assign().filter(|worker| can_do(worker)) {
            if slot(worker).is_some() {
                continue;
            }
            let window = self.taken..self.list.len().min(self.taken + MAX_AHEAD);
            let mut open = window.filter(|position| !self.results.contains_key(position));
            let is_late = |at: &usize| {
                self.dealt_at
                    .get(at)
                    .is_some_and(|at| now - *at >= patience)
            };
            let unheld = open.clone().find(|position| !held.contains(position));
            let Some(position) = unheld.or_else(|| open.find(is_late)) else {
                return;
            };
            held.insert(position);
            self.dealt_at.insert(position, now);
            *slot(worker) = Some(AuxTask {
                number: self.first + position as u64,
                kind: Some(self.list[position].clone()),
            });
        }
    }
}
