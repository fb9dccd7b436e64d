//! A gRPC client generated from `proto/`, for saying what a real worker or leader never would.

use std::fmt::Debug;
use std::time::Duration;

use ring::hmac;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use proto::link_message::Kind as LinkKind;
use proto::*;

#[allow(dead_code)]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/plain/gradwell.cluster.rs"));
}

const PATIENCE: Duration = Duration::from_secs(120);

pub async fn channel(address: &str) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    endpoint.connect().await.unwrap()
}

/// What opens a link to a process that has the user's own secret: HKDF, written out.
fn link_proof() -> String {
    let mac = |key: &[u8], text: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text);
    let key = mac(b"gradwell", super::USER_SECRET.as_bytes());
    format!("Bearer {}", hex::encode(mac(key.as_ref(), b"link\x01")))
}

/// What a caller sends in one of the calls.
pub trait Call: prost::Message + Sized + 'static {
    type Answer: prost::Message + Default + Debug + 'static;
    type Kind;
    const PATH: &str;
    fn new(kind: Self::Kind) -> Self;
    fn link(kind: LinkKind) -> Self::Kind;
}

macro_rules! call {
    ($path:literal, $sent:ident, $module:ident, $answer:ident) => {
        impl Call for $sent {
            type Answer = $answer;
            type Kind = $module::Kind;
            const PATH: &str = concat!("/gradwell.cluster.", $path);
            fn new(kind: Self::Kind) -> Self {
                Self { kind: Some(kind) }
            }
            fn link(kind: LinkKind) -> Self::Kind {
                Self::Kind::Link(LinkMessage { kind: Some(kind) })
            }
        }
    };
}

call!(
    "ParameterServer/PushPull",
    WorkerToShard,
    worker_to_shard,
    ShardToWorker
);
call!(
    "ParameterServer/Control",
    LeaderToShard,
    leader_to_shard,
    ShardToLeader
);
call!(
    "Leader/Follow",
    WorkerToLeader,
    worker_to_leader,
    LeaderToWorker
);

/// Of a worker that nobody else is.
pub fn hello() -> Hello {
    let mut hello = Hello {
        build: env!("GRADWELL_BUILD").into(),
        ..Hello::default()
    };
    hello.from.set_role(Role::Worker);
    hello.from.index = 1000 + getrandom::u32().unwrap() / 2;
    hello
}

pub struct Caller<C: Call> {
    queue: mpsc::Sender<C>,
    answers: Streaming<C::Answer>,
}

impl<C: Call> Caller<C> {
    /// As a process of the same user on this machine, which needs no TLS.
    pub async fn open(address: &str) -> Result<Self, Status> {
        let endpoint = Endpoint::from_shared(format!("unix:\0gradwell/{address}")).unwrap();
        Self::open_on(endpoint.connect().await.unwrap()).await
    }

    pub async fn open_on(channel: Channel) -> Result<Self, Status> {
        let (queue, queued) = mpsc::channel(4);
        let mut request = Request::new(ReceiverStream::new(queued));
        (request.metadata_mut()).insert("authorization", link_proof().parse().unwrap());
        let mut client = Grpc::new(channel);
        client.ready().await.unwrap();
        let call = client.streaming(request, C::PATH.parse().unwrap(), ProstCodec::default());
        let answers = call.await?.into_inner();
        Ok(Self { queue, answers })
    }

    pub async fn greeted(address: &str, hello: Hello) -> Self {
        let mut caller = Self::open(address).await.unwrap();
        caller.say(C::link(LinkKind::Hello(hello))).await;
        caller.hear("Welcome").await;
        caller
    }

    /// The other side may have hung up, which `error` or `hear` then shows.
    pub async fn send(&self, message: C) {
        let _ = self.queue.send(message).await;
    }

    pub async fn say(&self, kind: C::Kind) {
        self.send(C::new(kind)).await;
    }

    async fn next(&mut self) -> Result<C::Answer, Status> {
        let answer = timeout(PATIENCE, self.answers.message()).await.unwrap()?;
        answer.ok_or_else(|| Status::ok("the stream has ended"))
    }

    /// The next message whose debug form holds `text`.
    pub async fn hear(&mut self, text: &str) -> C::Answer {
        loop {
            let answer = self.next().await.expect(text);
            if format!("{answer:?}").contains(text) {
                return answer;
            }
        }
    }

    /// The status that the stream ends with.
    pub async fn error(&mut self) -> Status {
        loop {
            if let Err(status) = self.next().await {
                return status;
            }
        }
    }
}
