//! Windows of local steps: what is pushed, and the optimizers inside and outside. See `docs/modes.md`.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Job, OptimizerKind, OptimizerSpec, ScheduleSpec};

/// For the weights' change. DiLoCo's 0.7 and 0.9 overshoot in a run of a few dozen windows.
const OUTER_RATE: f64 = 1.0;
const OUTER_MOMENTUM: f64 = 0.5;
/// A smaller rate is one for gradients.
const LEAST_OUTER_RATE: f64 = 0.1;

/// What a window pushes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WindowKind {
    /// Of the local steps' gradients.
    Sum,
    Mean,
    /// The mean of the batches' gradients, with no local step between them.
    Accumulate,
    /// The weights at its start, less those at its end.
    Change,
}

impl Job {
    /// `optimizer`, with the defaults of `train.window`.
    pub fn shard_optimizer(&self) -> OptimizerSpec {
        let mut outer = self.optimizer.clone();
        if self.train.window == WindowKind::Change {
            outer.kind.get_or_insert(OptimizerKind::Nesterov);
            fill_in_for_change(&mut outer);
            outer.groups.iter_mut().for_each(fill_in_for_change);
        }
        outer
    }

    /// `None` if a worker makes no step of its own.
    pub fn local_optimizer(&self) -> Option<OptimizerSpec> {
        let given = self.train.local_optimizer.clone();
        match self.train.window {
            WindowKind::Change => Some(given.unwrap_or_default()),
            WindowKind::Sum | WindowKind::Mean if self.train.local_steps > 1 => {
                given.or_else(|| Some(self.optimizer.clone()))
            }
            _ => None,
        }
    }

    /// Whether the local schedules count the job's batches, and not a worker's own updates. When the
    /// change is pushed, the local steps are the training.
    pub fn local_schedules_span_the_job(&self) -> bool {
        let local = (self.train.local_optimizer.as_ref()).unwrap_or(&self.optimizer);
        let sections = std::iter::once(local).chain(&local.groups);
        let mut schedules = sections.flat_map(|section| &section.schedule);
        self.train.window == WindowKind::Change || schedules.any(ScheduleSpec::follows_the_job)
    }

    /// Else a step is one batch's gradient.
    pub fn has_windows(&self) -> bool {
        self.train.local_steps > 1 || self.train.window == WindowKind::Change
    }

    pub(super) fn validate_window(&self) -> Result<()> {
        let window = self.train.window;
        let Some(local) = &self.train.local_optimizer else {
            let rate = self.shard_optimizer().learning_rate;
            ensure!(
                window != WindowKind::Change || rate >= Some(LEAST_OUTER_RATE),
                "with train.window \"change\", optimizer is applied to a whole window's change, but its settings are those for gradients; move them to train.local_optimizer"
            );
            return Ok(());
        };
        ensure!(
            window != WindowKind::Accumulate,
            "train.window \"accumulate\" makes no local step; remove train.local_optimizer"
        );
        local.validate_as("train.local_optimizer", self.is_python())
    }
}

fn fill_in_for_change(section: &mut OptimizerSpec) {
    use OptimizerKind::{Momentum, Nesterov, Sgd};
    if let Some(Momentum | Nesterov) = section.kind {
        section.momentum.get_or_insert(OUTER_MOMENTUM);
    }
    if let Some(Sgd | Momentum | Nesterov) = section.kind {
        section.learning_rate.get_or_insert(OUTER_RATE);
    }
}
