//! The server beside a job that saves, prunes, is damaged or is replaced.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, thread};

use parking_lot::Mutex;

use super::*;
use crate::harness::store::{Fault, Store};

#[test]
fn no_request_is_lost_or_mixed_while_a_job_saves_and_prunes() {
    let folder = Folder::new();
    let mut server = Server::start(&mut serve(&folder, MODEL));
    server.process.wait_for("waiting for a checkpoint in");
    server.get("/health").is_error(503, "no model yet");
    (server.predict(json!([0]))).is_error(503, "waiting for a checkpoint");
    let sets =
        "train.epochs=1000000 train.step_delay_ms=5 checkpoint.every_steps=2 checkpoint.keep=1";
    let mut job = folder.gradwell(&step_counter(&folder)).set(sets).start();
    server.next_step();
    assert_eq!(server.get("/health").status, 200);
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let callers = [(); 3].map(|()| {
            let mut client = server.connect();
            scope.spawn(move || {
                let mut steps = vec![served_step(&mut client)];
                while !is_over.load(Relaxed) {
                    steps.push(served_step(&mut client));
                    steps.dedup();
                }
                steps
            })
        });
        (0..6).for_each(|_| _ = server.next_step());
        job.kill();
        job = folder.gradwell(&step_counter(&folder)).set(sets).start();
        server.process.wait_for("from checkpoint 000002-");
        is_over.store(true, Relaxed);
        for steps in callers.map(|caller| caller.join().unwrap()) {
            assert!(steps.len() > 1 && steps.is_sorted(), "{steps:?}");
        }
    });
    job.wait_for_step(served_step(&mut server.connect()) + 1);
    job.signal(libc::SIGTERM);
    let last = job.exits(143).json()["global_step"].as_u64().unwrap();
    server.wait_for_step(last);
    assert_eq!(served_step(&mut server.connect()), last);
    server.process.never_said("warning");
}

#[test]
fn a_damaged_checkpoint_leaves_the_last_good_one_until_it_is_repaired() {
    let folder = Folder::new();
    train_to(&folder, 2);
    let mut server = small_server(&folder, "");
    server.process.signal(libc::SIGSTOP);
    train_to(&folder, 5);
    let checkpoints = folder.checkpoints();
    let part = checkpoints[2].join("shard-000-part-0000.safetensors");
    let whole = fs::read(&part).unwrap();
    fs::write(&part, &whole[1..]).unwrap();
    // Now `predict` would go back to step 2.
    fs::remove_dir_all(&checkpoints[1]).unwrap();
    server.process.signal(libc::SIGCONT);
    server.process.wait_for("part-0000.safetensors is damaged");
    server.process.wait_for("still serving step 3");
    assert_eq!(served_step(&mut server.connect()), 3);
    assert!(server.metric("failed_loads_total") >= 1.0);

    let mut late = Server::start(&mut serve(&folder, MODEL));
    late.process.wait_for("is damaged or missing");
    (late.predict(json!([0]))).is_error(503, "run the training command again");
    fs::write(&part, whole).unwrap();
    for server in [&mut server, &mut late] {
        assert_eq!(server.next_step(), 5);
        assert_eq!(served_step(&mut server.connect()), 5);
    }
}

#[test]
fn another_job_in_the_folder_is_taken_up_whole() {
    let folder = Folder::new();
    let mut server = small_server(&folder, "");
    fs::remove_dir_all(folder.path("model")).unwrap();
    server.process.wait_for("still serving step 3: waiting for");
    assert_eq!(served_step(&mut server.connect()), 3);
    let flags = folder.learning_job(40);
    for has_claims in [true, false] {
        // It misses the gap, and the checkpoints' names and sizes stay the same.
        for rows in [40, 39] {
            server.process.signal(libc::SIGSTOP);
            let _ = fs::remove_dir_all(folder.path("model"));
            folder.learning_job(rows);
            folder.gradwell(&flags).exits(0);
            if !has_claims {
                fs::remove_dir_all(folder.path("model/leaders")).unwrap();
            }
            server.process.signal(libc::SIGCONT);
            server.next_step();
            let instance = json!({"x": 3, "user": "u1"});
            folder.write("new.jsonl", instance.to_string());
            let expected = predicted(&folder, &format!("{MODEL} new.jsonl"));
            assert_eq!(server.predict(json!([instance])).predictions(), expected);
        }
    }
}

#[test]
fn the_best_checkpoint_is_served_where_the_job_keeps_one() {
    let folder = Folder::new();
    let mut server = Server::start(&mut serve(&folder, MODEL));
    folder.write("test.csv", "id,target\n0,4\n");
    let sets = "train.epochs=9 data.eval=test.csv evaluate.keep_best=true";
    let mut job = folder.gradwell(&step_counter(&folder));
    assert_eq!(job.set(sets).exits(0).json()["best_step"], 4);
    server.wait_for_step(4);
    assert_eq!(served_step(&mut server.connect()), 4);
    fs::remove_file(folder.path("model/best.json")).unwrap();
    assert_eq!(server.next_step(), 9);
}

#[test]
fn on_s3_it_outlasts_an_outage_and_reads_the_job_once() {
    let (folder, store) = (Folder::new(), Store::start());
    let (remote, reads) = (
        "--model_dir s3://models/run",
        Arc::new(Mutex::new(Vec::new())),
    );
    let sets = "train.epochs=1000000 train.step_delay_ms=5 checkpoint.every_steps=20";
    let job = folder.gradwell(&format!("{} {remote}", step_counter(&folder)));
    let mut job = store.client(job).set(sets).start();
    // The same objects behind another address, so that only the server's requests are seen.
    let own = store.with_same_objects();
    let mut command = own.client(serve(&folder, remote));
    let mut server = Server::start(command.env("GRADWELL_S3_RETRY_SECS", "1"));
    server.next_step();
    own.inject(|_| Some(Fault::Refuse(403, "AccessDenied")));
    server.process.wait_for("still serving");
    let step = served_step(&mut server.connect());
    let seen = reads.clone();
    own.inject(move |request| {
        seen.lock().push(request.path.clone());
        None
    });
    (0..3).for_each(|_| assert!(server.next_step() > step));
    assert!(served_step(&mut server.connect()) > step);
    job.kill();
    let reads = reads.lock();
    let parts = Vec::from_iter(reads.iter().filter(|path| path.ends_with(".safetensors")));
    assert!(
        parts.len() >= 3 && parts.is_sorted_by(|a, b| a < b),
        "{parts:?}"
    );
    assert!(!reads.iter().any(|path| path.ends_with("job.json")));
}
