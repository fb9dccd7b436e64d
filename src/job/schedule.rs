//! `optimizer.schedule`: how the learning rate changes with the step. See `docs/models.md`.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::model::refuse_other_keys;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ScheduleKind {
    #[default]
    Constant,
    Piecewise,
    Exponential,
    Cosine,
}

/// It yields a factor on the learning rate. Which keys apply depends on `type`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ScheduleSpec {
    #[serde(rename = "type")]
    pub kind: ScheduleKind,
    /// The rate rises evenly over this many steps. Any decay starts after them.
    pub warmup_steps: u64,
    /// The last step of each piece but the last.
    pub boundaries: Option<Vec<u64>>,
    /// One for each piece.
    pub factors: Option<Vec<f64>>,
    /// Left out: the steps from the warm-up to the end of `train.epochs`.
    pub decay_steps: Option<u64>,
    /// The factor after each `decay_steps`.
    pub decay_rate: Option<f64>,
    /// Whether an exponential decay comes in jumps.
    pub staircase: Option<bool>,
    /// Where a cosine decay ends. Left out: 0.
    pub final_factor: Option<f64>,
}

/// The steps over which a job runs through its schedules, and then those of its refit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleSteps {
    pub first: u64,
    pub refit: u64,
}

impl From<u64> for ScheduleSteps {
    fn from(first: u64) -> Self {
        Self { first, refit: 0 }
    }
}

impl ScheduleSteps {
    pub fn times(self, factor: u64) -> Self {
        Self {
            first: self.first.saturating_mul(factor),
            refit: self.refit.saturating_mul(factor),
        }
    }

    /// The step of the first run whose rate this one takes. Both count from 1.
    pub fn in_first_run(self, step: u64) -> u64 {
        match step.checked_sub(self.first + 1) {
            Some(done) => {
                1 + (u128::from(done) * u128::from(self.first) / u128::from(self.refit)) as u64
            }
            None => step,
        }
    }
}

/// Far above real use, and keeps any sensible rate finite.
const MAX_FACTOR: f64 = 1e6;

impl ScheduleSpec {
    /// Whether it decays, and leaves it to the job to say for how long.
    pub(super) fn follows_the_job(&self) -> bool {
        matches!(self.kind, ScheduleKind::Exponential | ScheduleKind::Cosine)
            && self.decay_steps.is_none()
    }

    /// With its length filled in, in a job of so many steps.
    pub fn lasting(mut self, steps: u64) -> Self {
        if self.follows_the_job() {
            self.decay_steps = Some(steps.saturating_sub(self.warmup_steps).max(1));
        }
        self
    }

    pub(super) fn validate(&self, key: &str) -> Result<()> {
        let (required, optional): (&[&str], &[&str]) = match self.kind {
            ScheduleKind::Constant => (&[], &[]),
            ScheduleKind::Piecewise => (&["boundaries", "factors"], &[]),
            ScheduleKind::Exponential if self.staircase == Some(true) => {
                (&["decay_steps", "decay_rate"], &["staircase"])
            }
            ScheduleKind::Exponential => (&["decay_rate"], &["decay_steps", "staircase"]),
            ScheduleKind::Cosine => (&[], &["decay_steps", "final_factor"]),
        };
        let given = [
            ("boundaries", self.boundaries.is_some()),
            ("factors", self.factors.is_some()),
            ("decay_steps", self.decay_steps.is_some()),
            ("decay_rate", self.decay_rate.is_some()),
            ("staircase", self.staircase.is_some()),
            ("final_factor", self.final_factor.is_some()),
        ];
        let owner = format!("a schedule of type {}", serde_json::to_string(&self.kind)?);
        let allowed = [&["warmup_steps"], required, optional].concat();
        refuse_other_keys(key, &owner, &given, &allowed)?;
        for name in required {
            ensure!(
                given.contains(&(name, true)),
                "{key}.{name} is missing; {owner} needs it"
            );
        }
        ensure!(
            self.decay_steps != Some(0),
            "{key}.decay_steps is 0; use 1 or more"
        );
        for (name, share) in [
            ("decay_rate", self.decay_rate),
            ("final_factor", self.final_factor),
        ] {
            if let Some(share) = share {
                ensure!(
                    (0.0..=1.0).contains(&share),
                    "{key}.{name} is {share}; use 0 to 1"
                );
            }
        }
        match (&self.boundaries, &self.factors) {
            (Some(boundaries), Some(factors)) => check_pieces(key, boundaries, factors),
            _ => Ok(()),
        }
    }
}

fn check_pieces(key: &str, boundaries: &[u64], factors: &[f64]) -> Result<()> {
    ensure!(
        boundaries.is_sorted_by(|a, b| a < b),
        "{key}.boundaries is {boundaries:?}; each step must be larger than the last"
    );
    ensure!(
        factors.len() == boundaries.len() + 1,
        "{key}.factors has {} entries; give {}, one more than there are boundaries",
        factors.len(),
        boundaries.len() + 1
    );
    for factor in factors {
        ensure!(
            (0.0..=MAX_FACTOR).contains(factor),
            "{key}.factors has {factor}; use 0 to {MAX_FACTOR}"
        );
    }
    Ok(())
}
