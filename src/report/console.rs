//! Where everything that is shown goes: results to stdout, progress to stderr, and the rest to the
//! page and the files.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::json;
use tracing::{info, warn};

use super::live::LiveState;
use super::record::{Entry, Recorder};
use super::token::PageKey;
use super::{http, output, progress};
use crate::distributed::control::{Telemetry, TrainingEvent};
use crate::distributed::protocol::Watched;

const FREE_LOOPBACK_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Monitoring flags")]
pub struct Monitoring {
    /// Where to serve the live page and /metrics, to anyone who can reach it [default: a free port on loopback, with a token]
    #[arg(long, value_name = "HOST:PORT")]
    pub http: Option<String>,
    /// Serve no page and no /metrics, and write no TensorBoard events, metrics.jsonl or report.html
    #[arg(long, conflicts_with = "http")]
    pub no_monitoring: bool,
}

impl Monitoring {
    pub fn check(&self) -> Result<()> {
        if let Some(address) = &self.http {
            TcpListener::bind(address).map_err(|error| cannot_serve(address, error.into()))?;
        }
        Ok(())
    }
}

fn cannot_serve(address: &str, error: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "cannot serve at --http {address}: {error:#}; give a free HOST:PORT of this machine, or \
         port 0 for any"
    )
}

pub struct Console {
    json: bool,
    /// `None` when monitoring is off.
    live: Option<Arc<LiveState>>,
    http: Option<SocketAddr>,
    /// What follows that address in the log: the token, where one is needed.
    prefix: String,
    /// From the first time that this process leads.
    recorder: Option<Recorder>,
}

impl Console {
    pub fn new(json: bool, monitoring: &Monitoring, page_key: String) -> Result<Self> {
        let live = (!monitoring.no_monitoring).then(Arc::<LiveState>::default);
        let served =
            (live.clone()).map(|live| serve(monitoring.http.as_deref(), PageKey(page_key), live));
        let (http, prefix) = served.transpose()?.flatten().unzip();
        Ok(Self {
            json,
            http,
            prefix: prefix.unwrap_or_default(),
            live,
            recorder: None,
        })
    }

    pub fn page(&self) -> Option<SocketAddr> {
        self.http
    }

    pub fn show(&mut self, telemetry: Telemetry) {
        let line = match telemetry {
            Telemetry::Progress(now) => return progress::show(&now, self.json),
            Telemetry::ProcessStatus(status) => {
                if let Some(live) = &self.live {
                    live.set_status(status);
                }
                return;
            }
            Telemetry::TrainingEvent(event) => return self.record(Entry::TrainingEvent(event)),
            Telemetry::Evaluated { step, metrics } => {
                progress::evaluated(step, &metrics);
                return self.record(Entry::Evaluated(step, metrics));
            }
            Telemetry::Watched(watched) if self.json => json!(watched).to_string(),
            Telemetry::Watched(Watched { step, name, values }) => {
                let values: Vec<_> = values.iter().map(|value| format!("{value:.4}")).collect();
                format!("step {step}: {name} = [{}]", values.join(", "))
            }
            Telemetry::Score(score) => score.to_string(),
            Telemetry::Summary(summary) => {
                output::bar(None);
                summary.to_string()
            }
        };
        output::result(&line);
    }

    fn record(&mut self, entry: Entry) {
        if let (Entry::TrainingEvent(TrainingEvent::Ended { status, .. }), Some(live)) =
            (&entry, &self.live)
        {
            live.set_end(status);
        }
        if let (Entry::TrainingEvent(TrainingEvent::Claimed { .. }), Some(live)) =
            (&entry, &self.live)
        {
            if let Some(address) = self.http {
                let page = format!("{address}{}", self.prefix);
                info!(page, "live page at http://{page}/");
            }
            if self.recorder.is_none() {
                let started = Recorder::start(live.clone());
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
fn serve(
    chosen: Option<&str>,
    key: PageKey,
    live: Arc<LiveState>,
) -> Result<Option<(SocketAddr, String)>> {
    let served = http::serve(
        chosen.unwrap_or(FREE_LOOPBACK_PORT),
        key,
        chosen.is_none(),
        live,
    );
    match (served, chosen) {
        (Ok((address, prefix)), _) => {
            let http = format!("{address}{prefix}");
            info!(http, "metrics at http://{http}/metrics");
            if !address.ip().is_loopback() {
                warn!("anyone who reaches {address} can read the page and the metrics");
            }
            Ok(Some((address, prefix)))
        }
        (Err(error), Some(address)) => Err(cannot_serve(address, error)),
        (Err(error), None) => {
            warn!("no live page and no metrics: {error:#}");
            Ok(None)
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        output::bar(None);
        // First, so that an open page gets the last points too.
        self.recorder = None;
        if let Some(live) = &self.live {
            live.close();
        }
    }
}
