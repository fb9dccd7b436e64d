//! The model: a graph of layers with its losses and metrics.
//!
//! [`Model::build`] expands a preset (`preset`), resolves names and shapes (`build`) and yields a
//! list of nodes (`graph`). A batch goes through it (`pass`, `layers`) to the heads (`head`).

mod build;
mod classes;
mod clip;
mod graph;
mod groups;
mod growth;
mod head;
mod layers;
mod layout;
mod lookup;
mod metrics;
mod pairs;
mod pass;
mod preset;
#[cfg(test)]
mod tests;
mod torch;
mod window;

use anyhow::{Result, ensure};

use crate::data::{Batch, Schema};
use crate::job::{Job, Metric};
use clip::Clipping;
pub use graph::{Graph, Linear, Node, Op};
pub use growth::{MemoryPolicy, Retention};
pub use head::Head;
pub use layout::{Init, Layout, Table, Variable, shard_of};
pub use lookup::Lookup;
pub use metrics::{Metrics, Tally};
use pass::Run;
pub use pass::Workspace;
pub use torch::TorchTensor;
pub use window::{LocalState, Window};

/// The most values that all layers together may hold for one batch: 8 GiB of them.
const MAX_BATCH_VALUES: usize = 1 << 31;
/// The most values shown of a watched layer.
const MAX_WATCHED_VALUES: usize = 64;

/// Each layer of `model.watch` with its values for the batch's first row.
pub type Watched = Vec<(String, Vec<f32>)>;

#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    /// The flat vector is these two, one after the other.
    pub dense: &'a [f32],
    pub frozen: &'a [f32],
    /// For each table, the rows of the lookup's ids, in its order.
    pub rows: &'a [&'a [f32]],
}

/// Laid out like [`Weights`], less what is frozen. A moving average has the batch's value here.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gradients {
    pub dense: Vec<f32>,
    pub rows: Vec<Vec<f32>>,
}

impl Gradients {
    /// The parts that are true gradients.
    pub fn of_optimized(&mut self, layout: &Layout) -> impl Iterator<Item = &mut [f32]> {
        self.rows
            .iter_mut()
            .map(Vec::as_mut_slice)
            .chain([&mut self.dense[..layout.optimized_len()]])
    }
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
    has_groups: bool,
}

impl Model {
    pub fn build(job: &Job, schema: &Schema) -> Result<Self> {
        let mut graph = build::graph(job, schema)?;
        graph.layout.set_growth(&job.tables)?;
        let model = Self {
            graph,
            clipping: Clipping::new(&job.optimizer),
            has_groups: schema.has_groups,
        };
        let (rows, per_row) = (job.train.batch_size as usize, model.graph.values_per_row());
        ensure!(
            rows.saturating_mul(per_row) <= MAX_BATCH_VALUES,
            "train.batch_size is {rows} and the layers hold {per_row} values for each row, more than \
             {MAX_BATCH_VALUES} in all; use a smaller batch or narrower layers"
        );
        Ok(model)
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

    /// Scores a batch with labels. The loss is that of all heads; the other metrics are each head's own.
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
                let loss = head.loss(outputs, batch, &[], None);
                tally.loss += loss;
                if index == 0 {
                    head.score(outputs, batch, &mut tally);
                } else {
                    let mut other = Tally::new(batch, Vec::new());
                    other.loss = loss;
                    head.score(outputs, batch, &mut other);
                    tally.others.push(other);
                }
            }
            tally
        })
    }

    pub fn metrics(&self, tally: &Tally) -> Metrics {
        let heads = &self.graph.heads;
        let others = (1..)
            .zip(&heads[1..])
            .zip(&tally.others)
            .map(|((index, head), tally)| (format!("head_{index}"), tally.metrics(head)));
        Metrics {
            heads: others.collect(),
            ..tally.metrics(&heads[0])
        }
    }

    pub fn has_metric(&self, metric: Metric) -> bool {
        let classes = self.graph.heads[0].classes().map_or(0, <[_]>::len);
        match metric {
            Metric::Loss => true,
            Metric::Accuracy | Metric::LogLoss => classes > 0,
            Metric::GroupAuc => classes == 2 && self.has_groups,
            Metric::TopKAccuracy => self.graph.heads[0].top_k.is_some(),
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

    fn forward<T>(
        &self,
        workspace: &mut Workspace,
        batch: &Batch,
        lookup: &Lookup,
        weights: Weights,
        training_batch: Option<u64>,
        finish: impl FnOnce(&Run, &mut Workspace) -> T,
    ) -> T {
        let run = Run {
            graph: &self.graph,
            batch,
            lookup,
            weights,
            training_batch,
        };
        run.forward(workspace);
        finish(&run, workspace)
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
