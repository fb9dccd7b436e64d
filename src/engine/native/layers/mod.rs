//! Each layer's forward and backward pass. Products, windows and normalisation are in `kernels`.
//!
//! A matrix here has the channels in its columns, and a row for each position in each row of the
//! batch. Sums over rows have one order, whatever the threads or shards.

mod activation;
mod embedding;
mod interaction;

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1, ArrayViewMut2};

use crate::kernels::{flat, flat_mut, parallel_for, rows, rows_mut, vectorized};
pub use activation::{bias_activation, bias_activation_backward, dropout};
pub use embedding::{embedding, embedding_backward, one_hot};
pub use interaction::{dot, dot_backward, fm, fm_backward};

/// Rows are often too short for the compiler's own vector loop to start.
#[inline(always)]
fn add_into(out: &mut [f32], x: &[f32], factor: f32) {
    let ((blocks, tail), (x_blocks, x_tail)) = (out.as_chunks_mut::<8>(), x.as_chunks::<8>());
    for (out, &x) in blocks.iter_mut().zip(x_blocks) {
        *out = std::array::from_fn(|lane| out[lane] + x[lane] * factor);
    }
    for (out, x) in tail.iter_mut().zip(x_tail) {
        *out += x * factor;
    }
}

/// Every row of the batch sees the same variable.
pub fn variable(out: ArrayViewMut2<f32>, weights: ArrayView1<f32>) {
    for row in flat_mut(out).chunks_exact_mut(weights.len()) {
        row.copy_from_slice(flat(weights));
    }
}

pub fn variable_backward(weights_gradient: ArrayViewMut1<f32>, gradient: ArrayView2<f32>) {
    let sum = flat_mut(weights_gradient);
    sum.fill(0.0);
    for row in flat(gradient).chunks_exact(sum.len()) {
        add_into(sum, row, 1.0);
    }
}

pub fn sum(out: ArrayViewMut2<f32>, input: ArrayView2<f32>) {
    for (out, row) in flat_mut(out).iter_mut().zip(rows(input)) {
        *out = row.iter().sum();
    }
}

pub fn sum_backward(out: ArrayViewMut2<f32>, gradient: ArrayView2<f32>) {
    for (row, &gradient) in rows_mut(out).zip(flat(gradient)) {
        row.fill(gradient);
    }
}

#[inline(always)]
fn copy_few(out: &mut [f32], values: &[f32]) {
    // For one number or one embedding, a call to copy would cost far more than the copy.
    match values.len() {
        1 => out[0] = values[0],
        16 => out[..16].copy_from_slice(&values[..16]),
        _ => out.copy_from_slice(values),
    }
}

/// `wide[.., start..] = narrow`
pub fn insert(wide: ArrayViewMut2<f32>, start: usize, narrow: ArrayView2<f32>) {
    for (wide, narrow) in rows_mut(wide).zip(rows(narrow)) {
        copy_few(&mut wide[start..][..narrow.len()], narrow);
    }
}

/// `narrow = wide[.., start..]`
pub fn extract(narrow: ArrayViewMut2<f32>, wide: ArrayView2<f32>, start: usize) {
    for (narrow, wide) in rows_mut(narrow).zip(rows(wide)) {
        copy_few(narrow, &wide[start..][..narrow.len()]);
    }
}

/// `out = join(a, b)`, value by value.
pub fn combine(
    out: ArrayViewMut2<f32>,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    join: impl Fn(f32, f32) -> f32 + Sync,
) {
    const PIECE_LEN: usize = 16 << 10;
    let operands = flat(a).chunks(PIECE_LEN).zip(flat(b).chunks(PIECE_LEN));
    let pieces = flat_mut(out).chunks_mut(PIECE_LEN).zip(operands);
    parallel_for(3 * a.len(), pieces, |(out, (a, b))| {
        vectorized(
            #[inline(always)]
            || {
                for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                    *out = join(a, b);
                }
            },
        );
    });
}
