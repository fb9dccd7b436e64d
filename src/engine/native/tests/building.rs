//! What a job's `model` section becomes, and how its mistakes are reported.

use super::*;
use crate::distributed::variables::Init;
use crate::job::InitSpec;

#[test]
fn presets_have_the_documented_variables() {
    let model = build(
        json!({"preset": "wide_and_deep", "hidden": [9]}),
        &mixed(classes(3)),
    );
    let layout = &model.layout;
    let variables: Vec<_> = layout
        .variables
        .iter()
        .map(|v| (&v.name[..], &v.shape[..], v.offset))
        .collect();
    // 1 number, 12 pixels, 5 one-hot and an embedding of 16.
    let expected: [(&str, &[usize], usize); 5] = [
        ("wide/bias", &[3], 0),
        ("deep/hidden_1/kernel", &[34, 9], 3),
        ("deep/hidden_1/bias", &[9], 309),
        ("deep/output/kernel", &[9, 3], 318),
        ("deep/output/bias", &[3], 345),
    ];
    assert_eq!(variables, expected);
    assert_eq!(layout.dense_len(), 348);
    assert_eq!(
        layout.variables[3].init.distribution,
        InitSpec::Uniform(1.0 / 3.0)
    );
    let tables: Vec<_> = layout
        .tables
        .iter()
        .map(|table| (&table.name[..], table.dim))
        .collect();
    assert_eq!(
        tables,
        [
            ("wide/embedding/city", 3),
            ("wide/embedding/tags", 3),
            ("deep/embedding/tags", 16)
        ]
    );
    let text = serde_json::to_string(model.model()).unwrap();
    let mut stored = serde_json::from_str(&text).unwrap();
    model.model().check_equals(&stored).unwrap();
    stored.tables.pop();
    let error = model.model().check_equals(&stored).unwrap_err();
    assert!(error.to_string().contains("model.tables[2] is null"));
}

#[test]
fn a_feature_may_have_the_name_of_a_presets_layer() {
    let inputs = ["output", "inputs", "bias", "dense", "hidden_1"].map(|name| dense(name, &[1]));
    let schema = schema(inputs, LabelSchema::Number);
    for preset in ["linear", "mlp"] {
        let model = build(json!({"preset": preset}), &schema);
        assert_eq!(model.layout.variables[0].shape[0], 5);
    }
}

#[test]
fn first_values_have_their_distribution_and_ignore_slicing() {
    for (distribution, deviation, limit) in [
        (InitSpec::Uniform(3.0), 3f64.sqrt(), 3.0),
        (InitSpec::Normal(2.0), 2.0, 12.0),
        (InitSpec::TruncatedNormal(2.0), 2.0 * 0.8796257, 4.0),
    ] {
        let init = Init {
            distribution,
            seed: 1,
        };
        let (mut whole, mut slice, mut rows) = (vec![0.0; 40_000], [0.0; 9], vec![0.0; 40_000]);
        init.fill(0, &mut whole);
        init.fill(1234, &mut slice);
        assert_eq!(slice, whole[1234..][..9]);
        (0..)
            .zip(rows.chunks_mut(4))
            .for_each(|(id, row)| init.fill_row(id, row));
        for values in [whole, rows] {
            let moment = |power| {
                values
                    .iter()
                    .map(|&v| f64::from(v).powi(power))
                    .sum::<f64>()
                    / 40_000.0
            };
            assert_near(moment(1), 0.0, 0.04);
            assert_near(moment(2).sqrt(), deviation, 0.03);
            assert!(values.iter().all(|value| value.abs() <= limit));
        }
    }
}

#[track_caller]
fn assert_refused(model: Value, optimizer: Value, schema: &Schema, expected: &str) {
    let message = format!("{:#}", try_build(model, optimizer, schema).err().unwrap());
    assert!(message.contains(expected), "{message}");
}

#[test]
fn mistakes_in_a_preset_are_explained() {
    for (model, expected) in [
        (json!({"hidden": [4, 0]}), "model.hidden[1] is 0; use 1 to"),
        (
            json!({"hidden": [16_000_000, 16_000_000]}),
            "dense weights, and the limit is",
        ),
        (json!({"dropout": 1}), "model.dropout is 1;"),
        (
            json!({"preset": "linear", "hidden": [4]}),
            "model.hidden does not apply to the preset",
        ),
        (json!({"inputs": []}), "model.inputs is empty"),
        (json!({"inputs": ["age", "age"]}), "names \"age\" twice"),
        (
            json!({"inputs": ["ctiy"]}),
            "\"ctiy\", which is not a feature; did you mean \"city\"?",
        ),
        (
            json!({"embeddings": {"age": 4}}),
            "model.embeddings names \"age\", which is not a categorical",
        ),
        (json!({"watch": ["hiden_1"]}), "did you mean \"hidden_1\"?"),
        (
            json!({"heads": [{"type": "binary"}]}),
            "the label has 3 classes",
        ),
        (
            json!({"heads": [{"type": "regression"}]}),
            "data.label.type is \"class\"",
        ),
        (
            json!({"heads": [{"type": "binary", "target": 1}]}),
            "model.heads[0].target does not apply",
        ),
        (json!({"heads": [{"input": "age"}]}), "nothing to train"),
    ] {
        assert_refused(model, json!({}), &mixed(classes(3)), expected);
    }
    let binary = json!({"heads": [{"type": "binary"}]});
    assert_refused(
        binary,
        json!({}),
        &mixed(LabelSchema::Number),
        "data.label.type is \"number\"",
    );
    assert_refused(
        json!({}),
        json!({}),
        &mixed(classes(1)),
        "at least two classes",
    );
    assert_refused(
        json!({}),
        json!({}),
        &Schema::default(),
        "no features to read",
    );
}

#[test]
fn mistakes_in_layers_are_explained() {
    let first = json!({"name": "a", "type": "dense", "inputs": ["age"], "units": 3});
    for (mut layer, expected) in [
        (json!({"type": "dense"}), "model.layers[1].units is missing"),
        (
            json!({"type": "relu", "units": 3}),
            "model.layers[1].units does not apply",
        ),
        (
            json!({"type": "relu", "name": "a"}),
            "give each layer its own name",
        ),
        (
            json!({"type": "variable", "shape": []}),
            "model.layers[1].shape is []",
        ),
        (
            json!({"type": "variable", "shape": [3], "name": "a/bias"}),
            "already has a variable",
        ),
        (
            json!({"type": "variable", "shape": [3]}),
            "\"a\" feeds no layer",
        ),
        (
            json!({"type": "dense", "units": 3, "init": {"normal": -1}}),
            "has the scale -1",
        ),
        (json!({"type": "dense", "units": 5}), "with \"units\": 3"),
        (
            json!({"type": "relu", "inputs": ["b"]}),
            "not a feature or an earlier layer",
        ),
        (
            json!({"type": "relu", "inputs": ["a", "age"]}),
            "it has 2 inputs but takes one",
        ),
        (
            json!({"type": "relu", "inputs": ["city"]}),
            "\"city\" is categorical",
        ),
        (
            json!({"type": "embedding", "dim": 3}),
            "exactly one categorical feature",
        ),
        (
            json!({"type": "embedding", "dim": 3, "inputs": ["age"]}),
            "not a categorical feature",
        ),
        (
            json!({"type": "one_hot", "inputs": ["tags"]}),
            "no bound on its ids",
        ),
        (json!({"type": "add", "inputs": []}), "its inputs are empty"),
        (
            json!({"type": "add", "inputs": ["a", "age"]}),
            "has the shape [3] and \"age\" has [1]",
        ),
        (
            json!({"type": "concat", "inputs": ["a", "image"]}),
            "flatten them first",
        ),
    ] {
        layer
            .as_object_mut()
            .unwrap()
            .entry("name")
            .or_insert(json!("b"));
        assert_refused(
            json!({"layers": [first, layer]}),
            json!({}),
            &mixed(classes(3)),
            expected,
        );
    }
}

#[test]
fn a_group_that_would_update_nothing_is_refused() {
    for (groups, expected) in [
        (
            json!([{"variables": "wide/*"}]),
            "matches no variable; the model has hidden_1/kernel",
        ),
        (
            json!([{"variables": "*"}, {"variables": "output/*"}]),
            "move it before them",
        ),
    ] {
        assert_refused(
            json!({}),
            json!({"groups": groups}),
            &mixed(classes(3)),
            expected,
        );
    }
}
