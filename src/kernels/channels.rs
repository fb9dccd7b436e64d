//! Loops over rows with a value or a sum for each channel.
//!
//! A few channels would leave the vectors idle, so several rows are taken together, as one group.

use std::array;

use super::threads::parallel_for;

const MIN_GROUP_LEN: usize = 256;
/// The values in four vectors, which is what the compiler's loops take at a time.
const GRAIN: usize = 32;
const PIECE_LEN: usize = 16 << 10;
const MIN_PIECE_GROUPS: usize = 16;

#[derive(Clone, Copy)]
pub struct PerChannel {
    channels: usize,
    len: usize,
    /// The values in a group.
    pub group: usize,
    /// The values that one thread takes at a time. It is the same on any number of them.
    pub piece: usize,
}

impl PerChannel {
    /// For `len` values in all.
    pub fn new(channels: usize, len: usize) -> Self {
        let fits = |group: &usize| {
            *group >= MIN_GROUP_LEN * 4 || (*group >= MIN_GROUP_LEN && group.is_multiple_of(GRAIN))
        };
        let group = (channels..len)
            .step_by(channels)
            .find(fits)
            .unwrap_or(len.max(channels));
        Self {
            channels,
            len,
            group,
            piece: group * (PIECE_LEN / group).max(MIN_PIECE_GROUPS),
        }
    }

    /// A group with each channel's value at each of its places.
    pub fn broadcast(&self, value: impl Fn(usize) -> f32) -> Vec<f32> {
        Vec::from_iter((0..self.channels).map(value)).repeat(self.group / self.channels)
    }

    /// `each` adds one piece into `N` groups of sums, which are then added up for each channel.
    pub fn sums<const N: usize, P>(
        &self,
        pieces: impl Iterator<Item = P> + Send,
        each: impl Fn(P, [&mut [f32]; N]) + Sync,
    ) -> [Vec<f64>; N] {
        let mut parts = vec![0.0; self.len.div_ceil(self.piece) * N * self.group];
        parallel_for(
            2 * self.len,
            pieces.zip(parts.chunks_mut(N * self.group)),
            |(piece, part)| {
                let mut groups = part.chunks_mut(self.group);
                each(
                    piece,
                    array::from_fn(|_| groups.next().expect("a part has N groups")),
                );
            },
        );
        array::from_fn(|number| {
            let mut totals = vec![0.0; self.group];
            for group in parts.chunks(self.group).skip(number).step_by(N) {
                for (total, sum) in totals.iter_mut().zip(group) {
                    *total += f64::from(*sum);
                }
            }
            let (first, rest) = totals.split_at_mut(self.channels);
            for row in rest.chunks(self.channels) {
                for (total, sum) in first.iter_mut().zip(row) {
                    *total += sum;
                }
            }
            totals.truncate(self.channels);
            totals
        })
    }
}
