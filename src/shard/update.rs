//! The arithmetic of a request, which runs apart from the shard's decisions and beside other
//! requests.

use std::sync::Arc;

use super::{Contribution, Done, Store};
use crate::job::Wire;
use crate::protocol::{Answer, Blob, Era, LinkId, Pull, Push, Reply, Tensors};

pub struct Update {
    /// How many updates the shard has had, this one included.
    pub number: u64,
    pub rate_factor: f32,
    /// In lane order.
    pub pushes: Vec<Push>,
}

pub struct Caller {
    pub link: LinkId,
    pub id: u64,
    pub steps: u64,
    pub wire: Wire,
    pub pull: Option<Pull>,
}

pub struct Serve {
    pub era: Era,
    pub store: Arc<Store>,
    pub update: Option<Update>,
    pub caller: Option<Caller>,
}

impl Serve {
    pub fn applies(&self) -> bool {
        self.update.is_some()
    }

    pub fn run(self) -> Done {
        if let Some(Update {
            number,
            rate_factor,
            pushes,
        }) = &self.update
        {
            let rows: u64 = pushes.iter().map(|push| u64::from(push.rows)).sum();
            let lanes = pushes.iter().filter(|push| push.rows > 0);
            let parts: Vec<_> = lanes
                .map(|push| contribution(push, push.rows as f32 / rows as f32, &self.store))
                .collect();
            if !parts.is_empty() {
                self.store.apply(*number, *rate_factor, &parts);
            }
        }
        let reply = self.caller.as_ref().map(
            |&Caller {
                 link,
                 id,
                 steps,
                 wire,
                 ref pull,
             }| {
                let weights = pull.as_ref().map(|pull| gather(&self.store, pull, wire));
                (
                    link,
                    Reply {
                        held_micros: 0,
                        id,
                        steps,
                        answer: Answer::Done(weights.unwrap_or_default()),
                    },
                )
            },
        );
        Done::Served {
            era: self.era,
            applied: self.applies(),
            reply,
        }
    }
}

/// The answer to a pull.
pub fn gather(store: &Store, pull: &Pull, wire: Wire) -> Tensors {
    let mut weights = vec![Blob::encode(store.trained_weights(), wire)];
    for ids in id_lists(&pull.ids, store) {
        weights.extend(
            store
                .pull(&ids, false)
                .rows
                .into_iter()
                .map(|rows| Blob::encode(rows, wire)),
        );
    }
    weights.extend(pull.frozen.then(|| Blob::new(store.frozen_weights())));
    Tensors(weights)
}

/// Turns a push's gradients, but not its ids and counts, into `f32`.
pub fn widen(push: &mut Push, wire: Wire, store: &Store) {
    for blob in push
        .gradients
        .0
        .iter_mut()
        .take(before_counts(store))
        .step_by(2)
        .filter(|_| wire != Wire::F32)
    {
        let mut values = Vec::new();
        blob.decode_into(wire, &mut values);
        *blob = Blob::new(values);
    }
}

/// For each batch of a pull, its ids in each table.
pub fn id_lists<'a>(ids: &'a Tensors, store: &Store) -> impl Iterator<Item = Vec<&'a [u64]>> {
    ids.0
        .chunks(store.layout().tables.len().max(1))
        .map(|batch| batch.iter().map(Blob::values).collect())
}

/// How many of a push's tensors precede its counts.
fn before_counts(store: &Store) -> usize {
    1 + 2 * store.layout().tables.len()
}

pub fn contribution<'a>(push: &'a Push, weight: f32, store: &Store) -> Contribution<'a> {
    let all = &push.gradients.0;
    let (gradients, counts) = all.split_at(before_counts(store).min(all.len()));
    let mut blobs = gradients.iter();
    Contribution {
        weight,
        dense: blobs.next().map(Blob::values).unwrap_or_default(),
        ids: blobs.clone().step_by(2).map(Blob::values).collect(),
        rows: blobs.skip(1).step_by(2).map(Blob::values).collect(),
        counts: counts.iter().map(Blob::values).collect(),
    }
}
