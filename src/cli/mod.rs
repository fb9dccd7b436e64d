//! Parses the command line, runs it and turns the outcome into an exit code.

mod check;
mod describe;
mod eval;
mod export;
mod flags;
mod importance;
mod init;
mod inspect;
mod launch;
mod predict;
mod serve;
mod status;
mod stdout;
mod train;
mod trained;
mod whoami;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::ffi::OsString;
use std::process::{self, ExitCode};
use std::{env, io, panic};

use anyhow::Result;
use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::distributed::protocol::Code;
use crate::report::{escape, logging, output};
use crate::runtime;
use flags::LogFlags;

const DONE: u8 = Code::Done as u8;
const FAILED: u8 = Code::Failed as u8;
const BAD_INPUT: u8 = Code::BadInput as u8;
const PEER_AWAY: u8 = Code::PeerAway as u8;
const TERMINATED: u8 = Code::Terminated as u8;

const AFTER_HELP: &str = "\
Examples:
  gradwell init sales.csv --label bought > job.json                write a job for your own table
  gradwell --config configs/census.json                            train in one process
  gradwell launch --ps 1 --workers 2 --config configs/census.json  train on a local cluster
  gradwell --job_name ps                                           be one process of a cluster

Flags take _ or -. Exit codes: 0 done; 1 training failed; 2 bad job, cluster, secret or data;
138 a peer or S3 stayed away, so try again; 143 stopped by a signal.";

/// Trains a model on one machine or many. With no command, takes the role that TF_CONFIG or the
/// cluster flags give this process, and runs it.
#[derive(Parser)]
#[command(name = "gradwell", version = env!("GRADWELL_BUILD"), after_help = AFTER_HELP)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
struct CommandLine {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    train: train::Args,
    #[command(flatten)]
    log: LogFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Look at a table and print a job that trains on it
    #[command(after_help = init::EXAMPLES)]
    Init(Box<init::Args>),
    /// Verify a job, its data and its cluster, and print the model; trains nothing
    #[command(after_help = check::EXAMPLES)]
    Check(Box<train::Args>),
    /// Train on a whole cluster on this machine, on free ports
    #[command(
        after_help = "Example:\n  gradwell launch --ps 2 --workers 4 --config job.json --model_dir run"
    )]
    Launch(Box<launch::Args>),
    /// Print this process's role as JSON; connects to nothing
    #[command(
        after_help = "Example:\n  gradwell whoami --cluster cluster.json --job_name worker --task_index 1"
    )]
    Whoami(whoami::Args),
    /// Print a trained model's metrics as JSON
    #[command(after_help = "Example:\n  gradwell eval --model_dir run test.csv")]
    Eval(eval::Args),
    /// Print a trained model's prediction for each row, as CSV, JSON Lines or Parquet
    #[command(after_help = predict::EXAMPLES)]
    Predict(predict::Args),
    /// Answer requests over HTTP with a model's predictions, and take up each new checkpoint
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Args),
    /// Write a trained model as an ONNX or safetensors file
    #[command(
        after_help = "Example:\n  gradwell export --model_dir run --format onnx --output model.onnx"
    )]
    Export(export::Args),
    /// Print what the latest checkpoint holds, as JSON
    #[command(after_help = "Example:\n  gradwell inspect --model_dir run --tensor output/bias")]
    Inspect(inspect::Args),
    /// Print a running job's progress and members, or the state and result of a model_dir
    #[command(
        after_help = "Examples:\n  gradwell status localhost:2222\n  gradwell status --model_dir run"
    )]
    Status(status::Args),
    /// Print a script that completes commands and flags in this shell
    #[command(after_help = describe::COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of job files, for editors
    #[command(after_help = describe::SCHEMA_EXAMPLES)]
    Schema,
}

pub fn main() -> ExitCode {
    runtime::memory::init();
    let line = parse(env::args_os()).unwrap_or_else(|error| {
        // The message quotes the word at fault, which may be a file's name.
        let words = env::args_os().map(|word| escape(&word.to_string_lossy()).into_owned());
        parse(words).err().unwrap_or(error).exit()
    });
    logging::init(line.log.log_format, line.log.log_level);
    exit_on_panic();
    let trains = matches!(line.command, None | Some(Command::Launch(_)));
    let code = run(line).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        if trains && crate::storage::outages() > 0 {
            PEER_AWAY
        } else {
            BAD_INPUT
        }
    });
    output::flush();
    ExitCode::from(code)
}

fn run(line: CommandLine) -> Result<u8> {
    let outcome = match line.command {
        None => return train::run(&line.train, &line.log),
        Some(Command::Launch(args)) => return launch::run(&args, &line.log),
        Some(Command::Init(args)) => init::run(&args),
        Some(Command::Check(args)) => check::run(&args),
        Some(Command::Completions { shell }) => describe::completions(shell),
        Some(Command::Schema) => describe::schema(),
        Some(Command::Whoami(args)) => whoami::run(&args),
        Some(Command::Eval(args)) => eval::run(args),
        Some(Command::Predict(args)) => predict::run(args),
        Some(Command::Serve(args)) => serve::run(args),
        Some(Command::Export(args)) => export::run(&args),
        Some(Command::Status(args)) => status::run(&args),
        Some(Command::Inspect(args)) => inspect::run(args),
    };
    match outcome {
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ => Ok(DONE),
    }
}

/// As in `gradwell predict ... | head`, where the reader has all it wants.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|e| e.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// A panic on any thread ends the process, so that no peer waits for a half-dead one.
fn exit_on_panic() {
    panic::set_hook(Box::new(|info| {
        if crate::data::is_guarded() {
            return;
        }
        let place = info.location().map(ToString::to_string).unwrap_or_default();
        let reason = info.payload_as_str().unwrap_or_default();
        tracing::error!("panicked at {place}: {reason}");
        let trace = Backtrace::capture();
        if trace.status() == BacktraceStatus::Captured {
            trace.to_string().lines().for_each(output::log);
        }
        output::flush();
        process::exit(FAILED.into());
    }));
}

fn parse(
    words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> clap::error::Result<CommandLine> {
    CommandLine::from_arg_matches(&command().try_get_matches_from(words)?)
}

fn command() -> clap::Command {
    CommandLine::command()
        .mut_args(adapt)
        .mut_subcommands(|subcommand| subcommand.mut_args(adapt))
}

fn adapt(arg: Arg) -> Arg {
    spell_both_ways(flags::refuse_urls(arg))
}

/// Shows a flag with underscores, as TensorFlow's users know it, and accepts dashes too.
fn spell_both_ways(arg: Arg) -> Arg {
    let Some(long) = arg.get_long().filter(|long| long.contains(['-', '_'])) else {
        return arg;
    };
    // clap wants names that live as long as the process.
    let underscores: &str = long.replace('-', "_").leak();
    let dashes: &str = long.replace('_', "-").leak();
    arg.long(underscores).alias(None).alias(dashes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_line(line: &str) -> clap::error::Result<CommandLine> {
        parse(line.split(' '))
    }

    #[test]
    fn flags_take_underscores_or_dashes_and_values_keep_theirs() {
        for line in [
            "gradwell --model_dir a_b-c --task_index 1 --log_level debug",
            "gradwell --model-dir=a_b-c --task-index=1 --log-level=debug",
        ] {
            let parsed = parse_line(line).unwrap();
            assert_eq!(parsed.train.job.model_dir.unwrap().to_str(), Some("a_b-c"));
            assert_eq!(parsed.train.cluster.task_index.as_deref(), Some("1"));
            assert_eq!(parsed.log.log_level, logging::Level::Debug);
        }
    }

    #[test]
    fn log_flags_reach_every_command() {
        let parsed = parse_line("gradwell launch --max-restarts 1 --log-format json").unwrap();
        assert_eq!(parsed.log.log_format, logging::Format::Json);
    }

    #[test]
    fn mistaken_flags_exit_2() {
        for line in [
            "gradwell --confg a",
            "gradwell --threads 0",
            "gradwell --model_dir hdfs://cluster/model",
            "gradwell --data_root dbfs:/data",
            "gradwell launch --model_dir S3://bucket/model",
            "gradwell init https://localhost/a.csv",
            "gradwell init --example census --save_data s3://bucket/data",
            "gradwell predict --model_dir m gs://bucket/a.csv",
            "gradwell --config a launch",
            "gradwell launch --chief --coordinator",
            "gradwell --join a:1 --ps_hosts b:1",
        ] {
            let code = parse_line(line).err().map(|error| error.exit_code());
            assert_eq!(code, Some(BAD_INPUT.into()), "{line}");
        }
    }
}
