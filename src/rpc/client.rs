//! The dialling side of a link.

use std::future::{Ready, ready};
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tonic::codegen::Service;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Streaming};

use super::frames::Outgoing;
use super::link::{Failure, Incoming, Link, root_cause};
use super::proto::Frame;
use super::proto::peer_client::PeerClient;
use super::socket::{self, Socket};
use super::{HTTP2_FRAME_BYTES, Secret, WINDOW_BYTES};

/// The kernel accepts connections even for a frozen process, so connecting proves little.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn dial(link: Link, outgoing: Outgoing, address: String, secret: Option<Secret>) {
    let mut request = Request::new(outgoing);
    if let Some(secret) = secret {
        secret.sign(request.metadata_mut());
    }
    link.run(open(&address, request)).await;
}

async fn open(address: &str, request: Request<Outgoing>) -> Result<Incoming, Failure> {
    let connected = socket::connect(address).await;
    let socket = connected.map_err(|error| Failure::Closed(error.to_string()))?;
    let _socket = socket.handle().claim().expect("the socket is new");
    match timeout(ANSWER_TIMEOUT, call(socket, address, request)).await {
        Ok(frames) => frames.map(|frames| Incoming { frames, _socket }),
        Err(_) => Err(Failure::Closed(format!(
            "connected, but got no answer within {ANSWER_TIMEOUT:?}"
        ))),
    }
}

async fn call(
    socket: Socket,
    address: &str,
    request: Request<Outgoing>,
) -> Result<Streaming<Frame>, Failure> {
    let no_answer =
        |cause| Failure::Closed(format!("connected, but no gradwell answered: {cause}"));
    let channel = channel(socket, address).await.map_err(no_answer)?;
    match PeerClient::new(channel).link(request).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) if status.code() == Code::Unauthenticated => Err(Failure::Denied),
        Err(status) if status.code() == Code::Unimplemented => Err(Failure::Closed(
            "the server there is not gradwell, or is an incompatible version".to_owned(),
        )),
        Err(status) => Err(no_answer(root_cause(&status))),
    }
}

pub(super) async fn channel(socket: Socket, address: &str) -> Result<Channel, String> {
    Endpoint::from_shared(format!("http://{address}"))
        .map_err(|error| root_cause(&error))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .connect_with_connector(Prepared(Some(socket)))
        .await
        .map_err(|error| root_cause(&error))
}

/// Hands tonic a socket that is already connected, so it neither redials nor meets a proxy.
struct Prepared(Option<Socket>);

impl Service<Uri> for Prepared {
    type Response = TokioIo<Socket>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let socket = self.0.take().map(TokioIo::new);
        ready(socket.ok_or_else(|| io::ErrorKind::ConnectionReset.into()))
    }
}
