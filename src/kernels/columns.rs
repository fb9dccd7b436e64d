//! Loops over rows with a value or a sum for each channel.
//!
//! A few channels would leave the vectors idle, so several rows count as one *line*.

use std::array;

use super::threads::share;

const MIN_LINE_LEN: usize = 256;
/// The values in four vectors, which is what the compiler's loops take at a time.
const GRAIN: usize = 32;
const PIECE_LEN: usize = 16 << 10;
const MIN_PIECE_LINES: usize = 16;

#[derive(Clone, Copy)]
pub struct Columns {
    channels: usize,
    len: usize,
    pub line: usize,
    /// The values that one thread takes at a time. It is the same on any number of them.
    pub piece: usize,
}

impl Columns {
    /// For `len` values in all.
    pub fn new(channels: usize, len: usize) -> Self {
        let fits = |line: &usize| {
            *line >= MIN_LINE_LEN * 4 || (*line >= MIN_LINE_LEN && line.is_multiple_of(GRAIN))
        };
        let line = (channels..len)
            .step_by(channels)
            .find(fits)
            .unwrap_or(len.max(channels));
        Self {
            channels,
            len,
            line,
            piece: line * (PIECE_LEN / line).max(MIN_PIECE_LINES),
        }
    }

    /// A line with each channel's value at each of its places.
    pub fn spread(&self, value: impl Fn(usize) -> f32) -> Vec<f32> {
        Vec::from_iter((0..self.channels).map(value)).repeat(self.line / self.channels)
    }

    /// `each` adds one piece into `N` lines of sums, which are then added up for each channel.
    pub fn sums<const N: usize, P>(
        &self,
        pieces: impl Iterator<Item = P> + Send,
        each: impl Fn(P, [&mut [f32]; N]) + Sync,
    ) -> [Vec<f64>; N] {
        let mut parts = vec![0.0; self.len.div_ceil(self.piece) * N * self.line];
        share(
            2 * self.len,
            pieces.zip(parts.chunks_mut(N * self.line)),
            |(piece, part)| {
                let mut lines = part.chunks_mut(self.line);
                each(
                    piece,
                    array::from_fn(|_| lines.next().expect("a part has N lines")),
                );
            },
        );
        array::from_fn(|number| {
            let mut totals = vec![0.0; self.line];
            for line in parts.chunks(self.line).skip(number).step_by(N) {
                totals
                    .iter_mut()
                    .zip(line)
                    .for_each(|(total, sum)| *total += f64::from(*sum));
            }
            let (first, rest) = totals.split_at_mut(self.channels);
            for row in rest.chunks(self.channels) {
                first
                    .iter_mut()
                    .zip(row)
                    .for_each(|(total, sum)| *total += sum);
            }
            totals.truncate(self.channels);
            totals
        })
    }
}
