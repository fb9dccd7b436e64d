//! A gRPC client generated from `proto/`, for saying what a real member never would.

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};

pub use proto::Frame;

mod proto {
    tonic::include_proto!("gradwell.v1");
}

const PATIENCE: Duration = Duration::from_secs(120);
const CHUNK_BYTES: usize = 1 << 20;

pub async fn channel(address: &str) -> Channel {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    endpoint.connect().await.unwrap()
}

pub struct Caller {
    frames: mpsc::Sender<Frame>,
    answers: Streaming<Frame>,
}

impl Caller {
    pub async fn open(address: &str, secret: &str) -> Result<Self, Status> {
        let (frames, queued) = mpsc::channel(4);
        let mut request = Request::new(ReceiverStream::new(queued));
        let proof = format!("Bearer {}", hex::encode(Sha256::digest(secret)));
        (request.metadata_mut()).insert("authorization", proof.parse().unwrap());
        let mut client = proto::peer_client::PeerClient::new(channel(address).await);
        let answers = client.link(request).await?.into_inner();
        Ok(Self { frames, answers })
    }

    /// Says hello as a worker that nobody else is.
    pub async fn greeted(address: &str, purpose: Value) -> Self {
        let mut caller = Self::open(address, "").await.unwrap();
        let index = 1000 + getrandom::u32().unwrap() / 2;
        let from = json!({"identity": {"role": "worker", "index": index}, "address": ""});
        let hello = json!({"protocol": 1, "from": from, "incarnation": 1, "purpose": purpose});
        caller.say(json!({"hello": hello}), &[]).await;
        caller.hear("welcome").await;
        caller
    }

    /// The other side may have hung up, which `error` or `hear` then shows.
    pub async fn send(&self, sizes: &[u64], chunks: &[&[u8]]) {
        let chunks = chunks.iter().copied().map(Bytes::copy_from_slice).collect();
        let sizes = sizes.to_vec();
        let _ = self
            .frames
            .send(Frame {
                sizes,
                chunks,
                ..Frame::default()
            })
            .await;
    }

    pub async fn say(&self, head: impl ToString, tensors: &[&[u8]]) {
        let head = head.to_string();
        let parts = [&[head.as_bytes()], tensors].concat();
        let mut sizes: Vec<_> = parts.iter().map(|part| part.len() as u64).collect();
        for chunk in parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES)) {
            self.send(&std::mem::take(&mut sizes), &[chunk]).await;
        }
    }

    async fn next(&mut self) -> Result<Frame, Status> {
        let frame = timeout(PATIENCE, self.answers.message()).await.unwrap()?;
        frame.ok_or_else(|| Status::ok("the stream has ended"))
    }

    /// The next head that holds `text`.
    pub async fn hear(&mut self, text: &str) -> Value {
        loop {
            let frame = self.next().await.expect(text);
            if !frame.sizes.is_empty() && String::from_utf8_lossy(&frame.chunks[0]).contains(text) {
                return serde_json::from_slice(&frame.chunks[0]).unwrap();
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
