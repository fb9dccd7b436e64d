//! A set of step numbers, kept as ranges.

use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Ledger(RangeSet<u64>);

impl Ledger {
    pub fn add(&mut self, steps: Range<u64>) {
        if !steps.is_empty() {
            self.0.insert(steps);
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.ranges().for_each(|steps| self.add(steps));
    }

    pub fn contains(&self, step: u64) -> bool {
        self.0.contains(&step)
    }

    pub fn count(&self) -> u64 {
        self.ranges().map(|steps| steps.end - steps.start).sum()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    /// The first run of steps inside `within` that is missing here.
    pub fn first_gap(&self, within: Range<u64>) -> Option<Range<u64>> {
        if within.is_empty() {
            return None;
        }
        self.0.gaps(&within).next()
    }

    pub fn covers(&self, steps: Range<u64>) -> bool {
        self.first_gap(steps).is_none()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.0.intersection(&other.0).collect())
    }
}

impl From<Vec<(u64, u64)>> for Ledger {
    fn from(ranges: Vec<(u64, u64)>) -> Self {
        let mut ledger = Self::default();
        for (start, end) in ranges {
            ledger.add(start..end);
        }
        ledger
    }
}

impl From<Ledger> for Vec<(u64, u64)> {
    fn from(ledger: Ledger) -> Self {
        ledger
            .ranges()
            .map(|steps| (steps.start, steps.end))
            .collect()
    }
}
