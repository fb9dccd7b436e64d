//! A map from ids to row numbers, by linear probing.
//!
//! Unlike a library's map, it can prefetch an id's slot, its slots take 12 bytes, and it grows by
//! half at a moment that its owner chooses.

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};

use foldhash::quality::FixedState;
use memmap2::MmapMut;

use crate::kernels;

/// The id's halves, and its row plus one. All zeros when empty.
type Slot = [u32; 3];

/// An id with its hash, which is unrelated to the one that chose its shard.
#[derive(Clone, Copy, Default)]
pub struct Key {
    pub id: u64,
    pub hash: u32,
}

impl Key {
    #[inline(always)]
    pub fn new(id: u64) -> Self {
        let hash = (FixedState::default().hash_one(id) >> 32) as u32;
        Self { id, hash }
    }
}

#[inline(always)]
fn id_in(slot: &Slot) -> u64 {
    u64::from(slot[0]) | u64::from(slot[1]) << 32
}

/// From this size on, slots have a mapping of their own. The allocator would keep every outgrown
/// array, since nothing of its size is asked for again.
const MIN_MAPPED_BYTES: usize = 16 << 10;

enum Slots {
    Small(Vec<Slot>),
    Mapped(MmapMut),
}

impl Slots {
    fn empty(count: usize) -> Self {
        let bytes = count * size_of::<Slot>();
        if bytes >= MIN_MAPPED_BYTES
            && let Ok(map) = MmapMut::map_anon(bytes)
        {
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            return Self::Mapped(map);
        }
        Self::Small(vec![[0; 3]; count])
    }
}

impl Deref for Slots {
    type Target = [Slot];

    #[inline(always)]
    fn deref(&self) -> &[Slot] {
        match self {
            Self::Small(slots) => slots,
            Self::Mapped(map) => bytemuck::cast_slice(map),
        }
    }
}

impl DerefMut for Slots {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Slot] {
        match self {
            Self::Small(slots) => slots,
            Self::Mapped(map) => bytemuck::cast_slice_mut(map),
        }
    }
}

pub struct Index {
    /// At most three quarters are taken.
    slots: Slots,
    len: usize,
}

impl Index {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: Slots::empty(slots),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn home(&self, key: Key) -> usize {
        ((u64::from(key.hash) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() {
            0
        } else {
            at + 1
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, key: Key) {
        kernels::prefetch(&self.slots[self.home(key)]);
    }

    /// The id's slot, or the empty one where it would go.
    #[inline(always)]
    fn place(&self, key: Key) -> usize {
        let mut at = self.home(key);
        while self.slots[at][2] != 0 && id_in(&self.slots[at]) != key.id {
            at = self.after(at);
        }
        at
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<u32> {
        self.slots[self.place(key)][2].checked_sub(1)
    }

    /// The bytes that the next [`Self::insert`] will add.
    pub fn growth(&self) -> usize {
        let is_full = 4 * (self.len + 1) > 3 * self.slots.len();
        if is_full {
            self.slots.len() / 2 * size_of::<Slot>()
        } else {
            0
        }
    }

    /// The id must be absent.
    pub fn insert(&mut self, key: Key, row: u32) {
        if self.growth() > 0 {
            let larger = Slots::empty(self.slots.len() + self.slots.len() / 2);
            for &slot in std::mem::replace(&mut self.slots, larger).iter() {
                if slot[2] != 0 {
                    let at = self.place(Key::new(id_in(&slot)));
                    self.slots[at] = slot;
                }
            }
        }
        let at = self.place(key);
        self.slots[at] = [key.id as u32, (key.id >> 32) as u32, row + 1];
        self.len += 1;
    }

    /// The id must be present. Later ids move into the gap, so no tombstones pile up.
    pub fn remove(&mut self, key: Key) {
        let mut gap = self.place(key);
        let mut at = self.after(gap);
        while self.slots[at][2] != 0 {
            let home = self.home(Key::new(id_in(&self.slots[at])));
            // Going back from `at`, and round the end, the gap must come no later than its home.
            if at.wrapping_sub(gap) <= at.wrapping_sub(home) {
                self.slots[gap] = self.slots[at];
                gap = at;
            }
            at = self.after(at);
        }
        self.slots[gap] = [0; 3];
        self.len -= 1;
    }
}
