//! Ids with their rows, counts and versions, copied on write while a snapshot needs them.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::budget::Budget;
use super::changes::{FREE, Pass, Removals, Saved};
use super::index::{Index, Key};
use super::slabs::Slabs;
use super::snapshot::Rows;
use crate::distributed::protocol::{Save, TableStatus, VersionRange};
use crate::kernels;

/// A full store evicts one row in this many, so that the search pays for many insertions.
const EVICTED_ONE_IN: usize = 16;
const EVICTION_SAMPLE: usize = 1024;
/// A store this small grows whatever the budget says.
const MIN_ROWS_TO_EVICT: usize = 64;
/// A copy's entry in its map, which may be half empty.
const COPY_OVERHEAD_BYTES: usize = 2 * size_of::<(u32, RowCopy)>();
const CACHE_LINE_FLOATS: usize = 16;

/// How often an id has occurred, and in which step last.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Zero marks a free row.
    pub count: u32,
    pub step: u32,
}

/// The time by which a table's ids age. Steps are counted from the store's start, and wrap.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    /// The steps applied so far.
    pub steps: u32,
    /// The steps that an id is kept after its last use. 0: ids never expire.
    pub ttl: u32,
}

impl Clock {
    /// Negative for an id of a step that is still being applied.
    #[inline(always)]
    pub fn age(self, usage: Usage) -> i32 {
        self.steps.wrapping_sub(usage.step).cast_signed()
    }

    #[inline(always)]
    pub fn has_expired(self, usage: Usage) -> bool {
        self.ttl > 0 && i64::from(self.age(usage)) >= i64::from(self.ttl)
    }
}

/// A row as the snapshot needs it.
struct RowCopy {
    id: u64,
    version: u32,
    usage: Usage,
    values: Box<[f32]>,
}

pub struct RowStore {
    index: Index,
    /// A free row holds the number of the next free row here.
    ids: Slabs<u64>,
    /// Without it, no row expires or is evicted.
    usage: Option<Slabs<[u32; 2]>>,
    /// In which each row last changed.
    versions: Slabs<u32>,
    /// Call [`Self::will_change`] before changing a row.
    pub values: Slabs<f32>,
    /// It means something only while there are more rows than ids.
    first_free: u32,
    /// Where the search for expired rows goes on.
    swept: usize,
    /// The version that changes get.
    version: u32,
    /// The rows that have it.
    changed: usize,
    removals: Removals,
    /// Those of the snapshot, if there is one.
    passes: Vec<Pass>,
    /// The rows that have changed before their pass has read them, as they were.
    copies: HashMap<u32, RowCopy>,
}

impl RowStore {
    pub fn new(row_len: usize, counts: bool, first_slots: usize, version: u32) -> Self {
        Self {
            index: Index::new(first_slots),
            ids: Slabs::new(1),
            usage: counts.then(|| Slabs::new(1)),
            versions: Slabs::new(1),
            values: Slabs::new(row_len),
            first_free: 0,
            swept: 0,
            version,
            changed: 0,
            removals: Removals::new(version),
            passes: Vec::new(),
            copies: HashMap::default(),
        }
    }

    #[inline(always)]
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Starts to fetch the row's first `floats`.
    #[inline(always)]
    pub fn prefetch(&self, row: u32, floats: usize) {
        for line in self.values[row as usize][..floats].chunks(CACHE_LINE_FLOATS) {
            kernels::prefetch(&line[0]);
        }
        if let Some(usage) = &self.usage {
            kernels::prefetch(&usage[row as usize][0]);
        }
    }

    #[inline(always)]
    pub fn prefetch_version(&self, row: u32) {
        kernels::prefetch(&self.versions[row as usize][0]);
    }

    #[inline(always)]
    pub fn usage(&self, row: u32) -> Usage {
        let [count, step] = self
            .usage
            .as_ref()
            .map_or([1, 0], |usage| usage[row as usize][0]);
        Usage { count, step }
    }

    /// Call [`Self::will_change`] first.
    #[inline(always)]
    pub fn set_usage(&mut self, row: u32, value: Usage) {
        if let Some(usage) = &mut self.usage {
            usage[row as usize][0] = [value.count, value.step];
        }
    }

    /// Gives an absent id a row, whose values the caller must set.
    pub fn add(&mut self, key: Key, usage: Usage, budget: &Budget) -> u32 {
        let row = if self.has_free_row() {
            let row = self.first_free;
            self.first_free = self.ids[row as usize][0] as u32;
            row
        } else {
            budget.add_row(self.growth());
            self.ids.push(&budget.allocator);
            self.versions.push(&budget.allocator);
            self.values.push(&budget.allocator);
            self.usage
                .iter_mut()
                .for_each(|usage| usage.push(&budget.allocator));
            u32::try_from(self.ids.len()).expect("a stripe has fewer than 2^32 rows") - 1
        };
        self.will_change(row, budget);
        self.index.insert(key, row);
        self.ids[row as usize][0] = key.id;
        self.set_usage(row, usage);
        row
    }

    fn has_free_row(&self) -> bool {
        self.index.len() < self.ids.len()
    }

    /// As it is saved.
    fn row_bytes(&self) -> usize {
        self.ids.row_bytes()
            + self.values.row_bytes()
            + self.usage.as_ref().map_or(0, Slabs::row_bytes)
    }

    fn growth(&self) -> usize {
        self.row_bytes() + self.versions.row_bytes() + self.index.growth()
    }

    pub fn remove(&mut self, row: u32, budget: &Budget) {
        self.will_change(row, budget);
        self.versions[row as usize][0] = FREE;
        self.changed = self.changed.saturating_sub(1);
        let id = std::mem::replace(&mut self.ids[row as usize][0], self.first_free.into());
        self.index.remove(Key::new(id));
        self.set_usage(row, Usage::default());
        self.first_free = row;
        self.record_removal(id, budget);
    }

    pub fn record_removal(&mut self, id: u64, budget: &Budget) {
        self.removals.add(id, self.version, budget);
    }

    /// Looks at the next `rows` rows, and frees those that have expired.
    pub fn sweep(&mut self, rows: usize, now: Clock, budget: &Budget) {
        for _ in 0..rows.min(self.ids.len()) {
            self.swept = if self.swept + 1 < self.ids.len() {
                self.swept + 1
            } else {
                0
            };
            let usage = self.usage(self.swept as u32);
            if usage.count > 0 && now.has_expired(usage) {
                self.remove(self.swept as u32, budget);
            }
        }
    }

    /// If one more row would pass the budget, frees the rarest rows: among equals the oldest, and
    /// none of a step that is being applied.
    pub fn evict_if_full(&mut self, now: Clock, budget: &Budget) {
        let rows = self.ids.len();
        let may_evict = self.usage.is_some() && rows >= MIN_ROWS_TO_EVICT;
        if !may_evict || self.has_free_row() || !budget.must_evict_for(self.growth()) {
            return;
        }
        let priority = |usage: Usage| {
            let count = if now.has_expired(usage) {
                0
            } else {
                usage.count
            };
            (now.age(usage) >= 0).then_some((count, Reverse(now.age(usage))))
        };
        let sample = (0..rows as u32).step_by(rows.div_ceil(EVICTION_SAMPLE));
        let mut sample: Vec<_> = sample.filter_map(|row| priority(self.usage(row))).collect();
        if sample.is_empty() {
            return;
        }
        let rank = sample.len() / EVICTED_ONE_IN;
        let threshold = *sample.select_nth_unstable(rank).1;
        let mut ties = rows / EVICTED_ONE_IN;
        for row in 0..rows as u32 {
            match priority(self.usage(row)) {
                Some(priority) if priority < threshold => {}
                Some(priority) if priority == threshold && ties > 0 => ties -= 1,
                _ => continue,
            }
            self.remove(row, budget);
        }
    }

    /// Gives the row the current version, and first copies it if the snapshot still needs it.
    #[inline(always)]
    pub fn will_change(&mut self, row: u32, budget: &Budget) {
        let version = std::mem::replace(&mut self.versions[row as usize][0], self.version);
        if version != self.version {
            self.changed += 1;
            if !self.passes.is_empty() {
                self.copy_if_needed(row, version, budget);
            }
        }
    }

    fn copy_bytes(&self) -> usize {
        self.values.row_bytes() + COPY_OVERHEAD_BYTES
    }

    fn copy_if_needed(&mut self, row: u32, version: u32, budget: &Budget) {
        let usage = self.usage(row);
        let needs_it = |pass: &Pass| {
            pass.rows.contains(&(row as usize)) && pass.saves(version, || usage) != Saved::Nothing
        };
        if self.passes.iter().any(needs_it) {
            budget.add_copy(self.copy_bytes());
            let copy = RowCopy {
                id: self.ids[row as usize][0],
                version,
                usage,
                values: self.values[row as usize].into(),
            };
            self.copies.insert(row, copy);
        }
    }

    /// Before any row is loaded from a chain with this base.
    pub fn resume(&mut self, base: u32, version: u32) {
        (self.removals, self.version) = (Removals::new(base), version);
    }

    /// What `load` changes counts as changed in that earlier version.
    pub fn load_as(&mut self, version: u32, load: impl FnOnce(&mut Self)) {
        let current = std::mem::replace(&mut self.version, version);
        load(self);
        (self.version, self.changed) = (current, 0);
    }

    pub fn add_to(&self, status: &mut TableStatus) {
        status.bytes += (self.index.len() * self.row_bytes()) as u64;
        status.changed_bytes += (self.changed * self.row_bytes()) as u64;
        status.removals_since = status.removals_since.max(self.removals.known_since);
    }

    /// With a pass for each of `ranges`. Later changes belong to the version after the snapshot's.
    pub fn start_snapshot(
        &mut self,
        save: &Save,
        ranges: &[VersionRange],
        now: Clock,
        budget: &Budget,
    ) {
        self.drop_snapshot(budget);
        self.removals.forget_until(save.base, budget);
        let pass = |&range| Pass::new(range, now, self.ids.len(), &self.removals);
        self.passes = ranges.iter().map(pass).collect();
        (self.version, self.changed) = (save.version + 1, 0);
    }

    pub fn drop_snapshot(&mut self, budget: &Budget) {
        self.passes.clear();
        budget.remove_copy(std::mem::take(&mut self.copies).len() * self.copy_bytes());
    }

    /// Moves the pass's removals to `out` until they fill `room` bytes, and lowers it by as much.
    pub fn drain_removals(&mut self, pass: usize, out: &mut Vec<u64>, room: &mut usize) {
        while *room > 0
            && let Some(place) = self.passes[pass].removals.next()
        {
            out.push(self.removals.id(place));
            *room = room.saturating_sub(size_of::<u64>());
        }
    }

    /// The same for its rows. The ids of those that have expired go to `removed`.
    pub fn drain(
        &mut self,
        number: usize,
        out: &mut Rows,
        removed: &mut Vec<u64>,
        room: &mut usize,
        budget: &Budget,
    ) {
        let (ids, values, counts) = (out.ids.to_mut(), out.values.to_mut(), out.counts.to_mut());
        let (pass, row_bytes) = (&self.passes[number], self.row_bytes());
        let mut unread = pass.rows.clone();
        if pass.is_base() {
            let rows = unread.len().min(room.div_ceil(row_bytes));
            values.reserve_exact(rows * self.values.row_bytes() / size_of::<f32>());
        }
        while *room > 0
            && let Some(row) = unread.next()
        {
            let (version, key) = (self.versions[row][0], row as u32);
            let may_have_copy = version == self.version || version == FREE;
            let copy = may_have_copy.then(|| self.copies.get(&key)).flatten();
            let usage = || copy.map_or_else(|| self.usage(key), |copy| copy.usage);
            let id = || copy.map_or_else(|| self.ids[row][0], |copy| copy.id);
            match pass.saves(copy.map_or(version, |copy| copy.version), usage) {
                Saved::Nothing => continue,
                Saved::Removal => {
                    removed.push(id());
                    *room = room.saturating_sub(size_of::<u64>());
                }
                Saved::Row => {
                    ids.push(id());
                    values.extend_from_slice(copy.map_or(&self.values[row], |copy| &copy.values));
                    counts.extend(self.usage.as_ref().map(|_| pass.seen(usage())));
                    *room = room.saturating_sub(row_bytes);
                }
            }
            // No row is saved by two passes.
            if copy.is_some() {
                self.copies.remove(&key);
                budget.remove_copy(self.copy_bytes());
            }
        }
        self.passes[number].rows = unread;
        if self.copies.len() < self.copies.capacity() / 4 {
            self.copies.shrink_to_fit();
        }
    }
}
