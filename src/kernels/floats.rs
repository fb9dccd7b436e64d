//! A buffer that is used again and again.

use std::ops::{Deref, DerefMut};

const LINE_BYTES: usize = 64;
const LINE_LEN: usize = LINE_BYTES / size_of::<f32>();

/// Starts on a cache line, so that no vector straddles two.
#[derive(Debug, Default)]
pub struct Floats {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl Floats {
    /// Makes it `len` long. What it then holds is left over from any earlier use.
    pub fn fit(&mut self, len: usize) -> &mut [f32] {
        if self.start + len > self.values.len() {
            self.values = vec![0.0; len + LINE_LEN];
            self.start = self.values.as_ptr().align_offset(LINE_BYTES).min(LINE_LEN);
        }
        self.len = len;
        self
    }

    pub fn room(&self) -> usize {
        self.values.len() - self.start
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.len]
    }
}

impl DerefMut for Floats {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..][..self.len]
    }
}
