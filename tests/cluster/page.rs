//! What the page, `report.html` and `status --model_dir` say of a job, above all of its end.
//!
//! The ignored tests have the page open in Chromium, through `tests/python/check_page.py`.

use serde_json::{Value, json};

use crate::harness::*;
use crate::monitoring::{python, url};

const JOB: &str = "--config job.json --model_dir model";
const TOY: &str =
    "--config configs/toy.json --model_dir model --set log.watch_every_steps=100000000";
const DIVERGING: &str = "--set optimizer.learning_rate=1.5 --set train.step_delay_ms=20";

fn browser(folder: &Folder, words: &str) -> Process {
    python(folder, "check_page.py", words).start()
}

/// The evaluation's labels are the wrong way round, so the first evaluation is the best.
fn write_job(folder: &Folder, column: &str, more: Value) {
    for (name, flip) in [("rows.csv", 0), ("wrong.csv", 1)] {
        let rows = (0..400).map(|x| format!("{x},{}\n", (x / 200) ^ flip));
        folder.write(name, format!("{column},y\n{}", rows.collect::<String>()));
    }
    let groups = json!([{"variables": "bias", "learning_rate": 0.5}]);
    let mut job = json!({
        "data": {"train": "rows.csv", "eval": "wrong.csv", "label": {"column": "y", "type": "class"}},
        "features": [{"name": column, "type": "numeric"}],
        "model": {"preset": "linear"},
        "optimizer": {"type": "sgd", "learning_rate": 0.01, "groups": groups},
        "train": {"epochs": 100_000, "batch_size": 4, "step_delay_ms": 10},
    });
    job.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    folder.write("job.json", job.to_string());
}

fn keeps_best() -> Value {
    json!({"evaluate": {"every_steps": 20, "keep_best": true, "early_stopping": {"patience": 3}}})
}

fn status(folder: &Folder) -> Value {
    folder
        .gradwell("status --model_dir model --json")
        .exits(0)
        .json()
}

fn report(folder: &Folder) -> Value {
    let html = std::fs::read_to_string(folder.path("model/report.html")).unwrap();
    let data = html.rsplit_once("<script>start(").unwrap().1;
    serde_json::from_str(data.rsplit_once(");").unwrap().0).unwrap()
}

#[test]
fn a_model_dir_tells_whether_its_job_runs_and_how_it_ended() {
    let folder = Folder::new();
    let mut ask = folder.gradwell("status --model_dir model");
    ask.exits(2).said("has no job.json");
    write_job(&folder, "x", json!({"checkpoint": {"every_steps": 10}}));
    let mut job = folder.gradwell(JOB).start();
    job.wait_for("saved checkpoint");
    assert_eq!(status(&folder)["state"], "running");
    job.kill();
    let killed = status(&folder);
    assert_eq!(killed["state"], "interrupted");
    assert!(killed["step"].as_u64() >= Some(10) && killed["step"] == killed["model"]["step"]);

    let mut job = folder
        .gradwell(&format!("launch --workers 2 {JOB}"))
        .start();
    job.wait_for("saved checkpoint");
    job.signal(libc::SIGTERM);
    job.exits(143);
    assert_eq!(status(&folder)["state"], "stopped");
    assert_eq!(status(&folder)["step"], folder.summary()["global_step"]);
    assert_eq!(report(&folder)["job"]["phase"], "stopped");
}

#[test]
fn the_result_is_that_of_the_kept_model() {
    let folder = Folder::new();
    write_job(&folder, "x", keeps_best());
    let summary = folder.gradwell(JOB).exits(0).json();
    let (status, report) = (status(&folder), report(&folder));
    for shown in [&status, &report["job"]] {
        assert_eq!(shown["evaluation"]["step"], summary["best_step"]);
        assert_eq!(
            shown["evaluation"]["metrics"]["loss"],
            summary["eval"]["loss"]
        );
    }
    let text = folder
        .gradwell("status --model_dir model")
        .exits(0)
        .stdout();
    for words in [
        "finished: its evaluations no longer improved",
        &format!(
            "evaluation at step {}, the best: rows 400, loss",
            summary["best_step"]
        ),
        concat!("trained by gradwell ", env!("CARGO_PKG_VERSION"), "+"),
        "report.html",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_job_that_fails_keeps_its_best_model() {
    let folder = Folder::new();
    // It diverges between its first evaluation and its second checkpoint.
    let sets = "optimizer.learning_rate=3 evaluate.every_steps=15 evaluate.keep_best=true";
    let summary = folder.gradwell(TOY).set(sets).exits(1).json();
    assert_eq!(summary["best_step"], 15);
    assert_eq!(folder.read_json("model/best.json")["sequence"], 2);
    assert_eq!(report(&folder)["job"]["evaluation"]["step"], 15);
}

#[test]
fn several_workers_that_meet_a_nan_leave_a_summary_and_a_report() {
    let folder = Folder::new();
    let launch = format!("launch --workers 3 {TOY} {DIVERGING} --set train.mode=sync");
    folder.gradwell(&launch).exits(1);
    let reason = &folder.summary()["stop_reason"];
    assert_eq!(&report(&folder)["job"]["reason"], reason);
    assert_eq!(&status(&folder)["reason"], reason);
    assert_eq!(status(&folder)["state"], "failed");
}

#[test]
#[ignore = "needs Python and Chromium"]
fn a_browser_reads_the_plots_and_sees_the_job_stop() {
    let folder = Folder::new();
    let column = "</script><script>window.ran=1</script><script>";
    write_job(&folder, column, json!({"checkpoint": {"every_secs": 1}}));
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 2)]);
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", JOB));
    let _evaluator = folder
        .gradwell("--job_name evaluator --model_dir model")
        .start();
    let page = url(&mut workers[0], "live page at");
    let mut browser = browser(&folder, &format!("training {page} {column}"));
    browser.wait_for("the plots work");
    workers[1].kill();
    browser.wait_for("the page works");
    ps[0].signal(libc::SIGTERM);
    workers[0].signal(libc::SIGTERM);
    browser.exits(0);
    assert!(status(&folder)["evaluator"]["metrics"]["loss"].is_number());
}

#[test]
#[ignore = "needs Python and Chromium"]
fn a_browser_follows_a_leader_that_is_stopped_or_killed() {
    let folder = Folder::new();
    write_job(&folder, "x", json!({}));
    let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 1), ("worker", 1)]);
    let (mut ps, mut worker) = (cluster.start("ps", ""), cluster.start("worker", ""));
    let mut chief = cluster.node("chief", 0, JOB).start();
    let mut browser = browser(
        &folder,
        &format!("leaders {}", url(&mut chief, "live page at")),
    );
    browser.wait_for("the page is open");
    chief.signal(libc::SIGTERM);
    chief.exits(143);
    browser.wait_for("the page follows worker 0");
    worker[0].kill();
    browser.wait_for("the page waits");
    // Its page has a new port, of which only the ps can tell.
    chief = cluster.node("chief", 0, JOB).start();
    browser.wait_for("the page follows chief 0");
    chief.kill();
    ps[0].kill();
    browser.exits(0);
}

#[test]
#[ignore = "needs Python and Chromium"]
fn a_browser_shows_a_backup_and_only_the_ps_as_lost() {
    let folder = Folder::new();
    write_job(&folder, "x", json!({}));
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 2)]);
    let job = format!("{JOB} --set train.batches_per_step=1");
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", &job));
    let page = url(&mut workers[0], "live page at");
    let mut browser = browser(&folder, &format!("members {page}"));
    browser.wait_for("the page is open");
    ps[0].kill();
    browser.wait_for("the page waits");
    let _back = cluster.start("ps", "");
    browser.exits(0);
}

/// The worker comes only once the page is open, so the job cannot end too soon.
fn watch_to_the_end(folder: &Folder, scene: &str, job: &str, code: i32) {
    let cluster = Cluster::new(folder, &[("coordinator", 1), ("ps", 1), ("worker", 1)]);
    let (_ps, mut leader) = (cluster.start("ps", ""), cluster.start("coordinator", job));
    let metrics = url(&mut leader[0], "metrics at");
    let mut browser = browser(
        folder,
        &format!("{scene} {}", metrics.trim_end_matches("metrics")),
    );
    browser.wait_for("the page is open");
    let _worker = cluster.start("worker", "");
    leader[0].exits(code);
    browser.exits(0);
}

#[test]
#[ignore = "needs Python and Chromium"]
fn a_browser_sees_the_job_finish_with_its_kept_model() {
    let folder = Folder::new();
    write_job(&folder, "x", keeps_best());
    watch_to_the_end(&folder, "finishing", JOB, 0);
}

#[test]
#[ignore = "needs Python and Chromium"]
fn a_browser_sees_the_job_fail() {
    watch_to_the_end(
        &Folder::new(),
        "diverging",
        &format!("{TOY} {DIVERGING}"),
        1,
    );
}

#[test]
#[ignore = "needs Python and Chromium"]
fn the_first_steps_do_not_flatten_the_loss() {
    let folder = Folder::new();
    let sets = "optimizer.learning_rate=0.03 train.max_steps=600 train.step_delay_ms=4";
    folder.gradwell(TOY).set(sets).exits(0);
    browser(&folder, "converging report").exits(0);
}
