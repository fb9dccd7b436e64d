//! Workers, their Python children, ps and leaders die or hang.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{SIGKILL, SIGTERM};

use super::*;

const ROWS: u64 = 200;

fn noisy_job(folder: &Folder, sections: Value) -> String {
    let mut job = json!({
        "train": {"batch_size": 5, "batches_per_step": 4, "epochs": 100_000},
        "checkpoint": {"every_steps": 50},
        "log": {"every_secs": 0.05},
    });
    for (key, section) in sections.as_object().unwrap() {
        job[key] = section.clone();
    }
    write_job(folder, &model_file("noisy"), job)
}

pub fn child_of(worker: &Process) -> i32 {
    let log = worker.log();
    let mut pids = log
        .lines()
        .filter_map(|line| number_after(line, "started Python, pid "));
    pids.next_back().unwrap() as i32
}

fn trains_on(leader: &mut Process, workers: usize) {
    leader.skip_log();
    let line = leader.wait_for(&format!("workers: {workers}"));
    leader.wait_for_step(number_after(&line, "step ").unwrap() + 20);
}

/// Kills a worker, a Python child, a ps and the leader of 2 ps and 3 workers, then stops the job.
/// Returns the step at which it stopped.
fn disturb(folder: &Folder, flags: &str) -> u64 {
    let cluster = Cluster::new(folder, &[("ps", 2), ("worker", 3)]);
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", flags));
    trains_on(&mut workers[0], 3);
    workers[1].kill();
    workers[0].wait_for("lost worker 1");
    trains_on(&mut workers[0], 2);
    assert!(send_signal(child_of(&workers[2]), SIGKILL));
    workers[2].wait_for("starting it again");
    workers[2].wait_for("started Python");
    ps[1].kill();
    ps[1] = cluster.node("ps", 1, "").start();
    workers[0].wait_for("rolling back to");
    trains_on(&mut workers[0], 2);
    workers[0].kill();
    workers[2].wait_for("carrying on from the live shards");
    workers[1] = cluster.node("worker", 1, flags).start();
    trains_on(&mut workers[2], 2);
    for process in ps.iter_mut().chain(&mut workers[1..]) {
        process.signal(SIGTERM);
    }
    all_exit(143, ps.iter_mut().chain(&mut workers[1..]));
    folder.summary()["global_step"].as_u64().unwrap()
}

#[test]
#[ignore = "needs PyTorch"]
fn sync_training_gives_the_bits_of_one_process_through_kills() {
    let folder = Folder::new();
    let flags = noisy_job(&folder, json!({})) + " --set train.step_delay_ms=5";
    let end = format!(
        "train.max_steps={} train.step_delay_ms=0",
        disturb(&folder, &flags) + 5
    );
    let resumed = folder.gradwell(&flags).set(&end).exits(0).json();
    let mut alone = folder.gradwell(&format!("{flags} --model_dir alone --set model.loaders=3"));
    assert_eq!(
        resumed["weights_sha256"],
        alone.set(&end).exits(0).json()["weights_sha256"]
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn async_training_counts_each_row_once_through_kills() {
    let folder = Folder::new();
    let sections = json!({
        "model": {"args": {"count": true}, "loaders": 2},
        "optimizer": {"type": "sgd", "learning_rate": 1},
        "train": {"batch_size": 7, "mode": "async", "epochs": 100_000, "step_delay_ms": 5},
    });
    let flags = noisy_job(&folder, sections);
    let epochs = disturb(&folder, &flags) / ROWS.div_ceil(7) + 3;
    folder
        .gradwell(&flags)
        .set(&format!("train.epochs={epochs}"))
        .exits(0);
    let visits = folder
        .gradwell("inspect --model_dir model --tensor visits")
        .exits(0)
        .json();
    assert_eq!(visits["values"], json!(vec![epochs as f64; ROWS as usize]));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_child_or_loader_that_hangs_or_exits_costs_one_batch() {
    let folder = Folder::new();
    let flags = noisy_job(&folder, json!({"timeouts": {"read_secs": 0.25}}));
    let mut job = folder.gradwell(&flags).start();
    for (order, sign) in [
        ("hang-in-loss", "no answer"),
        ("exit-in-loss", "exit status: 7"),
        ("hang-in-dataset", "no answer"),
        ("spin-in-loss", "no answer"),
    ] {
        trains_on(&mut job, 1);
        folder.write(order, "");
        job.wait_for("python: obeying");
        job.wait_for(sign);
        job.wait_for("started Python");
    }
    trains_on(&mut job, 1);
    job.signal(SIGTERM);
    let stopped = job.exits(143).json();
    let mut alone = folder.gradwell(&format!("{flags} --model_dir alone"));
    let alone = alone
        .set(&format!("train.max_steps={}", stopped["global_step"]))
        .exits(0);
    assert_eq!(stopped["weights_sha256"], alone.json()["weights_sha256"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn no_process_outlives_a_killed_worker_even_in_the_users_code() {
    let folder = Folder::new();
    let mut job = folder.gradwell(&noisy_job(&folder, json!({}))).start();
    job.wait_for_step(1);
    folder.write("spin-in-loss", "");
    job.wait_for("python: obeying");
    let child = child_of(&job);
    let forks = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| {
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let group = stat.rsplit_once(") ")?.1.split(' ').nth(2)?;
            (group == child.to_string()).then(|| entry.file_name().to_str()?.parse::<i32>().ok())?
        });
    // SAFETY: a system call on plain numbers, which gives a new descriptor.
    let handles = Vec::from_iter(forks.map(|pid| unsafe {
        OwnedFd::from_raw_fd(libc::syscall(libc::SYS_pidfd_open, pid, 0) as i32)
    }));
    assert_eq!(handles.len(), 3, "the child, its guard and a loader");
    job.kill();
    for handle in handles {
        let mut ended = libc::pollfd {
            fd: handle.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: it points to one entry.
        assert_eq!(unsafe { libc::poll(&mut ended, 1, 60_000) }, 1);
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn only_workers_need_python_and_all_need_the_same_code() {
    let folder = Folder::new();
    let flags = noisy_job(&folder, json!({}));
    for name in ["bare", "other"] {
        fs::create_dir(folder.path(name)).unwrap();
        fs::copy(folder.path("job.json"), folder.path(name).join("job.json")).unwrap();
    }
    folder.write("other/model.py", model_file("noisy").replace("0.3", "0.4"));
    let cluster = Cluster::new(&folder, &[("coordinator", 1), ("ps", 1), ("worker", 2)]);
    let bare = "--config bare/job.json --model_dir model --python none";
    let (mut leader, mut ps) = (
        cluster.node("coordinator", 0, bare).start(),
        cluster.node("ps", 0, bare).start(),
    );
    let mut worker = cluster.node("worker", 0, &flags).start();
    leader.wait_for_step(1);
    cluster
        .node("worker", 1, "")
        .exits(2)
        .said("give it --config");
    let mut other = cluster.node("worker", 1, &format!("{flags} --config other/job.json"));
    other
        .exits(2)
        .said("model.py or a module that it imports differs from the job's");
    trains_on(&mut leader, 1);
    for process in [&mut leader, &mut ps, &mut worker] {
        process.signal(SIGTERM);
    }
    all_exit(143, [&mut leader, &mut ps, &mut worker]);
    folder
        .gradwell("--model_dir model")
        .exits(2)
        .said("give it --config");
    folder
        .gradwell("predict --model_dir model train")
        .exits(2)
        .said("give it --config");
}
