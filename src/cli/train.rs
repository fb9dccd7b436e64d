//! No subcommand: take this process's role and run it.

use anyhow::Result;

use super::flags::{JobFlags, LogFlags, ProcessFlags};
use crate::cluster::{self, ClusterArgs};
use crate::report::Monitoring;
use crate::report::logging::Format;
use crate::role;
use crate::rpc::{Secret, Tls};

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

pub fn run(args: Args, log: &LogFlags) -> Result<u8> {
    let mut cluster = cluster::resolve(&args.cluster, &cluster::process_env)?;
    let secret = Secret::load(args.process.token_file.as_deref())?;
    if args.cluster.slurm_jobs.is_some() && secret.is_none() && !args.process.insecure {
        cluster.stay_on_loopback_if_on_one_host();
    }
    role::run(role::Options {
        cluster,
        config: args.job.config,
        sets: args.job.sets,
        model_dir: args.job.model_dir,
        data_root: args.job.data_root,
        threads: args.process.threads,
        secret,
        tls: Tls::load(&args.process.tls)?,
        insecure: args.process.insecure,
        tcp_only: args.process.tcp_only,
        slowdown: args.slowdown.into(),
        monitoring: args.monitoring,
        json_logs: log.log_format == Format::Json,
    })
}
