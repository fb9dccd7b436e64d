//! A shuffle of any length that needs no memory: a Feistel network, walked until it is in range.

use crate::kernels::mix;

/// Four suffice for wide halves, but those of a short list have only a few bits.
const ROUNDS: u64 = 8;

/// Which of `len` items comes at `position`.
pub fn permuted(position: u64, len: u64, seed: u64) -> u64 {
    let half = (u64::BITS - len.leading_zeros()).div_ceil(2);
    let (mask, mut item) = ((1 << half) - 1, position);
    loop {
        let (mut left, mut right) = (item >> half, item & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (mix(mix(seed, round), right) & mask));
        }
        item = left << half | right;
        if item < len {
            return item;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_comes_once() {
        for len in (1..70).chain([255, 256, 257, 10_000]) {
            let mut items = Vec::from_iter((0..len).map(|at| permuted(at, len, len)));
            items.sort_unstable();
            assert!(items.into_iter().eq(0..len), "{len}");
        }
        assert!(permuted(5, u64::MAX, 1) != permuted(5, u64::MAX, 2));
    }

    #[test]
    fn any_item_comes_first_about_equally_often() {
        let mut counts = [0; 10];
        (0..10_000).for_each(|seed| counts[permuted(0, 10, seed) as usize] += 1);
        assert!(
            counts.iter().all(|count| (880..1120).contains(count)),
            "{counts:?}"
        );
    }
}
