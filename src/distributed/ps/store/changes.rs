//! What has changed since an earlier snapshot.
//!
//! Each row carries the version in which it last changed, and each snapshot begins a new version.
//! Saving clears nothing, so a save that is abandoned costs the next one no row.

use std::ops::Range;

use super::budget::Budget;
use super::row_store::{Clock, Usage};
use crate::distributed::protocol::VersionRange;

/// The version of a row that holds no id.
pub const FREE: u32 = 0;
/// The version of the rows of a checkpoint without a chain.
pub const FIRST_VERSION: u32 = 1;

/// What a snapshot's pass saves of a row.
#[derive(Clone, Copy, PartialEq)]
pub enum Saved {
    Nothing,
    Row,
    /// Only the id, since the row has expired.
    Removal,
}

/// One pass of a snapshot over some rows, for one range of versions.
pub struct Pass {
    range: VersionRange,
    /// At the start of the snapshot.
    then: Clock,
    /// Those that it has yet to read.
    pub rows: Range<usize>,
    /// The same, as places among the [`Removals`].
    pub removals: Range<usize>,
}

impl Pass {
    pub fn new(range: VersionRange, then: Clock, rows: usize, removals: &Removals) -> Self {
        let end_of = |version| removals.end_of(version);
        Self {
            range,
            then,
            rows: 0..rows,
            removals: (range.since).map_or(0..0, |since| {
                end_of(since.number)..end_of(range.until.number)
            }),
        }
    }

    pub fn is_base(&self) -> bool {
        self.range.since.is_none()
    }

    fn clock_at(&self, steps: u32) -> Clock {
        Clock { steps, ..self.then }
    }

    /// A row that expires changes nothing in memory until it is swept, so that shows by its age.
    #[inline(always)]
    pub fn saves(&self, version: u32, usage: impl FnOnce() -> Usage) -> Saved {
        let VersionRange { since, until } = self.range;
        if self.then.ttl > 0
            && version != FREE
            && let usage = usage()
            && self.then.has_expired(usage)
        {
            let had_expired = |steps| self.clock_at(steps).has_expired(usage);
            return match since {
                Some(since) if had_expired(until.steps) && !had_expired(since.steps) => {
                    Saved::Removal
                }
                _ => Saved::Nothing,
            };
        }
        match since.map_or(FREE, |since| since.number) < version && version <= until.number {
            true => Saved::Row,
            false => Saved::Nothing,
        }
    }

    /// The count, and the age at the end of the range.
    pub fn seen(&self, usage: Usage) -> [u32; 2] {
        let age = self.clock_at(self.range.until.steps).age(usage);
        [usage.count, age.max(0).cast_unsigned()]
    }
}

/// The ids that have lost their rows, each with the version in which it did.
pub struct Removals {
    /// Ascending by version.
    entries: Vec<(u32, u64)>,
    /// Every removal of a later version is among them.
    pub known_since: u32,
}

const ENTRY_BYTES: usize = size_of::<(u32, u64)>();

impl Removals {
    pub fn new(known_since: u32) -> Self {
        Self {
            entries: Vec::new(),
            known_since,
        }
    }

    /// Beyond the budget it gives up on this version, and the next checkpoint begins a new chain.
    pub fn add(&mut self, id: u64, version: u32, budget: &Budget) {
        if version <= self.known_since {
            return;
        }
        match budget.try_add_removal(ENTRY_BYTES) {
            true => self.entries.push((version, id)),
            false => self.known_since = version,
        }
    }

    pub fn id(&self, place: usize) -> u64 {
        self.entries[place].1
    }

    fn end_of(&self, version: u32) -> usize {
        self.entries.partition_point(|entry| entry.0 <= version)
    }

    pub fn forget_until(&mut self, version: u32, budget: &Budget) {
        self.known_since = self.known_since.max(version);
        let count = self.end_of(version);
        if count > 0 {
            self.entries = self.entries.split_off(count);
            budget.forget_removals(count * ENTRY_BYTES);
        }
    }
}
