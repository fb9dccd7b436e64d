//! Frozen variables, moving averages, and the bits of image models on any threads.

use super::*;
use crate::kernels::on_threads;

fn frozen(freeze: Value, schema: &Schema) -> Result<Trainer> {
    let job = json!({"model": {"preset": "mobilenet_v2"}, "freeze": freeze});
    Trainer::new(&serde_json::from_value(job)?, schema)
}

fn images(side: usize) -> Schema {
    schema([dense("image", &[side, side, 3])], classes(3))
}

fn gradients(trainer: &mut Trainer, batch: &Batch) -> BTreeMap<String, Vec<f32>> {
    let (lookup, pulled) = trainer.pull(batch);
    let (_, mut out) = trainer.gradients(batch, &lookup, &pulled);
    let variables = trainer.layout.variables.iter().enumerate();
    let named = variables.filter_map(|(at, of)| Some((of.name.clone(), out.vector(at)?.to_vec())));
    named.collect()
}

#[test]
fn a_frozen_backbone_has_no_gradient_and_no_backward_pass() {
    let schema = images(8);
    let freeze = json!({"before": "conv_head", "variables": "*.bias"});
    let mut model = frozen(freeze, &schema).unwrap();
    let learning = model
        .engine
        .graph
        .nodes
        .iter()
        .filter(|node| node.requires_grad);
    assert!(
        learning
            .map(|node| &node.name)
            .eq(["conv_head", "bn2", "global_pool", "classifier"])
    );
    let pushed = gradients(&mut model, &random_batch(&schema, 2, 1));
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
        let error = format!("{:#}", frozen(freeze, &schema).err().unwrap());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn an_image_model_has_the_same_bits_on_any_threads() {
    let schema = images(32);
    let mut model = frozen(json!({}), &schema).unwrap();
    let batch = random_batch(&schema, 6, 1);
    assert!(gradients(&mut model, &batch) == on_threads(3, || gradients(&mut model, &batch)));
}

#[test]
fn moving_averages_follow_the_batch() {
    let schema = schema([dense("x", &[1])], LabelSchema::Number);
    let layers = json!({"layers": [{"name": "norm", "type": "batch_norm", "momentum": 0.75}]});
    let mut trainer = build(layers, &schema);
    trainer.step(&batch(&[2.0, 8.0, 14.0], &[0.0; 3]));
    // A quarter of the way from 0 to the mean 8, and from 1 to the sample's variance 36.
    assert_eq!(trainer.variables[2..], [[2.0], [9.75]]);
}
