//! Between `ndarray` views and the flat slices that loops read. Every view is row-major, without gaps.

use std::slice::{ChunksExact, ChunksExactMut};

use ndarray::{ArrayView, ArrayView2, ArrayViewMut, ArrayViewMut2, Dimension};

/// Views `values` as rows of `columns` values each.
pub fn matrix(values: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    assert_eq!(values.len() % columns, 0, "a matrix has whole rows");
    ArrayView2::from_shape((values.len() / columns, columns), values)
        .expect("the length was checked")
}

pub fn matrix_mut(values: &mut [f32], columns: usize) -> ArrayViewMut2<'_, f32> {
    assert_eq!(values.len() % columns, 0, "a matrix has whole rows");
    ArrayViewMut2::from_shape((values.len() / columns, columns), values)
        .expect("the length was checked")
}

#[inline(always)]
pub fn flat<D: Dimension>(view: ArrayView<'_, f32, D>) -> &[f32] {
    view.to_slice().expect("a view is row-major")
}

#[inline(always)]
pub fn flat_mut<D: Dimension>(view: ArrayViewMut<'_, f32, D>) -> &mut [f32] {
    view.into_slice().expect("a view is row-major")
}

/// As slices, over which the compiler makes vector loops.
#[inline(always)]
pub fn rows(matrix: ArrayView2<'_, f32>) -> ChunksExact<'_, f32> {
    flat(matrix).chunks_exact(matrix.ncols())
}

#[inline(always)]
pub fn rows_mut(matrix: ArrayViewMut2<'_, f32>) -> ChunksExactMut<'_, f32> {
    let columns = matrix.ncols();
    flat_mut(matrix).chunks_exact_mut(columns)
}
