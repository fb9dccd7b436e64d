//! The backward pass of a convolution that a max pool follows.
//!
//! Only one output in each of the pool's windows has a gradient, and after a ReLU not even that. So
//! this lists the terms that are not zero and adds only those, a run of one patch at a time.

use std::array;

use pulp::{Simd, WithSimd};

use super::buffer::AlignedVec;
use super::convolution::{Convolution, offset, strides};
use super::matrix::split;
use super::neighbours::Neighbours;
use super::sliding::positions;
use super::threads::parallel_for;
use super::vector::add_scaled;

/// The batch is summed in this many parts, on any number of threads.
const PARTS: usize = 8;
/// Shorter runs leave the vectors idle.
const MIN_RUN: usize = 24;
/// Few enough of the pool's outputs for their patches to stay in the L1 cache.
const OUTPUTS_AT_ONCE: usize = 64;

/// A max pool's input, its output, and the gradient of that.
pub struct MaxPoolGradient<'a> {
    pub neighbours: &'a Neighbours,
    pub before: &'a [f32],
    pub maxima: &'a [f32],
    pub gradient: &'a [f32],
}

/// Where a run starts, and its factor.
type Term = (u32, f32);

/// Lists of terms, each with room for `capacity`.
struct TermLists {
    terms: Vec<Term>,
    lens: Vec<usize>,
    capacity: usize,
}

impl TermLists {
    fn new(count: usize, capacity: usize) -> Self {
        Self {
            terms: vec![(0, 0.0); count * capacity],
            lens: vec![0; count],
            capacity,
        }
    }

    /// A zero is written over by the next term, which saves a branch that cannot be predicted.
    #[inline(always)]
    fn add(&mut self, list: usize, term: Term) {
        self.terms[list * self.capacity + self.lens[list]] = term;
        self.lens[list] += usize::from(term.1 != 0.0);
    }

    #[inline(always)]
    fn get(&self, list: usize) -> &[Term] {
        &self.terms[list * self.capacity..][..self.lens[list]]
    }
}

/// What all parts share. A run is one line of a patch, which lies in one piece in a padded volume.
struct Geometry<'a> {
    convolution: &'a Convolution,
    pooled: &'a MaxPoolGradient<'a>,
    /// [output channels, patch]
    kernel_t: Vec<f32>,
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
    /// Laid out like `kernel_t`.
    kernel_grad: Option<&'a mut [f32]>,
    input_grad: Option<&'a mut [f32]>,
}

fn transpose(out: &mut [f32], values: &[f32], columns: usize) {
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

    pub fn can_fuse_max_pool(&self, volumes: usize) -> bool {
        volumes >= PARTS && self.run_len() >= MIN_RUN
    }

    pub fn pooled_backward(
        &self,
        pooled: &MaxPoolGradient,
        input: &[f32],
        kernel: &[f32],
        kernel_grad: Option<&mut [f32]>,
        mut input_grad: Option<&mut [f32]>,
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
            kernel_t: vec![0.0; kernel.len()],
            padded_len: padded[0] as usize,
            lines: lines(window.input)
                .map(|line| line + offset(padded, window.padding))
                .collect(),
            patches: positions(window.output()).map(patch).collect(),
            runs: lines(window.size).collect(),
        };
        transpose(&mut geometry.kernel_t, kernel, self.outputs);
        let mut sums = vec![0.0; PARTS * kernel.len()];
        let len = strides(window.input, self.inputs)[0] as usize;
        let parts = split(input.len() / len, PARTS, 1)
            .zip(sums.chunks_mut(kernel.len()))
            .map(|(volumes, sum)| Part {
                geometry: &geometry,
                first_volume: volumes.start,
                input: &input[volumes.start * len..volumes.end * len],
                kernel_grad: kernel_grad.is_some().then_some(sum),
                input_grad: input_grad
                    .as_mut()
                    .and_then(|rest| rest.split_off_mut(..volumes.len() * len)),
            });
        parallel_for(pooled.before.len(), parts, |part| {
            pulp::Arch::new().dispatch(part)
        });
        if let Some(out) = kernel_grad {
            let (first, rest) = sums.split_at_mut(kernel.len());
            rest.chunks(kernel.len())
                .for_each(|sum| add_scaled(first, sum, 1.0));
            transpose(out, first, kernel.len() / self.outputs);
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
            kernel_t,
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
        let line_len = convolution.window.input[2] * convolution.inputs;
        let patch_len = runs.len() * run_len;
        let (mut padded, mut padded_grad) = (AlignedVec::default(), AlignedVec::default());
        let (padded, padded_grad) = (padded.fit(*padded_len), padded_grad.fit(*padded_len));
        let mut by_channel = TermLists::new(channels, OUTPUTS_AT_ONCE);
        let mut by_position = TermLists::new(inputs, channels);
        let mut argmax = vec![0; channels];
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
                        .argmax(output, before, &pooled.maxima[at..], &mut argmax);
                    for (channel, (&position, &grad)) in
                        argmax.iter().zip(&pooled.gradient[at..]).enumerate()
                    {
                        by_channel.add(channel, (patches[position as usize], grad));
                        by_position.add(position as usize, ((channel * patch_len) as u32, grad));
                    }
                }
                for (channel, sums) in self
                    .kernel_grad
                    .iter_mut()
                    .flat_map(|sums| sums.chunks_mut(patch_len))
                    .enumerate()
                {
                    for (sums, &run) in sums.chunks_mut(run_len).zip(runs) {
                        add_terms(simd, sums, &padded[run..], by_channel.get(channel));
                    }
                }
            }
            let Some(out) = &mut self.input_grad else {
                continue;
            };
            padded_grad.fill(0.0);
            for (weights, &run) in (0..).step_by(run_len).zip(runs) {
                for (position, &patch) in patches.iter().enumerate() {
                    add_terms(
                        simd,
                        &mut padded_grad[patch as usize + run..][..run_len],
                        &kernel_t[weights..],
                        by_position.get(position),
                    );
                }
            }
            for (&start, line) in lines
                .iter()
                .zip(out[number * volume.len()..].chunks_mut(line_len))
            {
                line.copy_from_slice(&padded_grad[start..][..line_len]);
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
        let mut registers: [S::f32s; V] = array::from_fn(|vector| sums[vector]);
        for &(start, factor) in terms {
            let values = S::as_simd_f32s(&source[start as usize + at..][..len]).0;
            let factor = simd.splat_f32s(factor);
            for vector in 0..V {
                registers[vector] = simd.mul_add_e_f32s(factor, values[vector], registers[vector]);
            }
        }
        sums.copy_from_slice(&registers);
    }
    sums.len() / len * len
}
