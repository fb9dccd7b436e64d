//! Matrix products, vector loops and seeded randomness. No result depends on the thread count.

mod matrix;
mod random;
mod threads;
mod vector;

pub use matrix::{matrix, product};
pub use random::{
    GOLDEN_GAMMA, Rng, SCRAMBLE_MULTIPLIERS, SCRAMBLE_SHIFTS, mix, mix_name, shuffle, unit,
};
pub use threads::{among_threads, set_threads};
pub use vector::{add_scaled, all_finite, flush, scale_into, sum_of_squares, vectorized};

#[cfg(test)]
mod tests;
