//! A product whose left side has many zeros, as after a ReLU. It skips their terms.
//!
//! The other terms keep their order, so the sums are those of the tiles. Each multiply-add loads its
//! own operand, so the right side is worked through in squares that stay in the first cache.

use std::array;
use std::cell::RefCell;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::floats::Floats;
use super::matrix::{Finish, Output, TERMS_PER_VALUE, cut};
use super::pack::pack;
use super::random::mix;
use super::threads::{share, threads_for};
use super::vector::{clamp, prefetch, vectorized};
use super::view::{Axis, View};

/// A square's terms fill one mask, and its columns eight AVX2 registers.
const SIDE: usize = 64;
/// With fewer, finding the zeros or packing a square costs what skipping saves.
const MIN_COLUMNS: usize = 2 * SIDE;
const MIN_ROWS: usize = 32;
/// The copy of the left side should stay in a cache.
const MAX_LEFT_LEN: usize = 1 << 20;
const SAMPLES: u64 = 128;

type Line = [f32; SIDE];

#[derive(Default)]
struct Left {
    /// For each run of `SIDE` terms, a line for each row.
    lines: Floats,
    /// For each line, its terms that are not zero.
    masks: Vec<u64>,
}

#[derive(Default)]
struct Scratch {
    square: Floats,
    sums: Floats,
    rows: Vec<isize>,
    columns: Vec<isize>,
}

thread_local! {
    static LEFT: RefCell<Left> = RefCell::default();
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    static TRANSPOSED: RefCell<Floats> = RefCell::default();
}

/// Whether skipping the zeros of `left` pays. Threads have no say, so the bits do not depend on them.
pub(super) fn suits(left: &View, right: &View) -> bool {
    let (rows, depth, columns) = (left.rows.len(), left.columns.len(), right.columns.len());
    let is_plain = left.rows.is_plain() && left.columns.is_plain();
    let is_large = rows >= MIN_ROWS && depth >= SIDE && columns >= MIN_COLUMNS;
    if !is_plain || !is_large || rows * depth > MAX_LEFT_LEN {
        return false;
    }
    let is_used = |&sample: &u64| {
        let place = mix(0, sample);
        left.plain_at(place as u32 as usize % rows, (place >> 32) as usize % depth) != 0.0
    };
    let density = (0..SAMPLES).filter(is_used).count() as f32 / SAMPLES as f32;
    let padding = columns.next_multiple_of(SIDE) as f32 / columns as f32;
    density * padding < pulp::Arch::new().dispatch(BreakEven)
}

/// The share of terms up to which skipping is faster.
struct BreakEven;

impl WithSimd for BreakEven {
    type Output = f32;

    fn with_simd<S: Simd>(self, _: S) -> f32 {
        // In wider vectors a line has too few sums to keep the multipliers busy.
        if S::F32_LANES > 8 { 0.3 } else { 0.6 }
    }
}

/// For zeros on the right side: it multiplies the transposes, and turns the result.
pub(super) fn transposed_product(out: &mut [f32], left: View, right: View) {
    let (rows, columns) = (left.rows.len(), right.columns.len());
    TRANSPOSED.with_borrow_mut(|turned| {
        product(
            turned.fit(out.len()),
            right.t(),
            left.t(),
            Finish::default(),
        );
        let view = View::new(turned, 0, Axis::plain(rows, 1), Axis::plain(columns, rows));
        let pieces = out.chunks_mut(SIDE * columns).zip((0..).step_by(SIDE));
        share(turned.len(), pieces, |(out, first)| {
            let rows = first..first + out.len() / columns;
            SCRATCH.with_borrow_mut(|scratch| {
                view.rows.offsets(rows, &mut scratch.rows);
                view.columns.offsets(0..columns, &mut scratch.columns);
                pack(out, columns, &view, &scratch.rows, &scratch.columns);
            });
        });
    });
}

pub(super) fn product(out: &mut [f32], left: View, right: View, finish: Finish) {
    let (rows, depth, columns) = (left.rows.len(), left.columns.len(), right.columns.len());
    assert!(
        depth == right.rows.len() && out.len() == rows * columns,
        "the sizes of a product agree"
    );
    let work = out.len() * depth / TERMS_PER_VALUE;
    let across = columns.div_ceil(SIDE);
    let down = (2 * threads_for(work)).div_ceil(across);
    let pieces = cut(columns, across, SIDE)
        .flat_map(|columns| cut(rows, down, MIN_ROWS).map(move |rows| (rows, columns.clone())));
    let out = &Output(out.as_mut_ptr());
    LEFT.with_borrow_mut(|lines| {
        lines.fill(&left);
        share(work, pieces, |(rows, columns)| {
            SCRATCH.with_borrow_mut(|scratch| {
                pulp::Arch::new().dispatch(Piece {
                    out: *out,
                    left: lines,
                    right,
                    rows,
                    columns,
                    finish,
                    scratch,
                });
            });
        });
    });
}

impl Left {
    fn fill(&mut self, view: &View) {
        let (rows, depth) = (view.rows.len(), view.columns.len());
        let runs = depth.div_ceil(SIDE);
        self.masks.resize(runs * rows, 0);
        let lines = self.lines.fit(runs * rows * SIDE).chunks_mut(rows * SIDE);
        let pieces = lines.zip(self.masks.chunks_mut(rows));
        share(
            rows * depth,
            pieces.zip(cut(depth, runs, SIDE)),
            |((lines, masks), terms)| {
                let mut scratch = SCRATCH.take();
                view.rows.offsets(0..rows, &mut scratch.rows);
                view.columns.offsets(terms, &mut scratch.columns);
                vectorized(
                    #[inline(always)]
                    || {
                        pack(lines, SIDE, view, &scratch.rows, &scratch.columns);
                        for (mask, line) in masks.iter_mut().zip(lines.as_chunks().0) {
                            *mask = used_terms(line);
                        }
                    },
                );
                SCRATCH.set(scratch);
            },
        );
    }
}

#[inline(always)]
fn used_terms(line: &Line) -> u64 {
    // In halves, since 32-bit lanes line up with the floats.
    let mut halves = [0_u32; 2];
    for (half, values) in halves.iter_mut().zip(line.as_chunks::<32>().0) {
        for (term, &value) in values.iter().enumerate() {
            *half |= u32::from(value != 0.0) << term;
        }
    }
    u64::from(halves[0]) | u64::from(halves[1]) << 32
}

/// Some rows of at most `SIDE` columns.
struct Piece<'a> {
    out: Output,
    left: &'a Left,
    right: View<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    finish: Finish<'a>,
    scratch: &'a mut Scratch,
}

impl WithSimd for Piece<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (right, rows, columns, scratch) = (self.right, self.rows, self.columns, self.scratch);
        let (depth, width) = (right.rows.len(), right.columns.len());
        let runs = depth.div_ceil(SIDE);
        let all_rows = self.left.masks.len() / runs;
        let bias = self
            .finish
            .bias
            .map_or(&[][..], |bias| &bias[columns.clone()]);
        let start: Line = array::from_fn(|at| bias.get(at).copied().unwrap_or(0.0));
        let sums = scratch.sums.fit(rows.len() * SIDE).as_chunks_mut().0;
        let square = scratch.square.fit(SIDE * SIDE);
        right.columns.offsets(columns.clone(), &mut scratch.columns);
        right.rows.offsets(0..depth, &mut scratch.rows);
        for (run, terms) in scratch.rows.chunks(SIDE).enumerate() {
            let packed = &mut square[..terms.len() * SIDE];
            pack(packed, SIDE, &right, terms, &scratch.columns);
            let square = square.as_chunks().0.first_chunk().expect("it is a square");
            let lines = run * all_rows + rows.start..run * all_rows + rows.end;
            let masks = &self.left.masks[lines.clone()];
            let lines = &self.left.lines.as_chunks().0[lines];
            let next_terms = scratch.rows.get((run + 1) * SIDE..).unwrap_or_default();
            for (row, ((sum, line), &mask)) in sums.iter_mut().zip(lines).zip(masks).enumerate() {
                prefetch_line(&right, next_terms, &scratch.columns, row);
                let before = if run == 0 { &start } else { &*sum };
                *sum = add_terms(simd, *before, line, mask, square);
                if run + 1 < runs {
                    continue;
                }
                if let Some(ceiling) = self.finish.ceiling {
                    sum.iter_mut().for_each(|sum| *sum = clamp(*sum, ceiling));
                }
                // SAFETY: `product` checked the output's size and borrows it mutably, and no other
                // piece has these columns of this row.
                let out = unsafe {
                    let first = self.out.0.add((rows.start + row) * width + columns.start);
                    std::slice::from_raw_parts_mut(first, columns.len())
                };
                match out.first_chunk_mut() {
                    Some(whole) => *whole = *sum,
                    None => out.copy_from_slice(&sum[..columns.len()]),
                }
            }
        }
    }
}

/// Asks for one line of the next square. Pulled weights are in no cache of this core.
#[inline(always)]
fn prefetch_line(right: &View, terms: &[isize], columns: &[isize], line: usize) {
    let (along, across) = match right.columns.is_contiguous() {
        true => (columns, terms),
        false => (terms, columns),
    };
    if let (Some(along), Some(across), ..SIDE) = (along.first(), across.get(line), line) {
        let values = &right.values[(right.origin as isize + along + across) as usize..];
        values.iter().take(SIDE).step_by(16).for_each(prefetch);
    }
}

#[inline(always)]
fn add_terms<S: Simd>(
    simd: S,
    mut sums: Line,
    factors: &Line,
    mut mask: u64,
    square: &[Line; SIDE],
) -> Line {
    while mask != 0 {
        let term = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        let (factor, line) = (simd.splat_f32s(factors[term]), &square[term]);
        let sums = S::as_mut_simd_f32s(&mut sums).0;
        for (sum, &vector) in sums.iter_mut().zip(S::as_simd_f32s(line).0) {
            *sum = simd.mul_add_e_f32s(factor, vector, *sum);
        }
    }
    sums
}
