//! The model, its optimizer and the length of training, from the size of the table.
//!
//! The model is a linear one plus a small network. The penalty on the network is the heavier, so
//! it adds only what the rows support, and a small or noisy table falls back on the linear half.
//! `scripts/init-quality` measures the result.

use serde_json::{Value, json};

use super::features::Features;
use super::label::Label;
use super::numbers::Numbers;
use super::print::{drop_nulls, rounded};

/// Fewer rows leave none to spare.
const MIN_ROWS_TO_HOLD_OUT: u64 = 20;
/// What a small table is repeated for.
const LEAST_STEPS: u64 = 1500;
const MOST_EPOCHS: u64 = 1000;
/// L2 factors on the loss summed over all rows. The linear one is scikit-learn's default.
const NETWORK_PENALTY: f64 = 10.0;
const LINEAR_PENALTY: f64 = 0.5;
/// What trials multiply the network's penalty by.
const PENALTY_FACTORS: [f64; 4] = [1.0, 3.0, 0.2, 0.04];
/// Fewer leave too few held out to tell the best epoch from a lucky one.
const MIN_ROWS_TO_KEEP_BEST: u64 = 5000;
/// With more inputs than this, the linear half's steps add up and must be smaller.
const USUAL_WIDTH: f64 = 100.0;

pub fn holdout(rows: u64) -> Option<f64> {
    match rows {
        ..MIN_ROWS_TO_HOLD_OUT => None,
        MIN_ROWS_TO_HOLD_OUT..1_000_000 => Some(0.1),
        _ => Some(0.01),
    }
}

struct Pace {
    batch_size: u64,
    batches_per_step: u64,
    epochs: u64,
    steps: u64,
}

impl Pace {
    /// Only a large table gets lanes for several workers; more would slow a small one down.
    fn of(rows: u64) -> Self {
        let (batch_size, batches_per_step, least_epochs) = match rows {
            ..2_000 => (32, 1, 1),
            2_000..10_000 => (64, 1, 5),
            10_000..200_000 => (128, 1, 5),
            200_000..2_000_000 => (128, 4, 3),
            2_000_000..20_000_000 => (256, 4, 1),
            _ => (512, 8, 1),
        };
        let per_epoch = rows.div_ceil(batch_size * batches_per_step).max(1);
        let epochs = LEAST_STEPS
            .div_ceil(per_epoch)
            .clamp(least_epochs, MOST_EPOCHS);
        Self {
            batch_size,
            batches_per_step,
            epochs,
            steps: epochs * per_epoch,
        }
    }
}

/// `rows` are those left to train on.
pub fn add_training(job: &mut Value, features: &Features, label: &Label, rows: u64) {
    let pace = Pace::of(rows);
    job["model"] = model(features, label, rows);
    job["optimizer"] = optimizer(features, label, rows, &pace);
    job["train"] = json!({
        "mode": "sync",
        "epochs": pace.epochs,
        "batch_size": pace.batch_size,
        "batches_per_step": pace.batches_per_step,
    });
    if rows >= MIN_ROWS_TO_KEEP_BEST && pace.epochs > 1 {
        job["evaluate"] = json!({"keep_best": true});
    }
    drop_nulls(job);
}

/// The job itself, then with other penalties, and with the logarithm of a long-tailed label.
pub fn variations(job: &Value, label: &Label) -> Vec<Value> {
    let mut jobs = vec![job.clone(); PENALTY_FACTORS.len()];
    for (job, factor) in jobs.iter_mut().zip(PENALTY_FACTORS) {
        let l2 = job["optimizer"]["l2"].as_f64().unwrap_or(0.0) * factor;
        job["optimizer"]["l2"] = rounded(l2, l2 / 10.0);
    }
    if let Label::Quantity(numbers) = label
        && numbers.has_long_tail()
    {
        let mut heads = regression_heads(&numbers.logarithms());
        heads[0]["log"] = true.into();
        for mut job in jobs.clone() {
            job["model"]["heads"] = heads.clone();
            jobs.push(job);
        }
    }
    jobs
}

pub fn regression_heads(labels: &Numbers) -> Value {
    let [mean, deviation] =
        [labels.mean, labels.deviation].map(|x| rounded(x, labels.deviation / 100.0));
    json!([{"type": "regression", "mean": mean, "deviation": deviation}])
}

fn model(features: &Features, label: &Label, rows: u64) -> Value {
    let wide: Vec<_> = features.names().collect();
    let mut deep = wide.clone();
    deep.retain(|name| !features.wide_only.contains(*name));
    let heads = match label {
        Label::Classes(_) => None,
        Label::Quantity(numbers) => Some(regression_heads(numbers)),
    };
    json!({
        "preset": "wide_and_deep",
        "wide": wide,
        "deep": (!deep.is_empty() && deep != wide).then_some(&deep),
        "hidden": if rows < 200_000 { [64, 32] } else { [128, 64] },
        "heads": heads,
    })
}

fn optimizer(features: &Features, label: &Label, rows: u64, pace: &Pace) -> Value {
    let short = |number: f64| rounded(number, number / 10.0);
    let per_row = |penalty: f64| short(penalty / rows as f64);
    let linear_rate = short(0.01 * (USUAL_WIDTH / features.width as f64).sqrt().min(1.0));
    let mut groups = vec![json!({"variables": "wide/bias", "learning_rate": 0.01, "l2": 0})];
    if features.specs.iter().any(|spec| spec["type"] == "numeric") {
        groups.push(json!({"variables": "wide/dense/*", "learning_rate": linear_rate, "l2": per_row(LINEAR_PENALTY)}));
    }
    if features.specs.iter().any(|spec| spec["type"] != "numeric") {
        // FTRL's penalty is on the sum of all steps' losses, so it holds back rare ids the most.
        let step_rows = (pace.batch_size * pace.batches_per_step) as f64;
        let curvature = if matches!(label, Label::Quantity(_)) {
            4.0
        } else {
            1.0
        };
        groups.push(json!({
            "variables": "wide/embedding/*",
            "type": "ftrl",
            "learning_rate": 0.2,
            "initial_accumulator": short((4.0 / step_rows).powi(2).min(0.001)),
            "l2": short(curvature * pace.epochs as f64 / step_rows),
            "schedule": {"type": "constant"},
        }));
    }
    json!({
        "type": "adam",
        "learning_rate": 0.003,
        "l2": per_row(NETWORK_PENALTY),
        "schedule": {"type": "cosine", "decay_steps": pace.steps, "final_factor": 0.02},
        "groups": groups,
    })
}
