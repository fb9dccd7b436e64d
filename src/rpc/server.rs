//! The accepting side of a link.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{future, io, iter};

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tracing::{debug, warn};

use super::link::Incoming;
use super::proto::Frame;
use super::proto::peer_server::{Peer, PeerServer};
use super::socket::{Socket, SocketHandle};
use super::{HTTP2_FRAME_BYTES, Network, Tls, WINDOW_BYTES, near, status};

/// A connection that has opened no link by then is cut.
const LINK_TIMEOUT: Duration = Duration::from_secs(30);
/// Of more connections without a link the oldest is cut, so idle ones cannot keep a member out.
const MAX_STRANGERS: usize = 128;
const MAX_CALLS_PER_CONNECTION: u32 = 8;
/// The pause after running out of file descriptors, which closing links may cure.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

static NEXT_ACCEPTED: AtomicU64 = AtomicU64::new(1);

type Sockets = mpsc::Sender<io::Result<Socket>>;

/// Serves until the network is shut down.
pub(super) fn serve(listener: TcpListener, network: Network) -> impl Future<Output = ()> {
    let mut shut_down = network.links.watch_shutdown();
    let (sockets, accepted) = mpsc::channel(1);
    let bound = listener
        .local_addr()
        .ok()
        .filter(|_| network.uses_unix_sockets());
    let listeners = Listeners {
        unix: bound.and_then(near::listen),
        tcp: listener,
        tcp_only: network.tcp_only,
    };
    let serving = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .add_service(PeerServer::new(network.clone()))
        .add_service(status::monitor(&network))
        .add_service(status::health())
        .serve_with_incoming(ReceiverStream::new(accepted));
    async move {
        tokio::select! {
            _ = shut_down.wait_for(|&done| done) => {}
            () = accept(listeners, network.tls, sockets) => {}
            Err(error) = serving => warn!("no longer listening: {error}"),
        }
    }
}

struct Listeners {
    tcp: TcpListener,
    unix: Option<UnixListener>,
    tcp_only: bool,
}

impl Listeners {
    async fn accept(&self) -> io::Result<Socket> {
        let unix = async { Some(self.unix.as_ref()?.accept().await) };
        tokio::select! {
            accepted = self.tcp.accept() => Socket::tcp(accepted?.0, self.tcp_only),
            Some(accepted) = unix => Socket::unix(accepted?.0),
        }
    }
}

async fn accept(listeners: Listeners, tls: Option<Tls>, sockets: Sockets) {
    let mut strangers: VecDeque<(SocketHandle, Instant)> = VecDeque::new();
    loop {
        strangers.retain(|(handle, _)| handle.is_stranger());
        let cut_at = strangers.front().map(|(_, since)| *since + LINK_TIMEOUT);
        if strangers.len() > MAX_STRANGERS || cut_at.is_some_and(|at| at <= Instant::now()) {
            drop(strangers.pop_front().and_then(|(oldest, _)| oldest.claim()));
            continue;
        }
        let accepted = tokio::select! {
            accepted = listeners.accept() => accepted,
            () = sleep_until(cut_at.unwrap_or_else(Instant::now)), if cut_at.is_some() => continue,
        };
        match accepted {
            Ok(socket) => {
                strangers.push_back((socket.handle(), Instant::now()));
                tokio::spawn(hand_over(socket, tls.clone(), sockets.clone()));
                // Callers that are ready get their turn before more are taken in.
                tokio::task::yield_now().await;
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::ConnectionAborted | io::ErrorKind::NotConnected
                ) => {}
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn hand_over(socket: Socket, tls: Option<Tls>, sockets: Sockets) {
    let socket = match &tls {
        Some(tls) => socket.answer_tls(tls).await,
        None => Ok(socket),
    };
    match socket {
        Ok(socket) => drop(sockets.send(Ok(socket)).await),
        Err(error) => note_refusal(&format!("whose TLS handshake failed: {error}")),
    }
}

/// A caller that keeps trying must not fill the log.
fn note_refusal(why: &str) {
    static HAS_REFUSED: AtomicBool = AtomicBool::new(false);
    match HAS_REFUSED.swap(true, Ordering::Relaxed) {
        false => warn!("refused a caller {why}"),
        true => debug!("refused another caller {why}"),
    }
}

impl Network {
    /// Every call but health begins with this.
    pub(super) fn admit<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let handle = request.extensions().get::<SocketHandle>();
        if self.tls.is_some() && !handle.is_some_and(SocketHandle::is_encrypted) {
            note_refusal("that does not use TLS");
            return Err(Status::permission_denied("this job takes only TLS"));
        }
        if (self.secret.as_ref()).is_some_and(|secret| !secret.accepts(request.metadata())) {
            note_refusal("that does not have this job's secret");
            return Err(Status::unauthenticated("wrong or missing secret"));
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Peer for Network {
    type LinkStream = Pin<Box<dyn Stream<Item = Result<Frame, Status>> + Send>>;

    async fn link(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        self.admit(&request)?;
        let handle = request.extensions().get::<SocketHandle>();
        let Some(socket) = handle.and_then(SocketHandle::claim) else {
            return Err(Status::failed_precondition("one link per connection"));
        };
        let number = NEXT_ACCEPTED.fetch_add(2, Ordering::Relaxed);
        let Some((link, outgoing)) = self.links.add(number) else {
            return Err(Status::unavailable("the process is exiting"));
        };
        let complaint = link.complaint.clone();
        let last_word = iter::once_with(move || complaint.get().cloned().map(Err)).flatten();
        let frames = request.into_inner();
        tokio::spawn(link.run(future::ready(Ok(Incoming { frames, socket }))));
        let stream = outgoing.map(Ok).chain(tokio_stream::iter(last_word));
        Ok(Response::new(Box::pin(stream)))
    }
}
