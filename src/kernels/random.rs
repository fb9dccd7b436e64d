//! Seeded randomness (SplitMix64). Checkpoints rely on these exact sequences: a table row that was
//! never trained is not stored, but drawn again.

pub const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
pub const SCRAMBLE_SHIFTS: [u64; 3] = [30, 27, 31];
pub const SCRAMBLE_MULTIPLIERS: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

#[inline(always)]
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> SCRAMBLE_SHIFTS[0])).wrapping_mul(SCRAMBLE_MULTIPLIERS[0]);
    bits = (bits ^ (bits >> SCRAMBLE_SHIFTS[1])).wrapping_mul(SCRAMBLE_MULTIPLIERS[1]);
    bits ^ (bits >> SCRAMBLE_SHIFTS[2])
}

/// 64 random-looking bits from two numbers: draw number `b` of the stream that `a` names.
#[inline(always)]
pub fn mix(a: u64, b: u64) -> u64 {
    let stream = scramble(a.wrapping_add(GOLDEN_GAMMA));
    scramble(stream.wrapping_add(b.wrapping_add(1).wrapping_mul(GOLDEN_GAMMA)))
}

/// The seed of a named thing, which stays the same when other things are added or reordered.
pub fn mix_name(seed: u64, name: &str) -> u64 {
    mix(seed, xxhash_rust::xxh3::xxh3_64(name.as_bytes()))
}

/// Turns random bits into a number that is at least 0 and below 1.
#[inline(always)]
pub fn unit(bits: u64) -> f32 {
    (bits >> 40) as i32 as f32 / (1 << 24) as f32
}

#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(scramble(seed))
    }

    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        scramble(self.0)
    }

    /// A number below `bound`, with a bias of at most `bound` in 2⁶⁴.
    pub fn below(&mut self, bound: u64) -> u64 {
        ((u128::from(self.next_u64()) * u128::from(bound)) >> 64) as u64
    }

    /// At least 0 and below 1.
    pub fn unit(&mut self) -> f32 {
        unit(self.next_u64())
    }
}

pub fn shuffle<T>(items: &mut [T], seed: u64) {
    let mut rng = Rng::new(seed);
    for last in (1..items.len()).rev() {
        items.swap(last, rng.below(last as u64 + 1) as usize);
    }
}
