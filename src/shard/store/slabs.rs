//! Numbered rows of equal width, in slabs, so that growing never copies a table.

use std::ops::{Index, IndexMut};

/// The most bytes in a slab, unless one row is wider.
const SLAB_BYTES: usize = 64 << 10;

pub struct Slabs<T> {
    width: usize,
    /// A slab has `1 << shift` rows.
    shift: u32,
    slabs: Vec<Vec<T>>,
    len: usize,
}

impl<T: Copy + Default> Slabs<T> {
    pub fn new(width: usize) -> Self {
        let rows = SLAB_BYTES.checked_div(width * size_of::<T>());
        Self {
            width,
            shift: rows.map_or(31, |rows| rows.max(1).ilog2()),
            slabs: Vec::new(),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn row_bytes(&self) -> usize {
        self.width * size_of::<T>()
    }

    pub fn push(&mut self) {
        let slab = self.len >> self.shift;
        if slab == self.slabs.len() {
            // The first slab grows with its rows, so that a small table stays small.
            let capacity = if slab == 0 {
                0
            } else {
                self.width << self.shift
            };
            self.slabs.push(Vec::with_capacity(capacity));
        }
        let slab = &mut self.slabs[slab];
        slab.resize(slab.len() + self.width, T::default());
        self.len += 1;
    }
}

impl<T> Index<usize> for Slabs<T> {
    type Output = [T];

    #[inline(always)]
    fn index(&self, row: usize) -> &[T] {
        let start = (row & ((1 << self.shift) - 1)) * self.width;
        &self.slabs[row >> self.shift][start..start + self.width]
    }
}

impl<T> IndexMut<usize> for Slabs<T> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        let start = (row & ((1 << self.shift) - 1)) * self.width;
        &mut self.slabs[row >> self.shift][start..start + self.width]
    }
}
