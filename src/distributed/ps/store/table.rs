//! A map from 64-bit ids to rows. An id has a row from its admission until it expires or is evicted.
//!
//! Expiry is decided by comparing steps whenever a row is met. Sweeping only takes the memory back,
//! so no result depends on when it happens, or on how the ids are sharded.

use std::array;

use parking_lot::RwLock;

use super::budget::Budget;
use super::index::Key;
use super::merge::{GradientSum, RowGradients};
use super::row_store::{Clock, RowStore, Usage};
use super::snapshot::Rows;
use crate::distributed::protocol::{Save, TableStatus, Version, VersionRange};
use crate::distributed::variables::{Table, hash_of, shard_of_hash};
use crate::optim::Update;

/// Each has one range of the shard's hashes, so a part of few stripes concerns few shards.
pub const STRIPES: usize = 8;
/// Indexes of different first sizes grow at different moments, so memory and pauses are spread out.
const FIRST_SLOTS: [usize; STRIPES] = [16, 17, 18, 19, 20, 21, 22, 23];
/// Rows looked at for each id of a push. It holds the expired rows to about one in as many.
const SWEPT_FOR_EACH_ID: usize = 8;
/// A stored row's share of its index, which is half to three quarters full.
const INDEX_BYTES: usize = 20;
/// Saved ids are looked up this many at a time.
const LOADED_TOGETHER: usize = 256;

/// The memory for one admitted id.
pub fn bytes_per_row(table: &Table) -> usize {
    let usage = table.retention.map_or(0, |_| size_of::<Usage>());
    let id_and_version = size_of::<u64>() + size_of::<u32>();
    table.row_len() * size_of::<f32>() + id_and_version + usage + INDEX_BYTES
}

pub struct SparseTable {
    spec: Table,
    shards: usize,
    stripes: [RwLock<Stripe>; STRIPES],
}

struct Stripe {
    admitted: RowStore,
    /// Ids that have not yet occurred often enough. Their rows are empty.
    waiting: RowStore,
}

impl SparseTable {
    /// The part of a table that one of `shards` shards holds.
    pub fn new(spec: &Table, shards: usize, version: u32) -> Self {
        let stripe = |slots| {
            RwLock::new(Stripe {
                admitted: RowStore::new(spec.row_len(), spec.retention.is_some(), slots, version),
                waiting: RowStore::new(0, true, slots, version),
            })
        };
        Self {
            spec: spec.clone(),
            shards,
            stripes: FIRST_SLOTS.map(stripe),
        }
    }

    fn clock(&self, steps: u32) -> Clock {
        let retention = self.spec.retention;
        let ttl = retention.map_or(0, |kept| kept.expire_after_steps);
        Clock { steps, ttl }
    }

    /// The weights after `steps` steps. It goes over all ids three times, so that the cache misses overlap.
    pub fn pull(&self, out: &mut [f32], ids: &[u64], steps: u32) {
        let (dim, now) = (self.spec.dim, self.clock(steps));
        let mut is_needed = [false; STRIPES];
        let mut probes = Vec::from_iter(ids.iter().map(|&id| {
            let stripe = stripe_of(id, self.shards);
            is_needed[stripe] = true;
            (stripe, Key::new(id), None)
        }));
        // In order, and a writer holds only one, so no two threads wait for each other.
        let stripes: [_; STRIPES] =
            array::from_fn(|at| is_needed[at].then(|| self.stripes[at].read()));
        let store = |stripe: usize| &stripes[stripe].as_ref().expect("it is locked").admitted;
        for &(stripe, key, _) in &probes {
            store(stripe).index().prefetch(key);
        }
        for (stripe, key, row) in &mut probes {
            *row = store(*stripe).index().get(*key);
            row.inspect(|&row| store(*stripe).prefetch(row, dim));
        }
        for ((stripe, key, row), out) in probes.into_iter().zip(out.chunks_exact_mut(dim)) {
            match row.filter(|&row| !now.has_expired(store(stripe).usage(row))) {
                Some(row) => out.copy_from_slice(&store(stripe).values[row as usize][..dim]),
                None => self.spec.init.fill_row(key.id, out),
            }
        }
    }

    /// Makes the step that follows `steps` steps.
    pub fn apply(&self, update: Update, steps: u32, parts: &[RowGradients], budget: &Budget) {
        let (dim, now) = (self.spec.dim, self.clock(steps));
        let merged;
        let gradients = match parts {
            [only] if only.weight == 1.0 => *only,
            _ => {
                merged = GradientSum::new(parts, dim);
                merged.gradients()
            }
        };
        for (stripe, probes) in ByStripe::new(gradients.ids, self.shards).with(&self.stripes) {
            let stripe = &mut *stripe.write();
            find_all_to_change(&stripe.admitted, probes, self.spec.row_len());
            match self.spec.retention {
                None => stripe.admit_all(probes, &self.spec, budget),
                Some(_) => stripe.count_all(probes, &gradients, now, &self.spec, budget),
            }
            let rows = probes.iter().filter_map(|probe| {
                Some((
                    probe.row? as usize,
                    &gradients.values[probe.position as usize * dim..][..dim],
                ))
            });
            update.apply_rows(dim, &mut stripe.admitted.values, rows);
            if now.ttl > 0 {
                for store in [&mut stripe.admitted, &mut stripe.waiting] {
                    store.sweep(SWEPT_FOR_EACH_ID * probes.len(), now, budget);
                }
            }
        }
    }

    /// Stores the saved rows whose ids it `owns`, in place of any earlier ones. They are of version
    /// `from`, and `steps` steps have been applied by now. Rows without values are waiting ids.
    pub fn load(
        &self,
        saved: &Rows,
        owns: impl Fn(u64) -> bool,
        from: Version,
        steps: u32,
        budget: &Budget,
    ) {
        let now = self.clock(steps);
        let row_len = saved.values.len() / saved.ids.len().max(1);
        if row_len == 0 && self.spec.retention.is_none() {
            return;
        }
        let uncounted = Usage {
            count: self.spec.retention.map_or(1, |kept| kept.admit_after),
            step: steps,
        };
        let load = |store: &mut RowStore, probes: &mut [Probe], first: usize| {
            find_all_to_change(store, probes, row_len);
            for probe in probes.iter().filter(|probe| owns(probe.key.id)) {
                let at = first + probe.position as usize;
                let usage = (saved.counts.get(at)).map_or(uncounted, |&[count, age]| Usage {
                    count: count.max(1),
                    step: from.steps.wrapping_sub(age),
                });
                if now.has_expired(usage) {
                    continue;
                }
                let found = probe.row.or_else(|| store.index().get(probe.key));
                let row = found.unwrap_or_else(|| store.add(probe.key, usage, budget));
                store.will_change(row, budget);
                store.set_usage(row, usage);
                store.values[row as usize]
                    .copy_from_slice(&saved.values[at * row_len..][..row_len]);
            }
        };
        for (number, ids) in saved.ids.chunks(LOADED_TOGETHER).enumerate() {
            for (stripe, probes) in ByStripe::new(ids, self.shards).with(&self.stripes) {
                let Stripe { admitted, waiting } = &mut *stripe.write();
                let store = if row_len == 0 { waiting } else { admitted };
                store.load_as(from.number, |store| {
                    load(store, probes, number * LOADED_TOGETHER)
                });
            }
        }
    }

    /// Forgets ids that were removed in this version. A later merge of deltas must name them again.
    pub fn load_removals(&self, ids: impl Iterator<Item = u64>, version: u32, budget: &Budget) {
        for id in ids {
            let key = Key::new(id);
            let Stripe { admitted, waiting } =
                &mut *self.stripes[stripe_of(id, self.shards)].write();
            let is_waiting = waiting.index().get(key).is_some();
            let store = if is_waiting { waiting } else { admitted };
            store.load_as(version, |store| match store.index().get(key) {
                Some(row) => store.remove(row, budget),
                None => store.record_removal(id, budget),
            });
        }
    }

    fn for_each_store(&self, mut visit: impl FnMut(&mut RowStore)) {
        for stripe in &self.stripes {
            let stripe = &mut *stripe.write();
            visit(&mut stripe.admitted);
            visit(&mut stripe.waiting);
        }
    }

    pub fn resume(&self, base: u32, version: u32) {
        self.for_each_store(|store| store.resume(base, version));
    }

    pub fn add_to(&self, status: &mut TableStatus) {
        for stripe in &self.stripes {
            let stripe = stripe.read();
            stripe.admitted.add_to(status);
            stripe.waiting.add_to(status);
        }
    }

    pub fn start_snapshot(
        &self,
        save: &Save,
        ranges: &[VersionRange],
        steps: u32,
        budget: &Budget,
    ) {
        self.for_each_store(|store| store.start_snapshot(save, ranges, self.clock(steps), budget));
    }

    pub fn drop_snapshot(&self, budget: &Budget) {
        self.for_each_store(|store| store.drop_snapshot(budget));
    }

    /// Moves what one pass of the snapshot saves of one stripe, until that fills `room` bytes.
    pub fn drain(
        &self,
        pass: usize,
        stripe: usize,
        [rows, waiting_ids, removed]: &mut [Rows; 3],
        room: &mut usize,
        budget: &Budget,
    ) {
        let Stripe { admitted, waiting } = &mut *self.stripes[stripe].write();
        // Removals come first, since an id may have come back.
        let removed = removed.ids.to_mut();
        admitted.drain_removals(pass, removed, room);
        waiting.drain_removals(pass, removed, room);
        admitted.drain(pass, rows, removed, room, budget);
        waiting.drain(pass, waiting_ids, removed, room, budget);
    }
}

/// In passes, so that the cache misses overlap.
#[inline(always)]
fn find_all_to_change(store: &RowStore, probes: &mut [Probe], floats: usize) {
    for probe in probes.iter() {
        store.index().prefetch(probe.key);
    }
    for probe in probes {
        probe.row = store.index().get(probe.key);
        if let Some(row) = probe.row {
            store.prefetch(row, floats);
            store.prefetch_version(row);
        }
    }
}

impl Stripe {
    fn admit(&mut self, key: Key, usage: Usage, spec: &Table, budget: &Budget) -> u32 {
        let row = self.admitted.add(key, usage, budget);
        spec.fill_new_row(key.id, &mut self.admitted.values[row as usize]);
        row
    }

    /// Gives every probe a row that may be changed.
    fn admit_all(&mut self, probes: &mut [Probe], spec: &Table, budget: &Budget) {
        for probe in probes {
            // The second look is for a push that names a new id twice.
            let found = probe.row.or_else(|| self.admitted.index().get(probe.key));
            let row =
                found.unwrap_or_else(|| self.admit(probe.key, Usage::default(), spec, budget));
            self.admitted.will_change(row, budget);
            probe.row = Some(row);
        }
    }

    /// Adds the counts, and leaves a row that may be changed in the probes of admitted ids.
    fn count_all(
        &mut self,
        probes: &mut [Probe],
        gradients: &RowGradients,
        now: Clock,
        spec: &Table,
        budget: &Budget,
    ) {
        let admit_after = spec.retention.map_or(1, |kept| kept.admit_after);
        let counted = |before: Option<Usage>, probe: &Probe| {
            let before = before.filter(|&usage| !now.has_expired(usage));
            Usage {
                count: before
                    .map_or(0, |usage| usage.count)
                    .saturating_add(gradients.count(probe.position as usize)),
                // In async mode a later step may have come first.
                step: before
                    .filter(|&usage| now.age(usage) < 0)
                    .map_or(now.steps.wrapping_add(1), |usage| usage.step),
            }
        };
        // Living rows are marked first, so that making room for the others evicts none of them.
        for probe in probes.iter_mut() {
            probe.row = probe
                .row
                .filter(|&row| !now.has_expired(self.admitted.usage(row)));
            match probe.row {
                Some(row) => {
                    self.admitted.will_change(row, budget);
                    self.admitted
                        .set_usage(row, counted(Some(self.admitted.usage(row)), probe));
                }
                None => self.waiting.index().prefetch(probe.key),
            }
        }
        for probe in probes.iter_mut().filter(|probe| probe.row.is_none()) {
            match self.admitted.index().get(probe.key) {
                Some(row) if now.has_expired(self.admitted.usage(row)) => {
                    self.admitted.remove(row, budget)
                }
                // The push names the id twice.
                Some(_) => continue,
                None => {}
            }
            let waited = self.waiting.index().get(probe.key);
            let usage = counted(waited.map(|row| self.waiting.usage(row)), probe);
            match (usage.count >= admit_after, waited) {
                (true, _) => {
                    if let Some(row) = waited {
                        self.waiting.remove(row, budget);
                    }
                    self.admitted.evict_if_full(now, budget);
                    probe.row = Some(self.admit(probe.key, usage, spec, budget));
                }
                (false, Some(row)) => {
                    self.waiting.will_change(row, budget);
                    self.waiting.set_usage(row, usage);
                }
                (false, None) => {
                    self.waiting.evict_if_full(now, budget);
                    self.waiting.add(probe.key, usage, budget);
                }
            }
        }
    }
}

#[inline(always)]
fn stripe_of(id: u64, shards: usize) -> usize {
    shard_of_hash(hash_of(id), shards * STRIPES) % STRIPES
}

/// One id of a request.
#[derive(Clone, Copy, Default)]
struct Probe {
    key: Key,
    position: u32,
    row: Option<u32>,
}

/// A request's ids, grouped so that each stripe is locked once.
struct ByStripe {
    probes: Vec<Probe>,
    sizes: [usize; STRIPES],
}

impl ByStripe {
    fn new(ids: &[u64], shards: usize) -> Self {
        let mut sizes = [0; STRIPES];
        for &id in ids {
            sizes[stripe_of(id, shards)] += 1;
        }
        let mut next = [0; STRIPES];
        for stripe in 1..STRIPES {
            next[stripe] = next[stripe - 1] + sizes[stripe - 1];
        }
        let mut probes = vec![Probe::default(); ids.len()];
        for (position, &id) in (0..).zip(ids) {
            let (key, stripe) = (Key::new(id), stripe_of(id, shards));
            probes[next[stripe]] = Probe {
                key,
                position,
                row: None,
            };
            next[stripe] += 1;
        }
        Self { probes, sizes }
    }

    /// Each stripe that has any of the ids, with them.
    fn with<'a, T>(
        &'a mut self,
        stripes: &'a [T],
    ) -> impl Iterator<Item = (&'a T, &'a mut [Probe])> {
        let mut rest = &mut self.probes[..];
        let groups = (self.sizes.iter()).filter_map(move |&size| rest.split_off_mut(..size));
        (stripes.iter().zip(groups)).filter(|(_, probes)| !probes.is_empty())
    }
}
