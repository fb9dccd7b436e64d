//! The model, its optimizer and the length of training, from the size of the table.
//!
//! The model is a linear one plus the mean of a few small networks. `bench/run init-quality`
//! measures the result.

use serde_json::{Value, json};

use super::distribution::Distribution;
use super::features::Features;
use super::label::Label;
use super::print::{drop_nulls, rounded};

const MOST_EPOCHS: u64 = 1000;
/// An L2 factor on the loss summed over all rows, as in scikit-learn by default.
const LINEAR_PENALTY: f64 = 0.5;
/// Fewer leave too few held out to tell the best epoch from a lucky one.
const MIN_ROWS_TO_KEEP_BEST: u64 = 5000;
/// With more inputs than this, the linear half's steps add up and must be smaller.
const USUAL_WIDTH: f64 = 100.0;

/// How closely a model may follow its rows.
#[derive(Clone, Copy)]
pub struct Recipe {
    /// The networks' L2 factor on the loss summed over all rows.
    penalty: f64,
    most_pieces: usize,
    dropout: Option<f64>,
    /// It learns the label's logarithm.
    log: bool,
}

/// For classes of nothing but free text, networks take eight times as long and add nothing.
fn is_linear(label: &Label, features: &Features) -> bool {
    matches!(label, Label::Classes(_)) && features.names(|spec| spec["type"] != "text").count() == 0
}

/// The default, then one for a clean table, and three that fall back on the linear half more and more.
pub fn recipes(label: &Label, features: &Features) -> Vec<Recipe> {
    let has_long_tail = matches!(label, Label::Numeric(numbers) if numbers.has_long_tail());
    let all = |log| {
        [
            (2.0, usize::MAX, Some(0.1)),
            (0.4, usize::MAX, None),
            (4.0, 4, None),
            (16.0, 2, None),
            (80.0, 1, None),
        ]
        .map(|(penalty, most_pieces, dropout)| Recipe {
            penalty,
            most_pieces,
            dropout,
            log,
        })
    };
    [false]
        .into_iter()
        .chain(has_long_tail.then_some(true))
        .flat_map(|log| {
            all(log).into_iter().take(if is_linear(label, features) {
                1
            } else {
                usize::MAX
            })
        })
        .collect()
}

pub struct Training<'a> {
    /// With its `data`.
    pub job: &'a Value,
    pub features: &'a Features,
    pub label: &'a Label,
    /// Those left to train on.
    pub rows: u64,
    /// Left out: by the rows.
    pub epochs: Option<u64>,
}

impl Training<'_> {
    /// More of them steady a small table's result, and would only slow a very large one down.
    pub fn members(&self) -> u32 {
        if self.rows < 2_000_000 { 4 } else { 1 }
    }

    pub fn job(&self, recipe: Recipe, members: u32) -> Value {
        // Only a large table gets lanes for several workers; more would slow a small one down.
        let (batch_size, lanes, least_epochs, least_steps) = match self.rows {
            ..2_000 => (32, 1, 1, 1500),
            2_000..200_000 => (128, 1, 12, 3000),
            200_000..2_000_000 => (128, 4, 5, 3000),
            2_000_000..20_000_000 => (256, 4, 1, 0),
            _ => (512, 8, 1, 0),
        };
        let per_epoch = self.rows.div_ceil(batch_size * lanes).max(1);
        let epochs = u64::div_ceil(least_steps, per_epoch).clamp(least_epochs, MOST_EPOCHS);
        let epochs = self.epochs.unwrap_or(epochs);
        let has_refit = self.job["data"]["holdout_from"].is_object();
        let mut job = self.job.clone();
        job["features"] = self.features.with_pieces(recipe.most_pieces).into();
        job["model"] = self.model(recipe, members);
        job["optimizer"] = self.optimizer(recipe, members, epochs, batch_size * lanes);
        job["train"] = json!({
            "mode": "sync",
            "epochs": epochs,
            "refit_epochs": has_refit.then_some(epochs.div_ceil(2)),
            "batch_size": batch_size,
            "batches_per_step": lanes,
        });
        if self.rows >= MIN_ROWS_TO_KEEP_BEST && epochs > 1 && !has_refit {
            job["evaluate"] = json!({"keep_best": true});
        }
        drop_nulls(&mut job);
        job
    }

    fn model(&self, recipe: Recipe, members: u32) -> Value {
        let wide = Vec::from_iter(self.features.names(|_| true));
        let mut deep = wide.clone();
        deep.retain(|name| !self.features.wide_only.contains(*name));
        let heads = match self.label {
            Label::Classes(_) => None,
            Label::Numeric(numbers) => Some(regression_heads(numbers, recipe.log)),
        };
        let texts = self.features.names(|spec| spec["type"] == "text");
        let combiners = Value::from_iter(texts.map(|name| (name, "sqrtn")));
        let combiners = (combiners != json!({})).then_some(combiners);
        if is_linear(self.label, self.features) {
            return json!({"preset": "linear", "combiners": combiners, "heads": heads});
        }
        json!({
            "preset": "wide_and_deep",
            "wide": wide,
            "deep": (!deep.is_empty() && deep != wide).then_some(&deep),
            "combiners": combiners,
            "hidden": if self.rows < 200_000 { [64, 64] } else { [128, 64] },
            "members": members,
            "dropout": recipe.dropout,
            "heads": heads,
        })
    }

    fn optimizer(&self, recipe: Recipe, members: u32, epochs: u64, step_rows: u64) -> Value {
        let short = |number: f64| rounded(number, number / 10.0);
        let per_row = |penalty: f64| short(penalty / self.rows as f64);
        let has = |kind: fn(&Value) -> bool| self.features.names(kind).next().is_some();
        let wide = if is_linear(self.label, self.features) {
            ""
        } else {
            "wide/"
        };
        let mut groups =
            vec![json!({"variables": format!("{wide}bias"), "learning_rate": 0.01, "l2": 0})];
        if has(|spec| spec["type"] == "numeric") {
            let rate = 0.02 * (USUAL_WIDTH / self.features.width as f64).sqrt().min(1.0);
            groups.push(json!({"variables": "wide/dense/*", "learning_rate": short(rate), "l2": per_row(LINEAR_PENALTY)}));
        }
        if has(|spec| spec["boundaries"].is_array()) {
            groups.push(json!({"variables": "deep/number/*", "l2": per_row(recipe.penalty / 4.0)}));
        }
        // FTRL's penalty is on the sum of all steps' losses, so it holds back rare ids the most.
        let curvature = if matches!(self.label, Label::Numeric(_)) {
            4.0
        } else {
            1.0
        };
        // `size` is that of an id's input: 1, or about a sixth for one word among many.
        let ftrl = |pattern: &str, size: f64| {
            json!({
                "variables": format!("{wide}embedding/{pattern}"),
                "type": "ftrl",
                "learning_rate": short(0.2 / size),
                "initial_accumulator": short((4.0 / step_rows as f64).powi(2).min(0.001) * size * size),
                "l2": short(curvature * epochs as f64 / step_rows as f64 * size * size),
                "schedule": {"type": "constant"},
            })
        };
        let texts = self.features.names(|spec| spec["type"] == "text");
        groups.extend(texts.map(|name| ftrl(&glob::Pattern::escape(name), 1.0 / 6.0)));
        if has(|spec| spec["type"] != "numeric" && spec["type"] != "text") {
            groups.push(ftrl("*", 1.0));
        }
        json!({
            "type": "adam",
            "learning_rate": if self.rows < 2_000 { 0.01 } else { 0.005 },
            // Under L2 alone, idle weights shrink until their products are denormal, and slow.
            "l1": 1e-7,
            // The loss is the members' mean.
            "l2": per_row(recipe.penalty / f64::from(members)),
            "schedule": {"type": "cosine", "final_factor": 0.02},
            "groups": groups,
        })
    }
}

pub fn regression_heads(labels: &Distribution, log: bool) -> Value {
    let logarithms = log.then(|| labels.logarithms());
    let labels = logarithms.as_ref().unwrap_or(labels);
    let [mean, deviation] =
        [labels.mean, labels.deviation].map(|x| rounded(x, labels.deviation / 100.0));
    let mut head = json!({"type": "regression", "mean": mean, "deviation": deviation, "log": log.then_some(true)});
    drop_nulls(&mut head);
    json!([head])
}
