//! Histograms of weights. They are read from checkpoints, so they cost the shards nothing.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::distributed::checkpoint::{Manifest, ModelDir};

/// Of a larger checkpoint, only each shard's first parts are read.
const MAX_READ_BYTES: u64 = 128 << 20;
/// A bucket is a sign, an exponent and this many bits of mantissa, so it is at most 12.5% wide.
const MANTISSA_BITS: u32 = 3;
const DROPPED_BITS: u32 = 23 - MANTISSA_BITS;
/// Smaller magnitudes share the bucket of zero.
const LEAST_MAGNITUDE: f32 = 1.0 / (1 << 30) as f32;

/// TensorFlow's `HistogramProto`.
#[derive(prost::Message)]
pub struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    count: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_squares: f64,
    /// Each bucket's upper end, which is the lower end of the next.
    #[prost(double, repeated, tag = "6")]
    limits: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    counts: Vec<f64>,
}

/// One for each variable and table. A table counts the rows that have been trained.
pub fn of_checkpoint(dir: &ModelDir, manifest: &Manifest) -> Result<Vec<(String, Histogram)>> {
    let mut counts = BTreeMap::<&str, BucketCounts>::new();
    dir.visit_weights(manifest, MAX_READ_BYTES, |name, weights| {
        counts
            .entry(name)
            .or_insert_with(BucketCounts::new)
            .add(weights);
    })?;
    let finish = |(name, counts): (&str, BucketCounts)| (name.to_owned(), counts.finish());
    counts.retain(|_, counts| counts.moments.count > 0.0);
    Ok(counts.into_iter().map(finish).collect())
}

struct BucketCounts {
    moments: Histogram,
    /// By the leading bits of a weight's place in the order of all floats.
    counts: Vec<u64>,
}

/// Maps floats to integers of the same order.
fn rank(value: f32) -> u32 {
    match value.is_sign_negative() {
        true => !value.to_bits(),
        false => value.to_bits() | 1 << 31,
    }
}

fn unrank(rank: u32) -> f32 {
    f32::from_bits(if rank >> 31 == 1 {
        rank ^ 1 << 31
    } else {
        !rank
    })
}

fn top_of(bucket: u32) -> f32 {
    match unrank(bucket << DROPPED_BITS | ((1 << DROPPED_BITS) - 1)) {
        top if top.abs() >= LEAST_MAGNITUDE => top,
        top if top.is_sign_negative() => -LEAST_MAGNITUDE,
        _ => LEAST_MAGNITUDE.next_down(),
    }
}

impl BucketCounts {
    fn new() -> Self {
        let moments = Histogram {
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            ..Histogram::default()
        };
        let counts = vec![0; 1 << (32 - DROPPED_BITS)];
        Self { moments, counts }
    }

    fn add(&mut self, weights: &[f32]) {
        let moments = &mut self.moments;
        // A mask of infinities would leave no scale to draw on.
        for &weight in weights.iter().filter(|weight| weight.is_finite()) {
            moments.count += 1.0;
            let value = f64::from(weight);
            (moments.min, moments.max) = (moments.min.min(value), moments.max.max(value));
            moments.sum += value;
            moments.sum_squares += value * value;
            let placed = if weight.abs() < LEAST_MAGNITUDE {
                0.0
            } else {
                weight
            };
            self.counts[(rank(placed) >> DROPPED_BITS) as usize] += 1;
        }
    }

    /// A run of empty buckets becomes one.
    fn finish(self) -> Histogram {
        let mut histogram = self.moments;
        for (bucket, &count) in self.counts.iter().enumerate() {
            let precedes_weights = self.counts.get(bucket + 1).is_some_and(|next| *next > 0);
            if count > 0 || (precedes_weights && !histogram.counts.is_empty()) {
                let top = top_of(bucket as u32);
                histogram
                    .limits
                    .push(f64::from(top).clamp(histogram.min, histogram.max));
                histogram.counts.push(count as f64);
            }
        }
        histogram
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Rng;

    #[test]
    fn each_bucket_counts_the_weights_between_its_limits() {
        let mut rng = Rng::new(1);
        let mut weights: Vec<_> = (0..500).map(|_| rng.unit().powi(3) - 0.3).collect();
        weights.extend([0.0, -0.0, 1e-12, -1e-12, 40.0, -2.0]);
        let mut counts = BucketCounts::new();
        counts.add(&weights);
        let histogram = counts.finish();
        assert_eq!((histogram.min, histogram.max), (-2.0, 40.0));
        assert_eq!(histogram.counts.iter().sum::<f64>(), 506.0);
        let mut below = f64::NEG_INFINITY;
        for (&limit, &count) in histogram.limits.iter().zip(&histogram.counts) {
            let inside =
                |weight: &&f32| below < f64::from(**weight) && f64::from(**weight) <= limit;
            assert_eq!(weights.iter().filter(inside).count() as f64, count);
            below = limit;
        }
    }
}
