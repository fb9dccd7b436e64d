//! Windows that keep the channels apart: depthwise convolution and pooling. They follow a table of
//! which input each output reads, so padding and the number of dimensions need no code here.

use std::array;

use super::blocks::{block, by_blocks, change};
use super::matrix::cut;
use super::sliding::{Sliding, positions};
use super::threads::share;
use super::vector::{add_scaled, vectorized};

/// The values that one thread takes at a time.
const PIECE_LEN: usize = 16 << 10;
/// A kernel's gradient is summed in this many parts, on any number of threads.
const PARTS: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Link {
    tap: u32,
    position: u32,
}

/// For each position on one side of a layer, those that it meets on the other.
#[derive(Debug)]
struct Links {
    starts: Vec<usize>,
    links: Vec<Link>,
    other_positions: usize,
}

#[derive(Debug)]
pub struct Neighbours {
    of_outputs: Links,
    of_inputs: Links,
    channels: usize,
}

impl Links {
    fn new(mut pairs: Vec<(u32, Link)>, positions: usize, other_positions: usize) -> Self {
        pairs.sort_by_key(|(position, _)| *position);
        let starts = (0..=positions)
            .map(|at| pairs.partition_point(|(position, _)| (*position as usize) < at));
        Self {
            starts: starts.collect(),
            links: pairs.iter().map(|(_, link)| *link).collect(),
            other_positions,
        }
    }

    fn positions(&self) -> usize {
        self.starts.len() - 1
    }

    /// From position `first` of a batch on: the links of each, and where its volume starts on the other side.
    #[inline(always)]
    fn from(&self, first: usize) -> impl Iterator<Item = (&[Link], usize)> {
        let (mut volume, mut at) = (first / self.positions(), first % self.positions());
        std::iter::repeat_with(move || {
            if at == self.positions() {
                (volume, at) = (volume + 1, 0);
            }
            at += 1;
            (
                &self.links[self.starts[at - 1]..self.starts[at]],
                volume * self.other_positions,
            )
        })
    }

    /// Calls `each` with every position's channels in `out`, its links and its volume of `other`.
    fn fill(
        &self,
        out: &mut [f32],
        other: &[f32],
        channels: usize,
        each: impl Fn(&mut [f32], &[Link], &[f32]) + Sync,
    ) {
        let per_piece = PIECE_LEN.div_ceil(channels);
        share(
            out.len() + other.len(),
            out.chunks_mut(per_piece * channels).enumerate(),
            |(piece, out)| {
                vectorized(
                    #[inline(always)]
                    || {
                        for (out, (links, start)) in out
                            .chunks_exact_mut(channels)
                            .zip(self.from(piece * per_piece))
                        {
                            each(out, links, &other[start * channels..]);
                        }
                    },
                );
            },
        );
    }

    fn weighted_sums(&self, out: &mut [f32], other: &[f32], kernel: &[f32], channels: usize) {
        self.fill(
            out,
            other,
            channels,
            #[inline(always)]
            |out, links, volume| {
                by_blocks!(channels, |at, N| {
                    let mut sums = [0.0; N];
                    for link in links {
                        let values = block::<N>(volume, link.position as usize * channels + at);
                        let weights = block::<N>(kernel, link.tap as usize * channels + at);
                        change::<N>(&mut sums, 0, |lane, sum| sum + values[lane] * weights[lane]);
                    }
                    out[at..][..N].copy_from_slice(&sums);
                });
            },
        );
    }
}

impl Neighbours {
    pub fn new(window: &Sliding, channels: usize) -> Self {
        let mut pairs = Vec::new();
        for (output, corner) in (0..).zip(positions(window.output())) {
            for (tap, inside) in (0..).zip(positions(window.size)) {
                let place: [usize; 3] = array::from_fn(|at| {
                    (corner[at] * window.stride[at] + inside[at]).wrapping_sub(window.padding[at])
                });
                if (0..3).all(|at| place[at] < window.input[at]) {
                    let position = ((place[0] * window.input[1] + place[1]) * window.input[2]
                        + place[2]) as u32;
                    pairs.push((output, Link { tap, position }));
                }
            }
        }
        let turned = pairs
            .iter()
            .map(|&(position, link)| (link.position, Link { position, ..link }));
        let [inputs, outputs] = [window.input, window.output()].map(|sides| sides.iter().product());
        Self {
            of_inputs: Links::new(turned.collect(), inputs, outputs),
            of_outputs: Links::new(pairs, outputs, inputs),
            channels,
        }
    }

    /// `kernel` is [taps, channels].
    pub fn depthwise(&self, out: &mut [f32], input: &[f32], kernel: &[f32]) {
        self.of_outputs
            .weighted_sums(out, input, kernel, self.channels);
    }

    pub fn depthwise_input_gradient(&self, out: &mut [f32], gradient: &[f32], kernel: &[f32]) {
        self.of_inputs
            .weighted_sums(out, gradient, kernel, self.channels);
    }

    pub fn depthwise_kernel_gradient(&self, out: &mut [f32], input: &[f32], gradient: &[f32]) {
        let (channels, mut parts) = (self.channels, vec![0.0; PARTS * out.len()]);
        let pieces = parts
            .chunks_mut(out.len())
            .zip(cut(gradient.len() / channels, PARTS, 1));
        share(input.len() + gradient.len(), pieces, |(sums, positions)| {
            vectorized(
                #[inline(always)]
                || {
                    let gradients = gradient[positions.start * channels..positions.end * channels]
                        .chunks_exact(channels);
                    for (gradient, (links, start)) in
                        gradients.zip(self.of_outputs.from(positions.start))
                    {
                        by_blocks!(channels, |at, N| {
                            let slopes = block::<N>(gradient, at);
                            for link in links {
                                let values = block::<N>(
                                    input,
                                    (start + link.position as usize) * channels + at,
                                );
                                change::<N>(
                                    sums,
                                    link.tap as usize * channels + at,
                                    |lane, sum| sum + values[lane] * slopes[lane],
                                );
                            }
                        });
                    }
                },
            );
        });
        out.fill(0.0);
        parts
            .chunks(out.len())
            .for_each(|part| add_scaled(out, part, 1.0));
    }

    /// Padding takes no part, and a value that is not finite gives NaN.
    pub fn maxima(&self, out: &mut [f32], input: &[f32]) {
        self.pool(
            out,
            input,
            f32::NEG_INFINITY,
            #[inline(always)]
            |most, value, _| (if value > most { value } else { most }) + value * 0.0,
        );
    }

    pub fn means(&self, out: &mut [f32], input: &[f32]) {
        self.pool(
            out,
            input,
            0.0,
            #[inline(always)]
            |sum, value, share| sum + value * share,
        );
    }

    fn pool(
        &self,
        out: &mut [f32],
        input: &[f32],
        start: f32,
        join: impl Fn(f32, f32, f32) -> f32 + Sync,
    ) {
        let channels = self.channels;
        self.of_outputs.fill(
            out,
            input,
            channels,
            #[inline(always)]
            |out, links, volume| {
                let share = (links.len() as f32).recip();
                let values = |link: &Link| &volume[link.position as usize * channels..][..channels];
                for (out, &value) in out.iter_mut().zip(values(&links[0])) {
                    *out = join(start, value, share);
                }
                for link in &links[1..] {
                    for (out, &value) in out.iter_mut().zip(values(link)) {
                        *out = join(*out, value, share);
                    }
                }
            },
        );
    }

    /// The inputs and the outputs of one volume.
    pub(super) fn positions(&self) -> [usize; 2] {
        [self.of_inputs.positions(), self.of_outputs.positions()]
    }

    /// For one output and each channel, the first input of `volume` that has the maximum.
    #[inline(always)]
    pub(super) fn winners(
        &self,
        output: usize,
        volume: &[f32],
        maxima: &[f32],
        winners: &mut [u32],
    ) {
        let Links { starts, links, .. } = &self.of_outputs;
        let links = &links[starts[output]..starts[output + 1]];
        by_blocks!(self.channels, |at, N| {
            let (most, mut found) = (block::<N>(maxima, at), [links[0].position; N]);
            for link in links.iter().rev() {
                let values = block::<N>(volume, link.position as usize * self.channels + at);
                for lane in 0..N {
                    found[lane] = if values[lane] == most[lane] {
                        link.position
                    } else {
                        found[lane]
                    };
                }
            }
            winners[at..][..N].copy_from_slice(&found);
        });
    }

    /// With `maxima`, the layer's input and output, each gradient goes to the first input that
    /// has the maximum. Without, it is spread evenly.
    pub fn pool_gradient(
        &self,
        out: &mut [f32],
        gradient: &[f32],
        maxima: Option<(&[f32], &[f32])>,
    ) {
        let channels = self.channels;
        let [inputs, outputs] =
            [&self.of_inputs, &self.of_outputs].map(|links| links.positions() * channels);
        share(
            2 * out.len(),
            out.chunks_mut(inputs)
                .zip(gradient.chunks(outputs))
                .enumerate(),
            |(volume, (out, gradient))| {
                out.fill(0.0);
                vectorized(
                    #[inline(always)]
                    || {
                        for (first, (links, _)) in
                            (0..outputs).step_by(channels).zip(self.of_outputs.from(0))
                        {
                            let share = (links.len() as f32).recip();
                            by_blocks!(channels, |at, N| {
                                let mut slopes = block::<N>(gradient, first + at);
                                for link in links {
                                    let place = link.position as usize * channels + at;
                                    let Some((input, output)) = maxima else {
                                        change::<N>(out, place, |lane, sum| {
                                            sum + slopes[lane] * share
                                        });
                                        continue;
                                    };
                                    let values = block::<N>(input, volume * inputs + place);
                                    let most = block::<N>(output, volume * outputs + first + at);
                                    change::<N>(out, place, |lane, sum| {
                                        sum + if values[lane] == most[lane] {
                                            slopes[lane]
                                        } else {
                                            0.0
                                        }
                                    });
                                    change::<N>(&mut slopes, 0, |lane, slope| {
                                        if values[lane] == most[lane] {
                                            0.0
                                        } else {
                                            slope
                                        }
                                    });
                                }
                            });
                        }
                    },
                );
            },
        );
    }
}
