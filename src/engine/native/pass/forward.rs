//! Each node's values, from those of its inputs.

use ndarray::{ArrayViewMut2, Axis};

use super::{Pass, Saved, Workspace};
use crate::engine::native::{Linear, LinearKind, Node, Op, layers};
use crate::kernels::normalization::Moments;
use crate::kernels::{
    AlignedVec, Epilogue, add_scaled, flat, flat_mut, matmul, matrix_mut, parallel_for,
};

const CONCAT_PIECE_LEN: usize = 32 << 10;

impl Pass<'_> {
    pub fn forward(&self, Workspace { saved, padded, .. }: &mut Workspace) {
        saved.resize_with(self.graph.nodes.len(), Saved::default);
        for (index, _) in self.nodes_with_buffers() {
            let (earlier, rest) = saved.split_at_mut(index);
            self.forward_node(index, earlier, &mut rest[0], padded);
        }
    }

    fn forward_node(
        &self,
        index: usize,
        earlier: &[Saved],
        own: &mut Saved,
        padded: &mut AlignedVec,
    ) {
        let node = &self.graph.nodes[index];
        let input = |at: usize| self.values(earlier, node.inputs[at]);
        if let Op::BatchNorm(norm) = node.op {
            own.moments = match self.uses_batch_statistics(norm, input(0)) {
                true => Moments::of(flat(input(0)), node.channels()),
                false => Moments {
                    mean: self.weights.vector(norm.variables[2]).to_vec(),
                    variance: self.weights.vector(norm.variables[3]).to_vec(),
                },
            };
        }
        let is_left_to_reader = node.is_fused && !matches!(node.op, Op::Linear(_));
        if is_left_to_reader && !self.graph.watch.contains(&index) {
            return;
        }
        let buffer = own.values.fit(self.batch.rows * node.width());
        let mut out = matrix_mut(buffer, node.channels());
        match node.op {
            Op::Input(_) | Op::Reshape => {}
            Op::Variable(variable) => layers::variable(out, self.weights.vector(variable)),
            Op::Linear(linear) => self.linear(index, linear, out, earlier, padded),
            Op::MaxPool(window) => {
                let neighbours = self.neighbours(index, window);
                neighbours.max_pool(flat_mut(out), flat(input(0)));
            }
            Op::AveragePool(window) => {
                let neighbours = self.neighbours(index, window);
                neighbours.avg_pool(flat_mut(out), flat(input(0)));
            }
            Op::BatchNorm(norm) => {
                let normalization = self.normalization(norm, &own.moments);
                normalization.forward(flat_mut(out), flat(input(0)));
            }
            Op::Embedding(layer) => {
                let table = self.weights.table(layer.table);
                layers::embedding(out, 0, table, self.indices(layer), layer.combiner);
            }
            Op::OneHot(feature) => layers::one_hot(out, self.batch.ids(feature)),
            Op::Dropout { rate, seed } => {
                out.assign(&input(0));
                self.dropout(out, rate, seed);
            }
            Op::Concat => self.concat(node, out, earlier),
            Op::Activation(activation) | Op::Add(activation) => {
                match node.inputs.len() {
                    1 => out.assign(&input(0)),
                    _ => layers::combine(out.view_mut(), input(0), input(1), |a, b| a + b),
                }
                for at in 2..node.inputs.len() {
                    add_scaled(flat_mut(out.view_mut()), flat(input(at)), 1.0);
                }
                layers::bias_activation(out, None, activation);
            }
            Op::Ensemble => {
                out.fill(0.0);
                let share = (node.inputs.len() as f32).recip();
                for at in 0..node.inputs.len() {
                    add_scaled(flat_mut(out.view_mut()), flat(input(at)), share);
                }
            }
            Op::Multiply => layers::combine(out, input(0), input(1), |a, b| a * b),
            Op::Slice(start) => layers::extract(out, input(0), start),
            Op::Sum => layers::sum(out, input(0)),
            Op::Fm => layers::fm(out, self.by_field(earlier, node.inputs[0])),
            Op::Dot => layers::dot(out, self.by_field(earlier, node.inputs[0])),
        }
    }

    /// A few rows at a time, which stay in the cache until all their parts are written.
    fn concat(&self, node: &Node, out: ArrayViewMut2<f32>, earlier: &[Saved]) {
        let (channels, rows) = (out.ncols(), CONCAT_PIECE_LEN.div_ceil(out.ncols()));
        let (work, pieces) = (out.len(), flat_mut(out).chunks_mut(rows * channels));
        parallel_for(work, pieces.zip((0..).step_by(rows)), |(piece, first)| {
            for (input, start) in self.concat_parts(node) {
                let out = matrix_mut(piece, channels);
                if let Some(layer) = self.fused_embedding(input) {
                    let (table, indices) = (self.weights.table(layer.table), self.indices(layer));
                    layers::embedding(out, start, table, indices.skip_rows(first), layer.combiner);
                } else {
                    layers::insert(
                        out,
                        start,
                        self.values(earlier, input).split_at(Axis(0), first).1,
                    );
                }
            }
        });
    }

    fn linear(
        &self,
        index: usize,
        linear: Linear,
        mut out: ArrayViewMut2<f32>,
        earlier: &[Saved],
        padded: &mut AlignedVec,
    ) {
        // A batch norm that is fused with this layer has no values.
        let input = || self.values(earlier, self.graph.nodes[index].inputs[0]);
        let kernel = self.weights.matrix(linear.kernel);
        let bias = linear.bias.map(|bias| self.weights.vector(bias));
        // The product adds the bias and applies a ReLU itself.
        let epilogue = Epilogue {
            bias: bias.map(flat),
            ceiling: linear.activation.ceiling(),
        };
        let values = flat_mut(out.view_mut());
        match linear.kind {
            LinearKind::Dense => matmul(values, input(), kernel, epilogue, self.precision),
            LinearKind::Conv(window) => {
                let convolution = self.convolution(index, window);
                convolution.forward(values, flat(input()), flat(kernel), epilogue, padded);
            }
            LinearKind::Depthwise(window) => {
                let neighbours = self.neighbours(index, window);
                match self.normalized_depthwise(earlier, index, linear) {
                    Some((_, fused)) => fused.forward(values),
                    None => neighbours.depthwise(values, flat(input()), flat(kernel)),
                }
                return layers::bias_activation(out, bias, linear.activation);
            }
        }
        if epilogue.ceiling.is_none() {
            layers::bias_activation(out, None, linear.activation);
        }
    }
}
