//! An engine with the weights of a checkpoint, for `eval`, `predict`, `serve` and the evaluator.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};

use super::{Engine, Inputs};
use crate::data::Batch;
use crate::distributed::checkpoint::Reader;
use crate::model::{Cell, Lookup, MetricAccumulator, ModelDescription, Outputs, Weights};

pub const NOT_OF_THE_MODEL: &str =
    "it is not of the model that its job.json describes; restore the job.json it was trained with";

pub struct TrainedModel {
    pub engine: Arc<dyn Engine>,
    pub weights: Reader,
    /// No other model of this process has it.
    version: u64,
}

impl TrainedModel {
    pub fn new(engine: Arc<dyn Engine>, weights: Reader) -> Result<Self> {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        ensure!(
            engine.description().fits(weights.layout()),
            NOT_OF_THE_MODEL
        );
        Ok(Self {
            engine,
            weights,
            version: VERSIONS.fetch_add(1, Relaxed),
        })
    }

    pub fn description(&self) -> &ModelDescription {
        self.engine.description()
    }

    pub fn score(&self, batch: &Batch) -> Result<MetricAccumulator> {
        let outputs = self.with_inputs(batch, |inputs| self.engine.outputs(inputs))?;
        Ok(self.description().score(outputs, batch))
    }

    pub fn predict(&self, batch: &Batch) -> Result<Vec<Vec<Cell<'_>>>> {
        let outputs = self.with_inputs(batch, |inputs| {
            self.engine.predictions(inputs, self.version)
        })?;
        Ok(self.description().predictions(&outputs))
    }

    fn with_inputs(
        &self,
        batch: &Batch,
        call: impl FnOnce(Inputs) -> Result<Outputs>,
    ) -> Result<Outputs> {
        let lookup = &Lookup::new(self.description(), batch, 1);
        let tables = lookup.ids.iter().enumerate();
        let rows = tables.map(|(table, ids)| self.weights.pull(table, ids).map(Cow::Owned));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let weights = Weights {
            layout: self.weights.layout(),
            dense: self.weights.dense(),
            frozen: &[],
            tables: &rows,
        };
        call(Inputs {
            batch,
            lookup,
            weights,
        })
    }
}
