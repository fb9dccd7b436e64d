//! Takes large blobs out of their message, into chunks or shared memory, and puts them back.

use std::collections::VecDeque;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::Stream;
use tracing::debug;

use super::arena::{self, MIN_SHARED_BYTES};
use crate::distributed::protocol::{Blob, Chunk, LinkKind, LinkMessage, Message};

/// The most payload in one gRPC message: small enough to be copied within a core's cache, and with
/// its header still under a power of two. In training, 500 KB took more CPU time and 60 KB no less.
pub(super) const CHUNK_BYTES: usize = 120_000;
/// The most address space set aside for a blob on the word of its size alone.
const MAX_RESERVED_BYTES: usize = 128 << 20;

/// What goes on the wire for the messages queued on a link. Ends when the link is closed and all
/// are taken.
pub(super) struct Outgoing {
    queue: mpsc::Receiver<Message>,
    /// What is left of the last message's blobs.
    unsent: VecDeque<Bytes>,
    /// Set when the peer turns out to be on this machine, and cleared by the one offer.
    pub may_offer: Arc<AtomicBool>,
    arena: Option<arena::Sender>,
    /// The message before which an offer went out.
    after_offer: Option<Message>,
}

impl Outgoing {
    pub fn new(queue: mpsc::Receiver<Message>) -> Self {
        Self {
            queue,
            unsent: VecDeque::new(),
            may_offer: Arc::default(),
            arena: None,
            after_offer: None,
        }
    }

    fn begin(&mut self, mut message: Message) -> Message {
        let mut blobs = message.blobs();
        blobs.retain(|blob| !blob.data.is_empty());
        let bytes: usize = blobs.iter().map(|blob| blob.data.len()).sum();
        if bytes < MIN_SHARED_BYTES {
            return message;
        }
        let contents: Vec<_> = blobs.iter().map(|blob| &blob.data[..]).collect();
        let shared_at = self.arena.as_mut().and_then(|arena| arena.place(&contents));
        if shared_at.is_some() || bytes > CHUNK_BYTES {
            for blob in blobs {
                (blob.size, blob.shared_at) = (Some(blob.data.len() as u64), shared_at);
                let data = mem::take(&mut blob.data);
                self.unsent.extend(shared_at.is_none().then_some(data));
            }
        }
        if self.may_offer.swap(false, Ordering::Relaxed)
            && let Ok((arena, offer)) = arena::Sender::new().inspect_err(cannot_share)
        {
            (self.arena, self.after_offer) = (Some(arena), Some(message));
            return LinkKind::Offer(offer).into();
        }
        message
    }

    fn next_chunk(&mut self) -> Message {
        let (mut pieces, mut room) = (Vec::new(), CHUNK_BYTES);
        while room > 0
            && let Some(data) = self.unsent.front_mut()
        {
            let length = data.len().min(room);
            pieces.push(data.split_to(length));
            room -= length;
            self.unsent.pop_front_if(|data| data.is_empty());
        }
        LinkKind::Chunk(Chunk { pieces }).into()
    }
}

fn cannot_share(error: &anyhow::Error) {
    debug!("tensors stay on the socket, since memory cannot be shared: {error:#}");
}

impl Stream for Outgoing {
    type Item = Message;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Message>> {
        Poll::Ready(match self.after_offer.take() {
            Some(message) => Some(message),
            None if !self.unsent.is_empty() => Some(self.next_chunk()),
            None => ready!(self.queue.poll_recv(context)).map(|message| self.begin(message)),
        })
    }
}

/// The message being received.
#[derive(Default)]
pub(super) struct Assembly {
    waiting: Option<Message>,
    /// Of the blobs that it came without.
    sizes: Vec<u64>,
    missing: u64,
    complete: Vec<Bytes>,
    partial: Vec<u8>,
    may_accept: bool,
    arena: Option<arena::Receiver>,
}

impl Assembly {
    /// `may_accept` an offer of shared memory.
    pub fn new(may_accept: bool) -> Self {
        Self {
            may_accept,
            ..Self::default()
        }
    }

    /// Returns the message that is now whole, if any. `limit` bounds the bytes of a new one's blobs.
    pub fn add(&mut self, next: Message, limit: impl FnOnce() -> u64) -> Result<Option<Message>> {
        match next {
            Message::Link(LinkMessage {
                kind: Some(LinkKind::Chunk(Chunk { pieces })),
            }) => {
                ensure!(self.waiting.is_some(), "a chunk is out of order");
                let arrived = pieces.iter().map(|piece| piece.len() as u64).sum();
                ensure!(arrived > 0, "a chunk is empty");
                self.missing = self.missing.saturating_sub(arrived);
                pieces
                    .into_iter()
                    .try_for_each(|piece| self.append(piece))?;
            }
            Message::Link(LinkMessage {
                kind: Some(LinkKind::Offer(offer)),
            }) => {
                if mem::take(&mut self.may_accept) {
                    self.arena = arena::Receiver::accept(&offer)
                        .inspect_err(cannot_share)
                        .ok();
                }
            }
            message => self.begin(message, limit)?,
        }
        let is_whole = self.complete.len() == self.sizes.len();
        let Some(mut message) = self.waiting.take_if(|_| is_whole) else {
            return Ok(None);
        };
        let mut contents = self.complete.drain(..);
        for blob in message.blobs() {
            let sent_apart = (blob.size() > 0).then(|| contents.next()).flatten();
            *blob = Blob::aligned(sent_apart.unwrap_or_else(|| mem::take(&mut blob.data)));
        }
        Ok(Some(message))
    }

    fn begin(&mut self, mut message: Message, limit: impl FnOnce() -> u64) -> Result<()> {
        ensure!(self.waiting.is_none(), "a message is out of order");
        let mut blobs = message.blobs();
        blobs.retain(|blob| blob.size() > 0);
        self.sizes = blobs.iter().map(|blob| blob.size()).collect();
        if let Some(first) = blobs.first() {
            let bytes = self
                .sizes
                .iter()
                .fold(0, |sum, &size| size.saturating_add(sum));
            let limit = limit();
            ensure!(
                bytes <= limit,
                "{bytes} bytes are above the limit of {limit}"
            );
            self.missing = bytes;
            if let Some(start) = first.shared_at {
                let arena = self.arena.as_ref().context("no memory is shared")?;
                self.complete = arena.take(start, &self.sizes)?;
            }
        }
        self.waiting = Some(message);
        Ok(())
    }

    fn append(&mut self, piece: Bytes) -> Result<()> {
        let size = self.sizes.get(self.complete.len());
        let size = usize::try_from(*size.context("a message has more blobs than it announced")?)?;
        let (held, missing) = (self.partial.len(), size - self.partial.len());
        ensure!(piece.len() <= missing, "a blob is longer than announced");
        // A piece keeps its whole chunk in memory, so only those of the last chunk are kept.
        if piece.len() == size && self.missing == 0 {
            self.complete.push(piece);
            return Ok(());
        }
        if self.partial.capacity() - held < piece.len() {
            let growth = held.max(MAX_RESERVED_BYTES).min(missing);
            self.partial.try_reserve_exact(growth)?;
        }
        self.partial.extend_from_slice(&piece);
        if self.partial.len() == size {
            self.complete.push(mem::take(&mut self.partial).into());
        }
        Ok(())
    }
}
