//! The model: a graph of layers with its losses and metrics.

mod layout;

pub use layout::{Init, Layout, Table, Variable, shard_of};
