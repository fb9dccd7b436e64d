//! One batch through the graph: forwards in node order, backwards in reverse.

mod backward;
mod forward;

use std::cell::OnceCell;

use super::Weights;
use super::graph::{Graph, Node, Op};
use super::layers::{self, Channels};
use super::lookup::Lookup;
use super::pairs::Fields;
use crate::data::{Batch, Input};
use crate::job::Activation;
use crate::kernels::convolution::Convolution;
use crate::kernels::neighbours::Neighbours;
use crate::kernels::normalization::{Moments, Normalization};
use crate::kernels::{Floats, Sliding, mix};

/// Buffers that are kept between the batches of one model, so that a steady step allocates none.
#[derive(Debug, Default)]
pub struct Workspace {
    nodes: Vec<Kept>,
    /// Gradients take turns in a few buffers, which then stay in the cache.
    spare: Vec<Floats>,
    padded: Floats,
}

/// What a node's forward pass leaves for the rest.
#[derive(Debug, Default)]
struct Kept {
    values: Floats,
    moments: Moments,
    neighbours: OnceCell<Neighbours>,
}

impl Kept {
    fn neighbours(&self, window: &Sliding, node: &Node) -> &Neighbours {
        self.neighbours
            .get_or_init(|| Neighbours::new(window, node.channels()))
    }
}

pub struct Run<'a> {
    pub graph: &'a Graph,
    pub batch: &'a Batch,
    pub lookup: &'a Lookup,
    pub weights: Weights<'a>,
    /// The batch's number, when training.
    pub training_batch: Option<u64>,
}

impl Run<'_> {
    /// A node's values for every row.
    pub fn values<'a>(&'a self, workspace: &'a Workspace, node: usize) -> &'a [f32] {
        self.values_in(&workspace.nodes, node)
    }

    /// Those of a feature are read in place, from the batch.
    fn values_in<'a>(&'a self, kept: &'a [Kept], node: usize) -> &'a [f32] {
        let owner = self.graph.owner(node);
        match self.graph.nodes[owner].op {
            Op::Input { feature } => match &self.batch.inputs[feature] {
                Input::Dense(values) => values,
                Input::Categorical { .. } => unreachable!("a batch follows the model's schema"),
            },
            _ => &kept[owner].values,
        }
    }

    fn nodes_with_buffers(&self) -> impl DoubleEndedIterator<Item = (usize, &Node)> {
        let nodes = self.graph.nodes.iter().enumerate();
        nodes.filter(|(_, node)| !matches!(node.op, Op::Input { .. } | Op::Reshape))
    }

    fn variable(&self, variable: usize) -> &[f32] {
        let (range, Weights { dense, frozen, .. }) =
            (self.graph.layout.variables[variable].range(), self.weights);
        dense
            .get(range.clone())
            .unwrap_or_else(|| &frozen[range.start - dense.len()..][..range.len()])
    }

    fn dropout(&self, values: &mut [f32], rate: f32, seed: u64) {
        if let Some(batch_number) = self.training_batch {
            layers::dropout(values, rate, mix(seed, batch_number));
        }
    }

    fn first_input(&self, node: &Node) -> &Node {
        &self.graph.nodes[node.inputs[0]]
    }

    fn convolution(&self, node: &Node, window: Sliding) -> Convolution {
        Convolution {
            window,
            inputs: self.first_input(node).channels(),
            outputs: node.channels(),
        }
    }

    fn normalization<'a>(
        &'a self,
        [scale, bias, ..]: [usize; 4],
        epsilon: f32,
        activation: Activation,
        moments: &'a Moments,
    ) -> Normalization<'a> {
        Normalization {
            moments,
            scale: self.variable(scale),
            bias: self.variable(bias),
            epsilon,
            ceiling: activation.ceiling(),
        }
    }

    /// Whether a normalisation goes by its batch. One value for each channel has no variance.
    fn measures(&self, node: &Node, mean: usize) -> bool {
        let is_live =
            self.training_batch.is_some() && !self.graph.layout.variables[mean].rule.is_frozen();
        is_live && self.batch.rows * node.width() > node.channels()
    }

    fn fields(&self, node: &Node) -> Fields {
        let shape = &self.first_input(node).shape;
        Fields {
            count: shape[0],
            dim: shape[1],
        }
    }

    fn slice(&self, node: &Node, start: usize) -> Channels {
        Channels {
            start,
            len: node.channels(),
            total: self.first_input(node).channels(),
        }
    }

    /// Each input of a concat, with its place in the output.
    fn parts(&self, node: &Node) -> impl Iterator<Item = (usize, Channels)> {
        let (mut end, total) = (0, node.channels());
        node.inputs.iter().map(move |&input| {
            let (start, len) = (end, self.graph.nodes[input].channels());
            end += len;
            (input, Channels { start, len, total })
        })
    }
}
