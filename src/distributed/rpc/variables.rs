//! `Variables.Pull`: a variable, or a table's rows, for a program outside the job.

use std::error::Error;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::Network;
use super::access::Purpose;
use super::link::{Failure, root_cause};
use super::proto::variables_client::VariablesClient;
use super::proto::variables_server::Variables;
use super::proto::{PullReply, PullRequest};
use super::socket::SocketHandle;
use crate::distributed::protocol::{Blob, Peer};
use crate::distributed::ps::Store;
use crate::distributed::variables::shard_of;
use crate::job::suggest;

const MAX_IDS: usize = 1 << 16;
/// A table's rows are gathered in memory, while a variable passes through piece by piece.
const MAX_ROWS_BYTES: usize = 64 << 20;
const MAX_REPLY_BYTES: usize = 1 << 20;
/// For each piece: from a shard, and until the caller takes it.
const PATIENCE: Duration = Duration::from_secs(30);
/// The pulls that one process gathers at a time. More wait their turn.
static GATHERING: Semaphore = Semaphore::const_new(4);

type Replies = mpsc::Sender<Result<PullReply, Status>>;

#[tonic::async_trait]
impl Variables for Network {
    type PullStream = ReceiverStream<Result<PullReply, Status>>;

    async fn pull(&self, call: Request<PullRequest>) -> Result<Response<Self::PullStream>, Status> {
        self.admit(Purpose::Pull, &call)?;
        // A large variable takes longer than a connection without a link may stay.
        if let Some(socket) = call.extensions().get::<SocketHandle>() {
            socket.keep_open();
        }
        let (request, network) = (call.into_inner(), self.clone());
        if request.ids.len() > MAX_IDS {
            return Err(too_many(&request, MAX_IDS));
        }
        let status = self.published.lock().clone().ok_or_else(not_loaded)?;
        let (replies, stream) = mpsc::channel(1);
        tokio::spawn(async move {
            let result = match (request.own_shard_only, &status.store) {
                (false, _) => network.gather(&status.shards, request, &replies).await,
                (true, Some((store, step))) => read(store, *step, request, &replies).await,
                (true, None) => Err(not_loaded()),
            };
            if let Err(error) = result {
                let _ = timeout(PATIENCE, replies.send(Err(error))).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

impl Network {
    async fn gather(
        &self,
        shards: &[Peer],
        request: PullRequest,
        replies: &Replies,
    ) -> Result<(), Status> {
        if shards.is_empty() {
            return Err(not_loaded());
        }
        let _turn = patiently("other pulls", GATHERING.acquire()).await?;
        let (mut rows, mut whole) = (Vec::new(), PullReply::default());
        whole.global_step = u64::MAX;
        for (index, shard) in shards.iter().enumerate() {
            let ids = request.ids.iter().copied().enumerate();
            let (places, ids): (Vec<_>, _) = ids
                .filter(|&(_, id)| shard_of(id as u64, shards.len()) == index)
                .unzip();
            if places.is_empty() && !request.ids.is_empty() {
                continue;
            }
            let part = PullRequest {
                name: request.name.clone(),
                ids,
                own_shard_only: true,
            };
            let ask =
                |channel, request| async { VariablesClient::new(channel).pull(request).await };
            let away = |why| Status::unavailable(format!("{shard}: {why}"));
            let called = self.call(Purpose::Pull, &shard.address, part, ask).await;
            let (mut stream, _socket) =
                called.map_err(|(Failure::Closed(why) | Failure::Denied(why))| away(why))?;
            // Only a broken connection has a source. Any other error is the shard's answer.
            let explain = |error: Status| {
                if error.source().is_some() {
                    away(root_cause(&error))
                } else {
                    error
                }
            };
            let mut values = Vec::new();
            while let Some(reply) = patiently(shard, stream.message()).await?.map_err(explain)? {
                let (false, &[_, dim]) = (places.is_empty(), &reply.shape[..]) else {
                    send(replies, reply).await?;
                    continue;
                };
                rows.resize(rows_bytes(&request, dim as usize)?, 0);
                whole.shape = vec![request.ids.len() as u64, dim];
                whole.global_step = whole.global_step.min(reply.global_step);
                values.extend(reply.values);
            }
            let width = rows.len() / request.ids.len().max(1);
            for (place, row) in places.into_iter().zip(values.chunks_exact(width.max(1))) {
                rows[place * width..][..width].copy_from_slice(row);
            }
        }
        send_in_pieces(replies, whole, rows.into()).await
    }
}

/// What this process's own shard holds.
async fn read(
    store: &Weak<Store>,
    global_step: u64,
    request: PullRequest,
    replies: &Replies,
) -> Result<(), Status> {
    let layout = store.upgrade().ok_or_else(not_loaded)?.layout().clone();
    let reply = |shape: &[usize]| PullReply {
        shape: shape.iter().map(|&side| side as u64).collect(),
        global_step,
        values: Bytes::new(),
    };
    let name = &request.name;
    let variable = layout.variable_named(name).map(|at| &layout.variables[at]);
    let table = layout.table_named(name);
    let problem = match (variable, table, request.ids.len()) {
        (Some(variable), _, 0) => {
            for number in 0.. {
                let (shape, variable) = (&variable.shape, variable.clone());
                let values = from(store, move |store| store.piece_of(&variable, number)).await?;
                if values.is_empty() {
                    break;
                }
                send_in_pieces(replies, reply(shape), values).await?;
            }
            return Ok(());
        }
        (_, Some(table), count @ 1..) => {
            let dim = layout.tables[table].dim;
            rows_bytes(&request, dim)?;
            let rows = from(store, move |store| {
                let mut ids = vec![&[][..]; table];
                ids.push(bytemuck::cast_slice(&request.ids));
                store.rows(&ids)
            });
            return send_in_pieces(replies, reply(&[count, dim]), rows.await?).await;
        }
        (Some(_), ..) => "a dense variable, which has no rows; give no ids",
        (_, Some(_), _) => "a table; give the ids of the rows that you want",
        _ => {
            let advice = suggest(name, &Vec::from_iter(layout.names()));
            return Err(Status::not_found(format!(
                "the model has no {name:.100}; {advice}"
            )));
        }
    };
    Err(Status::invalid_argument(format!("{name} is {problem}")))
}

/// On another thread, since the store may be locked for a while.
async fn from(
    store: &Weak<Store>,
    read: impl FnOnce(Arc<Store>) -> Vec<f32> + Send + 'static,
) -> Result<Bytes, Status> {
    let store = store.upgrade().ok_or_else(not_loaded)?;
    let values = spawn_blocking(|| read(store)).await;
    Ok(Blob::new(values.map_err(|_| not_loaded())?).data)
}

fn rows_bytes(request: &PullRequest, dim: usize) -> Result<usize, Status> {
    let row = dim.max(1).saturating_mul(size_of::<f32>());
    match MAX_ROWS_BYTES / row {
        most if request.ids.len() > most => Err(too_many(request, most)),
        _ => Ok(request.ids.len() * row),
    }
}

async fn send_in_pieces(
    replies: &Replies,
    reply: PullReply,
    mut values: Bytes,
) -> Result<(), Status> {
    while !values.is_empty() {
        let values = values.split_to(values.len().min(MAX_REPLY_BYTES));
        send(
            replies,
            PullReply {
                values,
                ..reply.clone()
            },
        )
        .await?;
    }
    Ok(())
}

async fn send(replies: &Replies, reply: PullReply) -> Result<(), Status> {
    let sent = patiently("the caller", replies.send(Ok(reply))).await?;
    sent.map_err(|_| Status::cancelled("the caller has gone"))
}

async fn patiently<T>(
    whom: impl std::fmt::Display,
    wait: impl Future<Output = T>,
) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("waited {PATIENCE:?} for {whom}"));
    timeout(PATIENCE, wait).await.map_err(late)
}

fn too_many(request: &PullRequest, most: usize) -> Status {
    let count = request.ids.len();
    Status::invalid_argument(format!(
        "{count} ids are too many; pull at most {most} at a time"
    ))
}

fn not_loaded() -> Status {
    Status::unavailable("the weights are not loaded, or are being rolled back; call again shortly")
}
