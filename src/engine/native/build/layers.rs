//! Each type of layer: its inputs, its weights and the shape that it gives.

use anyhow::{Context, Result, bail, ensure};

use super::Builder;
use crate::engine::native::{Embedding, LinearKind, Op};
use crate::job::{Activation, Combiner, InitSpec, LayerKind, LayerSpec};
use crate::kernels::mix_name;

impl Builder<'_> {
    pub(super) fn layer(&mut self, layer: &LayerSpec) -> Result<()> {
        let activation = layer.activation.unwrap_or(Activation::Linear);
        let (op, inputs, shape) = match layer.kind {
            LayerKind::Variable => {
                let shape = layer.shape.clone().context("it needs a shape")?;
                let init = layer.init.unwrap_or(InitSpec::Zeros);
                let variable = self.variable(layer.name.clone(), &shape, init)?;
                (Op::Variable(variable), vec![], shape)
            }
            LayerKind::Embedding => {
                let (feature, _) = self.categorical(layer)?;
                let dim = layer.dim.context("it needs a dim")?;
                let embedding = Embedding {
                    feature,
                    table: self.table(layer, feature, dim)?,
                    combiner: layer.combiner.unwrap_or(Combiner::Sum),
                };
                (Op::Embedding(embedding), vec![], vec![dim])
            }
            LayerKind::OneHot => match self.categorical(layer)? {
                (feature, Some(size)) => (Op::OneHot(feature), vec![], vec![size as usize]),
                (_, None) => bail!("its feature has no bound on its ids; use an embedding"),
            },
            LayerKind::Concat => self.join(layer, Op::Concat)?,
            LayerKind::Add => self.join(layer, Op::Add(activation))?,
            LayerKind::Ensemble => self.join(layer, Op::Ensemble)?,
            LayerKind::Multiply => self.join(layer, Op::Multiply)?,
            _ => {
                let input = self.only_input(layer)?;
                let mut shape = self.graph.nodes[input].shape.clone();
                (self.on_one_input(layer, &mut shape)?, vec![input], shape)
            }
        };
        self.push(&layer.name, op, inputs, shape).map(drop)
    }

    /// Turns the input's `shape` into the layer's.
    fn on_one_input(&mut self, layer: &LayerSpec, shape: &mut Vec<usize>) -> Result<Op> {
        let (last, width) = (shape.len() - 1, shape.iter().product());
        let channels = shape[last];
        Ok(match layer.kind {
            LayerKind::Dense => {
                shape[last] = layer.units.context("it needs units")?;
                self.linear(layer, LinearKind::Dense, &[channels, shape[last]])?
            }
            LayerKind::Conv | LayerKind::DepthwiseConv => self.convolution(layer, shape)?,
            LayerKind::BatchNorm => self.batch_norm(layer, channels)?,
            LayerKind::Relu => Op::Activation(Activation::Relu),
            LayerKind::Relu6 => Op::Activation(Activation::Relu6),
            LayerKind::Sigmoid => Op::Activation(Activation::Sigmoid),
            LayerKind::Tanh => Op::Activation(Activation::Tanh),
            LayerKind::Dropout => Op::Dropout {
                rate: layer.rate.context("it needs a rate")? as f32,
                seed: mix_name(self.seed, &layer.name),
            },
            LayerKind::Flatten | LayerKind::Reshape => {
                let wanted = layer.shape.clone().unwrap_or(vec![width]);
                ensure!(
                    wanted.iter().product::<usize>() == width,
                    "its input has the shape {shape:?}, which does not fill {wanted:?}; use sizes whose product is {width}"
                );
                *shape = wanted;
                Op::Reshape
            }
            LayerKind::Slice => {
                let range = layer.start.zip(layer.units);
                let (start, units) = range.context("it needs a start and units")?;
                ensure!(
                    start.saturating_add(units) <= channels,
                    "it takes {units} channels from {start}, but its input has {channels}; lower its start or units"
                );
                shape[last] = units;
                Op::Slice(start)
            }
            LayerKind::Sum => {
                shape[last] = 1;
                Op::Sum
            }
            LayerKind::Fm | LayerKind::Dot => {
                let [fields @ (2..), dim] = shape[..] else {
                    bail!(
                        "its input has the shape {shape:?}, but it takes [fields, dim] with two fields or more; concat the embeddings and reshape them"
                    );
                };
                let (op, width) = match layer.kind {
                    LayerKind::Fm => (Op::Fm, dim),
                    _ => (Op::Dot, fields * (fields - 1) / 2),
                };
                *shape = vec![width];
                op
            }
            _ => super::spatial::pool(layer, shape)?,
        })
    }

    /// Gives the operation with its inputs and its shape.
    fn join(&mut self, layer: &LayerSpec, op: Op) -> Result<(Op, Vec<usize>, Vec<usize>)> {
        let names = layer.inputs.iter().flatten();
        let inputs = names
            .map(|name| self.node_named(name))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            op != Op::Multiply || inputs.len() == 2,
            "it has {} inputs but multiplies two",
            inputs.len()
        );
        let mut nodes = inputs.iter().map(|&input| &self.graph.nodes[input]);
        let first = nodes
            .next()
            .context("its inputs are empty; name at least one")?;
        let mut shape = first.shape.clone();
        let last = shape.len() - 1;
        for node in nodes {
            let (fits, advice) = match op {
                Op::Add(_) => (node.shape == first.shape, "an add needs equal shapes"),
                Op::Ensemble => (node.shape == first.shape, "an ensemble needs equal shapes"),
                Op::Multiply => (node.shape == first.shape, "a multiply needs equal shapes"),
                _ => (
                    node.shape[..node.shape.len() - 1] == shape[..last],
                    "a concat needs them equal but for the last axis, so flatten them first",
                ),
            };
            ensure!(
                fits,
                "{:?} has the shape {:?} and {:?} has {:?}; {advice}",
                first.name,
                first.shape,
                node.name,
                node.shape
            );
            if op == Op::Concat {
                shape[last] += node.channels();
            }
        }
        Ok((op, inputs, shape))
    }
}
