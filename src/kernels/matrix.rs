//! Matrix products: how one is cut into pieces for the caches and the threads.

use std::cell::RefCell;
use std::ops::Range;

use super::bf16::Precision;
use super::buffer::AlignedVec;
use super::sparse;
use super::threads::{parallel_for, threads_for};
use super::tile::{self, Piece};
use super::vector::add_scaled;
use super::view::{Axis, View, is_inside};

/// The terms that are added in one go, so that a few rows of them stay in the L1 cache.
const MAX_DEPTH: usize = 384;
/// The same where each term of the left side takes a cache line of its own.
const MAX_STRIDED_DEPTH: usize = 128;
/// The values of the right side that are packed at once, so that they stay in the L2 cache.
const MAX_PACKED: usize = 48 << 10;
const MAX_PIECE_ROWS: usize = 1536;
/// Multiples of the tiles on every CPU.
const ROW_GRAIN: usize = 12;
const COLUMN_GRAIN: usize = 32;
/// A product with few outputs and long sums has too few pieces, so each sum is cut into parts.
const MAX_OUTPUTS_TO_CUT: usize = 64 << 10;
const MIN_PART_DEPTH: usize = 1024;
const MAX_PARTS: usize = 16;
/// Multiply-adds that take about as long as reading or writing one value.
pub(super) const TERMS_PER_VALUE: usize = 16;

/// What a product does to each row while it is still in registers.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    /// Values are clamped between zero and this. NaN stays NaN.
    pub ceiling: Option<f32>,
}

impl Epilogue<'_> {
    pub(super) fn is_none(&self) -> bool {
        self.bias.is_none() && self.ceiling.is_none()
    }
}

thread_local! {
    static PARTS: RefCell<AlignedVec> = RefCell::default();
}

/// Writes `left × right` to `out`, row after row. Each sum has one order on any number of threads.
pub fn matmul<'a>(
    out: &mut [f32],
    left: impl Into<View<'a>>,
    right: impl Into<View<'a>>,
    epilogue: Epilogue,
    precision: Precision,
) {
    let (left, right) = (left.into(), right.into());
    let (rows, depth, columns) = (left.rows.len(), left.columns.len(), right.columns.len());
    assert_eq!(out.len(), rows * columns, "the output fits the product");
    if let Some(side) = sparse::side(&left, &right, epilogue, precision) {
        return sparse::matmul(out, left, right, epilogue, side);
    }
    let out_rows = Axis::plain(rows, columns);
    let parts = (depth / MIN_PART_DEPTH).min(MAX_PARTS);
    if parts < 2 || out.len() > MAX_OUTPUTS_TO_CUT || !epilogue.is_none() {
        return multiply(out, out_rows, left, right, 0..depth, epilogue, precision);
    }
    PARTS.with_borrow_mut(|sums| {
        let sums = sums.fit(parts * out.len());
        let work = out.len() * depth / TERMS_PER_VALUE;
        let pieces = sums.chunks_mut(out.len()).zip(split(depth, parts, 1));
        parallel_for(work, pieces, |(sum, terms)| {
            multiply(sum, out_rows, left, right, terms, epilogue, precision);
        });
        let (first, rest) = sums.split_at(out.len());
        out.copy_from_slice(first);
        rest.chunks(first.len())
            .for_each(|sum| add_scaled(out, sum, 1.0));
    });
}

/// Like [`matmul`], with each row at its place in `out_rows`. The rest of `out` stays as it is.
pub fn scattered_matmul(
    out: &mut [f32],
    out_rows: Axis,
    left: View,
    right: View,
    precision: Precision,
) {
    let (terms, epilogue) = (0..left.columns.len(), Epilogue::default());
    multiply(out, out_rows, left, right, terms, epilogue, precision);
}

/// `count` or fewer ranges of about one length, which start at multiples of `grain`.
pub(super) fn split(
    len: usize,
    count: usize,
    grain: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let grains = len.div_ceil(grain);
    let count = count.min(grains);
    let edge = move |at: usize| (grains * at / count * grain).min(len);
    (0..count).map(move |at| edge(at)..edge(at + 1))
}

#[derive(Clone, Copy)]
pub(super) struct Output(pub *mut f32);

// SAFETY: the threads write through it only to their own pieces, which do not overlap.
unsafe impl Sync for Output {}

pub(super) fn multiply(
    out: &mut [f32],
    out_rows: Axis,
    left: View,
    right: View,
    terms: Range<usize>,
    epilogue: Epilogue,
    precision: Precision,
) {
    let (rows, columns) = (left.rows.len(), right.columns.len());
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        !terms.is_empty() && left.columns.len() == right.rows.len(),
        "the inner sizes of a product agree"
    );
    assert!(
        out_rows.len() == rows
            && out_rows.is_disjoint(columns)
            && is_inside(out.len(), 0, &out_rows, &Axis::plain(columns, 1)),
        "the output has a place of its own for each row"
    );
    let precision = precision.for_sides([rows, terms.len(), columns]);
    let passes = terms.len().div_ceil(match left.columns.stride() {
        1 => MAX_DEPTH,
        _ => MAX_STRIDED_DEPTH,
    });
    let work = rows * columns * terms.len().div_ceil(TERMS_PER_VALUE);
    let threads = threads_for(work);
    let mut across = columns.div_ceil(MAX_PACKED / terms.len().div_ceil(passes));
    let mut down = rows.div_ceil(MAX_PIECE_ROWS);
    // A few pieces must come out even among the threads.
    while across * down < 4 * threads && !(across * down).is_multiple_of(threads) {
        if columns / across > (rows / down).max(COLUMN_GRAIN) {
            across += 1;
        } else {
            down += 1;
        }
    }
    let out = &Output(out.as_mut_ptr());
    let pieces = split(rows, down, ROW_GRAIN).flat_map(|rows| {
        split(columns, across, COLUMN_GRAIN).map(move |columns| (rows.clone(), columns))
    });
    parallel_for(work, pieces, |(rows, columns)| {
        let piece = Piece {
            out: *out,
            out_rows,
            left,
            right,
            rows,
            columns,
            terms: terms.clone(),
            passes,
            epilogue,
            precision,
        };
        // SAFETY: the rows of the output were checked to lie inside it and apart, it is borrowed
        // mutably, and no two pieces share a row and a column.
        unsafe { tile::compute(&piece) };
    });
}
