//! Links between processes: one two-way gRPC stream each, carrying packets in order.
//!
//! Start with [`Network`] and [`NetEvent`]. Everything runs as tasks of the caller's runtime.

mod arena;
mod client;
mod frames;
mod link;
mod names;
mod near;
mod secret;
mod server;
mod socket;
mod status;
#[cfg(test)]
mod tests;
mod tls;

mod proto {
    tonic::include_proto!("gradwell.v1");
}

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;

use crate::protocol::Packet;
use link::Links;
pub use names::local_ip_towards;
pub use secret::Secret;
pub use status::Standing;
pub use tls::{Tls, TlsArgs};

/// Events not yet taken. When it is full, links stop reading, which holds their senders back.
const MAX_WAITING_EVENTS: usize = 64;
/// Unread bytes that a peer may send on one link. Narrower windows cost two thirds of the speed.
const WINDOW_BYTES: u32 = 16 << 20;
const HTTP2_FRAME_BYTES: u32 = 1 << 20;

/// A link's events come in order, and end with one `Closed` or one `Denied`.
/// After [`Network::close`] it makes no new ones, though some may already be waiting.
#[derive(Debug, PartialEq)]
pub enum NetEvent {
    /// Dialled or accepted.
    Opened {
        link: u64,
    },
    Packet {
        link: u64,
        packet: Packet,
    },
    /// A piece of a long packet arrived, so the peer is alive.
    Heard {
        link: u64,
    },
    /// Also a failed dial.
    Closed {
        link: u64,
        reason: String,
    },
    /// The two sides' secrets or TLS settings do not fit, so calling again will not help.
    Denied {
        link: u64,
        reason: String,
    },
}

#[derive(Clone)]
pub struct Network {
    links: Arc<Links>,
    secret: Option<Secret>,
    insecure: bool,
    published: status::Published,
    tls: Option<Tls>,
    tcp_only: bool,
}

impl Network {
    pub fn new(secret: Option<Secret>, insecure: bool) -> (Self, mpsc::Receiver<NetEvent>) {
        let (events, receiver) = mpsc::channel(MAX_WAITING_EVENTS);
        let network = Self {
            links: Arc::new(Links::new(events)),
            secret,
            insecure,
            published: Arc::default(),
            tls: None,
            tcp_only: false,
        };
        (network, receiver)
    }

    pub fn with_tls(self, tls: Option<Tls>) -> Self {
        Self { tls, ..self }
    }

    /// Treats peers on this machine like any others: no Unix sockets, and no shared memory.
    pub fn with_tcp_only(self, tcp_only: bool) -> Self {
        Self { tcp_only, ..self }
    }

    fn uses_unix_sockets(&self) -> bool {
        !self.tcp_only && self.tls.is_none()
    }

    /// Accepts links, which get odd numbers. Port 0 takes a free one.
    pub async fn listen(&self, address: &str) -> Result<SocketAddr> {
        self.tls.as_ref().map_or(Ok(()), Tls::can_listen)?;
        let may_go_public = self.secret.is_some() || self.insecure;
        let listener = socket::listen(address, may_go_public).await?;
        let bound = listener.local_addr()?;
        let serving = server::serve(listener, self.clone());
        tokio::spawn(serving);
        Ok(bound)
    }

    /// Makes one attempt, in the background. `link` is an even number of the caller's choice.
    pub fn dial(&self, link: u64, address: &str) {
        debug_assert!(link.is_multiple_of(2), "odd numbers are for accepted links");
        if let Some((link, outgoing)) = self.links.add(link) {
            tokio::spawn(client::dial(
                link,
                outgoing,
                address.to_owned(),
                self.clone(),
            ));
        }
    }

    /// Never blocks. Ignored on a closed link; waits its turn on one still being dialled.
    pub fn send(&self, link: u64, packet: Packet) {
        self.links.send(link, packet);
    }

    /// Delivers what was sent, for a bounded time, and frees the link.
    pub fn close(&self, link: u64) {
        self.links.close(link);
    }

    /// Stops listening, closes every link and waits until they are freed.
    pub async fn shutdown(&self) {
        self.links.shutdown().await;
    }
}
