//! Gradient clipping, in an order that no thread or shard count changes.

use crate::job::OptimizerSpec;
use crate::kernels::{sum_of_squares, vectorized};
use crate::model::Gradients;

/// By value, then by norm. What is not finite stays so, for the check that stops the job.
///
/// A table's rows lie grouped by shard, so their own order would change the norm's rounding.
/// `row_order` gives another for each table.
pub fn clip<I: IntoIterator<Item = usize>>(
    gradients: &mut Gradients,
    row_order: impl Fn(usize) -> I,
    optimizer: &OptimizerSpec,
) {
    if let Some(limit) = optimizer.clip_value.map(|limit| limit as f32) {
        map(gradients, |value| match value.is_finite() {
            true => value.clamp(-limit, limit),
            false => value,
        });
    }
    if let Some(limit) = optimizer.clip_norm {
        let norm = global_norm(gradients, row_order);
        if norm > limit {
            let factor = (limit / norm) as f32;
            map(gradients, |value| value * factor);
        }
    }
}

fn global_norm<I: IntoIterator<Item = usize>>(
    gradients: &Gradients,
    row_order: impl Fn(usize) -> I,
) -> f64 {
    let layout = gradients.layout;
    let mut sum = sum_of_squares(&gradients.dense[..layout.optimized_len()]);
    let tables = gradients.tables.iter().enumerate();
    for (table, rows) in tables.filter(|(_, rows)| !rows.is_empty()) {
        let dim = layout.tables[table].dim;
        for index in row_order(table) {
            sum += sum_of_squares(&rows[index * dim..][..dim]);
        }
    }
    sum.sqrt()
}

fn map(gradients: &mut Gradients, change: impl Fn(f32) -> f32) {
    for values in gradients.trainable() {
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::data::{Batch, LabelSchema};
    use crate::engine::testing::*;

    /// The dense gradient, then the tables'.
    fn clipped(trainer: &mut Trainer, batch: &Batch, optimizer: Value) -> Vec<f32> {
        let (lookup, pulled) = trainer.pull(batch);
        let (_, mut out) = trainer.gradients(batch, &lookup, &pulled);
        clip(
            &mut out,
            |table| lookup.by_first_use(table),
            &serde_json::from_value(optimizer).unwrap(),
        );
        [out.dense, out.tables.concat()].concat()
    }

    fn wide_and_deep() -> Trainer {
        let model = json!({"preset": "wide_and_deep", "hidden": [8]});
        build(model, &mixed(classes(3)))
    }

    #[test]
    fn clipping_limits_each_value_and_the_whole_norm() {
        let batch = random_batch(&mixed(classes(3)), 200, 1);
        let gradient = |optimizer| clipped(&mut wide_and_deep(), &batch, optimizer);
        let free = gradient(json!({}));
        let clamped: Vec<f32> = free.iter().map(|value| value.clamp(-0.01, 0.01)).collect();
        assert_ne!(clamped, free);
        assert_eq!(gradient(json!({"clip_value": 0.01})), clamped);
        let norm = norm(free.iter().copied());
        assert_eq!(gradient(json!({"clip_norm": norm * 1.001})), free);
        let third = gradient(json!({"clip_norm": norm / 3.0}));
        for (clipped, free) in third.into_iter().zip(free) {
            assert_near(clipped.into(), f64::from(free) / 3.0, 1e-8);
        }
    }

    #[test]
    fn the_norm_has_the_same_bits_on_any_number_of_shards() {
        for seed in 0..20 {
            let batch = random_batch(&mixed(classes(3)), 50, seed);
            let norms = [1, 2, 3, 7].map(|shards| {
                let mut trainer = wide_and_deep();
                trainer.shards = shards;
                let (lookup, pulled) = trainer.pull(&batch);
                global_norm(&trainer.gradients(&batch, &lookup, &pulled).1, |table| {
                    lookup.by_first_use(table)
                })
            });
            assert_eq!(norms, [norms[0]; 4]);
        }
    }

    #[test]
    fn clipping_hides_no_overflow_and_spares_moving_averages() {
        let schema = schema([dense("x", &[1])], LabelSchema::Number);
        for optimizer in [json!({"clip_value": 1}), json!({"clip_norm": 1})] {
            let mut linear = build(json!({"preset": "linear"}), &schema);
            let overflow = clipped(&mut linear, &batch(&[1e30], &[1e30]), optimizer.clone());
            assert!(!crate::kernels::all_finite(&overflow));

            let layers = json!({"layers": [{"name": "norm", "type": "batch_norm"}]});
            let batch = batch(&[2.0, 8.0, 14.0], &[100.0; 3]);
            let pushed = clipped(&mut build(layers, &schema), &batch, optimizer);
            assert_eq!(pushed[2..], [8.0, 36.0]);
        }
    }
}
