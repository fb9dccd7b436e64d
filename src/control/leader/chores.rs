//! A list of chores, spread over the workers, whose findings are taken in list order.

use std::collections::BTreeMap;
use std::time::Duration;

use super::crew::{Crew, Follower};
use crate::control::Now;
use crate::protocol::{Chore, Finding};

/// Bounds the findings that wait for an earlier one.
const MAX_AHEAD: usize = 1024;

#[derive(Default)]
pub struct Chores {
    /// The number of the list's first chore. Numbers are never used twice in a term.
    first: u64,
    list: Vec<Chore>,
    taken: usize,
    findings: BTreeMap<usize, Finding>,
    dealt_at: BTreeMap<usize, Now>,
    pub gathered: Vec<Finding>,
}

impl Chores {
    pub fn replace(&mut self, list: Vec<Chore>) {
        *self = Self {
            first: self.first + self.list.len() as u64,
            list,
            ..Self::default()
        };
    }

    fn open_position(&self, number: u64) -> Option<usize> {
        let position = usize::try_from(number.checked_sub(self.first)?).ok()?;
        let is_open = (self.taken..self.list.len()).contains(&position);
        (is_open && !self.findings.contains_key(&position)).then_some(position)
    }

    pub fn found(&mut self, number: u64, finding: Finding) {
        let Some(position) = self.open_position(number) else {
            return;
        };
        self.dealt_at.remove(&position);
        self.findings.insert(position, finding);
        while let Some(finding) = self.findings.remove(&self.taken) {
            self.taken += 1;
            match (self.gathered.last_mut(), finding) {
                (Some(Finding::Tally(sum)), Finding::Tally(tally)) => sum.merge(&tally),
                (_, finding) => self.gathered.push(finding),
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        self.taken == self.list.len()
    }

    /// A chore that has taken longer than `patience` also goes to a worker with nothing to do.
    pub fn deal(
        &mut self,
        crew: &mut Crew,
        can_do: impl Fn(&Follower) -> bool,
        now: Now,
        patience: Duration,
    ) {
        let mut held = Vec::new();
        for follower in crew.followers.values_mut() {
            let position = follower
                .chore
                .as_ref()
                .and_then(|(number, _)| self.open_position(*number));
            match position.filter(|_| can_do(follower)) {
                Some(position) => held.push(position),
                None => follower.chore = None,
            }
        }
        for follower in crew
            .followers
            .values_mut()
            .filter(|f| f.chore.is_none() && can_do(f))
        {
            let window = self.taken..self.list.len().min(self.taken + MAX_AHEAD);
            let mut open = window.filter(|position| !self.findings.contains_key(position));
            let is_late = |at: &usize| {
                self.dealt_at
                    .get(at)
                    .is_some_and(|at| now - *at >= patience)
            };
            let unheld = open.clone().find(|position| !held.contains(position));
            let Some(position) = unheld.or_else(|| open.find(is_late)) else {
                return;
            };
            held.push(position);
            self.dealt_at.insert(position, now);
            follower.chore = Some((self.first + position as u64, self.list[position].clone()));
        }
    }
}
