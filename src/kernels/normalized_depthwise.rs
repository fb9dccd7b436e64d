//! A batch norm together with the depthwise convolution that reads it.
//!
//! Both do little arithmetic, so their time is that of moving activations to memory and back. Here a
//! few volumes at a time go through both while they are in the cache. The normalised values are never
//! stored: the backward pass makes them again.

use std::cell::RefCell;

use super::buffer::AlignedVec;
use super::channels::PerChannel;
use super::neighbours::Neighbours;
use super::normalization::{GradientSums, Normalization};
use super::threads::parallel_for;
use super::vector::add_scaled;

/// A larger volume stays in no cache, and a batch of them may be too small to share among threads.
pub const MAX_VOLUME_LEN: usize = 1 << 20;
/// The values in a piece, unless one volume has more.
const PIECE_LEN: usize = 32 << 10;

thread_local! {
    static NORMALIZED: RefCell<AlignedVec> = RefCell::default();
}

pub struct NormalizedDepthwise<'a> {
    pub normalization: Normalization<'a>,
    pub neighbours: &'a Neighbours,
    /// Of the batch norm.
    pub input: &'a [f32],
    pub kernel: &'a [f32],
}

impl NormalizedDepthwise<'_> {
    /// Pieces of whole volumes in the input, and the length of one in the output.
    fn pieces(&self) -> (PerChannel, usize) {
        let channels = self.normalization.scale.len();
        let [inputs, outputs] = self.neighbours.positions().map(|count| count * channels);
        let volumes = PIECE_LEN.div_ceil(inputs);
        let mut layout = PerChannel::new(channels, self.input.len());
        layout.piece = volumes * inputs;
        (layout, volumes * outputs)
    }

    pub fn forward(&self, out: &mut [f32]) {
        let (layout, out_len) = self.pieces();
        let affine = self.normalization.affine(&layout);
        let pieces = out.chunks_mut(out_len).zip(self.input.chunks(layout.piece));
        parallel_for(2 * self.input.len(), pieces, |(out, input)| {
            NORMALIZED.with_borrow_mut(|normalized| {
                affine.apply(normalized.fit(input.len()), input);
                self.neighbours.depthwise(out, normalized, self.kernel);
            });
        });
    }

    /// Writes the gradients of the kernel and of the normalised values. With the second come the sums
    /// from which [`Normalization::backward`] goes on.
    pub fn backward(
        &self,
        gradient: &[f32],
        of_kernel: Option<&mut [f32]>,
        mut of_normalized: Option<&mut [f32]>,
    ) -> GradientSums {
        let (layout, out_len) = self.pieces();
        let affine = self.normalization.affine(&layout);
        let mut parts = vec![0.0; gradient.len().div_ceil(out_len) * self.kernel.len()];
        let pieces = (self.input.chunks(layout.piece))
            .zip(gradient.chunks(out_len))
            .zip(parts.chunks_mut(self.kernel.len()))
            .map(|((input, gradient), part)| {
                let rest = of_normalized.as_mut();
                let out = rest.and_then(|rest| rest.split_off_mut(..input.len()));
                (input, gradient, of_kernel.is_some().then_some(part), out)
            });
        let sums = layout.sums(pieces, |(input, gradient, part, out), sums| {
            if let Some(part) = part {
                NORMALIZED.with_borrow_mut(|normalized| {
                    affine.apply(normalized.fit(input.len()), input);
                    (self.neighbours).add_kernel_gradient(part, normalized, gradient, 0);
                });
            }
            if let Some(out) = out {
                (self.neighbours).depthwise_input_gradient(out, gradient, self.kernel);
                affine.add_sums(sums, out, input);
            }
        });
        if let Some(out) = of_kernel {
            out.fill(0.0);
            for part in parts.chunks(out.len()) {
                add_scaled(out, part, 1.0);
            }
        }
        sums
    }
}
