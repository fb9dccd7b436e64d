//! A malformed or oversized message gets an error, and costs its receiver neither life nor memory.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::caller::proto::command::Kind as CommandKind;
use crate::harness::caller::proto::link_message::Kind as LinkKind;
use crate::harness::caller::proto::*;
use crate::harness::caller::{Call, Caller, hello};
use crate::harness::*;

const SHAPE: &[(&str, usize)] = &[("ps", 1), ("worker", 1)];
const MAX_PEAK_KB: u64 = 300_000;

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

fn blob(data: impl Into<Vec<u8>>) -> Blob {
    let data = data.into().into();
    Blob {
        data,
        ..Blob::default()
    }
}

/// `carrying` makes a message of this call around a blob.
async fn send_bad_messages<C: Call + Default>(address: &str, carrying: impl Fn(Blob) -> C::Kind) {
    let mut not_grpc = TcpStream::connect(address).unwrap();
    let _ = not_grpc.write_all(&[0xff; 100_000]);

    let announce = |size, shared_at| {
        C::new(carrying(Blob {
            size: Some(size),
            shared_at,
            ..blob("")
        }))
    };
    let mut ungreeted = Caller::open(address).await.unwrap();
    ungreeted.send(announce(100_000, None)).await;
    assert!(
        ungreeted
            .error()
            .await
            .message()
            .contains("above the limit")
    );

    let chunk = |pieces: &[&'static str]| {
        let pieces = pieces.iter().map(|&piece| piece.into()).collect();
        C::new(C::link(LinkKind::Chunk(Chunk { pieces })))
    };
    for (messages, why) in [
        (vec![chunk(&["x"])], "out of order"),
        (vec![announce(1, None), announce(1, None)], "out of order"),
        (
            vec![announce(1, None), chunk(&["xy"])],
            "longer than announced",
        ),
        (vec![announce(1, None), chunk(&["x", "y"])], "more blobs"),
        (vec![announce(1, None), chunk(&[""])], "empty"),
        (vec![announce(1 << 50, None)], "above the limit"),
        (vec![announce(u64::MAX, None)], "above the limit"),
        (vec![announce(1, Some(64))], "no memory is shared"),
        (vec![C::new(carrying(blob(vec![0; 5 << 20])))], "too large"),
        (vec![C::default()], "no kind"),
    ] {
        let mut caller = Caller::greeted(address, hello()).await;
        for message in messages {
            caller.send(message).await;
        }
        let error = caller.error().await;
        assert_eq!(error.code(), tonic::Code::InvalidArgument, "{why}: {error}");
        assert!(error.message().contains(why), "{why}: {error}");
    }

    let mut other_build = Caller::<C>::open(address).await.unwrap();
    let build = "0.1.0+another".into();
    (other_build.say(C::link(LinkKind::Hello(Hello { build, ..hello() })))).await;
    other_build.hear("Mismatch, message: \"it is build").await;
}

#[tokio::test]
async fn bad_messages_and_other_builds_get_an_error_while_the_job_trains_on() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "timeouts.silence_secs=60");
    job.start_all();
    send_bad_messages::<WorkerToShard>(job.cluster.address("ps", 0), |ids| {
        pull_of(TableIds { ids, ends: vec![1] })
    })
    .await;
    let result = |result| {
        worker_to_leader::Kind::AuxResult(AuxResult {
            is_of_watch: false,
            number: 0,
            result,
        })
    };
    send_bad_messages::<WorkerToLeader>(job.cluster.address("worker", 0), result).await;
    assert_small(&job["ps 0"]);
    assert_small(&job["worker 0"]);
    job.trains("worker 0", 1);
    job.audit(0);
}

#[tokio::test]
async fn idle_connections_do_not_keep_a_worker_out() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, SHAPE);
    let mut ps = cluster.node("ps", 0, "").start();
    ps.wait_for("listening");
    let connect = |_| TcpStream::connect(cluster.address("ps", 0)).unwrap();
    let _idle: Vec<_> = (0..400).map(connect).collect();
    let _worker = Caller::<WorkerToShard>::greeted(cluster.address("ps", 0), hello()).await;
    let descriptors = fs::read_dir(format!("/proc/{}/fd", ps.pid())).unwrap();
    assert!(descriptors.count() < 400);
}

fn era(sequence: u64) -> CheckpointId {
    let generation = 1;
    CheckpointId {
        generation,
        sequence,
    }
}

fn request(push: Option<Push>, pull: Option<Pull>) -> worker_to_shard::Kind {
    let request = Request {
        era: era(1),
        push,
        pull,
        ..Request::default()
    };
    worker_to_shard::Kind::Request(request)
}

/// For each table, so many times the id 0.
fn table_ids(counts: &[u32]) -> TableIds {
    let ends =
        Vec::from_iter((1..=counts.len()).map(|tables| counts[..tables].iter().sum::<u32>()));
    let ids = blob(vec![0; 8 * counts.iter().sum::<u32>() as usize]);
    TableIds { ids, ends }
}

fn pull(counts: &[u32]) -> worker_to_shard::Kind {
    pull_of(table_ids(counts))
}

fn pull_of(ids: TableIds) -> worker_to_shard::Kind {
    let ids = vec![ids];
    request(
        None,
        Some(Pull {
            ids,
            ..Pull::default()
        }),
    )
}

/// Leads a ps by hand.
struct Leader {
    link: Caller<LeaderToShard>,
    serial: u64,
}

impl Leader {
    async fn attach(address: &str, model_dir: &std::path::Path, nonce: &str) -> Self {
        let job_id = Some("test".to_owned());
        let link = Caller::greeted(address, Hello { job_id, ..hello() }).await;
        let mut attach = Attach::default();
        (attach.job.id, attach.nonce) = ("test".into(), nonce.into());
        attach.job.model_dir = model_dir.display().to_string();
        (
            attach.job.timeouts.silence_secs,
            attach.job.timeouts.peer_secs,
        ) = (600.0, 600.0);
        let mut leader = Self { link, serial: 0 };
        leader.command(CommandKind::Attach(attach)).await;
        leader
    }

    async fn command(&mut self, kind: CommandKind) {
        self.serial += 1;
        let command = Command {
            generation: 1,
            serial: self.serial,
            kind: Some(kind),
        };
        self.link.say(leader_to_shard::Kind::Command(command)).await;
    }

    /// A small model, but for the change.
    async fn load(&mut self, layout: &Value, change: impl FnOnce(&mut Load)) {
        let layout = blob(layout.to_string());
        let mut load = Load {
            era: era(1),
            layout,
            count: 1,
            lanes: 1,
            ..Load::default()
        };
        change(&mut load);
        self.command(CommandKind::Load(load)).await;
    }

    async fn hear_failure(&mut self, why: &str) {
        let heard = self.link.hear(why).await.kind;
        assert!(matches!(
            heard,
            Some(shard_to_leader::Kind::TransferFailed(_))
        ));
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
    for (lanes, index, count, why) in [
        (0, 0, 1, "cannot sum 0 lanes"),
        (u32::MAX, 0, 1, "cannot sum 4294967295 lanes"),
        (1, 1, 1, "shard 1 of 1"),
        (1, 0, u32::MAX, "cannot host shard 0"),
    ] {
        let change = |load: &mut Load| (load.lanes, load.index, load.count) = (lanes, index, count);
        leader.load(&layout, change).await;
        leader.hear_failure(why).await;
    }
    let outside = folder.path("rows.csv").display().to_string();
    for (file, why) in [
        ("../rows.csv", "inside model_dir"),
        (&outside, "inside model_dir"),
        ("job.json", "job.json"),
    ] {
        let part = Part {
            file: file.into(),
            size: u64::MAX,
            ..Part::default()
        };
        leader.load(&layout, |load| load.parts.push(part)).await;
        leader.hear_failure(why).await;
    }
    let with = |pointer: &str, value: Value| {
        let mut layout = layout.clone();
        *layout.pointer_mut(pointer).expect(pointer) = value;
        layout
    };
    for (pointer, value, why) in [
        ("/variables", json!("none"), "cannot read the layout"),
        ("/variables/0/offset", json!(u64::MAX), "starts at"),
        ("/variables/0/shape", json!([u64::MAX, 9]), "ends beyond"),
        ("/variables/0/shape", json!([1_u64 << 40]), "MB of memory"),
        ("/tables/0/dim", json!(0), "are 0 wide"),
        ("/tables/0/dim", json!(1_u64 << 62), "wide"),
    ] {
        leader.load(&with(pointer, value), |_| {}).await;
        leader.hear_failure(why).await;
    }

    leader
        .load(&with("/tables/0/dim", json!(1 << 24)), |_| {})
        .await;
    leader.link.hear("era: Some").await;
    let mut worker = Caller::<WorkerToShard>::greeted(cluster.address("ps", 0), hello()).await;
    let push = |lane, dense: &[u8], ids: &[u32], rows: &[u8]| {
        let gradient = Gradient {
            dense: blob(dense),
            ids: table_ids(ids),
            rows: blob(rows),
            counts: blob(""),
            skipped: Vec::new(),
        };
        request(
            Some(Push {
                step: 0,
                lane,
                examples: 1,
                gradient,
                pulled_at: 0,
            }),
            None,
        )
    };
    let too_few_ids = TableIds {
        ends: vec![4],
        ..table_ids(&[3])
    };
    for (request, why) in [
        (pull(&[1 << 18]), "a pull of"),
        (pull_of(too_few_ids), "do not fit the ids"),
        (push(7, &[], &[], &[]), "no lane 7"),
        (push(0, &[0; 3], &[], &[]), "dense values"),
        (push(0, &[0; 4], &[], &[]), "tables"),
        (push(0, &[0; 4], &[1], &[0; 4]), "wide"),
        (push(0, &[0; 4], &[0], &[0; 4]), "wide"),
    ] {
        worker.say(request).await;
        assert!(format!("{:?}", worker.hear(why).await).contains("Invalid"));
    }
    worker.say(pull(&[])).await;
    worker.hear("Done").await;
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
        leader.load(&layout, |_| {}).await;
        leader.link.hear("era: Some").await;
        let save = Save {
            checkpoint: era(99),
            version: 9,
            ..Save::default()
        };
        leader.command(CommandKind::Save(save)).await;
        let answer = format!("{:?}", leader.link.hear("checkpoint: ").await);
        assert!(answer.contains(if writes { "ShardSaved" } else { "StorePart" }));
        assert_eq!(files() > before, writes, "{flags} {named}");
    }
}

#[tokio::test]
async fn a_leader_outlives_reports_and_results_that_make_no_sense() {
    let folder = Folder::new();
    let mut job = Endless::new(&folder, Mode::Async, SHAPE, "timeouts.silence_secs=60");
    job.start_all();
    let mut worker =
        Caller::<WorkerToLeader>::greeted(job.cluster.address("worker", 0), hello()).await;
    let Some(leader_to_worker::Kind::WorkAssignment(assigned)) =
        worker.hear("WorkAssignment").await.kind
    else {
        panic!("that was no assignment");
    };
    let most = u64::MAX;
    let ranges = [(most - 5, most), (9, 2)].map(|(start, end)| StepRange { start, end });
    let seconds = Times {
        reading: -1.0,
        computing: 1e308,
        network: f64::NAN,
        waiting: 0.0,
    };
    let report = Report {
        version: most,
        era: assigned.era,
        reaches_shards: true,
        started: true,
        finished: Ledger {
            ranges: ranges.into(),
        },
        clock: most,
        batch_micros: most,
        losses: Losses {
            sum: 1e308,
            rows: most,
        },
        staleness: Staleness {
            sum: most,
            count: most,
            max: most,
        },
        lags: vec![-1.0, 1e308, f64::NAN],
        stats: WorkerStats {
            rows: most,
            seconds,
            aux_seconds: -1e308,
        },
        ..Report::default()
    };
    let result = AuxResult {
        is_of_watch: false,
        number: most,
        result: blob("not JSON"),
    };
    for kind in [
        worker_to_leader::Kind::Report(report),
        worker_to_leader::Kind::AuxResult(result),
        WorkerToLeader::link(LinkKind::Heartbeat(-1.0)),
    ] {
        worker.say(kind).await;
    }
    job.trains("worker 0", 1);
    worker.send(WorkerToLeader::default()).await;
    assert!(worker.error().await.message().contains("no kind"));
    job.trains("worker 0", 1);
    job.audit(0);
}
