//! Ids with their rows and sightings, copied on write while a snapshot needs them.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::HashMap;

use super::budget::Budget;
use super::index::{Index, Key};
use super::slabs::Slabs;
use super::snapshot::Rows;
use crate::kernels;

/// A full shelf evicts one row in this many, so that the search pays for many insertions.
const EVICTED_ONE_IN: usize = 16;
const EVICTION_SAMPLE: usize = 1024;
/// A shelf this small grows whatever the budget says.
const MIN_ROWS_TO_EVICT: usize = 64;
/// A copy's entry in its map, which may be half empty.
const COPY_OVERHEAD_BYTES: usize = 2 * size_of::<(u32, Saved)>();
const FLOATS_IN_A_LINE: usize = 16;

/// How often an id has occurred, and in which step last.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    /// Zero marks a free row.
    pub count: u32,
    pub step: u32,
}

/// A moment in a table's life. Steps are counted from the store's start, and wrap.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    /// The steps applied so far.
    pub steps: u32,
    /// 0: ids never expire.
    pub lifetime: u32,
}

impl Moment {
    /// Negative for an id of a step that is still being applied.
    #[inline(always)]
    pub fn age(self, seen: Seen) -> i32 {
        self.steps.wrapping_sub(seen.step).cast_signed()
    }

    #[inline(always)]
    pub fn has_expired(self, seen: Seen) -> bool {
        self.lifetime > 0 && i64::from(self.age(seen)) >= i64::from(self.lifetime)
    }
}

/// A row as the snapshot needs it.
struct Saved {
    id: u64,
    seen: Seen,
    values: Box<[f32]>,
}

pub struct Shelf {
    index: Index,
    /// A free row holds the number of the next free row here.
    ids: Slabs<u64>,
    /// Without it, no row is ever removed.
    seen: Option<Slabs<[u32; 2]>>,
    /// Call [`Self::preserve`] before changing a row.
    pub values: Slabs<f32>,
    /// It means something only while there are more rows than ids.
    first_free: u32,
    /// Where the search for expired rows goes on.
    swept: usize,
    /// The rows that the snapshot has yet to read.
    frozen: Range<usize>,
    /// The frozen versions of those among them that have changed.
    copies: HashMap<u32, Saved>,
}

impl Shelf {
    pub fn new(row_len: usize, counts: bool, first_slots: usize) -> Self {
        Self {
            index: Index::new(first_slots),
            ids: Slabs::new(1),
            seen: counts.then(|| Slabs::new(1)),
            values: Slabs::new(row_len),
            first_free: 0,
            swept: 0,
            frozen: 0..0,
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
        for line in self.values[row as usize][..floats].chunks(FLOATS_IN_A_LINE) {
            kernels::prefetch(&line[0]);
        }
        if let Some(seen) = &self.seen {
            kernels::prefetch(&seen[row as usize][0]);
        }
    }

    #[inline(always)]
    pub fn seen(&self, row: u32) -> Seen {
        let [count, step] = self
            .seen
            .as_ref()
            .map_or([1, 0], |seen| seen[row as usize][0]);
        Seen { count, step }
    }

    /// Call [`Self::preserve`] first.
    #[inline(always)]
    pub fn set_seen(&mut self, row: u32, value: Seen) {
        if let Some(seen) = &mut self.seen {
            seen[row as usize][0] = [value.count, value.step];
        }
    }

    /// Gives an absent id a row, whose values the caller must set.
    pub fn add(&mut self, key: Key, seen: Seen, budget: &Budget) -> u32 {
        let row = if self.has_free_row() {
            let row = self.first_free;
            self.first_free = self.ids[row as usize][0] as u32;
            self.preserve(row, budget);
            row
        } else {
            budget.take(self.growth());
            self.ids.push(&budget.quarry);
            self.values.push(&budget.quarry);
            self.seen
                .iter_mut()
                .for_each(|seen| seen.push(&budget.quarry));
            u32::try_from(self.ids.len()).expect("a stripe has fewer than 2^32 rows") - 1
        };
        self.index.insert(key, row);
        self.ids[row as usize][0] = key.id;
        self.set_seen(row, seen);
        row
    }

    fn has_free_row(&self) -> bool {
        self.index.len() < self.ids.len()
    }

    /// Without the index.
    fn row_bytes(&self) -> usize {
        self.ids.row_bytes()
            + self.values.row_bytes()
            + self.seen.as_ref().map_or(0, Slabs::row_bytes)
    }

    fn growth(&self) -> usize {
        self.row_bytes() + self.index.growth()
    }

    pub fn remove(&mut self, row: u32, budget: &Budget) {
        self.preserve(row, budget);
        let id = std::mem::replace(&mut self.ids[row as usize][0], self.first_free.into());
        self.index.remove(Key::new(id));
        self.set_seen(row, Seen::default());
        self.first_free = row;
    }

    /// Looks at the next `rows` rows, and frees those that have expired.
    pub fn sweep(&mut self, rows: usize, now: Moment, budget: &Budget) {
        for _ in 0..rows.min(self.ids.len()) {
            self.swept = if self.swept + 1 < self.ids.len() {
                self.swept + 1
            } else {
                0
            };
            let seen = self.seen(self.swept as u32);
            if seen.count > 0 && now.has_expired(seen) {
                self.remove(self.swept as u32, budget);
            }
        }
    }

    /// If one more row would pass the budget, frees the rarest rows: among equals the oldest, and
    /// none of a step that is being applied.
    pub fn make_room(&mut self, now: Moment, budget: &Budget) {
        let rows = self.ids.len();
        let may_evict = self.seen.is_some() && rows >= MIN_ROWS_TO_EVICT;
        if !may_evict || self.has_free_row() || !budget.must_evict_for(self.growth()) {
            return;
        }
        let worth = |seen: Seen| {
            let count = if now.has_expired(seen) { 0 } else { seen.count };
            (now.age(seen) >= 0).then_some((count, Reverse(now.age(seen))))
        };
        let sample = (0..rows as u32).step_by(rows.div_ceil(EVICTION_SAMPLE));
        let mut sample: Vec<_> = sample.filter_map(|row| worth(self.seen(row))).collect();
        if sample.is_empty() {
            return;
        }
        let rank = sample.len() / EVICTED_ONE_IN;
        let bar = *sample.select_nth_unstable(rank).1;
        let mut ties = rows / EVICTED_ONE_IN;
        for row in 0..rows as u32 {
            match worth(self.seen(row)) {
                Some(worth) if worth < bar => {}
                Some(worth) if worth == bar && ties > 0 => ties -= 1,
                _ => continue,
            }
            self.remove(row, budget);
        }
    }

    /// Copies a row that is about to change, if the snapshot still needs it.
    #[inline(always)]
    pub fn preserve(&mut self, row: u32, budget: &Budget) {
        if self.frozen.contains(&(row as usize)) {
            self.copy(row, budget);
        }
    }

    fn copy_bytes(&self) -> usize {
        self.values.row_bytes() + COPY_OVERHEAD_BYTES
    }

    fn copy(&mut self, row: u32, budget: &Budget) {
        let (seen, bytes) = (self.seen(row), self.copy_bytes());
        self.copies.entry(row).or_insert_with(|| {
            budget.add_copy(bytes);
            Saved {
                id: self.ids[row as usize][0],
                seen,
                values: self.values[row as usize].into(),
            }
        });
    }

    pub fn set_frozen(&mut self, frozen: bool, budget: &Budget) {
        self.frozen = 0..if frozen { self.ids.len() } else { 0 };
        budget.remove_copy(std::mem::take(&mut self.copies).len() * self.copy_bytes());
    }

    /// The most rows that [`Self::drain`] would move.
    pub fn left_to_drain(&self, room: usize) -> usize {
        self.frozen.len().min(room.div_ceil(self.row_bytes()))
    }

    /// Moves the rows that were alive `then` to `out` until they fill `room` bytes, and lowers it by as much.
    pub fn drain(&mut self, out: &mut Rows, room: &mut usize, then: Moment, budget: &Budget) {
        let (ids, values, sightings) = (
            out.ids.to_mut(),
            out.values.to_mut(),
            out.sightings.to_mut(),
        );

        while *room > 0
            && let Some(row) = self.frozen.next()
        {
            let copy = self.copies.remove(&(row as u32));
            let (id, seen, floats) = match &copy {
                Some(copy) => {
                    budget.remove_copy(self.copy_bytes());
                    (copy.id, copy.seen, &*copy.values)
                }
                None => (self.ids[row][0], self.seen(row as u32), &self.values[row]),
            };
            if seen.count > 0 && !then.has_expired(seen) {
                ids.push(id);
                values.extend_from_slice(floats);
                if self.seen.is_some() {
                    sightings.push([seen.count, then.age(seen).max(0).cast_unsigned()]);
                }
                *room = room.saturating_sub(self.row_bytes());
            }
        }
        if self.copies.len() < self.copies.capacity() / 4 {
            self.copies.shrink_to_fit();
        }
    }
}
