//! Jobs that are started again with other keys.

use crate::harness::*;

const TOY: &str = "--config configs/toy.json --model_dir model --set log.every_secs=0.05";

/// Leaves an unfinished job in `model`, with a checkpoint after step 30 or later.
fn stop_midway(folder: &Folder) {
    let mut job = folder.gradwell(TOY).set("train.step_delay_ms=10").start();
    job.wait_for_step(30);
    job.signal(libc::SIGTERM);
    job.exits(143);
}

#[test]
fn a_plan_that_ends_before_the_checkpoint_is_refused() {
    let folder = Folder::new();
    stop_midway(&folder);
    folder
        .gradwell(TOY)
        .set("train.max_steps=20")
        .exits(2)
        .said("would now end at step 20");
    assert_eq!(folder.summary()["status"], "stopped");
}

#[test]
fn a_resumed_job_lists_each_change_that_affects_the_model() {
    let folder = Folder::new();
    stop_midway(&folder);
    let sets = "optimizer.learning_rate=0.1 train.precision=bf16 checkpoint.keep=2";
    let log = folder.gradwell(TOY).set(sets).exits(0).log();
    assert_eq!(log.matches("from here on").count(), 2, "{log}");
    for change in [
        "optimizer.learning_rate was 0.0001, and is 0.1",
        r#"train.precision was "f32", and is "bf16""#,
    ] {
        assert!(log.contains(change), "{log}");
    }
}

#[test]
fn a_coordinator_refuses_a_wrong_layer_to_watch_before_any_worker_sees_it() {
    let folder = Folder::new();
    stop_midway(&folder);
    let cluster = Cluster::new(&folder, &[("ps", 1), ("coordinator", 1), ("worker", 1)]);
    let _ps = cluster.start("ps", "");
    cluster
        .node("coordinator", 0, TOY)
        .set(r#"model.watch=["outptu"]"#)
        .exits(2)
        .said("model.watch");
}

#[test]
fn a_key_that_the_stored_mode_rules_out_is_refused() {
    let folder = Folder::new();
    stop_midway(&folder);
    folder
        .gradwell(TOY)
        .set("train.max_staleness=2")
        .exits(2)
        .said("train.max_staleness");
    folder
        .gradwell("--model_dir model --set train.step_delay_ms=0")
        .exits(0);
}

#[test]
fn a_finished_job_does_not_pass_over_other_settings() {
    let folder = Folder::new();
    let job = folder.learning_job(40) + " --set train.epochs=2";
    folder.gradwell(&job).exits(0);
    let before = folder.files("model");
    for (set, key) in [
        (
            "optimizer.learning_rate=0.5",
            "optimizer.learning_rate is 0.5 here but 0.001 there",
        ),
        ("optimizer.schedule.type=cosine", "optimizer.schedule"),
        ("optimizer.clip_norm=1", "optimizer.clip_norm"),
        ("train.epochs=1", "train.epochs is 1 here but 2 there"),
        ("tables.admit_after=3", "tables.admit_after"),
        ("warm_start.from=other", "warm_start"),
    ] {
        for command in ["", "check", "launch --ps 1 --workers 1"] {
            let mut run = folder.gradwell(&format!("{command} {job}"));
            run.set(set).exits(2).said("already finished").said(key);
        }
    }
    let mut run = folder.gradwell(&job);
    run.set("checkpoint.keep=1")
        .exits(0)
        .said("checkpoint.keep is 1 here");
    let check = folder.gradwell(&format!("check {job}")).exits(0).stdout();
    assert!(check.contains("which has finished"), "{check}");
    assert_eq!(folder.files("model"), before);

    let longer = "train.epochs=3 optimizer.learning_rate=0.5";
    folder.gradwell(&job).set(longer).exits(0);
    assert_eq!(folder.summary()["global_step"], 30);
    folder.write("rows.csv", "x,user,label\n1,u1,0\n2,u2,1\n");
    let mut check = folder.gradwell(&format!("check {job}"));
    check.set(longer).exits(2).said("other data");
}

#[test]
fn a_new_learning_rate_reaches_shards_that_stayed_alive() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 1)]);
    let mut ps = cluster.start("ps", "");
    let mut leader = cluster
        .node("worker", 0, TOY)
        .set("train.step_delay_ms=20")
        .start();
    leader.wait_for_step(5);
    leader.kill();
    cluster
        .node("worker", 0, TOY)
        .set("optimizer.learning_rate=0.1")
        .exits(0)
        .said("live shards");
    all_exit(0, &mut ps);
    let summary = folder.summary();
    assert!(
        summary["eval"]["rmse"].as_f64().unwrap() < 0.01,
        "{summary}"
    );
    assert_eq!(
        (&summary["global_step"], &summary["recoveries"]),
        (&1000.into(), &0.into())
    );
}

#[test]
fn a_ps_that_is_told_of_more_steps_does_not_take_the_job_for_finished() {
    let folder = Folder::new();
    folder.gradwell(TOY).exits(0);
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut ps = cluster
        .node("ps", 0, "--model_dir model")
        .set("train.max_steps=2000")
        .start();
    let has_outwaited_grace =
        |line: &str| number_after(&line[line.rfind(": ")?..], ": ").filter(|secs| *secs > 8);
    ps.wait_until("a long wait", has_outwaited_grace);
    cluster
        .node("worker", 0, TOY)
        .set("train.max_steps=2000")
        .exits(0);
    ps.exits(0);
    assert_eq!(folder.summary()["global_step"], 2000);
}
