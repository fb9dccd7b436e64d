//! Row and class weights, clipping, and the metrics of classes.

use super::outputs::{batch, identity};
use super::*;

fn wide_and_deep(class_weights: Value, optimizer: Value) -> (Trainer, Batch) {
    let schema = mixed(classes(3));
    let model = json!({"preset": "wide_and_deep", "hidden": [8], "class_weights": class_weights});
    let model = try_build(model, optimizer, &schema).unwrap();
    (Trainer::new(model), random_batch(&schema, 200, 1))
}

fn all_values(gradients: &Gradients) -> Vec<f32> {
    [gradients.dense.clone(), gradients.rows.concat()].concat()
}

#[test]
fn a_weighted_row_counts_like_its_copies() {
    let (logits, labels) = ([-1.0, 0.5, 2.0, 0.1], [1.0, 0.0, 1.0, 0.0]);
    let weighted = Batch {
        weights: vec![2.0, 1.0, 1.0, 0.0],
        ..batch(&logits, &labels)
    };
    let copied = batch(&[-1.0, -1.0, 0.5, 2.0], &[1.0, 1.0, 0.0, 1.0]);
    for label in [classes(2), LabelSchema::Number] {
        let [weighted, copied] = [&weighted, &copied].map(|batch| {
            let mut trainer = identity(1, label.clone(), json!({}));
            (
                trainer.metrics(batch),
                trainer.step(batch).loss,
                trainer.gradients.dense,
            )
        });
        assert_eq!(weighted, copied);
    }
}

#[test]
fn class_weights_are_row_weights_that_only_training_sees() {
    let (mut by_class, batch) = wide_and_deep(json!({"c0": 3, "c2": 0.5}), json!({}));
    let (mut by_row, mut weighted) = wide_and_deep(json!({}), json!({}));
    assert_eq!(by_class.metrics(&batch), by_row.metrics(&batch));
    weighted.weights = batch
        .labels
        .iter()
        .map(|&label| [3.0, 1.0, 0.5][label as usize])
        .collect();
    assert_eq!(by_class.step(&batch), by_row.step(&weighted));
    assert_eq!(by_class.gradients, by_row.gradients);
}

#[test]
fn class_weights_must_name_classes() {
    for (label, expected) in [
        (classes(2), "\"c7\", which is not a class"),
        (LabelSchema::Number, "predicts no classes"),
    ] {
        let error = try_build(
            json!({"class_weights": {"c7": 2}}),
            json!({}),
            &mixed(label),
        )
        .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn clipping_limits_each_value_and_the_whole_norm() {
    let gradient = |optimizer| {
        let (mut trainer, batch) = wide_and_deep(json!({}), optimizer);
        trainer.step(&batch);
        all_values(&trainer.gradients)
    };
    let free = gradient(json!({}));
    let clamped: Vec<f32> = free.iter().map(|value| value.clamp(-0.01, 0.01)).collect();
    assert_ne!(clamped, free);
    assert_eq!(gradient(json!({"clip_value": 0.01})), clamped);
    let norm = free
        .iter()
        .map(|&value| f64::from(value).powi(2))
        .sum::<f64>()
        .sqrt();
    assert_eq!(gradient(json!({"clip_norm": norm * 1.001})), free);
    for (clipped, free) in gradient(json!({"clip_norm": norm / 3.0}))
        .into_iter()
        .zip(free)
    {
        assert_near(clipped.into(), f64::from(free) / 3.0, 1e-8);
    }
}

#[test]
fn the_norm_has_the_same_bits_on_any_number_of_shards() {
    let norm = |shards, seed| {
        let (mut trainer, _) = wide_and_deep(json!({}), json!({}));
        let batch = random_batch(&mixed(classes(3)), 50, seed);
        trainer.shards = shards;
        trainer.step(&batch);
        let lookup = trainer.model.lookup(&batch, shards);
        clip::global_norm(&trainer.gradients, trainer.model.layout(), &lookup)
    };
    for seed in 0..20 {
        assert_eq!(
            [2, 3, 7].map(|shards| norm(shards, seed)),
            [norm(1, seed); 3]
        );
    }
}

#[test]
fn clipping_hides_no_overflow() {
    for optimizer in [json!({"clip_value": 1}), json!({"clip_norm": 1})] {
        let schema = schema([dense("x", &[1])], LabelSchema::Number);
        let mut trainer =
            Trainer::new(try_build(json!({"preset": "linear"}), optimizer, &schema).unwrap());
        trainer.step(&batch(&[1e30], &[1e30]));
        assert!(!crate::kernels::all_finite(&trainer.gradients.dense));
    }
}

#[test]
fn binary_metrics_of_a_small_case() {
    let probabilities: [f32; 5] = [0.95, 0.85, 0.82, 0.35, 0.15];
    let logits = probabilities.map(|p| (p / (1.0 - p)).ln());
    let metrics =
        identity(1, classes(2), json!({})).metrics(&batch(&logits, &[1.0, 0.0, 1.0, 1.0, 1.0]));
    assert_eq!(metrics.confusion_matrix.unwrap(), [[0.0, 1.0], [2.0, 2.0]]);
    assert_eq!(
        (metrics.precision, metrics.recall),
        (Some(2.0 / 3.0), Some(0.5))
    );
    assert_near(
        metrics.pr_auc.unwrap(),
        (1.0 + 2.0 / 3.0 + 0.75 + 0.8) / 4.0,
        1e-12,
    );
    let calibration = metrics.calibration.unwrap();
    assert_near(calibration.error, (0.05 + 0.67 + 0.65 + 0.85) / 5.0, 1e-6);
    let bin = &calibration.bins[2];
    assert_eq!(
        (bin.from, bin.to, bin.rows, bin.observed),
        (0.8, 0.9, 2.0, 0.5)
    );
    assert_near(bin.predicted, 0.835, 1e-6);
}

#[test]
fn precision_and_recall_need_no_matrix() {
    for count in [4, 101] {
        let mut trainer = identity(count, classes(count), json!({}));
        let mut tally = Tally::default();
        for (label, predicted) in [(0, 0), (0, 1), (1, 1), (2, 1), (0, 0)] {
            let logits: Vec<f32> = (0..count)
                .map(|class| f32::from(class == predicted))
                .collect();
            tally.merge(&trainer.evaluate(&batch(&logits, &[label as f32])));
        }
        let metrics = trainer.model.metrics(&tally);
        assert_eq!(metrics.accuracy, Some(0.6));
        assert_near(metrics.precision.unwrap(), (1.0 + 1.0 / 3.0) / 3.0, 1e-12);
        assert_near(metrics.recall.unwrap(), (2.0 / 3.0 + 1.0) / 3.0, 1e-12);
        let first_row = metrics.confusion_matrix.map(|matrix| matrix[0].clone());
        assert_eq!(first_row, (count == 4).then(|| vec![2.0, 1.0, 0.0, 0.0]));
    }
}
