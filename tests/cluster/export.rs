//! Exported models give the answers of `predict`. Every kind of feature and layer belongs here.
//!
//! The ignored tests need `GRADWELL_PYTHON`: a Python with onnx, onnxruntime and safetensors.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

/// Trains the job, predicts the rows of `data`, and exports the model.
#[track_caller]
fn train_and_export(folder: &Folder, job: &str, flags: &str, data: &str) {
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
}

/// Also has onnxruntime answer for those rows.
#[track_caller]
fn check_export(folder: &Folder, job: &str, flags: &str, data: &str) {
    train_and_export(folder, job, flags, data);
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
            {"name": "pieces", "type": "numeric", "column": "price", "boundaries": [0.2, 0.7, 1.3, 1.5]},
            {"name": "late", "type": "numeric", "column": "time", "boundaries": [1.7e9, 1_700_000_020], "default": 0},
            {"name": "clipped", "type": "numeric", "columns": ["price", "size"], "clip": 1},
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
#[ignore = "needs onnxruntime"]
fn free_text_in_any_script_and_letter_case() {
    let pieces = [
        "Good",
        "GOOD good",
        "not",
        "don't",
        "ОТЛИЧНО!",
        "отлично",
        "ΟΔΟΣ οδος",
        "很好，USB线",
        "👍👍",
        "अच्छा है।",
        "İyi ßÉ",
        "อร่อย",
        "7.0",
        "True",
        "",
        "…",
        "?",
        "\n",
        "pneumonoultramicroscopicsilicovolcanoconiosis",
    ];
    let line = |row: usize| {
        let piece = |place: usize| pieces[(row / (1 + place) + place * place) % pieces.len()];
        let text = Vec::from_iter((0..row % 5).map(piece)).join(" ");
        format!("{}\n", json!({"review": text, "label": row % 3}))
    };
    let folder = Folder::new();
    folder.write("train.jsonl", String::from_iter((0..200).map(line)));
    folder.write("new.jsonl", String::from_iter((150..500).map(line)));
    let job = json!({
        "data": {"train": "train.jsonl", "missing": ["?"], "label": {"type": "class"}},
        "features": [{"name": "review", "type": "text"}],
        "model": {"preset": "wide_and_deep", "hidden": [4], "combiners": {"review": "sqrtn"}},
        "optimizer": {"learning_rate": 0.05},
        "train": {"epochs": 3, "batch_size": 16},
    });
    folder.write("job.json", job.to_string());
    check_export(&folder, "job.json", "", "new.jsonl");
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
    let model = json!({"preset": "wide_and_deep", "hidden": [16], "dropout": 0.1, "members": 3});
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
    let beside = || {
        let pattern = folder.path("model.onnx.*.data").display().to_string();
        Vec::from_iter(glob::glob(&pattern).unwrap().flatten())
    };
    let first = beside();
    assert_eq!(fs::metadata(&first[0]).unwrap().len(), 9001 * 512 * 4);
    // The earlier graph can never find the later weights.
    check_export(&folder, "job.json", "--set train.epochs=2", "new.csv");
    assert!(beside().len() == 1 && beside() != first);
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
    let with = |features| {
        let mut job = named_like_the_output.clone();
        job["features"] = features;
        job.to_string()
    };
    let dated = with(
        json!([{"name": "day", "type": "numeric", "date": "%Y-%m-%d"}, {"name": "text", "type": "hashed", "column": "day"}]),
    );
    let shared = with(
        json!([{"name": "cost", "type": "numeric"}, {"name": "text", "type": "hashed", "column": "cost"}]),
    );
    let nameless = with(json!([{"name": "index", "type": "numeric", "column": ""}]));
    let accented = with(json!([{"name": "town", "type": "hashed"}]));
    for (job, reason) in [
        ("dated.json", "reads \"day\" as dates and \"text\" does not"),
        (
            "shared.json",
            "\"(5)\" (rows.csv, line 3), which is no plain number",
        ),
        ("accented.json", "the feature \"town\": it reads \"Leo"),
        ("nameless.json", "a column without a name"),
        ("job.json", "the column \"prediction\""),
        ("configs/toy.json", "without data"),
    ] {
        let folder = Folder::new();
        folder.write(
            "rows.csv",
            ",prediction,day,cost,town,y\n0,1,2024-01-31,1,Oslo,2\n1,3,,(5),Leo\u{301}n,4\n",
        );
        folder.write("dated.json", &dated);
        folder.write("shared.json", &shared);
        folder.write("accented.json", &accented);
        folder.write("nameless.json", &nameless);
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

/// Each column runs through its own cells, so that all meet in some rows.
fn cycling(columns: &[(&str, &[&str])]) -> String {
    let names = Vec::from_iter(columns.iter().map(|(name, _)| *name)).join(",");
    let line = |row: usize| {
        let cells = columns.iter().map(|(_, cells)| cells[row % cells.len()]);
        format!("{},{}\n", Vec::from_iter(cells).join(","), row * row % 7)
    };
    format!("{names},y\n{}", (0..200).map(line).collect::<String>())
}

fn linear_job(data: Value, features: Value) -> String {
    let mut job = json!({
        "data": data,
        "features": features,
        "model": {"preset": "linear"},
        "optimizer": {"type": "sgd", "learning_rate": 0.05},
        "train": {"epochs": 2, "batch_size": 8},
    });
    job["data"]["train"] = json!("train.csv");
    job["data"]["label"] = json!({"column": "y", "type": "number"});
    job.to_string()
}

#[test]
#[ignore = "needs onnxruntime"]
fn respelled_values_infinities_and_boundaries() {
    let folder = Folder::new();
    let towns = [
        "Malmo\u{308}",
        "ÅRHUS",
        "New York",
        "NA",
        "7.0",
        "True",
        "plus",
        "Plus",
        "Vie\u{302}\u{323}t",
        "Viê\u{323}t",
        "2024-01-31T00:00:00",
    ];
    let ids = ["7", "true", "100000", "0", "007", "1.5", "NA"];
    let numbers = ["0.1", "0.7", "1e-6", "2", "inf"];
    folder.write(
        "train.csv",
        cycling(&[("town", &towns), ("id", &ids), ("x", &numbers)]),
    );
    let respelled = [
        "MALMÖ",
        "malmo\u{308}",
        "Århus",
        "a\u{30a}rhus",
        "nEw YoRk",
        "na",
        "7",
        "+7",
        "7.00",
        "TRUE",
        "tRUE",
        "PLUS",
        "plus.",
        "Bern",
        "",
    ];
    let ids = [
        &ids[..],
        &[
            "7.0", "True", "FALSE", "1e+05", "1.0E5", "-0.0", "007.0", "1.50", "1e5", "1.5e+00",
            "-999.0", " 7.0 ",
        ],
    ]
    .concat();
    let numbers = [
        &numbers[..],
        &[
            "-inf",
            "0.699999988079071",
            "0.69999999",
            "0.10000000149011612",
            "-999",
            "",
        ],
    ]
    .concat();
    let towns = [&towns[..], &respelled].concat();
    folder.write(
        "new.csv",
        cycling(&[("town", &towns), ("id", &ids), ("x", &numbers)]),
    );
    let features = json!([
        {"name": "town", "type": "vocabulary"},
        {"name": "id", "type": "hashed"},
        {"name": "x", "type": "numeric", "log": true},
        {"name": "band", "type": "bucketized", "column": "x", "boundaries": [0.1, 0.7]},
    ]);
    let data = json!({"missing_in": {"x": ["-999"], "id": ["-999"]}});
    folder.write("job.json", linear_job(data, features));
    check_export(&folder, "job.json", "", "new.csv");
}

/// Trains on dates in `train.csv`, which it also copies to `new.csv`.
fn check_dates(folder: &Folder) {
    // Both sides of the changes to and from summer time, of 1970, and of a month's and a year's end.
    let instants = [
        "2024-03-10T06:59:59Z",
        "2024-03-10T07:00:00Z",
        "2024-11-03T01:30:00-04:00",
        "2024-11-03T01:30:00-05:00",
        "1969-12-31T23:59:59.5-05:00",
        "2031-03-01T04:59:00Z",
        "",
    ];
    let days = [
        "2000-02-29",
        "1900-03-01",
        "2100-02-28 23:00:00",
        "1969-07-20 20:17:40",
        "2023-12-31",
        "2024-01-01",
        "2024-08-31",
        "2024-09-01",
        "",
    ];
    let rows = cycling(&[
        ("at", &instants),
        ("day", &days),
        ("x", &["1", "?", "2.5", "4"]),
    ]);
    folder.write("train.csv", &rows);
    folder.write("new.csv", &rows);
    let mut features = vec![json!({"name": "x", "type": "numeric"})];
    for column in ["at", "day"] {
        for (kind, part) in [
            ("numeric", "days"),
            ("identity", "month"),
            ("identity", "weekday"),
            ("identity", "hour"),
        ] {
            features.push(json!({"name": format!("{column}_{part}"), "type": kind, "column": column, "date": "%Y-%m-%d", "part": part}));
        }
    }
    folder.write(
        "job.json",
        linear_job(json!({"timezone": "America/New_York"}), json!(features)),
    );
    check_export(folder, "job.json", "", "new.csv");
}

#[test]
#[ignore = "needs onnxruntime"]
fn dates_in_a_zone_and_the_example_in_the_docs() {
    let folder = Folder::new();
    check_dates(&folder);
    run_example(&folder, 0);
    folder.write("new.csv", "at,day,x\n,,\"1,5\"\n");
    run_example(&folder, 1).said("1,5");
}

/// The program in the docs, which must give `predictions.csv` for `new.csv`.
fn run_example(folder: &Folder, code: i32) -> Process {
    let docs = fs::read_to_string(repository("docs/export.md")).unwrap();
    let example = docs.split("```").nth(3).unwrap().strip_prefix("python");
    let check = "np.testing.assert_allclose(prediction, np.loadtxt('predictions.csv', skiprows=1), atol=1e-5)";
    folder.write("example.py", format!("{}{check}\n", example.unwrap()));
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    folder.command(&python, "example.py").exits(code)
}

#[test]
#[ignore = "needs onnxruntime"]
fn times_that_are_written_otherwise_than_in_training_or_listed_as_missing() {
    let written = ["2024-03-01 07:00:00", "2024-11-03 01:30:00", "2024-07-01"];
    let zoned = ["2024-03-01T07:00:00-08:00", "2024-11-03T06:30:00Z"];
    let listed = ["9999-12-31 00:00:00", "1900-01-01 00:00:00"];
    let feature = |kind, part| json!({"name": part, "type": kind, "column": "at", "date": "%Y-%m-%d", "part": part});
    for (values, trained) in [("typed", &written[..]), ("typed", &zoned), ("text", &zoned)] {
        let folder = Folder::new();
        folder.write("train.csv", cycling(&[("at", trained)]));
        // These are one instant, and a graph is not told how it was written. So it takes it as in training.
        let midnight_in_utc = match trained == zoned {
            true => "1900-01-01T00:00:00Z",
            false => "1899-12-31 19:00:00",
        };
        let asked = [&written[..], &zoned, &listed, &[midnight_in_utc]].concat();
        folder.write("new.csv", cycling(&[("at", &asked)]));
        let data = json!({"values": values, "timezone": "America/New_York", "missing": ["9999-12-31", "1900-01-01"]});
        let features = json!([feature("identity", "hour"), feature("identity", "weekday")]);
        folder.write("job.json", linear_job(data, features));
        train_and_export(&folder, "job.json", "", "new.csv");
        run_example(&folder, 0);
    }
}

#[test]
#[ignore = "needs onnxruntime"]
fn a_model_that_reads_values_as_text_has_exact_boundaries() {
    let folder = Folder::new();
    let numbers = ["0.5", "0.699999988079071", "0.7"];
    folder.write("train.csv", cycling(&[("x", &numbers)]));
    let features = json!([{"name": "x", "type": "bucketized", "boundaries": [0.7]}]);
    folder.write("job.json", linear_job(json!({"values": "text"}), features));
    check_export(&folder, "job.json", "", "train.csv");
}

#[test]
#[ignore = "needs onnxruntime"]
fn a_warm_start_leaves_ids_outside_the_new_size() {
    let folder = Folder::new();
    let job = |size: Value| {
        let features = json!([
            {"name": "id", "type": "identity", "size": size},
            {"name": "text", "type": "vocabulary", "column": "id"},
        ]);
        linear_job(json!({}), features)
    };
    folder.write("train.csv", cycling(&[("id", &["-2", "1", "3", "40"])]));
    folder.write("job.json", job(Value::Null));
    folder
        .gradwell("--config job.json --model_dir first")
        .exits(0);
    folder.write(
        "train.csv",
        cycling(&[("id", &["1", "2", "3.0", "inf", "NA"])]),
    );
    folder.write("job.json", job(30.into()));
    check_export(
        &folder,
        "job.json",
        "--set warm_start.from=first",
        "train.csv",
    );
}
