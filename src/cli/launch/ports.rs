//! Free loopback ports that stay free until a child listens on them.

use std::io;
use std::net::Ipv4Addr;

use tokio::net::TcpSocket;

/// The sockets are bound but not listening. Linux hands their ports to nobody else, even while a
/// child restarts, yet lets a child listen there because both set `SO_REUSEADDR`.
pub(super) fn reserve(count: usize) -> io::Result<(Vec<String>, Vec<TcpSocket>)> {
    let (mut addresses, mut sockets) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        // Only after binding, so that the port is one that nobody else has reserved.
        socket.set_reuseaddr(true)?;
        addresses.push(socket.local_addr()?.to_string());
        sockets.push(socket);
    }
    if !cfg!(target_os = "linux") {
        sockets.clear();
    }
    Ok((addresses, sockets))
}

#[cfg(test)]
mod tests {
    use crate::distributed::rpc::{Network, Secret};

    #[tokio::test]
    async fn a_child_can_listen_on_a_reserved_port_again_and_again() {
        let (addresses, _reservations) = super::reserve(2).unwrap();
        assert_ne!(addresses[0], addresses[1]);
        for _ in 0..2 {
            let (network, _events) = Network::new(Secret::random().unwrap(), false);
            let bound = network.listen(&addresses[0]).await.unwrap();
            assert_eq!(bound.to_string(), addresses[0]);
            network.shutdown().await;
        }
    }
}
