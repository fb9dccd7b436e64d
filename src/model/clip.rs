//! Gradient clipping, in an order that no thread or shard count changes.

use super::{Gradients, Layout, Lookup};
use crate::job::OptimizerSpec;
use crate::kernels::{sum_of_squares, vectorized};

#[derive(Clone, Copy, Debug)]
pub struct Clipping {
    value: Option<f32>,
    norm: Option<f64>,
}

impl Clipping {
    pub fn new(optimizer: &OptimizerSpec) -> Self {
        Self {
            value: optimizer.clip_value.map(|limit| limit as f32),
            norm: optimizer.clip_norm,
        }
    }

    /// By value, then by norm. What is not finite stays so, for the check that stops the job.
    pub fn apply(self, gradients: &mut Gradients, layout: &Layout, lookup: &Lookup) {
        if let Some(limit) = self.value {
            map(gradients, layout, |value| {
                if value.is_finite() {
                    value.clamp(-limit, limit)
                } else {
                    value
                }
            });
        }
        if let Some(limit) = self.norm {
            let norm = global_norm(gradients, layout, lookup);
            if norm > limit {
                let factor = (limit / norm) as f32;
                map(gradients, layout, |value| value * factor);
            }
        }
    }
}

pub fn global_norm(gradients: &Gradients, layout: &Layout, lookup: &Lookup) -> f64 {
    let mut sum = sum_of_squares(&gradients.dense[..layout.optimized_len()]);
    for (table, rows) in gradients
        .rows
        .iter()
        .enumerate()
        .filter(|(_, rows)| !rows.is_empty())
    {
        let dim = layout.tables[table].dim;
        // The rows lie grouped by shard, so their own order would change the rounding.
        for place in lookup.places_by_first_use(table) {
            sum += sum_of_squares(&rows[place * dim..][..dim]);
        }
    }
    sum.sqrt()
}

fn map(gradients: &mut Gradients, layout: &Layout, change: impl Fn(f32) -> f32) {
    for values in gradients.of_optimized(layout) {
        vectorized(
            #[inline(always)]
            || {
                for value in values {
                    *value = change(*value);
                }
            },
        );
    }
}
