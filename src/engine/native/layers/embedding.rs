//! The layers that read ids. They cut a table's rows from its flat values, which is a sixth faster
//! than making a view of each.

use ndarray::{ArrayView2, ArrayViewMut2};

use super::{add_into, copy_few};
use crate::data::Ragged;
use crate::job::Combiner;
use crate::kernels::{flat, flat_mut, rows, rows_mut, vectorized};

/// Each item of a row with its factor. A mean divides by the sum of the weights, if that is not 0.
#[inline(always)]
fn weighted<T: Copy>(
    (items, weights): (&[T], &[f32]),
    combiner: Combiner,
) -> impl Iterator<Item = (T, f32)> {
    let total = match (combiner, weights) {
        (Combiner::Sum, _) => 1.0,
        (Combiner::Mean, []) => items.len() as f32,
        (Combiner::Mean, _) => weights.iter().sum(),
        (Combiner::Sqrtn, []) => (items.len() as f32).sqrt(),
        (Combiner::Sqrtn, _) => weights.iter().map(|it| it * it).sum::<f32>().sqrt(),
    };
    let share = if total == 0.0 { 0.0 } else { total.recip() };
    let items = items.iter().enumerate();
    items.map(move |(at, &item)| (item, weights.get(at).map_or(share, |weight| weight * share)))
}

/// Writes the columns of `out` from `start` on. A row without ids gets zeros.
pub fn embedding(
    out: ArrayViewMut2<f32>,
    start: usize,
    table: ArrayView2<f32>,
    indices: Ragged<u32>,
    combiner: Combiner,
) {
    let (dim, table) = (table.ncols(), flat(table));
    let row = |index: u32| &table[index as usize * dim..][..dim];
    vectorized(
        #[inline(always)]
        || {
            for (out, indices) in rows_mut(out).zip(indices.rows()) {
                let out = &mut out[start..][..dim];
                if let (&[only], []) = indices {
                    copy_few(out, row(only));
                    continue;
                }
                out.fill(0.0);
                for (index, factor) in weighted(indices, combiner) {
                    add_into(out, row(index), factor);
                }
            }
        },
    );
}

/// Adds to `table`, since that may serve several features.
pub fn embedding_backward(
    table: ArrayViewMut2<f32>,
    gradient: ArrayView2<f32>,
    start: usize,
    indices: Ragged<u32>,
    combiner: Combiner,
) {
    let (dim, table) = (table.ncols(), flat_mut(table));
    vectorized(
        #[inline(always)]
        || {
            for (gradient, indices) in rows(gradient).zip(indices.rows()) {
                let gradient = &gradient[start..][..dim];
                for (index, factor) in weighted(indices, combiner) {
                    add_into(&mut table[index as usize * dim..][..dim], gradient, factor);
                }
            }
        },
    );
}

/// Sums the weights of each row's ids.
pub fn one_hot(mut out: ArrayViewMut2<f32>, ids: Ragged<u64>) {
    out.fill(0.0);
    for (out, ids) in rows_mut(out).zip(ids.rows()) {
        for (id, weight) in weighted(ids, Combiner::Sum) {
            out[id as usize] += weight;
        }
    }
}
