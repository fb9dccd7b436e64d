//! Windows that keep the channels apart: depthwise convolution and pooling. They follow a table of
//! which input each output reads, so padding and the number of dimensions need no code here.

use std::array;

use super::blocks::{block, by_blocks, map_block};
use super::matrix::split;
use super::sliding::{Sliding, positions};
use super::threads::parallel_for;
use super::vector::{add_scaled, vectorized};

/// The values that one thread takes at a time.
const PIECE_LEN: usize = 16 << 10;
/// A kernel's gradient is summed in this many parts, on any number of threads.
const PARTS: usize = 16;

/// A position on the other side of a layer, and the tap of the window that leads to it.
#[derive(Clone, Copy, Debug)]
struct Edge {
    tap: u32,
    position: u32,
}

/// For each position on one side of a layer, those that it meets on the other.
#[derive(Debug)]
struct Adjacency {
    starts: Vec<usize>,
    edges: Vec<Edge>,
    other_positions: usize,
}

#[derive(Debug)]
pub struct Neighbours {
    of_outputs: Adjacency,
    of_inputs: Adjacency,
    channels: usize,
}

impl Adjacency {
    fn new(mut pairs: Vec<(u32, Edge)>, positions: usize, other_positions: usize) -> Self {
        pairs.sort_by_key(|(position, _)| *position);
        let starts = (0..=positions)
            .map(|at| pairs.partition_point(|(position, _)| (*position as usize) < at));
        Self {
            starts: starts.collect(),
            edges: pairs.iter().map(|(_, edge)| *edge).collect(),
            other_positions,
        }
    }

    fn positions(&self) -> usize {
        self.starts.len() - 1
    }

    /// From position `first` of a batch on: the edges of each, and where its volume starts on the other side.
    #[inline(always)]
    fn from(&self, first: usize) -> impl Iterator<Item = (&[Edge], usize)> {
        let (mut volume, mut at) = (first / self.positions(), first % self.positions());
        std::iter::repeat_with(move || {
            if at == self.positions() {
                (volume, at) = (volume + 1, 0);
            }
            at += 1;
            (
                &self.edges[self.starts[at - 1]..self.starts[at]],
                volume * self.other_positions,
            )
        })
    }

    /// Calls `each` with every position's channels in `out`, its edges and its volume of `other`.
    fn fill(
        &self,
        out: &mut [f32],
        other: &[f32],
        channels: usize,
        each: impl Fn(&mut [f32], &[Edge], &[f32]) + Sync,
    ) {
        let per_piece = PIECE_LEN.div_ceil(channels);
        parallel_for(
            out.len() + other.len(),
            out.chunks_mut(per_piece * channels).enumerate(),
            |(piece, out)| {
                vectorized(
                    #[inline(always)]
                    || {
                        for (out, (edges, start)) in out
                            .chunks_exact_mut(channels)
                            .zip(self.from(piece * per_piece))
                        {
                            each(out, edges, &other[start * channels..]);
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
            |out, edges, volume| {
                by_blocks!(channels, |at, N| {
                    let mut sums = [0.0; N];
                    for edge in edges {
                        let values = block::<N>(volume, edge.position as usize * channels + at);
                        let weights = block::<N>(kernel, edge.tap as usize * channels + at);
                        map_block::<N>(&mut sums, 0, |lane, sum| {
                            sum + values[lane] * weights[lane]
                        });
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
                    pairs.push((output, Edge { tap, position }));
                }
            }
        }
        let reversed = pairs
            .iter()
            .map(|&(position, edge)| (edge.position, Edge { position, ..edge }));
        let [inputs, outputs] = [window.input, window.output()].map(|sides| sides.iter().product());
        Self {
            of_inputs: Adjacency::new(reversed.collect(), inputs, outputs),
            of_outputs: Adjacency::new(pairs, outputs, inputs),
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
            .zip(split(gradient.len() / channels, PARTS, 1));
        parallel_for(input.len() + gradient.len(), pieces, |(sums, positions)| {
            let gradient = &gradient[positions.start * channels..positions.end * channels];
            self.add_kernel_gradient(sums, input, gradient, positions.start);
        });
        out.fill(0.0);
        parts
            .chunks(out.len())
            .for_each(|part| add_scaled(out, part, 1.0));
    }

    /// `gradient` is that of the outputs from position `first` of the batch on.
    pub(super) fn add_kernel_gradient(
        &self,
        sums: &mut [f32],
        input: &[f32],
        gradient: &[f32],
        first: usize,
    ) {
        let channels = self.channels;
        let outputs = (gradient.chunks_exact(channels)).zip(self.of_outputs.from(first));
        vectorized(
            #[inline(always)]
            || {
                for (gradient, (edges, start)) in outputs {
                    let volume = &input[start * channels..];
                    by_blocks!(channels, |at, N| {
                        let grads = block::<N>(gradient, at);
                        for edge in edges {
                            let values = block::<N>(volume, edge.position as usize * channels + at);
                            let place = edge.tap as usize * channels + at;
                            map_block::<N>(sums, place, |lane, sum| {
                                sum + values[lane] * grads[lane]
                            });
                        }
                    });
                }
            },
        );
    }

    /// Padding takes no part, and a value that is not finite gives NaN.
    pub fn max_pool(&self, out: &mut [f32], input: &[f32]) {
        self.pool(
            out,
            input,
            f32::NEG_INFINITY,
            #[inline(always)]
            |max, value, _| (if value > max { value } else { max }) + value * 0.0,
        );
    }

    pub fn avg_pool(&self, out: &mut [f32], input: &[f32]) {
        self.pool(
            out,
            input,
            0.0,
            #[inline(always)]
            |sum, value, scale| sum + value * scale,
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
            |out, edges, volume| {
                let scale = (edges.len() as f32).recip();
                let values = |edge: &Edge| &volume[edge.position as usize * channels..][..channels];
                for (out, &value) in out.iter_mut().zip(values(&edges[0])) {
                    *out = join(start, value, scale);
                }
                for edge in &edges[1..] {
                    for (out, &value) in out.iter_mut().zip(values(edge)) {
                        *out = join(*out, value, scale);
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
    pub(super) fn argmax(&self, output: usize, volume: &[f32], maxima: &[f32], argmax: &mut [u32]) {
        let Adjacency { starts, edges, .. } = &self.of_outputs;
        let edges = &edges[starts[output]..starts[output + 1]];
        by_blocks!(self.channels, |at, N| {
            let (max, mut found) = (block::<N>(maxima, at), [edges[0].position; N]);
            for edge in edges.iter().rev() {
                let values = block::<N>(volume, edge.position as usize * self.channels + at);
                for lane in 0..N {
                    found[lane] = if values[lane] == max[lane] {
                        edge.position
                    } else {
                        found[lane]
                    };
                }
            }
            argmax[at..][..N].copy_from_slice(&found);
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
            [&self.of_inputs, &self.of_outputs].map(|edges| edges.positions() * channels);
        parallel_for(
            2 * out.len(),
            out.chunks_mut(inputs)
                .zip(gradient.chunks(outputs))
                .enumerate(),
            |(volume, (out, gradient))| {
                out.fill(0.0);
                vectorized(
                    #[inline(always)]
                    || {
                        for (first, (edges, _)) in
                            (0..outputs).step_by(channels).zip(self.of_outputs.from(0))
                        {
                            let scale = (edges.len() as f32).recip();
                            by_blocks!(channels, |at, N| {
                                let mut grads = block::<N>(gradient, first + at);
                                for edge in edges {
                                    let place = edge.position as usize * channels + at;
                                    let Some((input, output)) = maxima else {
                                        map_block::<N>(out, place, |lane, sum| {
                                            sum + grads[lane] * scale
                                        });
                                        continue;
                                    };
                                    let values = block::<N>(input, volume * inputs + place);
                                    let max = block::<N>(output, volume * outputs + first + at);
                                    map_block::<N>(out, place, |lane, sum| {
                                        sum + if values[lane] == max[lane] {
                                            grads[lane]
                                        } else {
                                            0.0
                                        }
                                    });
                                    map_block::<N>(&mut grads, 0, |lane, grad| {
                                        if values[lane] == max[lane] { 0.0 } else { grad }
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
