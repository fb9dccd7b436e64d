//! One piece of a matrix product, a register tile at a time.
//!
//! The right side is packed into panels two vectors wide, and the left side is read where it lies.
//! Each output is one chain of multiply-adds in the order of its terms, whatever the tiles.

use std::array;
use std::cell::RefCell;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::bf16::{self, Pairs, Precision};
use super::buffer::AlignedVec;
use super::matrix::{Epilogue, Output, split};
use super::pack::pack;
use super::view::{Axis, View};

/// With two vectors each, their sums leave room for the operands in 16 registers.
const ROWS: usize = 6;
const FEWER_ROWS: usize = 4;
const MAX_PANEL_WIDTH: usize = 32;
/// The rows of the left side that are rounded to bfloat16 at once, so that they stay in a cache.
const PAIRED_ROWS: usize = 96;

pub(super) struct Piece<'a> {
    pub out: Output,
    pub out_rows: Axis,
    pub left: View<'a>,
    pub right: View<'a>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub terms: Range<usize>,
    /// The terms are added in this many runs.
    pub passes: usize,
    pub epilogue: Epilogue<'a>,
    pub precision: Precision,
}

#[derive(Default)]
struct Scratch {
    packed: AlignedVec,
    bias: AlignedVec,
    out_rows: Vec<isize>,
    left_rows: Vec<isize>,
    left_terms: Vec<isize>,
    right_terms: Vec<isize>,
    right_columns: Vec<isize>,
}

thread_local! {
    static SCRATCH: RefCell<(Scratch, Pairs)> = RefCell::default();
}

/// # Safety
/// The piece's places in its output must be valid, and nothing else may use them meanwhile.
pub(super) unsafe fn compute(piece: &Piece) {
    SCRATCH.with_borrow_mut(|(scratch, pairs)| match piece.precision {
        Precision::F32 => pulp::Arch::new().dispatch(Kernel(piece, scratch, pairs)),
        Precision::Bf16 => bf16::compute(Kernel(piece, scratch, pairs)),
    });
}

pub(super) struct Kernel<'a>(&'a Piece<'a>, &'a mut Scratch, &'a mut Pairs);

/// `a × b + sum`, lane by lane.
pub(super) trait MulAdd<S: Simd>: Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy {}

impl<S: Simd, F: Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy> MulAdd<S> for F {}

impl WithSimd for Kernel<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.run(
            simd,
            #[inline(always)]
            move |a, b, sum| simd.mul_add_e_f32s(a, b, sum),
        );
    }
}

impl Kernel<'_> {
    #[inline(always)]
    pub fn run<S: Simd>(self, simd: S, mul_add: impl MulAdd<S>) {
        let Self(piece, scratch, pairs) = self;
        let (columns, width) = (piece.columns.len(), 2 * S::F32_LANES);
        assert!(width <= MAX_PANEL_WIDTH);
        let padded = columns.next_multiple_of(width);
        scratch.bias.fit(padded).fill(0.0);
        if let Some(bias) = piece.epilogue.bias {
            scratch.bias[..columns].copy_from_slice(&bias[piece.columns.clone()]);
        }
        let rows_at_once = match piece.precision {
            Precision::F32 => piece.rows.len(),
            Precision::Bf16 => PAIRED_ROWS,
        };
        for run in split(piece.terms.len(), piece.passes, 4) {
            let terms = piece.terms.start + run.start..piece.terms.start + run.end;
            let offsets = [&mut scratch.right_columns, &mut scratch.right_terms];
            let part = [piece.columns.clone(), terms.clone()];
            let right = piece.factors(piece.right.t(), part, pairs, offsets).t();
            pack(
                scratch.packed.fit(padded * scratch.right_terms.len()),
                width,
                &right,
                &scratch.right_terms,
                &scratch.right_columns,
            );
            let is_last = run.end == piece.terms.len();
            for first in piece.rows.clone().step_by(rows_at_once) {
                let rows = first..piece.rows.end.min(first + rows_at_once);
                piece.out_rows.offsets(rows.clone(), &mut scratch.out_rows);
                let offsets = [&mut scratch.left_rows, &mut scratch.left_terms];
                let left = piece.factors(piece.left, [rows.clone(), terms.clone()], pairs, offsets);
                let pass = Pass {
                    simd,
                    mul_add,
                    left: left.values.as_ptr().wrapping_add(left.origin),
                    out: piece.out.0.wrapping_add(piece.columns.start),
                    scratch,
                    columns,
                    is_first: run.start == 0,
                    ceiling: piece.epilogue.ceiling.filter(|_| is_last),
                };
                let mut row = 0;
                while row < rows.len() {
                    row += match rows.len() - row {
                        1..=4 | 7 | 8 => pass.rows::<FEWER_ROWS>(row),
                        _ => pass.rows::<ROWS>(row),
                    };
                }
            }
        }
    }
}

impl Piece<'_> {
    /// Some rows and terms of one side as the multiply-add takes them: a view, and their offsets in it.
    #[inline(always)]
    fn factors<'a>(
        &self,
        side: View<'a>,
        [rows, terms]: [Range<usize>; 2],
        pairs: &'a mut Pairs,
        [row_offsets, term_offsets]: [&mut Vec<isize>; 2],
    ) -> View<'a> {
        let (view, rows, terms) = match self.precision {
            Precision::F32 => (side, rows, terms),
            Precision::Bf16 => {
                let view = pairs.of(&side, rows, terms);
                (view, 0..view.rows.len(), 0..view.columns.len())
            }
        };
        view.rows.offsets(rows, row_offsets);
        view.columns.offsets(terms, term_offsets);
        view
    }
}

struct Pass<'a, S, M> {
    simd: S,
    mul_add: M,
    left: *const f32,
    out: *mut f32,
    scratch: &'a Scratch,
    columns: usize,
    is_first: bool,
    ceiling: Option<f32>,
}

impl<S: Simd, M: MulAdd<S>> Pass<'_, S, M> {
    /// Does `R` rows from `first`, and returns `R`. Beyond the last row, it does that one again.
    #[inline(always)]
    fn rows<const R: usize>(&self, first: usize) -> usize {
        let Scratch {
            packed,
            bias,
            out_rows,
            left_rows,
            left_terms,
            ..
        } = self.scratch;
        let row = |at: usize| (first + at).min(out_rows.len() - 1);
        let left: [_; R] = array::from_fn(|at| self.left.wrapping_offset(left_rows[row(at)]));
        let outs: [_; R] = array::from_fn(|at| self.out.wrapping_offset(out_rows[row(at)]));
        let width = 2 * S::F32_LANES;
        for column in (0..self.columns).step_by(width) {
            let len = width.min(self.columns - column);
            let panel = &packed[column * left_terms.len()..][..width * left_terms.len()];
            let mut out = outs.map(|out| out.wrapping_add(column));
            let start = |out: [*mut f32; R]| {
                out.map(|out| {
                    if self.is_first {
                        bias[column..].as_ptr()
                    } else {
                        out.cast_const()
                    }
                })
            };
            // SAFETY: a view's places are inside its values. The caller of `compute` answers for
            // `len` outputs in each row, and a tile that is wider works on a copy of them.
            unsafe {
                if len == width {
                    self.tile::<R, 2>(left, panel, start(out), out);
                } else if len == S::F32_LANES {
                    self.tile::<R, 1>(left, panel, start(out), out);
                } else {
                    let mut edge = [[0.0; MAX_PANEL_WIDTH]; R];
                    let real =
                        std::mem::replace(&mut out, edge.each_mut().map(|row| row.as_mut_ptr()));
                    for at in 0..if self.is_first { 0 } else { R } {
                        out[at].copy_from_nonoverlapping(real[at], len);
                    }
                    self.tile::<R, 2>(left, panel, start(out), out);
                    for at in 0..R {
                        real[at].copy_from_nonoverlapping(out[at], len);
                    }
                }
            }
        }
        R
    }

    /// # Safety
    /// `start` and `out` must have `V` vectors in each row, and `left` a value for each term.
    #[inline(always)]
    unsafe fn tile<const R: usize, const V: usize>(
        &self,
        left: [*const f32; R],
        panel: &[f32],
        start: [*const f32; R],
        out: [*mut f32; R],
    ) {
        let simd = self.simd;
        // SAFETY: as above, and the panel has two vectors for each term.
        unsafe {
            let mut sums = [[simd.splat_f32s(0.0); V]; R];
            for row in 0..R {
                sums[row] = start[row].cast::<[S::f32s; V]>().read_unaligned();
            }
            let mut right = panel.as_ptr();
            let (pairs, last) = self.scratch.left_terms.as_chunks::<2>();
            for pair in pairs {
                for &term in pair {
                    self.add_term(&mut sums, left, term, &mut right);
                }
            }
            for &term in last {
                self.add_term(&mut sums, left, term, &mut right);
            }
            if let Some(ceiling) = self.ceiling {
                let (zero, ceiling) = (simd.splat_f32s(0.0), simd.splat_f32s(ceiling));
                for sum in sums.as_flattened_mut() {
                    *sum = simd.select_f32s(simd.less_than_f32s(*sum, zero), zero, *sum);
                    *sum = simd.select_f32s(simd.less_than_f32s(ceiling, *sum), ceiling, *sum);
                }
            }
            for row in 0..R {
                out[row].cast::<[S::f32s; V]>().write_unaligned(sums[row]);
            }
        }
    }

    /// # Safety
    /// `right` must point at two vectors, and each of `left` at a value when moved by `term`.
    #[inline(always)]
    unsafe fn add_term<const R: usize, const V: usize>(
        &self,
        sums: &mut [[S::f32s; V]; R],
        left: [*const f32; R],
        term: isize,
        right: &mut *const f32,
    ) {
        // SAFETY: as above.
        unsafe {
            let vectors = right.cast::<[S::f32s; V]>().read_unaligned();
            *right = right.add(2 * S::F32_LANES);
            for row in 0..R {
                let factor = self.simd.splat_f32s(*left[row].wrapping_offset(term));
                for (sum, vector) in sums[row].iter_mut().zip(vectors) {
                    *sum = (self.mul_add)(factor, vector, *sum);
                }
            }
        }
    }
}
