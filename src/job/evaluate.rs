//! The job's `evaluate` section: scoring during training, and what is decided on it.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Job, Metric};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct EvaluateSpec {
    pub every_steps: Option<u64>,
    /// Left out with `every_steps`: each epoch if a decision needs it, else only at the end.
    pub every_epochs: Option<u64>,
    pub metric: Metric,
    /// Left out: what the metric's name implies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub higher_is_better: Option<bool>,
    /// A smaller gain in the metric is no improvement.
    pub min_delta: f64,
    /// The model is then the checkpoint that scored best, not the last one.
    pub keep_best: bool,
    pub early_stopping: Option<EarlyStoppingSpec>,
    pub reduce_on_plateau: Option<PlateauSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EarlyStoppingSpec {
    /// Training stops after this many evaluations without improvement.
    pub patience: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PlateauSpec {
    /// Every rate is multiplied by `factor` after this many evaluations without improvement.
    pub patience: u64,
    pub factor: f32,
}

impl EvaluateSpec {
    pub fn decides(&self) -> bool {
        self.keep_best || self.early_stopping.is_some() || self.reduce_on_plateau.is_some()
    }

    pub fn runs_in_training(&self) -> bool {
        self.decides() || self.every_steps.is_some() || self.every_epochs.is_some()
    }

    fn is_higher_better(&self) -> Option<bool> {
        self.higher_is_better.or(self.metric.is_higher_better())
    }

    /// Of an evaluation's result. Higher is better, and `None` is undefined or not finite.
    pub fn score(&self, result: &Value) -> Option<f64> {
        let value = self.metric.value(result)?;
        Some(if self.is_higher_better()? {
            value
        } else {
            -value
        })
    }

    pub(super) fn validate(&self, job: &Job) -> Result<()> {
        // A Python model names its own.
        if !job.is_python() {
            self.metric.validate()?;
        }
        ensure!(
            self.is_higher_better().is_some() || !self.decides(),
            "evaluate.metric is {:?}, whose name does not say which way is better; set evaluate.higher_is_better",
            self.metric.0
        );
        let counts = [
            ("every_steps", self.every_steps),
            ("every_epochs", self.every_epochs),
            (
                "early_stopping.patience",
                self.early_stopping.map(|spec| spec.patience),
            ),
            (
                "reduce_on_plateau.patience",
                self.reduce_on_plateau.map(|spec| spec.patience),
            ),
        ];
        for (key, count) in counts {
            ensure!(count != Some(0), "evaluate.{key} is 0; use 1 or more");
        }
        ensure!(
            self.every_steps.is_none() || self.every_epochs.is_none(),
            "evaluate.every_steps and evaluate.every_epochs are both set; keep one"
        );
        ensure!(
            job.has_data()
                || job.has_dataset()
                || self.every_steps.is_some()
                || !self.runs_in_training(),
            "a job without data has no epochs; set evaluate.every_steps"
        );
        ensure!(
            self.min_delta >= 0.0,
            "evaluate.min_delta is {}; use 0 or more",
            self.min_delta
        );
        if let Some(PlateauSpec { factor, .. }) = self.reduce_on_plateau {
            ensure!(
                factor > 0.0 && factor < 1.0,
                "evaluate.reduce_on_plateau.factor is {factor}; use a number between 0 and 1"
            );
        }
        Ok(())
    }
}
