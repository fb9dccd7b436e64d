//! `gradwell serve` with a Python model.

use super::faults::child_of;
use super::features::history_job;
use super::*;
use crate::harness::server::*;

/// Its rows are a text and a class. Some texts make `predict` fail.
const WORDS: &str = r#"
import os, time, torch

def model(args):
    frozen = torch.nn.Linear(3, 4).requires_grad_(False)
    return torch.nn.Sequential(frozen, torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))

def dataset(split, args):
    return [("a" * (row % 5) + "b" * (row % 3), row % 2) for row in range(20)]

def from_instance(instance, args):
    text = instance["text"]
    return text.decode() if isinstance(text, bytes) else text, 0

def collate(rows):
    counts = [[text.count("a"), text.count("b"), 1.0] for text, _ in rows]
    return {"texts": [row[0] for row in rows], "x": torch.tensor(counts), "y": torch.tensor([row[1] for row in rows])}

def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])

def predict(model, batch):
    orders = {"exit": lambda: os._exit(3), "hang": lambda: time.sleep(1000), "raise": lambda: 1 / 0}
    orders.get(batch["texts"][0], int)()
    return model(batch["x"])
"#;

fn words_job(folder: &Folder, source: &str) -> String {
    let job = json!({
        "optimizer": {"learning_rate": 0.1},
        "train": {"batch_size": 4, "epochs": 1},
        "timeouts": {"read_secs": 0.5},
    });
    let flags = write_job(folder, source, job);
    folder.gradwell(&flags).exits(0);
    flags
}

fn words() -> Value {
    let text = |row: usize| "a".repeat(row % 5) + &"b".repeat(row % 3);
    (0..20).map(|row| json!({"text": text(row)})).collect()
}

#[track_caller]
fn assert_close(served: &[Value], predicted: &[Value]) {
    assert_eq!(served.len(), predicted.len());
    for (served, predicted) in served.iter().zip(predicted) {
        let [served, predicted] = [served, predicted].map(|row| row.as_object().unwrap());
        assert!(served.keys().eq(predicted.keys()));
        for (a, b) in served.values().zip(predicted.values()) {
            let is_close = (a.as_f64().zip(b.as_f64())).is_some_and(|(a, b)| (a - b).abs() < 1e-5);
            assert!(a == b || is_close, "{served:?} {predicted:?}");
        }
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn a_model_on_features_and_tables_answers_as_predict_does() {
    let folder = Folder::new();
    let flags = history_job(&folder);
    let mut server = Server::start(&mut serve(&folder, &flags));
    let summary = folder.gradwell(&flags).exits(0).json();
    server.wait_for_step(summary["best_step"].as_u64().unwrap());
    let row = |row: u64| json!({"x": row % 5, "item": row, "history": Vec::from_iter(0..row % 4), "shop": "s1"});
    let rows = Vec::from_iter((0..40).map(row));
    folder.write(
        "new.jsonl",
        String::from_iter(rows.iter().map(|row| format!("{row}\n"))),
    );
    let expected = predicted(&folder, &format!("{flags} new.jsonl"));
    assert_close(&server.predict(json!(rows)).predictions(), &expected);
    let singly = rows
        .iter()
        .flat_map(|row| server.predict(json!([row])).predictions());
    assert_close(&Vec::from_iter(singly), &expected);
    assert_eq!(server.process.log().matches("started Python").count(), 1);
    (serve(&folder, "--model_dir model").exits(2)).said("give it --config");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_model_on_a_dataset_makes_its_own_rows_and_follows_its_job() {
    let folder = Folder::new();
    let flags = words_job(&folder, WORDS);
    let mut server = Server::ready(&folder, &flags);
    let first = server.predict(words()).predictions();
    assert_close(&first, &predicted(&folder, &flags));
    let as_bytes = server.predict(json!([{"text": {"b64": "YWI"}}]));
    assert_close(&as_bytes.predictions(), &first[1..2]);
    let bad = Vec::from_iter((0..6).map(|at| json!({if at < 5 { "text" } else { "txt" }: "a"})));
    (server.predict(json!(bad))).is_error(400, "instance 5: from_instance() raised KeyError");

    let sets = "train.epochs=4 train.step_delay_ms=50 checkpoint.every_steps=1";
    let mut job = folder.gradwell(&flags).set(sets).start();
    while server.next_step() < 20 {
        assert_ne!(server.predict(words()).predictions(), first);
    }
    job.exits(0);
    assert_close(
        &server.predict(words()).predictions(),
        &predicted(&folder, &flags),
    );
    folder.write("model.py", WORDS.replace("from_instance", "other"));
    (serve(&folder, &flags).exits(2)).said("no function from_instance(instance, args)");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_child_that_raises_dies_or_hangs_costs_one_request_at_most() {
    let folder = Folder::new();
    let flags = words_job(&folder, WORDS);
    let mut server = Server::ready(&folder, &flags);
    let expected = server.predict(words()).predictions();
    assert!(send_signal(child_of(&server.process), libc::SIGKILL));
    assert_eq!(server.predict(words()).predictions(), expected);
    for (order, error) in [
        ("raise", "predict(), for rows [0], raised ZeroDivisionError"),
        ("exit", "Python ended with exit status: 3"),
        ("hang", "Python gave no answer"),
    ] {
        server
            .predict(json!([{"text": order}]))
            .is_error(500, error);
        assert_eq!(server.get("/health").status, 200);
        assert_eq!(server.predict(words()).predictions(), expected);
    }
    server.process.signal(libc::SIGTERM);
    server.process.exits(0);
}
