//! A head's scores and predictions.

use ndarray::ArrayView2;

use super::{Head, Objective, Softmax, mean_error, sigmoid, softplus};
use crate::data::Batch;
use crate::job::RegressionLoss;
use crate::kernels::rows;
use crate::model::metrics::{
    CalibrationSums, ConfusionMatrix, GroupAuc, LogitHistogram, MetricAccumulator, RegressionSums,
};
use crate::model::{Cell, Column};

impl Head {
    pub fn score(&self, outputs: ArrayView2<f32>, batch: &Batch) -> MetricAccumulator {
        let mut sums = MetricAccumulator::new(batch, self.loss(outputs, batch, None));
        let rows = rows(outputs).enumerate();
        let weight = |row| f64::from(batch.weight(row));
        let classes = match &self.objective {
            Objective::Binary(classes) | Objective::MultiClass(classes) => classes.len(),
            Objective::Regression(_, target) => {
                for (row, outputs) in rows {
                    let predictions = Vec::from_iter(outputs.iter().map(|&x| self.unscaled(x)));
                    let target = target.of_row(self.labels(batch), row);
                    let error = |loss| weight(row) * mean_error(loss, &predictions, target);
                    sums.regression.merge(&RegressionSums {
                        weight: weight(row),
                        squared_error: error(RegressionLoss::SquaredError),
                        absolute_error: error(RegressionLoss::AbsoluteError),
                        label_mean: target.into(),
                        label_squares: 0.0,
                    });
                }
                return sums;
            }
        };
        let rows =
            rows.map(|(row, logits)| (logits, self.labels(batch)[row] as usize, weight(row)));
        for (logits, label, weight) in rows.clone() {
            sums.log_loss += weight
                * f64::from(match logits {
                    [logit] => softplus(if label == 1 { -logit } else { *logit }),
                    _ => Softmax::new(logits).cross_entropy(logits[label]),
                });
            let is_ahead = |&(at, &logit): &(usize, &f32)| {
                logit > logits[label] || (logit == logits[label] && at < label)
            };
            let rank = || logits.iter().enumerate().filter(is_ahead).count();
            if self.top_k.is_some_and(|top| rank() < top) {
                sums.in_top_k += weight;
            }
        }
        let decided = rows
            .clone()
            .map(|(logits, label, weight)| (label, class_of(logits), weight));
        sums.confusion = ConfusionMatrix::of(decided, classes);
        if classes == 2 {
            let ranked = rows.map(|(logits, label, weight)| match *logits {
                [negative, positive] => (positive - negative, label == 1, weight),
                _ => (logits[0], label == 1, weight),
            });
            sums.histogram = LogitHistogram::of(ranked.clone());
            sums.groups = GroupAuc::of(&batch.groups, ranked.clone());
            sums.calibration = CalibrationSums::of(
                ranked.map(|(logit, positive, weight)| (sigmoid(logit), positive, weight)),
            );
        } else {
            sums.calibration = CalibrationSums::of(rows.map(|(logits, label, weight)| {
                let best = class_of(logits);
                let probability = Softmax::new(logits).probability(logits[best]);
                (probability, best == label, weight)
            }));
        }
        sums
    }

    pub fn columns(&self) -> Vec<Column> {
        let names = match &self.objective {
            Objective::Regression(..) => return Column::of_values(self.width),
            Objective::Binary(_) => vec!["probability".into()],
            Objective::MultiClass(classes) => {
                Vec::from_iter(classes.iter().map(|class| format!("probability_{class}")))
            }
        };
        let probabilities = names.into_iter().map(Column::number);
        [Column::text("prediction".into())]
            .into_iter()
            .chain(probabilities)
            .collect()
    }

    /// Appends one row's cells.
    pub fn predict<'a>(&'a self, outputs: &[f32], cells: &mut Vec<Cell<'a>>) {
        match &self.objective {
            Objective::Regression(..) => {
                cells.extend(outputs.iter().map(|&x| Cell::Number(self.unscaled(x))))
            }
            Objective::Binary(classes) => {
                cells.push(Cell::Text(&classes[class_of(outputs)]));
                cells.push(Cell::Number(sigmoid(outputs[0])));
            }
            Objective::MultiClass(classes) => {
                let softmax = Softmax::new(outputs);
                cells.push(Cell::Text(&classes[class_of(outputs)]));
                cells.extend(
                    outputs
                        .iter()
                        .map(|&x| Cell::Number(softmax.probability(x))),
                );
            }
        }
    }
}

/// The likeliest class, or the first of several.
fn class_of(logits: &[f32]) -> usize {
    match logits {
        [logit] => usize::from(*logit > 0.0),
        _ => (1..logits.len()).fold(
            0,
            |best, at| if logits[at] > logits[best] { at } else { best },
        ),
    }
}
