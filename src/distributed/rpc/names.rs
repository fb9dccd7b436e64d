//! From host names to IP addresses. Nothing is cached: a restarted pod has a new address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::cluster::split_address;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

/// The addresses of a host that needs no lookup. `localhost` is 127.0.0.1 first, everywhere.
pub(super) fn literal(host: &str, port: u16) -> Option<Vec<SocketAddr>> {
    if host.eq_ignore_ascii_case("localhost") {
        let both = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        return Some(both.map(|ip| SocketAddr::new(ip, port)).into());
    }
    Some(vec![SocketAddr::new(host.parse().ok()?, port)])
}

pub(super) async fn lookup(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    if let Some(addresses) = literal(host, port) {
        return Ok(addresses);
    }
    // Not the runtime's blocking pool, which would hold up the exit until a stuck lookup ends.
    let (answer, answered) = oneshot::channel();
    let name = host.to_owned();
    thread::Builder::new().spawn(move || answer.send(blocking_lookup(&name, port)).ok())?;
    let outcome = timeout(LOOKUP_TIMEOUT, answered).await.ok();
    outcome.with_context(|| format!("looking up {host} took over {LOOKUP_TIMEOUT:?}"))??
}

fn blocking_lookup(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let found = (host, port).to_socket_addrs();
    Ok(found
        .with_context(|| format!("the name {host} does not resolve"))?
        .collect())
}

/// The address under which a peer at `address` can reach this machine. Sends nothing to it.
pub fn local_ip_towards(address: &str) -> Result<IpAddr> {
    let (host, port) = split_address(address)?;
    let peers = literal(host, port).map_or_else(|| blocking_lookup(host, port), Ok)?;
    let route = |peer: SocketAddr| {
        let any: IpAddr = match peer {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(peer).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    (peers.into_iter().find_map(route))
        .with_context(|| format!("this machine has no route to {address}"))
}
