//! Forward values, metrics and predictions, against numbers worked out another way.

use super::*;

#[test]
fn each_layer_computes_what_it_says() {
    let model = json!({
        "layers": [
            {"name": "dense", "type": "dense", "inputs": ["x"], "units": 1, "init": {"constant": 0.5}},
            {"name": "both", "type": "concat", "inputs": ["x", "dense"]},
            {"name": "relu", "type": "relu"},
            {"name": "sigmoid", "type": "sigmoid", "inputs": ["dense"]},
            {"name": "tanh", "type": "tanh", "inputs": ["dense"]},
            {"name": "hot", "type": "one_hot", "inputs": ["ids"]},
            {"name": "sum", "type": "embedding", "inputs": ["ids"], "dim": 1, "init": {"constant": 2}},
            {"name": "mean", "type": "embedding", "inputs": ["ids"], "dim": 1, "init": {"constant": 2}, "combiner": "mean"},
            {"name": "add", "type": "add", "inputs": ["sum", "mean"]},
        ],
        "watch": ["both", "relu", "sigmoid", "tanh", "hot", "sum", "mean", "add"],
    });
    let schema = schema(
        [dense("x", &[2, 2]), categorical("ids", Some(3))],
        LabelSchema::Number,
    );
    let mut batch = batch(&[1.0, -3.0, 4.0, -2.0], &[0.0]);
    batch.inputs.push(ids([0, 3], [2, 0, 2]));
    let watched = build(model, &schema).step(&batch).0.watched;
    let expected: [&[f64]; 8] = [
        &[1.0, -3.0, -1.0, 4.0, -2.0, 1.0],
        &[1.0, 0.0, 0.0, 4.0, 0.0, 1.0],
        &[0.2689414, 0.7310586],
        &[-0.7615942, 0.7615942],
        &[1.0, 0.0, 2.0],
        &[6.0],
        &[2.0],
        &[8.0],
    ];
    assert_eq!(watched.len(), expected.len());
    for ((name, values), expected) in watched.iter().zip(expected) {
        assert_eq!(values.len(), expected.len(), "{name}");
        values
            .iter()
            .zip(expected)
            .for_each(|(&value, &expected)| assert_near(value.into(), expected, 1e-6));
    }
}

#[test]
fn dropout_follows_the_batch_number_and_only_in_training() {
    let model = json!({"watch": ["drop"], "heads": [{"target": 0, "loss": "absolute_error", "weight": 0}], "layers": [
        {"name": "ones", "type": "variable", "shape": [64], "init": {"constant": 1}},
        {"name": "drop", "type": "dropout", "rate": 0.75},
    ]});
    let mut trainer = build(model, &Schema::default());
    let batch = Batch::without_data();
    let masks: Vec<_> = (0..200)
        .map(|_| trainer.step(&batch).0.watched.remove(0).1)
        .collect();
    assert!(
        masks
            .iter()
            .flatten()
            .all(|value| [0.0, 4.0].contains(value))
    );
    assert_near(
        f64::from(masks.concat().iter().sum::<f32>()) / (200.0 * 64.0),
        1.0,
        0.05,
    );
    assert_ne!(masks[0], masks[1]);
    trainer.steps = 1;
    assert_eq!(trainer.step(&batch).0.watched[0].1, masks[1]);
    assert_eq!(trainer.evaluate(&batch).watched()[0].1, [1.0; 64]);
}

#[test]
fn regression_metrics() {
    let batch = batch(&[1.0, 2.5, -1e-9], &[4.0, -1.5, 0.0]);
    for (head, loss) in [
        (json!({}), 25.0 / 3.0),
        (json!({"loss": "absolute_error"}), 7.0 / 3.0),
    ] {
        let mut trainer = identity(1, LabelSchema::Number, head);
        let metrics = trainer.metrics(&batch);
        assert_near(metrics.loss, loss, 1e-6);
        assert_near(metrics.rmse.unwrap(), (25.0f64 / 3.0).sqrt(), 1e-6);
        assert_near(metrics.mae.unwrap(), 7.0 / 3.0, 1e-6);
        assert_near(metrics.r2.unwrap(), 1.0 - 25.0 / (18.25 - 6.25 / 3.0), 1e-6);
        assert_eq!(
            (metrics.rows, metrics.accuracy, metrics.auc),
            (3, None, None)
        );
        assert_eq!(trainer.predict(&batch), [["1"], ["2.5"], ["-1e-9"]]);
    }
}

#[test]
fn binary_metrics_stay_finite_for_huge_logits() {
    let mut trainer = identity(1, classes(2), json!({}));
    let mut batch = batch(&[0.0, 3f32.ln(), 500.0, -500.0], &[0.0, 1.0, 0.0, 0.0]);
    let metrics = trainer.metrics(&batch);
    assert_near(metrics.loss, (2f64.ln() - 0.75f64.ln() + 500.0) / 4.0, 1e-6);
    assert_eq!(
        (metrics.accuracy, metrics.auc),
        (Some(0.75), Some(2.0 / 3.0))
    );
    batch.labels.clear();
    let mut rows = trainer.predict(&batch);
    assert_near(rows[1].pop().unwrap().parse().unwrap(), 0.75, 1e-6);
    assert_eq!(trainer.prediction_columns(), ["prediction", "probability"]);
    assert_eq!(rows.concat(), ["c0", "0.5", "c1", "c1", "1", "c0", "0"]);
}

#[test]
fn multi_class_metrics_stay_finite_for_huge_logits() {
    let mut trainer = identity(3, classes(3), json!({}));
    let batch = batch(&[0.0, 0.0, 2f32.ln(), 900.0, -900.0, 0.0], &[2.0, 1.0]);
    let metrics = trainer.metrics(&batch);
    assert_near(metrics.loss, (2f64.ln() + 1800.0) / 2.0, 1e-6);
    assert_eq!((metrics.accuracy, metrics.auc), (Some(0.5), None));
    assert_eq!(
        trainer.prediction_columns()[..2],
        ["prediction", "probability_c0"]
    );
    assert_eq!(
        trainer.predict(&batch),
        [["c2", "0.25", "0.25", "0.5"], ["c0", "1", "0", "0"]]
    );
}

#[test]
fn merged_auc_matches_a_count_of_all_pairs() {
    // Ordinary, barely trained, rare clicks, and overconfident.
    for (centre, spread) in [(0.0, 4.0), (0.0, 0.001), (-6.0, 0.5), (0.0, 200.0)] {
        let mut rng = Rng::new(3);
        let labels: Vec<f32> = (0..8000).map(|_| f32::from(rng.unit() < 0.3)).collect();
        let logit = |label: &f32| centre + spread * (rng.unit() - rng.unit() + 0.5 * label);
        let logits: Vec<f32> = labels.iter().map(logit).collect();
        let of_class = |class| -> Vec<f32> {
            logits
                .iter()
                .zip(&labels)
                .filter(|row| *row.1 == class)
                .map(|row| *row.0)
                .collect()
        };
        let (negatives, positives) = (of_class(0.0), of_class(1.0));
        let halves = |p: &f32| {
            negatives
                .iter()
                .map(|n| u64::from(p > n) + u64::from(p >= n))
                .sum::<u64>()
        };
        let pairs = (negatives.len() * positives.len()) as f64;
        let exact = positives.iter().map(halves).sum::<u64>() as f64 / 2.0 / pairs;

        let mut trainer = identity(1, classes(2), json!({}));
        let mut total = MetricAccumulator::default();
        for (logits, labels) in logits.chunks(300).zip(labels.chunks(300)) {
            let sent = serde_json::to_string(&trainer.evaluate(&batch(logits, labels))).unwrap();
            total.merge(&serde_json::from_str(&sent).unwrap());
        }
        let (merged, whole) = (
            trainer.model().metrics(&total),
            trainer.metrics(&batch(&logits, &labels)),
        );
        assert_near(merged.auc.unwrap(), exact, 1e-4);
        assert_near(merged.loss, whole.loss, 1e-9);
        assert_eq!(
            (merged.rows, merged.accuracy, merged.auc),
            (8000, whole.accuracy, whole.auc)
        );
    }
}

#[test]
fn metrics_that_are_undefined_are_left_out() {
    let mut trainer = identity(1, classes(2), json!({}));
    assert_eq!(trainer.metrics(&batch(&[1.0, 2.0], &[1.0, 1.0])).auc, None);
    let of_no_rows = trainer.model().metrics(&MetricAccumulator::default());
    assert_eq!(
        serde_json::to_value(of_no_rows).unwrap(),
        json!({"rows": 0, "loss": 0.0})
    );
}

#[test]
fn nan_reaches_the_loss_and_survives_json() {
    let schema = schema([dense("x", &[1])], classes(3));
    let mut trainer = build(json!({"watch": ["output"]}), &schema);
    let sent = serde_json::to_string(&trainer.evaluate(&batch(&[f32::NAN], &[1.0]))).unwrap();
    let sums: MetricAccumulator = serde_json::from_str(&sent).unwrap();
    assert!(trainer.model().metrics(&sums).loss.is_nan() && sums.watched()[0].1[0].is_nan());
}
