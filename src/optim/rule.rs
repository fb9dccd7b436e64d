//! An optimizer with all its settings. The defaults are those of TensorFlow 1.

use serde::{Deserialize, Serialize};

use super::update::{Adagrad, Adam, Ftrl, Sgd, Update};
use crate::job::{OptimizerKind, OptimizerSpec};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Sgd {
        learning_rate: f64,
    },
    Adagrad {
        learning_rate: f64,
        initial_accumulator: f64,
        epsilon: f64,
    },
    Adam {
        learning_rate: f64,
        beta1: f64,
        beta2: f64,
        epsilon: f64,
    },
    Ftrl {
        learning_rate: f64,
        initial_accumulator: f64,
        l1: f64,
        l2: f64,
        l2_shrinkage: f64,
        beta: f64,
        learning_rate_power: f64,
    },
}

impl Rule {
    /// The rule that a job's `optimizer` section gives the named variable or table.
    pub fn for_variable(optimizer: &OptimizerSpec, variable: &str) -> Self {
        let spec = optimizer.for_variable(variable);
        match spec.chosen_kind() {
            OptimizerKind::Sgd => Self::Sgd {
                learning_rate: spec.learning_rate.unwrap_or(0.01),
            },
            OptimizerKind::Adagrad => Self::Adagrad {
                learning_rate: spec.learning_rate.unwrap_or(0.05),
                initial_accumulator: spec.initial_accumulator.unwrap_or(0.1),
                epsilon: spec.epsilon.unwrap_or(0.0),
            },
            OptimizerKind::Adam => Self::Adam {
                learning_rate: spec.learning_rate.unwrap_or(0.001),
                beta1: spec.beta1.unwrap_or(0.9),
                beta2: spec.beta2.unwrap_or(0.999),
                epsilon: spec.epsilon.unwrap_or(1e-8),
            },
            OptimizerKind::Ftrl => Self::Ftrl {
                learning_rate: spec.learning_rate.unwrap_or(0.05),
                initial_accumulator: spec.initial_accumulator.unwrap_or(0.1),
                l1: spec.l1.unwrap_or(0.0),
                l2: spec.l2.unwrap_or(0.0),
                l2_shrinkage: spec.l2_shrinkage.unwrap_or(0.0),
                beta: spec.beta.unwrap_or(0.0),
                learning_rate_power: spec.learning_rate_power.unwrap_or(-0.5),
            },
        }
    }

    /// The floats of state that each weight has.
    pub fn slots(&self) -> usize {
        match self {
            Self::Sgd { .. } => 0,
            Self::Adagrad { .. } => 1,
            Self::Adam { .. } | Self::Ftrl { .. } => 2,
        }
    }

    pub fn initial_slot(&self, slot: usize) -> f32 {
        match *self {
            Self::Adagrad {
                initial_accumulator,
                ..
            }
            | Self::Ftrl {
                initial_accumulator,
                ..
            } if slot == 0 => initial_accumulator as f32,
            _ => 0.0,
        }
    }

    /// The arithmetic of update number `step`, counted from 1.
    pub fn at_step(&self, step: u64) -> Update {
        match *self {
            Self::Sgd { learning_rate } => Update::Sgd(Sgd {
                rate: learning_rate as f32,
            }),
            Self::Adagrad {
                learning_rate,
                epsilon,
                ..
            } => Update::Adagrad(Adagrad {
                rate: learning_rate as f32,
                epsilon: epsilon as f32,
            }),
            Self::Adam {
                learning_rate,
                beta1,
                beta2,
                epsilon,
            } => {
                let warmed = |beta| 1.0 - libm::pow(beta, step.max(1) as f64);
                Update::Adam(Adam {
                    rate: (learning_rate * warmed(beta2).sqrt() / warmed(beta1)) as f32,
                    mean_gain: (1.0 - beta1) as f32,
                    square_gain: (1.0 - beta2) as f32,
                    epsilon: epsilon as f32,
                })
            }
            Self::Ftrl {
                learning_rate,
                l1,
                l2,
                l2_shrinkage,
                beta,
                learning_rate_power,
                ..
            } => Update::Ftrl(Ftrl {
                inverse_rate: learning_rate.recip() as f32,
                power: -learning_rate_power as f32,
                l1: l1 as f32,
                damping: (beta / learning_rate + 2.0 * l2) as f32,
                shrinkage: (2.0 * l2_shrinkage) as f32,
            }),
        }
    }
}
