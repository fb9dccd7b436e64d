//! The dialling side of a link.

use std::error::Error;
use std::future::{Ready, ready};
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tokio_rustls::rustls;
use tokio_stream::StreamExt;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::access::Purpose;
use super::chunks::Outgoing;
use super::link::{Failure, Incoming, Link, root_cause};
use super::socket::{self, Socket, SocketGuard};
use super::{HTTP2_FRAME_BYTES, Network, Secret, WINDOW_BYTES, tls};
use crate::distributed::protocol::cluster_client::ClusterClient;
use crate::distributed::protocol::leader_client::LeaderClient;
use crate::distributed::protocol::parameter_server_client::ParameterServerClient;
use crate::distributed::protocol::{Envelope, LinkEvent, Service};

/// The kernel accepts connections even for a frozen process, so connecting proves little.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn dial(
    link: Link,
    service: Service,
    outgoing: Outgoing,
    address: String,
    network: Network,
) {
    macro_rules! open {
        ($client:ident, $method:ident) => {{
            let open = |channel, request| async { $client::new(channel).$method(request).await };
            let stream = outgoing.filter_map(Envelope::wrap);
            let (answers, socket) = network.call(Purpose::Link, &address, stream, open).await?;
            Ok(Incoming::new(answers, socket))
        }};
    }
    let opening = async {
        match service {
            Service::PushPull => open!(ParameterServerClient, push_pull),
            Service::Control => open!(ParameterServerClient, control),
            Service::Follow => open!(LeaderClient, follow),
            Service::Discover => open!(ClusterClient, discover),
        }
    };
    let opened = LinkEvent::Opened(link.number);
    link.run(opened, opening).await;
}

impl Network {
    /// One call, with our secret and TLS, on a new connection that lasts as long as the guard.
    pub(super) async fn call<Q, R, F: Future<Output = Result<Response<R>, Status>>>(
        &self,
        purpose: Purpose,
        address: &str,
        message: Q,
        method: impl FnOnce(Channel, Request<Q>) -> F,
    ) -> Result<(R, SocketGuard), Failure> {
        let connected = socket::connect(address, self).await;
        let socket = connected.map_err(|error| Failure::Closed(error.to_string()))?;
        // No other machine has the user's own secret, but a job there may be --insecure.
        let has_nothing_to_show = self.is_open()
            || (purpose == Purpose::Status && !self.secret.is_given() && !socket.is_on_loopback());
        let encrypts = self.tls.has_authority() || (self.encrypts() && !has_nothing_to_show);
        let mut request = Request::new(message);
        if !has_nothing_to_show {
            self.secret.sign(purpose, request.metadata_mut());
        }
        let guard = socket.handle().claim().expect("the socket is new");
        let tls_error = socket.tls_error();
        let answer = timeout(ANSWER_TIMEOUT, async {
            let channel = self.channel(socket, address, encrypts).await;
            let channel = channel.map_err(|error| no_answer(error.as_ref()))?;
            let answer = method(channel, request).await;
            answer.map_err(|status| self.refusal(&status, encrypts))
        });
        match (answer.await, tls_error.get()) {
            (_, Some(error)) => Err(self.tls_failure(error)),
            (Ok(response), _) => Ok((response?.into_inner(), guard)),
            (Err(_), _) => Err(Failure::Closed(format!(
                "connected, but got no answer within {ANSWER_TIMEOUT:?}"
            ))),
        }
    }

    async fn channel(
        &self,
        mut socket: Socket,
        address: &str,
        encrypts: bool,
    ) -> anyhow::Result<Channel> {
        if encrypts {
            socket = socket.start_tls(&self.tls, address).await?;
        }
        let endpoint = Endpoint::from_shared(format!("http://{address}"))?
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(HTTP2_FRAME_BYTES);
        Ok(endpoint
            .connect_with_connector(Prepared(Some(socket)))
            .await?)
    }

    fn tls_failure(&self, error: &rustls::Error) -> Failure {
        let has_authority = self.tls.has_authority();
        match tls::mismatch(error, has_authority) {
            Some(advice) => Failure::Denied(advice),
            None if tls::is_another_key(error) => Failure::Denied(self.another_secret()),
            None => Failure::Closed(format!(
                "connected, but no gradwell of this build answered: {error}"
            )),
        }
    }

    fn refusal(&self, status: &Status, encrypts: bool) -> Failure {
        Failure::Denied(match status.code() {
            Code::Unauthenticated => self.another_secret(),
            Code::PermissionDenied if encrypts => {
                "it does not encrypt; give --no_encryption or --insecure to every process or to none".into()
            }
            Code::PermissionDenied => {
                "it takes only TLS; give every process the same TLS flags, and none of them \
                 --no_encryption or --insecure".into()
            }
            Code::Unimplemented => {
                "it is another build of gradwell, or another program; run the same gradwell everywhere".into()
            }
            _ => return no_answer(status),
        })
    }

    fn another_secret(&self) -> String {
        let variable = Secret::VARIABLE;
        match self.secret.is_given() {
            true => {
                format!("it has another secret, or none; give every process the same {variable}")
            }
            false => format!(
                "it wants the job's secret, which is not this user's own; give that in {variable} \
                 or with --token_file"
            ),
        }
    }
}

fn no_answer(error: &(dyn Error + 'static)) -> Failure {
    let cause = root_cause(error);
    Failure::Closed(format!("connected, but no gradwell answered: {cause}"))
}

/// Hands tonic a socket that is already connected, so it neither redials nor meets a proxy.
struct Prepared(Option<Socket>);

impl tonic::codegen::Service<Uri> for Prepared {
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
