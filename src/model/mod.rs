//! The model: a graph of layers with its losses and metrics.
//!
//! [`Model::build`] expands a preset (`preset`), resolves names and shapes (`build`) and yields a
//! list of nodes (`graph`). A batch goes through it (`pass`, `layers`) to the heads (`head`).

mod build;
mod classes;
mod clip;
mod graph;
mod head;
mod layers;
mod layout;
mod lookup;
mod metrics;
mod pass;
mod preset;
#[cfg(test)]
mod tests;
mod window;

use anyhow::{Result, ensure};

use crate::data::{Batch, Schema};
use crate::job::{Job, Metric, ModelSpec, OptimizerSpec};
use crate::kernels::among_threads;
use clip::Clipping;
pub use graph::{Graph, Node, Op};
pub use head::Head;
#[cfg(test)]
pub use layout::Init;
pub use layout::{Layout, Table, Variable, shard_of};
pub use lookup::Lookup;
pub use metrics::{Metrics, Tally};
use pass::Run;
pub use pass::Workspace;
pub use window::{LocalState, Window};

/// The most values that all layers together may hold for one batch: 8 GiB of them.
const MAX_BATCH_VALUES: usize = 1 << 31;
/// The most values shown of a watched layer.
const MAX_WATCHED_VALUES: usize = 64;

/// Each layer of `model.watch` with its values for the batch's first row.
pub type Watched = Vec<(String, Vec<f32>)>;

#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    pub dense: &'a [f32],
    /// For each table, the rows of the lookup's ids, in its order.
    pub rows: &'a [&'a [f32]],
}

/// Laid out like [`Weights`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gradients {
    pub dense: Vec<f32>,
    pub rows: Vec<Vec<f32>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pass {
    /// The mean over the batch.
    pub loss: f32,
    pub watched: Watched,
}

#[derive(Debug)]
pub struct Model {
    graph: Graph,
    clipping: Clipping,
}

impl Model {
    pub fn build(job: &Job, schema: &Schema) -> Result<Self> {
        let model = Self::from_specs(job.seed, &job.model, &job.optimizer, schema)?;
        let (rows, per_row) = (job.train.batch_size as usize, model.graph.values_per_row());
        ensure!(
            rows.saturating_mul(per_row) <= MAX_BATCH_VALUES,
            "train.batch_size is {rows} and the layers hold {per_row} values for each row, more than \
             {MAX_BATCH_VALUES} in all; use a smaller batch or narrower layers"
        );
        Ok(model)
    }

    fn from_specs(
        seed: u64,
        model: &ModelSpec,
        optimizer: &OptimizerSpec,
        schema: &Schema,
    ) -> Result<Self> {
        Ok(Self {
            graph: build::graph(seed, model, optimizer, schema)?,
            clipping: Clipping::new(optimizer),
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn layout(&self) -> &Layout {
        &self.graph.layout
    }

    /// The table rows that a batch needs.
    pub fn lookup(&self, batch: &Batch, shards: usize) -> Lookup {
        Lookup::new(&self.graph, batch, shards)
    }

    /// One forward and backward pass, and any clipping. The batch's number seeds its dropout.
    pub fn gradients(
        &self,
        workspace: &mut Workspace,
        batch: &Batch,
        lookup: &Lookup,
        weights: Weights,
        batch_number: u64,
        out: &mut Gradients,
    ) -> Pass {
        self.forward(
            workspace,
            batch,
            lookup,
            weights,
            Some(batch_number),
            |run, workspace| {
                let loss = run.backward(workspace, out);
                self.clipping.apply(out, self.layout(), lookup);
                Pass {
                    loss,
                    watched: self.watched(run, workspace),
                }
            },
        )
    }

    /// Scores a batch with labels. The loss is that of all heads; the other metrics, of the first.
    pub fn evaluate(
        &self,
        workspace: &mut Workspace,
        batch: &Batch,
        lookup: &Lookup,
        weights: Weights,
    ) -> Tally {
        self.forward(workspace, batch, lookup, weights, None, |run, workspace| {
            let mut tally = Tally::new(batch, self.watched(run, workspace));
            for (index, head) in self.graph.heads.iter().enumerate() {
                let outputs = run.values(workspace, head.node);
                tally.loss += head.loss(outputs, batch, &[], None);
                if index == 0 {
                    head.score(outputs, batch, &mut tally);
                }
            }
            tally
        })
    }

    pub fn metrics(&self, tally: &Tally) -> Metrics {
        tally.metrics(self.graph.heads[0].classes())
    }

    pub fn has_metric(&self, metric: Metric) -> bool {
        let classes = self.graph.heads[0].classes().map_or(0, <[_]>::len);
        match metric {
            Metric::Loss => true,
            Metric::Accuracy => classes > 0,
            Metric::Auc => classes == 2,
            Metric::Rmse => classes == 0,
        }
    }

    pub fn prediction_columns(&self) -> Vec<String> {
        let mut columns = Vec::new();
        for (index, head) in self.graph.heads.iter().enumerate() {
            columns.extend(head.columns().into_iter().map(|column| match index {
                0 => column,
                _ => format!("head_{index}_{column}"),
            }));
        }
        columns
    }

    /// For each row, one cell for each of the [`Self::prediction_columns`].
    pub fn predict(
        &self,
        workspace: &mut Workspace,
        batch: &Batch,
        lookup: &Lookup,
        weights: Weights,
    ) -> Vec<Vec<String>> {
        self.forward(workspace, batch, lookup, weights, None, |run, workspace| {
            let mut rows = vec![Vec::new(); batch.rows];
            for head in &self.graph.heads {
                let outputs = run.values(workspace, head.node).chunks_exact(head.width);
                for (cells, outputs) in rows.iter_mut().zip(outputs) {
                    head.predict(outputs, cells);
                }
            }
            rows
        })
    }

    fn forward<T: Send>(
        &self,
        workspace: &mut Workspace,
        batch: &Batch,
        lookup: &Lookup,
        weights: Weights,
        training_batch: Option<u64>,
        finish: impl FnOnce(&Run, &mut Workspace) -> T + Send,
    ) -> T {
        let run = Run {
            graph: &self.graph,
            batch,
            lookup,
            weights,
            training_batch,
        };
        among_threads(batch.rows * self.graph.largest_product(), || {
            run.forward(workspace);
            finish(&run, workspace)
        })
    }

    fn watched(&self, run: &Run, workspace: &Workspace) -> Watched {
        let first_row = |&index: &usize| {
            let node = &self.graph.nodes[index];
            let values = run.values(workspace, index).iter().copied();
            (
                node.name.clone(),
                values.take(node.width().min(MAX_WATCHED_VALUES)).collect(),
            )
        };
        self.graph.watch.iter().map(first_row).collect()
    }
}
