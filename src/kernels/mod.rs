//! Matrix products, vector loops and seeded randomness. No result depends on the thread count.

mod blocks;
mod columns;
pub mod convolution;
mod floats;
mod matrix;
pub mod neighbours;
pub mod normalization;
mod pack;
mod pooled;
mod random;
mod sliding;
mod sparse;
mod threads;
mod tile;
mod vector;
mod view;

pub use columns::Columns;
pub use floats::{Floats, recycle, recycled};
pub use matrix::{Finish, product};
pub use pooled::Pooled;
pub use random::{
    GOLDEN_GAMMA, Rng, SCRAMBLE_MULTIPLIERS, SCRAMBLE_SHIFTS, mix, mix_name, shuffle, unit,
};
pub use sliding::Sliding;
#[cfg(test)]
pub use threads::on_threads;
pub use threads::{set_threads, share};
pub use vector::{
    add_scaled, all_finite, clamp, flush, prefetch, scale_into, sum_of_squares, vectorized,
};
pub use view::matrix;

#[cfg(test)]
mod tests;
