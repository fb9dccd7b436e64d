//! A model split over several stores, and made-up gradients for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{PartContents, ShardGradient, Store};
use crate::distributed::protocol::CheckpointId;
use crate::distributed::variables::{Init, Layout, Retention, Table, Variable, shard_of};
use crate::job::InitSpec;
use crate::kernels::Rng;
use crate::optim::Rule;

/// Made-up gradients use ids below this.
pub const IDS: u64 = 3000;

pub const READER: CheckpointId = CheckpointId {
    generation: 1,
    sequence: 1,
};

/// Variables and tables with every size of optimizer state. The first variable has `len` weights.
pub fn layout(len: usize) -> Arc<Layout> {
    let [sgd, adagrad, adam] =
        [("sgd", 0.5), ("adagrad", 0.1), ("adam", 0.01)].map(|(kind, rate)| {
            move || Rule::from_json(serde_json::json!({"type": kind, "learning_rate": rate}))
        });
    let init = |seed| Init {
        distribution: InitSpec::Uniform(1.0),
        seed,
    };
    let variable = |name: &str, shape, offset: usize, rule| Variable {
        name: name.into(),
        shape,
        offset,
        init: init(offset as u64),
        rule,
    };
    let table = |name: &str, dim: usize, rule| Table {
        name: name.into(),
        dim,
        init: init(dim as u64),
        rule,
        retention: None,
    };
    Arc::new(Layout {
        variables: vec![
            variable("deep/kernel", vec![len], 0, adam()),
            variable("deep/bias", vec![2, 3], len, adagrad()),
            variable("scale", vec![1], len + 6, sgd()),
        ],
        tables: vec![
            table("wide/city", 1, sgd()),
            table("deep/city", 43, adam()),
            table("word", 8, adagrad()),
        ],
        ..Layout::default()
    })
}

/// [`layout`] with tables that admit late, expire, and do both.
pub fn counting_layout(len: usize) -> Arc<Layout> {
    let mut layout = Layout::clone(&layout(len));
    for (table, (admit_after, expire_after_steps)) in
        layout.tables.iter_mut().zip([(3, 0), (1, 2), (4, 3)])
    {
        table.retention = Some(Retention {
            admit_after,
            expire_after_steps,
        });
    }
    Arc::new(layout)
}

/// How often an id occurs in any batch that has it.
pub fn count_of(id: u64) -> u32 {
    1 + (id % 3) as u32
}

/// The whole of a store as it is now.
pub fn snapshot(store: &Store) -> PartContents<'static> {
    store.start_snapshot();
    let whole = store.drain(READER, 0, usize::MAX).unwrap();
    whole.unwrap_or_default()
}

/// One batch's gradient for the whole model.
pub struct Gradient {
    pub weight: f32,
    pub dense: Vec<f32>,
    /// Per table.
    pub rows: Vec<Vec<(u64, Vec<f32>)>>,
}

impl Gradient {
    pub fn random(layout: &Layout, seed: u64, weight: f32, rows: usize) -> Self {
        let mut rng = Rng::new(seed);
        let values = |rng: &mut Rng, len| (0..len).map(|_| rng.unit() - 0.5).collect();
        let dense = values(&mut rng, layout.dense_len());
        let mut table = |table: &Table| {
            let rows = (0..rows).map(|_| (rng.next_u64() % IDS, values(&mut rng, table.dim)));
            BTreeMap::from_iter(rows).into_iter().collect()
        };
        Self {
            weight,
            dense,
            rows: layout.tables.iter().map(&mut table).collect(),
        }
    }

    fn rows_for(&self, index: usize, count: usize) -> Vec<(Vec<u64>, Vec<f32>, Vec<u32>)> {
        let select = |rows: &Vec<(u64, Vec<f32>)>| {
            let ours = rows.iter().filter(|(id, _)| shard_of(*id, count) == index);
            (
                ours.clone().map(|row| row.0).collect(),
                ours.clone().flat_map(|row| row.1.clone()).collect(),
                ours.map(|row| count_of(row.0)).collect(),
            )
        };
        self.rows.iter().map(select).collect()
    }
}

pub struct Shards(pub Vec<Store>);

impl Shards {
    pub fn new(layout: &Arc<Layout>, count: usize) -> Self {
        Self(
            (0..count)
                .map(|index| Store::new(layout.clone(), index, count))
                .collect(),
        )
    }

    pub fn apply(&self, t: u64, gradients: &[Gradient]) {
        self.apply_except(t, gradients, &[]);
    }

    pub fn apply_except(&self, t: u64, gradients: &[Gradient], spared: &[(usize, usize)]) {
        let count = self.0.len();
        for (index, store) in self.0.iter().enumerate() {
            let rows: Vec<_> = gradients
                .iter()
                .map(|gradient| gradient.rows_for(index, count))
                .collect();
            let mut parts = Vec::new();
            for (gradient, rows) in gradients.iter().zip(&rows) {
                let part = ShardGradient {
                    staleness: 0,
                    weight: gradient.weight,
                    skipped: &[],
                    dense: &gradient.dense[store.layout().slices(index, count)[0].clone()],
                    ids: rows.iter().map(|table| &table.0[..]).collect(),
                    rows: rows.iter().map(|table| &table.1[..]).collect(),
                    counts: rows.iter().map(|table| &table.2[..]).collect(),
                };
                store.check(&part).unwrap();
                parts.push(part);
            }
            store.apply_except(t, 1.0, &parts, spared);
        }
    }

    /// Makes step `t` with a gradient that depends only on `t`.
    pub fn train(&self, t: u64, rows: usize) {
        self.apply(t, &[Gradient::random(self.0[0].layout(), t, 1.0, rows)]);
    }

    /// The dense vector, and each table's rows for the ids below [`IDS`].
    pub fn weights(&self) -> PulledWeights {
        let ids: Vec<u64> = (0..IDS).collect();
        let tables = &self.0[0].layout().tables;
        let pull = |store: &Store| store.pull(&vec![&ids[..]; tables.len()]);
        let pulled: Vec<_> = self.0.iter().map(pull).collect();
        let mut rows = vec![Vec::new(); tables.len()];
        for (number, table) in tables.iter().enumerate() {
            for &id in &ids {
                let owner = &pulled[shard_of(id, self.0.len())];
                rows[number]
                    .extend_from_slice(&owner.rows[number][id as usize * table.dim..][..table.dim]);
            }
        }
        PulledWeights {
            dense: pulled.into_iter().flat_map(|shard| shard.dense).collect(),
            rows,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PulledWeights {
    pub dense: Vec<f32>,
    /// Per table.
    pub rows: Vec<Vec<f32>>,
}

impl Store {
    pub fn pull(&self, ids: &[&[u64]]) -> PulledWeights {
        let mut all = self.rows(ids).into_iter();
        let tables = ids.iter().zip(&self.layout.tables);
        let rows = tables.map(|(ids, table)| all.by_ref().take(ids.len() * table.dim).collect());
        PulledWeights {
            rows: rows.collect(),
            dense: [self.trained_weights(), self.frozen_weights()].concat(),
        }
    }
}
