//! The layers that multiply pairs of fields. Each row of their input is [fields, dim].

use super::layers::add_into;
use crate::kernels::{share, vectorized};

/// The rows that one thread takes at a time.
const PIECE_ROWS: usize = 32;

#[derive(Clone, Copy)]
pub struct Fields {
    pub count: usize,
    pub dim: usize,
}

impl Fields {
    /// Calls `each` with every row's number, its zeroed part of `out`, its input and spare room of that size.
    fn by_row(
        self,
        out: &mut [f32],
        input: &[f32],
        each: impl Fn(usize, &mut [f32], &[f32], &mut [f32]) + Sync,
    ) {
        let len = self.count * self.dim;
        let width = out.len() / (input.len() / len);
        share(
            4 * input.len(),
            out.chunks_mut(PIECE_ROWS * width)
                .zip((0..).step_by(PIECE_ROWS)),
            |(out, first)| {
                let mut spare = vec![0.0; len];
                out.fill(0.0);
                vectorized(
                    #[inline(always)]
                    || {
                        for (out, row) in out.chunks_exact_mut(width).zip(first..) {
                            each(row, out, &input[row * len..][..len], &mut spare);
                        }
                    },
                );
            },
        );
    }

    /// Each field is multiplied with the sum of those before it, which takes linear time.
    pub fn fm(self, out: &mut [f32], input: &[f32]) {
        self.by_row(
            out,
            input,
            #[inline(always)]
            |_, out, fields, spare| {
                let sum = &mut spare[..self.dim];
                sum.fill(0.0);
                for field in fields.chunks_exact(self.dim) {
                    for ((out, sum), value) in out.iter_mut().zip(&mut *sum).zip(field) {
                        *out += value * *sum;
                        *sum += value;
                    }
                }
            },
        );
    }

    pub fn fm_backward(self, out: &mut [f32], input: &[f32], gradient: &[f32]) {
        self.by_row(
            out,
            input,
            #[inline(always)]
            |row, out, fields, spare| {
                let sum = &mut spare[..self.dim];
                sum.fill(0.0);
                fields
                    .chunks_exact(self.dim)
                    .for_each(|field| add_into(sum, field, 1.0));
                for (out, field) in out
                    .chunks_exact_mut(self.dim)
                    .zip(fields.chunks_exact(self.dim))
                {
                    for (((out, sum), value), gradient) in out
                        .iter_mut()
                        .zip(&*sum)
                        .zip(field)
                        .zip(&gradient[row * self.dim..])
                    {
                        *out = gradient * (sum - value);
                    }
                }
            },
        );
    }

    /// In the order (1, 0), (2, 0), (2, 1), (3, 0) and so on.
    pub fn dot(self, out: &mut [f32], input: &[f32]) {
        self.by_row(
            out,
            input,
            #[inline(always)]
            |_, out, fields, by_dimension| {
                for (later, field) in fields.chunks_exact(self.dim).enumerate() {
                    let dots = &mut out[later * later.saturating_sub(1) / 2..][..later];
                    for (earlier, &value) in by_dimension.chunks_exact_mut(self.count).zip(field) {
                        add_into(dots, &earlier[..later], value);
                        earlier[later] = value;
                    }
                }
            },
        );
    }

    pub fn dot_backward(self, out: &mut [f32], input: &[f32], gradient: &[f32]) {
        let (dim, pairs) = (self.dim, self.count * (self.count - 1) / 2);
        self.by_row(
            out,
            input,
            #[inline(always)]
            |row, out, fields, _| {
                let mut slopes = gradient[row * pairs..].iter();
                for (later, field) in fields.chunks_exact(dim).enumerate() {
                    let (before, own) = out.split_at_mut(later * dim);
                    for ((of_earlier, earlier), &slope) in before
                        .chunks_exact_mut(dim)
                        .zip(fields.chunks_exact(dim))
                        .zip(&mut slopes)
                    {
                        add_into(of_earlier, field, slope);
                        add_into(&mut own[..dim], earlier, slope);
                    }
                }
            },
        );
    }
}
