//! Buffers that are used again and again, since clearing a new one costs as much as filling it.

use std::ops::{Deref, DerefMut, RangeInclusive};

use parking_lot::Mutex;

const LINE_BYTES: usize = 64;
const LINE_LEN: usize = LINE_BYTES / size_of::<f32>();

const RECYCLED_LENS: RangeInclusive<usize> = 16 << 10..=8 << 20;
const MAX_RECYCLED: usize = 4;

static RECYCLED: Mutex<Vec<Vec<f32>>> = Mutex::new(Vec::new());

/// `len` values that are left over from any earlier use.
pub fn recycled(len: usize) -> Vec<f32> {
    let found = {
        let mut all = RECYCLED.lock();
        all.iter()
            .rposition(|values| values.len() == len)
            .map(|at| all.remove(at))
    };
    found.unwrap_or_else(|| vec![0.0; len])
}

pub fn recycle(values: Vec<f32>) {
    if RECYCLED_LENS.contains(&values.len()) {
        let mut all = RECYCLED.lock();
        if all.len() == MAX_RECYCLED {
            all.remove(0);
        }
        all.push(values);
    }
}

/// Starts on a cache line, so that no vector straddles two.
#[derive(Debug, Default)]
pub struct AlignedVec {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl AlignedVec {
    /// Makes it `len` long. What it then holds is left over from any earlier use.
    pub fn fit(&mut self, len: usize) -> &mut [f32] {
        if self.start + len > self.values.len() {
            self.values = vec![0.0; len + LINE_LEN];
            self.start = self.values.as_ptr().align_offset(LINE_BYTES).min(LINE_LEN);
        }
        self.len = len;
        self
    }

    pub fn capacity(&self) -> usize {
        self.values.len() - self.start
    }
}

impl Deref for AlignedVec {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.len]
    }
}

impl DerefMut for AlignedVec {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..][..self.len]
    }
}
