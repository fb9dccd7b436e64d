//! `launch` as a parent: logs, signals, restarts, and no process left behind.

use libc::{SIGINT, SIGKILL};

use crate::harness::*;

fn endless(folder: &Folder, more: &str) -> Process {
    let flags = folder.counting_job(200);
    let mut launch = folder.gradwell(&format!("launch {flags} {more}"));
    launch
        .set("train.epochs=100000 train.step_delay_ms=5")
        .start()
}

/// Of the children with this in their name, in the order of their starts.
fn pids(launch: &Process, name: &str) -> Vec<i32> {
    let log = launch.log();
    let starts = log
        .lines()
        .filter(|line| line.contains(&format!("started {name}")));
    starts
        .map(|line| number_after(line, "pid ").unwrap() as i32)
        .collect()
}

#[test]
fn ctrl_c_checkpoints_and_leaves_no_process() {
    let folder = Folder::new();
    let mut launch = endless(&folder, "");
    let seen = launch.wait_for_step(20);
    launch.signal(SIGINT);
    launch.exits(143);
    let children = pids(&launch, "");
    assert_eq!(children.len(), 3);
    assert!(!children.iter().any(|&pid| send_signal(pid, 0)));
    for name in ["ps 0", "worker 0", "worker 1"] {
        let log = launch.log();
        let line = log
            .lines()
            .find(|line| line.contains(&format!("this is {name}")));
        assert!(line.unwrap().trim_start_matches('[').starts_with(name));
    }
    let stopped = folder.summary()["global_step"].as_u64().unwrap();
    assert!(stopped >= seen);
    let line = endless(&folder, "").wait_for("resuming from");
    assert_eq!(number_after(&line, "step "), Some(stopped));
}

#[test]
#[cfg(target_os = "linux")]
fn the_children_die_with_launch() {
    let folder = Folder::new();
    let mut launch = endless(&folder, "");
    launch.wait_for_step(1);
    // The children share its stdout, so this also waits until all of them are gone.
    launch.kill();
}

#[test]
fn a_killed_child_is_restarted_a_bounded_number_of_times() {
    let folder = Folder::new();
    let mut launch = endless(&folder, "--max_restarts 1");
    launch.wait_for_step(1);
    assert!(send_signal(pids(&launch, "ps 0")[0], SIGKILL));
    launch.wait_for("restarting it (1 of 1)");
    launch.wait_for("hosting shard 0");
    launch.wait_for_step(1);
    assert!(send_signal(pids(&launch, "ps 0")[1], SIGKILL));
    launch.exits(138).said("--max_restarts");
}

#[test]
fn the_job_goes_on_without_a_worker_that_fails() {
    let folder = Folder::new();
    let mut launch = endless(&folder, "");
    launch.wait_for("workers: 2");
    folder.write("rows.csv", "id,target\n1,1\n");
    assert!(send_signal(pids(&launch, "worker 1")[0], SIGKILL));
    launch.wait_for("worker 1 exited with code 2, and is not restarted");
    let step = launch.wait_for_step(1);
    launch.wait_for_step(step + 50);
    launch.signal(SIGINT);
    launch.exits(143).never_said("the job is over");
}

#[test]
fn an_evaluator_scores_the_last_checkpoint_and_its_death_costs_nothing() {
    let folder = Folder::new();
    let flags = format!("launch --evaluator {}", folder.counting_job(200));
    folder
        .gradwell(&flags)
        .exits(2)
        .said("no rows for --evaluator");

    let flags = flags + " --set data.eval=rows.csv";
    let scores = folder.gradwell(&flags).exits(0).stdout();
    let last = r#""global_step":600,"#;
    let is_score = |line: &str| line.contains(last) && !line.contains("stop_reason");
    assert!(scores.lines().any(is_score), "{scores}");

    let mut launch = folder.gradwell(&(flags + " --max_restarts 0"));
    let mut launch = launch.set("train.epochs=5 train.step_delay_ms=5").start();
    launch.wait_for("this is evaluator");
    assert!(send_signal(pids(&launch, "evaluator")[0], SIGKILL));
    launch.exits(0).said("going on without it");
    folder.assert_each_row_counted(5);
}

#[test]
fn a_cluster_in_which_nobody_trains_is_refused() {
    let folder = Folder::new();
    for roles in ["", "--chief --set train.chief_works=false"] {
        let words = format!("launch --workers 0 --config configs/toy.json {roles}");
        folder.gradwell(&words).exits(2).said("nobody would train");
    }
}
