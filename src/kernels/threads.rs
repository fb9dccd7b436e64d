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
struct Shared {
    sequence: AtomicUsize,
    /// Helpers hold the read lock for as long as they run the loop body.
    body: RwLock<Option<&'static (dyn Fn() + Sync)>>,
}

struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<Thread>,
    in_use: Mutex<()>,
}

/// Withdraws the loop body, also when its caller unwinds.
struct ClearOnDrop<'a>(&'a Shared);

impl Drop for ClearOnDrop<'_> {
    fn drop(&mut self) {
        let mut polled = None;
        poll(|| {
            polled = self.0.body.try_write();
            polled.is_some()
        });
        *polled.unwrap_or_else(|| self.0.body.write()) = None;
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

fn run_helper(shared: &Shared) {
    let mut seen = 0;
    loop {
        while !poll(|| shared.sequence.load(Ordering::Acquire) != seen) {
            thread::park();
        }
        seen = shared.sequence.load(Ordering::Acquire);
        if let Some(body) = *shared.body.read() {
            body();
        }
    }
}

impl Pool {
    fn new(count: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let start = |index| {
            let shared = shared.clone();
            let thread = thread::Builder::new().name(format!("compute-{index}"));
            let started = thread.spawn(move || run_helper(&shared));
            let warn = |error: &_| {
                tracing::warn!("cannot start {count} compute threads ({error}); using {index}")
            };
            Some(started.inspect_err(warn).ok()?.thread().clone())
        };
        Self {
            helpers: (1..count).map_while(start).collect(),
            shared,
            in_use: Mutex::default(),
        }
    }

    /// Calls `body` here, and on each helper that is free before that call returns.
    fn run(&self, body: &(dyn Fn() + Sync)) {
        let Some(_in_use) = self.in_use.try_lock() else {
            return body();
        };
        let _clear = ClearOnDrop(&self.shared);
        // SAFETY: `_clear` removes the body under the write lock before this function returns, and
        // a helper uses it only under the read lock. So no use outlives the borrow.
        let unbounded =
            unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(body) };
        *self.shared.body.write() = Some(unbounded);
        self.shared.sequence.fetch_add(1, Ordering::Release);
        self.helpers.iter().for_each(Thread::unpark);
        body();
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

/// The threads that [`parallel_for`] gives a loop which reads or writes `work` values.
pub(super) fn threads_for(work: usize) -> usize {
    if work < MIN_SHARED_WORK {
        1
    } else {
        with_pool(|pool| pool.map_or(1, |pool| 1 + pool.helpers.len()))
    }
}

/// Calls `each` with every piece, in any order and on any of the threads.
pub fn parallel_for<P>(
    work: usize,
    pieces: impl Iterator<Item = P> + Send,
    each: impl Fn(P) + Sync,
) {
    if threads_for(work) == 1 {
        return pieces.for_each(each);
    }
    let pieces = Mutex::new(pieces.fuse());
    let next = || pieces.lock().next();
    let body = || std::iter::from_fn(next).for_each(&each);
    with_pool(|pool| pool.map_or_else(body, |pool| pool.run(&body)));
}
