//! Whole training runs: known answers, and equal bits on any threads and shards.

use super::*;
use crate::distributed::variables::shard_of;

#[test]
fn the_toy_job_ends_at_its_known_answer() {
    let job = Job::from_json(include_str!("../../../../configs/toy.json")).unwrap();
    let mut trainer = Trainer::new(&job, &Schema::default()).unwrap();
    let batch = Batch::without_data();
    let passes: Vec<_> = (0..job.train.max_steps.unwrap())
        .map(|_| trainer.step(&batch).0)
        .collect();
    assert_eq!(
        passes[0],
        TrainOutput {
            loss: 1e4,
            watched: vec![("a+b".into(), vec![0.0; 2])]
        }
    );
    for &sum in &trainer.evaluate(&batch).watched()[0].1 {
        assert_near(sum.into(), 18.128562, 2e-5);
    }
}

#[test]
fn each_visit_of_a_row_can_add_exactly_one() {
    let model = json!({"preset": "linear", "bias": false, "heads": [{"loss": "absolute_error"}]});
    let schema = schema([categorical("id", Some(1_000_000))], LabelSchema::Number);
    let optimizer = json!({"type": "sgd", "learning_rate": 1});
    let mut trainer = try_build(model, optimizer, &schema).unwrap();
    let row = |id| batch_of([ids([0, 1], [id])], &[1e6]);
    for id in [9, 999_999, 9, 9] {
        trainer.step(&row(id));
    }
    assert_eq!(
        [9, 999_999, 0].map(|id| trainer.predict(&row(id)).concat()),
        [["3"], ["1"], ["0"]]
    );
}

#[test]
fn hidden_layers_learn_what_a_linear_model_cannot() {
    let schema = schema([dense("point", &[2])], classes(2));
    let exclusive_or = |seed| {
        let mut batch = random_batch(&schema, 256, seed);
        batch.labels = batch
            .dense(0)
            .chunks(2)
            .map(|point| f32::from(point[0] * point[1] > 0.0))
            .collect();
        batch
    };
    for (model, expected) in [
        (json!({"hidden": [16]}), 0.95..1.01),
        (json!({"preset": "linear"}), 0.3..0.7),
    ] {
        let mut trainer = try_build(model, json!({"learning_rate": 0.03}), &schema).unwrap();
        for seed in 1..300 {
            trainer.step(&exclusive_or(seed));
        }
        let accuracy = trainer.metrics(&exclusive_or(0)).accuracy.unwrap();
        assert!(expected.contains(&accuracy), "{accuracy}");
    }
}

#[test]
fn threads_and_shards_never_change_a_bit() {
    let mut schema = mixed(classes(10));
    schema.inputs.push(dense("pixels", &[28, 28, 1]));
    let train = |threads, shards| {
        let model = json!({"preset": "wide_and_deep", "hidden": [301, 130], "dropout": 0.1});
        let optimizer = json!({"groups": [{"variables": "wide/*", "type": "ftrl"}]});
        let mut trainer = try_build(model, optimizer, &schema).unwrap();
        trainer.shards = shards;
        crate::kernels::on_threads(threads, || {
            for (seed, rows) in [(1, 128), (2, 131), (3, 1), (4, 37)] {
                trainer.step(&random_batch(&schema, rows, seed));
            }
        });
        let rows = trainer.tables.iter().flat_map(BTreeMap::values);
        trainer
            .variables
            .iter()
            .chain(rows)
            .flatten()
            .map(|value| value.to_bits())
            .collect::<Vec<_>>()
    };
    let alone = train(1, 1);
    for (threads, shards) in [(2, 1), (5, 1), (1, 2), (2, 3), (5, 64)] {
        assert!(
            train(threads, shards) == alone,
            "{threads} threads, {shards} shards"
        );
    }
}

/// The dense and the tables' gradients of one batch.
fn gradients(job: Value, schema: &Schema, rows: usize) -> Vec<f32> {
    let job = serde_json::from_value(job).unwrap();
    let mut trainer = Trainer::new(&job, schema).unwrap();
    let batch = random_batch(schema, rows, 1);
    let (lookup, pulled) = trainer.pull(&batch);
    let (_, out) = trainer.gradients(&batch, &lookup, &pulled);
    [out.dense, out.tables.concat()].concat()
}

/// As a share of the length of `exact`.
fn distance(exact: &[f32], other: &[f32]) -> f64 {
    norm(exact.iter().zip(other).map(|(a, b)| a - b)) / norm(exact.iter().copied())
}

#[test]
fn bf16_moves_a_gradient_a_little_and_alike_on_any_threads() {
    let schema = schema([dense("pixels", &[8, 8, 3])], classes(10));
    let model = json!({"preset": "cnn", "filters": [32, 32], "hidden": [64], "activation": "tanh"});
    let of = |precision| {
        gradients(
            json!({"model": model, "train": {"precision": precision}}),
            &schema,
            40,
        )
    };
    let rounded = of("bf16");
    assert!((1e-4..0.1).contains(&distance(&of("f32"), &rounded)));
    assert!(crate::kernels::on_threads(3, || of("bf16")) == rounded);
}

#[test]
fn fused_layers_give_the_gradients_of_separate_ones() {
    let mut schema = mixed(classes(3));
    schema.inputs.push(dense("pixels", &[30, 30, 2]));
    // A dropout of nothing keeps two layers apart.
    let of = |is_apart: bool, threads| {
        let gap = |name| json!({"name": name, "type": "dropout", "rate": 0});
        let layers = [
            json!({"name": "stem", "type": "dense", "inputs": ["pixels"], "units": 11}),
            json!({"name": "norm", "type": "batch_norm", "activation": "relu6"}),
            gap("gap_1"),
            json!({"name": "depthwise", "type": "depthwise_conv", "size": 3, "stride": 2}),
            json!({"name": "flat", "type": "flatten"}),
            json!({"name": "tag_rows", "type": "embedding", "inputs": ["tags"], "dim": 9, "combiner": "mean"}),
            gap("gap_2"),
            json!({"name": "all", "type": "concat", "inputs": ["flat", if is_apart { "gap_2" } else { "tag_rows" }]}),
            json!({"name": "out", "type": "dense", "units": 3}),
        ];
        let layers = layers
            .into_iter()
            .filter(|it| is_apart || it["type"] != "dropout");
        let job = json!({"model": {"layers": Vec::from_iter(layers)}});
        crate::kernels::on_threads(threads, || gradients(job, &schema, 70))
    };
    let fused = of(false, 1);
    assert!(distance(&of(true, 1), &fused) < 1e-5);
    assert!(of(false, 3) == fused);
}

#[test]
fn a_lookup_gives_each_shard_its_own_ids_once() {
    let schema = schema([categorical("id", Some(3000))], classes(2));
    let batch = random_batch(&schema, 5000, 1);
    let mut distinct = batch.ids(0).items.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    for shards in [1, 2, 7] {
        let lookup = Lookup::new(build(json!({}), &schema).model(), &batch, shards);
        let mut found = Vec::new();
        for shard in 0..shards {
            let own = &lookup.ids[0][lookup.range(0, shard)];
            assert!(own.iter().all(|&id| shard_of(id, shards) == shard));
            assert_near(
                (own.len() * shards) as f64 / distinct.len() as f64,
                1.0,
                0.2,
            );
            found.extend_from_slice(own);
        }
        found.sort_unstable();
        assert_eq!(found, distinct);
    }
}
