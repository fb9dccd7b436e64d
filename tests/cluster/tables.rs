//! Tables that admit, expire and fill their memory, with real processes.

mod incremental;

use serde_json::json;

use crate::harness::*;

#[test]
fn ids_are_counted_exactly_in_rows_lanes_and_local_steps() {
    for sets in [
        "train.batch_size=6",
        "train.mode=sync train.batches_per_step=3 train.batch_size=2",
        "train.local_steps=2 train.batch_size=3 train.wire=bf16",
    ] {
        let folder = Folder::new();
        let flags = folder.counting_job(0);
        let rows = (1..=12).flat_map(|id| vec![format!("{id},1000000\n"); id]);
        folder.write(
            "rows.csv",
            format!("id,target\n{}", String::from_iter(rows)),
        );
        let sets = format!("train.epochs=1 tables.admit_after=7 {sets}").replace(' ', " --set ");
        folder
            .gradwell(&format!("launch --ps 2 --workers 2 {flags} --set {sets}"))
            .exits(0);
        let inspect = |flags: &str| {
            folder
                .gradwell(&format!("inspect --model_dir model {flags}"))
                .exits(0)
                .json()
        };
        let name = inspect("")["tensors"][0]["name"]
            .as_str()
            .unwrap()
            .to_owned();
        assert_eq!(
            inspect(&format!("--tensor {name}"))["ids"],
            json!([7, 8, 9, 10, 11, 12]),
            "{sets}"
        );
    }
}

#[test]
fn admission_and_expiry_give_the_same_bits_after_a_kill_and_on_other_shards() {
    let folder = Folder::new();
    let job = folder.learning_job(400)
        + " --set train.mode=sync --set train.batches_per_step=2 --set train.epochs=4 \
           --set optimizer.type=rowwise_adagrad --set tables.admit_after=3";
    let digest = |flags: &str| {
        let digest = folder.gradwell(flags).exits(0).json()["weights_sha256"].clone();
        std::fs::remove_dir_all(folder.path("model")).unwrap();
        digest
    };
    let without_expiry = digest(&job);
    let job = job + " --set tables.expire_after_steps=6";
    let expected = digest(&job);
    assert_ne!(expected, without_expiry);

    let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 1)]);
    let mut ps = cluster.start("ps", "");
    let mut worker = cluster
        .node("worker", 0, &job)
        .set("checkpoint.every_steps=25")
        .set("train.step_delay_ms=20")
        .start();
    worker.wait_for("saved checkpoint");
    ps.iter_mut().for_each(Process::kill);
    worker.kill();
    folder
        .gradwell(&format!("launch --ps 3 --workers 2 {job}"))
        .exits(0)
        .said("resuming from");
    assert_eq!(folder.summary()["weights_sha256"], expected);
}

/// Its table would take 80 MB, of which a budget of 100 MB leaves room for 30.
fn hungry_job(folder: &Folder) -> &'static str {
    let rows: String = (0..20_000).map(|id| format!("{id},{}\n", id % 2)).collect();
    folder.write("rows.csv", format!("id,label\n{rows}"));
    let job = json!({
        "data": {"train": "rows.csv", "label": {"type": "class"}},
        "features": [{"name": "id", "type": "identity"}],
        "model": {"preset": "mlp", "hidden": [1], "embedding_dim": 512},
        "optimizer": {"type": "adagrad"},
        "train": {"epochs": 1, "batch_size": 100},
        "tables": {"memory_mb": 100},
    });
    folder.write("job.json", job.to_string());
    "--config job.json --model_dir model"
}

#[test]
fn a_full_ps_stops_the_job_with_a_checkpoint_that_more_memory_resumes() {
    for mode in ["async", "sync"] {
        let folder = Folder::new();
        let job = format!("{} --set train.mode={mode}", hungry_job(&folder));
        let launch = |flags: &str| folder.gradwell(&format!("launch --workers 2 {job} {flags}"));
        launch("--ps 2")
            .exits(1)
            .said("memory budget of 100 MB")
            .said("The job is saved at step");
        let stopped = folder.summary();
        let rows = stopped["rows_trained"].as_u64().unwrap();
        assert!(
            (12_000..16_000).contains(&rows) && stopped["weights_sha256"].is_string(),
            "{stopped}"
        );
        launch("--ps 1")
            .exits(1)
            .said("the checkpoint does not fit");
        launch("--ps 1 --set tables.memory_mb=200")
            .exits(0)
            .said("resuming from");
        assert_eq!(folder.summary()["rows_trained"], 20_000);
    }
}

#[test]
fn a_full_ps_evicts_if_asked_and_says_what_that_costs() {
    let folder = Folder::new();
    let job = hungry_job(&folder);
    folder
        .gradwell(&format!(
            "launch --ps 1 --workers 1 {job} --set tables.when_full=evict"
        ))
        .exits(0)
        .said("the weights depend on the cluster");
    let overview = folder.gradwell("inspect --model_dir model").exits(0).json();
    let table = overview["tensors"].as_array().unwrap().last().unwrap();
    assert!(
        (6000..7500).contains(&table["shape"][0].as_u64().unwrap()),
        "{table}"
    );
}

#[test]
fn mistakes_in_the_section_are_named() {
    let folder = Folder::new();
    let job = folder.learning_job(40);
    for (set, message) in [
        ("tables.admit_after=0", "tables.admit_after is 0"),
        ("tables.memory_mb=4", "at least 100"),
        (
            r#"tables.groups=[{"variables":"*/usr"}]"#,
            "matches no table",
        ),
        (
            r#"tables.groups=[{"variables":"*"},{"variables":"*user"}]"#,
            "move it before",
        ),
    ] {
        folder.gradwell(&job).set(set).exits(2).said(message);
    }
}
