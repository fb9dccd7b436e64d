//! A slice of the weights with its optimizer state and its ledger.

mod exchange;
pub mod flaw;
mod machine;
mod store;
mod transfer;
mod update;

pub use machine::{Done, Output, Shard, Task};
pub use transfer::{Disk, PartProgress};
use update::Serve;

#[cfg(test)]
pub use store::testing;
pub use store::{
    Budget, Contribution, Portion, Rows, Run, Store, bytes_per_row, dense_bytes, dense_range,
};
