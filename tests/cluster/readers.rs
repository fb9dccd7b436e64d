//! Those who read a job's `model_dir` while the job prunes it.

use std::fs;

use crate::harness::*;

fn pruning_job(folder: &Folder) -> Process {
    let flags = folder.learning_job(200);
    let mut job = folder.gradwell(&flags);
    let sets = "train.epochs=100000 train.step_delay_ms=10 checkpoint.every_steps=1 \
                checkpoint.keep=1 optimizer.learning_rate=0.01";
    let mut job = job.set(sets).start();
    job.wait_for("saved checkpoint");
    job
}

#[test]
fn every_command_reads_a_job_that_keeps_one_checkpoint() {
    let folder = Folder::new();
    let _job = pruning_job(&folder);
    for _ in 0..3 {
        for command in [
            "predict rows.csv",
            "eval rows.csv",
            "inspect",
            "export --format safetensors --output weights",
        ] {
            let mut reader = folder.gradwell(&format!("{command} --model_dir model"));
            reader.exits(0).never_said("damaged");
        }
    }
}

#[test]
fn a_warm_start_outlasts_the_checkpoint_that_it_began_from() {
    let folder = Folder::new();
    let mut source = pruning_job(&folder);
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut worker = cluster.node("worker", 0, "--config job.json --model_dir warm");
    let sets = "warm_start.from=model warm_start.optimizer_state=true train.max_steps=1";
    let mut worker = worker.set(sets).start();
    worker.wait_for("leading");
    source.skip_log();
    for _ in 0..3 {
        source.wait_for("saved checkpoint");
    }
    let _ps = cluster.start("ps", "");
    worker.exits(0).said("taking");
}

#[test]
fn the_evaluator_needs_no_training_files() {
    let folder = Folder::new();
    let flags = folder.learning_job(40);
    fs::copy(folder.path("rows.csv"), folder.path("test.csv")).unwrap();
    let mut train = folder.gradwell(&flags);
    let summary = train.set("data.eval=test.csv").exits(0).json();
    fs::remove_file(folder.path("rows.csv")).unwrap();
    let mut evaluator = folder.gradwell("--job_name evaluator --model_dir model");
    assert_eq!(evaluator.exits(0).json()["eval"], summary["eval"]);
}
