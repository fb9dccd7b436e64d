//! A slice of the weights with its optimizer state and its ledger.

mod exchange;
pub mod flaw;
mod machine;
mod store;
mod transfer;
mod update;

pub use machine::{Done, Output, Shard, ShardWork};
pub use transfer::{Disk, PartProgress};
use update::Serve;
pub use update::{Update, gather};

#[cfg(test)]
pub use store::testing;
pub use store::{
    Budget, DenseSlice, PartContents, Rows, ShardGradient, Store, bytes_per_row, dense_bytes,
};
