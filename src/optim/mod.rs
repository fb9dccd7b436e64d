//! Optimizers: a [`Rule`] names one, and an `Update` is its arithmetic at one step.

mod formula;
mod rule;
mod schedule;
mod update;

pub use rule::{Method, Rule};
pub use update::Update;

#[cfg(test)]
mod tests;
