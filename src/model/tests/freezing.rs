//! Frozen variables, moving averages, and the bits of image models on any threads.

use super::*;
use crate::kernels::on_threads;

fn frozen(freeze: Value, schema: &Schema) -> Result<Model> {
    let job = json!({"model": {"preset": "mobilenet_v2"}, "freeze": freeze});
    Model::build(&serde_json::from_value(job)?, schema)
}

fn images(side: usize) -> Schema {
    schema([dense("image", &[side, side, 3])], classes(3))
}

fn gradients(model: &Model, batch: &Batch) -> BTreeMap<String, Vec<f32>> {
    let layout = model.layout();
    let mut all = vec![0.0; layout.dense_len()];
    layout
        .variables
        .iter()
        .for_each(|variable| variable.init.fill(0, &mut all[variable.range()]));
    let ((dense, frozen), mut out) = (all.split_at(layout.trained_len()), Gradients::default());
    model.gradients(
        &mut Workspace::default(),
        batch,
        &model.lookup(batch, 1),
        Weights {
            dense,
            frozen,
            rows: &[],
        },
        0,
        &mut out,
    );
    let named = |variable: &Variable| {
        Some((
            variable.name.clone(),
            out.dense.get(variable.range())?.to_vec(),
        ))
    };
    layout.variables.iter().filter_map(named).collect()
}

#[test]
fn a_frozen_backbone_has_no_gradient_and_no_backward_pass() {
    let schema = images(8);
    let model = frozen(
        json!({"before": "conv_head", "variables": "*.bias"}),
        &schema,
    )
    .unwrap();
    let learning = model.graph().nodes.iter().filter(|node| node.learns);
    assert!(
        learning
            .map(|node| &node.name)
            .eq(["conv_head", "bn2", "global_pool", "classifier"])
    );
    let pushed = gradients(&model, &random_batch(&schema, 2, 1));
    assert!(pushed.keys().eq([
        "bn2.running_mean",
        "bn2.running_var",
        "bn2.weight",
        "classifier.weight",
        "conv_head.weight"
    ]));

    for (freeze, message) in [
        (json!({"before": "blocks.9"}), "which is not a layer"),
        (
            json!({"variables": "clasifier.bias"}),
            "did you mean \"classifier.bias\"",
        ),
        (json!({"variables": "*"}), "leaves no weights to train"),
    ] {
        let error = format!("{:#}", frozen(freeze, &schema).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn an_image_model_has_the_same_bits_on_any_threads() {
    let schema = images(32);
    let (model, batch) = (
        frozen(json!({}), &schema).unwrap(),
        random_batch(&schema, 6, 1),
    );
    assert!(gradients(&model, &batch) == on_threads(3, || gradients(&model, &batch)));
}

#[test]
fn moving_averages_follow_the_batch_and_are_not_clipped() {
    let schema = schema([dense("x", &[1])], LabelSchema::Number);
    let layers = json!({"layers": [{"name": "norm", "type": "batch_norm", "momentum": 0.75}]});
    let mut trainer =
        Trainer::new(try_build(layers, json!({"clip_norm": 0.001}), &schema).unwrap());
    trainer.step(&Batch {
        rows: 3,
        inputs: vec![Input::Dense(vec![2.0, 8.0, 14.0])],
        labels: vec![0.0; 3],
        ..Batch::default()
    });
    // A quarter of the way from 0 to the mean 8, and from 1 to the sample's variance 36.
    assert_eq!(trainer.variables[2..], [[2.0], [9.75]]);
}
