//! A product whose left side has many zeros, as after a ReLU. It skips their terms.
//!
//! The other terms keep their order, so the sums are those of the dense kernel. Each multiply-add
//! loads its own operand, so the right side is worked through in tiles that stay in the L1 cache.

use std::array;
use std::cell::RefCell;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::bf16::Precision;
use super::blocks::block;
use super::buffer::AlignedVec;
use super::matrix::{Epilogue, Output, TERMS_PER_VALUE, split};
use super::pack::{SIDE, pack, transposer};
use super::processor::multiplies_512_bits;
use super::random::mix;
use super::threads::{parallel_for, threads_for};
use super::vector::{clamp, prefetch, vectorized};
use super::view::View;

/// A tile's terms fill one mask, and its columns eight AVX2 registers.
const TILE: usize = 64;
/// With fewer, finding the zeros or packing a tile costs what skipping saves.
const MIN_COLUMNS: usize = 2 * TILE;
const MIN_ROWS: usize = 32;
/// The copy of the left side should stay in a cache.
const MAX_LEFT_LEN: usize = 1 << 20;
const SAMPLES: u64 = 128;
/// The terms that take as long as transposing their sum.
const TRANSPOSE_TERMS: f32 = 8.0;

type TileRow = [f32; TILE];

#[derive(Default)]
struct PackedLeft {
    /// For each run of `TILE` terms, a tile row for each row.
    values: AlignedVec,
    /// For each tile row, its terms that are not zero.
    masks: Vec<u64>,
}

#[derive(Default)]
struct Scratch {
    tile: AlignedVec,
    sums: AlignedVec,
    rows: Vec<isize>,
    columns: Vec<isize>,
}

thread_local! {
    static LEFT: RefCell<PackedLeft> = RefCell::default();
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// The side of a product whose zeros are skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Side {
    Left,
    /// It multiplies the transposes, and transposes the result. That allows no epilogue.
    Right,
}

/// `None` if skipping does not pay. Threads have no say, so the bits do not depend on them.
pub(super) fn side(left: &View, right: &View, epilogue: Epilogue, of: Precision) -> Option<Side> {
    let on_left = share_of_terms(left, right);
    let on_right = match epilogue.is_none() {
        true => share_of_terms(&right.t(), &left.t()) + TRANSPOSE_TERMS / right.rows.len() as f32,
        false => f32::INFINITY,
    };
    let side = if on_right < on_left {
        Side::Right
    } else {
        Side::Left
    };
    (on_left.min(on_right) < break_even(of)).then_some(side)
}

/// What is left when the zeros of `left` are skipped, from a sample. Infinite if they cannot be.
fn share_of_terms(left: &View, right: &View) -> f32 {
    let (rows, depth, columns) = (left.rows.len(), left.columns.len(), right.columns.len());
    let is_plain = left.rows.is_plain() && left.columns.is_plain();
    let is_large = rows >= MIN_ROWS && depth >= TILE && columns >= MIN_COLUMNS;
    if !is_plain || !is_large || rows * depth > MAX_LEFT_LEN {
        return f32::INFINITY;
    }
    let is_used = |&sample: &u64| {
        let place = mix(0, sample);
        let below = |bits: u64, len: usize| (bits as u32 as usize * len) >> 32;
        left.plain_at(below(place, rows), below(place >> 32, depth)) != 0.0
    };
    let density = (0..SAMPLES).filter(is_used).count() as f32 / SAMPLES as f32;
    density * columns.next_multiple_of(TILE) as f32 / columns as f32
}

/// The share of terms up to which skipping is faster.
fn break_even(precision: Precision) -> f32 {
    // A tile row has too few sums to keep wider multipliers busy.
    let in_f32 = if multiplies_512_bits() { 0.3 } else { 0.6 };
    match precision {
        Precision::F32 => in_f32,
        // Skipping stays in f32, which has half the peak.
        Precision::Bf16 => in_f32 / 2.0,
    }
}

pub(super) fn matmul(out: &mut [f32], left: View, right: View, epilogue: Epilogue, side: Side) {
    let (left, right) = match side {
        Side::Left => (left, right),
        Side::Right => (right.t(), left.t()),
    };
    let (rows, depth, columns) = (left.rows.len(), left.columns.len(), right.columns.len());
    assert!(
        depth == right.rows.len() && out.len() == rows * columns,
        "the sizes of a product agree"
    );
    let work = out.len() * depth / TERMS_PER_VALUE;
    let across = columns.div_ceil(TILE);
    let down = (2 * threads_for(work)).div_ceil(across);
    let pieces = split(columns, across, TILE)
        .flat_map(|columns| split(rows, down, MIN_ROWS).map(move |rows| (rows, columns.clone())));
    let out = &Output(out.as_mut_ptr());
    LEFT.with_borrow_mut(|packed| {
        packed.fill(&left);
        parallel_for(work, pieces, |(rows, columns)| {
            SCRATCH.with_borrow_mut(|scratch| {
                pulp::Arch::new().dispatch(Piece {
                    out: *out,
                    left: packed,
                    right,
                    rows,
                    columns,
                    epilogue,
                    side,
                    scratch,
                });
            });
        });
    });
}

impl PackedLeft {
    fn fill(&mut self, view: &View) {
        let (rows, depth) = (view.rows.len(), view.columns.len());
        let runs = depth.div_ceil(TILE);
        self.masks.resize(runs * rows, 0);
        let packed = self.values.fit(runs * rows * TILE).chunks_mut(rows * TILE);
        let pieces = packed.zip(self.masks.chunks_mut(rows));
        parallel_for(
            rows * depth,
            pieces.zip(split(depth, runs, TILE)),
            |((packed, masks), terms)| {
                let mut scratch = SCRATCH.take();
                view.rows.offsets(0..rows, &mut scratch.rows);
                view.columns.offsets(terms, &mut scratch.columns);
                vectorized(
                    #[inline(always)]
                    || {
                        pack(packed, TILE, view, &scratch.rows, &scratch.columns);
                        for (mask, values) in masks.iter_mut().zip(packed.as_chunks().0) {
                            *mask = used_terms(values);
                        }
                    },
                );
                SCRATCH.set(scratch);
            },
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn used_terms(values: &TileRow) -> u64 {
    use std::arch::x86_64::{_mm_cmpneq_ps, _mm_movemask_ps, _mm_setzero_ps};
    let mut mask = 0;
    for (first, &four) in (0..).step_by(4).zip(values.as_chunks::<4>().0) {
        // SAFETY: every x86-64 CPU has SSE. The compiler does not find these instructions itself.
        let bits =
            unsafe { _mm_movemask_ps(_mm_cmpneq_ps(bytemuck::cast(four), _mm_setzero_ps())) };
        mask |= (bits as u64) << first;
    }
    mask
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn used_terms(values: &TileRow) -> u64 {
    (values.iter().rev()).fold(0, |mask, &value| mask << 1 | u64::from(value != 0.0))
}

/// Some rows of at most `TILE` columns.
struct Piece<'a> {
    out: Output,
    left: &'a PackedLeft,
    right: View<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    epilogue: Epilogue<'a>,
    side: Side,
    scratch: &'a mut Scratch,
}

impl WithSimd for Piece<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (right, rows, columns, scratch) = (self.right, self.rows, self.columns, self.scratch);
        let (depth, width) = (right.rows.len(), right.columns.len());
        let runs = depth.div_ceil(TILE);
        let row_count = self.left.masks.len() / runs;
        let bias = self
            .epilogue
            .bias
            .map_or(&[][..], |bias| &bias[columns.clone()]);
        let start: TileRow = array::from_fn(|at| bias.get(at).copied().unwrap_or(0.0));
        let sums = scratch.sums.fit(rows.len() * TILE).as_chunks_mut().0;
        let tile = scratch.tile.fit(TILE * TILE);
        right.columns.offsets(columns.clone(), &mut scratch.columns);
        right.rows.offsets(0..depth, &mut scratch.rows);
        for (run, terms) in scratch.rows.chunks(TILE).enumerate() {
            let used = &mut tile[..terms.len() * TILE];
            pack(used, TILE, &right, terms, &scratch.columns);
            let tile = tile.as_chunks().0.first_chunk().expect("it is a square");
            let range = run * row_count + rows.start..run * row_count + rows.end;
            let masks = &self.left.masks[range.clone()];
            let packed = &self.left.values.as_chunks().0[range];
            let next_terms = scratch.rows.get((run + 1) * TILE..).unwrap_or_default();
            for (row, ((sum, values), &mask)) in sums.iter_mut().zip(packed).zip(masks).enumerate()
            {
                prefetch_row(&right, next_terms, &scratch.columns, row);
                let before = if run == 0 { &start } else { &*sum };
                *sum = add_terms(simd, *before, values, mask, tile);
                if run + 1 < runs || self.side == Side::Right {
                    continue;
                }
                if let Some(ceiling) = self.epilogue.ceiling {
                    sum.iter_mut().for_each(|sum| *sum = clamp(*sum, ceiling));
                }
                // SAFETY: `matmul` checked the output's size and borrows it mutably, and no other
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
        if self.side == Side::Right {
            let first = self
                .out
                .0
                .wrapping_add(columns.start * row_count + rows.start);
            // SAFETY: as above, with rows and columns swapped.
            unsafe { write_transposed(first, row_count, sums, columns.len()) };
        }
    }
}

/// # Safety
/// `out` must have a place for each of `sums` in each of `columns` lines, which lie `stride` apart.
#[inline(always)]
unsafe fn write_transposed(out: *mut f32, stride: usize, sums: &[TileRow], columns: usize) {
    let ((squares, rest), transpose) = (sums.as_chunks::<SIDE>(), transposer());
    for left in (0..columns).step_by(SIDE) {
        let lines = left..columns.min(left + SIDE);
        for (top, rows) in (0..).step_by(SIDE).zip(squares) {
            let mut square = [[0.0; SIDE]; SIDE];
            for (values, row) in square.iter_mut().zip(rows) {
                *values = block(row, left);
            }
            for (line, values) in (left..).zip(transpose(square)) {
                if line < lines.end {
                    // SAFETY: as above.
                    unsafe {
                        out.add(line * stride + top)
                            .cast::<[f32; SIDE]>()
                            .write(values)
                    };
                }
            }
        }
        for (top, row) in (squares.len() * SIDE..).zip(rest) {
            for line in lines.clone() {
                // SAFETY: as above.
                unsafe { out.add(line * stride + top).write(row[line]) };
            }
        }
    }
}

/// Asks for one row of the next tile. Pulled weights are in no cache of this core.
#[inline(always)]
fn prefetch_row(right: &View, terms: &[isize], columns: &[isize], row: usize) {
    let (along, across) = match right.columns.is_contiguous() {
        true => (columns, terms),
        false => (terms, columns),
    };
    if let (Some(along), Some(across), ..TILE) = (along.first(), across.get(row), row) {
        let values = &right.values[(right.origin as isize + along + across) as usize..];
        values.iter().take(TILE).step_by(16).for_each(prefetch);
    }
}

#[inline(always)]
fn add_terms<S: Simd>(
    simd: S,
    mut sums: TileRow,
    factors: &TileRow,
    mut mask: u64,
    tile: &[TileRow; TILE],
) -> TileRow {
    while mask != 0 {
        let term = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        let (factor, values) = (simd.splat_f32s(factors[term]), &tile[term]);
        let sums = S::as_mut_simd_f32s(&mut sums).0;
        for (sum, &vector) in sums.iter_mut().zip(S::as_simd_f32s(values).0) {
            *sum = simd.mul_add_e_f32s(factor, vector, *sum);
        }
    }
    sums
}
