//! `gradwell status`: what a running job is doing, through any of its members.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::timeout;

use super::trained::to_stdout;
use crate::protocol::Snapshot;
use crate::report;
use crate::rpc::{Network, Secret, Standing, Tls, TlsArgs};

const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// A member, shard 0 and the leader make three. More are needed only while the leader changes.
const MAX_ASKED: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Any member's host:port, as the cluster lists it
    address: String,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// A file holding the job's shared secret, in place of GRADWELL_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let (network, _) = Network::new(Secret::load(args.token_file.as_deref())?, false);
    let network = network.with_tls(Tls::load(&args.tls)?);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let snapshot = runtime.block_on(find_leader(&network, &args.address));
    // A name lookup that hangs must not keep the process.
    runtime.shutdown_background();
    let text = match args.json {
        true => serde_json::to_string(&snapshot?)? + "\n",
        false => report::table(&snapshot?),
    };
    to_stdout(|out| Ok(out.write_all(text.as_bytes())?))
}

async fn find_leader(network: &Network, first: &str) -> Result<Snapshot> {
    let (mut address, mut asked) = (first.to_owned(), first.to_owned());
    for _ in 0..MAX_ASKED {
        let standing = timeout(ANSWER_LIMIT, network.ask_status(&address)).await;
        let standing = standing.unwrap_or_else(|_| Err(anyhow!("no answer in {ANSWER_LIMIT:?}")));
        match standing.with_context(|| format!("cannot get the status from {asked}"))? {
            Standing::Leads(snapshot) => return Ok(*snapshot),
            Standing::Follows(member, Some(next)) => {
                asked = format!("{next}, where {member} looks for the leader");
                address = next;
            }
            Standing::Follows(member, None) => {
                bail!("{member} at {address} is running, but has no leader now; try again shortly")
            }
        }
    }
    bail!("the members do not agree on a leader just now; try again shortly")
}
