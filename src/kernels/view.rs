//! Matrices that are read in place from any regular arrangement of values.
//!
//! A row or column number stands for up to four nested counters, each with a stride. So a transpose
//! is a view, and so are all the overlapping patches of a batch of images or volumes.

use std::ops::Range;

use ndarray::{ArrayView2, Axis as Side};

const LEVELS: usize = 4;

/// The length and stride of each counter, the slowest first.
#[derive(Clone, Copy, Debug)]
pub struct Axis([(usize, isize); LEVELS]);

impl Axis {
    /// Joins counters that continue each other, which makes the runs longer.
    pub fn nested(counters: [(usize, isize); LEVELS]) -> Self {
        let (mut joined, mut used) = ([(1, 0); LEVELS], 0);
        for (len, stride) in counters.into_iter().rev().filter(|(len, _)| *len != 1) {
            match joined.get_mut(LEVELS - used) {
                Some(inner) if inner.0 as isize * inner.1 == stride => inner.0 *= len,
                _ => {
                    used += 1;
                    joined[LEVELS - used] = (len, stride);
                }
            }
        }
        Self(joined)
    }

    pub fn plain(len: usize, stride: usize) -> Self {
        Self([(1, 0), (1, 0), (1, 0), (len, stride as isize)])
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(len, _)| len).product()
    }

    /// Of the fastest counter.
    pub(super) fn stride(&self) -> isize {
        self.0[LEVELS - 1].1
    }

    /// Whether it has one counter.
    pub(super) fn is_plain(&self) -> bool {
        self.0[LEVELS - 1].0 == self.len()
    }

    pub(super) fn is_contiguous(&self) -> bool {
        let (len, stride) = self.0[LEVELS - 1];
        self.is_plain() && (stride == 1 || len == 1)
    }

    /// Whether runs of `width` values at all of its places are apart.
    pub(super) fn is_disjoint(&self, width: usize) -> bool {
        let mut counters = self.0.iter().rev().filter(|(len, _)| *len > 1);
        let widen = |span: isize, &(len, stride): &(usize, isize)| {
            (stride >= span).then(|| span + stride * (len as isize - 1))
        };
        counters.try_fold(width as isize, widen).is_some()
    }

    /// The lowest and the highest offset.
    fn bounds(&self) -> (isize, isize) {
        let ends = self.0.map(|(len, stride)| stride * (len as isize - 1));
        (
            ends.iter().map(|end| end.min(&0)).sum(),
            ends.iter().map(|end| end.max(&0)).sum(),
        )
    }

    /// Replaces `out` by the offsets of these places.
    #[inline(always)]
    pub(super) fn offsets(&self, places: Range<usize>, out: &mut Vec<isize>) {
        out.clear();
        let [outer @ .., (len, stride)] = self.0;
        let (mut run, mut first) = (places.start / len, places.start % len);
        while out.len() < places.len() {
            let (mut rest, mut start) = (run, 0);
            for (len, stride) in outer.into_iter().rev() {
                start += (rest % len) as isize * stride;
                rest /= len;
            }
            let end = len.min(first + places.len() - out.len());
            out.extend((first..end).map(|at| start + at as isize * stride));
            (run, first) = (run + 1, 0);
        }
    }
}

/// Whether every place of a matrix lies among `len` values.
pub(super) fn is_inside(len: usize, origin: usize, rows: &Axis, columns: &Axis) -> bool {
    let (rows, columns) = (rows.bounds(), columns.bounds());
    origin as isize + rows.0 + columns.0 >= 0 && origin as isize + rows.1 + columns.1 < len as isize
}

/// Element (r, c) is `values[origin + offset of r + offset of c]`, which always exists.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(super) values: &'a [f32],
    pub(super) origin: usize,
    pub(super) rows: Axis,
    pub(super) columns: Axis,
}

impl<'a> View<'a> {
    pub fn new(values: &'a [f32], origin: usize, rows: Axis, columns: Axis) -> Self {
        let is_empty = rows.len() == 0 || columns.len() == 0;
        assert!(
            is_empty || is_inside(values.len(), origin, &rows, &columns),
            "a view stays inside its values"
        );
        Self {
            values,
            origin,
            rows,
            columns,
        }
    }

    /// An element of a view whose axes are plain.
    pub(super) fn plain_at(&self, row: usize, column: usize) -> f32 {
        let offset = |axis: &Axis, at: usize| axis.stride() * at as isize;
        let offset = offset(&self.rows, row) + offset(&self.columns, column);
        self.values[(self.origin as isize + offset) as usize]
    }

    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            ..self
        }
    }
}

impl<'a> From<ArrayView2<'a, f32>> for View<'a> {
    fn from(matrix: ArrayView2<'a, f32>) -> Self {
        let axis = |side| {
            Axis::plain(
                matrix.len_of(Side(side)),
                matrix.stride_of(Side(side)) as usize,
            )
        };
        let values = matrix
            .to_slice_memory_order()
            .expect("a matrix has no gaps");
        Self::new(values, 0, axis(0), axis(1))
    }
}
