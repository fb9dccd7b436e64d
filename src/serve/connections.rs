//! Accepting connections, and ending those that are slow, unused or in the way.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{debug, warn};

use super::limits::{DRAIN_LIMIT, IDLE_LIMIT, LINGER_LIMIT, MAX_HEAD_BYTES, STRANGER_LIMIT};
use super::{Server, routes};

/// A connection that has waited less long for a request is never cut to make room.
const GRACE: Duration = Duration::from_secs(1);
/// Between tries to find a place or a file descriptor.
const PAUSE: Duration = Duration::from_millis(100);

/// In the order in which they have to make room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It has shown no token.
    Stranger,
    /// Its last answer ends it, and it may still be sending.
    Refused,
    Idle,
    Busy,
}

pub struct Connection {
    /// And since when.
    phase: Mutex<(Phase, Instant)>,
    cut: Notify,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    pub fn enter(&self, phase: Phase) {
        *self.phase.lock() = (phase, Instant::now());
    }

    fn deadline(&self) -> Instant {
        match *self.phase.lock() {
            (Phase::Stranger | Phase::Refused, since) => since + STRANGER_LIMIT,
            (Phase::Idle | Phase::Busy, since) => since + IDLE_LIMIT,
        }
    }

    async fn expired(&self) {
        while self.deadline() > Instant::now() {
            sleep_until(self.deadline()).await;
        }
    }
}

pub struct Connections {
    most: usize,
    places: Arc<Semaphore>,
    open: Mutex<Vec<Weak<Connection>>>,
    is_draining: watch::Sender<bool>,
}

impl Connections {
    pub fn new(most: usize) -> Self {
        Self {
            most,
            places: Semaphore::new(most).into(),
            open: Mutex::default(),
            is_draining: watch::Sender::new(false),
        }
    }

    pub fn count(&self) -> usize {
        self.most - self.places.available_permits()
    }

    /// Then an answer ends its connection, so that those who wait get their turn.
    pub fn are_crowded(&self) -> bool {
        self.count() == self.most
    }

    async fn add(&self) -> Arc<Connection> {
        let place = loop {
            if self.are_crowded()
                && let Some((.., unused)) = self.unused().into_iter().min_by_key(|it| (it.0, it.1))
            {
                unused.cut.notify_one();
            }
            if let Ok(Ok(place)) = timeout(PAUSE, self.places.clone().acquire_owned()).await {
                break place;
            }
        };
        let connection = Arc::new(Connection {
            phase: Mutex::new((Phase::Stranger, Instant::now())),
            cut: Notify::new(),
            _place: place,
        });
        let mut open = self.open.lock();
        if open.len() >= 2 * self.most {
            open.retain(|connection| connection.strong_count() > 0);
        }
        open.push(Arc::downgrade(&connection));
        connection
    }

    fn unused(&self) -> Vec<(Phase, Instant, Arc<Connection>)> {
        let if_unused = |connection: Arc<Connection>| {
            let (phase, since) = *connection.phase.lock();
            (phase != Phase::Busy && since.elapsed() > GRACE).then_some((phase, since, connection))
        };
        let open = self.open.lock();
        let open = open.iter().filter_map(Weak::upgrade);
        open.filter_map(if_unused).collect()
    }

    /// Waits until the requests under way have their answers.
    pub async fn drain(&self) {
        self.is_draining.send_replace(true);
        let deadline = Instant::now() + DRAIN_LIMIT;
        while self.count() > 0 {
            if Instant::now() > deadline {
                let (count, limit) = (self.count(), DRAIN_LIMIT.as_secs());
                return warn!(
                    "cutting {count} connection(s) that are still in use after {limit} s"
                );
            }
            let strangers = self.unused().into_iter().filter(|it| it.0 < Phase::Idle);
            strangers.for_each(|(.., stranger)| stranger.cut.notify_one());
            sleep(PAUSE / 10).await;
        }
    }
}

pub async fn accept(listener: TcpListener, server: &Arc<Server>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let (connection, server) = (server.connections.add().await, server.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = open(stream, &connection, &server) => {}
                () = connection.expired() => {}
                () = connection.cut.notified() => {}
            }
        });
    }
}

async fn open(stream: TcpStream, connection: &Connection, server: &Arc<Server>) {
    let _ = stream.set_nodelay(true);
    match &server.access.https {
        Some(https) if https.is_wanted_on(&stream).await => match https.accept(stream).await {
            Ok(stream) => exchange(stream, true, connection, server).await,
            Err(error) => debug!("a TLS handshake failed: {error}"),
        },
        _ => exchange(stream, false, connection, server).await,
    }
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    is_encrypted: bool,
    connection: &Connection,
    server: &Arc<Server>,
) {
    let service = service_fn(|request| async move {
        Ok::<_, Infallible>(routes::respond(request, is_encrypted, connection, server).await)
    });
    let outcome = {
        let mut is_draining = server.connections.is_draining.subscribe();
        let mut http = pin!(
            http1::Builder::new()
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(&mut stream), service)
        );
        let ended = tokio::select! {
            // A request that has arrived is under way.
            biased;
            outcome = &mut http => Some(outcome),
            _ = is_draining.wait_for(|&it| it) => None,
        };
        match ended {
            Some(outcome) => outcome,
            None => {
                http.as_mut().graceful_shutdown();
                http.await
            }
        }
    };
    // Closing with bytes unread would reset the connection, and lose the answer.
    if outcome.is_err_and(|error| error.is_parse()) || connection.phase.lock().0 == Phase::Refused {
        let _ = timeout(LINGER_LIMIT, io::copy(&mut stream, &mut io::sink())).await;
    }
}
