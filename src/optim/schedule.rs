//! The learning rate's factor at each step.

use std::f64::consts::PI;

use crate::job::{ScheduleKind, ScheduleSpec};

/// `step` counts from 1. The decays are TensorFlow's, at the steps finished since the warm-up.
pub(super) fn factor(schedule: &ScheduleSpec, step: u64) -> f64 {
    let warmup = match schedule.warmup_steps {
        steps if step < steps => step as f64 / steps as f64,
        _ => 1.0,
    };
    let finished = (step - 1).saturating_sub(schedule.warmup_steps);
    let periods = finished as f64 / schedule.decay_steps.unwrap_or(1) as f64;
    let decay = match schedule.kind {
        ScheduleKind::Constant => 1.0,
        ScheduleKind::Piecewise => {
            let boundaries = schedule.boundaries.as_deref().unwrap_or_default();
            let factors = schedule.factors.as_deref().unwrap_or_default();
            let piece = boundaries.partition_point(|&last| last < step);
            factors.get(piece).copied().unwrap_or(1.0)
        }
        ScheduleKind::Exponential => {
            let power = if schedule.staircase == Some(true) {
                periods.floor()
            } else {
                periods
            };
            libm::pow(schedule.decay_rate.unwrap_or(1.0), power)
        }
        ScheduleKind::Cosine => {
            let floor = schedule.final_factor.unwrap_or(0.0);
            floor + (1.0 - floor) * (1.0 + libm::cos(PI * periods.min(1.0))) / 2.0
        }
    };
    warmup * decay
}
