//! The job file: its keys and their ranges.

mod train;

pub use train::{CheckpointSpec, LogSpec, Mode, TimeoutSpec, TrainSpec};
