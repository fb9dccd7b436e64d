//! Optimizers: a [`Rule`] names one, and an `Update` is its arithmetic at one step.

mod formula;
mod rule;
mod schedule;
mod update;

pub use rule::{Method, Rule};

#[cfg(test)]
mod tests;
