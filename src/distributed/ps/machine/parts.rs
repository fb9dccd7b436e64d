//! The course of a load or a save, part by part.

use tracing::info;

use super::{Output, Shard, ShardWork};
use crate::distributed::protocol::{
    CheckpointId, Era, Load, Message, PartFetched, ShardSaved, TransferFailed,
};
use crate::distributed::ps::exchange::Exchange;
use crate::distributed::ps::transfer::{Loading, PartProgress};

impl Shard {
    pub(super) fn load(&mut self, load: Load, out: &mut Vec<Output>) {
        let layout = match load.checked_layout() {
            Ok(layout) => layout,
            Err(error) => return self.fail(load.era, false, format!("{error:#}"), out),
        };
        self.drop_transfers(out);
        (self.exchange, self.unsaved) = (None, false);
        let (era, index, count) = (load.era, load.index as usize, load.count as usize);
        out.push(Output::Run(ShardWork::Initialise {
            era,
            layout,
            index,
            count,
            chain: load.chain.clone(),
        }));
        self.loading = Some(Loading::new(load));
    }

    pub(super) fn drop_transfers(&mut self, out: &mut Vec<Output>) {
        self.loading = None;
        self.deferred.clear();
        if let (Some(_), Some(exchange)) = (self.saving.take(), &mut self.exchange) {
            exchange.store.drop_snapshot();
            exchange.advance(out);
        }
    }

    pub(super) fn part_fetched(&mut self, fetched: PartFetched, out: &mut Vec<Output>) {
        if let (Some(loading), Some((_, disk))) = (&mut self.loading, &self.attached)
            && loading.load.era == fetched.era
            && loading.receives(&fetched.file)
        {
            out.extend(loading.next_task(disk, Some(fetched.contents.data)));
        }
    }

    pub(super) fn part_stored(&mut self, file: &str, out: &mut Vec<Output>) {
        if (self.saving.as_mut()).is_some_and(|saving| saving.stored(file)) {
            self.save_next_part(out);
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
                self.parts_done += 1;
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
        self.layout = store.layout().digest();
        self.exchange = Some(Exchange::new(&load, store));
        (self.place, self.hooks) = ((load.index, load.count), load.hooks);
        self.report(out);
    }

    pub(super) fn saved_part(
        &mut self,
        name: CheckpointId,
        progress: PartProgress,
        out: &mut Vec<Output>,
    ) {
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
                let saved = ShardSaved {
                    checkpoint: name,
                    parts: std::mem::take(&mut saving.parts),
                };
                out.push(Output::Send(*leader, Message::ShardSaved(saved)));
                self.drop_transfers(out);
            }
        }
    }

    fn save_next_part(&mut self, out: &mut Vec<Output>) {
        self.parts_done += 1;
        if let (Some(saving), Some(exchange), Some((_, disk))) =
            (&self.saving, &self.exchange, &self.attached)
        {
            out.push(saving.next_task(&exchange.store, disk));
            self.making_part = true;
        }
    }

    pub(super) fn fail(
        &mut self,
        name: CheckpointId,
        damaged: bool,
        message: String,
        out: &mut Vec<Output>,
    ) {
        self.drop_transfers(out);
        if let Some((leader, _)) = self.attached {
            let failed = TransferFailed {
                id: name,
                damaged,
                message,
            };
            out.push(Output::Send(leader, Message::TransferFailed(failed)));
        }
    }
}
