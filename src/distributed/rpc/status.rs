//! The calls that only look: `Monitor.Status` and the standard health service.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::Network;
use super::access::Purpose;
use super::link::Failure;
use super::proto::monitor_client::MonitorClient;
use super::proto::monitor_server::{Monitor, MonitorServer};
use super::proto::{StatusReply, StatusRequest};
use crate::distributed::control::ProcessStatus;
use crate::distributed::protocol::JobStatus;

/// These requests are all but empty, and anyone may send them.
const MAX_REQUEST_BYTES: usize = 1024;

pub(super) type Published = Arc<Mutex<Option<Arc<ProcessStatus>>>>;

pub enum StatusAnswer {
    Leads(Box<JobStatus>),
    /// Who answered, and the address to ask instead if it knows one.
    Follows(String, Option<String>),
}

pub(super) fn health() -> HealthServer<HealthService> {
    HealthServer::new(HealthService::from_health_reporter(HealthReporter::new()))
        .max_decoding_message_size(MAX_REQUEST_BYTES)
}

pub(super) fn monitor(network: &Network) -> MonitorServer<Network> {
    MonitorServer::new(network.clone()).max_decoding_message_size(MAX_REQUEST_BYTES)
}

#[tonic::async_trait]
impl Monitor for Network {
    async fn status(&self, call: Request<StatusRequest>) -> Result<Response<StatusReply>, Status> {
        self.admit(Purpose::Status, &call)?;
        let status = self.published.lock().clone();
        let status = status.ok_or_else(|| Status::unavailable("it is only just starting"))?;
        let json = |job| serde_json::to_string(job).expect("a status has only text keys");
        let ask = status.ask.as_ref().filter(|_| status.job.is_none());
        Ok(Response::new(StatusReply {
            member: status.me.to_string(),
            job_json: status.job.as_ref().map(json).unwrap_or_default(),
            ask: ask.map(|peer| peer.address.clone()).unwrap_or_default(),
        }))
    }
}

impl Network {
    /// What `Monitor.Status` answers from now on.
    pub fn publish(&self, status: Arc<ProcessStatus>) {
        *self.published.lock() = Some(status);
    }

    /// The caller bounds the wait.
    pub async fn ask_status(&self, address: &str) -> Result<StatusAnswer> {
        let ask = |channel, request| async { MonitorClient::new(channel).status(request).await };
        let reply = match self
            .call(Purpose::Status, address, StatusRequest {}, ask)
            .await
        {
            Ok((reply, _socket)) => reply,
            Err(Failure::Closed(reason) | Failure::Denied(reason)) => bail!(reason),
        };
        if reply.job_json.is_empty() {
            let ask = Some(reply.ask).filter(|address| !address.is_empty());
            return Ok(StatusAnswer::Follows(reply.member, ask));
        }
        serde_json::from_str(&reply.job_json)
            .map(StatusAnswer::Leads)
            .context("it runs another version of gradwell")
    }
}
