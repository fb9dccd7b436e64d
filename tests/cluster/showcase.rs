//! The jobs in `configs/` reach the results that the README gives for them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use crate::harness::*;

const CENSUS: &str = "--config configs/census.json --model_dir model";
const LONG_JOB: Duration = Duration::from_secs(900);

/// Checks the toy job's output against its closed form: each step closes 0.02% of the gap to 100.
#[track_caller]
fn assert_toy_output(stdout: &str) {
    let lines: Vec<_> = stdout.lines().filter(|line| line.contains("a+b")).collect();
    assert_eq!(lines.len(), 100);
    for (line, step) in lines.iter().zip((10..).step_by(10)) {
        let values = line
            .strip_prefix(&format!("step {step}: a+b = ["))
            .expect(line);
        let value: f64 = values.split(',').next().unwrap().parse().unwrap();
        assert!(
            (value - 100.0 * (1.0 - 0.9998f64.powi(step))).abs() < 1e-3,
            "{line}"
        );
    }
    assert!(lines[99].ends_with("[18.1286, 18.1286]"), "{}", lines[99]);
}

#[test]
fn toy_in_two_terminals() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut ps = cluster.node("ps", 0, "").start();
    let worker = cluster
        .node("worker", 0, "--config configs/toy.json")
        .exits(0);
    ps.exits(0);
    assert_toy_output(&worker.stdout());
}

#[test]
#[ignore = "needs user namespaces, unshare and iproute2"]
fn toy_in_two_terminals_on_the_default_ports() {
    let script = format!(
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up || exit 99
         {BINARY} --job_name ps &
         {BINARY} --job_name worker --config configs/toy.json && wait $!"
    );
    let folder = Folder::new();
    let mut shell = folder.command("unshare", "--map-root-user --net sh -c");
    let shell = shell.arg(script).exits(0);
    shell.said("localhost:2222").said("localhost:2223");
    assert_toy_output(&shell.stdout());
}

#[track_caller]
fn census_accuracy(folder: &Folder) -> f64 {
    let eval = &folder.summary()["eval"];
    let accuracy = eval["accuracy"].as_f64().unwrap();
    assert_eq!(eval["rows"], 16_281);
    assert!(
        accuracy >= 0.855 && eval["auc"].as_f64() >= Some(0.905),
        "{eval}"
    );
    accuracy
}

#[test]
fn census_is_as_accurate_when_sorted_by_label() {
    let packed = File::open(repository("data/adult.data.gz")).unwrap();
    let text = io::read_to_string(flate2::read::GzDecoder::new(packed)).unwrap();
    let mut rows: Vec<_> = text.lines().collect();
    rows.sort_by_key(|row| row.ends_with(">50K"));
    let [published, sorted] = ["seed=1", "seed=2 data.train=sorted.csv"].map(|sets| {
        let folder = Folder::new();
        folder.write("sorted.csv", rows.join("\n"));
        let mut launch = folder.gradwell(&format!("launch --ps 1 --workers 2 {CENSUS}"));
        launch.set(sets).exits(0);
        census_accuracy(&folder)
    });
    assert!((published - sorted).abs() <= 0.01, "{published}, {sorted}");
}

#[test]
fn census_through_tf_config_with_a_copy_of_the_data_on_each_worker() {
    for leader in ["chief", "coordinator"] {
        let folder = Folder::new();
        // The job file lies where its own paths find no data.
        folder.write(
            "jobs/a/census.json",
            fs::read(repository("configs/census.json")).unwrap(),
        );
        let cluster = Cluster::new(&folder, &[(leader, 1), ("ps", 1), ("worker", 2)]);
        let mut all = Vec::new();
        for (role, index) in [("ps", 0), ("worker", 0), ("worker", 1), (leader, 0)] {
            let mut flags = String::new();
            if role == leader {
                flags += "--config jobs/a/census.json --model_dir model";
            }
            if role == "worker" || role == "chief" {
                let copy = format!("disks/{role}{index}");
                for file in ["adult.data.gz", "adult.test.gz"] {
                    let content = fs::read(repository("data").join(file)).unwrap();
                    folder.write(&format!("{copy}/{file}"), content);
                }
                flags += &format!(" --data_root {copy}");
            }
            all.push(cluster.tf_node(role, index, &flags).start());
        }
        all_exit(0, &mut all);
        census_accuracy(&folder);
    }
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn fashion_mlp_reaches_its_accuracy() {
    let folder = Folder::new();
    let line = "launch --ps 1 --workers 2 --config configs/fashion_mlp.json --model_dir model";
    folder.gradwell(line).start().patient(LONG_JOB).exits(0);
    let summary = folder.summary();
    assert_eq!(summary["rows_trained"], 5 * 60_000);
    assert!(
        summary["eval"]["accuracy"].as_f64() >= Some(0.87),
        "{summary}"
    );
}

#[test]
fn count_rows_predicts_exactly_3() {
    let folder = Folder::new();
    let line = "launch --ps 2 --workers 3 --config configs/count_rows.json --model_dir model";
    folder.gradwell(line).start().patient(LONG_JOB).exits(0);
    let visits = folder.visits("data/count_rows.csv.gz");
    assert_eq!(visits.len(), 20_000);
    assert_eq!(visits.iter().position(|&count| count != 3.0), None);
}

#[track_caller]
fn assert_same_bits_everywhere(job: &str) {
    let folder = Folder::new();
    let shapes = [
        "--threads 1",
        "--threads 2",
        "--threads 5",
        "launch --ps 1 --workers 1",
        "launch --ps 3 --workers 3",
        "launch --ps 0 --workers 2",
    ];
    let digests = shapes.map(|shape| {
        let mut run = folder.gradwell(&format!("{shape} {job}"));
        let mut run = run
            .set("train.mode=sync train.batches_per_step=4")
            .start()
            .patient(LONG_JOB);
        run.exits(0).json()["weights_sha256"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    assert_eq!(BTreeSet::from_iter(&digests).len(), 1, "{digests:?}");
}

#[test]
fn sync_census_has_the_same_bits_everywhere() {
    assert_same_bits_everywhere("--config configs/census.json --set train.epochs=2");
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn sync_fashion_mlp_has_the_same_bits_everywhere() {
    assert_same_bits_everywhere("--config configs/fashion_mlp.json --set train.epochs=1");
}
