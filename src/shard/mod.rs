//! A slice of the weights with its optimizer state.

mod store;

#[cfg(test)]
pub use store::testing;
pub use store::{Contribution, Portion, Pulled, Rows, Run, Store, dense_range};
