//! Prints one core's peak of fused multiply-adds, in GFLOP/s. Build it for the machine's own CPU.

use std::hint::black_box;
use std::time::Instant;

/// Twelve vectors, which is enough to keep every FMA unit busy.
const LANES: usize = 12
    * if cfg!(target_feature = "avx512f") {
        16
    } else if cfg!(target_arch = "x86_64") {
        8
    } else {
        4
    };
const ROUNDS: usize = 5_000_000;

fn gflops() -> f64 {
    let (mut sums, factor, start) = (
        black_box([1.0_f32; LANES]),
        black_box(0.5_f32),
        Instant::now(),
    );
    for _ in 0..ROUNDS {
        sums = sums.map(|sum| sum.mul_add(factor, factor));
    }
    black_box(sums);
    (2 * LANES * ROUNDS) as f64 / start.elapsed().as_secs_f64() / 1e9
}

fn main() {
    println!(
        "{{\"gflops\": {}}}",
        (0..20).map(|_| gflops()).fold(0.0, f64::max)
    );
}
