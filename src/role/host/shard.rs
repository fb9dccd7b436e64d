//! A shard's arithmetic and its use of the disk.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Host;
use crate::checkpoint::{self, Damaged, ModelDir};
use crate::cluster::{available_bytes, memory_bytes};
use crate::model::Layout;
use crate::shard::{Disk, Done, PartProgress, Store, Task, dense_bytes};

impl Host {
    pub(super) fn for_shard(&self, task: Task) -> Done {
        match task {
            Task::Serve(serve) => {
                serve.store.budget().adapt(available_bytes);
                serve.run()
            }
            Task::Initialise {
                era,
                layout,
                index,
                count,
            } => match check_room(&layout, index, count) {
                Ok(()) => Done::Initialised {
                    era,
                    store: Arc::new(Store::new(Arc::new(layout), index, count)),
                },
                Err(error) => Done::LoadedPart {
                    era,
                    progress: attempt(|| Err(error)),
                },
            },
            Task::LoadPart {
                era,
                store,
                part,
                disk,
                bytes,
            } => {
                let progress = attempt(|| {
                    let bytes = match (bytes, self.shared(&disk)) {
                        (Some(bytes), _) => bytes,
                        (None, Some(model_dir)) => model_dir.read_part(&part)?,
                        (None, None) => return Ok(PartProgress::Wanted(part)),
                    };
                    store.budget().adapt(available_bytes);
                    checkpoint::load_part(&store, &part, &bytes)?;
                    Ok(PartProgress::Finished(part))
                });
                release_freed_memory();
                Done::LoadedPart { era, progress }
            }
            Task::SavePart {
                name,
                number,
                store,
                disk,
            } => {
                let progress = attempt(|| {
                    let Some((part, bytes)) = checkpoint::next_part(&store, name, number)? else {
                        return Ok(PartProgress::Exhausted);
                    };
                    let Some(model_dir) = self.shared(&disk) else {
                        return Ok(PartProgress::Made(part, bytes));
                    };
                    model_dir.put_part(&part, &bytes)?;
                    Ok(PartProgress::Finished(part))
                });
                release_freed_memory();
                Done::SavedPart { name, progress }
            }
        }
    }

    fn shared(&self, disk: &Disk) -> Option<ModelDir> {
        Some(self.model_dir(&disk.model_dir))
            .filter(|dir| dir.has_claim(disk.generation, &disk.nonce))
    }
}

/// The allocator would keep a part's buffers and the copied rows for a while, beyond the budget.
fn release_freed_memory() {
    mimalloc::collect(true);
}

fn check_room(layout: &Layout, index: usize, count: usize) -> Result<()> {
    let needed = dense_bytes(layout, index, count) as u64;
    let given = layout.memory.megabytes.unwrap_or(u64::MAX);
    ensure!(
        needed / 1_000_000 <= given,
        "shard {index} of {count} needs {} MB for its dense weights, but tables.memory_mb is {given}; raise it or add ps",
        needed / 1_000_000
    );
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
