//! The layers that multiply pairs of fields. Their input is [rows, fields, dim].

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2};

use super::add_into;
use crate::kernels::{flat, flat_mut, parallel_for, vectorized};

/// The rows that one thread takes at a time.
const PIECE_ROWS: usize = 32;

/// Calls `each` with every row's number, its zeroed part of `out`, its input and spare room of that size.
fn by_row(
    out: ArrayViewMut2<f32>,
    input: ArrayView3<f32>,
    each: impl Fn(usize, &mut [f32], &[f32], &mut [f32]) + Sync,
) {
    let (rows, fields, dim) = input.dim();
    let (width, len) = (out.len() / rows, fields * dim);
    let outputs = flat_mut(out).chunks_mut(PIECE_ROWS * width);
    let pieces = outputs.zip(flat(input).chunks(PIECE_ROWS * len));
    parallel_for(4 * input.len(), pieces.enumerate(), |(at, (out, input))| {
        let mut spare = vec![0.0; len];
        out.fill(0.0);
        let rows = out.chunks_exact_mut(width).zip(input.chunks_exact(len));
        vectorized(
            #[inline(always)]
            || {
                for ((out, input), row) in rows.zip(at * PIECE_ROWS..) {
                    each(row, out, input, &mut spare);
                }
            },
        );
    });
}

/// Each field is multiplied with the sum of those before it, which takes linear time.
pub fn fm(out: ArrayViewMut2<f32>, input: ArrayView3<f32>) {
    let (_, _, dim) = input.dim();
    by_row(
        out,
        input,
        #[inline(always)]
        |_, out, fields, spare| {
            let sum = &mut spare[..dim];
            sum.fill(0.0);
            for field in fields.chunks_exact(dim) {
                for ((out, sum), value) in out.iter_mut().zip(&mut *sum).zip(field) {
                    *out += value * *sum;
                    *sum += value;
                }
            }
        },
    );
}

pub fn fm_backward(out: ArrayViewMut2<f32>, input: ArrayView3<f32>, gradient: ArrayView2<f32>) {
    let (_, _, dim) = input.dim();
    by_row(
        out,
        input,
        #[inline(always)]
        |row, out, fields, spare| {
            let (sum, gradient) = (&mut spare[..dim], flat(gradient.row(row)));
            sum.fill(0.0);
            for field in fields.chunks_exact(dim) {
                add_into(sum, field, 1.0);
            }
            for (out, field) in out.chunks_exact_mut(dim).zip(fields.chunks_exact(dim)) {
                let terms = sum.iter().zip(field).zip(gradient);
                for (out, ((sum, value), gradient)) in out.iter_mut().zip(terms) {
                    *out = gradient * (sum - value);
                }
            }
        },
    );
}

/// In the order (1, 0), (2, 0), (2, 1), (3, 0) and so on.
pub fn dot(out: ArrayViewMut2<f32>, input: ArrayView3<f32>) {
    let (_, count, dim) = input.dim();
    by_row(
        out,
        input,
        #[inline(always)]
        |_, out, fields, transposed| {
            for (later, field) in fields.chunks_exact(dim).enumerate() {
                let dots = &mut out[later * later.saturating_sub(1) / 2..][..later];
                for (earlier, &value) in transposed.chunks_exact_mut(count).zip(field) {
                    add_into(dots, &earlier[..later], value);
                    earlier[later] = value;
                }
            }
        },
    );
}

pub fn dot_backward(out: ArrayViewMut2<f32>, input: ArrayView3<f32>, gradient: ArrayView2<f32>) {
    let (_, _, dim) = input.dim();
    by_row(
        out,
        input,
        #[inline(always)]
        |row, out, fields, _| {
            let mut of_pairs = flat(gradient.row(row)).iter();
            for (later, field) in fields.chunks_exact(dim).enumerate() {
                let (before, own) = out.split_at_mut(later * dim);
                let earlier = before.chunks_exact_mut(dim).zip(fields.chunks_exact(dim));
                for ((of_earlier, earlier), &gradient) in earlier.zip(&mut of_pairs) {
                    add_into(of_earlier, field, gradient);
                    add_into(&mut own[..dim], earlier, gradient);
                }
            }
        },
    );
}
