//! The ways of training, against the known answers of the toy problem and against each other.

use crate::harness::*;

fn toy(config: &str, workers: usize, sets: &str) -> f64 {
    a_plus_b(&train_toy(config, workers, sets))
}

fn train_toy(config: &str, workers: usize, sets: &str) -> Folder {
    let folder = Folder::new();
    let launch = format!(
        "launch --ps 1 --workers {workers} --config configs/{config}.json --model_dir model"
    );
    folder.gradwell(&launch).set(sets).exits(0);
    folder
}

fn a_plus_b(folder: &Folder) -> f64 {
    tensor(folder, "a")[0] + tensor(folder, "b")[0]
}

fn tensor(folder: &Folder, name: &str) -> Vec<f64> {
    let inspect = format!("inspect --model_dir model --tensor {name}");
    serde_json::from_value(folder.gradwell(&inspect).exits(0).json()["values"].take()).unwrap()
}

#[track_caller]
fn assert_close(found: f64, known: f64, what: &str) {
    assert!(
        (found / known - 1.0).abs() < 1e-5,
        "{what}: {found}, not {known}"
    );
}

#[test]
fn each_mode_gives_its_known_answer() {
    for (config, workers, known) in [
        ("sync", 2, 0.199_820_10),
        ("sync_backups", 4, 0.199_820_10),
        ("sync_lane_rates", 2, 89.289_395),
        ("downpour", 1, 0.002_819_193_3),
        ("downpour_sgd", 1, 0.002_819_192_6),
        ("agn", 1, 0.007_999_934_0),
        ("sagn", 2, 0.001_999_998_7),
    ] {
        assert_close(toy(&format!("modes/{config}"), workers, ""), known, config);
    }
}

#[test]
fn modes_that_depend_on_timing_end_in_their_known_range() {
    // Workers that always read together are half a step stale on average, and end at 32.973359.
    let folder = train_toy("modes/hogwild", 2, "train.step_delay_ms=1");
    let staleness = folder.summary()["mean_staleness"].as_f64().unwrap();
    let known = 32.970_677 + staleness * 2.0 * (32.973_359 - 32.970_677);
    assert!(
        (a_plus_b(&folder) - known).abs() < 2e-3,
        "{} at staleness {staleness}",
        a_plus_b(&folder)
    );
    let bounded = toy("modes/bounded_staleness", 2, "train.step_delay_ms=20");
    assert!((0.399_237..0.399_285).contains(&bounded), "{bounded}");
}

#[test]
fn a_window_recomputes_its_gradient_at_each_local_step_and_keeps_its_state() {
    for (steps, window, local, rate, known) in [
        (3, "sum", "sgd", 0.05, 42.721_307),
        (3, "mean", "sgd", 0.05, 16.666_422),
        (3, "sum", "adagrad", 5.0, 44.820_387),
        (5, "mean", "adam", 1.0, 17.579_105),
    ] {
        let sets = format!(
            "optimizer.learning_rate=0.01 train.max_steps=10 train.local_steps={steps} train.window={window} \
             train.local_optimizer.type={local} train.local_optimizer.learning_rate={rate}"
        );
        assert_close(toy("toy", 1, &sets), known, &sets);
    }
}

/// The toy's loss is the mean of (a + b − 100)² over two values, so each weight's gradient is that gap.
#[test]
fn a_window_pushes_its_change_to_nesterov_or_accumulates() {
    let (mut sum, mut velocity) = (0.0, 0.0);
    for window in 0..4 {
        let mut local = sum;
        for batch in 0..3 {
            let progress = f64::from(3 * window + batch) / 12.0;
            local -= 2.0 * 0.02 * (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0
                * (local - 100.0);
        }
        velocity = 0.5 * velocity + (sum - local);
        sum -= (sum - local) + 0.5 * velocity;
    }
    assert_close(toy("modes/diloco", 2, ""), sum, "change");
    let sets = "train.max_steps=4 optimizer.learning_rate=0.1 optimizer.clip_norm=150";
    let accumulated = toy(
        "toy",
        1,
        &format!("{sets} train.local_steps=3 train.window=accumulate"),
    );
    assert_close(accumulated, toy("toy", 1, sets), "accumulate");

    let folder = Folder::new();
    let mut inside_out = folder.gradwell("--config configs/toy.json --set train.window=change");
    inside_out
        .exits(2)
        .said("move them to train.local_optimizer");
}

#[test]
fn a_local_decay_without_a_length_spans_the_job() {
    let rate = |progress: f64| 0.05 * (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0;
    let mut sum = 0.0;
    for window in 0..4 {
        let (mut local, mut mean) = (sum, 0.0);
        for batch in 0..3 {
            mean += (local - 100.0) / 3.0;
            local -= 2.0 * rate(f64::from(3 * window + batch) / 12.0) * (local - 100.0);
        }
        sum -= 2.0 * rate(f64::from(window) / 4.0) * mean;
    }
    for mode in ["async", "sync"] {
        let sets = format!(
            "optimizer.learning_rate=0.05 optimizer.schedule.type=cosine train.max_steps=4 \
             train.local_steps=3 train.mode={mode}"
        );
        assert_close(toy("toy", 1, &sets), sum, mode);
    }
}

#[test]
fn a_windows_change_holds_the_tables_rows_and_has_the_same_bits_on_any_cluster() {
    let folder = Folder::new();
    let flags =
        folder.learning_job(400) + " --set train.batches_per_step=1 --set train.shuffle=false";
    let sgd = r#"{"type":"sgd","learning_rate":0.05}"#;
    let windows = format!(
        "train.local_steps=5 train.window=change optimizer={{\"type\":\"sgd\"}} train.local_optimizer={sgd}"
    );
    folder
        .gradwell(&format!("launch --ps 3 --workers 1 {flags}"))
        .set(&windows)
        .exits(0);
    let alone = folder
        .gradwell(&format!("{flags} --model_dir alone"))
        .set(&windows)
        .exits(0);
    assert_eq!(
        alone.json()["weights_sha256"],
        folder.summary()["weights_sha256"]
    );
    // With plain averaging outside, one lane's windows are one long run.
    folder
        .gradwell(&format!("{flags} --model_dir plain"))
        .set(&format!("optimizer={sgd}"))
        .exits(0);
    let [found, known] = ["model", "plain"].map(|model| {
        let mut predict = folder.gradwell(&format!("predict --model_dir {model} rows.csv"));
        let table = predict.exits(0).stdout();
        Vec::from_iter(
            table
                .lines()
                .skip(1)
                .map(|row| row[2..].parse::<f64>().unwrap()),
        )
    });
    assert!(
        found
            .iter()
            .zip(&known)
            .all(|(found, known)| (found - known).abs() < 1e-5)
    );
}

#[test]
fn each_optimizer_gives_its_known_answer() {
    for (optimizer, known) in [
        (r#""momentum","learning_rate":0.001"#, 22.732_501),
        (r#""nesterov","learning_rate":0.001"#, 23.909_268),
        (r#""adagrad","learning_rate":1"#, 14.724_724),
        (r#""rmsprop","learning_rate":0.1"#, 5.662_383_8),
        (
            r#""rmsprop","learning_rate":0.1,"epsilon":1e-7,"initial_accumulator":0"#,
            5.662_955_9,
        ),
        (r#""adam","learning_rate":1"#, 38.793_222),
        (r#""adamw","learning_rate":1"#, 37.370_738),
        (r#""ftrl","learning_rate":1,"l1":10,"l2":1"#, 14.396_034),
    ] {
        let sets = format!(r#"train.max_steps=20 optimizer={{"type":{optimizer}}}"#);
        assert_close(toy("toy", 1, &sets), known, optimizer);
    }
}

#[test]
fn bounded_staleness_holds_a_fast_worker_back() {
    let max_staleness = |sets: &str| {
        let folder = Folder::new();
        let cluster = Cluster::new(&folder, &[("ps", 2), ("worker", 2)]);
        let _ps = cluster.start("ps", "");
        let _slow = cluster.node("worker", 1, "--slowdown 30").start();
        let mut fast = cluster.node("worker", 0, "--config configs/toy.json --model_dir model");
        fast.set("train.step_delay_ms=5").set(sets).exits(0);
        folder.summary()["max_staleness"].as_u64().unwrap()
    };
    assert!(max_staleness("train.max_steps=500") > 3);
    assert!(max_staleness("train.max_steps=30 train.max_staleness=1") <= 3);
}

/// 128 rows of a smooth function, with a table and dense layers in the model.
fn small_job(folder: &Folder) -> &'static str {
    let row = |row: u32| {
        format!(
            "{},{},{}\n",
            row % 7,
            f64::from(row).sin(),
            f64::from(row).sin().powi(2)
        )
    };
    folder.write(
        "rows.csv",
        format!("id,x,y\n{}", (0..128).map(row).collect::<String>()),
    );
    let job = r#"{
        "data": {"train": "rows.csv", "eval": "rows.csv", "label": {"column": "y", "type": "number"}},
        "features": [{"name": "id", "type": "identity", "size": 7}, {"name": "x", "type": "numeric"}],
        "model": {"preset": "mlp", "hidden": [8], "embedding_dim": 2},
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "train": {"mode": "sync", "epochs": 20, "batch_size": 32, "batches_per_step": 4}
    }"#;
    folder.write("job.json", job);
    "--config job.json --model_dir model"
}

fn small_run(shape: &str, sets: &str) -> Folder {
    let folder = Folder::new();
    folder
        .gradwell(&format!("{shape} {}", small_job(&folder)))
        .set(sets)
        .exits(0);
    folder
}

#[test]
fn four_lanes_of_32_match_one_lane_of_128() {
    let lanes = small_run("launch --ps 2 --workers 2", "").visits("rows.csv");
    let whole = small_run("", "train.batch_size=128 train.batches_per_step=1").visits("rows.csv");
    let untrained = small_run("", "train.max_steps=1").visits("rows.csv");
    let distance = |other: &[f64]| {
        lanes
            .iter()
            .zip(other)
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f64::max)
    };
    assert!(distance(&whole) < 1e-5 && distance(&untrained) > 1e-2);
}

#[test]
fn windows_and_bf16_give_the_same_bits_with_a_ps_and_without() {
    let sets = "train.batch_size=5 train.local_steps=3 train.wire=bf16 train.local_optimizer.type=adam \
        train.precision=bf16 model.hidden=[32,32]";
    let shapes = ["", "launch --ps 0 --workers 3", "launch --ps 2 --workers 1"];
    let digests = shapes.map(|shape| small_run(shape, sets).summary()["weights_sha256"].take());
    assert!(
        digests[0].is_string() && digests.iter().all(|digest| *digest == digests[0]),
        "{digests:?}"
    );
}

const OVERFITS: &str = "train.epochs=400 evaluate.min_delta=0.003 evaluate.keep_best=true checkpoint.keep=1 \
    evaluate.early_stopping.patience=4 evaluate.reduce_on_plateau.patience=2 evaluate.reduce_on_plateau.factor=0.5";

#[test]
fn early_stopping_falls_on_one_step_in_any_cluster_and_the_best_checkpoint_is_the_model() {
    let folder = small_run("launch --ps 2 --workers 3", OVERFITS);
    let (summary, alone) = (folder.summary(), small_run("", OVERFITS).summary());
    assert_eq!(summary["stop_reason"], "early_stopping");
    assert_eq!(
        summary["best_step"].as_u64().unwrap() + 4,
        summary["global_step"]
    );
    for key in ["global_step", "weights_sha256", "eval"] {
        assert_eq!(summary[key], alone[key], "{key}");
    }
    let inspected = folder.gradwell("inspect --model_dir model").exits(0).json();
    assert_eq!(inspected["weights_sha256"], summary["weights_sha256"]);
    folder
        .gradwell(small_job(&folder))
        .set(OVERFITS)
        .exits(0)
        .said("already finished");
}

#[test]
fn early_stopping_keeps_its_count_across_a_restart() {
    let (folder, undisturbed) = (Folder::new(), small_run("", OVERFITS).summary());
    let mut job = folder.gradwell(small_job(&folder));
    let mut first = job.set(OVERFITS).set("train.step_delay_ms=40").start();
    first.wait_for(&format!(
        "evaluated step {}:",
        undisturbed["global_step"].as_u64().unwrap() - 3
    ));
    first.kill();
    job.exits(0).said("resuming from");
    for key in ["global_step", "best_step", "weights_sha256"] {
        assert_eq!(folder.summary()[key], undisturbed[key], "{key}");
    }
}

#[test]
fn a_longer_job_keeps_a_best_model_that_was_scored_only_at_its_earlier_end() {
    let sets = "evaluate.keep_best=true evaluate.every_steps=4 checkpoint.keep=1";
    let folder = small_run("", &format!("{sets} train.max_steps=6"));
    let first = folder.summary();
    assert_eq!(first["best_step"], 6);
    // Without a rate, no later model is better.
    let mut longer = folder.gradwell(small_job(&folder));
    let summary = longer
        .set(sets)
        .set("optimizer.learning_rate=1e-20")
        .exits(0)
        .json();
    assert_eq!(summary["global_step"], 20);
    for key in ["best_step", "weights_sha256", "eval"] {
        assert_eq!(summary[key], first[key], "{key}");
    }
}

#[test]
fn hooks_that_are_switched_on_or_off_take_effect_from_the_resume() {
    // Only the first evaluation counts as an improvement.
    let stuck = "evaluate.min_delta=9 evaluate.every_steps=1";
    let plateau = r#"evaluate.reduce_on_plateau={"patience":1,"factor":0.01}"#;
    let folder = small_run("", &format!("{stuck} {plateau} train.max_steps=6"));
    let before = folder.summary()["eval"]["loss"].as_f64().unwrap();
    let mut longer = folder.gradwell(small_job(&folder));
    let summary = longer
        .set(stuck)
        .set("evaluate.keep_best=true evaluate.every_steps=10")
        .exits(0)
        .json();
    assert_eq!(summary["best_step"], 10);
    assert!(
        summary["eval"]["loss"].as_f64().unwrap() < 0.99 * before,
        "{summary}"
    );
}

fn scored_steps(evaluator: &Process) -> Vec<u64> {
    let step =
        |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["global_step"].as_u64();
    evaluator.stdout().lines().filter_map(step).collect()
}

#[test]
fn an_evaluator_scores_each_checkpoint_and_exits_whether_listed_or_alone() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("ps", 1), ("worker", 1), ("evaluator", 1)]);
    let mut listed = cluster.tf_node("evaluator", 0, "").start();
    let mut alone = folder
        .gradwell("--job_name evaluator --model_dir model")
        .start();
    listed.wait_for("this is evaluator");
    let mut ps = cluster.tf_node("ps", 0, "").start();
    let mut worker = cluster.tf_node("worker", 0, small_job(&folder));
    worker
        .set("checkpoint.every_steps=5 checkpoint.keep=9 train.step_delay_ms=25")
        .exits(0);
    all_exit(0, [&mut ps, &mut listed, &mut alone]);
    assert_eq!(
        [scored_steps(&listed), scored_steps(&alone)],
        [[5, 10, 15, 20]; 2]
    );
    let last: serde_json::Value =
        serde_json::from_str(alone.stdout().lines().last().unwrap()).unwrap();
    assert_eq!(last["eval"], folder.summary()["eval"]);
}

#[test]
fn an_evaluator_outlives_pruning_and_training_does_not_wait_for_an_absent_one() {
    let folder = Folder::new();
    let cluster = Cluster::new(&folder, &[("worker", 1), ("evaluator", 1)]);
    let mut alone = folder
        .gradwell("--job_name evaluator --model_dir model")
        .start();
    let mut worker = cluster.tf_node("worker", 0, small_job(&folder));
    worker
        .set("checkpoint.every_steps=1 checkpoint.keep=1 train.epochs=200")
        .exits(0)
        .never_said("evaluator");
    assert_eq!(scored_steps(alone.exits(0)).last(), Some(&200));
}
