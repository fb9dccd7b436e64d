//! Processes die, freeze and return. Each test ends with an audit of the weights.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::*;

const LED_BY_CHIEF: &[(&str, usize)] = &[("chief", 1), ("ps", 2), ("worker", 2)];
const COORDINATED: &[(&str, usize)] = &[("coordinator", 1), ("ps", 2), ("worker", 2)];
const CHIEF: &str = "chief 0";
const COORDINATOR: &str = "coordinator 0";
const QUICK_SILENCE: &str = "timeouts.silence_secs=1.5";

#[test]
fn a_worker_dies_and_returns() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        job.kill("worker 1");
        job[CHIEF].wait_for("lost worker 1");
        job.trains(CHIEF, 2);
        job.start_all();
        job.audit(0);
    });
}

#[test]
fn a_frozen_worker_wakes_and_rejoins() {
    in_both_modes(COORDINATED, QUICK_SILENCE, |job| {
        job["worker 0"].signal(SIGSTOP);
        job.trains(COORDINATOR, 1);
        job["worker 0"].signal(SIGCONT);
        job.trains(COORDINATOR, 2);
        job.audit(0);
    });
}

/// Until the returned file is dropped, whoever opens this one blocks, as on a hung network disk.
#[cfg(target_os = "linux")]
fn block_readers(path: &std::path::Path) -> File {
    let file = File::open(path).unwrap();
    // SAFETY: both calls take plain numbers. A blocked reader sends the lease's holder SIGIO.
    unsafe {
        libc::signal(libc::SIGIO, libc::SIG_IGN);
        while libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) != 0 {
            let error = std::io::Error::last_os_error();
            assert_eq!(error.kind(), std::io::ErrorKind::WouldBlock, "{error}");
        }
    }
    file
}

#[test]
#[cfg(target_os = "linux")]
fn a_worker_blocked_on_a_read_hands_its_work_back() {
    in_both_modes(LED_BY_CHIEF, "timeouts.read_secs=0.5", |job| {
        job.kill("worker 0");
        job[CHIEF].wait_for("lost worker 0");
        // Only this worker reads the file again for each task.
        let mut worker = job.command("worker 0");
        worker.env("GRADWELL_CACHE_MB", "0");
        job.start_as("worker 0", &mut worker);
        job.trains(CHIEF, 3);
        let block = block_readers(&job.folder.path("rows.csv"));
        job[CHIEF].wait_for("is stuck reading");
        job.trains(CHIEF, 2);
        drop(block);
        job.trains(CHIEF, 3);
        job.audit(0);
    });
}

#[test]
fn a_step_that_hangs_is_given_to_another_worker() {
    in_both_modes(LED_BY_CHIEF, "timeouts.read_secs=1", |job| {
        job.kill("worker 0");
        job[CHIEF].wait_for("lost worker 0");
        let mut hanging = job.command("worker 0");
        job.start_as("worker 0", hanging.args(["--slowdown", "60000"]));
        job[CHIEF].wait_for("takes unusually long");
        job.trains(CHIEF, 2);
        job.audit(0);
    });
}

#[test]
fn a_worker_loses_its_way_to_one_ps() {
    in_both_modes(COORDINATED, QUICK_SILENCE, |job| {
        let is_open = Arc::new(AtomicBool::new(true));
        let (mut detour, gate) = (job.cluster.clone(), Arc::clone(&is_open));
        let ps = &mut detour.hosts.get_mut("ps").unwrap()[1];
        *ps = relay(ps, move |_| gate.load(Ordering::Relaxed));
        job.kill("worker 1");
        job[COORDINATOR].wait_for("lost worker 1");
        job.start_as("worker 1", &mut detour.node("worker", 1, ""));
        job.trains(COORDINATOR, 2);
        is_open.store(false, Ordering::Relaxed);
        job["worker 1"].wait_for(&format!("waiting for ps 1 at {}", detour.address("ps", 1)));
        job.trains(COORDINATOR, 1);
        is_open.store(true, Ordering::Relaxed);
        job.trains(COORDINATOR, 2);
        job.audit(0);
    });
}

#[test]
fn with_no_worker_left_the_job_checkpoints_and_waits() {
    in_both_modes(&[("coordinator", 1), ("ps", 1), ("worker", 1)], "", |job| {
        job.kill("worker 0");
        job[COORDINATOR].wait_for("saved checkpoint");
        job[COORDINATOR].wait_for("waiting for a worker");
        job.start_all();
        job.audit(0);
    });
}

#[test]
fn a_ps_that_returns_at_once_takes_all_shards_back_to_the_checkpoint() {
    in_both_modes(LED_BY_CHIEF, "checkpoint.every_steps=40", |job| {
        job[CHIEF].wait_for("saved checkpoint");
        for ps in ["ps 1", "ps 0"] {
            job.kill(ps);
            job.start(ps);
            job[CHIEF].wait_for("rolling back to checkpoint");
            job.trains(CHIEF, 3);
        }
        job.audit(2);
    });
}

#[test]
fn a_ps_lost_before_any_checkpoint_starts_training_again() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        job.kill("ps 1");
        let awaited = format!("waiting for ps 1 at {}", job.cluster.address("ps", 1));
        job[CHIEF].wait_for(&awaited);
        job.start("ps 1");
        job[CHIEF].wait_for("no checkpoint to go back to");
        job.trains(CHIEF, 3);
        job.audit(1);
    });
}

#[test]
fn a_frozen_ps_wakes_without_a_rollback() {
    in_both_modes(COORDINATED, QUICK_SILENCE, |job| {
        job["ps 1"].signal(SIGSTOP);
        job[COORDINATOR].wait_for("lost ps 1");
        job["ps 1"].signal(SIGCONT);
        job.trains(COORDINATOR, 2);
        job.audit(0);
    });
}

#[test]
fn a_ps_that_stays_away_is_named_by_everyone() {
    for ps in ["ps 0", "ps 1"] {
        let folder = Folder::new();
        let mut job = Endless::new(&folder, Mode::Async, LED_BY_CHIEF, "timeouts.peer_secs=3");
        job.start_all();
        job.kill(ps);
        for process in job.all_exit(138).values() {
            let log = process.log();
            assert!(log.lines().last().unwrap().contains(&format!("{ps} at ")));
        }
        assert_eq!(folder.summary()["status"], "failed");
    }
}

#[test]
fn without_a_ps_a_lost_worker_is_a_lost_shard() {
    in_both_modes(&[("worker", 3)], "checkpoint.every_steps=40", |job| {
        job["worker 0"].wait_for("saved checkpoint");
        job.kill("worker 2");
        job.start("worker 2");
        job["worker 0"].wait_for("rolling back to checkpoint");
        job.trains("worker 0", 3);
        job.audit(1);
    });
}

#[test]
fn a_restarted_leader_carries_on_from_the_live_shards() {
    in_both_modes(&[("chief", 1), ("ps", 2)], "", |job| {
        let before = job.trains(CHIEF, 1);
        job.kill(CHIEF);
        job.start(CHIEF).wait_for("carrying on from the live");
        assert!(job[CHIEF].wait_for_step(0) >= before);
        job.audit(0);
    });
}

#[test]
fn the_leader_dies_while_it_checkpoints_and_while_it_rolls_back() {
    let shape = &[("chief", 1), ("ps", 2)];
    in_both_modes(shape, "checkpoint.every_secs=0.001", |job| {
        job[CHIEF].wait_for("saved checkpoint");
        job.kill(CHIEF);
        job.start_all();
        job.kill("ps 1");
        job.start("ps 1");
        job[CHIEF].wait_for("rolling back");
        job.kill(CHIEF);
        job.start_all();
        // The second leader rolls back again if the first one's load was cut short.
        job.stop();
        let recoveries = job.folder.summary()["recoveries"].as_u64().unwrap();
        job.start_all();
        job.audit(recoveries);
    });
}

#[test]
fn a_worker_takes_over_and_the_old_leader_wakes_as_a_worker() {
    let sets = format!("{QUICK_SILENCE} checkpoint.every_secs=0.2");
    in_both_modes(&[("chief", 1), ("ps", 2), ("worker", 1)], &sets, |job| {
        job[CHIEF].signal(SIGSTOP);
        job["worker 0"].wait_for("carrying on from the live shards");
        job["worker 0"].wait_for("saved checkpoint");
        job[CHIEF].signal(SIGCONT);
        job[CHIEF].wait_for("not leading");
        job.trains("worker 0", 2);
        job.audit(0);
    });
}

#[test]
fn a_job_finishes_without_its_leader_and_one_worker() {
    for mode in [
        "train.mode=async",
        "train.batches_per_step=1 train.mode=sync",
    ] {
        let folder = Folder::new();
        let flags = folder.counting_job(100);
        let cluster = Cluster::new(&folder, COORDINATED);
        let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", ""));
        let mut coordinator = cluster.node("coordinator", 0, &flags);
        coordinator.set(&format!("{mode} train.step_delay_ms=10"));
        let mut coordinator = coordinator.start();
        coordinator.wait_for_step(1);
        workers.remove(0).kill();
        coordinator.kill();
        all_exit(0, ps.iter_mut().chain(&mut workers));
        folder.assert_each_row_counted(3);
        assert_eq!(folder.summary()["recoveries"], 0);
    }
}

#[test]
fn sigterm_to_the_leading_worker_ends_only_that_worker() {
    in_both_modes(&[("ps", 2), ("worker", 2)], "", |job| {
        job["worker 0"].signal(SIGTERM);
        job.take("worker 0").exits(143);
        job.trains("worker 1", 1);
        assert!(!job.folder.path("model/summary.json").exists());
        job.start("worker 0");
        job.trains("worker 1", 2);
        job.audit(0);
    });
}

#[test]
fn everything_dies_and_the_same_commands_resume() {
    in_both_modes(LED_BY_CHIEF, "checkpoint.every_secs=0.05", |job| {
        job[CHIEF].wait_for("saved checkpoint");
        job.signal_all(SIGSTOP);
        job.signal_all(SIGKILL);
        job.all_exit(128 + SIGKILL);
        let last = job.folder.checkpoints().pop().unwrap();
        job.start_all();
        let name = last.file_name().unwrap().display();
        job[CHIEF].said(&format!("resuming from checkpoint {name}"));
        job.audit(0);
    });
}

#[test]
fn sigterm_to_the_job_saves_every_step() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        let seen = job.trains(CHIEF, 3);
        let stopped = job.stop();
        assert!(stopped >= seen);
        job.start_all();
        job[CHIEF].said(&format!("at step {stopped}\n"));
        job.audit(0);
    });
}

#[test]
fn sigterm_to_a_worker_hands_its_work_back() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        job["worker 0"].signal(SIGTERM);
        job.take("worker 0").exits(143);
        job[CHIEF].wait_for("worker 0 has left");
        job.trains(CHIEF, 2);
        job.audit(0);
    });
}

#[test]
fn sigterm_to_a_ps_checkpoints_first() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        let seen = job.trains(CHIEF, 3);
        job["ps 1"].signal(SIGTERM);
        job.take("ps 1").exits(143);
        let saved = number_after(&job[CHIEF].wait_for("saved checkpoint"), "step ");
        job.start("ps 1");
        let restored = number_after(&job[CHIEF].wait_for("rolling back"), "step ");
        assert!(saved >= Some(seen) && restored == saved);
        job.trains(CHIEF, 3);
        job.audit(1);
    });
}

#[test]
fn a_leader_stopped_after_its_ps_still_names_the_saved_weights() {
    in_both_modes(&[("ps", 1), ("worker", 1)], "", |job| {
        job["ps 0"].signal(SIGTERM);
        job.take("ps 0").exits(143);
        job["worker 0"].wait_for("lost ps 0");
        job.audit(0);
    });
}

#[test]
fn a_job_whose_model_dir_is_taken_away_is_saved_beside_it_and_fails() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, LED_BY_CHIEF, "");
    job.start_all();
    std::fs::rename(folder.path("model"), folder.path("moved")).unwrap();
    job["ps 0"].signal(SIGTERM);
    let log = job.take(CHIEF).exits(1).said("deleted or replaced").log();
    job["worker 0"].exits(1).said("chief 0 ended the job");
    for name in ["worker 0", "worker 1", "ps 0", "ps 1"] {
        job.take(name).wait();
    }
    assert!(!folder.path("model").exists());
    let (_, rest) = log.split_once("is saved in ").unwrap();
    std::fs::rename(rest.split_once(';').unwrap().0, folder.path("model")).unwrap();
    assert!(folder.summary()["global_step"].as_u64() >= Some(10));
    job.start_all();
    job[CHIEF].said("resuming from checkpoint");
    job.audit(0);
}

#[test]
fn workers_join_and_leave() {
    in_both_modes(&[("ps", 2), ("worker", 1)], "", |job| {
        let join = format!("--join {}", job.cluster.address("ps", 0));
        job.start_as("joined", &mut job.folder.gradwell(&join));
        // Kubeflow's dynamic workers are told only of the ps and of themselves.
        let config = serde_json::json!({
            "sparseCluster": {"ps": job.cluster.hosts["ps"], "worker": {"7": free_address()}},
            "task": {"type": "worker", "index": 7},
        });
        let mut dynamic = job.folder.gradwell("");
        job.start_as("dynamic", dynamic.env("TF_CONFIG", config.to_string()));
        job.trains("worker 0", 3);
        job["joined"].signal(SIGTERM);
        job.take("joined").exits(143);
        job.trains("worker 0", 2);
        job.audit(0);
    });
}

#[test]
fn a_job_resumes_on_other_clusters() {
    in_both_modes(&[("ps", 1), ("worker", 2)], "", |job| {
        for shape in [&[("ps", 3), ("worker", 1)][..], &[("worker", 2)]] {
            job.stop();
            job.cluster = Cluster::new(job.folder, shape);
            job.start_all();
        }
        job.audit(0);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn checkpoints_work_when_only_the_leader_sees_model_dir() {
    let (folder, elsewhere) = (Folder::new(), Folder::new());
    let mut job = Endless::new(&folder, Mode::Sync, &[("chief", 1), ("ps", 2)], "");
    // One path that is another folder in each process, as on machines with disks of their own.
    job.flags += " --model_dir /proc/self/cwd/model";
    for _ in 0..2 {
        for index in 0..2 {
            let mut ps = job.cluster.node("ps", index, "");
            job.start_as(&format!("ps {index}"), ps.current_dir(elsewhere.path("")));
        }
        job.start_all();
        job.stop();
    }
    assert!(!elsewhere.path("model").exists());
    job.start_all();
    job.audit(0);
}

#[test]
fn a_slow_step_is_not_a_death() {
    let folder = Folder::new();
    let mut launch = folder.gradwell("launch --config configs/toy.json --model_dir model");
    launch.set("train.max_steps=1 train.step_delay_ms=5000 timeouts.silence_secs=2");
    launch.set("timeouts.read_secs=1");
    launch.exits(0).never_said("lost ").said("unusually long");
}

#[test]
fn a_slow_ps_holds_the_workers_back() {
    let folder = Folder::new();
    let mut job = Endless::new(
        &folder,
        Mode::Async,
        COORDINATED,
        "timeouts.silence_secs=99",
    );
    job.flags += " --log_level debug";
    job.start_all();
    job["ps 1"].signal(SIGSTOP);
    let pushes = |job: &Endless| job["worker 0"].log().matches("pushing step").count();
    let before = pushes(&job);
    job[COORDINATOR].skip_log();
    job[COORDINATOR].wait_for("waiting for a step by worker");
    // One push may be under way, and its line and the one before may not have been read yet.
    assert!(pushes(&job) <= before + 3);
    job["ps 1"].signal(SIGCONT);
    job.trains(COORDINATOR, 2);
    job.audit(0);
}
