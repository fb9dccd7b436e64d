//! Every layer and loss against central finite differences.

use super::*;

const NUDGE: f32 = 2e-3;

/// Compares the gradient of every weight. A weight whose nudge crosses a kink (of ReLU or of the
/// absolute error) has unequal slopes on its two sides, and its gradient must lie between them.
#[track_caller]
fn check(model: Value, schema: &Schema) {
    let mut trainer = build(model.clone(), schema);
    (trainer.shards, trainer.steps) = (3, 5);
    let batch = random_batch(schema, 7, 1);
    let (lookup, mut pulled) = trainer.pull(&batch);
    let mut rng = Rng::new(2);
    pulled
        .iter_mut()
        .flatten()
        .for_each(|weight| *weight = 1.4 * rng.unit() - 0.7);
    let run = |pulled: &[Vec<f32>]| {
        let (output, out) = trainer.gradients(&batch, &lookup, pulled);
        (output.loss, [vec![out.dense], out.tables].concat())
    };
    run(&pulled);
    let (loss, gradients) = run(&pulled);
    let optimized = trainer.layout.optimized_len();
    let noise = 2e-4 * loss.max(1.0);
    let (mut smooth, mut kinked) = (0, 0);
    for (part, gradients) in gradients.iter().enumerate() {
        assert_eq!(gradients.len(), pulled[part].len());
        for (at, &gradient) in gradients
            .iter()
            .enumerate()
            .filter(|(at, _)| part > 0 || *at < optimized)
        {
            let [below, above] = [-NUDGE, NUDGE].map(|nudge| {
                let mut nudged = pulled.clone();
                nudged[part][at] += nudge;
                (run(&nudged).0 - loss) / nudge
            });
            if (gradient - (below + above) / 2.0).abs() <= noise + 1e-3 * gradient.abs() {
                smooth += usize::from(gradient.abs() > 10.0 * noise);
                continue;
            }
            kinked += 1;
            let between = below.min(above) - noise..=below.max(above) + noise;
            assert!(
                between.contains(&gradient),
                "{model}: weight {part}/{at} has {gradient}, not {between:?}"
            );
        }
    }
    assert!(
        smooth > 0 && kinked * 5 <= smooth,
        "{model}: {smooth} smooth, {kinked} at kinks"
    );
}

/// `layers` come after a trained `stem` of shape [2, 3, 3], so a gradient must pass through them.
#[track_caller]
fn check_layers(layers: Value) {
    let mut all = vec![json!({"name": "stem", "type": "dense", "inputs": ["image"], "units": 3})];
    all.extend(layers.as_array().unwrap().iter().cloned());
    all.push(json!({"name": "flat", "type": "flatten"}));
    all.push(json!({"name": "out", "type": "dense", "units": 3}));
    check(json!({"layers": all}), &mixed(classes(3)));
}

#[test]
fn dense_with_each_activation() {
    for activation in ["linear", "relu", "sigmoid", "tanh"] {
        for bias in [true, false] {
            check_layers(
                json!([{"name": "x", "type": "dense", "units": 5, "activation": activation, "bias": bias}]),
            );
        }
    }
}

#[test]
fn activations_and_dropout() {
    for kind in ["relu", "sigmoid", "tanh"] {
        check_layers(json!([{"name": "x", "type": kind}]));
    }
    check_layers(json!([{"name": "x", "type": "dropout", "rate": 0.4}]));
}

#[test]
fn variables_and_layers_that_feed_several_others() {
    check_layers(json!([
        {"name": "v", "type": "variable", "shape": [2, 3, 3]},
        {"name": "branch", "type": "dense", "inputs": ["stem"], "units": 3, "activation": "tanh"},
        {"name": "other", "type": "dense", "inputs": ["stem"], "units": 3},
        {"name": "sum", "type": "add", "inputs": ["stem", "v", "branch", "other", "v"]},
        {"name": "mean", "type": "ensemble", "inputs": ["stem", "branch", "other"]},
        {"name": "both", "type": "concat", "inputs": ["sum", "mean", "image", "stem", "sum"]},
    ]));
}

#[test]
fn embeddings_and_one_hot() {
    check_layers(json!([
        {"name": "pixels", "type": "flatten"},
        {"name": "again", "type": "flatten"},
        {"name": "sum", "type": "embedding", "inputs": ["tags"], "dim": 3},
        {"name": "mean", "type": "embedding", "inputs": ["tags"], "dim": 1, "combiner": "mean"},
        {"name": "root", "type": "embedding", "inputs": ["tags"], "dim": 2, "combiner": "sqrtn"},
        {"name": "city", "type": "one_hot", "inputs": ["city"]},
        {"name": "all", "type": "concat", "inputs": ["again", "age", "sum", "mean", "root", "city", "pixels"]},
    ]));
}

#[test]
fn each_preset_with_each_loss() {
    for preset in [
        json!({"preset": "linear"}),
        json!({"preset": "mlp", "hidden": [6, 4], "dropout": 0.2, "embeddings": {"tags": 2}}),
        json!({"preset": "wide_and_deep", "hidden": [5], "embedding_dim": 2}),
        json!({"preset": "wide_and_deep", "hidden": [3], "embedding_dim": 2, "members": 3}),
    ] {
        for (head, label) in [
            (json!({}), LabelSchema::Number),
            (json!({"loss": "absolute_error"}), LabelSchema::Number),
            (json!({}), classes(2)),
            (json!({"type": "multi_class"}), classes(2)),
            (json!({}), classes(4)),
        ] {
            let mut model = preset.clone();
            model["heads"] = json!([head]);
            check(model, &mixed(label));
        }
    }
}

#[test]
fn several_weighted_heads() {
    let model = json!({"hidden": [4], "activation": "tanh", "embedding_dim": 2, "heads": [
        {"weight": 0.5},
        {"target": 0.3, "weight": 2},
        {"input": "hidden_1", "target": -1, "loss": "absolute_error"},
    ]});
    check(model, &mixed(classes(3)));
}

#[test]
fn windows_in_one_two_and_three_dimensions() {
    let windows = [
        json!({"size": 3, "padding": "same"}),
        json!({"size": 3, "stride": 2, "padding": 1}),
        json!({"size": 2}),
        json!({"size": 1, "stride": 2}),
    ];
    for shape in [json!([12, 3]), json!([4, 3, 3]), json!([2, 3, 2, 3])] {
        for (kind, window) in ["conv", "depthwise_conv", "max_pool", "average_pool"]
            .iter()
            .flat_map(|kind| windows.iter().map(move |window| (kind, window)))
        {
            let mut layer = window.clone();
            (layer["name"], layer["type"]) = (json!("x"), json!(kind));
            if *kind == "conv" {
                layer["filters"] = json!(2);
            }
            check_layers(
                json!([{"name": "wide", "type": "dense", "units": 6}, {"name": "grid", "type": "reshape", "shape": shape}, layer]),
            );
        }
    }
    for kind in ["global_max_pool", "global_average_pool"] {
        check_layers(json!([{"name": "x", "type": kind}]));
    }
}

#[test]
fn batch_normalisation_with_each_activation() {
    for activation in ["linear", "relu", "relu6"] {
        check_layers(json!([{"name": "x", "type": "batch_norm", "activation": activation}]));
    }
}

#[test]
fn products_of_features() {
    for kind in ["fm", "dot", "sum"] {
        check_layers(
            json!([{"name": "fields", "type": "reshape", "shape": [6, 3]}, {"name": "x", "type": kind}]),
        );
    }
    check_layers(json!([
        {"name": "low", "type": "slice", "start": 0, "units": 2},
        {"name": "high", "type": "slice", "inputs": ["stem"], "start": 1, "units": 2},
        {"name": "product", "type": "multiply", "inputs": ["low", "high"]},
        {"name": "x", "type": "add", "inputs": ["product", "low"], "activation": "relu6"},
    ]));
    for preset in ["fm", "deepfm", "dcn", "dlrm"] {
        let mut model = json!({"preset": preset, "embedding_dim": 2, "shared_tables": {"both": ["city", "tags"]}, "heads": [{"label_smoothing": 0.2}]});
        if preset != "fm" {
            model["hidden"] = json!([3]);
        }
        check(model, &mixed(classes(if preset == "fm" { 3 } else { 2 })));
    }
}
