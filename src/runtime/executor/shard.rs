//! A shard's arithmetic and its use of the disk.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Executor;
use crate::cluster::{available_bytes, memory_bytes};
use crate::distributed::checkpoint::{self, Damaged, ModelDir};
use crate::distributed::ps::{Disk, Done, PartProgress, ShardWork, Store, dense_bytes};
use crate::distributed::variables::Layout;
use crate::storage;

impl Executor {
    pub(super) fn for_shard(&self, task: ShardWork) -> Done {
        match task {
            ShardWork::Serve(serve) => {
                serve.store.budget().adapt(available_bytes);
                serve.run()
            }
            ShardWork::Initialise {
                era,
                layout,
                index,
                count,
                chain,
            } => match check_room(&layout, index, count)
                .and_then(|()| Store::new(Arc::new(layout), index, count).resuming(chain))
            {
                Ok(store) => Done::Initialised {
                    era,
                    store: Arc::new(store),
                },
                Err(error) => Done::LoadedPart {
                    era,
                    progress: attempt(|| Err(error)),
                },
            },
            ShardWork::LoadPart {
                era,
                store,
                part,
                disk,
                bytes,
            } => {
                let progress = attempt(|| {
                    let bytes = match bytes {
                        Some(bytes) => Some(bytes),
                        None => {
                            self.directly(&disk, |model_dir| model_dir.read_and_repair(&part))?
                        }
                    };
                    let Some(bytes) = bytes else {
                        return Ok(PartProgress::Wanted(part));
                    };
                    store.budget().adapt(available_bytes);
                    checkpoint::load_part(&store, &part, &bytes)?;
                    Ok(PartProgress::Finished(part))
                });
                release_freed_memory();
                Done::LoadedPart { era, progress }
            }
            ShardWork::SavePart {
                name,
                number,
                store,
                disk,
            } => {
                let progress = attempt(|| {
                    let Some((part, bytes)) = checkpoint::next_part(&store, name, number)? else {
                        return Ok(PartProgress::Exhausted);
                    };
                    let put = self.directly(&disk, |model_dir| model_dir.put_part(&part, &bytes));
                    Ok(match put? {
                        Some(()) => PartProgress::Finished(part),
                        None => PartProgress::Made(part, bytes),
                    })
                });
                release_freed_memory();
                Done::SavedPart { name, progress }
            }
        }
    }

    /// None if the part must go through the leader: this process does not see its `model_dir`, or
    /// the store has stayed away.
    fn directly<T>(
        &self,
        disk: &Disk,
        transfer: impl FnOnce(&ModelDir) -> Result<T>,
    ) -> Result<Option<T>> {
        let (model_dir, outages) = (self.model_dir(&disk.model_dir), storage::outages());
        if !model_dir.has_claim(disk.generation, &disk.nonce) {
            return Ok(None);
        }
        match transfer(&model_dir) {
            Err(_) if storage::outages() > outages => Ok(None),
            transferred => transferred.map(Some),
        }
    }
}

/// The allocator would keep a part's buffers and the copied rows for a while, beyond the budget.
fn release_freed_memory() {
    mimalloc::collect(true);
}

pub fn check_budget(layout: &Layout, index: usize, count: usize) -> Result<()> {
    let needed = dense_bytes(layout, index, count) as u64;
    let given = layout.memory.megabytes.unwrap_or(u64::MAX);
    ensure!(
        needed / 1_000_000 <= given,
        "shard {index} of {count} needs {} MB for its dense weights, but tables.memory_mb is {given}; raise it or add ps",
        needed / 1_000_000
    );
    Ok(())
}

/// In the budget, and on this machine.
pub fn check_room(layout: &Layout, index: usize, count: usize) -> Result<()> {
    check_budget(layout, index, count)?;
    let needed = dense_bytes(layout, index, count) as u64;
    ensure!(
        needed <= memory_bytes(),
        "shard {index} of {count} needs {} MB of memory but its process has {} MB; add memory or \
         more ps",
        needed / 1_000_000,
        memory_bytes() / 1_000_000
    );
    Ok(())
}

fn attempt(step: impl FnOnce() -> Result<PartProgress>) -> PartProgress {
    step().unwrap_or_else(|error| PartProgress::Failed {
        damaged: error.is::<Damaged>(),
        message: format!("{error:#}"),
    })
}
