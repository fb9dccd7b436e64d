//! Flags that several commands share.

use std::any::TypeId;
use std::io;
use std::path::{Path, PathBuf};

use clap::Arg;
use clap::builder::{PathBufValueParser, RangedU64ValueParser, TypedValueParser};

use crate::distributed::rpc::TlsArgs;
use crate::job::DataRoot;
use crate::report::logging::{Format, Level};
use crate::storage::{check_scheme, is_remote};

pub const MAX_THREADS: u64 = 1024;
/// The arguments that may name a place on S3.
const REMOTE_PATHS: [&str; 5] = ["data", "eval", "data_root", "config_dir", "model_dir"];

/// Keeps any argument that is a path from taking a URL for a folder on the disk.
pub fn refuse_urls(arg: Arg) -> Arg {
    if arg.get_value_parser().type_id() != TypeId::of::<PathBuf>() {
        return arg;
    }
    let may_be_remote = REMOTE_PATHS.contains(&arg.get_id().as_str());
    arg.value_parser(PathBufValueParser::new().try_map(move |path| {
        check_scheme(&path)?;
        match is_remote(&path) && !may_be_remote {
            true => Err(io::Error::other(
                "it cannot be on S3; give a path on a disk",
            )),
            false => Ok(path),
        }
    }))
}

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Job flags")]
pub struct JobFlags {
    /// The job file. Only the leader needs it, and every worker and evaluator of a Python model
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where checkpoints and the summary go; the same folder again resumes [default: a new one under runs/]
    #[arg(long, value_name = "DIR")]
    pub model_dir: Option<PathBuf>,
    /// Where this machine has the job's data, with or without the paths' leading folders
    #[arg(long, value_name = "DIR")]
    pub data_root: Option<PathBuf>,
    /// Where the job's relative data paths start, if --config is a copy [default: the job file's folder]
    #[arg(long, value_name = "DIR")]
    pub config_dir: Option<PathBuf>,
    /// Override a key of the job, as in train.epochs=3. The value is JSON, else a string. Repeatable
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub sets: Vec<String>,
    /// The interpreter for a Python model [default: python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
}

/// For a command that runs a trained model.
#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Python model flags")]
pub struct PythonFlags {
    /// The job file, which names the code to run; a model_dir never does
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The interpreter [default: python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
}

impl JobFlags {
    pub fn root(&self, job_folder: &Path) -> DataRoot {
        match &self.data_root {
            Some(folder) => DataRoot::explicit(folder),
            None => self.config_dir.as_deref().unwrap_or(job_folder).into(),
        }
    }
}

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Process flags")]
pub struct ProcessFlags {
    /// Threads for arithmetic in each process; no result depends on it, but it is the default of a new job's model.threads [default: the cores, or the CPU limit]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Option<usize>,
    /// A file holding the job's shared secret, in place of GRADWELL_TOKEN [default: your own, for loopback only]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Send everything in the clear, on a network you trust; callers still need the secret
    #[arg(long, conflicts_with = "tls_ca")]
    pub no_encryption: bool,
    /// Like --no_encryption, and unless a secret is given, let anyone in, also beyond loopback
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
