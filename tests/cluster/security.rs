//! The secret and TLS: who gets in, and what the others are told.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::caller::{Caller, channel};
use crate::harness::*;

const SHAPE: &[(&str, usize)] = &[("ps", 1), ("worker", 2)];
const SECRET: &str = "open-sesame-5f0c1d";

fn certificate(folder: &Folder, name: &str) -> String {
    let script = repository("scripts/make-certs");
    (folder.command(script.to_str().unwrap(), name)).exits(0);
    format!("--tls_cert {name}/tls.crt --tls_key {name}/tls.key")
}

#[tokio::test]
async fn the_secret_guards_the_job_and_shows_nowhere() {
    let folder = Folder::new();
    folder.write("token", SECRET);
    let flags = folder.counting_job(200) + " --token_file token --log_level debug";
    let mut launch = folder.gradwell(&format!("launch {flags}"));
    let mut launch = launch
        .set("train.epochs=100000 train.step_delay_ms=5")
        .start();
    let started = launch.wait_for("started ps 0 at ");
    let address = started
        .split([' ', ','])
        .find(|w| w.starts_with("127."))
        .unwrap();
    launch.wait_for_step(20);

    let refusal = Caller::open(address, "a guess").await.err().unwrap();
    assert_eq!(refusal.code(), Code::Unauthenticated);
    assert!(Caller::open(address, SECRET).await.is_ok());
    for (guess, advice) in [
        ("", "wants the job's secret"),
        ("a guess", "another secret"),
    ] {
        let mut member = folder.gradwell(&format!("--join {address}"));
        member
            .env("GRADWELL_TOKEN", guess)
            .exits(2)
            .said(advice)
            .never_said("waiting");
    }

    let pid = number_after(&started, "pid ").unwrap();
    let mut public = vec![fs::read(format!("/proc/{pid}/cmdline")).unwrap()];
    launch.signal(libc::SIGUSR1);
    public.push(launch.exits(143).log().into());
    assert_eq!(folder.summary()["status"], "stopped");
    let files = glob::glob(folder.path("model/**/*").to_str().unwrap()).unwrap();
    public.extend(files.filter_map(|file| fs::read(file.unwrap()).ok()));
    let digest = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(SECRET));
    for text in public.iter().map(|bytes| String::from_utf8_lossy(bytes)) {
        assert!(!text.contains(SECRET) && !text.contains(&digest));
    }
}

#[test]
#[ignore = "needs openssl"]
fn tls_hides_the_traffic_and_leaves_the_weights_as_they_are() {
    let folder = Folder::new();
    let tls = certificate(&folder, "ours") + " --tls_ca ours/ca.crt --tls_name gradwell";
    // Its tensors take several frames.
    let job = folder.learning_job(300)
        + " --set model.hidden=[600,600] --set train.max_steps=6 --set train.batches_per_step=2";
    let outcomes = [String::new(), tls.clone(), tls + " --tls_mutual"].map(|flags| {
        let _ = fs::remove_dir_all(folder.path("model"));
        let mut cluster = Cluster::new(&folder, SHAPE);
        let mut ps = cluster.start("ps", &flags);
        ps[0].wait_for("listening");
        let readable = Arc::new(Mutex::new(false));
        let seen = readable.clone();
        let tap = relay(cluster.address("ps", 0), move |piece| {
            *seen.lock() |= piece.windows(9).any(|word| word == b"gradients");
            true
        });
        cluster.hosts.insert("ps".into(), vec![tap]);
        let mut workers = cluster.start("worker", &format!("{job} {flags}"));
        all_exit(0, workers.iter_mut().chain(&mut ps));
        (*readable.lock(), folder.summary()["weights_sha256"].clone())
    });
    let weights = &outcomes[0].1;
    assert_eq!(
        outcomes,
        [true, false, false].map(|is| (is, weights.clone()))
    );
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn a_member_whose_tls_does_not_fit_exits_2_and_says_what_to_change() {
    let folder = Folder::new();
    let (ours, theirs) = (certificate(&folder, "ours"), certificate(&folder, "theirs"));
    let trust = "--tls_ca ours/ca.crt --tls_name gradwell";
    let good = format!("{ours} {trust} --tls_mutual");
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "");
    job.flags += &format!(" {good}");
    job.start_all();
    let ps = job.cluster.address("ps", 0).to_owned();

    let refusal = Caller::open(&ps, "").await.err().unwrap();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    for (flags, advice) in [
        (String::new(), "takes only TLS"),
        (
            format!("{theirs} {trust}"),
            "does not accept our TLS certificate",
        ),
        (format!("{good} --tls_ca theirs/ca.crt"), "check --tls_ca"),
        (format!("{good} --tls_name other"), "not valid for name"),
        (format!("{ours} --tls_ca ours/ca.crt"), "not valid for name"),
        (trust.to_owned(), "also needs --tls_cert"),
        (format!("{good} --tls_key theirs/tls.key"), "does not fit"),
        (
            format!("{good} --tls_key ours/ca.crt"),
            "no PEM private key",
        ),
        (format!("{good} --tls_ca rows.csv"), "no PEM certificate"),
        (format!("{good} --tls_cert absent"), "--tls_cert absent"),
    ] {
        let mut member = folder.gradwell(&format!("--join {ps} {flags}"));
        member.exits(2).said(advice);
    }
    let status = |flags: &str| folder.gradwell(&format!("status {ps} {flags}"));
    status("").exits(2).said("takes only TLS");
    status(trust).exits(2).said("wants a TLS certificate");
    assert!(status(&good).exits(0).stdout().contains("worker 1"));
    let mut probe = HealthClient::new(channel(&ps).await);
    assert!(probe.check(HealthCheckRequest::default()).await.is_ok());

    let plain = Cluster::new(&folder, SHAPE);
    let _plain_ps = plain.start("ps", "");
    plain
        .node("worker", 1, &good)
        .exits(2)
        .said("does not speak TLS");

    job.start_as(
        "joiner",
        &mut folder.gradwell(&format!("--join {ps} {good}")),
    );
    job.trains("worker 0", 3);
    job.audit(0);
}

#[test]
#[ignore = "needs openssl"]
fn launch_passes_tls_on() {
    let folder = Folder::new();
    let tls = certificate(&folder, "ours") + " --tls_ca ours/ca.crt --tls_mutual";
    let launch = format!("launch {} {tls}", folder.counting_job(50));
    folder.gradwell(&launch).exits(2).said("not valid for name");
    folder.gradwell(&(launch + " --tls_name gradwell")).exits(0);
    folder.assert_each_row_counted(3);
}
