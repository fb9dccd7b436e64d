//! The memory that a shard's process may use, and how it is shared out.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::slabs::SlabAllocator;
use crate::cluster::{memory_bytes, ulimit};
use crate::distributed::variables::MemoryPolicy;
use crate::job::WhenFull;

const MEGABYTE: usize = 1_000_000;
const DEFAULT_PERCENT: usize = 70;
/// The program, its threads and its connections.
const PROCESS_BYTES: usize = 50 * MEGABYTE;
const MAX_COPIED_BYTES: usize = 512 << 20;
/// With its last row and its header, a part stays under 64 MB.
const MAX_PART_BYTES: usize = 32 << 20;
/// A part is drained, encoded and perhaps sent, while the one before is still being freed.
const PARTS_IN_MEMORY: usize = 4;
/// The machine is asked what it has left after this much growth, or this many refusals.
const BYTES_PER_CHECK: usize = 4 << 20;
const REFUSALS_PER_CHECK: usize = 64;

pub struct Budget {
    when_full: WhenFull,
    allowed: usize,
    /// The job sets `allowed`.
    is_given: bool,
    /// `allowed`, or less if the machine has less.
    total: AtomicUsize,
    dense: usize,
    rows: AtomicUsize,
    /// Old values kept for the snapshot.
    copied: AtomicUsize,
    /// The ids of removed rows, kept for the next deltas.
    removals: AtomicUsize,
    since_check: AtomicUsize,
    /// Rows have reached their limit. It stays set.
    was_reached: AtomicBool,
    pub(super) allocator: SlabAllocator,
}

impl Budget {
    pub fn new(policy: MemoryPolicy, dense_bytes: usize) -> Self {
        let given = policy
            .megabytes
            .map(|megabytes| (megabytes as usize).saturating_mul(MEGABYTE));
        let most = memory_bytes() as usize;
        let allowed = given.map_or(most / 100 * DEFAULT_PERCENT, |given| given.min(most));
        Self {
            when_full: policy.when_full,
            allowed,
            is_given: given == Some(allowed),
            total: allowed.into(),
            dense: dense_bytes,
            rows: 0.into(),
            copied: 0.into(),
            removals: 0.into(),
            since_check: 0.into(),
            was_reached: false.into(),
            allocator: SlabAllocator::default(),
        }
    }

    fn total(&self) -> usize {
        self.total.load(Relaxed)
    }

    /// The tensor bytes at which a checkpoint's part ends.
    pub fn part_bytes(&self) -> usize {
        (self.total() / 128).clamp(1 << 20, MAX_PART_BYTES)
    }

    fn copy_limit(&self) -> usize {
        (self.total() / 16).min(MAX_COPIED_BYTES)
    }

    /// For the allocator's waste, an index that is growing, removals, and the steps under way at
    /// the limit.
    fn slack(&self) -> usize {
        self.total() / 10
    }

    fn row_limit(&self) -> usize {
        let saving = self.copy_limit() + PARTS_IN_MEMORY * self.part_bytes();
        self.total()
            .saturating_sub(PROCESS_BYTES + self.dense + saving + self.slack())
    }

    pub fn row_bytes(&self) -> usize {
        self.rows.load(Relaxed)
    }

    /// Whether room for `bytes` more must be made by evicting.
    pub fn must_evict_for(&self, bytes: usize) -> bool {
        let must = self.when_full == WhenFull::Evict && self.row_bytes() + bytes > self.row_limit();
        if must {
            self.since_check
                .fetch_add(BYTES_PER_CHECK / REFUSALS_PER_CHECK, Relaxed);
            if !self.was_reached.swap(true, Relaxed) {
                tracing::warn!(
                    "the tables have filled {}, so their rarest ids are evicted; from here on the weights depend on the cluster, in sync mode too",
                    self.describe()
                );
            }
        }
        must
    }

    pub fn add_row(&self, bytes: usize) {
        self.rows.fetch_add(bytes, Relaxed);
        self.since_check.fetch_add(bytes, Relaxed);
        if self.when_full == WhenFull::Stop && self.row_bytes() > self.row_limit() {
            self.was_reached.store(true, Relaxed);
        }
    }

    /// Whether training must stop.
    pub fn is_full(&self) -> bool {
        self.when_full == WhenFull::Stop && self.was_reached.load(Relaxed)
    }

    /// Whether loading must stop. What a full shard saved still loads.
    pub fn is_exceeded(&self) -> bool {
        self.row_bytes() > self.row_limit() + self.slack() / 2
    }

    /// Now and then, asks how many bytes the process could still get, and stays within them.
    pub fn adapt(&self, available: impl FnOnce() -> Option<u64>) {
        if self.since_check.load(Relaxed) < BYTES_PER_CHECK {
            return;
        }
        self.since_check.store(0, Relaxed);
        if let Some(available) = available() {
            let held = PROCESS_BYTES + self.dense + self.row_bytes() + self.copied();
            // Other processes grow too.
            let spare = available.saturating_sub(memory_bytes() / 32) as usize;
            self.total
                .store(self.allowed.min(held.saturating_add(spare)), Relaxed);
        }
    }

    pub fn describe(&self) -> String {
        let (total, rows) = (self.total(), self.row_bytes() / MEGABYTE);
        let is_given = self.is_given && total == self.allowed;
        let cause = match ulimit().filter(|limit| limit.bytes == memory_bytes()) {
            Some(limit) if !is_given => format!("all that {limit} leaves it"),
            _ if total < self.allowed => "all that its machine has left".into(),
            _ => "tables.memory_mb".into(),
        };
        format!(
            "the shard's memory budget of {} MB ({cause}) with {rows} MB of rows",
            total / MEGABYTE
        )
    }

    /// What to tell the user when it is full or exceeded.
    pub fn full_message(&self) -> String {
        format!(
            "the tables have filled {}; add ps or memory, raise tables.memory_mb, or keep fewer ids with tables.admit_after, tables.expire_after_steps or tables.when_full",
            self.describe()
        )
    }

    pub fn copied(&self) -> usize {
        self.copied.load(Relaxed)
    }

    /// Pushes wait until the save has caught up.
    pub fn has_copied_too_much(&self) -> bool {
        self.copied() > self.copy_limit()
    }

    pub(super) fn try_add_removal(&self, bytes: usize) -> bool {
        let fits = self.removals.load(Relaxed) < self.total() / 64;
        if fits {
            self.removals.fetch_add(bytes, Relaxed);
        }
        fits
    }

    pub(super) fn forget_removals(&self, bytes: usize) {
        self.removals.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn add_copy(&self, bytes: usize) {
        self.copied.fetch_add(bytes, Relaxed);
    }

    pub(super) fn remove_copy(&self, bytes: usize) {
        self.copied.fetch_sub(bytes, Relaxed);
    }
}
