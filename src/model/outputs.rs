//! An engine's outputs, and the scores and predictions that the heads make of them.

use std::collections::BTreeMap;

use ndarray::Array2;

use super::{Cell, Column, MetricAccumulator, Metrics, ModelDescription};
use crate::data::Batch;
use crate::kernels::rows;

pub use crate::distributed::control::WatchedValues as Watched;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainOutput {
    /// The mean over the batch.
    pub loss: f32,
    pub watched: Watched,
}

#[derive(Default)]
pub struct Outputs {
    /// For each head, [rows, width]. A model without heads predicts one such array.
    pub heads: Vec<Array2<f32>>,
    pub watched: Watched,
    /// A Python model's own loss and metrics, which take the place of the heads' of the same name.
    pub means: BTreeMap<String, f64>,
}

impl ModelDescription {
    /// Scores a batch with labels. The loss is that of all heads; the other metrics are each head's own.
    pub fn score(&self, outputs: Outputs, batch: &Batch) -> MetricAccumulator {
        let heads = self.heads.iter().zip(&outputs.heads);
        let mut scores = heads.map(|(head, outputs)| head.score(outputs.view(), batch));
        let mut first = scores
            .next()
            .unwrap_or_else(|| MetricAccumulator::new(batch, 0.0));
        for other in scores {
            first.loss += other.loss;
            first.others.push(other);
        }
        first.watched = outputs.watched;
        first.set_means(outputs.means);
        first
    }

    pub fn metrics(&self, sums: &MetricAccumulator) -> Metrics {
        let others = (1..).zip(self.heads.iter().skip(1)).zip(&sums.others);
        let named =
            others.map(|((at, head), sums)| (format!("head_{at}"), sums.metrics(Some(head))));
        Metrics {
            heads: named.collect(),
            ..sums.metrics(self.heads.first())
        }
    }

    pub fn prediction_columns(&self) -> Vec<Column> {
        let mut columns = Vec::new();
        for (index, head) in self.heads.iter().enumerate() {
            columns.extend(head.columns().into_iter().map(|column| Column {
                name: output_name(index, &column.name),
                ..column
            }));
        }
        columns
    }

    /// For each row, one cell for each of the [`Self::prediction_columns`].
    pub fn predictions(&self, outputs: &Outputs) -> Vec<Vec<Cell<'_>>> {
        let mut cells = vec![Vec::new(); outputs.heads[0].nrows()];
        for (at, outputs) in outputs.heads.iter().enumerate() {
            for (cells, outputs) in cells.iter_mut().zip(rows(outputs.view())) {
                match self.heads.get(at) {
                    Some(head) => head.predict(outputs, cells),
                    None => cells.extend(outputs.iter().copied().map(Cell::Number)),
                }
            }
        }
        cells
    }
}

/// What a head's column is called among those of all heads.
pub fn output_name(head: usize, column: &str) -> String {
    match head {
        0 => column.into(),
        _ => format!("head_{head}_{column}"),
    }
}
