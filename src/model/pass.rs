//! One batch through the graph: forwards in node order, backwards in reverse.

use std::mem;

use super::graph::{Graph, Node, Op};
use super::layers::{self, Channels};
use super::lookup::{Bags, Lookup};
use super::{Gradients, Weights};
use crate::data::{Batch, Input};
use crate::kernels::{add_scaled, matrix, mix, product};

/// A buffer for each node, kept between batches so that a steady step allocates none.
#[derive(Debug, Default)]
pub struct Workspace {
    values: Vec<Vec<f32>>,
    gradients: Vec<Vec<f32>>,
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
    /// A node's values for every row. Those of a feature are read in place, from the batch.
    pub fn values<'a>(&'a self, workspace: &'a Workspace, node: usize) -> &'a [f32] {
        let owner = self.graph.owner(node);
        match self.graph.nodes[owner].op {
            Op::Input { feature } => match &self.batch.inputs[feature] {
                Input::Dense(values) => values,
                Input::Categorical { .. } => unreachable!("a batch follows the model's schema"),
            },
            _ => &workspace.values[owner],
        }
    }

    pub fn forward(&self, workspace: &mut Workspace) {
        workspace
            .values
            .resize_with(self.graph.nodes.len(), Vec::new);
        for (index, node) in self.nodes_with_buffers() {
            let mut out = mem::take(&mut workspace.values[index]);
            out.resize(self.batch.rows * node.width(), 0.0);
            self.forward_node(node, workspace, &mut out);
            workspace.values[index] = out;
        }
    }

    /// Follows `forward`. Overwrites all of `out` and returns the mean loss.
    pub fn backward(&self, workspace: &mut Workspace, out: &mut Gradients) -> f32 {
        let layout = &self.graph.layout;
        out.dense.resize(layout.dense_len(), 0.0);
        out.rows.resize_with(layout.tables.len(), Vec::new);
        let mut gradients = mem::take(&mut workspace.gradients);
        gradients.resize_with(self.graph.nodes.len(), Vec::new);
        let learning = || self.nodes_with_buffers().filter(|(_, node)| node.learns);
        for (index, node) in learning() {
            gradients[index].clear();
            gradients[index].resize(self.batch.rows * node.width(), 0.0);
        }
        let mut loss = 0.0;
        for head in &self.graph.heads {
            let gradient = self.gradient_of(&mut gradients, head.node);
            let outputs = self.values(workspace, head.node);
            loss += head.loss(outputs, self.batch, &self.graph.class_weights, gradient);
        }
        for (index, _) in learning().rev() {
            let (earlier, rest) = gradients.split_at_mut(index);
            self.backward_node(index, workspace, &mut rest[0], earlier, out);
        }
        workspace.gradients = gradients;
        (loss / self.batch.rows as f64) as f32
    }

    fn forward_node(&self, node: &Node, workspace: &Workspace, out: &mut [f32]) {
        let input = |at: usize| self.values(workspace, node.inputs[at]);
        match node.op {
            Op::Input { .. } | Op::Flatten => {}
            Op::Variable { variable } => layers::variable(out, self.variable(variable)),
            Op::Dense {
                kernel,
                bias,
                activation,
            } => {
                let kernel = matrix(self.variable(kernel), node.channels());
                product(out, matrix(input(0), kernel.nrows()), kernel, false);
                layers::bias_activation(out, bias.map(|bias| self.variable(bias)), activation);
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => {
                let bags = self.lookup.bags(self.batch, feature, table);
                layers::embedding(out, self.weights.rows[table], bags, node.width(), combiner);
            }
            Op::OneHot { feature } => {
                layers::one_hot(out, Bags::of(self.batch, feature), node.width())
            }
            Op::Activation(activation) => {
                out.copy_from_slice(input(0));
                layers::bias_activation(out, None, activation);
            }
            Op::Dropout { rate, seed } => {
                out.copy_from_slice(input(0));
                self.dropout(out, rate, seed);
            }
            Op::Concat => {
                for (input, channels) in self.parts(node) {
                    layers::concat(out, self.values(workspace, input), channels);
                }
            }
            Op::Add => {
                out.copy_from_slice(input(0));
                (1..node.inputs.len()).for_each(|at| add_scaled(out, input(at), 1.0));
            }
        }
    }

    /// `gradient` is the node's own, complete by now, and may be used as scratch space.
    fn backward_node(
        &self,
        index: usize,
        workspace: &Workspace,
        gradient: &mut [f32],
        earlier: &mut [Vec<f32>],
        out: &mut Gradients,
    ) {
        let node = &self.graph.nodes[index];
        let outputs = self.values(workspace, index);
        let range = |variable: usize| self.graph.layout.variables[variable].range();
        match node.op {
            Op::Input { .. } | Op::OneHot { .. } | Op::Flatten => {}
            Op::Variable { variable } => {
                layers::variable_backward(&mut out.dense[range(variable)], gradient)
            }
            Op::Dense {
                kernel,
                bias,
                activation,
            } => {
                let bias_gradient = bias.map(|bias| &mut out.dense[range(bias)]);
                layers::bias_activation_backward(gradient, outputs, bias_gradient, activation);
                let gradient = matrix(gradient, node.channels());
                let weights = matrix(self.variable(kernel), node.channels());
                let input = matrix(self.values(workspace, node.inputs[0]), weights.nrows());
                product(&mut out.dense[range(kernel)], input.t(), gradient, false);
                if let Some(input_gradient) = self.gradient_of(earlier, node.inputs[0]) {
                    product(input_gradient, gradient, weights.t(), true);
                }
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => {
                let (rows, dim) = (&mut out.rows[table], node.width());
                rows.resize(self.lookup.ids[table].len() * dim, 0.0);
                let bags = self.lookup.bags(self.batch, feature, table);
                layers::embedding_backward(rows, gradient, bags, dim, combiner);
            }
            Op::Activation(activation) => {
                layers::bias_activation_backward(gradient, outputs, None, activation);
                self.add_to_inputs(node, gradient, earlier);
            }
            Op::Dropout { rate, seed } => {
                self.dropout(gradient, rate, seed);
                self.add_to_inputs(node, gradient, earlier);
            }
            Op::Concat => {
                for (input, channels) in self.parts(node) {
                    if let Some(input_gradient) = self.gradient_of(earlier, input) {
                        layers::concat_backward(input_gradient, gradient, channels);
                    }
                }
            }
            Op::Add => self.add_to_inputs(node, gradient, earlier),
        }
    }

    fn nodes_with_buffers(&self) -> impl DoubleEndedIterator<Item = (usize, &Node)> {
        let nodes = self.graph.nodes.iter().enumerate();
        nodes.filter(|(_, node)| !matches!(node.op, Op::Input { .. } | Op::Flatten))
    }

    fn variable(&self, variable: usize) -> &[f32] {
        &self.weights.dense[self.graph.layout.variables[variable].range()]
    }

    /// None for a node with no weights behind it.
    fn gradient_of<'a>(&self, gradients: &'a mut [Vec<f32>], node: usize) -> Option<&'a mut [f32]> {
        self.graph.nodes[node]
            .learns
            .then(|| &mut gradients[self.graph.owner(node)][..])
    }

    fn add_to_inputs(&self, node: &Node, gradient: &[f32], earlier: &mut [Vec<f32>]) {
        for &input in &node.inputs {
            if let Some(input_gradient) = self.gradient_of(earlier, input) {
                add_scaled(input_gradient, gradient, 1.0);
            }
        }
    }

    fn dropout(&self, values: &mut [f32], rate: f32, seed: u64) {
        if let Some(batch_number) = self.training_batch {
            layers::dropout(values, rate, mix(seed, batch_number));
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
