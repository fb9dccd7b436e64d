//! A malformed or oversized message gets an error, and costs its receiver neither life nor memory.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};
use tonic::Code;

use crate::harness::caller::Caller;
use crate::harness::*;

const SHAPE: &[(&str, usize)] = &[("ps", 1), ("worker", 1)];
const MAX_PEAK_KB: u64 = 300_000;

type Parts<'a> = &'a [&'a [u8]];

#[track_caller]
fn assert_small(process: &Process) {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let peak = status.lines().find(|line| line.starts_with("VmHWM:"));
    let peak: u64 = peak
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    assert!(peak < MAX_PEAK_KB, "a peak of {peak} kB");
}

#[tokio::test]
async fn bad_frames_and_heads_get_an_error_while_the_job_trains_on() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "timeouts.silence_secs=60");
    job.start_all();
    for (role, purpose) in [("ps", "exchange"), ("worker", "follow")] {
        let address = job.cluster.address(role, 0);
        let mut not_grpc = TcpStream::connect(address).unwrap();
        let _ = not_grpc.write_all(&[0xff; 100_000]);

        let mut ungreeted = Caller::open(address, "").await.unwrap();
        ungreeted.send(&[2, 100_000], &[b"{}"]).await;
        assert!(
            ungreeted
                .error()
                .await
                .message()
                .contains("above the limit")
        );

        let large = vec![0; 5 << 20];
        let frames: [(&[u64], Parts, &str); 7] = [
            (&[], &[b"x"], "out of order"),
            (&[1], &[b"xy"], "longer than announced"),
            (&[1], &[b"x", b"y"], "more parts"),
            (&[1], &[], "empty"),
            (&[1 << 50], &[b"x"], "above the limit"),
            (&[1, u64::MAX, 1], &[b"x"], "above the limit"),
            (&[5 << 20], &[&large], "too large"),
        ];
        for (sizes, chunks, why) in frames {
            let mut caller = Caller::greeted(address, json!(purpose)).await;
            caller.send(sizes, chunks).await;
            let error = caller.error().await;
            assert_eq!(error.code(), Code::InvalidArgument, "{why}: {error}");
            assert!(error.message().contains(why), "{why}: {error}");
        }

        let with_tensors = |count: u64| pull(1, count).to_string();
        let hooks = format!(r#"{{"status":{{"hooks":[{}0]}}}}"#, "0,".repeat(8 << 20));
        let deep = format!(r#"{{"status":{{"hooks":{}"#, "[".repeat(100_000));
        for (head, why) in [
            ("\u{0}not JSON".to_owned(), "expected value"),
            (json!("x".repeat(1 << 20)).to_string(), "unknown variant"),
            (deep, "recursion limit"),
            (hooks, "a head of"),
            (with_tensors(1 << 60), "tensors, above"),
            (with_tensors(3), "3 tensors named"),
        ] {
            let mut caller = Caller::greeted(address, json!(purpose)).await;
            caller.say(head, &[]).await;
            assert!(caller.hear(why).await["refuse"].is_object());
        }
        assert_small(&job[&format!("{role} 0")]);
    }
    job.trains("worker 0", 1);
    job.audit(0);
}

#[tokio::test]
async fn idle_connections_do_not_keep_a_member_out() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, SHAPE);
    let mut ps = cluster.node("ps", 0, "").start();
    ps.wait_for("listening");
    let connect = |_| TcpStream::connect(cluster.address("ps", 0)).unwrap();
    let _idle: Vec<_> = (0..400).map(connect).collect();
    let _member = Caller::greeted(cluster.address("ps", 0), json!("exchange")).await;
    let descriptors = fs::read_dir(format!("/proc/{}/fd", ps.pid())).unwrap();
    assert!(descriptors.count() < 400);
}

fn era(sequence: u64) -> Value {
    json!({"generation": 1, "sequence": sequence})
}

fn pull(sequence: u64, tensors: u64) -> Value {
    let pull = json!({"step": 0, "ids": tensors});
    json!({"request": {"era": era(sequence), "id": 1, "wire": "f32", "pull": pull}})
}

/// Leads a ps by hand.
struct Leader {
    link: Caller,
    serial: u64,
}

impl Leader {
    async fn attach(address: &str, model_dir: &std::path::Path, nonce: &str) -> Self {
        let purpose = json!({"lead": {"job_id": "test", "holds_lease": false}});
        let link = Caller::greeted(address, purpose).await;
        let timeouts = json!({"silence_secs": 600});
        let job = json!({"id": "test", "model_dir": model_dir, "shards": [], "timeouts": timeouts});
        let mut leader = Self { link, serial: 0 };
        (leader.command(json!({"attach": {"job": job, "nonce": nonce}}))).await;
        leader
    }

    async fn command(&mut self, command: Value) {
        self.serial += 1;
        let head = json!({"generation": 1, "serial": self.serial, "command": command});
        self.link.say(json!({"command": head}), &[]).await;
    }

    /// A small model, but for the value at `pointer`.
    async fn load(&mut self, layout: &Value, pointer: &str, value: Value) {
        let mut load = json!({
            "era": era(1), "layout": layout, "index": 0, "count": 1, "mode": "async", "lanes": 1,
            "ledger": [], "hooks": null, "parts": [],
        });
        *load.pointer_mut(pointer).expect(pointer) = value;
        self.command(json!({"load": load})).await;
    }
}

/// Trains a job into `model`. Returns its layout, with one variable and one table, and its nonce.
fn trained(folder: &Folder) -> (Value, String) {
    let flags = folder.counting_job(10) + " --set model.bias=true";
    folder.gradwell(&flags).exits(0);
    let pattern = folder.path("model/checkpoints/*/manifest.json");
    let manifest = glob::glob(pattern.to_str().unwrap()).unwrap().next();
    let manifest = folder.read_json(manifest.unwrap().unwrap().to_str().unwrap());
    let claim = folder.read_json("model/leaders/000001.json");
    (
        manifest["layout"].clone(),
        claim["nonce"].as_str().unwrap().into(),
    )
}

#[tokio::test]
async fn a_ps_refuses_absurd_loads_and_requests_and_then_serves_a_sane_one() {
    let folder = Folder::new();
    let (layout, nonce) = trained(&folder);
    let cluster = Cluster::new(&folder, SHAPE);
    let mut ps = cluster.node("ps", 0, "").start();
    ps.wait_for("listening");
    let mut leader = Leader::attach(cluster.address("ps", 0), &folder.path("model"), &nonce).await;
    let part = |file: &str| json!([{"file": file, "size": u64::MAX, "checksum": ""}]);
    for (pointer, value, why) in [
        ("/lanes", json!(0), "cannot sum 0 lanes"),
        ("/lanes", json!(u32::MAX), "cannot sum 4294967295 lanes"),
        ("/index", json!(1), "shard 1 of 1"),
        ("/count", json!(u64::MAX), "cannot host shard 0"),
        ("/layout/variables/0/offset", json!(u64::MAX), "starts at"),
        (
            "/layout/variables/0/shape",
            json!([u64::MAX, 9]),
            "ends beyond",
        ),
        (
            "/layout/variables/0/shape",
            json!([1_u64 << 40]),
            "MB of memory",
        ),
        ("/layout/tables/0/dim", json!(0), "are 0 wide"),
        ("/layout/tables/0/dim", json!(1_u64 << 62), "wide"),
        ("/parts", part("../rows.csv"), "inside model_dir"),
        (
            "/parts",
            part(folder.path("rows.csv").to_str().unwrap()),
            "inside model_dir",
        ),
        ("/parts", part("job.json"), "job.json"),
    ] {
        leader.load(&layout, pointer, value).await;
        assert!(leader.link.hear(why).await["transfer"]["failed"].is_object());
    }

    leader
        .load(&layout, "/layout/tables/0/dim", json!(1 << 24))
        .await;
    leader.link.hear(r#""era":{"#).await;
    let push = |lane: u32, tensors: u64| {
        let push = json!({"step": 0, "lane": lane, "rows": 1, "gradients": tensors});
        json!({"request": {"era": era(1), "id": 1, "wire": "f32", "push": push}})
    };
    let many_ids = vec![0; 8 << 20];
    let requests: [(Value, Parts, &str); 5] = [
        (pull(1, 1), &[&many_ids], "a pull of"),
        (push(7, 0), &[], "no lane 7"),
        (push(0, 1), &[&[0; 3]], "dense values"),
        (push(0, 1), &[&[0; 4]], "tables"),
        (push(0, 3), &[&[0; 4], &[0; 8], &[0; 4]], "wide"),
    ];
    for (request, tensors, why) in requests {
        leader.link.say(request, tensors).await;
        assert!(leader.link.hear(why).await["reply"]["answer"]["invalid"].is_string());
    }
    leader.link.say(pull(1, 0), &[]).await;
    leader.link.hear("done").await;
    assert_small(&ps);
}

#[tokio::test]
async fn a_ps_writes_only_where_the_leaders_claim_lies_and_only_in_its_own_model_dir() {
    let folder = Folder::new();
    let (layout, nonce) = trained(&folder);
    let files = || {
        glob::glob(folder.path("[mo]*/**/*").to_str().unwrap())
            .unwrap()
            .count()
    };
    for (flags, named, nonce, writes) in [
        ("", "other", &*nonce, false),
        ("", "model", "a wrong nonce", false),
        ("--model_dir own", "model", &*nonce, false),
        ("", "model", &*nonce, true),
    ] {
        let (cluster, before) = (Cluster::new(&folder, SHAPE), files());
        let mut ps = cluster.node("ps", 0, flags).start();
        ps.wait_for("listening");
        let mut leader = Leader::attach(cluster.address("ps", 0), &folder.path(named), nonce).await;
        leader.load(&layout, "/lanes", json!(1)).await;
        leader.link.hear(r#""era":{"#).await;
        leader.command(json!({"save": era(99)})).await;
        let transfer = leader.link.hear("transfer").await;
        assert!(transfer["transfer"][if writes { "saved" } else { "put" }].is_object());
        assert_eq!(files() > before, writes, "{flags} {named}");
    }
}

#[tokio::test]
async fn a_leader_outlives_reports_and_findings_that_make_no_sense() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "timeouts.silence_secs=60");
    job.start_all();
    let mut member = Caller::greeted(job.cluster.address("worker", 0), json!("follow")).await;
    let era = member.hear("orders").await["orders"]["era"].clone();
    let most = u64::MAX;
    let times = json!({"reading": -1, "computing": 1e308, "network": 1e308, "waiting": 0});
    let report = json!({
        "version": most, "era": era, "ready": false, "reaches_shards": true, "stuck_reading": false,
        "started": true, "finished": [[most - 5, most], [9, 2]], "clock": most, "batch_micros": most,
        "losses": {"sum": 1e308, "rows": most}, "staleness": {"sum": most, "count": most, "max": most},
        "watched": [], "lags": [-1, 1e308, 0],
        "effort": {"rows": most, "seconds": times, "chore_seconds": -1e308},
    });
    member.say(json!({"report": report}), &[]).await;
    member
        .say(
            json!({"found": {"chore": most, "finding": {"files": []}}}),
            &[],
        )
        .await;
    member.say(json!({"beat": {"silence_secs": -1}}), &[]).await;
    job.trains("worker 0", 1);
    member.say(json!("unheard of"), &[]).await;
    member.hear("unheard of").await;
    job.trains("worker 0", 1);
    job.audit(0);
}
