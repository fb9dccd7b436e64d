//! The arithmetic of a request, which runs apart from the shard's decisions and beside other
//! requests.

use std::sync::Arc;

use super::{Contribution, Done, Store};
use crate::protocol::{Blob, Era, LinkId, Push, Tensors};

pub struct Update {
    /// How many updates the shard has had, this one included.
    pub number: u64,
    /// In lane order.
    pub pushes: Vec<Push>,
}

pub struct Caller {
    pub link: LinkId,
    pub id: u64,
    pub ids: Option<Tensors>,
}

pub struct Serve {
    pub era: Era,
    pub store: Arc<Store>,
    pub tables: usize,
    pub update: Option<Update>,
    pub caller: Option<Caller>,
}

impl Serve {
    pub fn applies(&self) -> bool {
        self.update.is_some()
    }

    pub fn run(self) -> Done {
        if let Some(Update { number, pushes }) = &self.update {
            let rows: u64 = pushes.iter().map(|push| u64::from(push.rows)).sum();
            let lanes = pushes.iter().filter(|push| push.rows > 0);
            let parts: Vec<_> = lanes
                .map(|push| contribution(push, push.rows as f32 / rows as f32))
                .collect();
            if !parts.is_empty() {
                self.store.apply(*number, 1.0, &parts);
            }
        }
        let reply = self.caller.as_ref().map(|caller| {
            let weights = caller
                .ids
                .as_ref()
                .map(|ids| self.gather(ids))
                .unwrap_or_default();
            (caller.link, caller.id, weights)
        });
        Done::Served {
            era: self.era,
            applied: self.applies(),
            reply,
        }
    }

    fn gather(&self, ids: &Tensors) -> Tensors {
        let no_rows = vec![&[][..]; self.tables];
        let mut weights = vec![Blob::new(self.store.pull(&no_rows, true).dense)];
        for ids in id_lists(ids, self.tables) {
            weights.extend(self.store.pull(&ids, false).rows.into_iter().map(Blob::new));
        }
        Tensors(weights)
    }
}

/// For each batch of a pull, its ids in each table.
pub fn id_lists(ids: &Tensors, tables: usize) -> impl Iterator<Item = Vec<&[u64]>> {
    ids.0
        .chunks(tables.max(1))
        .map(|batch| batch.iter().map(Blob::values).collect())
}

pub fn contribution(push: &Push, weight: f32) -> Contribution<'_> {
    let mut blobs = push.gradients.0.iter();
    Contribution {
        weight,
        dense: blobs.next().map(Blob::values).unwrap_or_default(),
        ids: blobs.clone().step_by(2).map(Blob::values).collect(),
        rows: blobs.skip(1).step_by(2).map(Blob::values).collect(),
    }
}
