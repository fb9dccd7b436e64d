//! Who may make which call, and over what kind of connection. `docs/security.md` has the same table.

use std::sync::atomic::{AtomicBool, Ordering};

use tonic::{Request, Status};
use tracing::{debug, warn};

use super::Network;
use super::socket::{SocketHandle, Transport};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Status,
    Pull,
    Link,
}

impl Network {
    /// `--insecure` without a secret: nothing is shown, and nothing asked for.
    pub(super) fn is_open(&self) -> bool {
        self.insecure && !self.secret.is_given()
    }

    pub(super) fn encrypts(&self) -> bool {
        self.tls.has_authority() || !(self.no_encryption || self.insecure)
    }

    /// Every call but health begins with this.
    pub(super) fn admit<T>(&self, purpose: Purpose, request: &Request<T>) -> Result<(), Status> {
        let handle = request.extensions().get::<SocketHandle>();
        let transport = handle.map_or(Transport::Plain, SocketHandle::transport);
        if self.tls.has_authority() && transport != Transport::Encrypted {
            note_refusal("that does not use TLS");
            return Err(Status::permission_denied("this job takes only TLS"));
        }
        if self.is_open() {
            return Ok(());
        }
        if !self.secret.accepts(purpose, request.metadata()) {
            note_refusal("that does not have this job's secret");
            return Err(Status::unauthenticated("wrong or missing secret"));
        }
        let (caller, advice) = match (purpose, transport, self.encrypts()) {
            (Purpose::Link, Transport::Plain, true) => {
                ("that does not use TLS", "this job takes only TLS")
            }
            // Otherwise the mistake would show only when that caller comes to lead.
            (Purpose::Link, Transport::Encrypted, false) => (
                "that was started without --no_encryption",
                "this job does not encrypt",
            ),
            // Where the caller seems to be does not count, since a proxy calls from loopback too.
            (Purpose::Pull, Transport::Plain, true) if self.listens_beyond_loopback => (
                "that asked for weights in the clear",
                "beyond loopback, weights do not travel in the clear; start the job with \
                 certificates (--tls_ca), or with --no_encryption on a network you trust",
            ),
            _ => return Ok(()),
        };
        note_refusal(caller);
        Err(Status::permission_denied(advice))
    }
}

/// A caller that keeps trying must not fill the log.
pub(super) fn note_refusal(why: &str) {
    static HAS_REFUSED: AtomicBool = AtomicBool::new(false);
    match HAS_REFUSED.swap(true, Ordering::Relaxed) {
        false => warn!("refused a caller {why}"),
        true => debug!("refused another caller {why}"),
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code::{self, PermissionDenied, Unauthenticated, Unavailable};
    use tonic::transport::Endpoint;
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;

    use super::super::Secret;
    use super::super::proto::monitor_client::MonitorClient;
    use super::super::proto::variables_client::VariablesClient;
    use super::*;
    use crate::distributed::protocol::cluster_client::ClusterClient;

    /// With no job behind it, an admitted `Status` or `Pull` gets this.
    const ADMITTED: Code = Unavailable;

    fn signed<T>(secret: &Secret, purpose: Purpose, message: T) -> Request<T> {
        let mut request = Request::new(message);
        secret.sign(purpose, request.metadata_mut());
        request
    }

    /// What status, a pull and a link answer a client without TLS that shows this proof.
    async fn in_the_clear(port: u16, secret: &Secret, proof: Purpose) -> [Code; 3] {
        let endpoint = Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap();
        let channel = endpoint.connect().await.unwrap();
        let mut health = HealthClient::new(channel.clone());
        health.check(HealthCheckRequest::default()).await.unwrap();
        let mut monitor = MonitorClient::new(channel.clone());
        let status = monitor.status(signed(secret, proof, <_>::default())).await;
        let mut variables = VariablesClient::new(channel.clone());
        let pull = variables.pull(signed(secret, proof, <_>::default())).await;
        let greeting = signed(secret, proof, tokio_stream::pending());
        let link = ClusterClient::new(channel).discover(greeting).await;
        [status.err(), pull.err(), link.err()].map(|error| error.map_or(Code::Ok, |e| e.code()))
    }

    #[tokio::test]
    async fn nothing_sent_in_the_clear_opens_a_link_or_pulls_weights_beyond_loopback() {
        let (secret, other) = (Secret::new("s", true).unwrap(), Secret::random().unwrap());
        for (address, no_encryption, pull, link) in [
            ("127.0.0.1:0", false, ADMITTED, PermissionDenied),
            ("0.0.0.0:0", false, PermissionDenied, PermissionDenied),
            ("0.0.0.0:0", true, ADMITTED, Code::Ok),
        ] {
            let (network, _events) = Network::new(secret.clone(), false);
            let network = network.with_no_encryption(no_encryption);
            let port = network.listen(address).await.unwrap().port();
            for (secret, proof, expected) in [
                (&secret, Purpose::Status, [ADMITTED, pull, Unauthenticated]),
                (
                    &secret,
                    Purpose::Link,
                    [Unauthenticated, Unauthenticated, link],
                ),
                (&other, Purpose::Status, [Unauthenticated; 3]),
                (&other, Purpose::Link, [Unauthenticated; 3]),
            ] {
                assert_eq!(
                    in_the_clear(port, secret, proof).await,
                    expected,
                    "{address}"
                );
            }
        }
    }
}
