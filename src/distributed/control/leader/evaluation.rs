//! When the next evaluation is due, and its course. The workers score while the shards are closed.

use serde_json::Value;

use super::Term;
use super::hooks::Hooks;
use crate::distributed::control::{Accumulator, ResolvedJob, WatchedValues};
use crate::distributed::protocol::{AuxKind, Code, Evaluate, Ledger, Outcome};

#[derive(Default)]
pub struct Evaluation {
    pub next_step: u64,
    /// Of the one that is running.
    sums: Option<Box<dyn Accumulator>>,
    /// The last one's decisions have not yet been sent to the shards.
    pub is_unsent: bool,
}

impl Evaluation {
    /// The first multiple that is not yet evaluated, and that no step has gone past. The step before
    /// a refit is always evaluated, and none after it.
    pub fn schedule(&mut self, job: &ResolvedJob, done: &Ledger, hooks: &Hooks) {
        let (spec, policy) = (&job.job.evaluate, &hooks.policy);
        let by_epochs = (job.plan.epoch_steps()).saturating_mul(spec.every_epochs.unwrap_or(1));
        let every = spec.every_steps.unwrap_or(by_epochs);
        let earliest = done.end().max(policy.evaluated_at().unwrap_or(0) + 1);
        let next = earliest.checked_next_multiple_of(every);
        // New files have no epochs.
        let is_counted = |&next: &u64| spec.every_steps.is_some() || next <= job.plan.steps();
        let next = next.filter(|_| spec.runs_in_training()).filter(is_counted);
        let unscored_best = hooks
            .marked_best
            .filter(|&step| spec.keep_best && step == earliest);
        let next = unscored_best.or(next).unwrap_or(u64::MAX);
        self.next_step = match job.plan.last_scored_step() {
            last if earliest <= last => next.min(last),
            _ => u64::MAX,
        };
    }

    pub fn is_due(&self, done: &Ledger) -> bool {
        done.covers(0..self.next_step)
    }

    pub fn is_running(&self) -> bool {
        self.sums.is_some()
    }

    pub fn begin(&mut self, step: u64, job: &ResolvedJob, term: &mut Term) {
        let task = |batch| AuxKind::Evaluate(Evaluate { step, batch });
        term.aux
            .replace((0..job.plan.eval_batches() as u64).map(task).collect());
        self.sums = Some(job.details.accumulator());
    }

    pub fn cancel(&mut self, term: &mut Term) {
        term.aux.replace(Vec::new());
        self.sums = None;
    }

    /// Adds the batches that have come in. After the last, gives the metrics.
    pub fn advance(&mut self, term: &mut Term) -> Result<Option<(Value, WatchedValues)>, Outcome> {
        if let Some(sums) = &mut self.sums {
            let added = term
                .aux
                .gathered
                .drain(..)
                .try_for_each(|batch| sums.add(&batch));
            added.map_err(|error| Outcome::from_error(Code::Failed, &error))?;
        }
        let sums = self.sums.take_if(|_| term.aux.is_finished());
        Ok(sums.map(|sums| sums.finish()))
    }
}
