//! Times the parts of a step: `cargo test --release --lib step_times -- --ignored --nocapture`.

use std::hint::black_box;
use std::time::Instant;

use super::*;

/// Prints and returns the best of many runs, in microseconds, which other processes disturb least.
fn time(name: &str, mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e6
    };
    let best = (0..200).map(once).fold(f64::INFINITY, f64::min);
    println!("{name:<28}{best:>9.1} µs");
    best
}

fn time_step(name: &str, model: Value, optimizer: Value, schema: &Schema, rows: usize) {
    let mut trainer = Trainer::new(try_build(model, optimizer, schema).unwrap());
    let batch = random_batch(schema, rows, 1);
    let lookup = trainer.model.lookup(&batch, 1);
    let mut pulled = trainer.pull(&lookup);
    let Trainer {
        model,
        workspace,
        gradients,
        ..
    } = &mut trainer;
    time(&format!("{name} lookup"), || {
        drop(black_box(model.lookup(&batch, 1)))
    });
    let pass = time(&format!("{name} gradients"), || {
        with_weights(&pulled, |weights| {
            model.gradients(workspace, &batch, &lookup, weights, 0, gradients)
        });
    });
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(2)
        .build()
        .unwrap();
    time(&format!("{name} gradients, 2 threads"), || {
        with_weights(&pulled, |weights| {
            pool.install(|| model.gradients(workspace, &batch, &lookup, weights, 0, gradients))
        });
    });
    let rule = model.layout().variables[0].rule.clone();
    let mut state = vec![0.1; rule.slots() * pulled[0].len()];
    let update = time(&format!("{name} dense update"), || {
        rule.at_step(9)
            .apply(&mut pulled[0], &mut state, &gradients.dense);
    });
    let mut table = vec![0.1; gradients.rows.concat().len() * (1 + rule.slots())];
    time(&format!("{name} row update"), || {
        let gradients = gradients.rows.iter().flat_map(|rows| rows.chunks_exact(16));
        rule.at_step(9).apply_rows(
            16,
            table
                .chunks_exact_mut(16 * (1 + rule.slots()))
                .zip(gradients),
        );
    });
    assert!(
        update < pass / 2.0,
        "the optimizer's loop seems to have lost its vectors"
    );
}

#[test]
#[ignore = "a benchmark"]
fn step_times() {
    let images = schema([dense("image", &[28, 28, 1])], classes(10));
    time_step(
        "mlp",
        json!({"hidden": [512, 256]}),
        json!({}),
        &images,
        128,
    );
    let numbers = (0..13).map(|index| dense(&format!("n{index}"), &[1]));
    let ids = (0..26).map(|index| categorical(&format!("c{index}"), Some(100_000)));
    let clicks = schema(numbers.chain(ids).collect::<Vec<_>>(), classes(2));
    time_step(
        "ctr",
        json!({"hidden": [256, 128]}),
        json!({"type": "adagrad"}),
        &clicks,
        512,
    );
}
