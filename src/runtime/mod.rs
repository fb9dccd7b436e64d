//! Runs this process's role: the thin shell of sockets, threads and clocks around `control`.

mod driver;
mod executor;
pub mod memory;
mod placement;
mod signals;
#[cfg(test)]
mod simulation;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tracing::{debug, error, info};

use crate::cluster::{self, Cluster, Role};
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::control::{Process, Settings};
use crate::distributed::protocol::{Code, Peer};
use crate::distributed::rpc::{self, Network, Secret, Tls};
use crate::engine::Python;
use crate::engine::python::EVAL;
use crate::job::{self, DataRoot, Job};
use crate::kernels;
use crate::report::{Console, Monitoring};
use crate::storage::absolute_text;
use executor::Executor;
pub use executor::{begins_anew, open_record, rehearse, reopen, replayed};
pub use signals::Signals;

pub struct Options {
    pub cluster: Cluster,
    pub config: Option<PathBuf>,
    pub sets: Vec<String>,
    pub model_dir: Option<PathBuf>,
    pub data_root: Option<PathBuf>,
    pub config_dir: Option<PathBuf>,
    pub python: Option<PathBuf>,
    pub threads: Option<usize>,
    pub secret: Secret,
    pub tls: Option<Tls>,
    pub insecure: bool,
    pub no_encryption: bool,
    pub tcp_only: bool,
    pub json_logs: bool,
    pub slowdown: f64,
    pub monitoring: Monitoring,
}

/// Returns the exit code. An error is a mistake found before the process met any peer.
pub fn run(options: Options) -> Result<u8> {
    let mut settings = settings(&options)?;
    let threads = options.threads.unwrap_or_else(cluster::cores);
    let is_on_loopback =
        settings.me.is_on_loopback() && settings.shards.iter().all(Peer::is_on_loopback);
    let is_crowded = threads == 1 && is_on_loopback && settings.join.is_none();
    if matches!(
        settings.me.identity().role,
        Role::Worker | Role::Chief | Role::Evaluator
    ) {
        debug!(threads, "compute threads: {threads}");
        kernels::set_threads(threads);
        // Images are decoded on rayon's threads, beside the step.
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build_global()?;
    }
    let python = own_python(&options, &settings, threads)?;
    let executor = Arc::new(Executor::on_disk(python, options.slowdown));
    let outcome = block_on(async {
        let signals = Signals::new()?;
        memory::stop_before_exit();
        let (network, events) = Network::new(options.secret.clone(), options.insecure);
        let network = network
            .with_tls(options.tls)
            .with_no_encryption(options.no_encryption)
            .with_tcp_only(options.tcp_only);
        listen(&network, &options.cluster, &mut settings).await?;
        let console = Console::new(
            options.json_logs,
            &options.monitoring,
            options.secret.page_key(),
        )?;
        settings.page = console.page();
        let process = Process::new(settings);
        anyhow::Ok(
            driver::drive(
                process,
                executor.clone(),
                network,
                events,
                signals,
                console,
                placement::Placement::new(is_crowded),
            )
            .await,
        )
    })?;
    executor.python.stop();
    let mut outcome = outcome?;
    if let (Code::Terminated, Some(failure)) = (outcome.code, memory::failure()) {
        outcome = failure;
    }
    match outcome.code {
        Code::Done | Code::Terminated => info!("{}", outcome.message),
        Code::Failed | Code::BadInput | Code::PeerAway => error!("{}", outcome.message),
    }
    Ok(outcome.code as u8)
}

/// Finds the mistakes that [`run`] would before it meets a peer, but answers nobody.
pub fn check(options: Options) -> Result<()> {
    settings(&options)?;
    options.monitoring.check()?;
    let Some(address) = &options.cluster.address else {
        return Ok(());
    };
    block_on(async {
        let (network, _) = Network::new(options.secret, options.insecure);
        network.with_tls(options.tls).bind(address).await.map(drop)
    })?
}

/// Runs `future` on this thread. A read or a name lookup that it leaves hanging is not waited for.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let output = runtime.block_on(future);
    runtime.shutdown_background();
    Ok(output)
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
    let me = Peer::new(cluster.me, cluster.address.clone().unwrap_or_default());
    let role = me.identity().role;
    let mut shards: Vec<_> = cluster
        .shards()
        .into_iter()
        .map(|(identity, address)| Peer::new(identity, address))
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
    let model_dir = options
        .model_dir
        .as_deref()
        .map(absolute_text)
        .transpose()?;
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
            vec![me.identity()]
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
            .map(absolute_text)
            .transpose()?
            .map(DataRoot::explicit)
            .or(job_root),
        page: None,
        job,
        model_dir,
        shards,
        me,
    })
}

/// The job that this process was given, with the folder that its paths start from. A leader
/// without a job file takes the job stored in `model_dir`.
fn own_job(options: &Options, model_dir: Option<&str>) -> Result<Option<(Job, DataRoot)>> {
    if let Some(config) = &options.config {
        let loaded = job::load(config, &options.sets)?;
        let folder = absolute_text(options.config_dir.as_ref().unwrap_or(&loaded.data_root))?;
        return Ok(Some((loaded.job, DataRoot::from(&folder))));
    }
    if !options.cluster.is_chief() {
        return Ok(None);
    }
    let stored = model_dir.map(|dir| ModelDir::at(dir.as_ref()).record());
    match stored.transpose()?.flatten() {
        Some(record) => Ok(Some((
            record.job.with_sets(&options.sets)?,
            record.data_root(None),
        ))),
        None => bail!(
            "{} leads, so it needs a job file; try: gradwell {}--config configs/toy.json",
            options.cluster.me,
            match options.cluster.is_local() {
                true => String::new(),
                false => format!("--job_name {} ", options.cluster.me.role.name()),
            }
        ),
    }
}

/// Only a job file of this process's own can name code to run.
fn own_python(options: &Options, settings: &Settings, threads: usize) -> Result<Python> {
    let (Some(config), Some(job), Some(root)) =
        (&options.config, &settings.job, &settings.data_root)
    else {
        return Ok(Python::default());
    };
    let python = Python::new(
        job,
        config,
        &root.folder,
        options.python.as_deref(),
        threads,
    )?;
    Ok(match settings.me.identity().role {
        Role::Evaluator => python.for_split(EVAL),
        _ => python,
    })
}
