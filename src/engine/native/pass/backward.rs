//! Each node's gradient, passed on to its weights and its inputs.

use ndarray::{ArrayView2, ArrayViewMut2, aview1};

use super::{Pass, Saved, Workspace};
use crate::engine::native::{BatchNorm, Linear, LinearKind, Node, Op, layers};
use crate::kernels::normalization::GradientSums;
use crate::kernels::{
    AlignedVec, Epilogue, MaxPoolGradient, Sliding, add_scaled, flat, flat_mut, matmul, matrix,
    matrix_mut, parallel_for,
};
use crate::model::Gradients;

struct Backward<'a, 'b> {
    pass: &'a Pass<'a>,
    saved: &'a [Saved],
    /// For each node, the sum of what its readers have passed back so far.
    gradients: Vec<Option<AlignedVec>>,
    spare: &'a mut Vec<AlignedVec>,
    padded: &'a mut AlignedVec,
    out: &'a mut Gradients<'b>,
}

impl Pass<'_> {
    /// Follows `forward`. Overwrites all of `out` and returns the mean loss.
    pub fn backward(&self, workspace: &mut Workspace, out: &mut Gradients) -> f32 {
        out.zero_tables(&self.lookup.ids);
        let mut backward = Backward {
            pass: self,
            saved: &workspace.saved,
            gradients: self.graph.nodes.iter().map(|_| None).collect(),
            spare: &mut workspace.spare,
            padded: &mut workspace.padded,
            out,
        };
        let mut loss = 0.0;
        for (head, node) in self.graph.description.heads.iter().zip(&self.graph.outputs) {
            // Members that shared one loss would be one wide network, and learn the same mistakes.
            let members = match self.graph.nodes[*node].op {
                Op::Ensemble => &self.graph.nodes[*node].inputs,
                _ => std::slice::from_ref(node),
            };
            for &member in members {
                let outputs = self.by_row(backward.saved, member);
                let mut gradient = backward.zeros(member);
                let view = matrix_mut(&mut gradient, head.width);
                loss += head.loss(outputs, self.batch, Some(view)) / members.len() as f64;
                if members.len() > 1 {
                    gradient
                        .iter_mut()
                        .for_each(|it| *it /= members.len() as f32);
                }
                backward.accumulate(member, gradient);
            }
        }
        for (index, node) in self.nodes_with_buffers().rev() {
            if node.requires_grad && !node.is_fused {
                let gradient = backward.gradients[index].take();
                let gradient = gradient.unwrap_or_else(|| backward.zeros(index));
                backward.node(index, gradient);
            }
        }
        (loss / self.batch.rows as f64) as f32
    }
}

impl<'a> Backward<'a, '_> {
    fn values(&self, node: usize) -> ArrayView2<'a, f32> {
        self.pass.values(self.saved, node)
    }

    /// The smallest spare one that is large enough for this node, or else the largest.
    fn buffer(&mut self, node: usize) -> AlignedVec {
        let len = self.pass.batch.rows * self.pass.graph.nodes[node].width();
        let misfit = |&at: &usize| {
            let capacity = self.spare[at].capacity();
            (capacity < len, capacity.abs_diff(len))
        };
        let best = (0..self.spare.len()).rev().min_by_key(misfit);
        let mut buffer = best.map_or_else(AlignedVec::default, |at| self.spare.remove(at));
        buffer.fit(len);
        buffer
    }

    fn zeros(&mut self, node: usize) -> AlignedVec {
        let mut buffer = self.buffer(node);
        buffer.fill(0.0);
        buffer
    }

    /// The first gradient for a node becomes its own, and later ones are added to that.
    fn accumulate(&mut self, node: usize, gradient: AlignedVec) {
        let graph = self.pass.graph;
        match &mut self.gradients[graph.base(node)] {
            Some(sum) => add_scaled(sum, &gradient, 1.0),
            none if graph.nodes[node].requires_grad => return *none = Some(gradient),
            _ => {}
        }
        self.spare.push(gradient);
    }

    /// Has `write` make a gradient for `node`, if that needs one.
    fn propagate(&mut self, node: usize, write: impl FnOnce(ArrayViewMut2<f32>, &mut AlignedVec)) {
        let input = &self.pass.graph.nodes[node];
        if input.requires_grad {
            let mut gradient = self.buffer(node);
            write(matrix_mut(&mut gradient, input.channels()), self.padded);
            self.accumulate(node, gradient);
        }
    }

    fn node(&mut self, index: usize, mut buffer: AlignedVec) {
        let (pass, saved) = (self.pass, self.saved);
        let node = &pass.graph.nodes[index];
        let (inputs, outputs) = (&node.inputs, self.values(index));
        let mut gradient = matrix_mut(&mut buffer, node.channels());
        match node.op {
            Op::Input(_) | Op::OneHot(_) | Op::Reshape => {}
            Op::Variable(variable) => {
                if let Some(out) = self.out.vector(variable) {
                    layers::variable_backward(out, gradient.view());
                }
            }
            Op::Linear(linear) => {
                self.bias_activation(linear, gradient.view_mut(), outputs);
                self.linear(index, linear, gradient.view());
            }
            Op::MaxPool(window) if pass.graph.first_input(node).is_fused => {
                self.pooled(index, window, gradient);
            }
            Op::MaxPool(window) | Op::AveragePool(window) => {
                let is_max = matches!(node.op, Op::MaxPool(_));
                let maxima = is_max.then(|| (flat(self.values(inputs[0])), flat(outputs)));
                self.propagate(inputs[0], |out, _| {
                    let neighbours = pass.neighbours(index, window);
                    neighbours.pool_gradient(flat_mut(out), flat(gradient.view()), maxima);
                });
            }
            Op::BatchNorm(norm) => {
                let normalization = pass.normalization(norm, &saved[index].moments);
                let sums = normalization.gradient_sums(&buffer, pass.buffer(saved, inputs[0]));
                return self.batch_norm(index, norm, buffer, sums);
            }
            Op::Embedding(layer) => {
                let (table, indices) = (self.out.table(layer.table), pass.indices(layer));
                layers::embedding_backward(table, gradient.view(), 0, indices, layer.combiner);
            }
            Op::Activation(activation) | Op::Add(activation) => {
                layers::bias_activation_backward(gradient.view_mut(), outputs, None, activation);
                for &input in &inputs[1..] {
                    self.propagate(input, |mut out, _| out.assign(&gradient));
                }
                return self.accumulate(inputs[0], buffer);
            }
            Op::Dropout { rate, seed } => {
                pass.dropout(gradient, rate, seed);
                return self.accumulate(inputs[0], buffer);
            }
            Op::Concat => self.concat(node, gradient.view()),
            Op::Ensemble => {
                gradient /= inputs.len() as f32;
                for &input in inputs {
                    self.propagate(input, |mut out, _| out.assign(&gradient));
                }
            }
            Op::Multiply => {
                for at in 0..2 {
                    let other = self.values(inputs[1 - at]);
                    self.propagate(inputs[at], |out, _| {
                        layers::combine(out, gradient.view(), other, |a, b| a * b);
                    });
                }
            }
            Op::Slice(start) => self.propagate(inputs[0], |mut out, _| {
                out.fill(0.0);
                layers::insert(out, start, gradient.view());
            }),
            Op::Sum => self.propagate(inputs[0], |out, _| {
                layers::sum_backward(out, gradient.view());
            }),
            Op::Fm => self.propagate(inputs[0], |out, _| {
                layers::fm_backward(out, pass.by_field(saved, inputs[0]), gradient.view());
            }),
            Op::Dot => self.propagate(inputs[0], |out, _| {
                layers::dot_backward(out, pass.by_field(saved, inputs[0]), gradient.view());
            }),
        }
        self.spare.push(buffer);
    }

    fn concat(&mut self, node: &Node, gradient: ArrayView2<f32>) {
        let (pass, mut embeddings) = (self.pass, Vec::new());
        for (input, start) in pass.concat_parts(node) {
            match pass.fused_embedding(input) {
                Some(layer) if pass.graph.nodes[input].requires_grad => {
                    embeddings.push((layer, start))
                }
                _ => self.propagate(input, |out, _| layers::extract(out, gradient, start)),
            }
        }
        // By table, since several embeddings may add to one.
        let tables = self.out.tables.iter_mut().zip(&self.out.layout.tables);
        let work = if embeddings.is_empty() {
            0
        } else {
            gradient.len()
        };
        parallel_for(work, tables.enumerate(), |(number, (rows, table))| {
            for &(layer, start) in embeddings.iter().filter(|(layer, _)| layer.table == number) {
                let (rows, indices) = (matrix_mut(rows, table.dim), pass.indices(layer));
                layers::embedding_backward(rows, gradient, start, indices, layer.combiner);
            }
        });
    }

    fn batch_norm(
        &mut self,
        index: usize,
        norm: BatchNorm,
        mut gradient: AlignedVec,
        sums: GradientSums,
    ) {
        let (pass, moments) = (self.pass, &self.saved[index].moments);
        let source = pass.graph.nodes[index].inputs[0];
        let input = self.values(source);
        let is_of_batch = pass.uses_batch_statistics(norm, input);
        let normalization = pass.normalization(norm, moments);
        let [scale, bias] = normalization.backward(&mut gradient, flat(input), sums, is_of_batch);
        // The averages get the batch's moments, with the variance as that of a sample.
        let mut variance = moments.variance.clone();
        if is_of_batch {
            let count = input.nrows() as f32;
            let unbiased = count / (count - 1.0);
            variance.iter_mut().for_each(|value| *value *= unbiased);
        }
        let values = [&scale, &bias, &moments.mean, &variance];
        for (variable, values) in norm.variables.into_iter().zip(values) {
            if let Some(mut out) = self.out.vector(variable) {
                out.assign(&aview1(values));
            }
        }
        self.accumulate(source, gradient);
    }

    /// In place.
    fn bias_activation(&mut self, of: Linear, gradient: ArrayViewMut2<f32>, out: ArrayView2<f32>) {
        let bias = of.bias.and_then(|bias| self.out.vector(bias));
        layers::bias_activation_backward(gradient, out, bias, of.activation);
    }

    /// A max pool together with the convolution before it, whose gradient is then mostly zeros.
    fn pooled(&mut self, pool: usize, window: Sliding, mut gradient: ArrayViewMut2<f32>) {
        let (pass, nodes) = (self.pass, &self.pass.graph.nodes);
        let conv = nodes[pool].inputs[0];
        let (linear, convolution) = match nodes[conv].op {
            Op::Linear(linear) if let LinearKind::Conv(window) = linear.kind => {
                (linear, pass.convolution(conv, window))
            }
            _ => unreachable!("only a convolution is pooled"),
        };
        // The outputs that have a gradient are the maxima, so the activation is undone on those alone.
        self.bias_activation(linear, gradient.view_mut(), self.values(pool));
        let pooled = MaxPoolGradient {
            neighbours: pass.neighbours(pool, window),
            before: flat(self.values(conv)),
            maxima: flat(self.values(pool)),
            gradient: flat(gradient.view()),
        };
        if !convolution.can_fuse_max_pool(pass.batch.rows) {
            let (mut spread, maxima) = (self.buffer(conv), Some((pooled.before, pooled.maxima)));
            (pooled.neighbours).pool_gradient(&mut spread, pooled.gradient, maxima);
            self.linear(conv, linear, matrix(&spread, gradient.ncols()));
            return self.spare.push(spread);
        }
        let input = nodes[conv].inputs[0];
        let mut of_input = nodes[input].requires_grad.then(|| self.buffer(input));
        convolution.pooled_backward(
            &pooled,
            flat(self.values(input)),
            flat(pass.weights.matrix(linear.kernel)),
            self.out.matrix(linear.kernel).map(flat_mut),
            of_input.as_deref_mut(),
        );
        if let Some(of_input) = of_input {
            self.accumulate(input, of_input);
        }
    }

    /// From the gradient before the bias and the activation.
    fn linear(&mut self, index: usize, linear: Linear, gradient: ArrayView2<f32>) {
        let (pass, source) = (self.pass, self.pass.graph.nodes[index].inputs[0]);
        if let Some((norm, fused)) = pass.normalized_depthwise(self.saved, index, linear) {
            let mut of_source =
                (pass.graph.nodes[source].requires_grad).then(|| self.buffer(source));
            let of_kernel = self.out.matrix(linear.kernel).map(flat_mut);
            let sums = fused.backward(flat(gradient), of_kernel, of_source.as_deref_mut());
            if let Some(gradient) = of_source {
                self.batch_norm(source, norm, gradient, sums);
            }
            return;
        }
        let (input, kernel) = (self.values(source), pass.weights.matrix(linear.kernel));
        let of_kernel = self.out.matrix(linear.kernel).map(flat_mut);
        match linear.kind {
            LinearKind::Dense => {
                if let Some(out) = of_kernel {
                    matmul(
                        out,
                        input.t(),
                        gradient,
                        Epilogue::default(),
                        pass.precision,
                    );
                }
                self.propagate(source, |out, _| {
                    matmul(
                        flat_mut(out),
                        gradient,
                        kernel.t(),
                        Epilogue::default(),
                        pass.precision,
                    );
                });
            }
            LinearKind::Conv(window) => {
                let convolution = pass.convolution(index, window);
                if let Some(out) = of_kernel {
                    convolution.kernel_gradient(out, flat(input), flat(gradient), self.padded);
                }
                self.propagate(source, |out, padded| {
                    convolution.input_gradient(flat_mut(out), flat(gradient), flat(kernel), padded);
                });
            }
            LinearKind::Depthwise(window) => {
                let depthwise = pass.neighbours(index, window);
                if let Some(out) = of_kernel {
                    depthwise.depthwise_kernel_gradient(out, flat(input), flat(gradient));
                }
                self.propagate(source, |out, _| {
                    depthwise.depthwise_input_gradient(flat_mut(out), flat(gradient), flat(kernel));
                });
            }
        }
    }
}
