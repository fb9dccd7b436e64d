//! What a start finds: a leader that is gone, a rival, a damaged model, or what a killed job left.

use std::fs;

use libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::*;

const LED_BY_CHIEF: &[(&str, usize)] = &[("chief", 1), ("ps", 2), ("worker", 1)];
const CHIEF: &str = "chief 0";
const WORKER: &str = "worker 0";

#[test]
fn a_worker_begins_the_job_of_a_leader_that_died_before_its_claim() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, LED_BY_CHIEF, "timeouts.peer_secs=12");
    // Without ps 1 there can be no claim.
    for name in ["ps 0", WORKER, CHIEF] {
        job.start(name);
    }
    job[CHIEF].wait_for("worker 0 at");
    job[CHIEF].wait_for("waiting for");
    job.kill(CHIEF);
    job.start("ps 1");
    job.trains(WORKER, 1);
    job.start(CHIEF);
    job.trains(WORKER, 2);
    job.audit(0);
}

#[test]
fn a_worker_resumes_the_job_after_all_but_the_leader_were_restarted() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Sync, LED_BY_CHIEF, "");
    job.start_all();
    let step = job.stop();
    // None of them has a job file.
    let flags = "--model_dir model --set timeouts.peer_secs=10";
    for (role, index) in [("ps", 0), ("ps", 1), ("worker", 0)] {
        let mut command = job.cluster.node(role, index, flags);
        job.start_as(&format!("{role} {index}"), &mut command);
    }
    job[WORKER].wait_for(&format!("at step {step}"));
    job.trains(WORKER, 1);
    job.audit(0);
}

#[test]
fn a_worker_saves_the_job_if_the_leader_is_killed_while_all_stop() {
    in_both_modes(LED_BY_CHIEF, "", |job| {
        let seen = job.trains(CHIEF, 2);
        job[CHIEF].signal(SIGSTOP);
        for name in ["ps 0", "ps 1", WORKER] {
            job[name].signal(SIGTERM);
            job[name].wait_for("asked to stop");
        }
        job.take(CHIEF).signal(SIGKILL);
        job.all_exit(143);
        assert!(job.folder.summary()["global_step"].as_u64() >= Some(seen));
        job.start_all();
        job[CHIEF].said("resuming from checkpoint");
        job.audit(0);
    });
}

#[test]
fn a_leader_that_wakes_after_the_end_exits_0() {
    let folder = Folder::new();
    let flags = folder.counting_job(100) + " --set train.step_delay_ms=10";
    let flags = flags + " --set timeouts.silence_secs=1.5";
    let cluster = Cluster::new(&folder, LED_BY_CHIEF);
    let mut chief = cluster.node("chief", 0, &flags).start();
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", ""));
    chief.wait_for("workers: 2");
    chief.signal(SIGSTOP);
    all_exit(0, ps.iter_mut().chain(&mut workers));
    let before = folder.files("model");
    chief.signal(SIGCONT);
    chief.exits(0).said("the job has finished");
    assert_eq!(folder.files("model/checkpoints").len(), 3);
    let summary = folder.path("model/summary.json");
    assert_eq!(folder.files("model")[&summary], before[&summary]);
    folder.assert_each_row_counted(3);
}

#[test]
fn a_leader_restarted_with_fewer_steps_than_the_live_shards_hold_is_refused() {
    in_both_modes(&[("chief", 1), ("ps", 2)], "", |job| {
        let seen = job.trains(CHIEF, 1);
        job.kill(CHIEF);
        let stored = job.folder.read_json("model/job.json");
        let mut shorter = job.command(CHIEF);
        let refused = shorter.set("train.max_steps=5").exits(2);
        refused.said("would now end at step 5");
        assert_eq!(job.folder.read_json("model/job.json"), stored);
        job.start(CHIEF).wait_for("carrying on from the live");
        assert!(job[CHIEF].wait_for_step(0) >= seen);
        job.audit(0);
    });
}

#[test]
#[ignore = "needs user namespaces and unshare"]
fn a_cluster_with_the_same_addresses_on_another_network_is_refused() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, &[("ps", 1), ("worker", 1)], "");
    job.start_all();
    let words = |name| {
        let command = job.command(name);
        let words = command.get_args().map(|word| word.to_str().unwrap());
        format!("{BINARY} {}", Vec::from_iter(words).join(" "))
    };
    let (ps, worker) = (words("ps 0"), words(WORKER));
    let script = format!("ip link set lo up; {ps} & {worker}; code=$?; wait; exit $code");
    let mut twin = folder.command("unshare", "--map-root-user --net sh -c");
    twin.arg(script).exits(2).said("in use by another job");
    assert!(!folder.path("model/leaders/000002.json").exists());
    job.trains(WORKER, 1);
    job.audit(0);
}

#[test]
fn a_finished_jobs_damaged_model_is_refused_by_readers_and_trained_again() {
    let folder = Folder::new();
    let flags = folder.counting_job(20) + " --set checkpoint.every_steps=25";
    folder.gradwell(&flags).exits(0);
    for file in ["shard-000-part-0000.safetensors", "manifest.json"] {
        let file = folder.checkpoints().pop().unwrap().join(file);
        let mut bytes = fs::read(&file).unwrap();
        *bytes.iter_mut().nth_back(4).unwrap() ^= 1;
        fs::write(file, bytes).unwrap();
        for reader in [
            "predict --model_dir model rows.csv".to_owned(),
            "eval --model_dir model rows.csv".to_owned(),
            "inspect --model_dir model".to_owned(),
            "export --model_dir model --format onnx --output model.onnx".to_owned(),
            format!("{flags} --model_dir warm --set warm_start.from=model"),
        ] {
            let refused = folder.gradwell(&reader).exits(2);
            refused.said("the checkpoint of step 60, is damaged");
        }
        let status = folder.gradwell("status --model_dir model").exits(0);
        assert!(status.stdout().contains("model: damaged"));
        let repaired = folder.gradwell(&format!("launch {flags}")).exits(0);
        repaired.said("at step 50\n");
        folder.assert_each_row_counted(3);
    }
}

#[test]
fn a_start_that_saved_no_step_gives_way_to_another_job_and_other_data() {
    let folder = Folder::new();
    let flags = folder.learning_job(40);
    let mut diverging = folder.gradwell(&flags);
    diverging.set("optimizer.type=sgd optimizer.learning_rate=1e30");
    diverging.exits(1);
    assert!(folder.path("model/job.json").exists());
    let mut mistyped = folder.gradwell(&flags);
    mistyped.set("warm_start.from=nope").exits(2).said("nope");
    let mut slow = folder.gradwell(&folder.counting_job(10));
    let mut slow = slow.set("train.step_delay_ms=60000").start();
    slow.wait_for("hosting shard");
    slow.signal(SIGTERM);
    slow.exits(143);
    assert_eq!(folder.checkpoints().len(), 1);

    let flags = folder.counting_job(30);
    folder.gradwell(&format!("check {flags}")).exits(0);
    folder.gradwell(&flags).exits(0).said("begins anew");
    folder.assert_each_row_counted(3);
    assert_eq!(folder.checkpoints().len(), 1);
    let curves = fs::read_to_string(folder.path("model/metrics.jsonl")).unwrap();
    assert!(!curves.contains("failed"), "{curves}");
    folder.gradwell(&folder.learning_job(40)).exits(2);
}

#[test]
fn the_live_shards_of_a_replaced_job_are_not_carried_on() {
    const TOY: &str = "--config configs/toy.json --set log.every_secs=0.05 --set train.mode=sync \
                       --set train.batches_per_step=1 --set train.max_steps=300 --model_dir";
    const SLOW: &str = "train.step_delay_ms=20";
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut ps = cluster.node("ps", 0, "").start();
    let mut earlier = cluster.node("worker", 0, &format!("{TOY} model"));
    let mut earlier = earlier.set(SLOW).set("seed=5").start();
    earlier.wait_for_step(5);
    earlier.kill();

    let mut later = folder.gradwell(&format!("{TOY} model")).set(SLOW).start();
    later.wait_for_step(5);
    later.signal(SIGTERM);
    later.exits(143).said("begins anew");
    let mut resumed = cluster.node("worker", 0, "--model_dir model");
    let resumed = resumed.set("train.step_delay_ms=0").exits(0);
    resumed.never_said("carrying on");
    ps.exits(0);
    folder.gradwell(&format!("{TOY} other")).exits(0);
    let undisturbed = folder.read_json("other/summary.json");
    assert_eq!(
        folder.summary()["weights_sha256"],
        undisturbed["weights_sha256"]
    );
}

#[test]
fn the_best_checkpoint_is_kept_even_if_nothing_names_it() {
    let folder = Folder::new();
    let train = |sets: &str| {
        let mut toy = folder.gradwell("--config configs/toy.json --model_dir model");
        let best = "evaluate.keep_best=true evaluate.every_steps=10 checkpoint.every_steps=10";
        toy.set(best).set(sets).exits(0);
    };
    train("train.max_steps=20");
    train("train.max_steps=80 optimizer.learning_rate=1.1");
    fs::remove_file(folder.path("model/best.json")).unwrap();
    train("train.max_steps=90 optimizer.learning_rate=1.1");
    assert_eq!(folder.summary()["best_step"], 20);
}

#[test]
fn what_a_killed_job_left_is_deleted_before_the_next_checkpoint_is_written() {
    let folder = Folder::new();
    let flags = folder.counting_job(20) + " --set checkpoint.every_steps=20";
    folder.gradwell(&flags).exits(0);
    let left = [
        ".partial-a",
        "leaders/.partial-b",
        "checkpoints/000001-000009/.partial-c",
        "checkpoints/000001-000009/shard-000-part-0000.safetensors",
    ];
    for name in left {
        folder.write(&format!("model/{name}"), "half");
    }
    // This part cannot be written, so no later commit can be what deleted them.
    let blocked = "model/checkpoints/000002-000002/shard-000-part-0000.safetensors";
    fs::create_dir_all(folder.path(blocked)).unwrap();
    let last = folder.checkpoints().pop().unwrap();
    let mut resumed = folder.gradwell(&flags);
    resumed.set("train.epochs=4 checkpoint.keep=1").exits(1);
    for name in left {
        assert!(!folder.path("model").join(name).exists(), "{name}");
    }
    assert_eq!(folder.checkpoints(), [last]);
}
