//! A map from 64-bit ids to rows. An id has a row from its admission until it expires or is evicted.
//!
//! Expiry is decided by comparing steps whenever a row is met. Sweeping only takes the memory back,
//! so no result depends on when it happens, or on how the ids are sharded.

use parking_lot::RwLock;

use super::budget::Budget;
use super::index::Key;
use super::merge::{Merged, RowGradients};
use super::shelf::{Moment, Seen, Shelf};
use super::snapshot::Rows;
use crate::model::Table;
use crate::optim::Update;

const STRIPES: usize = 8;
/// Indexes of different first sizes grow at different moments, so memory and pauses are spread out.
const FIRST_SLOTS: [usize; STRIPES] = [16, 17, 18, 19, 20, 21, 22, 23];
/// Rows looked at for each id of a push. It holds the expired rows to about one in as many.
const SWEPT_FOR_EACH_ID: usize = 8;
/// A stored row's share of its index, which is half to three quarters full.
const INDEX_BYTES: usize = 20;

/// The memory for one admitted id.
pub fn bytes_per_row(table: &Table) -> usize {
    let seen = table.retention.map_or(0, |_| size_of::<Seen>());
    table.row_len() * size_of::<f32>() + size_of::<u64>() + seen + INDEX_BYTES
}

pub struct SparseTable {
    spec: Table,
    stripes: [RwLock<Stripe>; STRIPES],
}

struct Stripe {
    admitted: Shelf,
    /// Ids that have not yet occurred often enough. Their rows are empty.
    waiting: Shelf,
}

impl SparseTable {
    pub fn new(spec: &Table) -> Self {
        let stripe = |slots| {
            RwLock::new(Stripe {
                admitted: Shelf::new(spec.row_len(), spec.retention.is_some(), slots),
                waiting: Shelf::new(0, true, slots),
            })
        };
        Self {
            spec: spec.clone(),
            stripes: FIRST_SLOTS.map(stripe),
        }
    }

    fn moment(&self, steps: u32) -> Moment {
        Moment {
            steps,
            lifetime: self
                .spec
                .retention
                .map_or(0, |kept| kept.expire_after_steps),
        }
    }

    /// The weights after `steps` steps.
    pub fn pull(&self, ids: &[u64], steps: u32) -> Vec<f32> {
        let (dim, now) = (self.spec.dim, self.moment(steps));
        let mut weights = vec![0.0; ids.len() * dim];
        for (stripe, probes) in self.stripes.iter().zip(ByStripe::new(ids).groups()) {
            if probes.is_empty() {
                continue;
            }
            let shelf = &stripe.read().admitted;
            find_all(shelf, probes, dim);
            for probe in probes {
                let out = &mut weights[probe.position as usize * dim..][..dim];
                match probe.row.filter(|&row| !now.has_expired(shelf.seen(row))) {
                    Some(row) => out.copy_from_slice(&shelf.values[row as usize][..dim]),
                    None => self.spec.init.fill_row(probe.key.id, out),
                }
            }
        }
        weights
    }

    /// Makes the step that follows `steps` steps.
    pub fn apply(&self, update: Update, steps: u32, parts: &[RowGradients], budget: &Budget) {
        let (dim, now) = (self.spec.dim, self.moment(steps));
        let merged;
        let gradients = match parts {
            [only] if only.weight == 1.0 => *only,
            _ => {
                merged = Merged::new(parts, dim);
                merged.gradients()
            }
        };
        for (stripe, probes) in self
            .stripes
            .iter()
            .zip(ByStripe::new(gradients.ids).groups())
        {
            if probes.is_empty() {
                continue;
            }
            let stripe = &mut *stripe.write();
            find_all(&stripe.admitted, probes, self.spec.row_len());
            match self.spec.retention {
                None => stripe.admit_all(probes, &self.spec, budget),
                Some(kept) => stripe.count_all(
                    probes,
                    &gradients,
                    kept.admit_after,
                    now,
                    &self.spec,
                    budget,
                ),
            }
            let rows = probes.iter().filter_map(|probe| {
                Some((
                    probe.row? as usize,
                    &gradients.values[probe.position as usize * dim..][..dim],
                ))
            });
            update.apply_rows(dim, &mut stripe.admitted.values, rows);
            if now.lifetime > 0 {
                for shelf in [&mut stripe.admitted, &mut stripe.waiting] {
                    shelf.sweep(SWEPT_FOR_EACH_ID * probes.len(), now, budget);
                }
            }
        }
    }

    /// Stores the saved rows whose ids it `owns`, at a moment when `steps` steps have been applied.
    /// Rows without values are waiting ids.
    pub fn load(&self, saved: &Rows, owns: impl Fn(u64) -> bool, steps: u32, budget: &Budget) {
        let (now, row_len) = (
            self.moment(steps),
            saved.values.len() / saved.ids.len().max(1),
        );
        if row_len == 0 && self.spec.retention.is_none() {
            return;
        }
        let uncounted = [self.spec.retention.map_or(1, |kept| kept.admit_after), 0];
        let mut stripes = self.stripes.each_ref().map(RwLock::write);
        for (at, &id) in saved.ids.iter().enumerate().filter(|&(_, &id)| owns(id)) {
            let [count, age] = saved.sightings.get(at).copied().unwrap_or(uncounted);
            let seen = Seen {
                count: count.max(1),
                step: steps.wrapping_sub(age),
            };
            if now.has_expired(seen) {
                continue;
            }
            let (key, stripe) = locate(id);
            let Stripe { admitted, waiting } = &mut *stripes[stripe];
            let shelf = if row_len == 0 { waiting } else { admitted };
            let row = shelf
                .index()
                .get(key)
                .unwrap_or_else(|| shelf.add(key, seen, budget));
            shelf.values[row as usize].copy_from_slice(&saved.values[at * row_len..][..row_len]);
        }
    }

    pub fn set_frozen(&self, frozen: bool, budget: &Budget) {
        for stripe in &self.stripes {
            let stripe = &mut *stripe.write();
            stripe.admitted.set_frozen(frozen, budget);
            stripe.waiting.set_frozen(frozen, budget);
        }
    }

    /// Moves admitted and waiting ids, frozen after `steps` steps, until they fill `room` bytes.
    pub fn drain(
        &self,
        [admitted, waiting]: &mut [Rows; 2],
        room: &mut usize,
        steps: u32,
        budget: &Budget,
    ) {
        let left = self
            .stripes
            .iter()
            .map(|stripe| stripe.read().admitted.left_to_drain(*room));
        let floats = left.sum::<usize>() * self.spec.row_len();
        admitted
            .values
            .to_mut()
            .reserve_exact(floats.min(*room / size_of::<f32>() + self.spec.row_len()));
        for stripe in &self.stripes {
            let stripe = &mut *stripe.write();
            stripe
                .admitted
                .drain(admitted, room, self.moment(steps), budget);
            stripe
                .waiting
                .drain(waiting, room, self.moment(steps), budget);
        }
    }
}

/// In passes, so that the cache misses overlap.
#[inline(always)]
fn find_all(shelf: &Shelf, probes: &mut [Probe], floats: usize) {
    probes
        .iter()
        .for_each(|probe| shelf.index().prefetch(probe.key));
    for probe in probes {
        probe.row = shelf.index().get(probe.key);
        if let Some(row) = probe.row {
            shelf.prefetch(row, floats);
        }
    }
}

impl Stripe {
    fn admit(&mut self, key: Key, seen: Seen, spec: &Table, budget: &Budget) -> u32 {
        let row = self.admitted.add(key, seen, budget);
        spec.fill_new_row(key.id, &mut self.admitted.values[row as usize]);
        row
    }

    /// Gives every probe a row that may be changed.
    fn admit_all(&mut self, probes: &mut [Probe], spec: &Table, budget: &Budget) {
        for probe in probes {
            // The second look is for a push that names a new id twice.
            let found = probe.row.or_else(|| self.admitted.index().get(probe.key));
            let row = found.unwrap_or_else(|| self.admit(probe.key, Seen::default(), spec, budget));
            self.admitted.preserve(row, budget);
            probe.row = Some(row);
        }
    }

    /// Adds the sightings, and leaves a row that may be changed in the probes of admitted ids.
    fn count_all(
        &mut self,
        probes: &mut [Probe],
        gradients: &RowGradients,
        admit_after: u32,
        now: Moment,
        spec: &Table,
        budget: &Budget,
    ) {
        let sighted = |before: Option<Seen>, probe: &Probe| {
            let before = before.filter(|&seen| !now.has_expired(seen));
            Seen {
                count: before
                    .map_or(0, |seen| seen.count)
                    .saturating_add(gradients.count(probe.position as usize)),
                // In async mode a later step may have come first.
                step: before
                    .filter(|&seen| now.age(seen) < 0)
                    .map_or(now.steps.wrapping_add(1), |seen| seen.step),
            }
        };
        // Living rows are marked first, so that making room for the others evicts none of them.
        for probe in probes.iter_mut() {
            probe.row = probe
                .row
                .filter(|&row| !now.has_expired(self.admitted.seen(row)));
            match probe.row {
                Some(row) => {
                    self.admitted.preserve(row, budget);
                    self.admitted
                        .set_seen(row, sighted(Some(self.admitted.seen(row)), probe));
                }
                None => self.waiting.index().prefetch(probe.key),
            }
        }
        for probe in probes.iter_mut().filter(|probe| probe.row.is_none()) {
            match self.admitted.index().get(probe.key) {
                Some(row) if now.has_expired(self.admitted.seen(row)) => {
                    self.admitted.remove(row, budget)
                }
                // The push names the id twice.
                Some(_) => continue,
                None => {}
            }
            let waited = self.waiting.index().get(probe.key);
            let seen = sighted(waited.map(|row| self.waiting.seen(row)), probe);
            match (seen.count >= admit_after, waited) {
                (true, _) => {
                    if let Some(row) = waited {
                        self.waiting.remove(row, budget);
                    }
                    self.admitted.make_room(now, budget);
                    probe.row = Some(self.admit(probe.key, seen, spec, budget));
                }
                (false, Some(row)) => {
                    self.waiting.preserve(row, budget);
                    self.waiting.set_seen(row, seen);
                }
                (false, None) => {
                    self.waiting.make_room(now, budget);
                    self.waiting.add(probe.key, seen, budget);
                }
            }
        }
    }
}

/// An id's key and stripe.
#[inline(always)]
fn locate(id: u64) -> (Key, usize) {
    let (key, bits) = Key::with_spare_bits(id);
    (key, bits as usize % STRIPES)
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
    fn new(ids: &[u64]) -> Self {
        let mut sizes = [0; STRIPES];
        for &id in ids {
            sizes[locate(id).1] += 1;
        }
        let mut next = [0; STRIPES];
        for stripe in 1..STRIPES {
            next[stripe] = next[stripe - 1] + sizes[stripe - 1];
        }
        let mut probes = vec![Probe::default(); ids.len()];
        for (position, &id) in (0..).zip(ids) {
            let (key, stripe) = locate(id);
            probes[next[stripe]] = Probe {
                key,
                position,
                row: None,
            };
            next[stripe] += 1;
        }
        Self { probes, sizes }
    }

    fn groups(&mut self) -> impl Iterator<Item = &mut [Probe]> {
        let mut rest = &mut self.probes[..];
        self.sizes
            .iter()
            .filter_map(move |&size| rest.split_off_mut(..size))
    }
}
