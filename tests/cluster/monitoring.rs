//! `status`, the files for TensorBoard, `/metrics` and the health service.
//!
//! The ignored tests need `GRADWELL_PYTHON` with the packages that `.ci/run` lists.

use std::fs;
use std::net::TcpListener;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::*;

const STATUS_PATIENCE: Duration = Duration::from_secs(60);
/// Runs until it is stopped, and takes little CPU time.
const ENDLESS: &str = "--config configs/toy.json --model_dir model --set train.max_steps=100000000 \
                       --set train.step_delay_ms=5 --set log.watch_every_steps=100000000";
const SECRET: &str = "only for this test";

/// Asks, and does `meanwhile`, until the status is as wanted.
#[track_caller]
fn status_when(
    folder: &Folder,
    address: &str,
    mut meanwhile: impl FnMut(),
    is_wanted: impl Fn(&Value) -> bool,
) -> Value {
    let began = Instant::now();
    loop {
        let mut asking = folder.gradwell(&format!("status {address} --json")).start();
        if asking.wait() == 0 && is_wanted(&asking.json()) {
            return asking.json();
        }
        let answer = asking.stdout() + &asking.log();
        assert!(began.elapsed() < STATUS_PATIENCE, "still {answer}");
        meanwhile();
    }
}

fn pause() {
    sleep(Duration::from_millis(50));
}

/// Lets a process run for only a twentieth of the time, as a crowded machine would.
fn throttle(process: &mut Process) {
    for _ in 0..5 {
        process.signal(libc::SIGSTOP);
        sleep(Duration::from_millis(190));
        process.signal(libc::SIGCONT);
        sleep(Duration::from_millis(10));
    }
}

fn member<'a>(status: &'a Value, name: &str) -> &'a Value {
    let mut members = status["members"].as_array().unwrap().iter();
    members
        .find(|member| member["name"] == name)
        .unwrap_or(&Value::Null)
}

fn names(status: &Value, kind: &str, member: &str) -> bool {
    let mut found = status["bottlenecks"].as_array().unwrap().iter();
    found.any(|found| found["kind"] == kind && found["member"] == member)
}

pub fn url(process: &mut Process, announcement: &str) -> String {
    let line = process.wait_for(announcement);
    line[line.find("http://").unwrap()..].to_owned()
}

pub fn python(folder: &Folder, script: &str, words: &str) -> Command {
    let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
    let mut command = folder.command(&python, "");
    command.arg(repository("tests/python").join(script));
    command.args(words.split_whitespace());
    command
}

fn lines(folder: &Folder, kind: &str) -> Vec<Value> {
    let text = fs::read_to_string(folder.path("model/metrics.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    lines.filter(|line: &Value| line["kind"] == kind).collect()
}

#[test]
fn any_member_gives_the_status_and_a_killed_worker_shows_as_lost() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 2)]);
    let mut ps = cluster.start("ps", "");
    ps[0].wait_for("waiting for");
    let first_ps = cluster.address("ps", 0);
    let ask = |address: &str, code| folder.gradwell(&format!("status {address}")).exits(code);
    ask(first_ps, 2).said("has no leader");
    ask(&free_address(), 2).said("connection refused");

    let mut workers = cluster.start("worker", ENDLESS);
    for address in cluster.hosts.values().flatten() {
        let status = status_when(&folder, address, pause, |status| {
            member(status, "worker 1")["examples_per_second"].as_f64() > Some(0.0)
                && status["seconds_left"].is_number()
        });
        assert_eq!(status["steps"], 100_000_000);
        assert_eq!(member(&status, "worker 0")["leads"], true);
        assert_eq!(member(&status, "ps 1")["state"], "serving");
        let shares = status["time"].as_object().unwrap().values();
        let whole: f64 = shares.map(|share| share.as_f64().unwrap()).sum();
        assert!((whole - 1.0).abs() < 1e-9, "{status}");
    }
    workers[1].kill();
    let is = |state| move |status: &Value| member(status, "worker 1")["state"] == state;
    status_when(&folder, first_ps, pause, is("lost"));
    let table = ask(first_ps, 0).stdout();
    let row = table.lines().find(|row| row.starts_with("worker 1 "));
    assert!(row.unwrap().ends_with(" lost"), "{table}");
    let _back = cluster.node("worker", 1, "").start();
    status_when(&folder, first_ps, pause, is("training"));
}

#[test]
fn status_names_a_straggler_and_shows_the_others_waiting() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 2)]);
    let _ps = cluster.start("ps", "");
    let job = format!("{ENDLESS} --set train.mode=sync --set train.backups=false");
    let _quick = cluster.node("worker", 0, &job).start();
    let _slow = cluster.node("worker", 1, "--slowdown 20").start();
    status_when(&folder, cluster.address("ps", 0), pause, |status| {
        names(status, "straggler", "worker 1")
            && member(status, "worker 0")["time"]["waiting"].as_f64() > Some(0.5)
    });
}

#[test]
fn a_backup_worker_shows_no_speed() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 2)]);
    let job = format!("{ENDLESS} --set train.batches_per_step=1");
    let _all = (cluster.start("ps", ""), cluster.start("worker", &job));
    let is_backup = |member: &Value| member["state"] == "backup" && member["time"].is_object();
    let workers =
        |status: &Value| ["worker 0", "worker 1"].map(|name| member(status, name).clone());
    let status = status_when(&folder, cluster.address("ps", 0), pause, |status| {
        workers(status).iter().any(is_backup)
    });
    for worker in workers(&status) {
        let has_speed = worker["examples_per_second"].is_number();
        assert_eq!(has_speed, !is_backup(&worker), "{status}");
    }
}

#[test]
fn no_worker_counts_as_lost_when_shard_0_was_away() {
    in_both_modes(&[("ps", 1), ("worker", 2)], "", |job| {
        job.kill("ps 0");
        job["worker 0"].wait_for("lost ps 0");
        let leader = job.cluster.address("worker", 0).to_owned();
        status_when(job.folder, &leader, pause, |status| {
            let state = |name| &member(status, name)["state"];
            state("ps 0") == "lost" && state("worker 0") == "idle" && state("worker 1") == "idle"
        });
        job.start("ps 0");
        job["worker 0"].wait_for("training starts again");
        job.trains("worker 0", 2);
        job["worker 0"].never_said("lost worker");
    });
}

#[test]
fn status_names_an_overloaded_ps() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 1)]);
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", ENDLESS));
    workers[0].wait_for_step(1);
    let slow_down = || throttle(&mut ps[1]);
    let status = status_when(&folder, cluster.address("ps", 0), slow_down, |status| {
        names(status, "overloaded_ps", "ps 1")
    });
    assert!(!names(&status, "overloaded_ps", "ps 0"), "{status}");
}

#[test]
fn monitoring_can_be_moved_or_switched_off() {
    let folder = Folder::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (job, address) = ("--config configs/toy.json --model_dir", free_address());
    let clash = format!("{job} refused --http {}", taken.local_addr().unwrap());
    folder.gradwell(&clash).exits(2).said("cannot serve at");
    assert!(!folder.path("refused").exists());

    let moved = format!("launch --workers 2 {job} moved --http {address}");
    let page = format!("live page at http://{address}/");
    folder.gradwell(&moved).exits(0).said(&page);
    assert!(folder.path("moved/report.html").exists());

    let off = format!("launch {job} off --no_monitoring");
    folder.gradwell(&off).exits(0).never_said("http://");
    assert!(!folder.path("off/metrics.jsonl").exists());
}

/// Trains through a rollback and then a change of leader.
fn train_through_failures(folder: &Folder) {
    let cluster = Cluster::new(folder, &[("chief", 1), ("ps", 1), ("worker", 1)]);
    let job = "--config configs/toy.json --model_dir model --set train.max_steps=1200 \
               --set checkpoint.every_steps=600 --set train.step_delay_ms=6 \
               --set log.every_secs=0.05";
    let (mut ps, mut worker) = (cluster.start("ps", ""), cluster.start("worker", ""));
    let mut chief = cluster.node("chief", 0, job).start();
    chief.wait_for("saved checkpoint");
    chief.wait_for_step(850);
    ps[0].kill();
    ps = cluster.start("ps", "");
    chief.wait_for("rolling back");
    chief.wait_for_step(850);
    chief.kill();
    all_exit(0, worker.iter_mut().chain(&mut ps));
}

#[test]
fn curves_stay_right_across_a_rollback_and_a_change_of_leader() {
    let folder = Folder::new();
    train_through_failures(&folder);
    let points = lines(&folder, "train");
    for pair in points.windows(2) {
        assert!(
            pair[0]["step"].as_u64() < pair[1]["step"].as_u64(),
            "{pair:?}"
        );
    }
    // The toy's loss follows from its step, so one from before the rollback, 250 steps on, would
    // stand out. Workers report apart from the shards, so a point may be somewhat off its step.
    for point in &points {
        let Some(loss) = point["loss"].as_f64() else {
            continue;
        };
        let step_of_loss = (loss / 1e4).ln() / (2.0 * (1.0 - 2e-4_f64).ln());
        let ahead = step_of_loss - point["step"].as_f64().unwrap();
        assert!((-250.0..100.0).contains(&ahead), "{point}");
    }
    assert_eq!(points[0]["step"], 1);
    assert!(points.iter().any(|point| point["step"] == 601));
    assert_eq!(points.last().unwrap()["step"], 1200);
    assert_eq!(points[0]["learning_rate"], 0.0001);
    let evaluation = lines(&folder, "eval").pop().unwrap();
    assert_eq!(evaluation["loss"], folder.summary()["eval"]["loss"]);
    let events = json!(lines(&folder, "event")).to_string();
    for text in ["lost ps 0", "rolled back from step", "worker 0 leads"] {
        assert!(events.contains(text), "{events}");
    }
    assert!(folder.path("model/report.html").exists());
}

#[test]
#[ignore = "needs Python"]
fn tensorboard_reads_the_same_curves_after_failures() {
    let folder = Folder::new();
    train_through_failures(&folder);
    let mut inspect = folder.gradwell("inspect --model_dir model --tensor a");
    folder.write("a.json", inspect.exits(0).stdout());
    python(&folder, "check_events.py", "model a.json").exits(0);
}

#[test]
#[ignore = "needs Python"]
fn every_role_serves_metrics_and_health_and_status_needs_the_secret() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("coordinator", 1), ("ps", 1), ("worker", 1)]);
    let (mut processes, mut words) = (Vec::new(), String::new());
    for role in cluster.hosts.keys() {
        let mut command = cluster.node(role, 0, ENDLESS);
        let mut process = command.env("GRADWELL_TOKEN", SECRET).start();
        let metrics = url(&mut process, "metrics at");
        words += &format!(" {role},{},{metrics}", cluster.address(role, 0));
        processes.push(process);
    }
    processes[0].wait_for_step(100);
    let mut check = python(&folder, "check_endpoints.py", &words);
    check.env("GRADWELL_TOKEN", SECRET).exits(0);

    let mut status = folder.gradwell(&format!("status {}", cluster.address("ps", 0)));
    status.exits(2).said("wants the job's secret");
    let table = status.env("GRADWELL_TOKEN", SECRET).exits(0).stdout();
    assert!(table.contains("coordinator 0 (leads)"), "{table}");
}

#[test]
#[ignore = "needs Python"]
fn a_generated_client_pulls_variables_and_rows_through_any_process() {
    let folder = Folder::new();
    let rows: String = (0..200).map(|id| format!("{id},{}\n", id % 2)).collect();
    folder.write("rows.csv", format!("id,y\n{rows}"));
    // Each shard has more of the kernel than one reply holds.
    let job = json!({
        "data": {"train": "rows.csv", "label": {"column": "y", "type": "number"}},
        "features": [{"name": "id", "type": "identity"}],
        "model": {"layers": [
            {"name": "rows", "type": "embedding", "inputs": ["id"], "dim": 1024},
            {"name": "wide", "type": "dense", "units": 700},
            {"name": "out", "type": "dense", "units": 1},
        ]},
        "train": {"epochs": 1_000_000},
    });
    folder.write("job.json", job.to_string());
    let cluster = Cluster::new(&folder, &[("coordinator", 1), ("ps", 2), ("worker", 1)]);
    let start = |role, index| {
        let mut command = cluster.node(role, index, "--config job.json --model_dir model");
        command.env("GRADWELL_TOKEN", SECRET).start()
    };
    let (mut leader, _ps) = (start("coordinator", 0), [start("ps", 0), start("ps", 1)]);
    let mut worker = start("worker", 0);
    leader.wait_for_step(20);
    worker.signal(libc::SIGTERM);
    worker.exits(143);
    leader.wait_for("saved checkpoint");
    let addresses = [cluster.address("coordinator", 0), cluster.address("ps", 1)].join(" ");
    let words = format!("{} {addresses}", env!("CARGO_BIN_EXE_gradwell"));
    let mut check = python(&folder, "check_pull.py", &words);
    check.env("GRADWELL_TOKEN", SECRET).exits(0);
}
