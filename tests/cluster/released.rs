//! What a released gradwell stored opens whole, and means what it meant.
//!
//! The fixtures and the answers are that release's own: see `tests/released/README.md`. When a test
//! here fails, the code is what must change.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::*;

const FIXTURES: &str = "tests/released/format-1";
/// Another type of CPU rounds products differently, and training adds those differences up.
const PREDICTING: f64 = 1e-5;
const TRAINING: f64 = 1e-4;
/// No fixture was written by the second, so its shards are cut anew.
const CLUSTERS: [&str; 2] = ["", "launch --ps 3 --workers 2"];
/// The case that the release could not export as ONNX either, with its reason.
const ONNX_MAY_REFUSE: [(&str, &str); 1] = [("toy", "without data")];

/// A copy of one case, beside a copy of the data.
struct Fixture {
    folder: Folder,
    expected: Value,
}

impl Fixture {
    fn new(case: &str) -> Self {
        let folder = Folder::new();
        let fixtures = repository(FIXTURES);
        copy(&fixtures.join(case), &folder.path("copy/case"));
        copy(&fixtures.join("data"), &folder.path("copy/data"));
        let expected = folder.read_json("copy/case/expected.json");
        Self { folder, expected }
    }

    fn command(&self, program: &str, words: &str) -> Command {
        let mut command = self.folder.command(program, words);
        command.current_dir(self.folder.path("copy/case"));
        command
    }

    #[track_caller]
    fn run(&self, words: &str) -> Process {
        self.command(BINARY, words).exits(0)
    }

    /// Runs the job file that the release ran, and gives the summary.
    #[track_caller]
    fn train(&self, cluster: &str, model: &str, sets: &str) -> Value {
        let words = format!("{cluster} --config job.json --model_dir {model}");
        self.command(BINARY, &words).set(sets).exits(0);
        self.json(&format!("{model}/summary.json"))
    }

    #[track_caller]
    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path("copy/case").join(name)).expect(name)
    }

    #[track_caller]
    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    fn inspect(&self, model: &str) -> Value {
        self.run(&format!("inspect --model_dir {model}")).json()
    }

    fn has_stored_weights(&self, model: &str) -> bool {
        self.inspect(model)["weights_sha256"] == self.expected["inspect"]["weights_sha256"]
    }

    /// `stage` is `stored` or `resumed`.
    #[track_caller]
    fn assert_predicts(&self, model: &str, stage: &str, tolerance: f64) {
        for input in list(&self.expected["inputs"]).iter().map(text) {
            let ours = self.run(&format!("predict --model_dir {model} ../data/{input}"));
            let theirs = self.read(&format!("{stage}/{input}.out"));
            let (ours, theirs) = (table(ours.stdout().as_bytes()), table(&theirs));
            assert_agrees(&ours, &theirs, tolerance, &format!("{stage}/{input}"));
        }
    }

    /// With a holdout, the scores show whether the same rows are held out.
    #[track_caller]
    fn assert_scores(&self, stage: &str, tolerance: f64) {
        let ours = self.run("eval --model_dir model --data_root .").json();
        let theirs = &self.expected[stage]["eval"];
        assert_agrees(&ours, theirs, tolerance, &format!("{stage}.eval"));
    }

    #[track_caller]
    fn assert_leaves_the_model_alone(&self, commands: impl FnOnce()) {
        let before = self.folder.files("copy/case/model");
        commands();
        assert!(self.folder.files("copy/case/model") == before);
    }
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy(&from, &to);
        } else {
            fs::copy(from, to).unwrap();
        }
    }
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The lines of `predict`. A class such as `10` stays text if there are probabilities beside it.
fn table(csv: &[u8]) -> Value {
    let mut reader = csv::Reader::from_reader(csv);
    let header = reader.headers().unwrap().clone();
    let is_class = |column: usize| {
        let next = header.get(column + 1).unwrap_or_default();
        header[column].ends_with("prediction") && next.contains("probability")
    };
    let cell = |(column, cell): (usize, &str)| match cell.parse::<f64>() {
        Ok(number) if number.is_finite() && !is_class(column) => json!(number),
        _ => json!(cell),
    };
    let row = |row: csv::Result<csv::StringRecord>| {
        Value::from_iter(row.unwrap().iter().enumerate().map(cell))
    };
    json!({"header": Value::from_iter(&header), "rows": Value::from_iter(reader.records().map(row))})
}

/// Whole numbers and text must be equal. A later version may add keys.
#[track_caller]
fn assert_agrees(ours: &Value, theirs: &Value, tolerance: f64, place: &str) {
    match (ours, theirs) {
        (Value::Object(_), Value::Object(keys)) => {
            for (key, theirs) in keys {
                assert_agrees(&ours[key], theirs, tolerance, &format!("{place}.{key}"));
            }
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            assert_eq!(ours.len(), theirs.len(), "the length of {place}");
            for (index, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                assert_agrees(ours, theirs, tolerance, &format!("{place}[{index}]"));
            }
        }
        (Value::Number(a), Value::Number(b)) if b.is_f64() => {
            let (a, b) = (a.as_f64().unwrap(), b.as_f64().unwrap());
            let is_near = (a - b).abs() <= tolerance * b.abs().max(1.0);
            assert!(is_near, "{place} is {a}, but the release gave {b}");
        }
        _ => assert_eq!(ours, theirs, "{place}, here and by the release"),
    }
}

/// The bytes of one list of `inspect --tensor`.
fn floats(values: &Value) -> Vec<u8> {
    let bytes = |value: &Value| (value.as_f64().unwrap() as f32).to_le_bytes();
    list(values).iter().flat_map(bytes).collect()
}

fn opens(case: &str) {
    let fixture = Fixture::new(case);
    fixture.assert_leaves_the_model_alone(|| {
        // It names the checkpoint, so a quiet fall back to an earlier one shows.
        let theirs = &fixture.expected["inspect"];
        assert_agrees(&fixture.inspect("model"), theirs, 0.0, "inspect");
        fixture.assert_predicts("model", "stored", PREDICTING);
        fixture.assert_scores("stored", PREDICTING);
        let status = fixture.run("status --model_dir model --json").json();
        assert_eq!(status["version"], "0.1.0");
        assert_eq!(status["model"]["checkpoint"], theirs["checkpoint"]);
        let summary = &status["summary"];
        assert_eq!(
            status["state"],
            summary["status"].as_str().unwrap_or("interrupted")
        );
    });
}

fn exports(case: &str) {
    let fixture = Fixture::new(case);
    let export = |format| format!("export --model_dir model --format {format} --output {format}");
    let mut graph = None;
    fixture.assert_leaves_the_model_alone(|| {
        fixture.run(&export("safetensors"));
        let mut onnx = fixture.command(BINARY, &export("onnx")).start();
        let refusal = ONNX_MAY_REFUSE.iter().find(|(name, _)| *name == case);
        if let (2, Some((_, reason))) = (onnx.wait(), refusal) {
            onnx.said(reason);
        } else {
            onnx.exits(0);
            graph = Some(fixture.read("onnx"));
        }
    });

    let bytes = fixture.read("safetensors");
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let description = &header.metadata().as_ref().unwrap()["gradwell"];
    let description = serde_json::from_str(description).unwrap();
    assert_agrees(&description, &fixture.expected["export"], 1e-12, "export");

    let file = SafeTensors::deserialize(&bytes).unwrap();
    for tensor in list(&fixture.expected["inspect"]["tensors"]) {
        let name = text(&tensor["name"]);
        let words = format!("inspect --model_dir model --tensor {name}");
        let stored = fixture.run(&words).json();
        let exported = file.tensor(name).expect(name);
        if tensor["kind"] == "dense" {
            assert_eq!(json!(exported.shape()), tensor["shape"], "{name}");
            assert_eq!(exported.data(), floats(&stored["values"]), "{name}");
        } else {
            assert_has_rows(&file, name, &stored);
        }
        // ONNX orders a convolution's kernel in its own way.
        if let Some(graph) = graph.as_ref().filter(|_| exported.shape().len() <= 2) {
            let is_in_graph = memchr::memmem::find(graph, exported.data()).is_some();
            assert!(is_in_graph, "the ONNX file lacks the values of {name}");
        }
    }
}

fn assert_has_rows(file: &SafeTensors, name: &str, stored: &Value) {
    let exported = file.tensor(name).unwrap();
    let rows = Vec::from_iter(
        exported
            .data()
            .chunks(size_of::<f32>() * exported.shape()[1]),
    );
    let listed = file.tensor(&format!("{name}:ids")).ok();
    assert_eq!(list(&stored["ids"]).len(), stored["shape"][0], "{name}");
    for (id, values) in list(&stored["ids"]).iter().zip(list(&stored["values"])) {
        let id = id.as_i64().unwrap();
        let row = listed.as_ref().map_or(id as usize, |ids| {
            let mut ids = ids.data().chunks(size_of::<i64>());
            ids.position(|each| each == id.to_le_bytes()).expect(name)
        });
        assert_eq!(rows[row], floats(values), "{name}, id {id}");
    }
}

fn warm_starts(case: &str) {
    let fixture = Fixture::new(case);
    let start = |steps| format!(r#"warm_start={{"from":"model"}} train.max_steps={steps}"#);
    fixture.assert_leaves_the_model_alone(|| {
        assert_eq!(fixture.train("", "next", &start(0))["global_step"], 0);
        assert!(fixture.has_stored_weights("next"));
        fixture.assert_predicts("next", "stored", PREDICTING);

        let summary = fixture.train(CLUSTERS[1], "trained", &start(12));
        assert_eq!(summary["global_step"], 12);
        assert!(!fixture.has_stored_weights("trained"));
    });
}

fn resumes(case: &str) {
    for cluster in CLUSTERS {
        let fixture = Fixture::new(case);
        let expected = &fixture.expected;
        let summary = fixture.train(cluster, "model", "");
        assert_agrees(&summary, &expected["summary"], 0.0, "summary");
        let is_finished = expected["interrupted"] == false;
        assert_eq!(fixture.has_stored_weights("model"), is_finished);
        if expected.get("resumed").is_some() {
            fixture.assert_predicts("model", "resumed", TRAINING);
            fixture.assert_scores("resumed", TRAINING);
        }
        if is_finished && summary["stop_reason"] == "epochs" {
            let epochs = fixture.json("job.json")["train"]["epochs"]
                .as_u64()
                .unwrap()
                + 1;
            let longer = fixture.train(cluster, "model", &format!("train.epochs={epochs}"));
            let rows = epochs * summary["rows_per_epoch"].as_u64().unwrap();
            assert_eq!(longer["rows_trained"], rows);
        }
    }
}

macro_rules! cases {
    ($($module:ident)*) => {
        const CASES: &[&str] = &[$(stringify!($module)),*];
        $(mod $module {
            cases!(@tests $module: opens exports warm_starts resumes);
        })*
    };
    (@tests $module:ident: $($test:ident)*) => {
        $(#[test]
        fn $test() {
            super::$test(&stringify!($module).replace('_', "-"));
        })*
    };
}

cases! {
    batch_norm best count_async count_sync dates deep_photos growing_tables libsvm optimizers
    parquet scans spreadsheet stopped_early text toy warm_frozen
}

#[test]
fn every_fixture_is_tested() {
    let folders = fs::read_dir(repository(FIXTURES)).unwrap();
    let names = folders.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let tested = CASES.iter().map(|name| name.replace('_', "-"));
    assert_eq!(
        BTreeSet::from_iter(names.filter(|name| name != "data")),
        BTreeSet::from_iter(tested)
    );
}

/// These jobs have a weight for each row, which each visit raises by one.
#[test]
fn a_resumed_job_counts_every_row_once_in_each_epoch_and_no_held_out_row() {
    let visits = |csv: &[u8]| -> Vec<f64> {
        let count = |row: &Value| row[0].as_f64().unwrap();
        list(&table(csv)["rows"]).iter().map(count).collect()
    };
    for case in ["count-async", "count-sync"] {
        // The job's own three epochs are in `resumes`. The release never planned a fourth.
        for cluster in ["", "launch --ps 0 --workers 3", "launch --ps 2 --workers 3"] {
            let fixture = Fixture::new(case);
            let stored = visits(&fixture.read("stored/count-all.csv.out"));
            assert!(stored.contains(&1.0) && stored.contains(&2.0), "mid-epoch");
            let once_an_epoch = |&before: &f64| if before > 0.0 { 4.0 } else { 0.0 };
            let expected = Vec::from_iter(stored.iter().map(once_an_epoch));

            let summary = fixture.train(cluster, "model", "train.epochs=4");
            let predict = fixture.run("predict --model_dir model ../data/count-all.csv");
            let ours = visits(predict.stdout().as_bytes());
            assert_eq!(ours, expected, "{case} on {cluster:?}");
            assert_eq!(summary["rows_trained"], ours.iter().sum::<f64>());
        }
    }
}

#[test]
fn a_resumed_job_keeps_its_curves_and_adds_to_them() {
    let fixture = Fixture::new("count-sync");
    let before = fixture.folder.files("copy/case/model");
    let old_metrics = fixture.read("model/metrics.jsonl");
    fixture.train("", "model", "");
    let metrics = fixture.read("model/metrics.jsonl");
    assert!(metrics.len() > old_metrics.len() && metrics.starts_with(&old_metrics));
    let is_events = |path: &Path| path.to_string_lossy().contains("tfevents");
    let events = Vec::from_iter(before.iter().filter(|(path, _)| is_events(path)));
    assert_eq!(events.len(), 2);
    for (path, content) in events {
        assert!(fs::read(path).unwrap().starts_with(content), "{path:?}");
    }
}

#[test]
fn a_released_image_model_takes_new_formats_but_no_other_orientation() {
    let fixture = Fixture::new("deep-photos");
    let check = fixture.run("check --config job.json --model_dir model");
    assert!(check.stdout().contains("will resume"));
    let predict = fixture.run("predict --model_dir model ../data/deep");
    assert_eq!(list(&table(predict.stdout().as_bytes())["rows"]).len(), 26);

    Fixture::new("scans")
        .command(BINARY, "--config job.json --model_dir next")
        .set(r#"warm_start={"from":"model"} features.scan.orientation=ras"#)
        .exits(2)
        .said(r#"that model learned with "stored""#);
}

/// The cases whose first input the script can hand to onnxruntime.
#[test]
#[ignore = "needs onnxruntime"]
fn onnxruntime_predicts_as_the_release_did() {
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    for case in ["best", "count-sync", "optimizers", "stopped-early"] {
        let fixture = Fixture::new(case);
        for format in ["onnx", "safetensors"] {
            fixture.run(&format!(
                "export --model_dir model --format {format} --output model.{format}"
            ));
        }
        let input = text(&fixture.expected["inputs"][0]);
        let predictions = fixture.read(&format!("stored/{input}.out"));
        (fixture.folder).write("copy/case/predictions.csv", predictions);
        let mut check = fixture.command(&python, "");
        check.arg(repository("tests/python/check_export.py"));
        check
            .args(["job.json", &format!("../data/{input}")])
            .exits(0);
    }
}

#[test]
fn a_warm_start_may_not_read_values_by_other_rules() {
    let fixture = Fixture::new("text");
    let mut start = fixture.command(BINARY, "--config job.json --model_dir next");
    start
        .set(r#"warm_start={"from":"model"} data.values=typed"#)
        .exits(2)
        .said("another data.values");
}
