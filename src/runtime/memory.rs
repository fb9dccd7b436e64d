//! Fits the allocators to `ulimit`, and turns a refused allocation into a stop with a message.

use std::ffi::{c_int, c_long, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use mimalloc::sys::{mi_option_arena_max_object_size, mi_option_arena_reserve};

use crate::cluster;
use crate::distributed::protocol::{Code, Outcome};

/// mimalloc's own size for an arena.
const ARENA_BYTES: u64 = 1 << 30;
/// How long the rest of the process gets to save a checkpoint.
const STOP_LIMIT_SECS: u32 = 60;

static ERROR_LINE: OnceLock<String> = OnceLock::new();
static CAN_STOP: AtomicBool = AtomicBool::new(false);
static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

/// Must precede the first allocation and the first thread.
pub fn init() {
    if let Some(limit) = cluster::ulimit() {
        // Such a limit counts address space, of which both allocators reserve far more than they use.
        let arena = (limit.bytes / 16).min(ARENA_BYTES);
        mimalloc::option_set(mi_option_arena_reserve, (arena >> 10) as c_long);
        mimalloc::option_set(mi_option_arena_max_object_size, (arena >> 12) as c_long);
        // SAFETY: it sets a number, and no other thread runs yet.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
    ERROR_LINE.get_or_init(|| format!("error: {}\n", message()));
    // SAFETY: the function lives as long as the process, and takes no argument of ours.
    unsafe { mimalloc::sys::mi_register_error(Some(on_allocator_error), ptr::null_mut()) };
}

/// From now on SIGTERM saves a checkpoint.
pub(super) fn stop_before_exit() {
    CAN_STOP.store(true, SeqCst);
}

/// A stop for lack of memory is a failure, since the same command would meet it again.
pub(super) fn failure() -> Option<Outcome> {
    (HAS_RUN_OUT.load(SeqCst)).then(|| Outcome::new(Code::Failed, message()))
}

fn message() -> String {
    let cure = match cluster::ulimit() {
        Some(limit) => format!(" under {limit}; raise that"),
        None => "; add some".into(),
    };
    format!("out of memory{cure}, or use a smaller model or train.batch_size")
}

/// The caller may cope with the refusal. If it does not, Rust aborts.
extern "C" fn on_allocator_error(error: c_int, _: *mut c_void) {
    if error == libc::ENOMEM {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe { libc::signal(libc::SIGABRT, on_abort as *const () as libc::sighandler_t) };
    }
}

/// This thread cannot go on, but unless it runs the event loop, the others can stop as for SIGTERM.
extern "C" fn on_abort(_: c_int) {
    HAS_RUN_OUT.store(true, SeqCst);
    let line = ERROR_LINE.get().map_or("", String::as_str);
    // SAFETY: system calls on plain numbers, and on a string that is never freed.
    unsafe {
        if CAN_STOP.load(SeqCst) && libc::gettid() != libc::getpid() {
            libc::kill(libc::getpid(), libc::SIGTERM);
            // A signal cuts a sleep short.
            for _ in 0..STOP_LIMIT_SECS {
                libc::sleep(1);
            }
        }
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
        libc::_exit(Code::Failed as c_int);
    }
}
