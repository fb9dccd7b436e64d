//! Optimizers: a [`Rule`] names one, and an [`Update`] is its arithmetic at one step.

mod rule;
mod update;

pub use rule::Rule;

#[cfg(test)]
mod tests;
