//! No subcommand: take this process's role and run it.

use anyhow::Result;

use super::flags::{JobFlags, LogFlags, ProcessFlags};
use crate::cluster::{self, ClusterArgs};
use crate::report::Monitoring;
use crate::report::logging::Format;
use crate::role;
use crate::rpc::Secret;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub job: JobFlags,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub process: ProcessFlags,
    /// Make this worker compute so many times slower, to see what a straggler does
    #[arg(long, value_name = "FACTOR", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub slowdown: u16,
    #[command(flatten)]
    pub monitoring: Monitoring,
}

pub fn run(args: Args, log: &LogFlags) -> Result<u8> {
    role::run(role::Options {
        cluster: cluster::resolve(&args.cluster, &cluster::process_env)?,
        config: args.job.config,
        sets: args.job.sets,
        model_dir: args.job.model_dir,
        data_root: args.job.data_root,
        threads: args.process.threads,
        secret: Secret::load(args.process.token_file.as_deref())?,
        insecure: args.process.insecure,
        slowdown: args.slowdown.into(),
        monitoring: args.monitoring,
        json_logs: log.log_format == Format::Json,
    })
}
