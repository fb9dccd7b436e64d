//! A shard's arithmetic and its use of the disk.

use std::sync::Arc;

use anyhow::Result;

use super::Host;
use crate::checkpoint::{self, Damaged, ModelDir};
use crate::shard::{Disk, Done, PartProgress, Store, Task};

impl Host {
    pub(super) fn for_shard(&self, task: Task) -> Done {
        match task {
            Task::Serve(serve) => serve.run(),
            Task::Initialise {
                era,
                layout,
                index,
                count,
            } => Done::Initialised {
                era,
                store: Arc::new(Store::new(Arc::new(layout), index, count)),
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
                    checkpoint::load_part(&store, &part, &bytes)?;
                    Ok(PartProgress::Finished(part))
                });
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
                Done::SavedPart { name, progress }
            }
        }
    }

    fn shared(&self, disk: &Disk) -> Option<ModelDir> {
        Some(self.model_dir(&disk.model_dir))
            .filter(|dir| dir.has_claim(disk.generation, &disk.nonce))
    }
}

fn attempt(step: impl FnOnce() -> Result<PartProgress>) -> PartProgress {
    step().unwrap_or_else(|error| PartProgress::Failed {
        damaged: error.is::<Damaged>(),
        message: format!("{error:#}"),
    })
}
