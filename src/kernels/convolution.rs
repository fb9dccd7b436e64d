//! Convolution as matrix products that read the patches in place. Channels come last, and a kernel
//! is [taps, input channels, output channels].

use std::array;

use super::arrays::matrix;
use super::bf16::Precision;
use super::buffer::AlignedVec;
use super::matrix::{Epilogue, matmul, scattered_matmul};
use super::sliding::{Sliding, positions};
use super::threads::parallel_for;
use super::view::{Axis, View};
use super::winograd::Winograd;

#[derive(Clone, Copy)]
pub struct Convolution {
    pub window: Sliding,
    pub inputs: usize,
    pub outputs: usize,
    pub precision: Precision,
    /// Only training may use Winograd's sums, which round otherwise than an exported model's.
    pub is_training: bool,
}

/// A batch of volumes.
struct Volumes<'a> {
    values: &'a [f32],
    sides: [usize; 3],
    channels: usize,
}

/// The distance between two volumes, and then between neighbours along each side.
pub(super) fn strides([depth, height, width]: [usize; 3], channels: usize) -> [isize; 4] {
    [depth * height * width, height * width, width, 1]
        .map(|positions| (positions * channels) as isize)
}

pub(super) fn offset(strides: [isize; 4], position: [usize; 3]) -> usize {
    (0..3)
        .map(|at| position[at] * strides[1 + at] as usize)
        .sum()
}

/// Counts the volumes, and then `lens` positions that lie `steps` apart.
fn grid(count: usize, strides: [isize; 4], lens: [usize; 3], steps: [usize; 3]) -> Axis {
    let side = |at: usize| (lens[at], strides[1 + at] * steps[at] as isize);
    Axis::nested([(count, strides[0]), side(0), side(1), side(2)])
}

/// Counts `lens` positions that lie `steps` apart, and then `channels`.
fn patch(strides: [isize; 4], lens: [usize; 3], steps: [isize; 3], channels: usize) -> Axis {
    let side = |at: usize| (lens[at], strides[1 + at] * steps[at]);
    Axis::nested([side(0), side(1), side(2), (channels, 1)])
}

impl<'a> Volumes<'a> {
    fn strides(&self) -> [isize; 4] {
        strides(self.sides, self.channels)
    }

    fn count(&self) -> usize {
        self.values.len() / self.strides()[0] as usize
    }

    /// With zeros all around, copied to `scratch` if there are any to add.
    fn padded(self, before: [usize; 3], after: [usize; 3], scratch: &'a mut AlignedVec) -> Self {
        let sides = array::from_fn(|at| before[at] + self.sides[at] + after[at]);
        if sides == self.sides {
            return self;
        }
        let (from, to) = (self.strides(), strides(sides, self.channels));
        let out = scratch.fit(self.count() * to[0] as usize);
        let pieces = out
            .chunks_mut(to[0] as usize)
            .zip(self.values.chunks(from[0] as usize));
        parallel_for(2 * self.values.len(), pieces, |(out, volume)| {
            let (lines, mut end) = (positions([self.sides[0], self.sides[1], 1]), 0);
            for (position, line) in lines.zip(volume.chunks(from[2] as usize)) {
                let start = offset(to, position) + offset(to, before);
                out[end..start].fill(0.0);
                end = start + line.len();
                out[start..end].copy_from_slice(line);
            }
            out[end..].fill(0.0);
        });
        Self {
            values: scratch,
            sides,
            ..self
        }
    }
}

/// Along one side, the inputs whose positions leave one remainder by the stride. They all meet
/// the same taps: input `j` of them meets tap `t` of those in the output `output + j - t`.
#[derive(Clone, Copy)]
struct Phase {
    inputs: usize,
    first_tap: usize,
    taps: usize,
    output: usize,
}

impl Convolution {
    /// A row for each output position, and a column for each tap and input channel.
    fn patches<'a>(&self, input: &'a [f32], scratch: &'a mut AlignedVec) -> View<'a> {
        let window = self.window;
        let input = Volumes {
            values: input,
            sides: window.input,
            channels: self.inputs,
        };
        let input = input.padded(window.padding, window.padding, scratch);
        let strides = input.strides();
        let rows = grid(input.count(), strides, window.output(), window.stride);
        let columns = patch(strides, window.size, [1; 3], self.inputs);
        View::new(input.values, 0, rows, columns)
    }

    pub fn forward(
        &self,
        out: &mut [f32],
        input: &[f32],
        kernel: &[f32],
        epilogue: Epilogue,
        scratch: &mut AlignedVec,
    ) {
        if let Some(winograd) = Winograd::forward(self, input.len()) {
            return winograd.run(out, input, kernel, epilogue);
        }
        let patches = self.patches(input, scratch);
        matmul(
            out,
            patches,
            matrix(kernel, self.outputs),
            epilogue,
            self.precision,
        );
    }

    pub fn kernel_gradient(
        &self,
        out: &mut [f32],
        input: &[f32],
        gradient: &[f32],
        scratch: &mut AlignedVec,
    ) {
        let patches = self.patches(input, scratch).t();
        let gradient = matrix(gradient, self.outputs);
        matmul(out, patches, gradient, Epilogue::default(), self.precision);
    }

    fn phase(&self, side: usize, remainder: usize) -> Phase {
        let window = self.window;
        let (input, size) = (window.input[side], window.size[side]);
        let (stride, shifted) = (window.stride[side], remainder + window.padding[side]);
        Phase {
            inputs: input.saturating_sub(remainder).div_ceil(stride),
            first_tap: shifted % stride,
            taps: size.saturating_sub(shifted % stride).div_ceil(stride),
            output: shifted / stride,
        }
    }

    /// One product for each phase, so that a stride multiplies no zeros.
    pub fn input_gradient(
        &self,
        out: &mut [f32],
        gradient: &[f32],
        kernel: &[f32],
        scratch: &mut AlignedVec,
    ) {
        if let Some(winograd) = Winograd::forward(self, out.len()) {
            return (winograd.backward()).run(out, gradient, kernel, Epilogue::default());
        }
        let (window, sides) = (self.window, self.window.output());
        let furthest = |reach: &dyn Fn(usize, Phase) -> usize| -> [usize; 3] {
            array::from_fn(|side| {
                (0..window.stride[side])
                    .fold(0, |max, at| max.max(reach(side, self.phase(side, at))))
            })
        };
        let before = furthest(&|_, phase| phase.taps.saturating_sub(1 + phase.output));
        let after =
            furthest(&|side, phase| (phase.output + phase.inputs).saturating_sub(sides[side]));
        let gradient = Volumes {
            values: gradient,
            sides,
            channels: self.outputs,
        }
        .padded(before, after, scratch);
        if (0..3).any(|side| window.size[side] < window.stride[side]) {
            out.fill(0.0);
        }
        let (count, grad_strides) = (gradient.count(), gradient.strides());
        let in_strides = strides(window.input, self.inputs);
        let kernel_strides = strides(window.size, self.inputs * self.outputs);
        for remainders in positions(window.stride) {
            let phases: [Phase; 3] = array::from_fn(|side| self.phase(side, remainders[side]));
            let inputs = phases.map(|phase| phase.inputs);
            let taps = phases.map(|phase| phase.taps);
            if inputs.contains(&0) || taps.contains(&0) {
                continue;
            }
            let left = View::new(
                gradient.values,
                offset(grad_strides, before)
                    + offset(grad_strides, phases.map(|phase| phase.output)),
                grid(count, grad_strides, inputs, [1; 3]),
                patch(grad_strides, taps, [-1; 3], self.outputs),
            );
            let right = View::new(
                kernel,
                offset(kernel_strides, phases.map(|phase| phase.first_tap)),
                patch(
                    kernel_strides,
                    taps,
                    window.stride.map(|stride| stride as isize),
                    self.outputs,
                ),
                Axis::plain(self.inputs, self.outputs),
            );
            let rows = grid(count, in_strides, inputs, window.stride);
            scattered_matmul(
                &mut out[offset(in_strides, remainders)..],
                rows,
                left,
                right,
                self.precision,
            );
        }
    }
}
