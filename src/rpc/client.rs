//! The dialling side of a link.

use std::error::Error;
use std::future::{Ready, ready};
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tonic::codegen::Service;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::frames::Outgoing;
use super::link::{Failure, Incoming, Link, root_cause};
use super::proto::peer_client::PeerClient;
use super::socket::{self, Socket, SocketGuard};
use super::{HTTP2_FRAME_BYTES, Network, Secret, WINDOW_BYTES};

/// The kernel accepts connections even for a frozen process, so connecting proves little.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn dial(link: Link, outgoing: Outgoing, address: String, network: Network) {
    let open = |channel, request| async { PeerClient::new(channel).link(request).await };
    link.run(async {
        let (frames, socket) = network.call(&address, outgoing, open).await?;
        Ok(Incoming { frames, socket })
    })
    .await;
}

impl Network {
    /// One call, with our secret and TLS, on a new connection that lasts as long as the guard.
    pub(super) async fn call<Q, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        address: &str,
        message: Q,
        method: impl FnOnce(Channel, Request<Q>) -> F,
    ) -> Result<(R, SocketGuard), Failure> {
        let mut request = Request::new(message);
        if let Some(secret) = &self.secret {
            secret.sign(request.metadata_mut());
        }
        let connected = socket::connect(address, self).await;
        let socket = connected.map_err(|error| Failure::Closed(error.to_string()))?;
        let guard = socket.handle().claim().expect("the socket is new");
        let mismatch = socket.mismatch();
        let answer = timeout(ANSWER_TIMEOUT, async {
            let channel = self.channel(socket, address).await;
            let channel = channel.map_err(|error| no_answer(error.as_ref()))?;
            let answer = method(channel, request).await;
            answer.map_err(|status| refusal(&status, self.secret.is_some()))
        });
        match (answer.await, mismatch.get()) {
            (_, Some(advice)) => Err(Failure::Denied(advice.clone())),
            (Ok(response), _) => Ok((response?.into_inner(), guard)),
            (Err(_), _) => Err(Failure::Closed(format!(
                "connected, but got no answer within {ANSWER_TIMEOUT:?}"
            ))),
        }
    }

    async fn channel(&self, mut socket: Socket, address: &str) -> anyhow::Result<Channel> {
        if let Some(tls) = &self.tls {
            socket = socket.start_tls(tls, address).await?;
        }
        let endpoint = Endpoint::from_shared(format!("http://{address}"))?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(HTTP2_FRAME_BYTES);
        Ok(endpoint
            .connect_with_connector(Prepared(Some(socket)))
            .await?)
    }
}

fn no_answer(error: &(dyn Error + 'static)) -> Failure {
    let cause = root_cause(error);
    Failure::Closed(format!("connected, but no gradwell answered: {cause}"))
}

fn refusal(status: &Status, has_secret: bool) -> Failure {
    match status.code() {
        Code::Unauthenticated if !has_secret => Failure::Denied(format!(
            "it wants the job's secret; give that in {} or with --token_file",
            Secret::VARIABLE
        )),
        Code::Unauthenticated => Failure::Denied(format!(
            "it has another secret; give every process the same {}",
            Secret::VARIABLE
        )),
        Code::PermissionDenied => {
            Failure::Denied("it takes only TLS; give every process the same TLS flags".to_owned())
        }
        Code::Unimplemented => Failure::Closed(
            "the server there is not gradwell, or is an incompatible version".to_owned(),
        ),
        _ => no_answer(status),
    }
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
