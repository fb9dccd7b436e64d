//! Runs this process's role: the thin shell of sockets, threads and clocks around `control`.

mod driver;
mod host;
#[cfg(test)]
mod simulation;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::{debug, error, info};

use crate::checkpoint::ModelDir;
use crate::cluster::{self, Cluster, Role};
use crate::control::{Node, Settings};
use crate::job::{self, Job};
use crate::kernels;
use crate::protocol::{Code, Peer};
use crate::report::{Console, Monitoring};
use crate::rpc::{self, Network, Secret, Tls};
use crate::storage;
use host::Host;

pub struct Options {
    pub cluster: Cluster,
    pub config: Option<PathBuf>,
    pub sets: Vec<String>,
    pub model_dir: Option<PathBuf>,
    pub data_root: Option<PathBuf>,
    pub threads: Option<usize>,
    pub secret: Option<Secret>,
    pub tls: Option<Tls>,
    pub insecure: bool,
    pub tcp_only: bool,
    pub json_logs: bool,
    pub slowdown: f64,
    pub monitoring: Monitoring,
}

/// Returns the exit code. An error is a mistake found before the process met any peer.
pub fn run(options: Options) -> Result<u8> {
    let mut settings = settings(&options)?;
    let threads = (options.threads).unwrap_or_else(|| cluster::cores(&cluster::process_env));
    let is_on_loopback =
        settings.me.is_on_loopback() && settings.shards.iter().all(Peer::is_on_loopback);
    let is_crowded = threads == 1 && is_on_loopback && settings.join.is_none();
    if matches!(
        settings.me.identity.role,
        Role::Worker | Role::Chief | Role::Evaluator
    ) {
        debug!(threads, "compute threads: {threads}");
        kernels::set_threads(threads);
        // Pictures are decoded on rayon's threads, beside the step.
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build_global()?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let signals = driver::Signals::new()?;
        let (network, events) = Network::new(options.secret, options.insecure);
        let network = network
            .with_tls(options.tls)
            .with_tcp_only(options.tcp_only);
        listen(&network, &options.cluster, &mut settings).await?;
        let host = Arc::new(Host::on_disk(options.slowdown));
        let console = Console::new(options.json_logs, &options.monitoring)?;
        let node = Node::new(settings);
        anyhow::Ok(driver::drive(node, host, network, events, signals, console, is_crowded).await)
    });
    // A read that blocks for ever must not keep the process.
    runtime.shutdown_background();
    let outcome = outcome?;
    match outcome.code {
        Code::Done | Code::Terminated => info!("{}", outcome.message),
        Code::Failed | Code::BadInput | Code::PeerAway => error!("{}", outcome.message),
    }
    Ok(outcome.code as u8)
}

async fn listen(network: &Network, cluster: &Cluster, settings: &mut Settings) -> Result<()> {
    let me = cluster.me;
    if let Some(address) = &cluster.address {
        network.listen(address).await?;
        info!("this is {me}, listening on {address}");
    } else if let Some(join) = &cluster.join {
        // It needs an address of its own in case it comes to lead.
        let own = SocketAddr::new(rpc::local_ip_towards(join)?, 0);
        let port = network.listen(&own.to_string()).await?.port();
        settings.me.address = SocketAddr::new(own.ip(), port).to_string();
        info!("this is {me}, joining through {join}");
    } else if me.role == Role::Evaluator {
        info!("this is {me}");
    } else {
        info!("this is {me}, alone, with the weights in its own memory");
    }
    Ok(())
}

fn settings(options: &Options) -> Result<Settings> {
    let cluster = &options.cluster;
    let me = Peer {
        identity: cluster.me,
        address: cluster.address.clone().unwrap_or_default(),
    };
    let role = me.identity.role;
    let mut shards: Vec<_> = cluster
        .shards()
        .into_iter()
        .map(|(identity, address)| Peer { identity, address })
        .collect();
    if cluster.is_local() {
        shards.push(me.clone());
    }
    let is_alone = shards.is_empty() && cluster.join.is_none();
    ensure!(
        !is_alone || role != Role::Evaluator || options.model_dir.is_some(),
        "an evaluator outside a cluster needs --model_dir"
    );
    ensure!(
        !is_alone || role == Role::Evaluator,
        "the cluster has no ps and no worker to hold the weights; add one"
    );
    let model_dir = options.model_dir.as_deref().map(absolute).transpose()?;
    let (job, job_root) = own_job(options, model_dir.as_deref())?.unzip();
    let listed = cluster
        .members
        .keys()
        .filter(|m| !matches!(m.role, Role::Ps | Role::Evaluator));
    Ok(Settings {
        incarnation: getrandom::u64().context("the system gives no random numbers")?,
        hosts_shard: shards.contains(&me),
        join: cluster.join.clone(),
        listed: if cluster.is_local() {
            vec![me.identity]
        } else {
            listed.copied().collect()
        },
        is_chief: cluster.is_chief(),
        timeouts: job
            .as_ref()
            .map_or_else(|| job::timeouts(&options.sets), |job| Ok(job.timeouts))?,
        sets: options.sets.clone(),
        data_root: options
            .data_root
            .as_deref()
            .map(absolute)
            .transpose()?
            .or(job_root),
        job,
        model_dir,
        shards,
        me,
    })
}

/// The job that this process was given, with the folder that its paths start from. A leader
/// without a job file takes the job stored in `model_dir`.
fn own_job(options: &Options, model_dir: Option<&str>) -> Result<Option<(Job, String)>> {
    if let Some(config) = &options.config {
        let loaded = job::load(config, &options.sets)?;
        return Ok(Some((loaded.job, absolute(&loaded.data_root)?)));
    }
    if !options.cluster.is_chief() {
        return Ok(None);
    }
    let stored = model_dir.map(|dir| ModelDir::new(storage::open(dir.as_ref())).record());
    match stored.transpose()?.flatten() {
        Some(record) => Ok(Some((
            record.job.with_sets(&options.sets)?,
            record.data_root,
        ))),
        None => bail!(
            "{} leads, so it needs a job file. Try:\n  gradwell {}--config configs/toy.json",
            options.cluster.me,
            match options.cluster.is_local() {
                true => String::new(),
                false => format!("--job_name {} ", options.cluster.me.role.name()),
            }
        ),
    }
}

/// Paths travel to other processes, as text.
fn absolute(path: &Path) -> Result<String> {
    let full = storage::absolute(path).with_context(|| format!("bad path {}", path.display()))?;
    let text = full
        .to_str()
        .with_context(|| format!("{} is not UTF-8; rename it", full.display()))?;
    Ok(text.to_owned())
}
