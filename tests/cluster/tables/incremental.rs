//! Tables that are large enough to be saved incrementally.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::harness::store::Store;
use crate::harness::*;

/// A row takes 4 KB, so the table has 22 MB from step 55 on, and each step changes 0.4 MB of it.
/// There are 120 steps.
fn large_job(folder: &Folder) {
    let rows: String = (0..6000).map(|id| format!("{id},{}\n", id % 2)).collect();
    folder.write("rows.csv", format!("id,label\n{rows}"));
    let job = json!({
        "data": {"train": "rows.csv", "label": {"type": "class"}},
        "features": [{"name": "id", "type": "identity"}],
        "model": {"preset": "mlp", "hidden": [4], "embedding_dim": 512},
        "optimizer": {"type": "adagrad"},
        "train": {"mode": "sync", "batches_per_step": 1, "epochs": 2, "batch_size": 100, "shuffle": false},
        "tables": {"expire_after_steps": 55},
    });
    folder.write("job.json", job.to_string());
}

/// The digest of the job when it saves only once, in the folder `whole`.
fn train_whole(folder: &Folder) -> Value {
    let mut job = folder.gradwell("--config job.json --model_dir whole");
    job.exits(0).json()["weights_sha256"].clone()
}

fn last_manifest(folder: &Folder) -> Value {
    let path = folder.checkpoints().pop().unwrap().join("manifest.json");
    folder.read_json(path.to_str().unwrap())
}

fn deltas(manifest: &Value) -> usize {
    manifest["chain"].as_array().map_or(0, Vec::len)
}

#[test]
fn a_chain_resumes_on_other_shards_through_the_leader_and_without_one_of_its_files() {
    let folder = Folder::new();
    large_job(&folder);
    let job = "--config job.json --model_dir model --set checkpoint.every_steps=3";
    folder
        .gradwell(&format!(
            "launch --ps 2 --workers 1 {job} --set train.max_steps=60"
        ))
        .exits(0);
    let before = last_manifest(&folder);
    assert!(before["format"] == 2 && deltas(&before) > 2, "{before}");
    let mut parts = before["parts"].as_array().unwrap().iter();
    let base = &parts.find(|part| part["delta"].is_number()).unwrap()["file"];
    fs::remove_file(folder.path("model").join(base.as_str().unwrap())).unwrap();

    let cluster = Cluster::new(&folder, &[("ps", 3), ("worker", 1)]);
    let _ps = cluster.start("ps", "--model_dir elsewhere");
    let mut worker = cluster.node("worker", 0, job);
    (worker.set("train.max_steps=63").exits(0))
        .said("at step 60")
        .said("rebuilt from");
    assert!(!folder.path("elsewhere").exists());
    let written = folder.files(folder.checkpoints().pop().unwrap().to_str().unwrap());
    assert!(written.values().map(Vec::len).sum::<usize>() < 2_000_000);
    assert_eq!(deltas(&last_manifest(&folder)), deltas(&before) + 1);

    let summary = folder.gradwell(job).exits(0).json();
    assert_eq!(summary["weights_sha256"], train_whole(&folder));
    assert_ne!(last_manifest(&folder)["chain"][0], before["chain"][0]);
}

#[test]
fn every_command_reads_a_chain_like_a_whole_checkpoint() {
    let folder = Folder::new();
    large_job(&folder);
    train_whole(&folder);
    folder
        .gradwell("--config job.json --model_dir model --set checkpoint.every_steps=4")
        .exits(0);
    assert!(deltas(&last_manifest(&folder)) > 1);
    let [of_chain, of_whole] = ["model", "whole"].map(|model| {
        let run = |words: &str| {
            let mut command = folder.gradwell(&format!("{words} --model_dir {model}"));
            command.exits(0).stdout()
        };
        run(&format!("export --format safetensors --output {model}.bin"));
        let overview: Value = serde_json::from_str(&run("inspect")).unwrap();
        let mut warm = folder.gradwell(&format!("--config job.json --model_dir warm-{model}"));
        warm.set(&format!(
            "warm_start.from={model} warm_start.optimizer_state=true"
        ));
        let warm = warm.set("train.max_steps=20").exits(0).json();
        (
            run("predict rows.csv"),
            fs::read(folder.path(&format!("{model}.bin"))).unwrap(),
            [
                &overview["tensors"],
                &overview["weights_sha256"],
                &warm["weights_sha256"],
            ]
            .map(Value::clone),
        )
    });
    assert_eq!(of_chain.2, of_whole.2);
    assert!(of_chain == of_whole);
}

#[test]
fn a_chain_on_s3_is_pruned_and_may_load_for_longer_than_the_stall_limit() {
    let (folder, store) = (Folder::new(), Store::start());
    large_job(&folder);
    let job = "--config job.json --model_dir s3://models/run --set checkpoint.every_steps=5 \
               --set checkpoint.keep=1";
    let command = || store.client(folder.gradwell(job));
    command().set("train.max_steps=70").exits(0);
    let objects = store.objects.lock().clone();
    let manifests = Vec::from_iter(objects.keys().filter(|it| it.ends_with("manifest.json")));
    let manifest: Value = serde_json::from_slice(&objects[manifests[0]]).unwrap();
    let is_part = |path: &str| {
        (Path::new(path).file_name()).is_some_and(|it| it.to_string_lossy().starts_with("shard-"))
    };
    let parts = objects.keys().filter(|path| is_part(path)).count();
    assert!(manifests.len() == 1 && deltas(&manifest) > 1);
    assert_eq!(parts, manifest["parts"].as_array().unwrap().len());

    // A slow store, on which the load takes 4 s.
    let mut reads = 0;
    store.inject(move |request| {
        reads += usize::from(request.method == "GET" && is_part(&request.path));
        if is_part(&request.path) && reads <= parts {
            thread::sleep(Duration::from_secs(4) / parts as u32);
        }
        None
    });
    let summary = command().set("timeouts.stall_secs=3").exits(0).json();
    assert_eq!(summary["weights_sha256"], train_whole(&folder));
}

#[test]
fn a_job_whose_chain_is_deleted_under_it_saves_all_rows_again() {
    let folder = Folder::new();
    large_job(&folder);
    let mut job = folder.gradwell("--config job.json --model_dir model");
    let sets = "checkpoint.every_steps=2 checkpoint.keep=1 train.step_delay_ms=20";
    let mut job = job.set(sets).start();
    job.wait_until("step 50", |line| {
        number_after(line, ", at step ").filter(|&step| step >= 50)
    });
    job.signal(libc::SIGSTOP);
    let mut folders = Vec::from_iter(fs::read_dir(folder.path("model/checkpoints")).unwrap());
    folders.sort_by_key(|entry| entry.as_ref().unwrap().path());
    fs::remove_dir_all(folders.remove(0).unwrap().path()).unwrap();
    job.signal(libc::SIGCONT);
    job.exits(0).said("all rows are saved again");
    assert_eq!(folder.summary()["weights_sha256"], train_whole(&folder));
}
