//! Engines turn a batch and weights into gradients or outputs. `native` has the built-in layers,
//! and `python` runs a user's PyTorch model.
//!
//! Look-ups, clipping, heads and metrics stand outside, and serve every engine.

pub mod native;
pub mod python;
#[cfg(test)]
pub mod testing;
mod trained;

use std::sync::Arc;

use anyhow::Result;

use crate::data::{Batch, Survey};
use crate::job::Job;
use crate::model::{Gradients, Lookup, ModelDescription, Outputs, TrainOutput, Weights};
use crate::optim::Rule;
use native::{Graph, NativeEngine};
pub use python::Python;
use python::PythonEngine;
pub use trained::{NOT_OF_THE_MODEL, TrainedModel};

/// One batch, with the weights that it reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub batch: &'a Batch,
    /// Which row of its table each of the batch's ids has.
    pub lookup: &'a Lookup,
    pub weights: Weights<'a>,
}

/// The batches of one lane of one step, which are pushed as one.
pub struct Window<'a> {
    pub job: &'a Job,
    pub batches: &'a [(Batch, Lookup)],
    /// For each table, the ids of the rows in the weights and in the gradients.
    pub ids: &'a [Vec<u64>],
    /// Of the local steps: for each variable, then each table.
    pub rules: &'a [Rule],
    pub step: u64,
    pub first_batch_number: u64,
}

impl Window<'_> {
    /// Where the local schedule stands at a batch, if its optimizer has then made so many `updates`.
    pub fn schedule_step(&self, batch: u64, updates: u64) -> u64 {
        match self.job.local_schedules_span_the_job() {
            true => self.step * u64::from(self.job.train.local_steps) + batch + 1,
            false => updates,
        }
    }
}

/// A call may take long or fail, and several may run at once. None leaves a trace in the next.
pub trait Engine: Send + Sync {
    fn description(&self) -> &ModelDescription;

    /// A forward and a backward pass in training mode, which overwrites all of `out`. Whatever is
    /// random follows from the batch's number.
    fn gradients(&self, inputs: Inputs, number: u64, out: &mut Gradients) -> Result<TrainOutput>;

    /// A forward pass in evaluation mode.
    fn outputs(&self, inputs: Inputs) -> Result<Outputs>;

    /// The same for a batch without labels. Calls with one `version` have the same dense weights.
    fn predictions(&self, inputs: Inputs, _version: u64) -> Result<Outputs> {
        self.outputs(inputs)
    }

    /// That engine also has first values, whole windows and perhaps the rows.
    fn python(&self) -> Option<&PythonEngine> {
        None
    }
}

/// The job's engine. Its model must be the one that is `stored`, if any is.
pub fn build(
    job: &Job,
    survey: &Survey,
    stored: Option<&ModelDescription>,
    python: &Python,
) -> Result<Arc<dyn Engine>> {
    if job.is_python() {
        return Ok(Arc::new(PythonEngine::new(job, survey, stored, python)?));
    }
    let graph = Graph::build(job, &survey.schema(job)?)?;
    let engine = NativeEngine::new(graph, job.train.precision.if_faster());
    if let Some(stored) = stored {
        engine.description().check_equals(stored)?;
    }
    Ok(Arc::new(engine))
}
