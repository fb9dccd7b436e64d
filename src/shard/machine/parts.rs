//! The course of a load or a save, part by part.

use tracing::info;

use super::{Output, Shard, Task};
use crate::protocol::{Era, Load, Message, Name, Transfer};
use crate::shard::exchange::Exchange;
use crate::shard::transfer::{Loading, PartProgress};

impl Shard {
    pub(super) fn load(&mut self, load: Load, out: &mut Vec<Output>) {
        if let Err(error) = load.check() {
            return self.fail(load.era, false, error.to_string(), out);
        }
        self.drop_transfers(out);
        (self.exchange, self.unsaved) = (None, false);
        let Load {
            era, index, count, ..
        } = load;
        out.push(Output::Run(Task::Initialise {
            era,
            layout: load.layout.clone(),
            index,
            count,
        }));
        self.loading = Some(Loading::new(load));
    }

    pub(super) fn drop_transfers(&mut self, out: &mut Vec<Output>) {
        self.loading = None;
        self.deferred.clear();
        if let (Some(_), Some(exchange)) = (self.saving.take(), &mut self.exchange) {
            exchange.store.thaw();
            exchange.advance(out);
        }
    }

    pub(super) fn transfer(&mut self, transfer: Transfer, out: &mut Vec<Output>) {
        match transfer {
            Transfer::Got { era, file, bytes } => {
                if let (Some(loading), Some((_, disk))) = (&mut self.loading, &self.attached)
                    && loading.load.era == era
                    && loading.receives(&file)
                {
                    let bytes = bytes.0.first().map(|blob| blob.bytes().clone());
                    out.extend(loading.next_task(disk, Some(bytes.unwrap_or_default())));
                }
            }
            Transfer::Stored { file } => {
                let is_awaited = self
                    .saving
                    .as_mut()
                    .is_some_and(|saving| saving.stored(&file));
                if is_awaited {
                    self.save_next_part(out);
                }
            }
            _ => {}
        }
    }

    pub(super) fn loaded_part(&mut self, era: Era, progress: PartProgress, out: &mut Vec<Output>) {
        let loading = self
            .loading
            .as_mut()
            .filter(|loading| loading.load.era == era);
        let (Some(loading), Some((leader, _))) = (loading, &self.attached) else {
            return;
        };
        match progress {
            PartProgress::Wanted(part) => out.push(loading.ask(*leader, part)),
            PartProgress::Failed { damaged, message } => self.fail(era, damaged, message, out),
            _ => {
                loading.part_loaded();
                self.load_next_part(out);
            }
        }
    }

    pub(super) fn load_next_part(&mut self, out: &mut Vec<Output>) {
        let (Some(loading), Some((_, disk))) = (&self.loading, &self.attached) else {
            return;
        };
        if let Some(task) = loading.next_task(disk, None) {
            return out.push(task);
        }
        let Some(Loading {
            load,
            store: Some(store),
            ..
        }) = self.loading.take()
        else {
            return;
        };
        info!(
            "hosting shard {} of {}, at step {}",
            load.index,
            load.count,
            load.ledger.count()
        );
        self.exchange = Some(Exchange::new(&load, store));
        self.layout = load.layout.digest();
        (self.place, self.hooks) = ((load.index, load.count), load.hooks);
        self.report(out);
    }

    pub(super) fn saved_part(&mut self, name: Name, progress: PartProgress, out: &mut Vec<Output>) {
        let saving = self.saving.as_mut().filter(|saving| saving.name == name);
        let (Some(saving), Some((leader, _))) = (saving, &self.attached) else {
            return;
        };
        match progress {
            PartProgress::Finished(part) => {
                saving.parts.push(part);
                self.save_next_part(out);
            }
            PartProgress::Made(part, bytes) => out.push(saving.relay(*leader, part, bytes)),
            PartProgress::Failed { damaged, message } => self.fail(name, damaged, message, out),
            PartProgress::Exhausted | PartProgress::Wanted(_) => {
                let saved = Transfer::Saved {
                    name,
                    parts: std::mem::take(&mut saving.parts),
                };
                out.push(Output::Send(*leader, Message::Transfer(saved)));
                self.drop_transfers(out);
            }
        }
    }

    fn save_next_part(&mut self, out: &mut Vec<Output>) {
        if let (Some(saving), Some(exchange), Some((_, disk))) =
            (&self.saving, &self.exchange, &self.attached)
        {
            out.push(saving.next_task(&exchange.store, disk));
            self.making_part = true;
        }
    }

    fn fail(&mut self, name: Name, damaged: bool, message: String, out: &mut Vec<Output>) {
        self.drop_transfers(out);
        if let Some((leader, _)) = self.attached {
            let failed = Transfer::Failed {
                name,
                damaged,
                message,
            };
            out.push(Output::Send(leader, Message::Transfer(failed)));
        }
    }
}
