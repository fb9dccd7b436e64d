//! The threads that share a process's arithmetic.
//!
//! A step has dozens of parallel loops of under a millisecond. So the caller works too, and helpers
//! poll for a moment before they sleep: waking a thread would cost a good part of such a loop.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

/// Below this many values read or written, sharing a loop costs more than it saves.
const MIN_SHARED_WORK: usize = 1 << 16;
const POLL_TIME: Duration = Duration::from_micros(300);

static POOL: OnceLock<Pool> = OnceLock::new();

#[cfg(test)]
thread_local! {
    static TEST_POOL: std::cell::RefCell<Option<Arc<Pool>>> = const { std::cell::RefCell::new(None) };
}

#[derive(Default)]
struct Board {
    round: AtomicUsize,
    /// Helpers hold the read lock for as long as they run the job.
    job: RwLock<Option<&'static (dyn Fn() + Sync)>>,
}

struct Pool {
    board: Arc<Board>,
    helpers: Vec<Thread>,
    turn: Mutex<()>,
}

/// Takes the job back, also when its caller unwinds.
struct Posted<'a>(&'a Board);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut polled = None;
        poll(|| {
            polled = self.0.job.try_write();
            polled.is_some()
        });
        *polled.unwrap_or_else(|| self.0.job.write()) = None;
    }
}

/// Gives up after [`POLL_TIME`]. Meanwhile any other thread that wants this core gets it.
fn poll(mut is_ready: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_ready() {
        if start.elapsed() > POLL_TIME {
            return false;
        }
        thread::yield_now();
    }
    true
}

fn help(board: &Board) {
    let mut seen = 0;
    loop {
        while !poll(|| board.round.load(Ordering::Acquire) != seen) {
            thread::park();
        }
        seen = board.round.load(Ordering::Acquire);
        if let Some(job) = *board.job.read() {
            job();
        }
    }
}

impl Pool {
    fn new(count: usize) -> Self {
        let board = Arc::new(Board::default());
        let start = |index| {
            let (board, thread) = (
                board.clone(),
                thread::Builder::new().name(format!("compute-{index}")),
            );
            let started = thread.spawn(move || help(&board));
            let warn = |error: &_| {
                tracing::warn!("cannot start {count} compute threads ({error}); using {index}")
            };
            Some(started.inspect_err(warn).ok()?.thread().clone())
        };
        Self {
            helpers: (1..count).map_while(start).collect(),
            board,
            turn: Mutex::default(),
        }
    }

    /// Calls `job` here, and on each helper that is free before that call returns.
    fn run(&self, job: &(dyn Fn() + Sync)) {
        let Some(_turn) = self.turn.try_lock() else {
            return job();
        };
        let _posted = Posted(&self.board);
        // SAFETY: `_posted` removes the job under the write lock before this function returns, and
        // a helper uses it only under the read lock. So no use outlives the borrow.
        let lasting =
            unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(job) };
        *self.board.job.write() = Some(lasting);
        self.board.round.fetch_add(1, Ordering::Release);
        self.helpers.iter().for_each(Thread::unpark);
        job();
    }
}

fn with_pool<T>(call: impl FnOnce(Option<&Pool>) -> T) -> T {
    #[cfg(test)]
    if let Some(pool) = TEST_POOL.with_borrow(Clone::clone) {
        return call(Some(&pool));
    }
    call(POOL.get())
}

/// Sets the number of compute threads, once per process. Until then there is one: the caller's.
pub fn set_threads(count: usize) {
    if count > 1 {
        POOL.get_or_init(|| Pool::new(count));
    }
}

#[cfg(test)]
pub fn on_threads<T>(count: usize, call: impl FnOnce() -> T) -> T {
    TEST_POOL.set(Some(Arc::new(Pool::new(count))));
    let result = call();
    TEST_POOL.set(None);
    result
}

/// The threads that [`share`] gives a loop which reads or writes `work` values.
pub(super) fn threads_for(work: usize) -> usize {
    if work < MIN_SHARED_WORK {
        1
    } else {
        with_pool(|pool| pool.map_or(1, |pool| 1 + pool.helpers.len()))
    }
}

/// Calls `each` with every piece, in any order and on any of the threads.
pub fn share<P>(work: usize, pieces: impl Iterator<Item = P> + Send, each: impl Fn(P) + Sync) {
    if threads_for(work) == 1 {
        return pieces.for_each(each);
    }
    let pieces = Mutex::new(pieces.fuse());
    let next = || pieces.lock().next();
    let job = || std::iter::from_fn(next).for_each(&each);
    with_pool(|pool| pool.map_or_else(job, |pool| pool.run(&job)));
}
