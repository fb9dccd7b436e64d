//! A model with every name resolved and every shape inferred.

use anyhow::{Context, Result};

use crate::data::Schema;
use crate::job::{Activation, Combiner, Job};
use crate::kernels::Sliding;
use crate::kernels::normalized_depthwise::MAX_VOLUME_LEN;
use crate::model::ModelDescription;

#[derive(Debug, Default)]
pub struct Graph {
    /// Each comes after its inputs.
    pub nodes: Vec<Node>,
    /// The node that each head reads. A model of built-in layers has at least one.
    pub outputs: Vec<usize>,
    pub watch: Vec<usize>,
    pub description: ModelDescription,
    /// Its variables are named as PyTorch's, and are exported in that layout.
    pub has_torch_names: bool,
}

#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<usize>,
    /// Of one row, channels last.
    pub shape: Vec<usize>,
    /// Whether any weight that is trained lies at or before this node.
    pub requires_grad: bool,
    /// Its one reader makes the backward pass of both: it is a convolution before a max pool, a batch
    /// norm before a depthwise convolution, or an embedding before a concat. For the last two the
    /// reader makes the forward pass too.
    pub is_fused: bool,
}

/// The numbers are places in the batch's inputs, the description's variables or its tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Input(usize),
    Variable(usize),
    Linear(Linear),
    MaxPool(Sliding),
    AveragePool(Sliding),
    BatchNorm(BatchNorm),
    Embedding(Embedding),
    OneHot(usize),
    Activation(Activation),
    Dropout {
        rate: f32,
        seed: u64,
    },
    Concat,
    Add(Activation),
    Ensemble,
    Multiply,
    Reshape,
    /// From this channel on.
    Slice(usize),
    /// Over the last axis.
    Sum,
    /// From [fields, dim] to [dim]: the products of all pairs of fields, summed.
    Fm,
    /// From [fields, dim]: the dot product of each field with each earlier one.
    Dot,
}

/// A kernel, and then any bias and activation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub kind: LinearKind,
    pub kernel: usize,
    pub bias: Option<usize>,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinearKind {
    Dense,
    Conv(Sliding),
    Depthwise(Sliding),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    /// The scale, the bias, and the moving averages of the mean and the variance.
    pub variables: [usize; 4],
    pub epsilon: f32,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Embedding {
    pub feature: usize,
    pub table: usize,
    pub combiner: Combiner,
}

impl Op {
    pub fn variables(mut self) -> Vec<usize> {
        self.variables_mut().into_iter().map(|at| *at).collect()
    }

    pub(super) fn variables_mut(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Variable(variable) => vec![variable],
            Self::Linear(Linear { kernel, bias, .. }) => [kernel].into_iter().chain(bias).collect(),
            Self::BatchNorm(norm) => norm.variables.iter_mut().collect(),
            _ => Vec::new(),
        }
    }
}

impl Node {
    /// The values in one row.
    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the last axis.
    pub fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }
}

impl Graph {
    /// That of a Python model has only what was `described`, and no nodes.
    pub fn of_any_model(
        job: &Job,
        schema: &Schema,
        described: Option<&ModelDescription>,
    ) -> Result<Self> {
        if !job.is_python() {
            return Self::build(job, schema);
        }
        Ok(Self {
            description: described
                .context("job.json lacks the model's description; restore it")?
                .clone(),
            has_torch_names: true,
            ..Self::default()
        })
    }

    pub fn first_input(&self, node: &Node) -> &Node {
        &self.nodes[node.inputs[0]]
    }

    /// The node whose buffers hold this node's values and gradient: reshaping copies nothing.
    pub(super) fn base(&self, mut index: usize) -> usize {
        while self.nodes[index].op == Op::Reshape {
            index = self.nodes[index].inputs[0];
        }
        index
    }

    /// For each node, how many layers and heads read it.
    pub(super) fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        let inputs = self.nodes.iter().flat_map(|node| &node.inputs);
        inputs.chain(&self.outputs).for_each(|&at| readers[at] += 1);
        readers
    }

    pub(super) fn mark_fused(&mut self) {
        let readers = self.readers();
        for reader in 0..self.nodes.len() {
            for input in self.nodes[reader].inputs.clone() {
                let node = &self.nodes[input];
                let fits = match (node.op, self.nodes[reader].op) {
                    (Op::Linear(linear), Op::MaxPool(window)) => {
                        matches!(linear.kind, LinearKind::Conv(_))
                            && window.size == window.stride
                            && window.taps() >= 4
                    }
                    (Op::BatchNorm(_), Op::Linear(linear)) => {
                        matches!(linear.kind, LinearKind::Depthwise(_))
                            && node.width() <= MAX_VOLUME_LEN
                    }
                    (Op::Embedding(_), Op::Concat) => true,
                    _ => false,
                };
                self.nodes[input].is_fused = fits && readers[input] == 1;
            }
        }
    }
}
