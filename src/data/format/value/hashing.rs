//! Ids for text and for crosses. Both use only what an ONNX runtime can repeat, and are part of
//! the checkpoint format: a change here silently breaks every trained model. `export::onnx`
//! repeats this arithmetic.

use murmur3::murmur3_32_of_slice;

/// The prime and the multiplier of each half of a cross. `2 * prime * multiplier` is below 2^63.
/// Each prime leaves 2 when divided by 3, so cubing maps different numbers to different ones.
pub const CROSS_HALVES: [(u64, u64); 2] = [
    (2_147_483_579, 1_583_458_089),
    (2_147_483_543, 1_327_217_885),
];

/// A 63-bit key from two MurmurHash3 x86-32 values, with the seeds 0 and 1.
#[inline]
pub fn text_key(text: &[u8]) -> u64 {
    let [high, low] = [0, 1].map(|seed| u64::from(murmur3_32_of_slice(text, seed)));
    (high & 0x7fff_ffff) << 32 | low
}

/// A 62-bit key for several ids in order.
#[derive(Clone, Copy, Default)]
pub struct Cross([u64; 2]);

impl Cross {
    pub fn with(self, id: u64) -> Self {
        Self([0, 1].map(|half| {
            let (prime, multiplier) = CROSS_HALVES[half];
            // Signed, as ONNX has its ids.
            let reduced = id.cast_signed().rem_euclid(prime as i64) as u64;
            let mixed = (self.0[half] + reduced + 1) * multiplier % prime;
            // Without the cube, small ids would form a lattice that crowds some table sizes.
            mixed * mixed % prime * mixed % prime
        }))
    }

    pub fn key(self) -> u64 {
        self.0[0] * CROSS_HALVES[1].0 + self.0[1]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn text_keys_join_the_published_murmur3_values() {
        // MurmurHash3 x86-32 of "" is 0 and 0x514e28b7; of "hello", 0x248bfa47 and 0xbb4abcad.
        assert_eq!(text_key(b""), 0x514e_28b7);
        assert_eq!(text_key(b"hello"), 0x248b_fa47_bb4a_bcad);
    }

    #[test]
    fn crosses_fit_signed_64_bit_arithmetic() {
        for (prime, multiplier) in CROSS_HALVES {
            assert!(2 * u128::from(prime) * u128::from(multiplier) <= i64::MAX as u128);
        }
    }

    #[test]
    fn crosses_of_small_ids_collide_no_more_than_chance() {
        let pairs = (0..100).flat_map(|a| (0..100).map(move |b| (a, b)));
        let keys: BTreeSet<u64> = pairs
            .map(|(a, b)| Cross::default().with(a).with(b).key())
            .collect();
        assert_eq!(keys.len(), 10_000);
        for size in [10_000u64, 16_384, 1_000_000] {
            let used: BTreeSet<u64> = keys.iter().map(|key| key % size).collect();
            let by_chance = size as f64 * (1.0 - (-10_000.0 / size as f64).exp());
            assert!(
                used.len() as f64 > 0.97 * by_chance,
                "{} of {size}",
                used.len()
            );
        }
    }
}
