//! Loading and saving a shard, one part at a time, so that memory stays bounded.

use std::sync::Arc;

use bytes::Bytes;

use super::{Output, ShardWork, Store};
use crate::distributed::protocol::{
    CheckpointId, FetchPart, LinkId, Load, Message, Part, StorePart,
};

/// The leader's claim. A shard that can read it reads and writes parts itself.
#[derive(Clone, Debug)]
pub struct Disk {
    pub model_dir: String,
    pub generation: u64,
    pub nonce: String,
}

pub enum PartProgress {
    /// The part is loaded, or written.
    Finished(Part),
    /// No access to the disk: the part must be fetched from the leader.
    Wanted(Part),
    /// No access to the disk: the part must be sent to the leader.
    Made(Part, Bytes),
    /// No part is left to save.
    Exhausted,
    Failed {
        damaged: bool,
        message: String,
    },
}

pub struct Loading {
    pub load: Load,
    /// `None` while it is being initialised.
    pub store: Option<Arc<Store>>,
    next: usize,
    awaits_leader: bool,
}

impl Loading {
    pub fn new(load: Load) -> Self {
        Self {
            load,
            store: None,
            next: 0,
            awaits_leader: false,
        }
    }

    /// `None` when all parts are loaded.
    pub fn next_task(&self, disk: &Disk, bytes: Option<Bytes>) -> Option<Output> {
        Some(Output::Run(ShardWork::LoadPart {
            era: self.load.era,
            store: self.store.clone()?,
            part: self.load.parts.get(self.next)?.clone(),
            disk: disk.clone(),
            bytes,
        }))
    }

    pub fn part_loaded(&mut self) {
        self.next += 1;
    }

    pub fn ask(&mut self, leader: LinkId, part: Part) -> Output {
        self.awaits_leader = true;
        Output::Send(
            leader,
            Message::FetchPart(FetchPart {
                era: self.load.era,
                part,
            }),
        )
    }

    /// True once for the file that was asked for.
    pub fn receives(&mut self, file: &str) -> bool {
        let wanted = self
            .load
            .parts
            .get(self.next)
            .is_some_and(|part| part.file == file);
        wanted && std::mem::take(&mut self.awaits_leader)
    }
}

pub struct Saving {
    pub name: CheckpointId,
    pub parts: Vec<Part>,
    relayed: Option<Part>,
}

impl Saving {
    pub fn new(name: CheckpointId) -> Self {
        Self {
            name,
            parts: Vec::new(),
            relayed: None,
        }
    }

    pub fn next_task(&self, store: &Arc<Store>, disk: &Disk) -> Output {
        let (name, number) = (self.name, self.parts.len() as u32);
        Output::Run(ShardWork::SavePart {
            name,
            number,
            store: store.clone(),
            disk: disk.clone(),
        })
    }

    pub fn relay(&mut self, leader: LinkId, part: Part, bytes: Bytes) -> Output {
        self.relayed = Some(part.clone());

        Output::Send(
            leader,
            Message::StorePart(StorePart {
                checkpoint: self.name,
                part,
                contents: bytes.into(),
            }),
        )
    }

    /// True once for the file that was relayed.
    pub fn stored(&mut self, file: &str) -> bool {
        let part = self.relayed.take_if(|part| part.file == file);
        let found = part.is_some();
        self.parts.extend(part);
        found
    }
}
