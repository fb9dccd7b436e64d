//! Matrix products, vector loops and seeded randomness. No result depends on the thread count.

mod arrays;
mod bf16;
mod blocks;
mod buffer;
mod channels;
pub mod convolution;
mod matrix;
pub mod neighbours;
pub mod normalization;
pub mod normalized_depthwise;
mod pack;
mod pooled;
mod processor;
mod random;
mod sliding;
mod sparse;
mod threads;
mod tile;
mod vector;
mod view;
mod winograd;

pub use arrays::{flat, flat_mut, matrix, matrix_mut, rows, rows_mut};
pub use bf16::Precision;
pub use buffer::{AlignedVec, recycle, recycled};
pub use channels::PerChannel;
pub use matrix::{Epilogue, matmul};
pub use pooled::MaxPoolGradient;
pub use random::{
    GOLDEN_GAMMA, Rng, SCRAMBLE_MULTIPLIERS, SCRAMBLE_SHIFTS, mix, mix_name, shuffle, unit,
};
pub use sliding::Sliding;
#[cfg(test)]
pub use threads::on_threads;
pub use threads::{parallel_for, set_threads};
pub use vector::{
    add_scaled, all_finite, clamp, flush, prefetch, scale_into, sum_of_squares, vectorized,
};

#[cfg(test)]
mod tests;
