//! The three commands on a linear model whose weights are set by hand.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::cli::{eval, inspect, predict};
use crate::data::Survey;
use crate::distributed::checkpoint::{CheckpointId, Manifest, next_part};
use crate::distributed::protocol::Ledger;
use crate::distributed::ps::{ShardGradient, Store};
use crate::job::Job;

/// Predicts 3 for id 7, 5 for id 2 and 1 for any other, by a table and a bias of 1.
struct Saved(TempDir);

impl Saved {
    fn new() -> Self {
        let saved = Self(tempfile::tempdir().unwrap());
        saved.file("train.csv", "id,y\n7,0\n2,0\n");
        saved.file("test.csv", "id,y\n7,6\n2,1\n");
        let job = json!({
            "data": {"train": "train.csv", "eval": "test.csv", "label": {"column": "y", "type": "number"}},
            "features": [{"name": "id", "type": "identity", "size": 1000}],
            "model": {"layers": [
                {"name": "lookup", "type": "embedding", "inputs": ["id"], "dim": 1, "init": "zeros"},
                {"name": "bias", "type": "variable", "shape": [1], "init": "zeros"},
                {"name": "sum", "type": "add", "inputs": ["lookup", "bias"]}
            ]},
            "optimizer": {"type": "sgd", "learning_rate": 1},
            "train": {"batch_size": 2}
        });
        let step = ShardGradient {
            staleness: 0,
            weight: 1.0,
            dense: &[-1.0],
            skipped: &[],
            ids: vec![&[7, 2]],
            rows: vec![&[-2.0, -4.0]],
            counts: Vec::new(),
        };
        saved.save(&job.to_string(), step);
        saved
    }

    fn save(&self, job: &str, step: ShardGradient) {
        let (job, root) = (Job::from_json(job).unwrap(), self.0.path());
        let files = data::list_files(&job, root).unwrap();
        let surveys = files
            .iter()
            .map(|file| data::survey_file(&job, root, file).unwrap());
        let survey = Survey::merge(&job, surveys.collect()).unwrap();
        let engine = engine::build(&job, &survey, None, &Default::default()).unwrap();
        let model = engine.description().clone();
        let layout = model.layout(&job, 1.into()).unwrap();
        let store = Store::new(Arc::new(layout.clone()), 0, 1);
        store.apply(1, 1.0, &[step]);
        store.start_snapshot();

        let dir = ModelDir::at(&self.path("model"));
        let name = CheckpointId {
            generation: 1,
            sequence: 4,
        };
        let (part, bytes) = next_part(&store, name, 0).unwrap().unwrap();
        dir.put_part(&part, &bytes).unwrap();
        let ledger = Ledger::from(vec![(0, 2), (5, 6)]);
        let manifest = Manifest::new(name, layout, ledger, Value::Null, vec![part]);
        dir.commit(&manifest, 1).unwrap();
        let record = Record::new("job".into(), job, survey, model, root.into());
        dir.put_record(&record).unwrap();
        assert_eq!(dir.record().unwrap(), Some(record));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, text: &str) -> PathBuf {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    fn eval(&self, data: Option<PathBuf>, data_root: Option<PathBuf>) -> Result<Value> {
        let args = eval::Args {
            importance: false,
            model_dir: self.path("model"),
            data,
            data_root,
            encoding: None,
            python: Default::default(),
        };
        Ok(printed(|out| eval::write(&args, out))?.parse()?)
    }

    fn predict(&self, text: &str) -> predict::Args {
        predict::Args {
            model_dir: self.path("model"),
            data: Some(self.file("new.csv", text)),
            encoding: None,
            keep: Vec::new(),
            format: predict::Format::Csv,
            max_bad_rows: 0,
            python: Default::default(),
        }
    }

    fn inspect(&self, tensor: Option<&str>) -> Result<Value> {
        let args = inspect::Args {
            model_dir: self.path("model"),
            tensor: tensor.map(String::from),
        };
        Ok(printed(|out| inspect::write(&args, out))?.parse()?)
    }
}

fn printed(print: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<String> {
    let mut out = Vec::new();
    print(&mut out)?;
    Ok(String::from_utf8(out)?)
}

#[track_caller]
fn assert_fails(outcome: Result<impl std::fmt::Debug>, message: &str) {
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains(message), "{error}");
}

#[test]
fn predict_answers_each_row_in_order_without_labels_or_training_files() {
    let saved = Saved::new();
    fs::remove_file(saved.path("train.csv")).unwrap();
    let args = saved.predict("id\n2\n7\n999\n7\n2\n");
    let text = printed(|out| predict::write(&args, out)).unwrap();
    let (header, rows) = text.split_once('\n').unwrap();
    let values: Vec<f32> = rows.lines().map(|row| row.parse().unwrap()).collect();
    assert_eq!(
        (header, values),
        ("prediction", vec![5.0, 3.0, 1.0, 3.0, 5.0])
    );

    let args = saved.predict("id\n2\nseven\n");
    assert_fails(printed(|out| predict::write(&args, out)), "seven");
}

#[test]
fn a_row_without_any_value_keeps_its_place() {
    let saved = Saved::new();
    for text in [
        "id\n2\n\"\"\n7\n",
        "id\n2\n\n7\n",
        "\nid\r\n2\r\n\r\n7",
        "id\r2\r\r7\r",
        "id,note\n2,a\n\n,\n \n7,b\n\n",
        "{\"id\": 2}\n{\"id\": null}\n\n{\"id\": 7}\n",
        "{\"id\": 2, \"note\": 1}\n{}\n{\"id\": 7}\n",
    ] {
        let printed = printed(|out| predict::write(&saved.predict(text), out));
        assert_eq!(printed.unwrap(), "prediction\n5\n1\n3\n", "{text:?}");
    }
    let last = printed(|out| predict::write(&saved.predict("id\n2\n\n"), out));
    assert_eq!(last.unwrap(), "prediction\n5\n1\n");
}

#[test]
fn a_bad_row_can_get_an_empty_prediction() {
    let saved = Saved::new();
    // The second batch has no good row.
    let mut args = saved.predict("id,note\nx,a\n2,b\n7\nx,d\n7,\n");
    args.max_bad_rows = 2;
    assert_fails(printed(|out| predict::write(&args, out)), "line 5");
    args.max_bad_rows = 3;
    let text = |args: &predict::Args| printed(|out| predict::write(args, out)).unwrap();
    assert_eq!(text(&args), "prediction\n\"\"\n5\n\"\"\n\"\"\n3\n");
    args.keep = vec!["note".into()];
    assert_eq!(text(&args), "note,prediction\na,\nb,5\n,\nd,\n,3\n");
}

#[test]
fn only_csv_guards_against_formulas() {
    let saved = Saved::new();
    let mut args = saved.predict("@note,id\n=1+2,2\n-1,7\n");
    args.keep = vec!["@note".into()];
    let text = |args: &predict::Args| printed(|out| predict::write(args, out)).unwrap();
    assert_eq!(text(&args), "'@note,prediction\n'=1+2,5\n-1,3\n");
    args.format = predict::Format::Jsonl;
    assert_eq!(
        text(&args),
        "{\"@note\":\"=1+2\",\"prediction\":5.0}\n{\"@note\":\"-1\",\"prediction\":3.0}\n"
    );
}

#[test]
fn eval_scores_the_jobs_own_rows_or_others() {
    let saved = Saved::new();
    let own = saved.eval(None, None).unwrap();
    assert_eq!(
        (&own["rows"], &own["loss"]),
        (&json!(2), &json!((9.0 + 16.0) / 2.0))
    );

    let moved = saved.path("moved");
    fs::create_dir(&moved).unwrap();
    for file in ["train.csv", "test.csv"] {
        fs::rename(saved.path(file), moved.join(file)).unwrap();
    }
    assert_fails(saved.eval(None, None), "--data_root");
    assert_eq!(saved.eval(None, Some(moved)).unwrap(), own);

    let other = saved.file("other.csv", "id,y\n7,5\n2,3\n0,3\n");
    assert_eq!(
        saved.eval(Some(other), None).unwrap(),
        json!({"rows": 3, "loss": 4.0, "rmse": 2.0, "mae": 2.0, "r2": -3.5})
    );
    assert_fails(
        saved.eval(Some(saved.file("empty.csv", "id,y\n")), None),
        "no rows",
    );
}

#[test]
fn a_model_without_data_has_a_loss_and_no_predictions() {
    let saved = Saved(tempfile::tempdir().unwrap());
    saved.save(
        include_str!("../../../configs/toy.json"),
        ShardGradient::default(),
    );
    assert_eq!(saved.eval(None, None).unwrap()["loss"], 10_000.0);
    let args = saved.predict("id\n1\n");
    assert_fails(
        printed(|out| predict::write(&args, out)),
        "trained without data",
    );
}

#[test]
fn inspect_lists_tensors_and_prints_their_values() {
    let saved = Saved::new();
    let overview = saved.inspect(None).unwrap();
    assert_eq!(overview["checkpoint"], "000001-000004");
    assert_eq!(overview["global_step"], 3);
    assert_eq!(overview["weights_sha256"].as_str().unwrap().len(), 64);
    let tensors = json!([{"name": "bias", "kind": "dense", "shape": [1]}, {"name": "lookup", "kind": "table", "shape": [2, 1]}]);
    assert_eq!(overview["tensors"], tensors);

    assert_eq!(saved.inspect(Some("bias")).unwrap()["values"], json!([1.0]));
    let table = saved.inspect(Some("lookup")).unwrap();
    assert_eq!(
        (&table["ids"], &table["values"]),
        (&json!([2, 7]), &json!([[4.0], [2.0]]))
    );
    assert_fails(saved.inspect(Some("lookpu")), "did you mean \"lookup\"");
}

#[test]
fn a_folder_without_a_sound_model_says_what_is_wrong() {
    let saved = Saved::new();
    let record = fs::read_to_string(saved.path("model/job.json")).unwrap();
    for (from, to, message) in [
        ("\"bias\"\n", "\"bias\",\n", "not a job record"),
        ("\"format\": 2", "\"format\": 3", "use a newer gradwell"),
        ("\"lookup\"", "\"renamed\"", "not of the model"),
        ("\"trainable\"", "\"frozen\"", "model.variables[0] is"),
    ] {
        saved.file("model/job.json", &record.replace(from, to));
        assert_fails(saved.eval(None, None), message);
    }
    // Earlier versions stored no description.
    let mut earlier: Value = record.parse().unwrap();
    earlier.as_object_mut().unwrap().remove("model").unwrap();
    saved.file("model/job.json", &earlier.to_string());
    saved.eval(None, None).unwrap();
    fs::remove_dir_all(saved.path("model/checkpoints")).unwrap();
    assert_fails(saved.inspect(None), "no usable checkpoint");
    fs::remove_dir_all(saved.path("model")).unwrap();
    assert_fails(saved.inspect(None), "has no job.json");
    assert!(!saved.path("model").exists());
}

#[test]
fn a_closed_pipe_is_an_error_that_the_command_line_can_tell() {
    let saved = Saved::new();
    let (reader, mut pipe) = io::pipe().unwrap();
    drop(reader);
    let overview = inspect::Args {
        model_dir: saved.path("model"),
        tensor: None,
    };
    // A child that another test is starting may hold the reading end for a moment.
    while pipe.write_all(b"x").is_ok() {}
    for outcome in [
        predict::write(&saved.predict("id\n2\n"), &mut pipe),
        inspect::write(&overview, &mut pipe),
    ] {
        let error = outcome.unwrap_err().downcast::<io::Error>().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    }
}
