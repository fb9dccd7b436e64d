//! The layers of image models: windows in one to three dimensions, and batch normalisation.

use anyhow::{Result, bail, ensure};

use super::Builder;
use crate::job::{Activation, InitSpec, LayerKind, LayerSpec, Padding, Sides};
use crate::kernels::Sliding;
use crate::model::torch::OF_BATCH_NORM;
use crate::model::{Linear, Op};
use crate::optim::{Method, Rule};

/// Bounds the table of which input each output reads.
const MAX_LINKS: usize = 1 << 27;

/// The numbers for a volume, of whose sides an image has only the last `rank`.
fn three(key: &str, sides: &Sides, rank: usize, absent: usize) -> Result<[usize; 3]> {
    let mut numbers = [absent; 3];
    match sides {
        Sides::All(number) => numbers[3 - rank..].fill(*number),
        Sides::Each(each) if each.len() == rank => numbers[3 - rank..].copy_from_slice(each),
        Sides::Each(each) => bail!(
            "its {key} is {each:?}, but its input has {rank} sides; give one number, or {rank}"
        ),
    }
    Ok(numbers)
}

/// Without a size, the window covers the input. Turns the input's `shape` into the output's.
fn window(layer: &LayerSpec, is_pool: bool, shape: &mut [usize]) -> Result<Sliding> {
    let rank = shape.len() - 1;
    ensure!(
        (1..=3).contains(&rank),
        "its input has the shape {shape:?}, but it takes one to three sides and then the channels, such as [28, 28, 1]"
    );
    let whole = Sides::Each(shape[..rank].to_vec());
    let (input, size) = (
        three("input", &whole, rank, 1)?,
        three("size", layer.size.as_ref().unwrap_or(&whole), rank, 1)?,
    );
    let stride = match &layer.stride {
        Some(stride) => three("stride", stride, rank, 1)?,
        None if is_pool => size,
        None => [1; 3],
    };
    let padding = match &layer.padding {
        None | Some(Padding::Valid) => [0; 3],
        Some(Padding::Zeros(sides)) => three("padding", sides, rank, 0)?,
        Some(Padding::Same) => {
            ensure!(
                size.iter().all(|side| side % 2 == 1),
                "the padding \"same\" needs an odd size; change the size, or give the padding as a number"
            );
            size.map(|side| side / 2)
        }
    };
    let shown = |sides: [usize; 3]| format!("{:?}", &sides[3 - rank..]);
    ensure!(
        (0..3).all(|at| padding[at] < size[at]),
        "its padding {} must be less than its size {}",
        shown(padding),
        shown(size)
    );
    ensure!(
        (0..3).all(|at| size[at] <= input[at] + 2 * padding[at]),
        "its window {} is larger than its input {}; use larger images, padding, or fewer layers that shrink them",
        shown(size),
        shown(input)
    );
    let window = Sliding {
        input,
        size,
        stride,
        padding,
    };
    let links = window
        .output()
        .iter()
        .fold(window.taps(), |links, &side| links.saturating_mul(side));
    ensure!(
        layer.kind == LayerKind::Conv || links <= MAX_LINKS,
        "its windows read {links} places in all, and the limit is {MAX_LINKS}; use a smaller size or a larger stride"
    );
    shape[..rank].copy_from_slice(&window.output()[3 - rank..]);
    Ok(window)
}

pub fn pool(layer: &LayerSpec, shape: &mut Vec<usize>) -> Result<Op> {
    let window = window(layer, true, shape)?;
    if layer.size.is_none() {
        shape.drain(..shape.len() - 1);
    }
    Ok(Op::Pool {
        window,
        is_max: matches!(layer.kind, LayerKind::MaxPool | LayerKind::GlobalMaxPool),
    })
}

impl Builder<'_> {
    pub(super) fn convolution(
        &mut self,
        layer: &LayerSpec,
        activation: Activation,
        shape: &mut [usize],
    ) -> Result<Op> {
        let (window, rank) = (window(layer, false, shape)?, shape.len() - 1);
        let (kind, inputs) = match layer.filters {
            Some(filters) => (
                Linear::Conv(window),
                std::mem::replace(&mut shape[rank], filters),
            ),
            None => (Linear::Depthwise(window), 1),
        };
        let (kernel, bias) = self.kernel_and_bias(
            layer,
            [&window.size[3 - rank..], &[inputs, shape[rank]]].concat(),
        )?;
        Ok(Op::Linear {
            kind,
            kernel,
            bias,
            activation,
        })
    }

    /// With its scale or either average frozen, it keeps to the stored averages in training too.
    pub(super) fn batch_norm(
        &mut self,
        layer: &LayerSpec,
        activation: Activation,
        channels: usize,
    ) -> Result<Op> {
        let mut variables = [0; 4];
        for ((variable, part), first) in variables
            .iter_mut()
            .zip(OF_BATCH_NORM)
            .zip([1.0, 0.0, 0.0, 1.0])
        {
            *variable = self.variable(
                self.part_name(layer, part),
                vec![channels],
                InitSpec::Constant(first),
            )?;
        }
        let ([scale, _, mean, variance], all) = (variables, &mut self.graph.layout.variables);
        let method = match [scale, mean, variance]
            .iter()
            .any(|&at| all[at].rule.is_frozen())
        {
            true => Method::Frozen,
            false => Method::MovingAverage {
                gain: 1.0 - layer.momentum.unwrap_or(0.9),
            },
        };
        (all[mean].rule, all[variance].rule) = (Rule::fixed(method), Rule::fixed(method));
        Ok(Op::BatchNorm {
            variables,
            epsilon: layer.epsilon.unwrap_or(1e-5) as f32,
            activation,
        })
    }
}
