//! Each node's gradient, handed on to its weights and its inputs.

use super::{Kept, Run, Workspace};
use crate::kernels::Pooled;
use crate::kernels::Sliding;
use crate::kernels::{Finish, Floats, add_scaled, matrix, product, recycled};
use crate::model::{Gradients, Linear, Node, Op, layers};

struct Backward<'a> {
    run: &'a Run<'a>,
    kept: &'a [Kept],
    /// For each node, what its readers have handed it so far.
    gradients: Vec<Option<Floats>>,
    spare: &'a mut Vec<Floats>,
    padded: &'a mut Floats,
    out: &'a mut Gradients,
}

impl Run<'_> {
    /// Follows `forward`. Overwrites all of `out` and returns the mean loss.
    pub fn backward(
        &self,
        Workspace {
            nodes,
            spare,
            padded,
        }: &mut Workspace,
        out: &mut Gradients,
    ) -> f32 {
        let layout = &self.graph.layout;
        if out.dense.len() != layout.trained_len() {
            out.dense = recycled(layout.trained_len());
        }
        out.rows.resize_with(layout.tables.len(), Vec::new);
        for ((rows, table), ids) in out
            .rows
            .iter_mut()
            .zip(&layout.tables)
            .zip(&self.lookup.ids)
        {
            rows.clear();
            rows.resize(
                if table.rule.is_frozen() {
                    0
                } else {
                    ids.len() * table.dim
                },
                0.0,
            );
        }
        let gradients = self.graph.nodes.iter().map(|_| None).collect();
        let mut pass = Backward {
            run: self,
            kept: nodes,
            gradients,
            spare,
            padded,
            out,
        };
        let mut loss = 0.0;
        for head in &self.graph.heads {
            let mut gradient = pass.zeros(head.node);
            loss += head.loss(
                self.values_in(nodes, head.node),
                self.batch,
                &self.graph.class_weights,
                Some(&mut gradient),
            );
            pass.hand(head.node, gradient);
        }
        for (index, _) in self
            .nodes_with_buffers()
            .rev()
            .filter(|(_, node)| node.learns)
        {
            if self.graph.nodes[index].is_pooled {
                continue;
            }
            let gradient = pass.gradients[index]
                .take()
                .unwrap_or_else(|| pass.zeros(index));
            pass.node(index, gradient);
        }
        (loss / self.batch.rows as f64) as f32
    }
}

impl Backward<'_> {
    /// The smallest spare one that is large enough for this node, or else the largest.
    fn buffer(&mut self, node: usize) -> Floats {
        let len = self.run.batch.rows * self.run.graph.nodes[node].width();
        let misfit = |&at: &usize| {
            (
                self.spare[at].room() < len,
                self.spare[at].room().abs_diff(len),
            )
        };
        let best = (0..self.spare.len()).rev().min_by_key(misfit);
        let mut buffer = best.map_or_else(Floats::default, |at| self.spare.remove(at));
        buffer.fit(len);
        buffer
    }

    fn zeros(&mut self, node: usize) -> Floats {
        let mut buffer = self.buffer(node);
        buffer.fill(0.0);
        buffer
    }

    /// The first gradient for a node becomes its own, and later ones are added to that.
    fn hand(&mut self, node: usize, gradient: Floats) {
        let graph = self.run.graph;
        match &mut self.gradients[graph.owner(node)] {
            Some(sum) => add_scaled(sum, &gradient, 1.0),
            none if graph.nodes[node].learns => return *none = Some(gradient),
            _ => {}
        }
        self.spare.push(gradient);
    }

    /// Has `write` make a gradient for `node`, if that needs one.
    fn give(&mut self, node: usize, write: impl FnOnce(&mut [f32], &mut Floats)) {
        if self.run.graph.nodes[node].learns {
            let mut gradient = self.buffer(node);
            write(&mut gradient, self.padded);
            self.hand(node, gradient);
        }
    }

    fn node(&mut self, index: usize, mut gradient: Floats) {
        let (run, kept) = (self.run, self.kept);
        let (node, own) = (&run.graph.nodes[index], &kept[index]);
        let input = |at: usize| run.values_in(kept, node.inputs[at]);
        let range = |variable: usize| run.graph.layout.variables[variable].range();
        match node.op {
            Op::Input { .. } | Op::OneHot { .. } | Op::Reshape => {}
            Op::Variable { variable } => {
                layers::variable_backward(&mut self.out.dense[range(variable)], &gradient)
            }
            Op::Linear {
                kind,
                kernel,
                bias,
                activation,
            } => {
                // A frozen variable lies beyond the gradient's end.
                let of_bias = bias.and_then(|bias| self.out.dense.get_mut(range(bias)));
                layers::bias_activation_backward(&mut gradient, &own.values, of_bias, activation);
                self.linear(node, own, kind, kernel, &gradient);
            }
            Op::Pool { window, .. } if run.first_input(node).is_pooled => {
                self.pooled(index, window, &mut gradient)
            }
            Op::Pool { window, is_max } => self.give(node.inputs[0], |out, _| {
                own.neighbours(&window, node).pool_gradient(
                    out,
                    &gradient,
                    is_max.then(|| (input(0), &*own.values)),
                );
            }),
            Op::BatchNorm {
                variables,
                epsilon,
                activation,
            } => {
                let is_measured = run.measures(node, variables[2]);
                let [of_scale, of_bias] = run
                    .normalization(variables, epsilon, activation, &own.moments)
                    .backward(&mut gradient, input(0), is_measured);
                // The averages get the batch's moments, with the variance as that of a sample.
                let count = (gradient.len() / node.channels()) as f32;
                let unbiased = if is_measured {
                    count / (count - 1.0)
                } else {
                    1.0
                };
                let variance = own
                    .moments
                    .variance
                    .iter()
                    .map(|variance| variance * unbiased)
                    .collect();
                for (variable, values) in
                    variables
                        .into_iter()
                        .zip([&of_scale, &of_bias, &own.moments.mean, &variance])
                {
                    if let Some(out) = self.out.dense.get_mut(range(variable)) {
                        out.copy_from_slice(values);
                    }
                }
                return self.hand(node.inputs[0], gradient);
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => {
                let bags = run.lookup.bags(run.batch, index, feature, table);
                layers::embedding_backward(
                    &mut self.out.rows[table],
                    &gradient,
                    bags,
                    node.width(),
                    combiner,
                );
            }
            Op::Activation(activation) | Op::Add(activation) => {
                layers::bias_activation_backward(&mut gradient, &own.values, None, activation);
                for &input in &node.inputs[1..] {
                    self.give(input, |out, _| out.copy_from_slice(&gradient));
                }
                return self.hand(node.inputs[0], gradient);
            }
            Op::Dropout { rate, seed } => {
                run.dropout(&mut gradient, rate, seed);
                return self.hand(node.inputs[0], gradient);
            }
            Op::Concat => {
                for (input, channels) in run.parts(node) {
                    self.give(input, |out, _| layers::extract(out, &gradient, channels));
                }
            }
            Op::Multiply => {
                for at in 0..2 {
                    self.give(node.inputs[at], |out, _| {
                        layers::combine(out, &gradient, input(1 - at), |a, b| a * b)
                    });
                }
            }
            Op::Slice { start } => self.give(node.inputs[0], |out, _| {
                out.fill(0.0);
                layers::insert(out, &gradient, run.slice(node, start));
            }),
            Op::Sum => self.give(node.inputs[0], |out, _| {
                out.chunks_mut(run.first_input(node).channels())
                    .zip(&*gradient)
                    .for_each(|(row, &slope)| row.fill(slope));
            }),
            Op::Fm => self.give(node.inputs[0], |out, _| {
                run.fields(node).fm_backward(out, input(0), &gradient)
            }),
            Op::Dot => self.give(node.inputs[0], |out, _| {
                run.fields(node).dot_backward(out, input(0), &gradient)
            }),
        }
        self.spare.push(gradient);
    }

    /// A max pool together with the convolution before it, whose gradient is then mostly zeros.
    fn pooled(&mut self, index: usize, window: Sliding, gradient: &mut [f32]) {
        let (run, kept) = (self.run, self.kept);
        let (pool, own) = (&run.graph.nodes[index], &kept[index]);
        let (node, of_node) = (run.first_input(pool), &kept[pool.inputs[0]]);
        let Op::Linear {
            kind: kind @ Linear::Conv(sliding),
            kernel,
            bias,
            activation,
        } = node.op
        else {
            unreachable!("only a convolution is pooled")
        };
        let range = |variable: usize| run.graph.layout.variables[variable].range();
        // The outputs that have a gradient are the maxima, so the activation is undone on those alone.
        layers::bias_activation_backward(
            gradient,
            &own.values,
            bias.and_then(|bias| self.out.dense.get_mut(range(bias))),
            activation,
        );
        let (neighbours, convolution) = (
            own.neighbours(&window, pool),
            run.convolution(node, sliding),
        );
        if !convolution.suits_pooled_gradient(run.batch.rows) {
            let mut spread = self.buffer(pool.inputs[0]);
            neighbours.pool_gradient(&mut spread, gradient, Some((&of_node.values, &own.values)));
            self.linear(node, of_node, kind, kernel, &spread);
            return self.spare.push(spread);
        }
        let mut of_input = run
            .first_input(node)
            .learns
            .then(|| self.buffer(node.inputs[0]));
        let pooled = Pooled {
            neighbours,
            before: &of_node.values,
            maxima: &own.values,
            gradient,
        };
        let (input, weights) = (run.values_in(kept, node.inputs[0]), run.variable(kernel));
        convolution.pooled_backward(
            &pooled,
            input,
            weights,
            self.out.dense.get_mut(range(kernel)),
            of_input.as_deref_mut(),
        );
        if let Some(of_input) = of_input {
            self.hand(node.inputs[0], of_input);
        }
    }

    fn linear(&mut self, node: &Node, own: &Kept, kind: Linear, kernel: usize, gradient: &[f32]) {
        let run = self.run;
        let (input, weights) = (
            run.values_in(self.kept, node.inputs[0]),
            run.variable(kernel),
        );
        let (inputs, outputs, plain) = (
            run.first_input(node).channels(),
            node.channels(),
            Finish::default(),
        );
        if let Some(out) = self
            .out
            .dense
            .get_mut(run.graph.layout.variables[kernel].range())
        {
            match kind {
                Linear::Dense => product(
                    out,
                    matrix(input, inputs).reversed_axes(),
                    matrix(gradient, outputs),
                    plain,
                ),
                Linear::Conv(window) => {
                    run.convolution(node, window)
                        .kernel_gradient(out, input, gradient, self.padded)
                }
                Linear::Depthwise(window) => own
                    .neighbours(&window, node)
                    .depthwise_kernel_gradient(out, input, gradient),
            }
        }
        self.give(node.inputs[0], |out, padded| match kind {
            Linear::Dense => product(
                out,
                matrix(gradient, outputs),
                matrix(weights, outputs).reversed_axes(),
                plain,
            ),
            Linear::Conv(window) => run
                .convolution(node, window)
                .input_gradient(out, gradient, weights, padded),
            Linear::Depthwise(window) => own
                .neighbours(&window, node)
                .depthwise_input_gradient(out, gradient, weights),
        });
    }
}
