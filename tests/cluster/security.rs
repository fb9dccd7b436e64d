//! The secret and TLS: who gets in, and what the others are told.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::caller::{self, channel};
use crate::harness::*;

type Caller = caller::Caller<caller::proto::WorkerToShard>;

const SHAPE: &[(&str, usize)] = &[("ps", 1), ("worker", 2)];
const SECRET: &str = "open-sesame-5f0c1d";

fn certificate(folder: &Folder, name: &str) -> String {
    let script = repository("scripts/make-certs");
    (folder.command(script.to_str().unwrap(), name)).exits(0);
    format!("--tls_cert {name}/tls.crt --tls_key {name}/tls.key")
}

/// Gives a command the home folder of this name, and a temporary folder beside it.
fn at_home(folder: &Folder, home: &str, mut command: Command) -> Command {
    command.env_remove("XDG_STATE_HOME");
    command.env("HOME", folder.path(home));
    command.env("TMPDIR", folder.path("tmp"));
    command
}

/// The status code of a GET.
fn get(url: &str) -> u64 {
    let (host, path) = url.split_once('/').unwrap();
    let (mut stream, mut answer) = (TcpStream::connect(host).unwrap(), String::new());
    write!(stream, "GET /{path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    number_after(&answer, " ").unwrap()
}

fn url_after(process: &mut Process, announcement: &str) -> String {
    let line = process.wait_for(announcement);
    line.split_once("http://").unwrap().1.to_owned()
}

/// A process publishes its status only now and then, so the first answers may know no leader.
fn status_table(mut status: Command) -> String {
    let began = Instant::now();
    loop {
        let mut asking = status.start();
        if asking.wait() == 0 {
            return asking.stdout();
        }
        asking.said("has no leader");
        assert!(began.elapsed() < Duration::from_secs(60));
    }
}

fn address_in(line: &str) -> &str {
    let mut words = line.split([' ', ',']);
    words.find(|word| word.starts_with("127.")).unwrap()
}

#[test]
fn a_job_without_a_secret_is_open_to_its_user_alone() {
    let folder = Folder::new();
    let job = folder.counting_job(200) + " --set train.epochs=100000 --set train.step_delay_ms=5";
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1)]);
    let mut ps = at_home(&folder, "ours", cluster.node("ps", 0, "")).start();
    let mut worker = at_home(&folder, "ours", cluster.node("worker", 0, &job)).start();
    let page = url_after(&mut worker, "live page at");
    worker.wait_for_step(1);

    let run = |home, words: &str| {
        let words = format!("{words} {}", cluster.address("ps", 0));
        at_home(&folder, home, folder.gradwell(&words))
    };
    assert!(status_table(run("ours", "status")).contains("ps 0"));
    for words in ["status", "--join", "--tcp_only --join", "--insecure --join"] {
        run("theirs", words).exits(2).said("wants the job's secret");
    }

    let (host, path) = page.split_once('/').unwrap();
    let metrics = url_after(&mut ps, "metrics at");
    let (other_host, _) = metrics.split_once('/').unwrap();
    assert_eq!(get(&format!("{other_host}/{path}metrics")), 403);
    assert_eq!([get(&page), get(&metrics)], [200, 200]);
    for path in ["", "metrics", "page.json"] {
        assert_eq!(get(&format!("{host}/{path}")), 403);
    }
    let token = path.trim_end_matches('/');
    let mut with_token = run("ours", "status");
    with_token.env("GRADWELL_TOKEN", token).exits(2);
    let stored = folder.files("model").into_values();
    assert!(
        !stored
            .into_iter()
            .any(|file| String::from_utf8_lossy(&file).contains(token))
    );

    let file = folder.path("ours/.local/state/gradwell/token");
    worker.never_said(fs::read_to_string(&file).unwrap().trim());
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    run("ours", "status").exits(2).said("delete the file");
}

#[test]
fn status_reaches_a_job_of_launch_even_without_a_home_folder() {
    let folder = Folder::new();
    folder.write("a-file", "");
    folder.write("tmp", "");
    let run = |words: &str| at_home(&folder, "a-file", folder.gradwell(words));
    let job = format!("launch --workers 1 {}", folder.counting_job(20));
    run(&job).exits(0).said("cannot keep a secret");

    fs::remove_file(folder.path("tmp")).unwrap();
    let endless = "train.epochs=100000 train.step_delay_ms=5";
    let mut launch = run(&(job + " --model_dir other")).set(endless).start();
    let started = launch.wait_for("started ps 0 at ");
    launch.wait_for_step(1);
    status_table(run(&format!("status {}", address_in(&started))));
    launch.never_said("cannot keep a secret");
}

#[test]
fn the_secret_guards_the_job_and_shows_nowhere() {
    let folder = Folder::new();
    folder.write("token", SECRET);
    let flags = folder.counting_job(200) + " --token_file token --log_level debug";
    let mut launch = folder.gradwell(&format!("launch {flags}"));
    let mut launch = launch
        .set("train.epochs=100000 train.step_delay_ms=5")
        .start();
    let started = launch.wait_for("started ps 0 at ");
    let address = address_in(&started);
    launch.wait_for_step(20);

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

/// Trains through a relay with each set of flags. The weights must not depend on them.
fn readable_on_the_wire<const N: usize>(folder: &Folder, flags: [&str; N]) -> [bool; N] {
    // Its tensors take several chunks.
    let job = folder.learning_job(300)
        + " --set model.hidden=[600,600] --set train.max_steps=6 --set train.batches_per_step=2";
    let outcomes = flags.map(|flags| {
        let _ = fs::remove_dir_all(folder.path("model"));
        let mut cluster = Cluster::new(folder, SHAPE);
        let mut ps = cluster.start("ps", flags);
        ps[0].wait_for("listening");
        let readable = Arc::new(Mutex::new(false));
        let seen = readable.clone();
        let tap = relay(cluster.address("ps", 0), move |piece| {
            *seen.lock() |= piece.windows(6).any(|word| word == b"kernel");
            true
        });
        cluster.hosts.insert("ps".into(), vec![tap]);
        let mut workers = cluster.start("worker", &format!("{job} {flags}"));
        all_exit(0, workers.iter_mut().chain(&mut ps));
        (*readable.lock(), folder.summary()["weights_sha256"].clone())
    });
    assert!(outcomes.iter().all(|one| one.1 == outcomes[0].1));
    outcomes.map(|(readable, _)| readable)
}

#[test]
fn traffic_is_encrypted_unless_the_user_opts_out() {
    let readable = readable_on_the_wire(&Folder::new(), ["", "--no_encryption"]);
    assert_eq!(readable, [false, true]);
}

#[test]
#[ignore = "needs openssl"]
fn certificates_hide_the_traffic_too() {
    let folder = Folder::new();
    let tls = certificate(&folder, "ours") + " --tls_ca ours/ca.crt --tls_name gradwell";
    let flags = ["--insecure", &tls, &format!("{tls} --tls_mutual")];
    assert_eq!(readable_on_the_wire(&folder, flags), [true, false, false]);
}

#[test]
fn a_member_that_disagrees_on_encryption_exits_2_and_says_what_to_change() {
    let folder = Folder::new();
    folder.write("token", SECRET);
    for (of_ps, of_worker, advice) in [
        ("", "--no_encryption", "takes only TLS"),
        ("--no_encryption", "", "does not encrypt"),
        (
            "--insecure",
            "--token_file token",
            "another secret, or none",
        ),
        ("--no_encryption", "--insecure", "wants the job's secret"),
    ] {
        let cluster = Cluster::new(&folder, SHAPE);
        let _ps = cluster.start("ps", &format!("--tcp_only {of_ps}"));
        cluster.node("worker", 1, of_worker).exits(2).said(advice);
    }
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

    let refusal = Caller::open_on(channel(&ps).await).await.err().unwrap();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    for (flags, advice) in [
        (String::new(), "uses TLS certificates"),
        ("--no_encryption".to_owned(), "takes only TLS"),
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
    status("").exits(2).said("uses TLS certificates");
    status(trust).exits(2).said("wants a TLS certificate");
    assert!(status(&good).exits(0).stdout().contains("worker 1"));
    // A key from a pipe can be read only once.
    let piped = format!(r#""$0" status {ps} {good} --tls_key <(cat ours/tls.key)"#);
    (folder.command("bash", "-c").args([&piped, BINARY])).exits(0);
    let mut probe = HealthClient::new(channel(&ps).await);
    assert!(probe.check(HealthCheckRequest::default()).await.is_ok());

    let plain = Cluster::new(&folder, SHAPE);
    let _plain_ps = plain.start("ps", "");
    plain
        .node("worker", 1, &good)
        .exits(2)
        .said("has no TLS certificates");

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
