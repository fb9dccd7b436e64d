//! Where the server may listen, and whom it admits.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpSocket};
use tracing::{info, warn};

use crate::cluster::split_address;
use crate::distributed::rpc::{Https, Secret};

const ACCEPT_BACKLOG: u32 = 4096;

pub struct Access {
    /// `None` admits anyone.
    secret: Option<Secret>,
    /// The user's own secret also opens their jobs, so callers are told this in its place.
    derived_token: Option<String>,
    pub(super) https: Option<Https>,
    insecure: bool,
}

impl Access {
    pub fn new(secret: Option<Secret>, https: Option<Https>, insecure: bool) -> Self {
        let own = secret.as_ref().filter(|secret| !secret.is_given());
        Self {
            derived_token: own.map(Secret::serving_token),
            secret,
            https,
            insecure,
        }
    }

    pub(super) fn listen(&self, address: &str) -> Result<TcpListener> {
        let found = split_address(address).context("--http")?.to_socket_addrs();
        // A name of both families most often has its callers on IPv4.
        let place = (found
            .ok()
            .and_then(|all| all.min_by_key(SocketAddr::is_ipv6)))
        .with_context(|| format!("the host in --http {address} does not resolve"))?;
        let is_safe = self.https.is_some() && self.secret.as_ref().is_some_and(Secret::is_given);
        ensure!(
            place.ip().is_loopback() || is_safe || self.insecure,
            "listening at {address} is open to other machines, so it needs a token in {} or --token_file, and --tls_cert with --tls_key; or pass --insecure on a network you trust",
            Secret::VARIABLE
        );
        let listen = || {
            let socket = match place {
                SocketAddr::V4(_) => TcpSocket::new_v4()?,
                SocketAddr::V6(_) => TcpSocket::new_v6()?,
            };
            socket.set_reuseaddr(true)?;
            socket.bind(place)?;
            socket.listen(ACCEPT_BACKLOG)
        };
        listen().with_context(|| format!("cannot listen at {address}; choose another --http"))
    }

    pub(super) fn announce(&self, bound: SocketAddr, name: &str) {
        let scheme = self.https.as_ref().map_or("http", |_| "https");
        let url = format!("{scheme}://{bound}/v1/models/{name}:predict");
        info!(url, "listening at {url}");
        match (&self.secret, &self.derived_token) {
            (None, _) => {
                warn!("anyone who reaches that address may call it, since no token is given")
            }
            (_, Some(token)) => info!(
                token,
                "callers send the header Authorization: Bearer {token}"
            ),
            _ => {}
        }
    }

    pub(super) fn admits(&self, headers: &HeaderMap) -> bool {
        let Some(secret) = &self.secret else {
            return true;
        };
        let header = headers.get(AUTHORIZATION).map(|value| value.as_bytes());
        let Some((scheme, shown)) = header.and_then(|it| it.split_at_checked("Bearer ".len()))
        else {
            return false;
        };
        let mut tokens = self
            .derived_token
            .as_deref()
            .into_iter()
            .chain([secret.reveal()]);
        scheme.eq_ignore_ascii_case(b"Bearer ")
            && tokens.any(|token| token.as_bytes().ct_eq(shown.trim_ascii()).into())
    }
}
