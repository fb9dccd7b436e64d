//! Batch normalisation, with the ReLU or ReLU6 after it in the same pass.

use super::blocks::{block, by_blocks, change};
use super::columns::Columns;
use super::threads::share;
use super::vector::{clamp, vectorized};

/// For each channel, the mean and the variance of the whole population.
#[derive(Clone, Debug, Default)]
pub struct Moments {
    pub mean: Vec<f32>,
    pub variance: Vec<f32>,
}

impl Moments {
    pub fn of(values: &[f32], channels: usize) -> Self {
        let (columns, rows) = (
            Columns::new(channels, values.len()),
            values.len() / channels,
        );
        // Measured from a rough mean, the squares lose no digits to it.
        let some: Vec<_> = values.chunks(channels).step_by((rows / 16) | 1).collect();
        let rough =
            columns.spread(|at| some.iter().map(|row| row[at]).sum::<f32>() / some.len() as f32);
        let [sums, squares] =
            columns.sums(values.chunks(columns.piece), |piece, [sums, squares]| {
                vectorized(
                    #[inline(always)]
                    || {
                        for line in piece.chunks(columns.line) {
                            for (((value, rough), sum), square) in
                                line.iter().zip(&rough).zip(&mut *sums).zip(&mut *squares)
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

/// `N` inputs less their mean, and their outputs before any clamp.
#[inline(always)]
fn normalized<const N: usize>(
    input: &[f32],
    [mean, factor, bias]: [&[f32]; 3],
    at: usize,
) -> ([f32; N], [f32; N]) {
    let (mean, factor, mut centred, mut outputs) = (
        block::<N>(mean, at),
        block::<N>(factor, at),
        block(input, at),
        block(bias, at),
    );
    change::<N>(&mut centred, 0, |lane, value| value - mean[lane]);
    change::<N>(&mut outputs, 0, |lane, bias| {
        centred[lane] * factor[lane] + bias
    });
    (centred, outputs)
}

/// The gradient before the clamp.
#[inline(always)]
fn unclamped<const N: usize>(
    mut slopes: [f32; N],
    outputs: [f32; N],
    (floor, ceiling): (f32, f32),
) -> [f32; N] {
    change::<N>(&mut slopes, 0, |lane, slope| {
        if (outputs[lane] > floor) & (outputs[lane] < ceiling) {
            slope
        } else {
            0.0
        }
    });
    slopes
}

impl Normalization<'_> {
    fn limits(&self) -> (f32, f32) {
        self.ceiling
            .map_or((f32::NEG_INFINITY, f32::INFINITY), |ceiling| (0.0, ceiling))
    }

    fn inverse_deviation(&self, channel: usize) -> f32 {
        (self.moments.variance[channel] + self.epsilon)
            .sqrt()
            .recip()
    }

    /// An output is (input − the first) × the second + the third.
    fn lines(&self, columns: &Columns) -> [Vec<f32>; 3] {
        [
            columns.spread(|at| self.moments.mean[at]),
            columns.spread(|at| self.scale[at] * self.inverse_deviation(at)),
            columns.spread(|at| self.bias[at]),
        ]
    }

    pub fn forward(&self, out: &mut [f32], input: &[f32]) {
        let columns = Columns::new(self.scale.len(), input.len());
        let lines = self.lines(&columns);
        share(
            2 * input.len(),
            out.chunks_mut(columns.piece)
                .zip(input.chunks(columns.piece)),
            |(out, input)| {
                vectorized(
                    #[inline(always)]
                    || {
                        let ((floor, ceiling), [mean, factor, bias]) = (self.limits(), &lines);
                        for (out, input) in
                            out.chunks_mut(columns.line).zip(input.chunks(columns.line))
                        {
                            let steps = input.iter().zip(mean).zip(factor).zip(bias);
                            for ((((value, mean), factor), bias), out) in steps.zip(out) {
                                let output = (value - mean) * factor + bias;
                                let output = if output < floor { floor } else { output };
                                *out = if output > ceiling { ceiling } else { output };
                            }
                        }
                    },
                );
            },
        );
    }

    /// Turns `gradient` into that of the input, and returns those of the scale and the bias.
    /// `is_own` says that the moments are those of this input, and so move with it.
    pub fn backward(&self, gradient: &mut [f32], input: &[f32], is_own: bool) -> [Vec<f32>; 2] {
        let channels = self.scale.len();
        let columns = Columns::new(channels, input.len());
        let lines = self.lines(&columns);
        let pieces = gradient
            .chunks(columns.piece)
            .zip(input.chunks(columns.piece));
        let [sums, moments] = columns.sums(pieces, |(gradient, input), [sums, moments]| {
            vectorized(
                #[inline(always)]
                || {
                    let (limits, lines) = (self.limits(), lines.each_ref().map(Vec::as_slice));
                    for (gradient, input) in gradient
                        .chunks(columns.line)
                        .zip(input.chunks(columns.line))
                    {
                        by_blocks!(input.len(), |at, N| {
                            let (centred, outputs) = normalized::<N>(input, lines, at);
                            let slopes = unclamped(block::<N>(gradient, at), outputs, limits);
                            change::<N>(sums, at, |lane, sum| sum + slopes[lane]);
                            change::<N>(moments, at, |lane, sum| {
                                sum + slopes[lane] * centred[lane]
                            });
                        });
                    }
                },
            );
        });
        let per_row = if is_own {
            channels as f64 / input.len() as f64
        } else {
            0.0
        };
        let level = columns.spread(|at| (sums[at] * per_row) as f32);
        let tilt = columns
            .spread(|at| (moments[at] * per_row) as f32 * self.inverse_deviation(at).powi(2));
        share(
            3 * input.len(),
            gradient
                .chunks_mut(columns.piece)
                .zip(input.chunks(columns.piece))
                .rev(),
            |(gradient, input)| {
                vectorized(
                    #[inline(always)]
                    || {
                        let (limits, lines) = (self.limits(), lines.each_ref().map(Vec::as_slice));
                        for (gradient, input) in gradient
                            .chunks_mut(columns.line)
                            .zip(input.chunks(columns.line))
                        {
                            by_blocks!(input.len(), |at, N| {
                                let (centred, outputs) = normalized::<N>(input, lines, at);
                                let slopes = unclamped(block::<N>(gradient, at), outputs, limits);
                                let (level, tilt) = (block::<N>(&level, at), block::<N>(&tilt, at));
                                let factor = block::<N>(lines[1], at);
                                change::<N>(gradient, at, |lane, _| {
                                    (slopes[lane] - level[lane] - centred[lane] * tilt[lane])
                                        * factor[lane]
                                });
                            });
                        }
                    },
                );
            },
        );
        let of_scale = (0..channels).map(|at| moments[at] as f32 * self.inverse_deviation(at));
        [
            of_scale.collect(),
            sums.iter().map(|&sum| sum as f32).collect(),
        ]
    }
}
