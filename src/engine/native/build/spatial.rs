//! The layers of image models: windows in one to three dimensions, and batch normalisation.

use anyhow::{Result, bail, ensure};

use super::Builder;
use crate::engine::native::torch::OF_BATCH_NORM;
use crate::engine::native::{BatchNorm, LinearKind, Op};
use crate::job::{Activation, InitSpec, LayerKind, LayerSpec, Padding, Sides};
use crate::kernels::Sliding;
use crate::model::WeightKind;

/// Bounds the table of which input each output reads.
const MAX_READS: usize = 1 << 27;

/// The numbers for a volume, of whose sides an image has only the last `rank`.
fn per_side(key: &str, sides: &Sides, rank: usize, absent: usize) -> Result<[usize; 3]> {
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
    let input = per_side("input", &whole, rank, 1)?;
    let size = per_side("size", layer.size.as_ref().unwrap_or(&whole), rank, 1)?;
    let stride = match &layer.stride {
        Some(stride) => per_side("stride", stride, rank, 1)?,
        None if is_pool => size,
        None => [1; 3],
    };
    let padding = match &layer.padding {
        None | Some(Padding::Valid) => [0; 3],
        Some(Padding::Zeros(sides)) => per_side("padding", sides, rank, 0)?,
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
    let reads = crate::job::saturating_len(&window.output()).saturating_mul(window.taps());
    ensure!(
        layer.kind == LayerKind::Conv || reads <= MAX_READS,
        "its windows read {reads} places in all, and the limit is {MAX_READS}; use a smaller size or a larger stride"
    );
    shape[..rank].copy_from_slice(&window.output()[3 - rank..]);
    Ok(window)
}

pub fn pool(layer: &LayerSpec, shape: &mut Vec<usize>) -> Result<Op> {
    let window = window(layer, true, shape)?;
    if layer.size.is_none() {
        shape.drain(..shape.len() - 1);
    }
    Ok(match layer.kind {
        LayerKind::MaxPool | LayerKind::GlobalMaxPool => Op::MaxPool(window),
        _ => Op::AveragePool(window),
    })
}

impl Builder<'_> {
    pub(super) fn convolution(&mut self, layer: &LayerSpec, shape: &mut [usize]) -> Result<Op> {
        let (window, rank) = (window(layer, false, shape)?, shape.len() - 1);
        let (kind, inputs, outputs) = match layer.filters {
            Some(filters) => (LinearKind::Conv(window), shape[rank], filters),
            None => (LinearKind::Depthwise(window), 1, shape[rank]),
        };
        shape[rank] = outputs;
        let kernel = [&window.size[3 - rank..], &[inputs, outputs]].concat();
        self.linear(layer, kind, &kernel)
    }

    /// With its scale or either average frozen, it keeps to the stored averages in training too.
    pub(super) fn batch_norm(&mut self, layer: &LayerSpec, channels: usize) -> Result<Op> {
        let mut variables = [0; 4];
        for (at, first) in [1.0, 0.0, 0.0, 1.0].into_iter().enumerate() {
            let name = self.part_name(layer, OF_BATCH_NORM[at]);
            variables[at] = self.variable(name, &[channels], InitSpec::Constant(first))?;
        }
        let [scale, _, mean, variance] = variables;
        let all = &mut self.graph.description.variables;
        let kinds = [scale, mean, variance].map(|at| all[at].kind);
        let kind = match kinds.contains(&WeightKind::Frozen) {
            true => WeightKind::Frozen,
            false => WeightKind::MovingAverage(1.0 - layer.momentum.unwrap_or(0.9)),
        };
        (all[mean].kind, all[variance].kind) = (kind, kind);
        Ok(Op::BatchNorm(BatchNorm {
            variables,
            epsilon: layer.epsilon.unwrap_or(1e-5) as f32,
            activation: layer.activation.unwrap_or(Activation::Linear),
        }))
    }
}
