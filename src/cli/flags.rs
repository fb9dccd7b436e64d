//! Flags that several commands share.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;

use crate::report::logging::{Format, Level};
use crate::rpc::TlsArgs;

const MAX_THREADS: u64 = 1024;

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Job flags")]
pub struct JobFlags {
    /// The job file. Only the leader needs it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where checkpoints and the summary go; the same folder again resumes [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    pub model_dir: Option<PathBuf>,
    /// Where the job's relative data paths start on this machine [default: the job file's folder]
    #[arg(long, value_name = "DIR")]
    pub data_root: Option<PathBuf>,
    /// Override a key of the job, as in train.epochs=3. The value is JSON, else a string. Repeatable
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub sets: Vec<String>,
}

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Process flags")]
pub struct ProcessFlags {
    /// Threads for arithmetic in each process; results do not depend on it [default: the cores, or the CPU limit]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Option<usize>,
    /// A file holding the job's shared secret, in place of GRADWELL_TOKEN
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Listen beyond loopback without a secret
    #[arg(long)]
    pub insecure: bool,
    /// Use TCP between processes on one machine too, in place of Unix sockets and shared memory
    #[arg(long)]
    pub tcp_only: bool,
    #[command(flatten)]
    pub tls: TlsArgs,
}

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Log flags")]
pub struct LogFlags {
    /// Plain lines, or one JSON object a line
    #[arg(
        long,
        global = true,
        value_enum,
        value_name = "FORMAT",
        default_value_t
    )]
    pub log_format: Format,
    /// How much to log; debug adds each lease, push and retry
    #[arg(long, global = true, value_enum, value_name = "LEVEL", default_value_t)]
    pub log_level: Level,
}
