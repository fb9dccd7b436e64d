//! Convolution as matrix products that read the patches in place. Channels come last, and a kernel
//! is [taps, input channels, output channels].

use std::array;

use super::floats::Floats;
use super::matrix::{Finish, product, scattered_product};
use super::sliding::{Sliding, positions};
use super::threads::share;
use super::view::{Axis, View, matrix};

#[derive(Clone, Copy)]
pub struct Convolution {
    pub window: Sliding,
    pub inputs: usize,
    pub outputs: usize,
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
    fn padded(self, before: [usize; 3], after: [usize; 3], scratch: &'a mut Floats) -> Self {
        let sides = array::from_fn(|at| before[at] + self.sides[at] + after[at]);
        if sides == self.sides {
            return self;
        }
        let (from, to) = (self.strides(), strides(sides, self.channels));
        let out = scratch.fit(self.count() * to[0] as usize);
        let pieces = out
            .chunks_mut(to[0] as usize)
            .zip(self.values.chunks(from[0] as usize));
        share(2 * self.values.len(), pieces, |(out, volume)| {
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
    fn patches<'a>(&self, input: &'a [f32], scratch: &'a mut Floats) -> View<'a> {
        let Sliding {
            input: sides,
            size,
            stride,
            padding,
        } = self.window;
        let input = Volumes {
            values: input,
            sides,
            channels: self.inputs,
        }
        .padded(padding, padding, scratch);
        let rows = grid(input.count(), input.strides(), self.window.output(), stride);
        View::new(
            input.values,
            0,
            rows,
            patch(input.strides(), size, [1; 3], self.inputs),
        )
    }

    pub fn forward(
        &self,
        out: &mut [f32],
        input: &[f32],
        kernel: &[f32],
        finish: Finish,
        scratch: &mut Floats,
    ) {
        product(
            out,
            self.patches(input, scratch),
            matrix(kernel, self.outputs),
            finish,
        );
    }

    pub fn kernel_gradient(
        &self,
        out: &mut [f32],
        input: &[f32],
        gradient: &[f32],
        scratch: &mut Floats,
    ) {
        product(
            out,
            self.patches(input, scratch).t(),
            matrix(gradient, self.outputs),
            Finish::default(),
        );
    }

    fn phase(&self, side: usize, remainder: usize) -> Phase {
        let Sliding {
            input,
            size,
            stride,
            padding,
        } = self.window;
        let (stride, shifted) = (stride[side], remainder + padding[side]);
        Phase {
            inputs: input[side].saturating_sub(remainder).div_ceil(stride),
            first_tap: shifted % stride,
            taps: size[side].saturating_sub(shifted % stride).div_ceil(stride),
            output: shifted / stride,
        }
    }

    /// One product for each phase, so that a stride multiplies no zeros.
    pub fn input_gradient(
        &self,
        out: &mut [f32],
        gradient: &[f32],
        kernel: &[f32],
        scratch: &mut Floats,
    ) {
        let (window, sides) = (self.window, self.window.output());
        let furthest = |reach: &dyn Fn(usize, Phase) -> usize| -> [usize; 3] {
            array::from_fn(|side| {
                (0..window.stride[side])
                    .fold(0, |most, at| most.max(reach(side, self.phase(side, at))))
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
        let (count, of_gradient) = (gradient.count(), gradient.strides());
        let (of_input, of_kernel) = (
            strides(window.input, self.inputs),
            strides(window.size, self.inputs * self.outputs),
        );
        for remainders in positions(window.stride) {
            let phases: [Phase; 3] = array::from_fn(|side| self.phase(side, remainders[side]));
            let (inputs, taps) = (
                phases.map(|phase| phase.inputs),
                phases.map(|phase| phase.taps),
            );
            if inputs.contains(&0) || taps.contains(&0) {
                continue;
            }
            let left = View::new(
                gradient.values,
                offset(of_gradient, before) + offset(of_gradient, phases.map(|phase| phase.output)),
                grid(count, of_gradient, inputs, [1; 3]),
                patch(of_gradient, taps, [-1; 3], self.outputs),
            );
            let right = View::new(
                kernel,
                offset(of_kernel, phases.map(|phase| phase.first_tap)),
                patch(
                    of_kernel,
                    taps,
                    window.stride.map(|stride| stride as isize),
                    self.outputs,
                ),
                Axis::plain(self.inputs, self.outputs),
            );
            let rows = grid(count, of_input, inputs, window.stride);
            scattered_product(&mut out[offset(of_input, remainders)..], rows, left, right);
        }
    }
}
