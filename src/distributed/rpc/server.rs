//! The accepting side of a link.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{future, io, iter};

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tracing::warn;

use super::access::{Purpose, note_refusal};
use super::link::Incoming;
use super::proto::variables_server::VariablesServer;
use super::socket::{Socket, SocketHandle};
use super::{HTTP2_FRAME_BYTES, Network, Tls, WINDOW_BYTES, status, tls, unix};

use crate::distributed::protocol::cluster_server::{Cluster, ClusterServer};
use crate::distributed::protocol::leader_server::{Leader, LeaderServer};
use crate::distributed::protocol::parameter_server_server::{
    ParameterServer, ParameterServerServer,
};
use crate::distributed::protocol::{
    DiscoverReply, DiscoverRequest, Envelope, LeaderToShard, LeaderToWorker, LinkEvent, Service,
    ShardToLeader, ShardToWorker, WorkerToLeader, WorkerToShard,
};

/// A connection that has opened no link by then is cut.
const LINK_TIMEOUT: Duration = Duration::from_secs(30);
/// Of more connections without a link the oldest is cut, so idle ones cannot keep a member out.
const MAX_UNCLAIMED: usize = 128;
const MAX_CALLS_PER_CONNECTION: u32 = 8;
/// The pause after running out of file descriptors, which closing links may cure.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

static NEXT_ACCEPTED: AtomicU64 = AtomicU64::new(1);

type Answers<E> = Pin<Box<dyn Stream<Item = Result<E, Status>> + Send>>;
type Answered<E> = Result<Response<Answers<E>>, Status>;
type Call<E> = Request<Streaming<E>>;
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
        unix: bound.and_then(unix::listen),
        tcp: listener,
        tcp_only: network.tcp_only,
    };
    let serving = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .add_service(ParameterServerServer::new(network.clone()))
        .add_service(LeaderServer::new(network.clone()))
        .add_service(ClusterServer::new(network.clone()))
        .add_service(status::monitor(&network))
        .add_service(VariablesServer::new(network.clone()))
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
            Some(accepted) = unix => match accepted?.0 {
                stream if unix::is_ours(&stream) => Socket::unix(stream),
                // Another user's gradwell hangs up too, and calls again over TCP.
                _ => Err(io::ErrorKind::ConnectionAborted.into()),
            },
        }
    }
}

async fn accept(listeners: Listeners, tls: Tls, sockets: Sockets) {
    let mut unclaimed: VecDeque<(SocketHandle, Instant)> = VecDeque::new();
    loop {
        unclaimed.retain(|(handle, _)| handle.is_unclaimed());
        let cut_at = unclaimed.front().map(|(_, since)| *since + LINK_TIMEOUT);
        if unclaimed.len() > MAX_UNCLAIMED || cut_at.is_some_and(|at| at <= Instant::now()) {
            drop(unclaimed.pop_front().and_then(|(oldest, _)| oldest.claim()));
            continue;
        }
        let accepted = tokio::select! {
            accepted = listeners.accept() => accepted,
            () = sleep_until(cut_at.unwrap_or_else(Instant::now)), if cut_at.is_some() => continue,
        };
        match accepted {
            Ok(socket) => {
                unclaimed.push_back((socket.handle(), Instant::now()));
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

async fn hand_over(socket: Socket, tls: Tls, sockets: Sockets) {
    match socket.answer_tls(&tls).await {
        Ok(socket) => drop(sockets.send(Ok(socket)).await),
        Err(error) => match error.downcast_ref().and_then(tls::cause) {
            Some(cause) if tls::is_another_key(&cause) => {
                note_refusal("that does not have this job's secret");
            }
            _ => note_refusal(&format!("whose TLS handshake failed: {error}")),
        },
    }
}

impl Network {
    fn accept_link<I: Envelope, O: Envelope>(
        &self,
        service: Service,
        request: Call<I>,
    ) -> Answered<O> {
        self.admit(Purpose::Link, &request)?;
        let handle = request.extensions().get::<SocketHandle>();
        let Some(socket) = handle.and_then(SocketHandle::claim) else {
            return Err(Status::failed_precondition("one link per connection"));
        };
        let number = NEXT_ACCEPTED.fetch_add(2, Ordering::Relaxed);
        let Some((link, outgoing)) = self.links.add(number) else {
            return Err(Status::unavailable("the process is exiting"));
        };
        let violation = link.violation.clone();
        let error = iter::once_with(move || violation.get().cloned().map(Err)).flatten();
        let incoming = Incoming::new(request.into_inner(), socket);
        tokio::spawn(link.run(
            LinkEvent::Accepted(number, service),
            future::ready(Ok(incoming)),
        ));
        let stream = outgoing.filter_map(O::wrap).map(Ok);
        Ok(Response::new(Box::pin(
            stream.chain(tokio_stream::iter(error)),
        )))
    }
}

#[tonic::async_trait]
impl ParameterServer for Network {
    type PushPullStream = Answers<ShardToWorker>;
    type ControlStream = Answers<ShardToLeader>;

    async fn push_pull(&self, call: Call<WorkerToShard>) -> Answered<ShardToWorker> {
        self.accept_link(Service::PushPull, call)
    }

    async fn control(&self, call: Call<LeaderToShard>) -> Answered<ShardToLeader> {
        self.accept_link(Service::Control, call)
    }
}

#[tonic::async_trait]
impl Leader for Network {
    type FollowStream = Answers<LeaderToWorker>;

    async fn follow(&self, call: Call<WorkerToLeader>) -> Answered<LeaderToWorker> {
        self.accept_link(Service::Follow, call)
    }
}

#[tonic::async_trait]
impl Cluster for Network {
    type DiscoverStream = Answers<DiscoverReply>;

    async fn discover(&self, call: Call<DiscoverRequest>) -> Answered<DiscoverReply> {
        self.accept_link(Service::Discover, call)
    }
}
