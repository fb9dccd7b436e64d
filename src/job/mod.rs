//! The job file: its keys and their ranges.

mod model;
mod optimizer;
mod train;

pub use model::{
    Activation, Combiner, HeadKind, HeadSpec, InitSpec, LayerKind, LayerSpec, MAX_LAYER_WIDTH,
    ModelSpec, Preset, RegressionLoss,
};
pub use optimizer::{OptimizerKind, OptimizerSpec};
pub use train::{CheckpointSpec, LogSpec, Mode, TimeoutSpec, TrainSpec};
