//! The arithmetic of a request, which runs apart from the shard's decisions and beside other
//! requests.

use std::sync::Arc;

use super::{Done, ShardGradient, Store};
use crate::distributed::protocol::{
    Answer, Blob, Era, Gradient, LinkId, Pull, Push, Reply, ShardWeights, TableIds,
};
use crate::job::Precision;

pub struct Update {
    /// How many updates the shard has had, this one included.
    pub number: u64,
    pub rate_factor: f32,
    /// The updates since the pull.
    pub staleness: u64,
    /// In lane order.
    pub pushes: Vec<Push>,
    /// The shards of earlier eras, by index and count, whose weights hold this step already.
    pub applied_by: Vec<(usize, usize)>,
}

pub struct Caller {
    pub link: LinkId,
    pub id: u64,
    pub steps: u64,
    pub wire: Precision,
    pub pull: Option<Pull>,
}

pub struct Serve {
    pub era: Era,
    pub store: Arc<Store>,
    pub update: Option<Update>,
    pub caller: Option<Caller>,
}

impl Update {
    pub fn apply(&self, store: &Store) {
        let lanes = self.pushes.iter().filter(|push| push.examples > 0);
        let rows: u64 = lanes.clone().map(|push| u64::from(push.examples)).sum();
        let parts: Vec<_> = lanes
            .map(|push| ShardGradient {
                staleness: self.staleness,
                ..view(&push.gradient, store, push.examples as f32 / rows as f32)
            })
            .collect();
        if !parts.is_empty() {
            store.apply_except(self.number, self.rate_factor, &parts, &self.applied_by);
        }
    }
}

impl Serve {
    pub fn applies(&self) -> bool {
        self.update.is_some()
    }

    pub fn run(self) -> Done {
        if let Some(update) = &self.update {
            update.apply(&self.store);
        }
        let reply = self.caller.as_ref().map(|caller| {
            let gather = |pull| gather(&self.store, pull, caller.wire);
            let weights = caller.pull.as_ref().map(gather).unwrap_or_default();
            let reply = Reply {
                id: caller.id,
                steps: caller.steps,
                held_micros: 0,
                answer: Some(Answer::Done(weights)),
            };
            (caller.link, reply)
        });
        Done::Served {
            era: self.era,
            applied: self.applies(),
            reply,
        }
    }
}

/// The answer to a pull.
pub fn gather(store: &Store, pull: &Pull, wire: Precision) -> ShardWeights {
    let rows = |ids: &TableIds| Blob::encode(store.rows(&ids.tables()), wire);
    let frozen = pull.frozen.then(|| Blob::new(store.frozen_weights()));
    ShardWeights {
        dense: match wire {
            _ if pull.rows_only => Blob::default(),
            Precision::F32 => Blob::recycling(store.trained_weights()),
            Precision::Bf16 => Blob::bf16(&store.trained_weights(), store.rounded_len()),
        },
        rows: pull.ids.iter().map(rows).collect(),
        frozen: frozen.unwrap_or_default(),
    }
}

pub fn widen_bf16(gradient: &mut Gradient, store: &Store) {
    let Gradient { dense, rows, .. } = gradient;
    for (blob, rounded) in [(dense, store.rounded_len()), (rows, usize::MAX)] {
        let mut values = Vec::new();
        blob.decode_into(Precision::Bf16, rounded, &mut values);
        *blob = Blob::new(values);
    }
}

pub fn view<'a>(gradient: &'a Gradient, store: &Store, weight: f32) -> ShardGradient<'a> {
    let ids = gradient.ids.tables();
    let tables = ids.iter().zip(&store.layout().tables);
    let rows = tables.clone().map(|(ids, table)| ids.len() * table.dim);
    let counts = tables.map(|(ids, table)| table.retention.map_or(0, |_| ids.len()));
    ShardGradient {
        weight,
        staleness: 0,
        dense: gradient.dense.values(),
        skipped: &gradient.skipped,
        rows: cut(gradient.rows.values(), rows),
        counts: cut(gradient.counts.values(), counts),
        ids,
    }
}

/// The last piece takes whatever is left, so that [`Store::check`] sees any wrong length.
fn cut<T>(mut values: &[T], lens: impl ExactSizeIterator<Item = usize>) -> Vec<&[T]> {
    let count = lens.len();
    let piece = |(at, len): (usize, usize)| {
        let own = (at + 1 < count).then(|| values.split_off(..len)).flatten();
        own.unwrap_or_else(|| std::mem::take(&mut values))
    };
    lens.enumerate().map(piece).collect()
}
