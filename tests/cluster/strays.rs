//! Processes that do not belong, or come too late, are told so and disturb nobody.

use std::net::TcpListener;

use crate::harness::*;

const SHAPE: &[(&str, usize)] = &[("ps", 1), ("worker", 2)];

#[test]
fn strangers_are_refused_and_the_job_goes_on() {
    let (folder, other) = (Folder::new(), Folder::new());
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "");
    // So that the relay below can change a message.
    job.flags += " --no_encryption";
    job.start_all();

    let mut rival = Cluster::new(&other, &[("chief", 1)]);
    rival
        .hosts
        .insert("ps".into(), job.cluster.hosts["ps"].clone());
    let mut leader = rival.node("chief", 0, "--config configs/toy.json --model_dir model");
    leader.exits(2).said("belongs to another job");

    let before = folder.read_json("model/job.json");
    let mut second = folder.gradwell(&job.flags);
    second.exits(2).said("in use by another job");
    assert_eq!(folder.read_json("model/job.json"), before);

    let join = format!("--join {}", job.cluster.address("ps", 0));
    let mut differing = folder.gradwell(&format!("{join} {} --set seed=9", job.flags));
    differing.exits(2).said("seed is 9 here and 0 there");

    let newer = relay(job.cluster.address("ps", 0), |piece| {
        let build = env!("GRADWELL_BUILD").as_bytes();
        if let Some(at) = piece.windows(build.len()).position(|word| word == build) {
            piece[at] = b'9';
        }
        true
    });
    let mut incompatible = folder.gradwell(&format!("--join {newer} --no_encryption"));
    incompatible.exits(2).said("run the same binary everywhere");

    job.trains("worker 0", 2);
    job.audit(0);
}

#[test]
fn the_second_process_with_one_identity_is_refused() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "timeouts.silence_secs=2");
    job.start_all();
    let mut elsewhere = job.cluster.clone();
    elsewhere
        .hosts
        .insert("worker".into(), vec![free_address(), free_address()]);
    let mut twins = elsewhere.start("worker", &job.flags);
    for twin in &mut twins {
        twin.exits(2).said("two processes have one identity");
    }
    job.trains("worker 0", 2);
    job.audit(0);
}

#[test]
fn a_port_in_use_is_named() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, SHAPE);
    let address = cluster.address("ps", 0);
    let _taken = TcpListener::bind(address).unwrap();
    let ps = cluster.node("ps", 0, "").exits(2);
    ps.said(address).said("in use");
}

#[test]
fn only_processes_with_the_secret_take_part() {
    let folder = Folder::new();
    let flags = folder.counting_job(20);
    folder.write("token", "the right secret of this job\n");
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut ps = cluster.node("ps", 0, "--token_file token").start();
    for (secret, code) in [
        ("", 2),
        ("a wrong secret for this job", 2),
        ("the right secret of this job", 0),
    ] {
        let mut worker = cluster.node("worker", 0, &flags);
        let worker = worker.env("GRADWELL_TOKEN", secret).exits(code);
        assert_eq!(worker.log().contains("GRADWELL_TOKEN"), code == 2);
        worker.never_said("the right secret");
    }
    ps.exits(0).said("refused a caller");
}

#[test]
fn any_role_that_starts_after_the_end_exits_0() {
    let folder = Folder::new();
    let flags = folder.counting_job(20);
    folder.gradwell(&flags).exits(0);
    let before = folder.files("model");
    let shape = &[("coordinator", 1), ("chief", 1), ("ps", 1), ("worker", 1)];
    // Each has a cluster of its own, so that nobody can tell it.
    let start =
        |&(role, _): &(&str, usize)| Cluster::new(&folder, shape).node(role, 0, &flags).start();
    for mut late in shape.iter().map(start).collect::<Vec<_>>() {
        late.exits(0).said("finished");
    }
    assert_eq!(folder.files("model"), before);
}
