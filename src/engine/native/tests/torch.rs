//! Logits and gradients against those of PyTorch and timm, from `tests/python/torch_cases.py`.

use std::process::Command;

use safetensors::SafeTensors;

use super::*;

/// Relative to a tensor's norm. Rounding puts a few values on the other side of a ReLU.
const GRADIENT_TOLERANCE: f64 = 1e-2;

fn check_case(case: &str, bytes: &[u8]) {
    let file = SafeTensors::deserialize(bytes).unwrap();
    let header = SafeTensors::read_metadata(bytes).unwrap().1;
    let about: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["case"]).unwrap();
    let shape = |name: &str| file.tensor(name).expect(name).shape().to_vec();
    let floats = |name: &str| -> Vec<f32> {
        let words = file.tensor(name).expect(name).data().as_chunks().0.iter();
        words.map(|word| f32::from_le_bytes(*word)).collect()
    };
    let mut batch = batch_of([], &floats("labels"));
    let mut features = Vec::new();
    for name in about["features"]
        .as_array()
        .unwrap()
        .iter()
        .map(|name| name.as_str().unwrap())
    {
        let (values, shape) = (
            floats(&format!("input/{name}")),
            shape(&format!("input/{name}")),
        );
        if file.tensor(&format!("weights/{name}")).is_err() {
            features.push(dense(name, &shape[1..]));
            batch
                .inputs
                .push(Input::dense(batch.rows, &shape[1..], values));
            continue;
        }
        features.push(categorical(name, None));
        batch.inputs.push(Input::Categorical {
            offsets: (0..=values.len() as u32).step_by(shape[1]).collect(),
            ids: values.iter().map(|&id| id as u64).collect(),
            weights: floats(&format!("weights/{name}")),
        });
    }
    let model = build(
        about["model"].clone(),
        &schema(features, classes(shape("logits")[1].max(2))),
    );
    let (layout, tensors) = (&model.layout, model.engine.graph.torch_tensors());
    let lookup = Lookup::new(model.model(), &batch, 1);
    let rows_of = |kind: &str, table: usize| -> Vec<f32> {
        let (all, dim) = (
            floats(&format!("{kind}/{}", layout.tables[table].name)),
            layout.tables[table].dim,
        );
        lookup.ids[table]
            .iter()
            .flat_map(|&id| &all[id as usize * dim..][..dim])
            .copied()
            .collect()
    };
    let mut pulled = vec![Vec::new()];
    for tensor in &tensors {
        let name = format!("state/{}", tensor.name);
        assert_eq!(shape(&name), tensor.shape, "{case}: {name}");
        pulled[0].extend(tensor.import(&floats(&name)));
    }
    pulled.extend((0..layout.tables.len()).map(|table| rows_of("state", table)));

    let outputs = model.call(&batch, &lookup, &pulled, |engine, all| engine.outputs(all));
    let (TrainOutput { loss, .. }, gradients) = model.gradients(&batch, &lookup, &pulled);
    let gap = outputs.heads[0]
        .iter()
        .zip(floats("logits"))
        .map(|(ours, theirs)| (ours - theirs).abs())
        .max_by(f32::total_cmp)
        .unwrap();
    assert!(gap < 1e-3, "{case}: the logits differ by {gap}");
    assert_near(loss.into(), floats("loss")[0].into(), 1e-3);

    let of_variables = tensors
        .iter()
        .zip(&layout.variables)
        .map(|(tensor, variable)| {
            (
                &tensor.name,
                tensor.export(&gradients.dense[variable.range()]),
                floats(&format!("push/{}", tensor.name)),
            )
        });
    let of_tables = (0..layout.tables.len()).map(|table| {
        (
            &layout.tables[table].name,
            gradients.tables[table].clone(),
            rows_of("push", table),
        )
    });
    // A bias before a normalisation has no gradient but rounding.
    let (noise, mut worst) = (1e-5 * norm(gradients.dense.iter().copied()), 0.0);
    for (name, ours, theirs) in of_variables.chain(of_tables) {
        let error =
            norm(ours.iter().zip(&theirs).map(|(a, b)| a - b)) / (norm(theirs.into_iter()) + noise);
        assert!(
            error < GRADIENT_TOLERANCE,
            "{case}: {name} is off by {error}"
        );
        worst = error.max(worst);
    }
    println!("{case}: logits within {gap:.1e}, gradients within {worst:.1e}");
}

#[test]
#[ignore = "needs PyTorch, timm and a download"]
fn presets_and_layers_agree_with_pytorch() {
    let (folder, python) = (
        tempfile::tempdir().unwrap(),
        std::env::var("GRADWELL_TORCH_PYTHON").unwrap_or("python3".into()),
    );
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/torch_cases.py");
    assert!(
        Command::new(python)
            .arg(script)
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );
    for case in [
        "fm",
        "deepfm",
        "dcn",
        "dlrm",
        "volume",
        "cnn",
        "resnet18",
        "mobilenet_v2",
    ] {
        check_case(case, &std::fs::read(folder.path().join(case)).unwrap());
    }
}
