//! A Unix socket beside each TCP port, for callers on the same machine.
//!
//! Its name is in Linux's abstract namespace, so like a port it leaves no file behind and belongs
//! to one network namespace. A caller that does not find it uses TCP.

use std::net::SocketAddr;

use tokio::net::{UnixListener, UnixStream};

fn name(address: SocketAddr) -> String {
    match address.ip().is_unspecified() {
        true => format!("\0gradwell/*:{}", address.port()),
        false => format!("\0gradwell/{address}"),
    }
}

pub(super) fn listen(bound: SocketAddr) -> Option<UnixListener> {
    UnixListener::bind(name(bound)).ok()
}

pub(super) async fn connect(address: SocketAddr) -> Option<UnixStream> {
    if !address.ip().is_loopback() {
        return None;
    }
    for bound in [address, ([0; 4], address.port()).into()] {
        if let Ok(stream) = UnixStream::connect(name(bound)).await {
            return is_ours(&stream).then_some(stream);
        }
    }
    None
}

/// Any user can take such a name, or call it. These sockets have no TLS, so both sides check.
pub(super) fn is_ours(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == user_id())
}

pub(super) fn user_id() -> u32 {
    // SAFETY: a system call without arguments.
    unsafe { libc::geteuid() }
}
