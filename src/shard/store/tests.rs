use std::collections::BTreeMap;
use std::iter::repeat_n;

use super::testing::{Gradient, IDS, Shards, count_of, counting_layout, layout, snapshot};
use super::*;
use crate::optim::Rule;
use crate::protocol::Name;

/// Long enough for three stripes.
const LONG: usize = 40_000;

const READER: Name = Name {
    generation: 1,
    sequence: 1,
};

/// The store's plain twin: each variable and row is one vector, and there is one shard.
struct Plain {
    layout: Arc<Layout>,
    variables: Vec<Vec<f32>>,
    tables: Vec<Vec<Vec<f32>>>,
    /// For each table, the count and the last step of each id that is not forgotten.
    seen: Vec<BTreeMap<u64, (u32, u64)>>,
}

impl Plain {
    fn new(layout: &Arc<Layout>) -> Self {
        let cells = |len, rule: &Rule, fill: &dyn Fn(&mut [f32])| {
            let mut values = vec![0.0; len];
            fill(&mut values);
            values
                .extend((0..rule.slots()).flat_map(|slot| repeat_n(rule.initial_slot(slot), len)));
            values
        };
        let variables = layout
            .variables
            .iter()
            .map(|v| cells(v.len(), &v.rule, &|out| v.init.fill(0, out)));
        let tables = layout.tables.iter().map(|t| {
            (0..IDS)
                .map(|id| cells(t.dim, &t.rule, &|out| t.init.fill_row(id, out)))
                .collect()
        });
        Self {
            layout: layout.clone(),
            variables: variables.collect(),
            tables: tables.collect(),
            seen: vec![BTreeMap::new(); layout.tables.len()],
        }
    }

    /// The weights must be powers of two, whose products are exact with or without FMA.
    fn apply(&mut self, t: u64, gradients: &[Gradient]) {
        let add = |sum: &mut [f32], values: &[f32], weight: f32| {
            sum.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += value * weight);
        };
        let update = |rule: &Rule, cells: &mut [f32], sum: &[f32]| {
            let (weights, state) = cells.split_at_mut(sum.len());
            rule.at_step(t).apply(weights, state, sum);
        };
        let mut sum = vec![0.0; self.layout.dense_len()];
        for gradient in gradients {
            add(&mut sum, &gradient.dense, gradient.weight);
        }
        for (variable, cells) in self.layout.variables.iter().zip(&mut self.variables) {
            update(&variable.rule, cells, &sum[variable.range()]);
        }
        for (number, table) in self.layout.tables.iter().enumerate() {
            let mut sums = BTreeMap::new();
            for gradient in gradients.iter().filter(|gradient| gradient.weight > 0.0) {
                for (id, values) in &gradient.rows[number] {
                    let seen = self.seen[number].entry(*id).or_default();
                    *seen = (seen.0 + count_of(*id), t);
                    add(
                        sums.entry(*id).or_insert(vec![0.0; table.dim]),
                        values,
                        gradient.weight,
                    );
                }
            }
            let admit_after = table.retention.map_or(1, |kept| kept.admit_after);
            for (id, sum) in sums
                .into_iter()
                .filter(|(id, _)| self.seen[number][id].0 >= admit_after)
            {
                update(&table.rule, &mut self.tables[number][id as usize], &sum);
            }
            let lifetime = table
                .retention
                .map_or(0, |kept| kept.expire_after_steps.into());
            for (id, _) in
                self.seen[number].extract_if(.., |_, seen| lifetime > 0 && t - seen.1 == lifetime)
            {
                table.fill_new_row(id, &mut self.tables[number][id as usize]);
            }
        }
    }

    fn weights(&self) -> Pulled {
        let variables = self.layout.variables.iter().zip(&self.variables);
        let tables = self.layout.tables.iter().zip(&self.tables);
        Pulled {
            dense: variables
                .flat_map(|(variable, cells)| &cells[..variable.len()])
                .copied()
                .collect(),
            rows: tables
                .map(|(table, rows)| {
                    rows.iter()
                        .flat_map(|row| &row[..table.dim])
                        .copied()
                        .collect()
                })
                .collect(),
        }
    }
}

#[test]
fn any_number_of_shards_matches_the_plain_twin() {
    let steps: [(&[f32], usize); 5] = [
        (&[1.0], 20),
        (&[0.5, 0.25, 0.0, 0.25], 900),
        (&[1.0], 2000),
        (&[0.5], 20),
        (&[1.0], 30),
    ];
    // Nine shards are more than the short model has dense weights.
    for (layout, count) in [
        (layout(LONG), 1),
        (layout(LONG), 3),
        (layout(1), 9),
        (counting_layout(1), 1),
        (counting_layout(1), 4),
    ] {
        let (mut plain, shards) = (Plain::new(&layout), Shards::new(&layout, count));
        for (t, (weights, rows)) in
            (1..).zip(steps.repeat(if layout.counts_sightings() { 3 } else { 1 }))
        {
            let lane = |(seed, &weight)| Gradient::random(&layout, seed, weight, rows);
            let gradients: Vec<_> = (10 * t..).zip(weights).map(lane).collect();
            plain.apply(t, &gradients);
            shards.apply(t, &gradients);
            assert!(
                shards.weights() == plain.weights(),
                "step {t} on {count} shards"
            );
        }
    }
}

#[test]
fn uneven_lane_weights_give_the_same_bits_on_any_sharding() {
    let layout = layout(LONG);
    let lanes = [1, 2, 4].map(|rows| Gradient::random(&layout, rows, rows as f32 / 7.0, 900));
    let [one, five] = [1, 5].map(|count| {
        let shards = Shards::new(&layout, count);
        shards.apply(1, &lanes);
        shards.weights()
    });
    assert!(one == five);
}

#[test]
fn pulls_and_empty_lanes_change_nothing() {
    let layout = layout(5);
    let shards = Shards::new(&layout, 1);
    shards.train(1, 0);
    let before = shards.weights();
    let store = &shards.0[0];
    store.check(&Contribution::default()).unwrap();
    store.apply(2, 1.0, &[Contribution::default()]);
    assert!(shards.weights() == before);
    assert!(snapshot(store).rows.is_empty());
    assert_eq!(store.pull(&[], false), Pulled::default());
}

#[test]
fn concurrent_applies_all_count() {
    let mut layout = Layout::clone(&layout(LONG));
    let rule = Rule::from_json(serde_json::json!({"type": "sgd", "learning_rate": 2}));
    layout.variables.truncate(1);
    layout.tables.truncate(1);
    (layout.variables[0].rule, layout.tables[0].rule) = (rule.clone(), rule);
    layout.variables[0].init.distribution = crate::job::InitSpec::Zeros;
    layout.tables[0].init = layout.variables[0].init;
    let store = Store::new(Arc::new(layout), 0, 1);
    let ids: Vec<u64> = (0..500).map(|id| u64::MAX - id).collect();
    let part = Contribution {
        weight: 1.0,
        dense: &vec![-1.0; LONG],
        ids: vec![&ids],
        rows: vec![&[-1.0; 500]],
        counts: Vec::new(),
    };

    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (1..=50).for_each(|t| store.apply(t, 0.5, std::slice::from_ref(&part))));
        }
    });
    let pulled = store.pull(&[&ids], true);
    assert!(pulled.dense == vec![200.0; LONG] && pulled.rows == [[200.0; 500]]);
}

#[test]
fn a_gradient_of_the_wrong_shape_or_shard_is_refused() {
    let store = Store::new(layout(3), 0, 2);
    let [ours, theirs] = [0, 1].map(|shard| [(0..).find(|&id| shard_of(id, 2) == shard).unwrap()]);
    let good = Contribution {
        weight: 1.0,
        dense: &[0.0; 5],
        ids: vec![&ours, &[], &[]],
        rows: vec![&[0.0], &[], &[]],
        counts: Vec::new(),
    };
    store.check(&good).unwrap();
    for (part, message) in [
        (
            Contribution {
                weight: f32::NAN,
                ..good.clone()
            },
            "weight NaN",
        ),
        (
            Contribution {
                dense: &[0.0; 4],
                ..good.clone()
            },
            "4 dense values",
        ),
        (
            Contribution {
                ids: vec![],
                ..good.clone()
            },
            "ids for 0 tables",
        ),
        (
            Contribution {
                rows: vec![&[], &[], &[]],
                ..good.clone()
            },
            "0 values for 1 rows of table wide/city",
        ),
        (
            Contribution {
                counts: vec![&[1, 1], &[], &[]],
                ..good.clone()
            },
            "2 counts for 1 ids",
        ),
        (
            Contribution {
                ids: vec![&theirs, &[], &[]],
                ..good.clone()
            },
            "does not belong to shard 0 of 2",
        ),
    ] {
        let error = store.check(&part).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(store.check_ids(&[&ours]).is_err());
}

#[test]
fn a_snapshot_is_the_frozen_moment_while_training_goes_on() {
    check_snapshot(layout(LONG));
    check_snapshot(counting_layout(LONG));
}

fn check_snapshot(layout: Arc<Layout>) {
    let [live, paused, undisturbed] = [(); 3].map(|()| Shards::new(&layout, 1));
    for shards in [&live, &paused, &undisturbed] {
        shards.train(1, 1000);
    }
    let store = &live.0[0];
    store.freeze();
    paused.0[0].freeze();
    assert_eq!(store.budget().copied(), 0);

    let mut number = 0;
    while let Some(portion) = store.drain(READER, number, 50_000).unwrap() {
        assert!(paused.0[0].drain(READER, number, 50_000).unwrap() == Some(portion));
        live.train(2 + u64::from(number), 300);
        undisturbed.train(2 + u64::from(number), 300);
        assert!(number > 0 || store.budget().copied() > 0);
        number += 1;
    }
    assert!(number > 5, "only {number} portions");
    assert!(paused.0[0].drain(READER, number, 50_000).unwrap().is_none());
    assert_eq!(store.budget().copied(), 0);
    assert!(live.weights() == undisturbed.weights());
}

#[test]
fn only_changed_rows_are_copied_and_only_once() {
    let mut layout = Layout::clone(&layout(1));
    layout.variables.clear();
    let shards = Shards::new(&Arc::new(layout), 1);
    shards.train(1, 1);
    shards.train(2, 1000);
    let store = &shards.0[0];
    store.freeze();
    shards.train(1, 1);
    shards.train(1, 1);
    let (copied, rows) = (store.budget().copied(), 4 * (1 + 3 * 43 + 2 * 8));
    assert!((rows..rows + 3 * 100).contains(&copied), "{copied}");
    store.thaw();
    shards.train(2, 1000);
    assert_eq!(store.budget().copied(), 0);
}

#[test]
fn the_reader_of_a_dropped_snapshot_fails_and_takes_nothing_from_the_next() {
    let store = Store::new(layout(5), 0, 1);
    let next = Name {
        sequence: 2,
        ..READER
    };
    store.freeze();
    let first = store.drain(READER, 0, 1).unwrap();
    store.freeze();
    assert!(store.drain(READER, 1, 1).is_err());
    assert_eq!(store.drain(next, 0, 1).unwrap(), first);
    assert!(store.drain(READER, 1, 1).is_err());
    store.thaw();
    assert!(store.drain(next, 1, 1).is_err());
}
