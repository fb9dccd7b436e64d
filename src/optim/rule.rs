//! An optimizer with all its settings. The defaults are TensorFlow 1's, and Keras's for AdamW.
//! A Python model has PyTorch's Adam, AdamW and `weight_decay`.

use serde::{Deserialize, Serialize};

use super::schedule;
use super::update::Update;
use crate::job::{OptimizerKind, OptimizerSpec, ScheduleSpec, ScheduleSteps};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub method: Method,
    pub learning_rate: f64,
    pub penalties: Penalties,
    pub schedule: Option<ScheduleSpec>,
    /// Only in a job with a refit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runs: Option<ScheduleSteps>,
    /// The steps behind state that a warm start took over, for Adam's bias correction.
    #[serde(default)]
    pub steps_before: u64,
    /// Adam adds its ε after the bias correction, and not before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_torch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Frozen,
    /// Follows what is pushed in place of a gradient, by this share of the gap at each step.
    MovingAverage {
        gain: f64,
    },
    /// Takes the values that are pushed: the lanes' mean, or the first lane's if they are `exact`.
    Buffer {
        exact: bool,
    },
    Sgd,
    Momentum {
        momentum: f64,
        nesterov: bool,
    },
    Adagrad {
        initial_accumulator: f64,
        epsilon: f64,
        /// A table's row has one accumulator.
        rowwise: bool,
    },
    RmsProp {
        initial_accumulator: f64,
        rho: f64,
        momentum: f64,
        epsilon: f64,
        centered: bool,
    },
    Adam {
        beta1: f64,
        beta2: f64,
        epsilon: f64,
    },
    Ftrl {
        initial_accumulator: f64,
        l2_shrinkage: f64,
        beta: f64,
        learning_rate_power: f64,
    },
}

/// What pulls weights towards zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Penalties {
    pub l1: f64,
    pub l2: f64,
    pub weight_decay: f64,
}

impl Method {
    fn of(spec: &OptimizerSpec, is_torch: bool) -> Self {
        let adam = |epsilon| Self::Adam {
            beta1: spec.beta1.unwrap_or(0.9),
            beta2: spec.beta2.unwrap_or(0.999),
            epsilon: spec.epsilon.unwrap_or(epsilon),
        };
        match spec.chosen_kind() {
            OptimizerKind::Sgd => Self::Sgd,
            kind @ (OptimizerKind::Momentum | OptimizerKind::Nesterov) => Self::Momentum {
                momentum: spec.momentum.unwrap_or(0.9),
                nesterov: kind == OptimizerKind::Nesterov,
            },
            kind @ (OptimizerKind::Adagrad | OptimizerKind::RowwiseAdagrad) => Self::Adagrad {
                rowwise: kind == OptimizerKind::RowwiseAdagrad,
                initial_accumulator: spec.initial_accumulator.unwrap_or(0.1),
                epsilon: spec.epsilon.unwrap_or(0.0),
            },
            OptimizerKind::Rmsprop => Self::RmsProp {
                initial_accumulator: spec.initial_accumulator.unwrap_or(1.0),
                rho: spec.rho.unwrap_or(0.9),
                momentum: spec.momentum.unwrap_or(0.0),
                epsilon: spec.epsilon.unwrap_or(1e-10),
                centered: spec.centered.unwrap_or(false),
            },
            OptimizerKind::Adam => adam(1e-8),
            OptimizerKind::Adamw => adam(if is_torch { 1e-8 } else { 1e-7 }),
            OptimizerKind::Ftrl => Self::Ftrl {
                initial_accumulator: spec.initial_accumulator.unwrap_or(0.1),
                l2_shrinkage: spec.l2_shrinkage.unwrap_or(0.0),
                beta: spec.beta.unwrap_or(0.0),
                learning_rate_power: spec.learning_rate_power.unwrap_or(-0.5),
            },
        }
    }
}

impl Rule {
    /// A method that has no learning rate.
    pub fn fixed(method: Method) -> Self {
        Self {
            method,
            learning_rate: 0.0,
            penalties: Penalties::default(),
            schedule: None,
            runs: None,
            steps_before: 0,
            is_torch: false,
        }
    }

    pub fn is_buffer(&self) -> bool {
        matches!(self.method, Method::Buffer { .. })
    }

    pub fn is_frozen(&self) -> bool {
        self.method == Method::Frozen
    }

    /// Whether what is pushed for it is a gradient.
    pub fn is_optimizer(&self) -> bool {
        !matches!(
            self.method,
            Method::Frozen | Method::MovingAverage { .. } | Method::Buffer { .. }
        )
    }

    /// From the settings in force for one variable or table.
    pub fn new(spec: OptimizerSpec, is_torch: bool) -> Self {
        let method = Method::of(&spec, is_torch);
        let learning_rate = match method {
            Method::Frozen | Method::MovingAverage { .. } | Method::Buffer { .. } => 0.0,
            Method::Sgd | Method::Momentum { .. } => 0.01,
            Method::Adagrad { .. } | Method::Ftrl { .. } => 0.05,
            Method::RmsProp { .. } | Method::Adam { .. } => 0.001,
        };
        // Only AdamW's decay bypasses the gradient.
        let (weight_decay, in_gradient) = match (spec.chosen_kind(), spec.weight_decay) {
            (OptimizerKind::Adamw, None) => (if is_torch { 0.01 } else { 0.004 }, 0.0),
            (OptimizerKind::Adamw, Some(decay)) => (decay, 0.0),
            (_, decay) => (0.0, decay.unwrap_or(0.0)),
        };
        Self {
            method,
            learning_rate: spec.learning_rate.unwrap_or(learning_rate),
            penalties: Penalties {
                l1: spec.l1.unwrap_or(0.0),
                l2: spec.l2.unwrap_or(0.0) + in_gradient / 2.0,
                weight_decay,
            },
            schedule: spec.schedule,
            runs: None,
            steps_before: 0,
            is_torch,
        }
    }

    /// With a schedule that lasts so many steps, unless it has a length of its own.
    pub fn lasting(self, steps: ScheduleSteps) -> Self {
        Self {
            schedule: self.schedule.map(|schedule| schedule.lasting(steps.first)),
            runs: (steps.refit > 0).then_some(steps),
            ..self
        }
    }

    /// The rule of an optimizer section written as JSON.
    #[cfg(test)]
    pub fn from_json(section: serde_json::Value) -> Self {
        let spec: OptimizerSpec = serde_json::from_value(section).unwrap();
        spec.validate(false).unwrap();
        Self::new(spec, false)
    }

    /// The floats of state that each weight has.
    pub fn slots(&self) -> usize {
        match self.method {
            Method::Frozen | Method::MovingAverage { .. } | Method::Buffer { .. } | Method::Sgd => {
                0
            }
            Method::Momentum { .. } | Method::Adagrad { .. } => 1,
            Method::RmsProp {
                momentum, centered, ..
            } => 1 + usize::from(centered) + usize::from(momentum > 0.0),
            Method::Adam { .. } | Method::Ftrl { .. } => 2,
        }
    }

    /// The floats of state in a table's row of `dim` weights.
    pub fn row_state_len(&self, dim: usize) -> usize {
        match self.method {
            Method::Adagrad { rowwise: true, .. } => 1,
            _ => dim * self.slots(),
        }
    }

    pub fn initial_slot(&self, slot: usize) -> f32 {
        match self.method {
            Method::Adagrad {
                initial_accumulator,
                ..
            }
            | Method::RmsProp {
                initial_accumulator,
                ..
            }
            | Method::Ftrl {
                initial_accumulator,
                ..
            } if slot == 0 => initial_accumulator as f32,
            _ => 0.0,
        }
    }

    /// For `len` weights, slot after slot.
    pub fn initial_state(&self, len: usize) -> Vec<f32> {
        let slot = |slot| std::iter::repeat_n(self.initial_slot(slot), len);
        (0..self.slots()).flat_map(slot).collect()
    }

    /// Whether state that `other` has kept means the same here.
    pub fn shares_state_with(&self, other: &Self) -> bool {
        let is_centered =
            |rule: &Self| matches!(rule.method, Method::RmsProp { centered: true, .. });
        let form = |rule: &Self| {
            (
                std::mem::discriminant(&rule.method),
                rule.slots(),
                rule.row_state_len(2),
                is_centered(rule),
            )
        };
        form(self) == form(other)
    }

    /// FTRL computes each weight from its state, so weights from elsewhere need the state that gives them.
    pub fn fit_state(&self, weights: &[f32], state: &mut [f32]) {
        let Method::Ftrl {
            beta,
            learning_rate_power,
            ..
        } = self.method
        else {
            return;
        };
        let rate = f64::from(self.rate_at(1));
        let threshold = rate * self.penalties.l1;
        let damping = beta + 2.0 * rate * self.penalties.l2;
        let (squares, linear) = state.split_at_mut(weights.len());
        for ((&weight, &squares), linear) in weights.iter().zip(&*squares).zip(linear) {
            let divisor = libm::pow(squares.into(), -learning_rate_power) + damping;
            *linear = match f64::from(weight) {
                0.0 => f64::from(*linear).clamp(-threshold, threshold),
                weight => -weight * divisor - threshold.copysign(weight),
            } as f32;
        }
    }

    /// The scheduled learning rate of update number `step`, counted from 1.
    pub fn rate_at(&self, step: u64) -> f32 {
        let schedule = self.schedule.as_ref();
        let step = self.runs.map_or(step, |runs| runs.in_first_run(step));
        (self.learning_rate
            * schedule.map_or(1.0, |schedule| schedule::factor(schedule, step.max(1))))
            as f32
    }

    /// The arithmetic of update number `step`, counted from 1.
    pub fn at_step(&self, step: u64) -> Update {
        self.at(step, step)
    }

    /// With the rate of `step`, for state that has had so many `updates`, this one included.
    pub fn at(&self, step: u64, updates: u64) -> Update {
        let updates = updates.max(1).saturating_add(self.steps_before);
        let debias = |beta| 1.0 - libm::pow(beta, updates as f64);
        let (mut method, mut bias_correction) = (self.method, 1.0);
        if let Method::Adam {
            beta1,
            beta2,
            epsilon,
        } = &mut method
        {
            bias_correction = (debias(*beta2).sqrt() / debias(*beta1)) as f32;
            if self.is_torch {
                *epsilon *= debias(*beta2).sqrt();
            }
        }
        Update {
            method,
            penalties: self.penalties,
            rate: self.rate_at(step),
            bias_correction,
            staleness: 0,
        }
    }
}
