//! The hooks that decide on evaluations: the best checkpoint, plateaus and early stopping.
//!
//! Training stands still at the step being evaluated, so in sync mode each decision falls on the
//! same step in any cluster. A leader that lacks a decision evaluates again, and comes to the same.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::job::{EvaluateSpec, Metric};
use crate::model::Metrics;
use crate::protocol::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub metrics: Metrics,
    /// With `keep_best`.
    pub checkpoint: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Judge {
    /// The step of the last evaluation, and its result.
    pub last: Option<(u64, Metrics)>,
    pub best: Option<Best>,
    since_best: u64,
    since_reduction: u64,
    pub rate_factor: f32,
}

impl Default for Judge {
    fn default() -> Self {
        Self {
            last: None,
            best: None,
            since_best: 0,
            since_reduction: 0,
            rate_factor: 1.0,
        }
    }
}

/// Higher is better. `None` if the model or the rows have no such metric.
fn score(metric: Metric, metrics: &Metrics) -> Option<f64> {
    match metric {
        Metric::Loss => Some(-metrics.loss),
        Metric::Accuracy => metrics.accuracy,
        Metric::Auc => metrics.auc,
        Metric::LogLoss => metrics.log_loss.map(|loss| -loss),
        Metric::GroupAuc => metrics.group_auc,
        Metric::TopKAccuracy => metrics.top_k_accuracy,
        Metric::Rmse => metrics.rmse.map(|rmse| -rmse),
    }
}

impl Judge {
    pub fn evaluated_at(&self) -> Option<u64> {
        self.last.as_ref().map(|(step, _)| *step)
    }

    pub fn wants_to_stop(&self, spec: &EvaluateSpec) -> bool {
        spec.early_stopping
            .is_some_and(|stopping| self.since_best >= stopping.patience)
    }

    pub fn kept_best(&self, spec: &EvaluateSpec) -> Option<&Best> {
        self.best
            .as_ref()
            .filter(|best| spec.keep_best && best.checkpoint.is_some())
    }

    pub fn evaluated(&mut self, spec: &EvaluateSpec, result: Best) -> Result<()> {
        self.last = Some((result.step, result.metrics.clone()));
        if !spec.decides() {
            return Ok(());
        }
        let new = score(spec.metric, &result.metrics);
        ensure!(
            new.is_some(),
            "these rows give no evaluate.metric; choose loss, or add rows of each class"
        );
        let old = self
            .best
            .as_ref()
            .and_then(|best| score(spec.metric, &best.metrics));
        if new > old.map(|old| old + spec.min_delta) && new.is_some_and(f64::is_finite) {
            (self.best, self.since_best, self.since_reduction) = (Some(result), 0, 0);
            return Ok(());
        }
        self.since_best += 1;
        self.since_reduction += 1;
        if let Some(plateau) = spec
            .reduce_on_plateau
            .filter(|p| self.since_reduction >= p.patience)
        {
            (self.rate_factor, self.since_reduction) = (self.rate_factor * plateau.factor, 0);
            info!(
                "plateau at step {}: learning rates are now times {}",
                result.step, self.rate_factor
            );
        }
        if self.wants_to_stop(spec) {
            info!(
                "stopping early at step {}: {} evaluations without improvement",
                result.step, self.since_best
            );
        }
        Ok(())
    }
}
