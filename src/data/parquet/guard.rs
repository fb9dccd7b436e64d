//! The Parquet decoder panics on some damaged files. That must end as an error that names the file.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread will be caught, so that a panic hook should let it pass.
pub fn is_guarded() -> bool {
    IS_GUARDED.get()
}

pub fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    IS_GUARDED.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(decode));
    IS_GUARDED.set(false);
    outcome.unwrap_or_else(|_| Err(anyhow!("its bytes are not valid Parquet")))
}
