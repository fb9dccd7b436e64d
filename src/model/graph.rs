//! A model with every name resolved and every shape inferred.

use serde::{Deserialize, Serialize};

use super::head::Head;
use super::layout::Layout;
use crate::job::{Activation, Combiner};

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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<usize>,
    /// Of one row, channels last.
    pub shape: Vec<usize>,
    /// Whether any weight lies at or before this node. If not, it needs no gradient.
    pub learns: bool,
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
    Dense {
        kernel: usize,
        bias: Option<usize>,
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
    Add,
    Flatten,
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
    /// The node whose buffers hold this node's values and gradient: flattening copies nothing.
    pub fn owner(&self, mut index: usize) -> usize {
        while self.nodes[index].op == Op::Flatten {
            index = self.nodes[index].inputs[0];
        }
        index
    }

    pub fn values_per_row(&self) -> usize {
        self.nodes.iter().map(Node::width).sum()
    }

    /// The multiply-adds for one row in the largest matrix product.
    pub fn largest_product(&self) -> usize {
        let dense = self
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Dense { .. }));
        let work = dense.map(|node| node.width() * self.nodes[node.inputs[0]].channels());
        work.max().unwrap_or(0)
    }
}
