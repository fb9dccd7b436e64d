//! Links between processes: one two-way gRPC stream each, carrying messages in order.
//!
//! Start with [`Network`] and [`LinkEvent`]. Everything runs as tasks of the caller's runtime.

mod access;
mod arena;
mod chunks;
mod client;
mod link;
mod names;
mod secret;
mod server;
mod shared_key;
mod socket;
mod status;
#[cfg(test)]
mod tests;
mod tls;
mod unix;
mod user_secret;
mod variables;

mod proto {
    tonic::include_proto!("gradwell.v1");
}

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;

use crate::distributed::protocol::{LinkEvent, Message, Service};
use link::LinkTable;
pub use names::local_ip_towards;
pub use secret::Secret;
pub use status::StatusAnswer;
pub use tls::{Https, Tls, TlsArgs};

/// Events not yet taken. When it is full, links stop reading, which holds their senders back.
const MAX_WAITING_EVENTS: usize = 64;
/// Unread bytes that a peer may send on one link. Narrower windows cost two thirds of the speed.
const WINDOW_BYTES: u32 = 16 << 20;
const HTTP2_FRAME_BYTES: u32 = 1 << 20;

#[derive(Clone)]
pub struct Network {
    links: Arc<LinkTable>,
    secret: Secret,
    insecure: bool,
    published: status::Published,
    tls: Tls,
    no_encryption: bool,
    tcp_only: bool,
    /// Set in the copy that serves.
    listens_beyond_loopback: bool,
}

impl Network {
    pub fn new(secret: Secret, insecure: bool) -> (Self, mpsc::Receiver<LinkEvent>) {
        let (events, receiver) = mpsc::channel(MAX_WAITING_EVENTS);
        let network = Self {
            links: Arc::new(LinkTable::new(events)),
            tls: Tls::from_secret(&secret),
            secret,
            insecure,
            published: Arc::default(),
            no_encryption: false,
            tcp_only: false,
            listens_beyond_loopback: false,
        };
        (network, receiver)
    }

    /// The user's certificates, if any, in place of the key that the secret gives.
    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        let tls = tls.unwrap_or(self.tls);
        Self { tls, ..self }
    }

    pub fn with_no_encryption(self, no_encryption: bool) -> Self {
        Self {
            no_encryption,
            ..self
        }
    }

    /// Treats peers on this machine like any others: no Unix sockets, and no shared memory.
    pub fn with_tcp_only(self, tcp_only: bool) -> Self {
        Self { tcp_only, ..self }
    }

    fn uses_unix_sockets(&self) -> bool {
        !self.tcp_only && !self.tls.has_authority()
    }

    /// Takes the port, if this process may.
    pub async fn bind(&self, address: &str) -> Result<tokio::net::TcpListener> {
        self.tls.can_listen()?;
        socket::listen(address, self.secret.is_given() || self.insecure).await
    }

    /// Accepts links, which get odd numbers. Port 0 takes a free one.
    pub async fn listen(&self, address: &str) -> Result<SocketAddr> {
        let listener = self.bind(address).await?;
        let bound = listener.local_addr()?;
        let network = Self {
            listens_beyond_loopback: !bound.ip().is_loopback(),
            ..self.clone()
        };
        tokio::spawn(server::serve(listener, network));
        Ok(bound)
    }

    /// Makes one attempt, in the background. `link` is an even number of the caller's choice.
    pub fn dial(&self, link: u64, service: Service, address: &str) {
        debug_assert!(link.is_multiple_of(2), "odd numbers are for accepted links");
        if let Some((link, outgoing)) = self.links.add(link) {
            tokio::spawn(client::dial(
                link,
                service,
                outgoing,
                address.to_owned(),
                self.clone(),
            ));
        }
    }

    /// Never blocks. Ignored on a closed link; waits its turn on one still being dialled.
    pub fn send(&self, link: u64, message: Message) {
        self.links.send(link, message);
    }

    /// Delivers what was sent, for a bounded time, and frees the link. It makes no new events,
    /// though some may already be waiting.
    pub fn close(&self, link: u64) {
        self.links.close(link);
    }

    /// Stops listening, closes every link and waits until they are freed.
    pub async fn shutdown(&self) {
        self.links.shutdown().await;
    }
}
