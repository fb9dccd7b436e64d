//! Reads small files on S3 side by side, since each costs a few round trips and little else.

use std::thread;

use anyhow::Result;
use parking_lot::Mutex;

/// A larger file takes longer to fetch and decode than to ask for, and several would take much memory.
pub const MAX_SMALL_BYTES: u64 = 8 << 20;
const AT_ONCE: usize = 8;

/// After an error no further file is begun.
pub fn side_by_side<T: Sync>(files: &[T], read: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let left = Mutex::new(files.iter());
    let next = || left.lock().next();
    let work = || {
        let outcome = std::iter::from_fn(next).try_for_each(&read);
        *left.lock() = [].iter();
        outcome
    };
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers = Vec::from_iter((1..AT_ONCE.min(files.len())).map_while(start));
        let own = work();
        let outcomes = helpers.into_iter().map(|helper| helper.join());
        outcomes.fold(own, |first, next| {
            first.and(next.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_file_is_read_once_while_others_wait_and_any_error_comes_back() {
        let (files, together) = (Vec::from_iter(0..3 * AT_ONCE), Barrier::new(AT_ONCE));
        let read = Mutex::new(Vec::new());
        let outcome = side_by_side(&files, |&file| {
            together.wait();
            read.lock().push(file);
            Ok(())
        });
        read.lock().sort_unstable();
        assert!(outcome.is_ok() && *read.lock() == files);
        for &bad in &files {
            let outcome = side_by_side(&files, |&file| {
                anyhow::ensure!(file != bad, "{file}");
                Ok(())
            });
            assert_eq!(outcome.unwrap_err().to_string(), bad.to_string());
        }
    }
}
