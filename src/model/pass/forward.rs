//! Each node's values, from those of its inputs.

use super::{Kept, Run, Workspace};
use crate::job::Activation;
use crate::kernels::normalization::Moments;
use crate::kernels::{Finish, Floats, add_scaled, matrix, product};
use crate::model::lookup::Bags;
use crate::model::{Linear, Op, layers};

impl Run<'_> {
    pub fn forward(&self, Workspace { nodes, padded, .. }: &mut Workspace) {
        nodes.resize_with(self.graph.nodes.len(), Kept::default);
        for (index, node) in self.nodes_with_buffers() {
            let (earlier, rest) = nodes.split_at_mut(index);
            let mut values = std::mem::take(&mut rest[0].values);
            self.forward_node(
                index,
                earlier,
                &mut rest[0],
                values.fit(self.batch.rows * node.width()),
                padded,
            );
            rest[0].values = values;
        }
    }

    fn forward_node(
        &self,
        index: usize,
        earlier: &[Kept],
        own: &mut Kept,
        out: &mut [f32],
        padded: &mut Floats,
    ) {
        let node = &self.graph.nodes[index];
        let input = |at: usize| self.values_in(earlier, node.inputs[at]);
        match node.op {
            Op::Input { .. } | Op::Reshape => {}
            Op::Variable { variable } => layers::variable(out, self.variable(variable)),
            Op::Linear {
                kind,
                kernel,
                bias,
                activation,
            } => {
                let (kernel, bias) = (self.variable(kernel), bias.map(|bias| self.variable(bias)));
                let finish = Finish {
                    bias,
                    ceiling: activation.ceiling(),
                };
                match kind {
                    Linear::Dense => product(
                        out,
                        matrix(input(0), self.first_input(node).channels()),
                        matrix(kernel, node.channels()),
                        finish,
                    ),
                    Linear::Conv(window) => self.convolution(node, window).forward(
                        out,
                        input(0),
                        kernel,
                        finish,
                        padded,
                    ),
                    Linear::Depthwise(window) => {
                        own.neighbours(&window, node)
                            .depthwise(out, input(0), kernel);
                        return layers::bias_activation(out, bias, activation);
                    }
                }
                layers::bias_activation(
                    out,
                    None,
                    finish.ceiling.map_or(activation, |_| Activation::Linear),
                );
            }
            Op::Pool {
                window,
                is_max: true,
            } => own.neighbours(&window, node).maxima(out, input(0)),
            Op::Pool { window, .. } => own.neighbours(&window, node).means(out, input(0)),
            Op::BatchNorm {
                variables: variables @ [.., mean, variance],
                epsilon,
                activation,
            } => {
                own.moments = match self.measures(node, mean) {
                    true => Moments::of(input(0), node.channels()),
                    false => Moments {
                        mean: self.variable(mean).to_vec(),
                        variance: self.variable(variance).to_vec(),
                    },
                };
                self.normalization(variables, epsilon, activation, &own.moments)
                    .forward(out, input(0));
            }
            Op::Embedding {
                feature,
                table,
                combiner,
            } => {
                let bags = self.lookup.bags(self.batch, index, feature, table);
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
                    layers::insert(out, self.values_in(earlier, input), channels);
                }
            }
            Op::Add(activation) => {
                match node.inputs.len() {
                    1 => out.copy_from_slice(input(0)),
                    _ => layers::combine(out, input(0), input(1), |a, b| a + b),
                }
                (2..node.inputs.len()).for_each(|at| add_scaled(out, input(at), 1.0));
                layers::bias_activation(out, None, activation);
            }
            Op::Multiply => layers::combine(out, input(0), input(1), |a, b| a * b),
            Op::Slice { start } => layers::extract(out, input(0), self.slice(node, start)),
            Op::Sum => {
                for (out, row) in out
                    .iter_mut()
                    .zip(input(0).chunks(self.first_input(node).channels()))
                {
                    *out = row.iter().sum();
                }
            }
            Op::Fm => self.fields(node).fm(out, input(0)),
            Op::Dot => self.fields(node).dot(out, input(0)),
        }
    }
}
