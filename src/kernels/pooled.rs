//! The backward pass of a convolution that a max pool follows.
//!
//! Only one output in each of the pool's windows has a gradient, and after a ReLU not even that. So
//! this lists the terms that are not zero and adds only those, a run of one patch at a time.

use std::array;

use pulp::{Simd, WithSimd};

use super::convolution::{Convolution, offset, strides};
use super::floats::Floats;
use super::matrix::cut;
use super::neighbours::Neighbours;
use super::sliding::positions;
use super::threads::share;
use super::vector::add_scaled;

/// The batch is summed in this many parts, on any number of threads.
const PARTS: usize = 8;
/// Shorter runs leave the vectors idle.
const MIN_RUN: usize = 24;
/// Few enough of the pool's outputs for their patches to stay in the first cache.
const OUTPUTS_AT_ONCE: usize = 64;

/// A max pool's input, its output, and the gradient of that.
pub struct Pooled<'a> {
    pub neighbours: &'a Neighbours,
    pub before: &'a [f32],
    pub maxima: &'a [f32],
    pub gradient: &'a [f32],
}

/// Where a run starts, and its factor.
type Term = (u32, f32);

/// Lists of terms, each with room for `room`.
struct Lists {
    terms: Vec<Term>,
    lens: Vec<usize>,
    room: usize,
}

impl Lists {
    fn new(count: usize, room: usize) -> Self {
        Self {
            terms: vec![(0, 0.0); count * room],
            lens: vec![0; count],
            room,
        }
    }

    /// A zero is written over by the next term, which saves a branch that cannot be predicted.
    #[inline(always)]
    fn add(&mut self, list: usize, term: Term) {
        self.terms[list * self.room + self.lens[list]] = term;
        self.lens[list] += usize::from(term.1 != 0.0);
    }

    #[inline(always)]
    fn get(&self, list: usize) -> &[Term] {
        &self.terms[list * self.room..][..self.lens[list]]
    }
}

/// What all parts share. A run is one line of a patch, which lies in one piece in a padded volume.
struct Geometry<'a> {
    convolution: &'a Convolution,
    pooled: &'a Pooled<'a>,
    /// [output channels, patch]
    turned_kernel: Vec<f32>,
    padded_len: usize,
    /// In a padded volume: each line of the input, each output's patch, and each run in a patch.
    lines: Vec<usize>,
    patches: Vec<u32>,
    runs: Vec<usize>,
}

struct Part<'a> {
    geometry: &'a Geometry<'a>,
    first_volume: usize,
    input: &'a [f32],
    /// Laid out like `turned_kernel`.
    of_kernel: Option<&'a mut [f32]>,
    of_input: Option<&'a mut [f32]>,
}

fn turn(out: &mut [f32], values: &[f32], columns: usize) {
    for (column, out) in out.chunks_mut(values.len() / columns).enumerate() {
        out.iter_mut()
            .zip(values[column..].iter().step_by(columns))
            .for_each(|(out, value)| *out = *value);
    }
}

impl Convolution {
    fn run_len(&self) -> usize {
        self.window.size[2] * self.inputs
    }

    pub fn suits_pooled_gradient(&self, volumes: usize) -> bool {
        volumes >= PARTS && self.run_len() >= MIN_RUN
    }

    pub fn pooled_backward(
        &self,
        pooled: &Pooled,
        input: &[f32],
        kernel: &[f32],
        of_kernel: Option<&mut [f32]>,
        mut of_input: Option<&mut [f32]>,
    ) {
        let window = self.window;
        let padded = strides(
            array::from_fn(|at| window.input[at] + 2 * window.padding[at]),
            self.inputs,
        );
        let lines = |[depth, height, _]: [usize; 3]| {
            positions([depth, height, 1]).map(|line| offset(padded, line))
        };
        let patch = |output: [usize; 3]| {
            offset(padded, array::from_fn(|at| output[at] * window.stride[at])) as u32
        };
        let mut geometry = Geometry {
            convolution: self,
            pooled,
            turned_kernel: vec![0.0; kernel.len()],
            padded_len: padded[0] as usize,
            lines: lines(window.input)
                .map(|line| line + offset(padded, window.padding))
                .collect(),
            patches: positions(window.output()).map(patch).collect(),
            runs: lines(window.size).collect(),
        };
        turn(&mut geometry.turned_kernel, kernel, self.outputs);
        let (mut sums, len) = (
            vec![0.0; PARTS * kernel.len()],
            strides(window.input, self.inputs)[0] as usize,
        );
        let parts = cut(input.len() / len, PARTS, 1)
            .zip(sums.chunks_mut(kernel.len()))
            .map(|(volumes, sum)| Part {
                geometry: &geometry,
                first_volume: volumes.start,
                input: &input[volumes.start * len..volumes.end * len],
                of_kernel: of_kernel.is_some().then_some(sum),
                of_input: of_input
                    .as_mut()
                    .and_then(|rest| rest.split_off_mut(..volumes.len() * len)),
            });
        share(pooled.before.len(), parts, |part| {
            pulp::Arch::new().dispatch(part)
        });
        if let Some(out) = of_kernel {
            let (first, rest) = sums.split_at_mut(kernel.len());
            rest.chunks(kernel.len())
                .for_each(|sum| add_scaled(first, sum, 1.0));
            turn(out, first, kernel.len() / self.outputs);
        }
    }
}

impl WithSimd for Part<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let Geometry {
            convolution,
            pooled,
            turned_kernel,
            padded_len,
            lines,
            patches,
            runs,
        } = self.geometry;
        let (channels, run_len, [inputs, outputs]) = (
            convolution.outputs,
            convolution.run_len(),
            pooled.neighbours.positions(),
        );
        let (line_len, patch_len) = (
            convolution.window.input[2] * convolution.inputs,
            runs.len() * run_len,
        );
        let (mut padded, mut of_padded) = (Floats::default(), Floats::default());
        let (padded, of_padded) = (padded.fit(*padded_len), of_padded.fit(*padded_len));
        let (mut by_channel, mut by_position) = (
            Lists::new(channels, OUTPUTS_AT_ONCE),
            Lists::new(inputs, channels),
        );
        let mut winners = vec![0; channels];
        for (number, volume) in self.input.chunks(lines.len() * line_len).enumerate() {
            for (&start, line) in lines.iter().zip(volume.chunks(line_len)) {
                padded[start..][..line_len].copy_from_slice(line);
            }
            let before = &pooled.before[(self.first_volume + number) * inputs * channels..];
            by_position.lens.fill(0);
            for first in (0..outputs).step_by(OUTPUTS_AT_ONCE) {
                by_channel.lens.fill(0);
                for output in first..outputs.min(first + OUTPUTS_AT_ONCE) {
                    let at = ((self.first_volume + number) * outputs + output) * channels;
                    pooled
                        .neighbours
                        .winners(output, before, &pooled.maxima[at..], &mut winners);
                    for (channel, (&winner, &slope)) in
                        winners.iter().zip(&pooled.gradient[at..]).enumerate()
                    {
                        by_channel.add(channel, (patches[winner as usize], slope));
                        by_position.add(winner as usize, ((channel * patch_len) as u32, slope));
                    }
                }
                for (channel, sums) in self
                    .of_kernel
                    .iter_mut()
                    .flat_map(|sums| sums.chunks_mut(patch_len))
                    .enumerate()
                {
                    for (sums, &run) in sums.chunks_mut(run_len).zip(runs) {
                        add_terms(simd, sums, &padded[run..], by_channel.get(channel));
                    }
                }
            }
            let Some(out) = &mut self.of_input else {
                continue;
            };
            of_padded.fill(0.0);
            for (weights, &run) in (0..).step_by(run_len).zip(runs) {
                for (position, &patch) in patches.iter().enumerate() {
                    add_terms(
                        simd,
                        &mut of_padded[patch as usize + run..][..run_len],
                        &turned_kernel[weights..],
                        by_position.get(position),
                    );
                }
            }
            for (&start, line) in lines
                .iter()
                .zip(out[number * volume.len()..].chunks_mut(line_len))
            {
                line.copy_from_slice(&of_padded[start..][..line_len]);
            }
        }
    }
}

/// Adds to `sums` each term's run of `source`, times its factor.
#[inline(always)]
fn add_terms<S: Simd>(simd: S, sums: &mut [f32], source: &[f32], terms: &[Term]) {
    let mut done = add_blocks::<S, 12>(simd, sums, source, terms);
    done += add_blocks::<S, 3>(simd, &mut sums[done..], &source[done..], terms);
    done += add_blocks::<S, 1>(simd, &mut sums[done..], &source[done..], terms);
    for (at, sum) in sums.iter_mut().enumerate().skip(done) {
        for &(start, factor) in terms {
            *sum += source[start as usize + at] * factor;
        }
    }
}

/// Does as many blocks of `V` vectors as fit, each in registers, and returns their length.
#[inline(always)]
fn add_blocks<S: Simd, const V: usize>(
    simd: S,
    sums: &mut [f32],
    source: &[f32],
    terms: &[Term],
) -> usize {
    let len = V * S::F32_LANES;
    for (at, sums) in (0..).step_by(len).zip(sums.chunks_exact_mut(len)) {
        let sums = S::as_mut_simd_f32s(sums).0;
        let mut held: [S::f32s; V] = array::from_fn(|vector| sums[vector]);
        for &(start, factor) in terms {
            let (values, factor) = (
                S::as_simd_f32s(&source[start as usize + at..][..len]).0,
                simd.splat_f32s(factor),
            );
            for vector in 0..V {
                held[vector] = simd.mul_add_e_f32s(factor, values[vector], held[vector]);
            }
        }
        sums.copy_from_slice(&held);
    }
    sums.len() / len * len
}
