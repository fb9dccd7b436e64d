//! Optimizers, schedules and weights, from the job file to the checkpoint.

use serde_json::{Value, json};

use crate::harness::*;

/// Trains the toy problem up to `steps`, and returns a + b.
fn toy_sum(folder: &Folder, optimizer: &Value, steps: u64) -> f64 {
    let mut train =
        folder.gradwell("launch --ps 2 --workers 1 --config configs/toy.json --model_dir model");
    train
        .set(&format!(
            "train.mode=sync train.max_steps={steps} optimizer={optimizer}"
        ))
        .exits(0);
    let first_value = |name| {
        let mut inspect = folder.gradwell(&format!("inspect --model_dir model --tensor {name}"));
        inspect.exits(0).json()["values"][0].as_f64().unwrap()
    };
    first_value("a") + first_value("b")
}

#[track_caller]
fn assert_close(value: f64, expected: f64) {
    assert!(
        (value / expected - 1.0).abs() < 1e-5,
        "{value} is not {expected}"
    );
}

/// The answers were computed in 64 bits, and TensorFlow 2.22 gives them within 1e-5.
#[test]
fn each_optimizer_gives_its_known_answer() {
    let keras_rmsprop =
        json!({"type": "rmsprop", "learning_rate": 0.1, "initial_accumulator": 0, "epsilon": 1e-7});
    for (optimizer, expected) in [
        (
            json!({"type": "momentum", "learning_rate": 0.001}),
            22.732501,
        ),
        (
            json!({"type": "nesterov", "learning_rate": 0.001}),
            23.909268,
        ),
        (json!({"type": "adagrad", "learning_rate": 1}), 14.724724),
        (json!({"type": "rmsprop", "learning_rate": 0.1}), 5.6623838),
        (keras_rmsprop, 5.6629559),
        (json!({"type": "adam", "learning_rate": 1}), 38.793222),
        (json!({"type": "adamw", "learning_rate": 1}), 37.370738),
        (
            json!({"type": "ftrl", "learning_rate": 1, "l1": 10, "l2": 1}),
            14.396034,
        ),
    ] {
        assert_close(toy_sum(&Folder::new(), &optimizer, 20), expected);
    }
}

#[test]
fn a_resumed_job_follows_its_new_schedule_and_clipping() {
    let folder = Folder::new();
    // Each gradient is clipped to -1, so a step adds twice the rate.
    let mut optimizer = json!({"type": "sgd", "learning_rate": 1, "clip_value": 1, "schedule": {"warmup_steps": 4}});
    assert_close(toy_sum(&folder, &optimizer, 5), 7.0);
    optimizer["clip_value"] = json!(2);
    optimizer["schedule"] = json!({"type": "piecewise", "boundaries": [6], "factors": [1, 0.25]});
    assert_close(toy_sum(&folder, &optimizer, 8), 7.0 + 4.0 + 1.0 + 1.0);
}

#[test]
fn a_schedule_without_a_length_follows_the_epochs() {
    let folder = Folder::new();
    let job = folder.learning_job(40) + " --set optimizer.schedule.type=cosine";
    let digest = |model: &str, sets: &str| {
        let words = format!("{job} --model_dir {model} --set optimizer.schedule.warmup_steps=4");
        folder.gradwell(&words).set(sets).exits(0).json()["weights_sha256"].clone()
    };
    // An epoch has 10 steps.
    let given = digest("given", "train.epochs=3 optimizer.schedule.decay_steps=26");
    assert_eq!(digest("epochs", "train.epochs=3"), given);
    assert_eq!(digest("steps", "train.max_steps=30"), given);
    digest("paused", "train.epochs=3 train.max_steps=12");
    assert_eq!(digest("paused", "train.epochs=3"), given);
    let shorter = "train.epochs=3 optimizer.schedule.decay_steps=16";
    assert_ne!(digest("shorter", shorter), given);
    let windows = "train.epochs=3 train.local_steps=2 train.local_optimizer.type=sgd";
    assert_eq!(
        digest("local", windows),
        digest(
            "local_given",
            &format!("{windows} optimizer.schedule.decay_steps=11")
        )
    );
}

#[test]
fn each_row_counts_by_its_weight_and_predict_needs_none() {
    let folder = Folder::new();
    let job = folder.counting_job(0) + " --set data.weight=w --set train.epochs=1";
    folder.write("rows.csv", "id,w,target\n0,2,1000\n1,-1,1000\n");
    folder
        .gradwell(&job)
        .exits(2)
        .said("line 3: column 2 (w): \"-1\" is not a weight");
    folder.write("rows.csv", "id,w,target\n0,2,1000\n1,0,1000\n2,0.5,1000\n");
    folder.gradwell(&job).exits(0);
    folder.write("ids.csv", "id\n0\n1\n2\n");
    assert_eq!(folder.visits("ids.csv"), [2.0, 0.0, 0.5]);
    let metrics = folder
        .gradwell("eval --model_dir model rows.csv")
        .exits(0)
        .json();
    assert_eq!(metrics["rows"], 3);
    assert_close(
        metrics["loss"].as_f64().unwrap(),
        (2.0 * 998.0 + 0.5 * 999.5) / 2.5,
    );
}
