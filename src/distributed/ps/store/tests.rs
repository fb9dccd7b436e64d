use std::collections::BTreeMap;
use std::iter::repeat_n;

use super::testing::{Gradient, IDS, READER, Shards, count_of, counting_layout, layout, snapshot};
use super::*;
use crate::distributed::protocol::CheckpointId;
use crate::distributed::variables::Init;
use crate::job::InitSpec;
use crate::optim::{Method, Rule};

/// Long enough for three stripes.
const LONG: usize = 40_000;

/// The reference for the store: each variable and row is one vector, and there is one shard.
struct Reference {
    layout: Arc<Layout>,
    variables: Vec<Vec<f32>>,
    tables: Vec<Vec<Vec<f32>>>,
    /// For each table, the count and the last step of each id that is not forgotten.
    usage: Vec<BTreeMap<u64, (u32, u64)>>,
}

impl Reference {
    fn new(layout: &Arc<Layout>) -> Self {
        let data = |len, rule: &Rule, fill: &dyn Fn(&mut [f32])| {
            let mut values = vec![0.0; len];
            fill(&mut values);
            values
                .extend((0..rule.slots()).flat_map(|slot| repeat_n(rule.initial_slot(slot), len)));
            values
        };
        let variables = layout
            .variables
            .iter()
            .map(|v| data(v.len(), &v.rule, &|out| v.init.fill(0, out)));
        let tables = layout.tables.iter().map(|t| {
            (0..IDS)
                .map(|id| data(t.dim, &t.rule, &|out| t.init.fill_row(id, out)))
                .collect()
        });
        Self {
            layout: layout.clone(),
            variables: variables.collect(),
            tables: tables.collect(),
            usage: vec![BTreeMap::new(); layout.tables.len()],
        }
    }

    /// The weights must be powers of two, whose products are exact with or without FMA.
    fn apply(&mut self, t: u64, gradients: &[Gradient]) {
        let add = |sum: &mut [f32], values: &[f32], weight: f32| {
            sum.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum += value * weight);
        };
        let update = |rule: &Rule, data: &mut [f32], sum: &[f32]| {
            let (weights, state) = data.split_at_mut(sum.len());
            rule.at_step(t).apply(weights, state, sum);
        };
        let mut sum = vec![0.0; self.layout.dense_len()];
        for gradient in gradients {
            add(&mut sum, &gradient.dense, gradient.weight);
        }
        for (variable, data) in self.layout.variables.iter().zip(&mut self.variables) {
            update(&variable.rule, data, &sum[variable.range()]);
        }
        for (number, table) in self.layout.tables.iter().enumerate() {
            let mut sums = BTreeMap::new();
            for gradient in gradients.iter().filter(|gradient| gradient.weight > 0.0) {
                for (id, values) in &gradient.rows[number] {
                    let usage = self.usage[number].entry(*id).or_default();
                    *usage = (usage.0 + count_of(*id), t);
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
                .filter(|(id, _)| self.usage[number][id].0 >= admit_after)
            {
                update(&table.rule, &mut self.tables[number][id as usize], &sum);
            }
            let ttl = table
                .retention
                .map_or(0, |kept| kept.expire_after_steps.into());
            for (id, _) in
                self.usage[number].extract_if(.., |_, usage| ttl > 0 && t - usage.1 == ttl)
            {
                table.fill_new_row(id, &mut self.tables[number][id as usize]);
            }
        }
    }

    fn weights(&self) -> testing::PulledWeights {
        let variables = self.layout.variables.iter().zip(&self.variables);
        let tables = self.layout.tables.iter().zip(&self.tables);
        testing::PulledWeights {
            dense: variables
                .flat_map(|(variable, data)| &data[..variable.len()])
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
fn any_number_of_shards_matches_the_reference() {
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
        let (mut reference, shards) = (Reference::new(&layout), Shards::new(&layout, count));
        for (t, (weights, rows)) in (1..).zip(steps.repeat(if layout.has_counts() { 3 } else { 1 }))
        {
            let lane = |(seed, &weight)| Gradient::random(&layout, seed, weight, rows);
            let gradients: Vec<_> = (10 * t..).zip(weights).map(lane).collect();
            reference.apply(t, &gradients);
            shards.apply(t, &gradients);
            assert!(
                shards.weights() == reference.weights(),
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
    store.check(&ShardGradient::default()).unwrap();
    store.apply(2, 1.0, &[ShardGradient::default()]);
    assert!(shards.weights() == before);
    assert!(snapshot(store).rows.is_empty());
    assert!(store.rows(&[]).is_empty());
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
    let part = ShardGradient {
        weight: 1.0,
        dense: &vec![-1.0; LONG],
        ids: vec![&ids],
        rows: vec![&[-1.0; 500]],
        ..ShardGradient::default()
    };

    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (1..=50).for_each(|t| store.apply(t, 0.5, std::slice::from_ref(&part))));
        }
    });
    let pulled = store.pull(&[&ids]);
    assert!(pulled.dense == vec![200.0; LONG] && pulled.rows == [[200.0; 500]]);
}

#[test]
fn a_skipped_variable_is_as_if_the_step_had_not_been_also_after_a_restore() {
    let step = |store: &Store, t, skipped: [&[u32]; 2]| {
        let lane = |skipped| ShardGradient {
            staleness: 0,
            weight: 0.5,
            dense: &[0.25; 10],
            skipped,
            ids: vec![&[]; 3],
            rows: vec![&[]; 3],
            counts: Vec::new(),
        };
        store.apply(t, 1.0, &skipped.map(lane));
    };
    let [skipping, restored, plain] = [(); 3].map(|()| Store::new(layout(3), 0, 1));
    step(&skipping, 1, [&[0], &[]]);
    step(&skipping, 2, [&[0], &[0, 1]]);
    restored.load(&snapshot(&skipping)).unwrap();
    step(&restored, 3, [&[], &[]]);
    (1..=2).for_each(|t| step(&plain, t, [&[], &[]]));
    let [restored, plain] = [restored, plain].map(|store| store.trained_weights());
    assert_eq!(restored[..3], plain[..3]);
    assert_ne!(restored[3..], plain[3..]);
}

#[test]
fn buffers_take_the_mean_by_rows_or_the_first_lane_and_keep_what_no_lane_changed() {
    let mut layout = Layout::clone(&layout(3));
    layout.tables.clear();
    layout.variables.truncate(2);
    for (variable, exact) in layout.variables.iter_mut().zip([false, true]) {
        variable.rule = Rule::fixed(crate::optim::Method::Buffer { exact });
    }
    let store = Store::new(Arc::new(layout), 0, 1);
    let values = |x: f32| [x, 0.1, f32::NEG_INFINITY, x, x, x, x, x, x];
    let lanes = [(values(7.0), 0.3), (values(7.0), 0.45), (values(3.0), 0.25)];
    let parts = lanes.iter().map(|(dense, weight)| ShardGradient {
        weight: *weight,
        dense,
        ..ShardGradient::default()
    });
    store.apply(1, 1.0, &Vec::from_iter(parts));
    let found = store.trained_weights();
    assert!((found[0] - 6.0).abs() < 1e-6);
    assert_eq!(found[1..], values(7.0)[1..]);
}

#[test]
fn a_gradient_of_the_wrong_shape_or_shard_is_refused() {
    let store = Store::new(layout(3), 0, 2);
    let [ours, theirs] = [0, 1].map(|shard| [(0..).find(|&id| shard_of(id, 2) == shard).unwrap()]);
    let mut good = ShardGradient {
        weight: 1.0,
        dense: &[0.0; 5],
        ids: vec![&ours, &[], &[]],
        rows: vec![&[0.0], &[], &[]],
        ..ShardGradient::default()
    };
    store.check(&good).unwrap();
    let error = |damage: &dyn Fn(&mut ShardGradient)| {
        let mut part = good.clone();
        damage(&mut part);
        store.check(&part).unwrap_err().to_string()
    };
    assert!(error(&|part| part.weight = f32::NAN).contains("weight NaN"));
    assert!(error(&|part| part.dense = &[0.0; 4]).contains("4 dense values"));
    assert!(error(&|part| part.ids.clear()).contains("ids for 0 tables"));
    assert!(error(&|part| part.rows[0] = &[]).contains("0 values for 1 rows of table wide/city"));
    assert!(error(&|part| part.counts = vec![&[1, 1], &[], &[]]).contains("2 counts for 1 ids"));
    good.ids[0] = &theirs;
    let message = store.check(&good).unwrap_err().to_string();
    assert!(message.contains("does not belong to shard 0 of 2"));
    assert!(store.check_ids(&[&ours]).is_err());
}

#[test]
fn a_snapshot_stays_the_same_while_training_goes_on() {
    check_snapshot(layout(LONG));
    check_snapshot(counting_layout(LONG));
}

fn check_snapshot(layout: Arc<Layout>) {
    let [live, paused, undisturbed] = [(); 3].map(|()| Shards::new(&layout, 1));
    for shards in [&live, &paused, &undisturbed] {
        shards.train(1, 1000);
    }
    let store = &live.0[0];
    store.start_snapshot();
    paused.0[0].start_snapshot();
    assert_eq!(store.budget().copied(), 0);

    let mut number = 0;
    while let Some(contents) = store.drain(READER, number, 50_000).unwrap() {
        assert!(paused.0[0].drain(READER, number, 50_000).unwrap() == Some(contents));
        live.train(2 + u64::from(number), 300);
        undisturbed.train(2 + u64::from(number), 300);
        assert!(number > 0 || store.budget().copied() > 0);
        number += 1;
    }
    assert!(number > 5, "only {number} parts");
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
    store.start_snapshot();
    shards.train(1, 1);
    shards.train(1, 1);
    let (copied, rows) = (store.budget().copied(), 4 * (1 + 3 * 43 + 2 * 8));
    assert!((rows..rows + 3 * 100).contains(&copied), "{copied}");
    store.drop_snapshot();
    shards.train(2, 1000);
    assert_eq!(store.budget().copied(), 0);
}

#[test]
fn the_reader_of_a_dropped_snapshot_fails_and_takes_nothing_from_the_next() {
    let store = Store::new(layout(5), 0, 1);
    let next = CheckpointId {
        sequence: 2,
        ..READER
    };
    store.start_snapshot();
    let first = store.drain(READER, 0, 1).unwrap();
    store.start_snapshot();
    assert!(store.drain(READER, 1, 1).is_err());
    assert_eq!(store.drain(next, 0, 1).unwrap(), first);
    assert!(store.drain(READER, 1, 1).is_err());
    store.drop_snapshot();
    assert!(store.drain(next, 1, 1).is_err());
}

#[test]
fn a_step_that_one_shard_had_reaches_just_the_other_weights_on_any_number_of_shards() {
    let layout = layout(40_000);
    let gradient = || [Gradient::random(&layout, 2, 1.0, 60)];
    let whole = Shards::new(&layout, 1);
    whole.train(1, 60);
    whole.apply(2, &gradient());
    // This one also shows the optimizer's state.
    whole.train(3, 60);
    for count in 1..5 {
        let split = Shards::new(&layout, count);
        split.train(1, 60);
        split.apply_except(2, &gradient(), &[(0, 3), (2, 3)]);
        split.apply_except(2, &gradient(), &[(1, 3)]);
        split.train(3, 60);
        assert!(split.weights() == whole.weights(), "{count} shards");
    }
}

#[test]
fn frozen_variables_leave_each_shard_the_same_work() {
    let variable = |name: &str, offset, len, rule| Variable {
        name: name.into(),
        shape: vec![len],
        offset,
        init: Init {
            distribution: InitSpec::Uniform(1.0),
            seed: offset as u64,
        },
        rule,
    };
    let (trained, frozen) = (Rule::fixed(Method::Sgd), Rule::fixed(Method::Frozen));
    let layout = Arc::new(Layout {
        variables: vec![
            variable("head", 0, 20, trained),
            variable("base", 20, 80, frozen),
        ],
        ..Layout::default()
    });
    let (whole, shards) = (Store::new(layout.clone(), 0, 1), Shards::new(&layout, 4).0);
    let sizes = |store: &Store| (store.trained_weights().len(), store.frozen_weights().len());
    assert!(shards.iter().all(|store| sizes(store) == (5, 20)));
    for variable in &layout.variables {
        let pieces = shards.iter().flat_map(|store| store.piece_of(variable, 0));
        assert_eq!(Vec::from_iter(pieces), whole.piece_of(variable, 0));
    }
}
