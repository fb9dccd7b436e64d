//! Element-wise loops, compiled once for each instruction set and chosen at run time.
//!
//! They are plain scalar code that the compiler widens. Rust never fuses or reorders float
//! operations, so an element gets the same bits in a vector body as in a tail.

use std::sync::atomic::{AtomicBool, Ordering};

use super::threads::parallel_for;

/// Runs `body` with the widest vectors this CPU has. Mark the closure, and every function that its
/// loops call, `#[inline(always)]`: code that is not inlined stays at the baseline instruction set.
#[inline(always)]
pub fn vectorized<T>(body: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(body)
}

/// Zero if `value` is smaller than `limit`. Keeps later arithmetic clear of denormals, which are
/// slow, without a CPU flag that each thread would have to share. NaN passes through.
#[inline(always)]
pub fn flush(value: f32, limit: f32) -> f32 {
    if value.abs() < limit { 0.0 } else { value }
}

/// `out = x × factor`
pub fn scale_into(out: &mut [f32], x: &[f32], factor: f32) {
    assert_eq!(out.len(), x.len());
    vectorized(
        #[inline(always)]
        || {
            for (out, x) in out.iter_mut().zip(x) {
                *out = x * factor;
            }
        },
    );
}

/// `out += x × factor`
pub fn add_scaled(out: &mut [f32], x: &[f32], factor: f32) {
    assert_eq!(out.len(), x.len());
    vectorized(
        #[inline(always)]
        || {
            for (out, x) in out.iter_mut().zip(x) {
                *out += x * factor;
            }
        },
    );
}

pub fn all_finite(values: &[f32]) -> bool {
    const PIECE_LEN: usize = 32 << 10;
    let is_finite = AtomicBool::new(true);
    parallel_for(values.len(), values.chunks(PIECE_LEN), |piece| {
        if !is_finite_piece(piece) {
            is_finite.store(false, Ordering::Relaxed);
        }
    });
    is_finite.into_inner()
}

fn is_finite_piece(values: &[f32]) -> bool {
    // Infinity and NaN have the largest bit patterns, and an integer maximum has no early exit.
    let largest = vectorized(
        #[inline(always)]
        || {
            let mut largest = 0;
            for value in values {
                largest = value.abs().to_bits().max(largest);
            }
            largest
        },
    );
    largest < f32::INFINITY.to_bits()
}

/// In 64 bits, so that it cannot overflow, and in an order that is the same for any vector width.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    const LANES: usize = 16;
    let square = |value: &f32| f64::from(*value) * f64::from(*value);
    let (blocks, tail) = values.as_chunks::<LANES>();
    let tail: f64 = tail.iter().map(square).sum();
    if blocks.is_empty() {
        return tail;
    }
    let lanes = vectorized(
        #[inline(always)]
        || {
            let mut lanes = [0.0; LANES];
            for block in blocks {
                for (lane, value) in lanes.iter_mut().zip(block) {
                    *lane += square(value);
                }
            }
            lanes
        },
    );
    lanes.iter().sum::<f64>() + tail
}

/// Asks for the cache line that holds `value`, without waiting for it.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch reads nothing.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Between zero and `ceiling`. Unlike `max`, it keeps a NaN for the check that stops a diverged job.
#[inline(always)]
pub fn clamp(value: f32, ceiling: f32) -> f32 {
    let value = if value < 0.0 { 0.0 } else { value };
    if value > ceiling { ceiling } else { value }
}
