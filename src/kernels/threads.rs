//! How many threads share a matrix product.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Below this many multiply-adds, waking another thread costs more than it saves.
const MIN_SHARED_WORK: usize = 1 << 22;

static POOL: OnceLock<ThreadPool> = OnceLock::new();

/// Sets the number of compute threads, once per process. Until then there is one: the caller's.
pub fn set_threads(count: usize) {
    if count <= 1 || POOL.get().is_some() {
        return;
    }
    let builder = ThreadPoolBuilder::new()
        .num_threads(count)
        .thread_name(|index| format!("compute-{index}"));
    match builder.build() {
        Ok(pool) => drop(POOL.set(pool)),
        Err(error) => tracing::warn!("cannot start {count} compute threads ({error}); using one"),
    }
}

/// Runs `pass`, whose largest product has `work` multiply-adds, where its products can be shared.
/// Entering the pool once per pass, not once per product, saves a sleep and a wake-up for each.
pub fn among_threads<T: Send>(work: usize, pass: impl FnOnce() -> T + Send) -> T {
    match POOL.get() {
        Some(pool) if work >= MIN_SHARED_WORK && rayon::current_thread_index().is_none() => {
            pool.install(pass)
        }
        _ => pass(),
    }
}

/// The threads for one product: those of the pool that the caller is in, if any.
pub(super) fn threads_for(work: usize) -> usize {
    if work >= MIN_SHARED_WORK && rayon::current_thread_index().is_some() {
        rayon::current_num_threads()
    } else {
        1
    }
}
