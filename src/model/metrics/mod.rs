//! Sums that merge across batches and workers, and the metrics that follow from them.

mod classes;
mod groups;
mod regression;

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::{Head, Watched};
use crate::data::Batch;
use classes::{BestF1, Calibration, ClassMetrics};
pub use classes::{CalibrationSums, ConfusionMatrix, LogitHistogram};
pub use groups::GroupAuc;
pub use regression::RegressionSums;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MetricAccumulator {
    rows: u64,
    /// Of all rows together. Each of the sums below counts a row by its weight.
    weight: f64,
    #[serde(deserialize_with = "null_as_nan")]
    pub(super) loss: f64,
    pub(super) regression: RegressionSums,
    #[serde(deserialize_with = "null_as_nan")]
    pub(super) log_loss: f64,
    pub(super) in_top_k: f64,
    pub(super) groups: GroupAuc,
    /// Of each head after the first.
    pub(super) others: Vec<MetricAccumulator>,
    pub(super) confusion: ConfusionMatrix,
    pub(super) histogram: LogitHistogram,
    pub(super) calibration: CalibrationSums,
    #[serde(deserialize_with = "nulls_as_nan")]
    pub(super) watched: Watched,
    means: BTreeMap<String, Mean>,
}

/// Of one of a Python model's own metrics, over the batches that gave it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mean {
    #[serde(deserialize_with = "null_as_nan")]
    sum: f64,
    rows: u64,
}

/// What does not apply to the model, or is undefined on these rows, is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Metrics {
    pub rows: u64,
    pub loss: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mae: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r2: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pr_auc: Option<f64>,
    /// The cross-entropy alone, without smoothing or other heads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_auc: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k_accuracy: Option<f64>,
    /// Like `recall`: that of the second of two classes, or else the mean over the classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recall: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_f1: Option<BestF1>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub classes: Option<Vec<ClassMetrics>>,
    /// A row for each label and a column for each prediction, in the order of `classes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confusion_matrix: Option<Vec<Vec<f64>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    /// Of each head after the first.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub heads: BTreeMap<String, Metrics>,
    /// A Python model's own. In a JSON value they replace the fields of the same name.
    #[serde(flatten)]
    pub means: BTreeMap<String, f64>,
}

impl MetricAccumulator {
    pub(super) fn new(batch: &Batch, loss: f64) -> Self {
        Self {
            rows: batch.rows as u64,
            weight: (0..batch.rows)
                .map(|row| f64::from(batch.weight(row)))
                .sum(),
            loss,
            ..Self::default()
        }
    }

    pub(super) fn set_means(&mut self, means: BTreeMap<String, f64>) {
        let rows = self.rows;
        let sums = means.into_iter().map(|(name, mean)| {
            (
                name,
                Mean {
                    sum: mean * rows as f64,
                    rows,
                },
            )
        });
        self.means = sums.collect();
    }

    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.weight += other.weight;
        self.loss += other.loss;
        self.regression.merge(&other.regression);
        self.confusion.merge(&other.confusion);
        self.histogram.merge(&other.histogram);
        self.log_loss += other.log_loss;
        self.in_top_k += other.in_top_k;
        self.groups.merge(&other.groups);
        self.others
            .resize_with(other.others.len().max(self.others.len()), Self::default);
        self.others
            .iter_mut()
            .zip(&other.others)
            .for_each(|(sum, other)| sum.merge(other));
        self.calibration.merge(&other.calibration);
        for (name, other) in &other.means {
            let mean = self.means.entry(name.clone()).or_default();
            (mean.sum, mean.rows) = (mean.sum + other.sum, mean.rows + other.rows);
        }
        if self.watched.is_empty() {
            self.watched.clone_from(&other.watched);
        }
    }

    /// Without what grows with the rows, for sums that are sent several times a second.
    pub fn condensed(mut self) -> Self {
        self.histogram.coarsen();
        (self.groups, self.others, self.watched) = Default::default();
        self
    }

    /// The watched layers at the first row that was counted.
    pub fn watched(&self) -> &[(String, Vec<f32>)] {
        &self.watched
    }

    pub(super) fn metrics(&self, head: Option<&Head>) -> Metrics {
        let means = self.means.iter();
        let mut metrics = Metrics {
            rows: self.rows,
            means: means
                .map(|(name, mean)| (name.clone(), mean.sum / mean.rows as f64))
                .collect(),
            ..Metrics::default()
        };
        let Some(head) = head.filter(|_| self.weight != 0.0) else {
            return metrics;
        };
        metrics.loss = self.loss / self.weight;
        let Some(names) = head.classes() else {
            metrics.rmse = Some(self.regression.rmse());
            metrics.mae = Some(self.regression.mae());
            metrics.r2 = self.regression.r2();
            return metrics;
        };
        let classes = self.confusion.by_class(names);
        let confusion_matrix = self.confusion.matrix(names.len());
        Metrics {
            accuracy: Some(self.confusion.correct() / self.weight),
            auc: self.histogram.auc(),
            log_loss: Some(self.log_loss / self.weight),
            group_auc: self.groups.auc(),
            top_k_accuracy: head.top_k.map(|_| self.in_top_k / self.weight),
            pr_auc: self.histogram.average_precision(),
            precision: overall(&classes, |class| class.precision),
            recall: overall(&classes, |class| class.recall),
            best_f1: self.histogram.best_f1(),
            classes: confusion_matrix.is_some().then_some(classes),
            confusion_matrix,
            calibration: self.calibration.calibration(),
            ..metrics
        }
    }
}

/// The mean is over the classes that were present or predicted, and an undefined value counts as 0.
fn overall(classes: &[ClassMetrics], value: fn(&ClassMetrics) -> Option<f64>) -> Option<f64> {
    if let [_, positive] = classes {
        return value(positive);
    }
    let seen = classes
        .iter()
        .filter(|class| class.precision.or(class.recall).is_some());
    Some(seen.clone().filter_map(value).sum::<f64>() / seen.count() as f64)
}

/// JSON writes what is not finite as null. A model that diverged must still be able to say so.
fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

fn nulls_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Watched, D::Error> {
    let layers = Vec::<(String, Vec<Option<f32>>)>::deserialize(deserializer)?;
    let numbers = |values: Vec<Option<f32>>| values.iter().map(|v| v.unwrap_or(f32::NAN)).collect();
    Ok(layers
        .into_iter()
        .map(|(name, values)| (name, numbers(values)))
        .collect())
}
