//! Loops over blocks of a fixed length. A block is read whole before it is written, so the compiler
//! widens it however many slices a loop has, and however short they are.

/// Runs its body on `N` channels from `at` until all are done, with `N` as large as fits.
macro_rules! by_blocks {
    ($channels:expr, |$at:ident, $n:ident| $body:expr) => {{
        let mut $at = 0;
        by_blocks!($channels, $at, $n, $body, 32 8 1);
    }};
    ($channels:expr, $at:ident, $n:ident, $body:expr, $($len:literal)*) => {$(
        while $channels - $at >= $len {
            const $n: usize = $len;
            $body;
            $at += $len;
        }
    )*};
}

pub(super) use by_blocks;

#[inline(always)]
pub(super) fn block<const N: usize>(values: &[f32], at: usize) -> [f32; N] {
    *values[at..]
        .first_chunk()
        .expect("a position has all its channels")
}

/// Replaces `N` values from `at`, each by a function of its lane and its old value.
#[inline(always)]
pub(super) fn map_block<const N: usize>(
    values: &mut [f32],
    at: usize,
    mut new: impl FnMut(usize, f32) -> f32,
) {
    let mut lanes = block::<N>(values, at);
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = new(lane, *value);
    }
    values[at..][..N].copy_from_slice(&lanes);
}
