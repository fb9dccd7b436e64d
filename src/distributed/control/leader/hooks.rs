//! The hooks that decide on evaluations: the best checkpoint, plateaus and early stopping.
//!
//! Training stands still at the step being evaluated, so in sync mode each decision falls on the
//! same step in any cluster. A leader that lacks a decision evaluates again, and comes to the same.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::info;

use crate::distributed::protocol::CheckpointId;
use crate::job::EvaluateSpec;

/// Kept on the shards and in checkpoints, so that it outlives a leader.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hooks {
    #[serde(rename = "judge")]
    pub policy: EvalPolicy,
    pub recoveries: u64,
    /// The step of a best checkpoint that the job has resumed from. That checkpoint was written before
    /// its score was known, and a job's last evaluation may lie between the regular ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub marked_best: Option<u64>,
}

impl Hooks {
    pub fn to_json(&self) -> Value {
        json!(self)
    }

    /// Keeps the later of two states of one era.
    pub fn adopt(&mut self, state: &Value) {
        let other = Self::deserialize(state).unwrap_or_default();
        self.recoveries = self.recoveries.max(other.recoveries);
        self.marked_best = self.marked_best.max(other.marked_best);
        if other.policy.evaluated_at() > self.policy.evaluated_at() {
            self.policy = other.policy;
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub metrics: Value,
    /// With `keep_best`.
    pub checkpoint: Option<CheckpointId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct EvalPolicy {
    /// The step of the last evaluation, and its result.
    pub last: Option<(u64, Value)>,
    pub best: Option<Best>,
    since_best: u64,
    since_reduction: u64,
    pub rate_factor: f32,
}

impl Default for EvalPolicy {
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

impl EvalPolicy {
    pub fn evaluated_at(&self) -> Option<u64> {
        self.last.as_ref().map(|(step, _)| *step)
    }

    /// A resumed job may have other hooks than those that decided so far.
    pub fn follow(&mut self, spec: &EvaluateSpec) {
        if spec.reduce_on_plateau.is_none() {
            self.rate_factor = 1.0;
        }
        if let Some(best) = self.best.as_mut().filter(|_| !spec.keep_best) {
            best.checkpoint = None;
        }
        if let Some(best) = self
            .best
            .take_if(|best| spec.keep_best && best.checkpoint.is_none())
        {
            info!(
                "the best model so far, of step {}, was not kept, so evaluate.keep_best starts anew",
                best.step
            );
        }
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

    pub fn evaluated(&mut self, spec: &EvaluateSpec, result: Best) {
        self.last = Some((result.step, result.metrics.clone()));
        if !spec.decides() {
            return;
        }
        // One that is undefined, like a precision without a positive prediction, is no improvement.
        let new = spec.score(&result.metrics);
        let old = self
            .best
            .as_ref()
            .and_then(|best| spec.score(&best.metrics));
        if new > old.map(|old| old + spec.min_delta) {
            (self.best, self.since_best, self.since_reduction) = (Some(result), 0, 0);
            return;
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
    }
}
