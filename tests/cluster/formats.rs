//! Each format from `init` through training to `predict`, and with every row counted once.

use std::fs;

use serde_json::Value;

use crate::harness::*;

const SHARED: &str = "../shared/data";

fn shared(name: &str) -> String {
    repository(SHARED).join(name).display().to_string()
}

fn python(folder: &Folder, script: &str, words: &str) {
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    folder
        .command(&python, "")
        .arg(repository("tests/python").join(script))
        .args(words.split(' '))
        .exits(0);
}

/// Trains the job that `init` writes, and returns its evaluation.
#[track_caller]
fn init_and_train(folder: &Folder, init: &str, flags: &str) -> Value {
    let job = folder.gradwell(&format!("init {init}")).exits(0).stdout();
    folder.write("job.json", job);
    let _ = fs::remove_dir_all(folder.path("model"));
    folder
        .gradwell(&format!("--config job.json --model_dir model {flags}"))
        .exits(0);
    folder.summary()["eval"].clone()
}

#[track_caller]
fn predictions(folder: &Folder, words: &str) -> Vec<String> {
    let table = folder
        .gradwell(&format!("predict --model_dir model {words}"))
        .exits(0)
        .stdout();
    folder.write("predictions.csv", &table);
    table.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs pyarrow"]
fn predictions_are_the_same_in_each_formats_own_reader() {
    python(&Folder::new(), "check_predictions.py", BINARY);
}

#[test]
#[ignore = "needs pyarrow"]
fn every_row_counts_once_in_every_format_though_a_worker_is_killed() {
    let files = Folder::new();
    python(&files, "make_formats.py", "600");
    for (name, label, feature, megabytes) in [
        ("parts", "target", r#""column":"id""#, "0"),
        ("rows.tfrecord.gz", "target", r#""column":"id""#, "256"),
        (
            "rows.svm",
            "label",
            r#""column":"features","list":true"#,
            "0",
        ),
        ("rows.tsv", "label", r#""column":"I1""#, "0"),
    ] {
        let (folder, data) = (Folder::new(), files.path(name).display().to_string());
        let job = format!(
            r#"{} --set data.train={data} --set data.label.column={label} --set features.0={{"name":"id","type":"identity",{feature}}} --set train.epochs=2 --set train.step_delay_ms=1"#,
            folder.counting_job(0)
        );
        let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 1), ("worker", 1)]);
        let start = |role| {
            cluster
                .node(role, 0, &job)
                .env("GRADWELL_CACHE_MB", megabytes)
                .start()
        };
        let [mut ps, mut chief, mut worker] = ["ps", "chief", "worker"].map(start);
        chief.wait_for_step(200);
        worker.kill();
        all_exit(0, [&mut chief, &mut ps]);
        assert_eq!(folder.visits(&data), [2.0; 600], "{name}");
    }
}

#[test]
#[ignore = "needs ../shared/data"]
fn a9a_reaches_its_known_accuracy() {
    let (folder, [train, test]) = (
        Folder::new(),
        ["a9a", "a9a.t"].map(|name| shared(&format!("libsvm/{name}"))),
    );
    let init = format!("{train} --label label --eval {test}");
    let logistic =
        r#"--set model={"preset":"linear"} --set optimizer={"type":"ftrl","learning_rate":0.3}"#;
    for flags in ["", logistic] {
        let eval = init_and_train(&folder, &init, flags);
        assert!(
            eval["rows"] == 16_281 && eval["accuracy"].as_f64() >= Some(0.848),
            "{flags}: {eval}"
        );
    }
    assert!(predictions(&folder, &format!("--keep label {test}"))[1].starts_with("-1,-1,"));
}

#[test]
#[ignore = "needs ../shared/data"]
fn published_files_go_from_init_to_predict() {
    for (name, label, rows, least_accuracy) in [
        ("parquet/adult.parquet.brotli", "income", 48_842, 0.84),
        (
            "tfrecord/adult/adult_train.recordio.gz",
            "income",
            22_792,
            0.84,
        ),
        ("tfrecord/penguin/train", "species", 234, 0.9),
        ("tfrecord/mnist", "image_class", 1000, 0.75),
        ("libsvm/heart_scale", "label", 270, 0.7),
    ] {
        let (folder, data) = (Folder::new(), shared(name));
        let eval = init_and_train(
            &folder,
            &format!("{data} --label {label}"),
            "--set train.max_steps=400",
        );
        assert!(
            eval["accuracy"].as_f64() >= Some(least_accuracy),
            "{name}: {eval}"
        );
        assert_eq!(
            predictions(&folder, &format!("--keep {label} {data}")).len(),
            1 + rows
        );
    }
}

#[test]
#[ignore = "needs onnxruntime, pillow and nibabel"]
fn images_and_volumes_go_from_init_to_onnx() {
    let folder = Folder::new();
    python(&folder, "check_images.py", "write");
    for (init, data) in [
        ("photos", "photos"),
        ("scans", "scans"),
        ("counts", "counts"),
        ("floats", "floats"),
        ("turned", "turned"),
        ("photos.csv --label kind", "photos"),
    ] {
        let eval = init_and_train(&folder, init, "--set train.epochs=12");
        assert!(eval["accuracy"].as_f64() >= Some(0.9), "{init}: {eval}");
        assert!(predictions(&folder, data)[0].starts_with("path,prediction"));
        folder
            .gradwell("export --model_dir model --format onnx --output model.onnx")
            .exits(0);
        python(&folder, "check_images.py", "compare");
    }
}
