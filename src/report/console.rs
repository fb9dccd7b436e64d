//! Where everything that is shown goes: results to stdout, progress to stderr, and the rest to the
//! page and the files.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::json;
use tracing::{info, warn};

use super::board::Board;
use super::record::{Entry, Recorder};
use super::{http, progress};
use crate::control::{Chronicle, Shown};
use crate::protocol::Watched;

const FREE_LOOPBACK_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Monitoring flags")]
pub struct Monitoring {
    /// Where to serve the live page and /metrics, to anyone who can reach it [default: a free port on loopback]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// Serve no page and no /metrics, and write no TensorBoard events, metrics.jsonl or report.html
    #[arg(long, conflicts_with = "http")]
    pub no_monitoring: bool,
}

pub struct Console {
    json: bool,
    /// `None` when monitoring is off.
    board: Option<Arc<Board>>,
    http: Option<SocketAddr>,
    /// From the first time that this process leads.
    recorder: Option<Recorder>,
}

impl Console {
    pub fn new(json: bool, monitoring: &Monitoring) -> Result<Self> {
        let board = (!monitoring.no_monitoring).then(Arc::<Board>::default);
        let http = board
            .clone()
            .map(|board| serve(monitoring.http.as_deref(), board));
        Ok(Self {
            json,
            http: http.transpose()?.flatten(),
            board,
            recorder: None,
        })
    }

    pub fn show(&mut self, shown: Shown) {
        let line = match shown {
            Shown::Progress(now) => return progress::show(&now, self.json),
            Shown::Overview(overview) => {
                return self
                    .board
                    .iter()
                    .for_each(|board| board.post(overview.clone()));
            }
            Shown::Chronicle(entry) => return self.record(Entry::Chronicle(entry)),
            Shown::Evaluated { step, metrics } => {
                progress::evaluated(step, &metrics);
                return self.record(Entry::Evaluated(step, metrics));
            }
            Shown::Watched(watched) if self.json => json!(watched).to_string(),
            Shown::Watched(Watched { step, name, values }) => {
                let values: Vec<_> = values.iter().map(|value| format!("{value:.4}")).collect();
                format!("step {step}: {name} = [{}]", values.join(", "))
            }
            Shown::Score(score) => score.to_string(),
            Shown::Summary(summary) => {
                progress::clear();
                summary.to_string()
            }
        };
        // Losing the reader is no reason to stop training.
        progress::suspend(|| drop(writeln!(io::stdout(), "{line}")));
    }

    fn record(&mut self, entry: Entry) {
        if let (Entry::Chronicle(Chronicle::Claimed { .. }), Some(board)) = (&entry, &self.board) {
            if let Some(address) = self.http {
                info!(page = %address, "live page at http://{address}/");
            }
            if self.recorder.is_none() {
                let started = Recorder::start(board.clone());
                self.recorder = started
                    .inspect_err(|error| warn!("no curves: {error:#}"))
                    .ok();
            }
        }
        if let Some(recorder) = &self.recorder {
            recorder.add(entry);
        }
    }
}

/// Failing is an error only at an address that the user chose.
fn serve(chosen: Option<&str>, board: Arc<Board>) -> Result<Option<SocketAddr>> {
    match (
        http::serve(chosen.unwrap_or(FREE_LOOPBACK_PORT), board),
        chosen,
    ) {
        (Ok(address), _) => {
            info!(http = %address, "metrics at http://{address}/metrics");
            if !address.ip().is_loopback() {
                warn!("anyone who reaches {address} can read the page and the metrics");
            }
            Ok(Some(address))
        }
        (Err(error), Some(address)) => Err(anyhow!(
            "cannot serve at --http {address}: {error:#}; give a free HOST:PORT of this machine, \
             or port 0 for any"
        )),
        (Err(error), None) => {
            warn!("no live page and no metrics: {error:#}");
            Ok(None)
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        progress::clear();
    }
}
