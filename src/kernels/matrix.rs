//! Matrix products.

use gemm::Parallelism;
use ndarray::ArrayView2;

use super::threads::threads_for;

/// Views `values` as rows of `columns` values each.
pub fn matrix(values: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    assert_eq!(values.len() % columns, 0, "a matrix has whole rows");
    ArrayView2::from_shape((values.len() / columns, columns), values)
        .expect("the length was checked")
}

/// Writes `left × right` to `out`, row after row, or adds it if `accumulate` is set.
/// Threads divide only the output, so each sum has the same order on any number of them.
pub fn product(out: &mut [f32], left: ArrayView2<f32>, right: ArrayView2<f32>, accumulate: bool) {
    let ((rows, depth), columns) = (left.dim(), right.ncols());
    assert_eq!(right.nrows(), depth, "the inner sizes of a product agree");
    assert_eq!(out.len(), rows * columns, "the output fits the product");
    let parallelism = match threads_for(rows * depth * columns) {
        1 => Parallelism::None,
        threads => Parallelism::Rayon(threads),
    };
    // SAFETY: each view is valid for its own shape and strides, `out` was checked to hold
    // rows × columns values, and being borrowed mutably it overlaps neither view.
    unsafe {
        gemm::gemm(
            rows,
            columns,
            depth,
            out.as_mut_ptr(),
            1,
            columns as isize,
            accumulate,
            left.as_ptr(),
            left.strides()[1],
            left.strides()[0],
            right.as_ptr(),
            right.strides()[1],
            right.strides()[0],
            1.0,
            1.0,
            false,
            false,
            false,
            parallelism,
        );
    }
}
