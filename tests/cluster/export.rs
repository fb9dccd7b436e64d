//! Exported models give the answers of `predict`. Every kind of feature and layer belongs here.
//!
//! The ignored tests need `GRADWELL_PYTHON`: a Python with onnx, onnxruntime and safetensors.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

/// Trains the job, and has onnxruntime answer for the rows of `data`.
#[track_caller]
fn check_export(folder: &Folder, job: &str, flags: &str, data: &str) {
    folder
        .gradwell(&format!("--config {job} --model_dir model {flags}"))
        .exits(0);
    let predictions = folder
        .gradwell(&format!("predict --model_dir model {data}"))
        .exits(0)
        .stdout();
    folder.write("predictions.csv", predictions);
    for format in ["onnx", "safetensors"] {
        folder
            .gradwell(&format!(
                "export --model_dir model --format {format} --output model.{format}"
            ))
            .exits(0);
    }
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    let script = repository("tests/python/check_export.py");
    folder
        .command(&python, "")
        .arg(script)
        .args([job, data])
        .exits(0);
}

/// Rows with every sort of cell. Those with a larger `variety` have values that the others lack.
fn table(rows: u64, variety: u64) -> String {
    let mut text = "price,time,city,user,item,code,size,kind,amount\n".to_owned();
    let mut state = variety;
    let mut below = |bound: u64| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) % bound
    };
    for _ in 0..rows {
        let (price, city) = (below(20), below(variety));
        let cells = [
            format!("{}", price as f64 / 10.0),
            format!("{}.5", 1_700_000_000 + below(50)),
            format!("Zürich {city}"),
            format!("user-{}", below(10 * variety)),
            format!("{}", (1 << 62) + below(10 * variety)),
            format!("{}", below(variety)),
            format!("{}", below(variety)),
        ];
        for cell in cells {
            text += &match below(12) {
                0 => String::new(),
                1 => " ?".into(),
                2 => "-999".into(),
                3 => format!(" \t{cell} "),
                _ => cell,
            };
            text.push(',');
        }
        let kind = ["cat", "dog", "émeu"][(city + price / 10) as usize % 3];
        text += &format!("{kind},{}\n", (price + city) as f64 / 10.0);
    }
    text
}

#[track_caller]
fn check_table(label: Value, model: Value) {
    let folder = Folder::new();
    folder.write("train.csv", table(600, 5));
    folder.write("new.csv", table(600, 9));
    let job = json!({
        "data": {"train": "train.csv", "missing": ["?", "-999"], "label": label},
        "features": [
            {"name": "numbers", "type": "numeric", "columns": ["price", "time", "code", "size"]},
            {"name": "raw", "type": "numeric", "column": "price", "standardize": false, "default": 2},
            {"name": "logs", "type": "numeric", "columns": ["price", "size"], "log": true, "default": -3},
            {"name": "band", "type": "bucketized", "column": "price", "boundaries": [0.1, 0.7, 1.3]},
            {"name": "filled", "type": "bucketized", "column": "price", "boundaries": [0.9], "default": 1},
            {"name": "city", "type": "vocabulary"},
            {"name": "listed", "type": "vocabulary", "column": "size", "values": [3, 1]},
            {"name": "user", "type": "hashed"},
            {"name": "folded", "type": "hashed", "column": "user", "size": 97},
            {"name": "item", "type": "identity"},
            {"name": "code", "type": "identity", "size": 9},
            {"name": "size", "type": "identity", "size": 1_000_000},
            {"name": "triple", "type": "crossed", "of": ["user", "item", "band"]},
            {"name": "nested", "type": "crossed", "of": ["triple", "city"], "size": 1000},
        ],
        "model": model,
        "optimizer": {"learning_rate": 0.01},
        "train": {"epochs": 3, "batch_size": 32},
    });
    folder.write("job.json", job.to_string());
    check_export(&folder, "job.json", "", "new.csv");
}

#[test]
#[ignore = "needs onnxruntime"]
fn census() {
    check_export(
        &Folder::new(),
        "configs/census.json",
        "",
        "data/adult.test.gz",
    );
}

#[test]
#[ignore = "needs onnxruntime"]
fn the_job_that_init_writes() {
    let folder = Folder::new();
    let job = folder
        .gradwell("init data/adult.data.gz --label 15")
        .exits(0)
        .stdout();
    folder.write("job.json", job);
    check_export(
        &folder,
        "job.json",
        "--set train.epochs=1",
        "data/adult.data.gz",
    );
}

#[test]
#[ignore = "needs onnxruntime and Debian's dataset-fashion-mnist"]
fn images() {
    let images = "/usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz";
    let flags = format!("--set data.train={images} --set train.epochs=1");
    check_export(&Folder::new(), "configs/fashion_mlp.json", &flags, images);
}

#[test]
#[ignore = "needs onnxruntime"]
fn several_classes_with_missing_and_unseen_values() {
    let model = json!({"preset": "wide_and_deep", "hidden": [16], "dropout": 0.1});
    check_table(json!({"column": "kind", "type": "class"}), model);
}

#[test]
#[ignore = "needs onnxruntime"]
fn regression() {
    check_table(
        json!({"column": "amount", "type": "number"}),
        json!({"preset": "linear", "heads": [{"mean": 1.2, "deviation": 0.6}, {"log": true, "deviation": 0.4}]}),
    );
}

#[test]
#[ignore = "needs onnxruntime"]
fn every_layer_and_initializer_with_two_heads() {
    let embedding = |name, feature, init| json!({"name": name, "type": "embedding", "inputs": [feature], "dim": 4, "init": init});
    let model = json!({
        "layers": [
            embedding("normal", "user", json!({"normal": 0.5})),
            embedding("truncated", "triple", json!({"truncated_normal": 0.5})),
            embedding("constant", "item", json!({"constant": 0.5})),
            {"name": "offset", "type": "variable", "shape": [4]},
            {"name": "sum", "type": "add", "inputs": ["normal", "truncated", "constant", "offset"]},
            {"name": "tanh", "type": "tanh"},
            {"name": "grid", "type": "variable", "shape": [2, 3], "init": {"uniform": 1}},
            {"name": "mixed", "type": "dense", "units": 2, "bias": false, "activation": "sigmoid"},
            {"name": "flat", "type": "flatten"},
            {"name": "hot", "type": "one_hot", "inputs": ["listed"]},
            {"name": "all", "type": "concat", "inputs": ["tanh", "flat", "hot", "numbers"]},
            {"name": "relu", "type": "relu"},
            {"name": "side", "type": "dense", "units": 1},
            {"name": "logits", "type": "dense", "inputs": ["all"], "units": 3},
        ],
        "heads": [{}, {"input": "side", "target": 1}],
    });
    check_table(json!({"column": "kind", "type": "class"}), model);
}

#[test]
#[ignore = "needs onnxruntime"]
fn a_large_table_goes_beside_the_onnx_file() {
    let folder = Folder::new();
    for (file, ids) in [("train.csv", 0..9000), ("new.csv", 8700..9300)] {
        let rows: String = ids.map(|id| format!("user-{id},{}\n", id % 2)).collect();
        folder.write(file, format!("user,y\n{rows}"));
    }
    let job = json!({
        "data": {"train": "train.csv", "label": {"column": "y", "type": "class"}},
        "features": [{"name": "user", "type": "hashed"}],
        "model": {"preset": "mlp", "hidden": [2], "embedding_dim": 512},
        "optimizer": {"type": "sgd", "learning_rate": 1},
        "train": {"epochs": 1, "batch_size": 500},
    });
    folder.write("job.json", job.to_string());
    check_export(&folder, "job.json", "", "new.csv");
    let size = |file| fs::metadata(folder.path(file)).unwrap().len();
    assert_eq!(size("model.onnx.data"), 9001 * 512 * 4);
    assert!(size("model.onnx") < 1 << 20);
    folder
        .gradwell("export --model_dir model --format onnx --output /dev/stdout")
        .exits(2)
        .said("needs a second file");
}

#[test]
#[ignore = "needs onnxruntime"]
fn recommenders_with_shared_tables_and_unseen_ids() {
    for preset in ["fm", "deepfm", "dcn", "dlrm"] {
        let model = json!({"preset": preset, "embedding_dim": 4, "shared_tables": {"ids": ["item", "code"]}, "combiners": {"user": "mean"}});
        check_table(json!({"column": "kind", "type": "class"}), model);
    }
    check_table(
        json!({"column": "amount", "type": "number"}),
        json!({"preset": "fm"}),
    );
}

#[test]
#[ignore = "needs onnxruntime"]
fn every_layer_of_a_volume() {
    let model = json!({"layers": [
        {"name": "wide", "type": "dense", "inputs": ["numbers"], "units": 240},
        {"name": "volume", "type": "reshape", "shape": [4, 5, 6, 2]},
        {"name": "conv", "type": "conv", "filters": 5, "size": [3, 2, 3], "stride": [1, 1, 2], "padding": [1, 0, 1]},
        {"name": "norm", "type": "batch_norm", "activation": "relu6"},
        {"name": "most", "type": "max_pool", "size": 3, "stride": 2, "padding": 1},
        {"name": "apart", "type": "depthwise_conv", "size": 3, "padding": "same", "activation": "tanh"},
        {"name": "mean", "type": "average_pool", "size": 2, "stride": 1, "padding": 1},
        {"name": "all", "type": "global_max_pool"},
        {"name": "logits", "type": "slice", "start": 1, "units": 3},
    ]});
    check_table(json!({"column": "kind", "type": "class"}), model);
}

#[test]
#[ignore = "needs onnxruntime"]
fn image_presets() {
    for preset in ["cnn", "resnet18", "mobilenet_v2"] {
        let folder = Folder::new();
        let pixels = (0..40 * 24 * 24_u32).map(|at| (at.wrapping_mul(at) % 251) as u8);
        folder.write(
            "images",
            Vec::from_iter(
                [0x803_u32, 40, 24, 24]
                    .map(u32::to_be_bytes)
                    .into_iter()
                    .flatten()
                    .chain(pixels),
            ),
        );
        folder.write(
            "labels",
            Vec::from_iter(
                [0, 0, 8, 1, 0, 0, 0, 40]
                    .into_iter()
                    .chain((0..40).map(|row| row % 3)),
            ),
        );
        let flags = format!(
            r#"--set data.train=images --set data.eval=null --set train.epochs=1 --set train.batch_size=20 --set model={{"preset":"{preset}"}}"#
        );
        check_export(&folder, "configs/fashion_cnn.json", &flags, "images");
    }
}

#[test]
fn what_onnx_cannot_hold_is_refused_and_safetensors_takes_it() {
    let named_like_the_output = json!({
        "data": {"train": "rows.csv", "label": {"column": "y", "type": "number"}},
        "features": [{"name": "prediction", "type": "numeric"}],
    });
    let mut dated = named_like_the_output.clone();
    dated["features"] = json!([{"name": "day", "type": "numeric", "date": "%Y-%m-%d"}]);
    for (job, reason) in [
        ("dated.json", "\"day\" reads dates"),
        ("job.json", "the column \"prediction\""),
        ("configs/toy.json", "without data"),
    ] {
        let folder = Folder::new();
        folder.write("rows.csv", "prediction,day,y\n1,2024-01-31,2\n3,,4\n");
        folder.write("dated.json", dated.to_string());
        folder.write("job.json", named_like_the_output.to_string());
        folder
            .gradwell(&format!(
                "--config {job} --model_dir model --set train.max_steps=1"
            ))
            .exits(0);
        let export = |flags| folder.gradwell(&format!("export --model_dir model {flags}"));
        export("--format onnx --output out").exits(2).said(reason);
        assert!(!folder.path("out").exists());
        export("--format safetensors --output model")
            .exits(2)
            .said("check --output");
        export("--format safetensors --output out").exits(0);
        let file = fs::read(folder.path("out")).unwrap();
        assert!(
            !safetensors::SafeTensors::deserialize(&file)
                .unwrap()
                .is_empty()
        );
    }
}

#[test]
#[ignore = "needs onnxruntime"]
fn lists_and_negative_ids() {
    let lines = |variety: i64| -> String {
        let line = |row: i64| {
            let each = |item: &dyn Fn(i64) -> Value| Vec::from_iter((row..row + row % 4).map(item));
            let row = json!({
                "tags": each(&|at| json!(format!(" tag {}", at % variety))),
                "items": each(&|at| json!((at % variety - 3) * if at % 2 == 0 { 1 } else { 1 << 59 })),
                "counts": each(&|at| json!(at as f64 % 3.0 / 2.0)),
                "grid": [row % 5, null, row % 3, -row],
                "user": i64::MIN + row % variety,
                "shop": row % variety - 3,
                "label": row % 4 > 1,
            });
            format!("{row}\n")
        };
        (0..300).map(line).collect()
    };
    let folder = Folder::new();
    folder.write("train.jsonl", lines(7));
    folder.write("new.jsonl", lines(11));
    let job = json!({
        "data": {"train": "train.jsonl", "label": {"type": "class"}},
        "features": [
            {"name": "tags", "type": "vocabulary", "list": true},
            {"name": "words", "type": "hashed", "column": "tags", "list": true, "weights": "counts"},
            {"name": "items", "type": "identity", "list": true, "weights": "counts"},
            {"name": "grid", "type": "numeric", "shape": [2, 2], "log": true},
            {"name": "user", "type": "identity"},
            {"name": "shop", "type": "identity"},
            {"name": "pair", "type": "crossed", "of": ["user", "shop"]},
        ],
        "model": {"preset": "wide_and_deep"},
        "optimizer": {"learning_rate": 0.01},
        "train": {"batch_size": 32},
    });
    folder.write("job.json", job.to_string());
    check_export(&folder, "job.json", "", "new.jsonl");
}
