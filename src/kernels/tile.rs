//! One piece of a matrix product, a register tile at a time.
//!
//! The right side is packed into panels two vectors wide, and the left side is read where it lies.
//! Each output is one chain of multiply-adds in the order of its terms, whatever the tiles.

use std::array;
use std::cell::RefCell;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::floats::Floats;
use super::matrix::{Finish, Output, cut};
use super::pack::pack;
use super::view::{Axis, View};

/// With two vectors each, their sums leave room for the operands in 16 registers.
const ROWS: usize = 6;
const FEWER_ROWS: usize = 4;
const MAX_PANEL_WIDTH: usize = 32;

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
    pub finish: Finish<'a>,
}

#[derive(Default)]
struct Scratch {
    packed: Floats,
    bias: Floats,
    out_rows: Vec<isize>,
    left_rows: Vec<isize>,
    left_terms: Vec<isize>,
    right_terms: Vec<isize>,
    right_columns: Vec<isize>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// # Safety
/// The piece's places in its output must be valid, and nothing else may use them meanwhile.
pub(super) unsafe fn compute(piece: &Piece) {
    SCRATCH.with_borrow_mut(|scratch| pulp::Arch::new().dispatch(Job(piece, scratch)));
}

struct Job<'a>(&'a Piece<'a>, &'a mut Scratch);

impl WithSimd for Job<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(piece, scratch) = self;
        let (columns, width) = (piece.columns.len(), 2 * S::F32_LANES);
        assert!(width <= MAX_PANEL_WIDTH);
        let padded = columns.next_multiple_of(width);
        piece
            .out_rows
            .offsets(piece.rows.clone(), &mut scratch.out_rows);
        piece
            .left
            .rows
            .offsets(piece.rows.clone(), &mut scratch.left_rows);
        piece
            .right
            .columns
            .offsets(piece.columns.clone(), &mut scratch.right_columns);
        scratch.bias.fit(padded).fill(0.0);
        if let Some(bias) = piece.finish.bias {
            scratch.bias[..columns].copy_from_slice(&bias[piece.columns.clone()]);
        }
        for run in cut(piece.terms.len(), piece.passes, 4) {
            let terms = piece.terms.start + run.start..piece.terms.start + run.end;
            piece
                .left
                .columns
                .offsets(terms.clone(), &mut scratch.left_terms);
            piece.right.rows.offsets(terms, &mut scratch.right_terms);
            let packed = scratch.packed.fit(padded * run.len());
            pack(
                packed,
                width,
                &piece.right,
                &scratch.right_terms,
                &scratch.right_columns,
            );
            let pass = Pass {
                left: piece.left.values.as_ptr().wrapping_add(piece.left.origin),
                out: piece.out.0.wrapping_add(piece.columns.start),
                scratch,
                columns,
                is_first: run.start == 0,
                ceiling: piece
                    .finish
                    .ceiling
                    .filter(|_| run.end == piece.terms.len()),
            };
            let mut row = 0;
            while row < piece.rows.len() {
                row += match piece.rows.len() - row {
                    1..=4 | 7 | 8 => pass.rows::<S, FEWER_ROWS>(simd, row),
                    _ => pass.rows::<S, ROWS>(simd, row),
                };
            }
        }
    }
}

struct Pass<'a> {
    left: *const f32,
    out: *mut f32,
    scratch: &'a Scratch,
    columns: usize,
    is_first: bool,
    ceiling: Option<f32>,
}

impl Pass<'_> {
    /// Does `R` rows from `first`, and returns `R`. Beyond the last row, it does that one again.
    #[inline(always)]
    fn rows<S: Simd, const R: usize>(&self, simd: S, first: usize) -> usize {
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
                    self.tile::<S, R, 2>(simd, left, panel, start(out), out);
                } else if len == S::F32_LANES {
                    self.tile::<S, R, 1>(simd, left, panel, start(out), out);
                } else {
                    let mut edge = [[0.0; MAX_PANEL_WIDTH]; R];
                    let real =
                        std::mem::replace(&mut out, edge.each_mut().map(|row| row.as_mut_ptr()));
                    for at in 0..if self.is_first { 0 } else { R } {
                        out[at].copy_from_nonoverlapping(real[at], len);
                    }
                    self.tile::<S, R, 2>(simd, left, panel, start(out), out);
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
    unsafe fn tile<S: Simd, const R: usize, const V: usize>(
        &self,
        simd: S,
        left: [*const f32; R],
        panel: &[f32],
        start: [*const f32; R],
        out: [*mut f32; R],
    ) {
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
                    add_term(simd, &mut sums, left, term, &mut right);
                }
            }
            for &term in last {
                add_term(simd, &mut sums, left, term, &mut right);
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
}

/// # Safety
/// `right` must point at two vectors, and each of `left` at a value when moved by `term`.
#[inline(always)]
unsafe fn add_term<S: Simd, const R: usize, const V: usize>(
    simd: S,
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
            let factor = simd.splat_f32s(*left[row].wrapping_offset(term));
            for (sum, vector) in sums[row].iter_mut().zip(vectors) {
                *sum = simd.mul_add_e_f32s(factor, vector, *sum);
            }
        }
    }
}
