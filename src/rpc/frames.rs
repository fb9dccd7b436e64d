//! Cuts packets into bounded frames and puts them together again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::{iter, mem};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::Stream;

use tracing::debug;

use super::arena::{self, MIN_SHARED_BYTES};
use super::proto::Frame;
use crate::protocol::{Blob, Packet};

/// The most payload in one frame: small enough to be copied within a core's cache, and with its
/// header still under a power of two.
/// In training, 500 KB took more CPU time and 60 KB no less.
pub(super) const FRAME_BYTES: usize = 120_000;
/// The most address space set aside for a part on the word of its size alone.
const MAX_RESERVED_BYTES: usize = 128 << 20;

/// What a part costs beside its bytes.
const PART_OVERHEAD_BYTES: u64 = 64;
/// A head is parsed into several times its length, so it gets only this share of a packet's limit.
const HEAD_DIVISOR: u64 = 8;

/// The frames of the packets queued on a link. Ends when the link is closed and all are taken.
pub(super) struct Outgoing {
    queue: mpsc::Receiver<Packet>,
    /// What is left of the packet being sent.
    parts: VecDeque<Bytes>,
    /// Set when the peer turns out to be on this machine, and cleared by the one offer.
    pub may_offer: Arc<AtomicBool>,
    arena: Option<arena::Sender>,
}

impl Outgoing {
    pub fn new(queue: mpsc::Receiver<Packet>) -> Self {
        Self {
            queue,
            parts: VecDeque::new(),
            may_offer: Arc::default(),
            arena: None,
        }
    }

    fn begin(&mut self, packet: &Packet) -> Frame {
        let parts = iter::once(&packet.head).chain(packet.blobs.iter().map(Blob::bytes));
        let mut frame = Frame {
            sizes: parts.clone().map(|part| part.len() as u64).collect(),
            ..Frame::default()
        };
        if frame.sizes[1..].iter().sum::<u64>() >= MIN_SHARED_BYTES as u64 {
            if let Some(arena) = &mut self.arena {
                frame.shared_at = arena.place(&packet.blobs).unwrap_or(0);
            } else if self.may_offer.swap(false, Ordering::Relaxed) {
                let made = arena::Sender::new().inspect_err(cannot_share);
                (self.arena, frame.offer) = made.ok().unzip();
            }
        }
        let streamed = parts.take(if frame.shared_at == 0 { usize::MAX } else { 1 });
        self.parts
            .extend(streamed.filter(|part| !part.is_empty()).cloned());
        frame
    }
}

fn cannot_share(error: &anyhow::Error) {
    debug!("tensors stay on the socket, since memory cannot be shared: {error:#}");
}

impl Stream for Outgoing {
    type Item = Frame;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Frame>> {
        let mut frame = Frame::default();
        if self.parts.is_empty() {
            let Some(packet) = ready!(self.queue.poll_recv(context)) else {
                return Poll::Ready(None);
            };
            frame = self.begin(&packet);
        }
        let mut room = FRAME_BYTES;
        while room > 0
            && let Some(part) = self.parts.front_mut()
        {
            let length = part.len().min(room);
            frame.chunks.push(part.split_to(length));
            room -= length;
            if part.is_empty() {
                self.parts.pop_front();
            }
        }
        Poll::Ready(Some(frame))
    }
}

/// The packet being received.
#[derive(Default)]
pub(super) struct Assembly {
    /// Empty between packets.
    sizes: Vec<u64>,
    missing: u64,
    complete: Vec<Bytes>,
    partial: Vec<u8>,
    /// The packet's tensors, if they came through the arena.
    shared: Vec<Blob>,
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
    /// Returns the packet that this frame completes, if any. `limit` bounds a new packet's bytes.
    pub fn add(&mut self, frame: Frame, limit: impl FnOnce() -> u64) -> Result<Option<Packet>> {
        ensure!(
            self.sizes.is_empty() != frame.sizes.is_empty(),
            "a frame is out of order"
        );
        if self.sizes.is_empty() {
            self.missing = check_sizes(&frame.sizes, limit())?;
            self.sizes = frame.sizes;
            if let Some(offer) = frame.offer.filter(|_| mem::take(&mut self.may_accept)) {
                self.arena = arena::Receiver::accept(&offer)
                    .inspect_err(cannot_share)
                    .ok();
            }
            if frame.shared_at != 0 {
                let arena = self.arena.as_ref().context("no memory is shared")?;
                self.shared = arena.take(frame.shared_at, &self.sizes.split_off(1))?;
                self.missing = self.sizes[0];
            }
        }
        let arrived = frame.chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.missing = self.missing.saturating_sub(arrived);
        ensure!(arrived > 0 || self.missing == 0, "a frame is empty");
        self.skip_empty_parts();
        for chunk in frame.chunks {
            self.append(chunk)?;
            self.skip_empty_parts();
        }
        if self.complete.len() < self.sizes.len() {
            return Ok(None);
        }
        self.sizes.clear();
        let mut parts = self.complete.drain(..);
        let head = parts.next().unwrap_or_default();
        let mut blobs = mem::take(&mut self.shared);
        blobs.extend(parts.map(Blob::from_bytes));
        Ok(Some(Packet { head, blobs }))
    }

    fn skip_empty_parts(&mut self) {
        while self.sizes.get(self.complete.len()) == Some(&0) {
            self.complete.push(Bytes::new());
        }
    }

    fn append(&mut self, chunk: Bytes) -> Result<()> {
        let size = self.sizes.get(self.complete.len());
        let size = usize::try_from(*size.context("a packet has more parts than it announced")?)?;
        let (held, missing) = (self.partial.len(), size - self.partial.len());
        ensure!(chunk.len() <= missing, "a part is longer than announced");
        // A chunk keeps its whole frame in memory, so only those of the last frame are kept.
        if chunk.len() == size && self.missing == 0 {
            self.complete.push(chunk);
            return Ok(());
        }
        if self.partial.capacity() - held < chunk.len() {
            let growth = held.max(MAX_RESERVED_BYTES).min(missing);
            self.partial.try_reserve_exact(growth)?;
        }
        self.partial.extend_from_slice(&chunk);
        if self.partial.len() == size {
            self.complete.push(mem::take(&mut self.partial).into());
        }
        Ok(())
    }
}

/// Returns their sum.
fn check_sizes(sizes: &[u64], limit: u64) -> Result<u64> {
    let bytes = sizes.iter().fold(0, |sum, &size| size.saturating_add(sum));
    let (parts, head) = (sizes.len() as u64, sizes[0]);
    ensure!(
        bytes.saturating_add(parts * PART_OVERHEAD_BYTES) <= limit,
        "{bytes} bytes in {parts} parts are above the limit of {limit}"
    );
    let limit = limit / HEAD_DIVISOR;
    ensure!(
        head <= limit,
        "a head of {head} bytes is above the limit of {limit}"
    );
    Ok(bytes)
}
