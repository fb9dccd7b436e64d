//! `gradwell launch`: a whole cluster on this machine.

mod child;
mod gpus;
mod ports;
mod relay;
mod supervisor;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use tokio::net::TcpSocket;
use tokio::sync::mpsc;
use tracing::info;

use super::flags::{JobFlags, LogFlags, ProcessFlags};
use crate::cluster::{self, Cluster, Identity, Role};
use crate::data;
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::rpc::{Secret, Tls};
use crate::job;
use crate::report::Monitoring;
use crate::runtime::Signals;
use crate::storage;
use child::Spawner;
use supervisor::{Action, Event, Supervisor};

const MAX_PER_ROLE: i64 = 256;

#[derive(clap::Args)]
pub struct Args {
    /// Parameter servers; with 0, each worker also hosts a shard
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_PER_ROLE))]
    ps: u32,
    /// Workers
    #[arg(long, value_name = "M", default_value_t = 2)]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_PER_ROLE))]
    workers: u32,
    /// Add a chief, which leads and also works
    #[arg(long, conflicts_with = "coordinator")]
    chief: bool,
    /// Add a coordinator, which leads and does not work
    #[arg(long)]
    coordinator: bool,
    /// Add an evaluator, which scores each new checkpoint beside the training
    #[arg(long)]
    evaluator: bool,
    /// How often each process is restarted after being killed
    #[arg(long, value_name = "N", default_value_t = 10)]
    max_restarts: u32,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    process: ProcessFlags,
    #[command(flatten)]
    monitoring: Monitoring,
}

pub fn run(args: &Args, log: &LogFlags) -> Result<u8> {
    let job = check(args)?;
    let secret = Secret::load(args.process.token_file.as_deref())?;
    let (cluster, _reservations) = local_cluster(args)?;
    let model_dir = match &args.job.model_dir {
        Some(given) => given.clone(),
        None => announce_new_run()?,
    };
    let spawner = Spawner {
        program: env::current_exe().context("cannot find gradwell's own executable")?,
        flags: shared_flags(args, log, &cluster, &model_dir),
        secret,
        // A job that names one GPU means it by the number that it has here.
        gpus: match job.model.device.is_some_and(|device| device.contains(':')) {
            true => BTreeMap::new(),
            false => gpus::deal(cluster.members.keys().copied(), &gpus::visible()),
        },
        http: Some(cluster.leader()).zip(args.monitoring.http.clone()),
        log_format: log.log_format,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(supervise(&cluster, &spawner, args.max_restarts))
}

/// Reports a mistake once, and not from every child.
fn check(args: &Args) -> Result<job::Job> {
    ensure!(
        args.workers > 0 || args.chief,
        "--workers is 0, so nobody would train; use at least 1, or add --chief"
    );
    let config = args.job.config.as_deref().context(
        "launch needs a job; try: gradwell launch --ps 1 --workers 2 --config configs/census.json",
    )?;
    let loaded = job::load(config, &args.job.sets)?;
    ensure!(
        args.workers > 0 || loaded.job.train.chief_works,
        "--workers is 0 and train.chief_works is false, so nobody would train; use at least 1 worker"
    );
    let root = args.job.root(&loaded.data_root);
    // A job that resumes reads the files of its survey, whatever else its paths lead to by now.
    let stored = args.job.model_dir.as_deref().map(ModelDir::at);
    if stored.is_none_or(|stored| !matches!(stored.record(), Ok(Some(_)))) {
        data::list_files(&loaded.job.with_fixed_files(), root)?;
    }
    let data = loaded.job.data.as_ref();
    ensure!(
        !args.evaluator || loaded.job.holds_out() || data.is_none_or(|data| !data.eval.is_empty()),
        "the job has no rows for --evaluator to score; set data.eval or data.holdout"
    );
    Tls::load(&args.process.tls)?.map_or(Ok(()), |tls| tls.can_listen())?;
    Ok(loaded.job)
}

fn announce_new_run() -> Result<PathBuf> {
    let folder = storage::new_run_dir()?;
    let shown = folder.display();
    info!(model_dir = %shown, "saving to {shown}; to resume, add --model_dir {shown}");
    Ok(folder)
}

fn local_cluster(args: &Args) -> Result<(Cluster, Vec<TcpSocket>)> {
    let counts = [
        (Role::Chief, args.chief.into()),
        (Role::Coordinator, args.coordinator.into()),
        (Role::Ps, args.ps),
        (Role::Worker, args.workers),
        (Role::Evaluator, args.evaluator.into()),
    ];
    let identities: Vec<_> = (counts.into_iter())
        .flat_map(|(role, count)| (0..count).map(move |index| Identity { role, index }))
        .collect();
    let (addresses, reservations) =
        ports::reserve(identities.len()).context("cannot find free ports on loopback")?;
    let members = identities.into_iter().zip(addresses).collect();
    let cluster = Cluster {
        members,
        ..Cluster::local()
    };
    Ok((cluster, reservations))
}

/// Everything on a child's command line but its own name.
fn shared_flags(args: &Args, log: &LogFlags, cluster: &Cluster, model_dir: &Path) -> Vec<OsString> {
    let tls = &args.process.tls;
    let mut flags = Vec::from_iter(tls.tls_mutual.then(|| "--tls_mutual".into()));
    let mut add = |name: &str, value: &dyn AsRef<OsStr>| {
        // One word, since a value may begin with a dash.
        let mut flag = OsString::from(format!("--{name}="));
        flag.push(value);
        flags.push(flag);
    };
    for (name, path) in [
        ("config", &args.job.config),
        ("data_root", &args.job.data_root),
        ("config_dir", &args.job.config_dir),
        ("python", &args.job.python),
        ("tls_ca", &tls.tls_ca),
        ("tls_cert", &tls.tls_cert),
        ("tls_key", &tls.tls_key),
    ] {
        path.iter().for_each(|path| add(name, path));
    }
    tls.tls_name.iter().for_each(|name| add("tls_name", name));
    add("model_dir", &model_dir);
    args.job.sets.iter().for_each(|set| add("set", set));
    let threads = args.process.threads.unwrap_or_else(|| share_of_cores(args));
    add("threads", &threads.to_string());
    add("log_format", &flag_value(&log.log_format));
    add("log_level", &flag_value(&log.log_level));
    let mut hosts: BTreeMap<Role, Vec<&str>> = BTreeMap::new();
    for (member, address) in &cluster.members {
        hosts.entry(member.role).or_default().push(address);
    }
    for (role, list) in hosts {
        add(&format!("{}_hosts", role.name()), &list.join(","));
    }
    let in_the_clear = args.process.no_encryption || args.process.insecure;
    flags.extend((in_the_clear && tls.tls_ca.is_none()).then(|| "--no_encryption".into()));
    flags.extend(args.process.tcp_only.then(|| "--tcp_only".into()));
    flags.extend((args.monitoring.no_monitoring).then(|| "--no_monitoring".into()));
    flags
}

fn share_of_cores(args: &Args) -> usize {
    (cluster::cores() / (args.workers as usize + usize::from(args.chief))).max(1)
}

fn flag_value(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no value is skipped");
    value.get_name().to_owned()
}

async fn supervise(cluster: &Cluster, spawner: &Spawner, max_restarts: u32) -> Result<u8> {
    let mut signals = Signals::new()?;
    let (exits, mut exited) = mpsc::channel(cluster.members.len());
    let mut children = BTreeMap::new();
    let (mut supervisor, mut actions) = Supervisor::new(cluster, max_restarts);
    loop {
        for action in actions {
            match action {
                Action::Start(who) => {
                    let child = spawner.start(who, exits.clone())?;
                    let (pid, address) = (child.pid, &cluster.members[&who]);
                    info!(child = %who, pid, address, "started {who} at {address}, pid {pid}");
                    children.insert(who, child);
                }
                Action::Signal(who, signal) => children[&who].signal(signal),
                Action::Exit(code) => return Ok(code),
            }
        }
        let deadline = supervisor.deadline();
        let timer = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into());
        let event = tokio::select! {
            // A signal to the whole job comes before the exits that it causes.
            biased;
            number = signals.next() => match number {
                libc::SIGINT | libc::SIGQUIT => Event::Interrupt,
                _ => Event::Terminate,
            },
            Some((who, termination)) = exited.recv() => Event::Ended(who, termination),
            () = timer, if deadline.is_some() => Event::Deadline,
        };
        actions = supervisor.handle(Instant::now(), event);
    }
}
