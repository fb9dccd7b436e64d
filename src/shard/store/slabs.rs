//! Numbered rows of equal width, in slabs, so that growing never copies a table.

/// The most floats in a slab, unless one row is wider.
const SLAB_LEN: usize = 16 * 1024;

pub struct Slabs {
    width: usize,
    /// A slab has `1 << shift` rows.
    shift: u32,
    slabs: Vec<Vec<f32>>,
}

impl Slabs {
    pub fn new(width: usize) -> Self {
        Self {
            width,
            shift: (SLAB_LEN / width).max(1).ilog2(),
            slabs: Vec::new(),
        }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Adds a row of zeros.
    pub fn push(&mut self) -> &mut [f32] {
        let full = self.width << self.shift;
        match self.slabs.last() {
            // The first slab grows with its rows, so that a small table stays small.
            None => self.slabs.push(Vec::new()),
            Some(last) if last.len() == full => self.slabs.push(Vec::with_capacity(full)),
            Some(_) => {}
        }
        let slab = self.slabs.last_mut().expect("a slab was just ensured");
        let start = slab.len();
        slab.resize(start + self.width, 0.0);
        &mut slab[start..]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        let (slab, start) = locate(row, self.shift, self.width);
        &self.slabs[slab][start..start + self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let (slab, start) = locate(row, self.shift, self.width);
        &mut self.slabs[slab][start..start + self.width]
    }

    /// Borrows many rows at once. Their numbers must rise strictly.
    pub fn rows_mut(
        &mut self,
        rows: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = &mut [f32]> {
        let (shift, width) = (self.shift, self.width);
        let mut slabs = self.slabs.iter_mut();
        let mut slabs_passed = 0;
        let mut rest: &mut [f32] = &mut [];
        let mut rest_start = 0;
        rows.map(move |row| {
            let (slab, start) = locate(row, shift, width);
            if slab >= slabs_passed {
                rest = slabs.nth(slab - slabs_passed).expect("the row exists");
                (slabs_passed, rest_start) = (slab + 1, 0);
            }
            let found;
            (found, rest) = std::mem::take(&mut rest)[start - rest_start..].split_at_mut(width);
            rest_start = start + width;
            found
        })
    }
}

/// A row's slab, and its first float there.
#[inline]
fn locate(row: usize, shift: u32, width: usize) -> (usize, usize) {
    (row >> shift, (row & ((1 << shift) - 1)) * width)
}
