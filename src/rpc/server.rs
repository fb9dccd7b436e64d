//! The accepting side of a link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{future, io};

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tokio_stream::adapters::Map;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};
use tracing::{debug, warn};

use super::frames::Outgoing;
use super::link::{Incoming, Links};
use super::proto::Frame;
use super::proto::peer_server::{Peer, PeerServer};
use super::socket::{Socket, SocketHandle};
use super::{HTTP2_FRAME_BYTES, Network, Secret, WINDOW_BYTES, status};

/// A connection that has opened no link by then is cut.
const LINK_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause after running out of file descriptors, which closing links may cure.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

static NEXT_ACCEPTED: AtomicU64 = AtomicU64::new(1);

/// Serves until the network is shut down.
pub(super) fn serve(listener: TcpListener, network: Network) -> impl Future<Output = ()> {
    let (links, secret) = (network.links.clone(), network.secret.clone());
    let mut shut_down = links.watch_shutdown();
    let (sockets, accepted) = mpsc::channel(1);
    let service = Service {
        links,
        secret,
        has_refused: AtomicBool::new(false),
    };
    let serving = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .add_service(PeerServer::new(service))
        .add_service(status::monitor(&network))
        .add_service(status::health())
        .serve_with_incoming(ReceiverStream::new(accepted));
    async move {
        tokio::select! {
            _ = shut_down.wait_for(|&done| done) => {}
            () = accept(listener, sockets) => {}
            Err(error) = serving => warn!("no longer listening: {error}"),
        }
    }
}

async fn accept(listener: TcpListener, sockets: mpsc::Sender<io::Result<Socket>>) {
    loop {
        let accepted = listener.accept().await;
        match accepted.and_then(|(stream, _)| Socket::new(stream)) {
            Ok(socket) => {
                let handle = socket.handle();
                tokio::spawn(async move {
                    sleep(LINK_TIMEOUT).await;
                    drop(handle.claim());
                });
                if sockets.send(Ok(socket)).await.is_err() {
                    return;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

struct Service {
    links: Arc<Links>,
    secret: Option<Secret>,
    has_refused: AtomicBool,
}

#[tonic::async_trait]
impl Peer for Service {
    type LinkStream = Map<Outgoing, fn(Frame) -> Result<Frame, Status>>;

    async fn link(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        if let Some(secret) = &self.secret
            && !secret.accepts(request.metadata())
        {
            // A caller that keeps trying must not fill the log.
            match self.has_refused.swap(true, Ordering::Relaxed) {
                false => warn!("refused a caller that does not have this job's secret"),
                true => debug!("refused another caller without the secret"),
            }
            return Err(Status::unauthenticated("wrong or missing secret"));
        }
        let handle = request.extensions().get::<SocketHandle>();
        let Some(_socket) = handle.and_then(SocketHandle::claim) else {
            return Err(Status::failed_precondition("one link per connection"));
        };
        let number = NEXT_ACCEPTED.fetch_add(2, Ordering::Relaxed);
        let Some((link, outgoing)) = self.links.add(number) else {
            return Err(Status::unavailable("the process is exiting"));
        };
        let frames = request.into_inner();
        tokio::spawn(link.run(future::ready(Ok(Incoming { frames, _socket }))));
        Ok(Response::new(outgoing.map(Ok)))
    }
}
