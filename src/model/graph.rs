//! A model with every name resolved and every shape inferred.

use serde::{Deserialize, Serialize};

use super::head::Head;
use super::layout::Layout;
use crate::job::{Activation, Combiner};
use crate::kernels::Sliding;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// Each comes after its inputs.
    pub nodes: Vec<Node>,
    /// At least one.
    pub heads: Vec<Head>,
    /// By class number, for training. Empty when all are 1.
    pub class_weights: Vec<f32>,
    pub watch: Vec<usize>,
    pub layout: Layout,
    /// Its variables are named as PyTorch's, and are exported in that layout.
    pub has_torch_names: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<usize>,
    /// Of one row, channels last.
    pub shape: Vec<usize>,
    /// Whether any weight that is trained lies at or before this node. If not, it needs no gradient.
    pub learns: bool,
    /// A convolution that only a max pool reads. The pool makes the backward pass of both.
    pub is_pooled: bool,
}

/// The numbers are places in the batch's inputs, the layout's variables or its tables.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    Input {
        feature: usize,
    },
    Variable {
        variable: usize,
    },
    /// A kernel, and then any bias and activation.
    Linear {
        kind: Linear,
        kernel: usize,
        bias: Option<usize>,
        activation: Activation,
    },
    Pool {
        window: Sliding,
        is_max: bool,
    },
    BatchNorm {
        /// The scale, the bias, and the moving averages of the mean and the variance.
        variables: [usize; 4],
        epsilon: f32,
        activation: Activation,
    },
    Embedding {
        feature: usize,
        table: usize,
        combiner: Combiner,
    },
    OneHot {
        feature: usize,
    },
    Activation(Activation),
    Dropout {
        rate: f32,
        seed: u64,
    },
    Concat,
    Add(Activation),
    Multiply,
    Reshape,
    Slice {
        start: usize,
    },
    /// Over the last axis.
    Sum,
    /// From [fields, dim] to [dim]: the products of all pairs of fields, summed.
    Fm,
    /// From [fields, dim]: the dot product of each field with each earlier one.
    Dot,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Linear {
    Dense,
    Conv(Sliding),
    Depthwise(Sliding),
}

impl Op {
    pub(super) fn variables_mut(&mut self) -> Vec<&mut usize> {
        match self {
            Self::Variable { variable } => vec![variable],
            Self::Linear { kernel, bias, .. } => [kernel].into_iter().chain(bias).collect(),
            Self::BatchNorm { variables, .. } => variables.iter_mut().collect(),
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
    /// The node whose buffers hold this node's values and gradient: reshaping copies nothing.
    pub fn owner(&self, mut index: usize) -> usize {
        while self.nodes[index].op == Op::Reshape {
            index = self.nodes[index].inputs[0];
        }
        index
    }

    pub(super) fn mark_pooled(&mut self) {
        let mut readers = vec![0; self.nodes.len()];
        for &node in self
            .nodes
            .iter()
            .flat_map(|node| &node.inputs)
            .chain(self.heads.iter().map(|head| &head.node))
        {
            readers[node] += 1;
        }
        for index in 0..self.nodes.len() {
            if let Op::Pool {
                is_max: true,
                window,
            } = self.nodes[index].op
                && window.size == window.stride
                && window.taps() >= 4
            {
                let input = self.nodes[index].inputs[0];
                self.nodes[input].is_pooled = readers[input] == 1
                    && matches!(
                        self.nodes[input].op,
                        Op::Linear {
                            kind: Linear::Conv(_),
                            ..
                        }
                    );
            }
        }
    }

    pub fn values_per_row(&self) -> usize {
        self.nodes.iter().map(Node::width).sum()
    }
}
