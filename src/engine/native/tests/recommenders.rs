//! What the recommender presets learn, and the metrics of ranking.

use super::*;

const IDS: u64 = 30;

/// Labels that follow only the dot products of hidden vectors, and the logits behind them.
fn planted(rows: usize, seed: u64) -> (Batch, Vec<f32>) {
    let mut rng = Rng::new(seed);
    let ids: [Vec<u64>; 3] = std::array::from_fn(|_| (0..rows).map(|_| rng.below(IDS)).collect());
    let hidden = |field: usize, row: usize, at: u64| {
        let id = ids[field][row];
        let size =
            2.0 * crate::kernels::unit(crate::kernels::mix(field as u64 * 3 + at, id / 2)) - 1.0;
        if id.is_multiple_of(2) { size } else { -size }
    };
    let logit = |row| {
        [(0, 1), (0, 2), (1, 2)]
            .iter()
            .flat_map(|&(a, b)| (0..3).map(move |at| 2.0 * hidden(a, row, at) * hidden(b, row, at)))
            .sum()
    };
    let logits: Vec<f32> = (0..rows).map(logit).collect();
    let labels: Vec<_> = logits
        .iter()
        .map(|&logit| f32::from(rng.unit() < sigmoid(logit)))
        .collect();
    let inputs = ids.map(|each| super::ids(0..=rows as u32, each));
    (batch_of(inputs, &labels), logits)
}

#[test]
fn factorisation_machines_find_planted_pairs_and_a_linear_model_does_not() {
    let schema = schema(
        ["a", "b", "c"].map(|name| categorical(name, Some(IDS))),
        classes(2),
    );
    let (held_out, logits) = planted(8000, 0);
    let ranked = logits.iter().zip(&held_out.labels);
    let ranked = ranked.map(|(&logit, &label)| (logit, label == 1.0, 1.0));
    let best = LogitHistogram::of(ranked).auc().unwrap();
    let auc = |model: Value| {
        let adagrad =
            json!({"type": "adagrad", "learning_rate": 0.3, "initial_accumulator": 0.001});
        let mut trainer = try_build(model, adagrad, &schema).unwrap();
        (1..=300).for_each(|seed| drop(trainer.step(&planted(256, seed).0)));
        trainer.metrics(&held_out).auc.unwrap()
    };
    let [fm, deepfm, linear] = [
        json!({"preset": "fm", "embedding_dim": 8}),
        json!({"preset": "deepfm", "embedding_dim": 8, "hidden": [16]}),
        json!({"preset": "linear"}),
    ]
    .map(auc);
    println!("AUC: at best {best:.4}, fm {fm:.4}, deepfm {deepfm:.4}, linear {linear:.4}");
    assert!(best > 0.8 && fm > best - 0.01 && deepfm > best - 0.01 && linear < 0.55);
}

#[test]
fn each_label_gets_a_head_with_its_own_metrics_and_groups_rank_apart() {
    let mut schema = schema([dense("x", &[1])], classes(2));
    schema.extra_labels = vec![
        ("price".into(), LabelSchema::Number),
        ("kind".into(), classes(3)),
    ];
    let heads = json!([{}, {"label": "price"}, {"label": "kind", "top_k": 2}]);
    let model = json!({"preset": "linear", "bias": false, "heads": heads});
    let mut trainer = build(model, &schema);
    trainer.variables[0][..5].copy_from_slice(&[1.0, 2.0, 1.0, 0.0, -1.0]);
    let (x, labels) = (
        [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        [0.0, 1.0, 1.0, 0.0, 1.0, 1.0],
    );
    let metrics = trainer.metrics(&Batch {
        extra_labels: vec![
            x.map(|x| 2.0 * x + 3.0).into(),
            vec![0.0, 1.0, 1.0, 2.0, 2.0, 1.0],
        ],
        groups: vec![7, 7, 8, 8, 8, 9],
        ..batch(&x, &labels)
    });
    // Two rows are ranked right, three get one pair of two right, and one has no pair.
    assert_near(
        metrics.group_auc.unwrap(),
        (2.0 * 1.0 + 3.0 * 0.5) / 5.0,
        1e-9,
    );
    let surprise = |(x, label): (f32, f32)| f64::from((1.0 - 2.0 * label) * x).exp().ln_1p();
    assert_near(
        metrics.log_loss.unwrap(),
        x.into_iter().zip(labels).map(surprise).sum::<f64>() / 6.0,
        1e-6,
    );
    assert_near(metrics.heads["head_1"].rmse.unwrap(), 3.0, 1e-6);
    assert_near(metrics.heads["head_2"].accuracy.unwrap(), 1.0 / 6.0, 1e-9);
    assert_near(
        metrics.heads["head_2"].top_k_accuracy.unwrap(),
        4.0 / 6.0,
        1e-9,
    );
}
