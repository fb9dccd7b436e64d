//! Row and class weights, and the metrics of classes.

use super::*;

fn wide_and_deep(class_weights: Value) -> (Trainer, Batch) {
    let schema = mixed(classes(3));
    let model = json!({"preset": "wide_and_deep", "hidden": [8], "class_weights": class_weights});
    (build(model, &schema), random_batch(&schema, 200, 1))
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
            (trainer.metrics(batch), trainer.step(batch))
        });
        assert_eq!(weighted, copied);
    }
}

#[test]
fn class_weights_are_row_weights_that_only_training_sees() {
    let (mut by_class, batch) = wide_and_deep(json!({"c0": 3, "c2": 0.5}));
    let (mut by_row, mut weighted) = wide_and_deep(json!({}));
    assert_eq!(by_class.metrics(&batch), by_row.metrics(&batch));
    weighted.weights = batch
        .labels
        .iter()
        .map(|&label| [3.0, 1.0, 0.5][label as usize])
        .collect();
    assert_eq!(by_class.step(&batch), by_row.step(&weighted));
}

#[test]
fn class_weights_must_name_classes() {
    for (label, expected) in [
        (classes(2), "\"c7\", which is not a class"),
        (LabelSchema::Number, "predicts no classes"),
    ] {
        let model = json!({"class_weights": {"c7": 2}});
        let error = try_build(model, json!({}), &mixed(label)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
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
        let mut sums = MetricAccumulator::default();
        for (label, predicted) in [(0, 0), (0, 1), (1, 1), (2, 1), (0, 0)] {
            let logits: Vec<f32> = (0..count)
                .map(|class| f32::from(class == predicted))
                .collect();
            sums.merge(&trainer.evaluate(&batch(&logits, &[label as f32])));
        }
        let metrics = trainer.model().metrics(&sums);
        assert_eq!(metrics.accuracy, Some(0.6));
        assert_near(metrics.precision.unwrap(), (1.0 + 1.0 / 3.0) / 3.0, 1e-12);
        assert_near(metrics.recall.unwrap(), (2.0 / 3.0 + 1.0) / 3.0, 1e-12);
        let first_row = metrics.confusion_matrix.map(|matrix| matrix[0].clone());
        assert_eq!(first_row, (count == 4).then(|| vec![2.0, 1.0, 0.0, 0.0]));
    }
}
