//! Numbered rows of equal width, in slabs, so that growing never copies a table.

use std::ops::{Index, IndexMut};

use bytemuck::Pod;
use bytes::BytesMut;
use parking_lot::Mutex;

/// The most bytes in a slab, unless one row is wider.
const SLAB_BYTES: usize = 64 << 10;
const BLOCK_BYTES: usize = 32 << 20;
const CACHE_LINE_BYTES: usize = 64;

/// Cuts slabs from large blocks. The global allocator would waste an eighth or more on each.
#[derive(Default)]
pub struct SlabAllocator(Mutex<BytesMut>);

impl SlabAllocator {
    /// Empty, with room for `bytes`.
    fn allocate(&self, bytes: usize) -> BytesMut {
        let (mut block, bytes) = (self.0.lock(), bytes.next_multiple_of(CACHE_LINE_BYTES));
        if block.capacity() < bytes {
            let mut fresh = BytesMut::with_capacity(
                bytes.max(BLOCK_BYTES - CACHE_LINE_BYTES) + CACHE_LINE_BYTES,
            );
            *block = fresh.split_off(fresh.as_ptr().align_offset(CACHE_LINE_BYTES));
        }
        let rest = block.split_off(bytes);
        std::mem::replace(&mut block, rest)
    }
}

pub struct Slabs<T> {
    width: usize,
    /// A slab has `1 << shift` rows.
    shift: u32,
    /// It grows with its rows, so that a small table stays small.
    first: Vec<T>,
    later: Vec<BytesMut>,
    len: usize,
}

impl<T: Pod> Slabs<T> {
    pub fn new(width: usize) -> Self {
        let rows = SLAB_BYTES.checked_div(width * size_of::<T>());
        Self {
            width,
            shift: rows.map_or(31, |rows| rows.max(1).ilog2()),
            first: Vec::new(),
            later: Vec::new(),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn row_bytes(&self) -> usize {
        self.width * size_of::<T>()
    }

    pub fn push(&mut self, allocator: &SlabAllocator) {
        if self.len >> self.shift > self.later.len() {
            let bytes = self.row_bytes() << self.shift;
            let mut slab = allocator.allocate(bytes);
            slab.resize(bytes, 0);
            self.later.push(slab);
        } else if self.later.is_empty() {
            self.first
                .resize(self.first.len() + self.width, T::zeroed());
        }
        self.len += 1;
    }

    /// A row's slab among the later ones, and its first value there.
    #[inline(always)]
    fn locate(&self, row: usize) -> (Option<usize>, usize) {
        (
            (row >> self.shift).checked_sub(1),
            (row & ((1 << self.shift) - 1)) * self.width,
        )
    }
}

impl<T: Pod> Index<usize> for Slabs<T> {
    type Output = [T];

    #[inline(always)]
    fn index(&self, row: usize) -> &[T] {
        let (slab, start) = self.locate(row);
        let values = match slab {
            Some(slab) => bytemuck::cast_slice(&self.later[slab]),
            None => &self.first[..],
        };
        &values[start..start + self.width]
    }
}

impl<T: Pod> IndexMut<usize> for Slabs<T> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        let (slab, start) = self.locate(row);
        let values = match slab {
            Some(slab) => bytemuck::cast_slice_mut(&mut self.later[slab]),
            None => &mut self.first[..],
        };
        &mut values[start..start + self.width]
    }
}
