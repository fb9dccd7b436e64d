//! The engine of the built-in layers.
//!
//! [`Graph::build`] expands a preset (`preset`), resolves names and shapes (`build`) and yields a
//! list of nodes (`graph`). A batch goes through it (`pass`, `layers`) to the heads.

mod build;
mod graph;
mod layers;
mod pass;
mod preset;
#[cfg(test)]
mod tests;
mod torch;

use std::sync::OnceLock;

use anyhow::Result;
use parking_lot::Mutex;

use super::{Engine, Inputs};
use crate::kernels::Precision;
use crate::kernels::neighbours::Neighbours;
use crate::model::{Gradients, ModelDescription, Outputs, TrainOutput};
pub use graph::{BatchNorm, Embedding, Graph, Linear, LinearKind, Node, Op};
use pass::{Pass, Workspace};
pub use torch::TorchTensor;

pub struct NativeEngine {
    graph: Graph,
    /// Of the products in training. Evaluation and prediction are the same on any processor.
    precision: Precision,
    /// For each node that has a window, which inputs each of its outputs reads.
    neighbours: Vec<OnceLock<Neighbours>>,
    /// Those that no call is using.
    workspaces: Mutex<Vec<Workspace>>,
}

impl NativeEngine {
    pub fn new(graph: Graph, precision: Precision) -> Self {
        Self {
            neighbours: graph.nodes.iter().map(|_| OnceLock::new()).collect(),
            graph,
            precision,
            workspaces: Mutex::default(),
        }
    }

    fn with_workspace<T>(&self, call: impl FnOnce(&mut Workspace) -> T) -> T {
        let mut workspace = self.workspaces.lock().pop().unwrap_or_default();
        let result = call(&mut workspace);
        self.workspaces.lock().push(workspace);
        result
    }
}

impl Engine for NativeEngine {
    fn description(&self) -> &ModelDescription {
        &self.graph.description
    }

    fn gradients(&self, inputs: Inputs, number: u64, out: &mut Gradients) -> Result<TrainOutput> {
        let pass = Pass::new(self, inputs, Some(number));
        self.with_workspace(|workspace| {
            pass.forward(workspace);
            Ok(TrainOutput {
                loss: pass.backward(workspace, out),
                watched: pass.watched(workspace),
            })
        })
    }

    fn outputs(&self, inputs: Inputs) -> Result<Outputs> {
        let pass = Pass::new(self, inputs, None);
        self.with_workspace(|workspace| {
            pass.forward(workspace);
            Ok(pass.outputs(workspace))
        })
    }
}
