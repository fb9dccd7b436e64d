//! One batch through the graph: forwards in node order, backwards in reverse.

mod backward;
mod forward;

use std::sync::OnceLock;

use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2};

use super::{BatchNorm, Embedding, Graph, Linear, LinearKind, NativeEngine, Node, Op, layers};
use crate::data::{Batch, Ragged};
use crate::engine::Inputs;
use crate::kernels::convolution::Convolution;
use crate::kernels::neighbours::Neighbours;
use crate::kernels::normalization::{Moments, Normalization};
use crate::kernels::normalized_depthwise::NormalizedDepthwise;
use crate::kernels::{AlignedVec, Precision, Sliding, flat, matrix, mix};
use crate::model::{Lookup, Outputs, Watched, WeightKind, Weights};

/// The most values shown of a watched layer.
const MAX_WATCHED_VALUES: usize = 64;

/// Buffers that are kept between the batches of one model, so that a steady step allocates none.
#[derive(Default)]
pub struct Workspace {
    saved: Vec<Saved>,
    /// Gradients take turns in a few buffers, which then stay in the cache.
    spare: Vec<AlignedVec>,
    padded: AlignedVec,
}

/// What a node's forward pass saves for later nodes and for the backward pass.
#[derive(Default)]
struct Saved {
    values: AlignedVec,
    moments: Moments,
}

pub struct Pass<'a> {
    graph: &'a Graph,
    neighbours: &'a [OnceLock<Neighbours>],
    batch: &'a Batch,
    lookup: &'a Lookup,
    weights: Weights<'a>,
    /// The batch's number, when training.
    training_batch: Option<u64>,
    precision: Precision,
}

impl<'a> Pass<'a> {
    pub fn new(engine: &'a NativeEngine, inputs: Inputs<'a>, training_batch: Option<u64>) -> Self {
        Self {
            graph: &engine.graph,
            neighbours: &engine.neighbours,
            batch: inputs.batch,
            lookup: inputs.lookup,
            weights: inputs.weights,
            training_batch,
            precision: training_batch.map_or(Precision::F32, |_| engine.precision),
        }
    }

    pub fn outputs(&self, workspace: &Workspace) -> Outputs {
        let output = |&node: &usize| self.by_row(&workspace.saved, node).to_owned();
        Outputs {
            heads: self.graph.outputs.iter().map(output).collect(),
            watched: self.watched(workspace),
            ..Outputs::default()
        }
    }

    pub fn watched(&self, workspace: &Workspace) -> Watched {
        let first_row = |&index: &usize| {
            let (node, values) = (
                &self.graph.nodes[index],
                self.buffer(&workspace.saved, index),
            );
            let shown = &values[..node.width().min(MAX_WATCHED_VALUES)];
            (node.name.clone(), shown.to_vec())
        };
        self.graph.watch.iter().map(first_row).collect()
    }

    /// A feature's values are read in place, from the batch.
    fn buffer<'b>(&'b self, saved: &'b [Saved], node: usize) -> &'b [f32] {
        let base = self.graph.base(node);
        match self.graph.nodes[base].op {
            Op::Input(feature) => self.batch.dense(feature),
            _ => &saved[base].values,
        }
    }

    /// A node's values as [rows × positions, channels].
    fn values<'b>(&'b self, saved: &'b [Saved], node: usize) -> ArrayView2<'b, f32> {
        matrix(self.buffer(saved, node), self.graph.nodes[node].channels())
    }

    /// As [rows, width].
    fn by_row<'b>(&'b self, saved: &'b [Saved], node: usize) -> ArrayView2<'b, f32> {
        matrix(self.buffer(saved, node), self.graph.nodes[node].width())
    }

    /// As [rows, fields, dim].
    fn by_field<'b>(&'b self, saved: &'b [Saved], node: usize) -> ArrayView3<'b, f32> {
        let shape = &self.graph.nodes[node].shape;
        ArrayView3::from_shape(
            (self.batch.rows, shape[0], shape[1]),
            self.buffer(saved, node),
        )
        .expect("a node's values have its shape")
    }

    fn nodes_with_buffers(&self) -> impl DoubleEndedIterator<Item = (usize, &Node)> {
        let nodes = self.graph.nodes.iter().enumerate();
        nodes.filter(|(_, node)| !matches!(node.op, Op::Input(_) | Op::Reshape))
    }

    fn dropout(&self, values: ArrayViewMut2<f32>, rate: f32, seed: u64) {
        if let Some(batch_number) = self.training_batch {
            layers::dropout(values, rate, mix(seed, batch_number));
        }
    }

    fn neighbours(&self, node: usize, window: Sliding) -> &'a Neighbours {
        let channels = self.graph.nodes[node].channels();
        self.neighbours[node].get_or_init(|| Neighbours::new(&window, channels))
    }

    fn convolution(&self, node: usize, window: Sliding) -> Convolution {
        let node = &self.graph.nodes[node];
        Convolution {
            window,
            inputs: self.graph.first_input(node).channels(),
            outputs: node.channels(),
            precision: self.precision,
            is_training: self.training_batch.is_some(),
        }
    }

    fn normalization<'b>(&'b self, norm: BatchNorm, moments: &'b Moments) -> Normalization<'b> {
        let [scale, bias, ..] = norm.variables;
        Normalization {
            moments,
            scale: flat(self.weights.vector(scale)),
            bias: flat(self.weights.vector(bias)),
            epsilon: norm.epsilon,
            ceiling: norm.activation.ceiling(),
        }
    }

    /// If this depthwise convolution also does the work of the batch norm before it.
    fn normalized_depthwise<'b>(
        &'b self,
        saved: &'b [Saved],
        index: usize,
        linear: Linear,
    ) -> Option<(BatchNorm, NormalizedDepthwise<'b>)> {
        let source = self.graph.nodes[index].inputs[0];
        let before = &self.graph.nodes[source];
        let (true, Op::BatchNorm(norm), LinearKind::Depthwise(window)) =
            (before.is_fused, before.op, linear.kind)
        else {
            return None;
        };
        let fused = NormalizedDepthwise {
            normalization: self.normalization(norm, &saved[source].moments),
            neighbours: self.neighbours(index, window),
            input: self.buffer(saved, before.inputs[0]),
            kernel: self.weights.values(linear.kernel),
        };
        Some((norm, fused))
    }

    /// One value for each channel has no variance, so the stored averages serve then too.
    fn uses_batch_statistics(&self, norm: BatchNorm, input: ArrayView2<f32>) -> bool {
        let mean = &self.graph.description.variables[norm.variables[2]];
        self.training_batch.is_some() && mean.kind != WeightKind::Frozen && input.nrows() > 1
    }

    fn indices(&self, layer: Embedding) -> Ragged<'a, u32> {
        self.lookup.indices(self.batch, layer.table, layer.feature)
    }

    /// If the concat that reads this node looks its rows up itself.
    fn fused_embedding(&self, node: usize) -> Option<Embedding> {
        match self.graph.nodes[node] {
            Node {
                op: Op::Embedding(layer),
                is_fused: true,
                ..
            } => Some(layer),
            _ => None,
        }
    }

    /// Each input of a concat, with its first channel in the output.
    fn concat_parts(&self, node: &Node) -> impl Iterator<Item = (usize, usize)> {
        node.inputs.iter().scan(0, |end, &input| {
            let start = *end;
            *end += self.graph.nodes[input].channels();
            Some((input, start))
        })
    }
}
