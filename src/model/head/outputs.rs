//! A head's scores and predictions.

use super::{Head, Softmax, Task, mean_error, softplus};
use crate::data::Batch;
use crate::job::RegressionLoss;
use crate::model::Tally;
use crate::model::classes::{Confusion, Ranking, Reliability};
use crate::model::groups::Groups;
use crate::model::layers::sigmoid;

impl Head {
    /// Fills in the sums of a new tally, other than its loss.
    pub fn score(&self, outputs: &[f32], batch: &Batch, tally: &mut Tally) {
        let rows = outputs.chunks_exact(self.width).enumerate();
        let weight = |row| f64::from(batch.weight(row));
        let classes = match &self.task {
            Task::Binary(classes) | Task::MultiClass(classes) => classes.len(),
            Task::Regression(_, target) => {
                let squared = |(row, outputs): (usize, &[f32])| {
                    let predictions = Vec::from_iter(outputs.iter().map(|&x| self.unscaled(x)));
                    let target = target.of_row(self.labels(batch), row);
                    weight(row) * mean_error(RegressionLoss::SquaredError, &predictions, target)
                };
                tally.squared_error = rows.map(squared).sum();
                return;
            }
        };
        let rows =
            rows.map(|(row, logits)| (logits, self.labels(batch)[row] as usize, weight(row)));
        for (logits, label, weight) in rows.clone() {
            tally.log_loss += weight
                * f64::from(match logits {
                    [logit] => softplus(if label == 1 { -logit } else { *logit }),
                    _ => Softmax::new(logits).surprise(logits[label]),
                });
            let is_ahead = |&(at, &logit): &(usize, &f32)| {
                logit > logits[label] || (logit == logits[label] && at < label)
            };
            if self
                .top_k
                .is_some_and(|top| logits.iter().enumerate().filter(is_ahead).count() < top)
            {
                tally.in_top_k += weight;
            }
        }
        let decided = rows
            .clone()
            .map(|(logits, label, weight)| (label, class_of(logits), weight));
        tally.confusion = Confusion::of(decided, classes);
        if classes == 2 {
            let ranked = rows.map(|(logits, label, weight)| match *logits {
                [negative, positive] => (positive - negative, label == 1, weight),
                _ => (logits[0], label == 1, weight),
            });
            tally.ranking = Ranking::of(ranked.clone());
            tally.groups = Groups::of(&batch.groups, ranked.clone());
            tally.reliability = Reliability::of(
                ranked.map(|(logit, positive, weight)| (sigmoid(logit), positive, weight)),
            );
        } else {
            tally.reliability = Reliability::of(rows.map(|(logits, label, weight)| {
                let best = class_of(logits);
                (
                    Softmax::new(logits).probability(logits[best]),
                    best == label,
                    weight,
                )
            }));
        }
    }

    pub fn columns(&self) -> Vec<String> {
        let mut columns = vec!["prediction".to_string()];
        match &self.task {
            Task::Regression(..) => {
                columns.extend((1..self.width).map(|at| format!("prediction_{at}")))
            }
            Task::Binary(_) => columns.push("probability".to_string()),
            Task::MultiClass(classes) => {
                columns.extend(classes.iter().map(|class| format!("probability_{class}")));
            }
        }
        columns
    }

    /// Appends one row's cells.
    pub fn predict(&self, outputs: &[f32], cells: &mut Vec<String>) {
        match &self.task {
            Task::Regression(..) => {
                cells.extend(outputs.iter().map(|&output| cell(self.unscaled(output))))
            }
            Task::Binary(classes) => {
                cells.extend([
                    classes[class_of(outputs)].clone(),
                    cell(sigmoid(outputs[0])),
                ]);
            }
            Task::MultiClass(classes) => {
                let softmax = Softmax::new(outputs);
                cells.push(classes[class_of(outputs)].clone());
                cells.extend(
                    outputs
                        .iter()
                        .map(|&logit| cell(softmax.probability(logit))),
                );
            }
        }
    }
}

/// The shortest text that reads back as `value`, with an exponent only to save a run of zeros.
fn cell(value: f32) -> String {
    match value.abs() {
        0.0 => "0".to_string(),
        ..1e-6 => format!("{value:e}"),
        _ => value.to_string(),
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
