//! What a save writes: all rows, or a delta that is added to the chain of the checkpoint before.
//!
//! The shards know when each row last changed, so they can write any run of a chain's deltas again
//! as one, without the rows that have changed since. That bounds the chain, and reads no file.

use std::ops::Range;

use super::manifest::{CHAIN_FORMAT, Delta};
use super::{CheckpointId, Manifest, Part, parity};
use crate::distributed::protocol::{Save, TableStatus, Version, VersionRange};
use crate::distributed::variables::Layout;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// Smaller tables are always saved whole.
    pub least_bytes: u64,
    /// Of the tables' own bytes. A chain that would pass it is folded into a new base.
    pub max_percent: u64,
    /// With the base. A chain that would pass it has some of its deltas merged.
    pub max_deltas: usize,
    /// So many of the newest are not rewritten, for the readers that are this far behind.
    pub spared_deltas: usize,
}

pub(super) const LIMITS: Limits = Limits {
    least_bytes: 16 << 20,
    max_percent: 150,
    max_deltas: 64,
    spared_deltas: 8,
};

/// The simulation's tables are smaller than a part's header, and its jobs save a dozen times.
const SIMULATED_LIMITS: Limits = Limits {
    least_bytes: 0,
    max_percent: 500,
    max_deltas: 4,
    spared_deltas: 1,
};

/// A fold spares no more deltas than make up this share of the tables.
const SPARED_ONE_IN: u64 = 8;

#[derive(Default)]
pub struct SavePlan {
    version: Version,
    /// Of the new checkpoint, if it has one. The last delta still lacks its digest.
    chain: Vec<Delta>,
    written: Vec<VersionRange>,
    /// The parts that it shares with the checkpoint before.
    inherited: Vec<Part>,
}

impl SavePlan {
    /// For shards that say this of their `tables`, and last saved or loaded `parent`.
    pub fn new(layout: &Layout, tables: &[TableStatus], parent: Option<&Manifest>) -> Self {
        let limits = if cfg!(test) { SIMULATED_LIMITS } else { LIMITS };
        Self::within(limits, layout, tables, parent)
    }

    /// All rows, in no chain.
    pub fn whole(tables: &[TableStatus]) -> Self {
        Self {
            version: total(tables).version,
            ..Self::default()
        }
    }

    pub(super) fn within(
        limits: Limits,
        layout: &Layout,
        tables: &[TableStatus],
        parent: Option<&Manifest>,
    ) -> Self {
        let (all, mut plan) = (total(tables), Self::whole(tables));
        // A delta has one clock for its ages, but a step may have reached only some shards.
        let is_aligned = |it: &TableStatus| it.version.steps == all.version.steps;
        if all.bytes <= limits.least_bytes
            || (layout.has_counts() && !tables.iter().all(is_aligned))
        {
            return plan;
        }
        let extensible = parent.filter(|parent| {
            let base = parent.chain.first();
            parent.layout == *layout
                && base.is_some_and(|it| it.version.number >= all.removals_since)
        });
        match extensible.and_then(|parent| Some((parent, rewritten(limits, parent, &all)?))) {
            Some((parent, rewritten)) => plan.inherit(parent, rewritten),
            // The last checkpoint was whole too, so no delta is likely to follow this one.
            None if has_mostly_changed(&all) && parent.is_some_and(|it| it.chain.len() <= 1) => {
                return plan;
            }
            None => {}
        }
        plan.write(Delta {
            version: all.version,
            digest: String::new(),
        });
        plan
    }

    fn inherit(&mut self, parent: &Manifest, rewritten: Range<usize>) {
        for (at, delta) in parent.chain.iter().enumerate() {
            if !rewritten.contains(&at) {
                self.inherited.extend(parent.parts_of(delta).cloned());
                self.chain.push(delta.clone());
            } else if at + 1 == rewritten.end {
                self.write(delta.clone());
            }
        }
    }

    fn write(&mut self, delta: Delta) {
        self.written.push(VersionRange {
            since: self.chain.last().map(|last| last.version),
            until: delta.version,
        });
        self.chain.push(delta);
    }

    pub fn command(&self, checkpoint: CheckpointId) -> Save {
        let base = self.chain.first().map_or(self.version, |it| it.version);
        Save {
            checkpoint,
            version: self.version.number,
            base: base.number,
            // The newest first: training keeps changing those rows, and waits if too many are copied.
            deltas: self.written.iter().rev().copied().collect(),
        }
    }

    /// Adds the chain to a manifest that has only the parts that the shards have just saved.
    pub fn complete(&self, mut manifest: Manifest) -> Manifest {
        if self.chain.is_empty() {
            return manifest;
        }
        parity::assign(&mut manifest.parts);
        manifest.parts.extend_from_slice(&self.inherited);
        manifest.parts.sort_by_key(|part| part.delta);
        (manifest.format, manifest.chain) = (CHAIN_FORMAT, self.chain.clone());
        let digest = manifest.digests().pop();
        if let (Some(last), Some(digest)) = (manifest.chain.last_mut(), digest) {
            last.digest = digest;
        }
        manifest
    }
}

fn total(tables: &[TableStatus]) -> TableStatus {
    let add = |all: TableStatus, it: &TableStatus| TableStatus {
        version: std::cmp::max_by_key(all.version, it.version, |version| version.number),
        bytes: all.bytes.saturating_add(it.bytes),
        changed_bytes: all.changed_bytes.saturating_add(it.changed_bytes),
        removals_since: all.removals_since.max(it.removals_since),
    };
    tables.iter().fold(TableStatus::default(), add)
}

fn has_mostly_changed(tables: &TableStatus) -> bool {
    tables.changed_bytes >= tables.bytes / 2
}

/// The deltas that must become one before another is added. `None` if the chain had better end.
fn rewritten(limits: Limits, parent: &Manifest, tables: &TableStatus) -> Option<Range<usize>> {
    let size_of = |delta| parent.parts_of(delta).map(|part| part.size).sum();
    let sizes: Vec<u64> = parent.chain.iter().map(size_of).collect();
    let bytes_in = |deltas: Range<usize>| sizes[deltas].iter().sum::<u64>();
    let count = sizes.len();
    let first_spared = count.saturating_sub(limits.spared_deltas).max(1);
    let max_bytes = tables.bytes.saturating_mul(limits.max_percent) / 100;
    if bytes_in(0..count).saturating_add(tables.changed_bytes) > max_bytes {
        let is_cheap = |&end: &usize| bytes_in(end..count) <= tables.bytes / SPARED_ONE_IN;
        let end = (first_spared..count).find(is_cheap).unwrap_or(count);
        return (!has_mostly_changed(tables)).then_some(0..end);
    }
    if count < limits.max_deltas {
        return Some(0..0);
    }
    // A delta that outweighs all later ones stays, so that a row is rewritten only a few times.
    let last_start = first_spared - (limits.max_deltas / 4).max(2);
    let is_outweighed = |&at: &usize| sizes[at] <= bytes_in(at + 1..first_spared);
    Some((1..last_start).find(is_outweighed).unwrap_or(last_start)..first_spared)
}
