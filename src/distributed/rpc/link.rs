//! The table of open links, and the life of one link from `Opened` to `Closed`.
//!
//! To close a link, one side ends its stream and keeps the connection. The other side, having read
//! everything, cuts the connection, which tells the first that all was delivered.

use std::collections::BTreeMap;
use std::error::Error;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Status, Streaming};
use tracing::warn;

use super::chunks::{Assembly, Outgoing};
use super::socket::SocketGuard;
use crate::cluster::memory_bytes;
use crate::distributed::protocol::{Envelope, LinkEvent, Message};

/// A link whose peer leaves more than this many messages unread is closed.
pub(super) const MAX_QUEUED_MESSAGES: usize = 4096;
/// How long a closed link may take to deliver what was sent on it.
pub(super) const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// The most that a caller may send in one message until it has had an answer.
pub(super) const MAX_GREETING_BYTES: u64 = 64 << 10;

pub(super) struct LinkTable {
    open: Mutex<BTreeMap<u64, Entry>>,
    events: mpsc::Sender<LinkEvent>,
    /// True once shut down. Each link and listener holds a receiver for as long as it has a socket.
    shut_down: watch::Sender<bool>,
}

struct Entry {
    queue: mpsc::Sender<Message>,
    stop: oneshot::Sender<Stop>,
    used: bool,
}

/// Why this side ends a link.
enum Stop {
    Flush,
    NothingSent,
    Overflow,
}

impl LinkTable {
    pub fn new(events: mpsc::Sender<LinkEvent>) -> Self {
        Self {
            open: Mutex::default(),
            events,
            shut_down: watch::Sender::new(false),
        }
    }

    /// `None` after a shutdown. An open link with the same number is closed.
    pub fn add(self: &Arc<Self>, number: u64) -> Option<(Link, Outgoing)> {
        if *self.shut_down.borrow() {
            return None;
        }
        self.close(number);
        let (queue, messages) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let (stop, stopped) = oneshot::channel();
        let used = false;
        self.open.lock().insert(number, Entry { queue, stop, used });
        let outgoing = Outgoing::new(messages);
        let link = Link {
            number,
            may_offer: outgoing.may_offer.clone(),
            links: self.clone(),
            stopped,
            violation: Arc::default(),
            running: self.watch_shutdown(),
        };
        Some((link, outgoing))
    }

    pub fn send(&self, number: u64, message: Message) {
        let mut open = self.open.lock();
        let Some(entry) = open.get_mut(&number) else {
            return;
        };
        entry.used = true;
        if let Err(TrySendError::Full(_)) = entry.queue.try_send(message)
            && let Some(entry) = open.remove(&number)
        {
            let _ = entry.stop.send(Stop::Overflow);
        }
    }

    pub fn close(&self, number: u64) {
        if let Some(entry) = self.open.lock().remove(&number) {
            let _ = entry.stop.send(match entry.used {
                true => Stop::Flush,
                false => Stop::NothingSent,
            });
        }
    }

    /// Later messages are bounded only by what this process could hold, so no size caps a model.
    fn message_limit(&self, number: u64) -> u64 {
        let is_dialled = number.is_multiple_of(2);
        match is_dialled || self.open.lock().get(&number).is_some_and(|e| e.used) {
            true => memory_bytes() / 2,
            false => MAX_GREETING_BYTES,
        }
    }

    /// Leaves the entry alone if its number has been dialled again since.
    fn forget_ended(&self, number: u64) {
        let mut open = self.open.lock();
        if open.get(&number).is_some_and(|e| e.stop.is_closed()) {
            open.remove(&number);
        }
    }

    pub fn watch_shutdown(&self) -> watch::Receiver<bool> {
        self.shut_down.subscribe()
    }

    pub async fn shutdown(&self) {
        self.shut_down.send_replace(true);
        let numbers: Vec<u64> = self.open.lock().keys().copied().collect();
        numbers.into_iter().for_each(|number| self.close(number));
        self.shut_down.closed().await;
    }
}

/// The receiving half of an open stream, and the connection under it.
pub(super) struct Incoming {
    messages: Pin<Box<dyn Stream<Item = Result<Message, Status>> + Send>>,
    socket: SocketGuard,
}

impl Incoming {
    pub fn new<E: Envelope>(stream: Streaming<E>, socket: SocketGuard) -> Self {
        let unknown = || Status::internal("it is of no kind that this build knows");
        let messages = Box::pin(stream.map(move |next| next?.open().ok_or_else(unknown)));
        Self { messages, socket }
    }
}

/// How a link ended, unless this side closed it.
pub(super) enum Failure {
    Closed(String),
    Denied(String),
}

pub(super) struct Link {
    pub number: u64,
    links: Arc<LinkTable>,
    stopped: oneshot::Receiver<Stop>,
    may_offer: Arc<AtomicBool>,
    /// What was wrong with the peer's messages. An accepted link's stream ends with it.
    pub violation: Arc<OnceLock<Status>>,
    running: watch::Receiver<bool>,
}

impl Link {
    /// Waits for `opening`, then makes events, from `first` on, until either side ends the link.
    pub async fn run(
        mut self,
        first: LinkEvent,
        opening: impl Future<Output = Result<Incoming, Failure>>,
    ) {
        let failure = self.live(first, opening).await;
        let (link, links) = (self.number, self.links);
        // Nobody may be taking events any more, and a shutdown must not wait for that.
        drop((self.running, self.stopped));
        links.forget_ended(link);
        let event = match failure {
            Some(Failure::Closed(reason)) => LinkEvent::Closed(link, reason),
            Some(Failure::Denied(reason)) => LinkEvent::Denied(link, reason),
            None => return,
        };
        let _ = links.events.send(event).await;
    }

    async fn live(
        &mut self,
        first: LinkEvent,
        opening: impl Future<Output = Result<Incoming, Failure>>,
    ) -> Option<Failure> {
        let mut opening = Box::pin(opening);
        let mut incoming = tokio::select! {
            biased;
            stop = &mut self.stopped => return wind_down(stop.ok()?, opening).await,
            opened = &mut opening => match opened {
                Ok(incoming) => incoming,
                Err(failure) => return Some(failure),
            },
        };
        let is_same_host = incoming.socket.is_same_host();
        self.may_offer.store(is_same_host, Ordering::Relaxed);
        let assembly = Assembly::new(is_same_host);
        tokio::select! {
            biased;
            stop = &mut self.stopped => wind_down(stop.ok()?, async { Ok(incoming) }).await,
            ended = deliver(self.number, first, &mut incoming, assembly, &self.links) => {
                Some(Failure::Closed(ended.unwrap_or_else(|why| self.reject(&why, incoming))))
            }
        }
    }

    fn reject(&self, why: &str, incoming: Incoming) -> String {
        let reason = format!("cannot receive a message: {why}");
        warn!("closing a link: {reason}");
        let _ = self.violation.set(Status::invalid_argument(&reason));
        // The connection stays for the violation to be read, but takes no more messages.
        let socket = incoming.socket;
        tokio::spawn(async move {
            sleep(FLUSH_TIMEOUT).await;
            drop(socket);
        });
        reason
    }
}

async fn wind_down(
    stop: Stop,
    opening: impl Future<Output = Result<Incoming, Failure>>,
) -> Option<Failure> {
    match stop {
        Stop::NothingSent => None,
        Stop::Overflow => Some(Failure::Closed(format!(
            "the peer left over {MAX_QUEUED_MESSAGES} messages unread"
        ))),
        Stop::Flush => {
            let peer_has_read_all = async {
                if let Ok(mut incoming) = opening.await {
                    while let Some(Ok(_)) = incoming.messages.next().await {}
                }
            };
            let _ = timeout(FLUSH_TIMEOUT, peer_has_read_all).await;
            None
        }
    }
}

/// Returns why the stream ended, as an error if the peer broke the rules. A message that it cuts off
/// is dropped.
async fn deliver(
    link: u64,
    mut event: LinkEvent,
    incoming: &mut Incoming,
    mut assembly: Assembly,
    links: &LinkTable,
) -> Result<String, String> {
    while links.events.send(event).await.is_ok() {
        event = loop {
            let next = match incoming.messages.next().await.transpose() {
                Ok(Some(next)) => next,
                Ok(None) => return Ok("the peer closed the connection".to_owned()),
                Err(status) if is_undecodable(&status) => return Err(status.message().to_owned()),
                Err(status) => return Ok(format!("connection lost: {}", root_cause(&status))),
            };
            match assembly.add(next, || links.message_limit(link)) {
                Ok(Some(message)) => break LinkEvent::Message(link, message),
                // Only a sign of life, so it is not worth waiting for room.
                Ok(None) => drop(links.events.try_send(LinkEvent::Heard(link))),
                Err(error) => return Err(error.to_string()),
            }
        };
    }
    Ok("this process is exiting".to_owned())
}

/// tonic's verdict on a message that is too long or not protobuf. A transport error has a source.
fn is_undecodable(status: &Status) -> bool {
    matches!(status.code(), Code::OutOfRange | Code::Internal) && status.source().is_none()
}

/// The innermost error: the layers of the gRPC stack around it tell a user nothing.
pub(super) fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    match error.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().to_owned(),
        None => error.to_string(),
    }
}
