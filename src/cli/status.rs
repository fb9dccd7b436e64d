//! `gradwell status`: what a running job is doing, through any of its members, or what a
//! `model_dir` shows.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use tokio::time::timeout;

use super::stdout::print_lines;
use crate::distributed::protocol::JobStatus;
use crate::distributed::rpc::{Network, Secret, StatusAnswer, Tls, TlsArgs};
use crate::job::DataRoot;
use crate::report::{self, FolderStatus};
use crate::runtime::block_on;

const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// A member, shard 0 and the leader make three. More are needed only while the leader changes.
const MAX_ASKED: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Any member's host:port, as the cluster lists it
    #[arg(required_unless_present = "model_dir", conflicts_with = "model_dir")]
    address: Option<String>,
    /// Describe the job in this folder, running or ended
    #[arg(long, value_name = "DIR")]
    model_dir: Option<PathBuf>,
    /// With --model_dir: where this machine has the files that the job follows
    #[arg(long, value_name = "DIR", requires = "model_dir")]
    data_root: Option<PathBuf>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// A file holding the job's shared secret, in place of GRADWELL_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Ask in the clear, for a job that was started with --insecure
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    tls: TlsArgs,
}

pub fn run(args: &Args) -> Result<()> {
    match (&args.address, &args.model_dir) {
        (Some(address), _) => print(&ask(address, args)?, report::table, args),
        (None, Some(path)) => {
            let root = args.data_root.clone().map(DataRoot::explicit);
            print(&FolderStatus::read(path, root)?, FolderStatus::lines, args)
        }
        (None, None) => unreachable!("clap requires one of them"),
    }
}

fn print<T: Serialize>(status: &T, lines: fn(&T) -> Vec<String>, args: &Args) -> Result<()> {
    print_lines(match args.json {
        true => vec![serde_json::to_string(status)?],
        false => lines(status),
    })
}

fn ask(address: &str, args: &Args) -> Result<JobStatus> {
    let (network, _) = Network::new(Secret::load(args.token_file.as_deref())?, args.insecure);
    let network = network.with_tls(Tls::load(&args.tls)?);
    block_on(find_leader(&network, address))?
}

async fn find_leader(network: &Network, first: &str) -> Result<JobStatus> {
    let (mut address, mut asked) = (first.to_owned(), first.to_owned());
    for _ in 0..MAX_ASKED {
        let answer = timeout(ANSWER_LIMIT, network.ask_status(&address)).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer in {ANSWER_LIMIT:?}")));
        match answer.with_context(|| format!("cannot get the status from {asked}"))? {
            StatusAnswer::Leads(status) => return Ok(*status),
            StatusAnswer::Follows(member, Some(next)) => {
                asked = format!("{next}, where {member} looks for the leader");
                address = next;
            }
            StatusAnswer::Follows(member, None) => {
                bail!("{member} at {address} is running, but has no leader now; try again shortly")
            }
        }
    }
    bail!("the members do not agree on a leader just now; try again shortly")
}
