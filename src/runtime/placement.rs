//! Whether a piece of work runs inline, on the loop's own thread, or on another.

use std::time::Duration;

use crate::distributed::control::{Work, WorkerWork};
use crate::distributed::ps::ShardWork;

/// Work that last took less than this runs on the loop's own thread, since a hop to another would
/// cost about as much.
const INLINE_LIMIT: Duration = Duration::from_micros(500);
/// A process without peers owes nobody an answer, so it keeps longer work on that thread too.
const INLINE_LIMIT_ALONE: Duration = Duration::from_millis(40);
/// Where one machine's processes have a core each at most, a hop costs far more: the woken thread
/// often queues behind a busy one while another core idles.
const INLINE_LIMIT_CROWDED: Duration = Duration::from_millis(20);

/// Work that never waits for a disk, and whose time follows from the job.
#[derive(Clone, Copy, PartialEq)]
pub enum Steady {
    Compute,
    /// Others wait for what this worker's loop does meanwhile.
    ComputeBesideLoop,
    Apply,
    Gather,
}

impl Steady {
    pub fn of(work: &Work) -> Option<Self> {
        match work {
            Work::Worker(
                _,
                WorkerWork::Compute {
                    input,
                    needs_free_loop,
                    ..
                },
            ) if input.is_steady() => Some(if *needs_free_loop {
                Self::ComputeBesideLoop
            } else {
                Self::Compute
            }),
            Work::Shard(ShardWork::Serve(serve)) if serve.applies() => Some(Self::Apply),
            Work::Shard(ShardWork::Serve(_)) => Some(Self::Gather),
            _ => None,
        }
    }
}

pub struct Placement {
    /// All processes are on one machine, and this one has a single compute thread.
    is_crowded: bool,
    has_peers: bool,
    last_times: [Duration; 4],
    /// Steady work that has not finished.
    running: usize,
}

impl Placement {
    pub fn new(is_crowded: bool) -> Self {
        Self {
            is_crowded,
            has_peers: false,
            last_times: [Duration::MAX; 4],
            running: 0,
        }
    }

    pub fn meet_peer(&mut self) {
        self.has_peers = true;
    }

    /// Returns whether it is to run inline. `has_backlog` if messages wait for the loop.
    pub fn begin(&mut self, kind: Steady, has_backlog: bool) -> bool {
        // A ps that has several requests still serves them side by side.
        let is_only_work = self.running == 0 && !has_backlog;
        self.running += 1;
        let limit = if !self.has_peers {
            INLINE_LIMIT_ALONE
        } else if self.is_crowded && is_only_work && kind != Steady::ComputeBesideLoop {
            INLINE_LIMIT_CROWDED
        } else {
            INLINE_LIMIT
        };
        self.last_times[kind as usize] < limit
    }

    pub fn end(&mut self, kind: Steady, took: Duration) {
        self.running -= 1;
        self.last_times[kind as usize] = took;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The longest of a few times after which the same work runs inline.
    fn longest_inline(mut placement: Placement, kind: Steady, has_backlog: bool) -> Option<u64> {
        assert!(!placement.begin(kind, has_backlog), "its time is not known");
        [100_000, 30_000, 10_000, 100].into_iter().find(|&micros| {
            placement.end(kind, Duration::from_micros(micros));
            placement.begin(kind, has_backlog)
        })
    }

    fn with_peers(is_crowded: bool) -> Placement {
        let mut placement = Placement::new(is_crowded);
        placement.meet_peer();
        placement
    }

    #[test]
    fn work_stays_on_the_loop_for_as_long_as_nobody_waits_for_it() {
        let mut busy = with_peers(true);
        busy.begin(Steady::Gather, false);
        for (placement, kind, has_backlog, micros) in [
            (
                Placement::new(false),
                Steady::ComputeBesideLoop,
                false,
                30_000,
            ),
            (with_peers(false), Steady::Compute, false, 100),
            (with_peers(true), Steady::Compute, false, 10_000),
            (with_peers(true), Steady::ComputeBesideLoop, false, 100),
            (with_peers(true), Steady::Apply, true, 100),
            (busy, Steady::Apply, false, 100),
        ] {
            assert_eq!(longest_inline(placement, kind, has_backlog), Some(micros));
        }
    }
}
