//! Batch normalisation, with the ReLU or ReLU6 after it in the same pass.

use super::blocks::{block, by_blocks, map_block};
use super::channels::PerChannel;
use super::threads::parallel_for;
use super::vector::{clamp, vectorized};

/// For each channel, the mean and the variance of the whole population.
#[derive(Clone, Debug, Default)]
pub struct Moments {
    pub mean: Vec<f32>,
    pub variance: Vec<f32>,
}

impl Moments {
    pub fn of(values: &[f32], channels: usize) -> Self {
        let layout = PerChannel::new(channels, values.len());
        let rows = values.len() / channels;
        // Measured from a rough mean, the squares lose no digits to it.
        let sample: Vec<_> = values.chunks(channels).step_by((rows / 16) | 1).collect();
        let rough = layout
            .broadcast(|at| sample.iter().map(|row| row[at]).sum::<f32>() / sample.len() as f32);
        let [sums, squares] = layout.sums(values.chunks(layout.piece), |piece, [sums, squares]| {
            vectorized(
                #[inline(always)]
                || {
                    for group in piece.chunks(layout.group) {
                        for (((value, rough), sum), square) in
                            group.iter().zip(&rough).zip(&mut *sums).zip(&mut *squares)
                        {
                            *sum += value - rough;
                            *square += (value - rough) * (value - rough);
                        }
                    }
                },
            );
        });
        let moments = (0..channels).map(|at| {
            let shift = sums[at] / rows as f64;
            let variance = squares[at] / rows as f64 - shift * shift;
            (
                (f64::from(rough[at]) + shift) as f32,
                clamp(variance as f32, f32::INFINITY),
            )
        });
        let (mean, variance) = moments.unzip();
        Self { mean, variance }
    }
}

pub struct Normalization<'a> {
    pub moments: &'a Moments,
    pub scale: &'a [f32],
    pub bias: &'a [f32],
    pub epsilon: f32,
    /// Outputs are clamped between zero and this.
    pub ceiling: Option<f32>,
}

/// For each channel, the sum of the gradients before the clamp, and of their products with the centred inputs.
pub type GradientSums = [Vec<f64>; 2];

/// An output is (input − mean) × factor + bias, between the limits. Each has a value for every place
/// in a group. The methods take whole rows, and run on one thread.
pub(super) struct Affine {
    mean: Vec<f32>,
    factor: Vec<f32>,
    bias: Vec<f32>,
    limits: (f32, f32),
}

impl Affine {
    pub fn apply(&self, out: &mut [f32], input: &[f32]) {
        let ((floor, ceiling), group) = (self.limits, self.mean.len());
        vectorized(
            #[inline(always)]
            || {
                for (out, input) in out.chunks_mut(group).zip(input.chunks(group)) {
                    let steps = (input.iter().zip(&self.mean))
                        .zip(&self.factor)
                        .zip(&self.bias);
                    for ((((value, mean), factor), bias), out) in steps.zip(out) {
                        let output = (value - mean) * factor + bias;
                        let output = if output < floor { floor } else { output };
                        *out = if output > ceiling { ceiling } else { output };
                    }
                }
            },
        );
    }

    /// `N` inputs of a group less their mean, and their gradients before the clamp.
    #[inline(always)]
    fn undo<const N: usize>(&self, gradient: &[f32], input: &[f32], at: usize) -> [[f32; N]; 2] {
        let (floor, ceiling) = self.limits;
        let mean = block::<N>(&self.mean, at);
        let (factor, bias) = (block::<N>(&self.factor, at), block::<N>(&self.bias, at));
        let (mut centred, mut grads) = (block(input, at), block(gradient, at));
        map_block::<N>(&mut centred, 0, |lane, value| value - mean[lane]);
        map_block::<N>(&mut grads, 0, |lane, grad| {
            let output = centred[lane] * factor[lane] + bias[lane];
            if (output > floor) & (output < ceiling) {
                grad
            } else {
                0.0
            }
        });
        [centred, grads]
    }

    pub fn add_sums(&self, [sums, moments]: [&mut [f32]; 2], gradient: &[f32], input: &[f32]) {
        let group = self.mean.len();
        vectorized(
            #[inline(always)]
            || {
                for (gradient, input) in gradient.chunks(group).zip(input.chunks(group)) {
                    by_blocks!(input.len(), |at, N| {
                        let [centred, grads] = self.undo::<N>(gradient, input, at);
                        map_block::<N>(sums, at, |lane, sum| sum + grads[lane]);
                        map_block::<N>(moments, at, |lane, sum| sum + grads[lane] * centred[lane]);
                    });
                }
            },
        );
    }

    /// `shared` is what reaches each input through the batch's mean, and through its variance.
    fn input_gradient(&self, gradient: &mut [f32], input: &[f32], shared: &[Vec<f32>; 2]) {
        let group = self.mean.len();
        vectorized(
            #[inline(always)]
            || {
                for (gradient, input) in gradient.chunks_mut(group).zip(input.chunks(group)) {
                    by_blocks!(input.len(), |at, N| {
                        let [centred, grads] = self.undo::<N>(gradient, input, at);
                        let (mean, var) = (block::<N>(&shared[0], at), block::<N>(&shared[1], at));
                        let factor = block::<N>(&self.factor, at);
                        map_block::<N>(gradient, at, |lane, _| {
                            (grads[lane] - mean[lane] - centred[lane] * var[lane]) * factor[lane]
                        });
                    });
                }
            },
        );
    }
}

impl Normalization<'_> {
    fn inverse_deviation(&self, channel: usize) -> f32 {
        (self.moments.variance[channel] + self.epsilon)
            .sqrt()
            .recip()
    }

    pub(super) fn affine(&self, layout: &PerChannel) -> Affine {
        let unlimited = (f32::NEG_INFINITY, f32::INFINITY);
        Affine {
            mean: layout.broadcast(|at| self.moments.mean[at]),
            factor: layout.broadcast(|at| self.scale[at] * self.inverse_deviation(at)),
            bias: layout.broadcast(|at| self.bias[at]),
            limits: self.ceiling.map_or(unlimited, |ceiling| (0.0, ceiling)),
        }
    }

    pub fn forward(&self, out: &mut [f32], input: &[f32]) {
        let layout = PerChannel::new(self.scale.len(), input.len());
        let affine = self.affine(&layout);
        let pieces = out.chunks_mut(layout.piece).zip(input.chunks(layout.piece));
        parallel_for(2 * input.len(), pieces, |(out, input)| {
            affine.apply(out, input)
        });
    }

    pub fn gradient_sums(&self, gradient: &[f32], input: &[f32]) -> GradientSums {
        let layout = PerChannel::new(self.scale.len(), input.len());
        let affine = self.affine(&layout);
        let pieces = (gradient.chunks(layout.piece)).zip(input.chunks(layout.piece));
        layout.sums(pieces, |(gradient, input), sums| {
            affine.add_sums(sums, gradient, input);
        })
    }

    /// Turns `gradient` into that of the input, and returns those of the scale and the bias.
    /// `is_training` says that the moments are those of this input, and so depend on it.
    pub fn backward(
        &self,
        gradient: &mut [f32],
        input: &[f32],
        [sums, moments]: GradientSums,
        is_training: bool,
    ) -> [Vec<f32>; 2] {
        let channels = self.scale.len();
        let layout = PerChannel::new(channels, input.len());
        let affine = self.affine(&layout);
        let per_row = match is_training {
            true => channels as f64 / input.len() as f64,
            false => 0.0,
        };
        let shared = [
            layout.broadcast(|at| (sums[at] * per_row) as f32),
            layout.broadcast(|at| {
                (moments[at] * per_row) as f32 * self.inverse_deviation(at).powi(2)
            }),
        ];
        // From the end, which the sums have left in the cache.
        let pieces = (gradient.chunks_mut(layout.piece)).zip(input.chunks(layout.piece));
        parallel_for(3 * input.len(), pieces.rev(), |(gradient, input)| {
            affine.input_gradient(gradient, input, &shared);
        });
        let scale_grad = (0..channels).map(|at| moments[at] as f32 * self.inverse_deviation(at));
        [
            scale_grad.collect(),
            sums.iter().map(|&sum| sum as f32).collect(),
        ]
    }
}
