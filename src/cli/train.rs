//! No subcommand: take this process's role and run it.

use anyhow::Result;

use super::flags::{JobFlags, LogFlags, ProcessFlags};
use crate::cluster::{self, ClusterArgs};
use crate::distributed::rpc::{Secret, Tls};
use crate::report::Monitoring;
use crate::report::logging::Format;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub job: JobFlags,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub process: ProcessFlags,
    /// Make this worker compute so many times slower, to see what a straggler does
    #[arg(help_heading = "Process flags")]
    #[arg(long, value_name = "FACTOR", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub slowdown: u16,
    #[command(flatten)]
    pub monitoring: Monitoring,
}

pub fn run(args: &Args, log: &LogFlags) -> Result<u8> {
    runtime::run(options(args, log.log_format)?)
}

pub fn options(args: &Args, log_format: Format) -> Result<runtime::Options> {
    let mut cluster = cluster::resolve(&args.cluster, &cluster::process_env)?;
    let token_file = args.process.token_file.as_deref();
    let secret = match cluster.address.is_some() || cluster.join.is_some() {
        true => Secret::load(token_file)?,
        // Only its page needs one, so it leaves no file behind.
        false => Secret::given(token_file)?.map_or_else(Secret::random, Ok)?,
    };
    if args.cluster.slurm_jobs.is_some() && !secret.is_given() && !args.process.insecure {
        cluster.stay_on_loopback_if_on_one_host();
    }
    Ok(runtime::Options {
        cluster,
        config: args.job.config.clone(),
        sets: args.job.sets.clone(),
        model_dir: args.job.model_dir.clone(),
        data_root: args.job.data_root.clone(),
        config_dir: args.job.config_dir.clone(),
        python: args.job.python.clone(),
        threads: args.process.threads,
        secret,
        tls: Tls::load(&args.process.tls)?,
        insecure: args.process.insecure,
        no_encryption: args.process.no_encryption,
        tcp_only: args.process.tcp_only,
        slowdown: args.slowdown.into(),
        monitoring: args.monitoring.clone(),
        json_logs: log_format == Format::Json,
    })
}
