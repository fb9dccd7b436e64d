//! What S3's documentation allows a server to do, done by a mock. `check_s3.py` has a real server.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use serde_json::Value;

use crate::harness::store::{DOMAIN, Fault, Request, Store};
use crate::harness::*;

const ROWS: usize = 20;
const JOB: &str =
    "--config configs/count_rows.json --model_dir s3://models/run --set data.train=s3://data/rows";
const PATIENCE: &str = "GRADWELL_S3_RETRY_SECS";

/// The counting job, with its data and its `model_dir` in two buckets.
struct RemoteJob {
    folder: Folder,
    store: Store,
}

impl RemoteJob {
    fn new() -> Self {
        let (folder, store) = (Folder::new(), Store::start());
        folder.counting_job(ROWS);
        let rows = fs::read(folder.path("rows.csv")).unwrap();
        store.put("data/rows/all.csv", rows);
        Self { folder, store }
    }

    fn command(&self) -> Command {
        let command = self.folder.gradwell(JOB);
        self.store.client(command)
    }

    #[track_caller]
    fn assert_finished(&self) {
        let summary = &self.store.objects.lock()["models/run/summary.json"];
        let summary: Value = serde_json::from_slice(summary).unwrap();
        assert_eq!(summary["status"], "finished");
        assert_eq!(summary["rows_trained"], 3 * ROWS);
    }
}

fn is(request: &Request, method: &str, ending: &str) -> bool {
    request.method == method && request.path.ends_with(ending)
}

fn side_by_side<T: Send, const N: usize>(cases: [T; N], test: impl Fn(T) + Sync) {
    let test = &test;
    thread::scope(|scope| cases.map(|case| drop(scope.spawn(move || test(case)))));
}

#[test]
fn a_stalled_request_is_repeated_on_a_new_connection() {
    let cases = [
        ("PUT", "manifest.json", Fault::Stall),
        ("HEAD", "all.csv", Fault::Stall),
        ("GET", "all.csv", Fault::StallInBody),
        ("GET", "data", Fault::StallInBody),
    ];
    side_by_side(cases, |(method, ending, fault)| {
        let (job, (seen, requests)) = (RemoteJob::new(), mpsc::channel());
        let (mut fault, mut newest) = (Some(fault), 0);
        job.store.inject(move |request| {
            newest = newest.max(request.connection);
            is(request, method, ending).then(|| {
                seen.send((request.connection, newest)).unwrap();
                fault.take()
            })?
        });
        // The stall outlasts the patience, which must not count it.
        let mut run = job.command();
        run.env(PATIENCE, "1").exits(0).said("took over 5 s");
        job.assert_finished();
        let requests = Vec::from_iter(requests.try_iter());
        assert!(requests[1].0 > requests[0].1, "{method}: {requests:?}");
    });
}

#[test]
fn a_store_that_stays_away_is_exit_138_and_the_same_command_resumes() {
    // From the first request on, in the survey, at the claim, and at each stage of a checkpoint.
    let cases = [
        ("GET", ""),
        ("GET", "all.csv"),
        ("PUT", "000001.json"),
        ("PUT", ".safetensors"),
        ("PUT", "manifest.json"),
        ("PUT", "summary.json"),
    ];
    side_by_side(cases, |(method, ending)| {
        let job = RemoteJob::new();
        job.store.inject(move |request| {
            is(request, method, ending).then_some(Fault::Refuse(503, "SlowDown"))
        });
        let mut run = job.command();
        run.env(PATIENCE, "0").exits(138).said("stayed away");
        job.store.inject(|_| None);
        run.exits(0);
        job.assert_finished();
    });
}

#[test]
fn every_process_of_a_cluster_exits_138_when_the_store_goes_away() {
    let (job, mut is_away) = (RemoteJob::new(), false);
    job.store.inject(move |request| {
        is_away |= is(request, "PUT", ".safetensors");
        is_away.then_some(Fault::Refuse(500, "InternalError"))
    });
    let cluster = Cluster::new(&job.folder, &[("ps", 1), ("worker", 1)]);
    let mut processes = ["ps", "worker"].map(|role| {
        let mut command = job.store.client(cluster.node(role, 0, JOB));
        command.env(PATIENCE, "0").start()
    });
    for process in &mut processes {
        process.exits(138).said("stayed away");
    }
}

#[test]
fn a_refusal_that_will_not_pass_is_no_outage() {
    side_by_side(
        [(403, "AccessDenied"), (501, "NotImplemented")],
        |(status, code)| {
            let job = RemoteJob::new();
            job.store.inject(move |request| {
                is(request, "PUT", "manifest.json").then_some(Fault::Refuse(status, code))
            });
            job.command().exits(1).said(code);
        },
    );
}

#[test]
fn a_conflict_is_retried_and_does_not_mean_that_the_object_exists() {
    let (job, mut refused) = (RemoteJob::new(), BTreeSet::new());
    job.store.inject(move |request| {
        let is_first = request.method == "PUT" && refused.insert(request.path.clone());
        is_first.then_some(Fault::Refuse(409, "ConditionalRequestConflict"))
    });
    job.command().exits(0).said("ConditionalRequestConflict");
    job.assert_finished();
    let objects = job.store.objects.lock();
    assert!(objects.contains_key("models/run/leaders/000001.json"));
}

#[test]
fn keys_that_are_no_paths_are_passed_over() {
    let job = RemoteJob::new();
    job.store.put("data/rows//more.csv", "id,target\n0,1\n");
    job.store.put("models/run/checkpoints//", "");
    let run = job.command().exits(0);
    run.said("passing over the object \"rows//more.csv\"");
    job.assert_finished();
}

#[test]
fn virtual_hosts_keep_the_buckets_apart() {
    let (by_name, by_address) = (RemoteJob::new(), RemoteJob::new());
    let style = ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true");
    by_address.command().envs([style]).exits(0);
    by_address.assert_finished();
    // With the mock as the proxy, no name is looked up.
    let mut run = by_name.command();
    run.envs([style, ("AWS_PROXY_URL", &by_name.store.url)]);
    run.env("AWS_ENDPOINT_URL", format!("http://{DOMAIN}"));
    run.exits(0);
    by_name.assert_finished();
}

#[test]
fn only_https_needs_certificate_authorities() {
    let job = RemoteJob::new();
    job.folder.write("none/none.pem", "");
    let none = [("SSL_CERT_FILE", "none/none.pem"), ("SSL_CERT_DIR", "none")];
    let mut run = job.command();
    run.envs(none).exits(0);
    job.assert_finished();
    run.env("AWS_ENDPOINT_URL", job.store.url.replace("http", "https"));
    run.exits(2).said("install ca-certificates");

    // As a Hub, the mock has no such model, but it is asked.
    let (seen, paths) = mpsc::channel();
    job.store.inject(move |request| {
        seen.send(request.path.clone()).unwrap();
        None
    });
    let mut warm = job
        .folder
        .gradwell("--config configs/toy.json --model_dir warm");
    warm.envs(none).set("warm_start.pretrained=some/model");
    warm.envs([("HF_ENDPOINT", job.store.url.as_str()), ("HF_HOME", "hub")]);
    warm.exits(2);
    assert!(paths.try_recv().unwrap().starts_with("some/model/resolve"));
}
