//! Decoders panic on some damaged input. That must end as an error that names the input.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread will be caught, so that a panic hook should let it pass.
pub fn is_guarded() -> bool {
    IS_GUARDED.get()
}

pub fn unless_it_panics<T>(decode: impl FnOnce() -> T) -> Option<T> {
    IS_GUARDED.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(decode));
    IS_GUARDED.set(false);
    outcome.ok()
}
