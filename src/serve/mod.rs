//! `gradwell serve`. `docs/serve.md` is the manual.
//!
//! A request passes `connections`, `access` and `routes`, and a compute thread answers it with one
//! `model`. On a thread of its own, `follower` loads each new checkpoint and swaps it in.

mod access;
mod connections;
mod follower;
mod limits;
mod metrics;
mod model;
mod refusal;
mod routes;

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use parking_lot::RwLock;
use tokio::sync::{Semaphore, oneshot};
use tracing::{info, warn};

use crate::kernels;
use crate::runtime::Signals;
pub use access::Access;
use connections::Connections;
use follower::Follower;
pub use follower::Source;
pub use limits::Limits;
use metrics::Metrics;
use model::ServedModel;

pub struct Options {
    pub source: Source,
    pub address: String,
    pub name: String,
    pub access: Access,
    pub limits: Limits,
}

/// What all threads share.
struct Server {
    name: String,
    access: Access,
    is_on_loopback: bool,
    limits: Limits,
    /// Or why there is none yet.
    model: RwLock<Result<Arc<ServedModel>, String>>,
    /// A permit for each byte of the bodies and answers that are held.
    memory: Arc<Semaphore>,
    /// A permit for each request that waits for a compute thread, or has one.
    queue: Arc<Semaphore>,
    connections: Connections,
    metrics: Metrics,
}

/// Serves until a signal comes, and then finishes the requests under way.
pub fn run(options: Options) -> Result<()> {
    let threads = options.limits.threads;
    kernels::set_threads(threads);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads.div_ceil(2))
        .max_blocking_threads(threads)
        .thread_name("serve")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(serve(options));
    // A call to Python that hangs must not keep the process.
    runtime.shutdown_background();
    outcome
}

async fn serve(options: Options) -> Result<()> {
    let mut signals = Signals::new()?;
    let listener = options.access.listen(&options.address)?;
    let (bound, limits) = (listener.local_addr()?, options.limits);
    options.access.announce(bound, &options.name);
    let server = Arc::new(Server {
        name: options.name,
        access: options.access,
        is_on_loopback: bound.ip().is_loopback(),
        model: RwLock::new(Err("it is being loaded".into())),
        memory: Semaphore::new(limits.held_bytes()).into(),
        queue: Semaphore::new(limits.connections).into(),
        connections: Connections::new(limits.connections),
        metrics: Metrics::default(),
        limits,
    });
    let (follower, (failure, failed)) = (
        Follower::new(options.source, server.clone()),
        oneshot::channel(),
    );
    thread::Builder::new()
        .name("follower".into())
        .spawn(move || failure.send(follower.run()))
        .context("cannot start a thread")?;
    tokio::select! {
        Ok(error) = failed => return Err(error),
        () = connections::accept(listener, &server) => {}
        _ = signals.next() => {}
    }
    info!("stopping, once the requests under way are answered");
    tokio::select! {
        () = server.connections.drain() => {}
        _ = signals.next() => warn!("stopping at once, after a second signal"),
    }
    Ok(())
}
