//! `eval --importance`: what it costs a model when a column's values are shuffled among the rows.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};

use crate::data::{Batch, Shuffler};
use crate::engine::TrainedModel;
use crate::job::{FeatureSpec, Job, Metric};
use crate::kernels::mix;
use crate::model::{MetricAccumulator, Record};

const MAX_ROWS: usize = 50_000;
const MAX_BYTES: usize = 256 << 20;
/// Few rows are shuffled several times, until this many are scored.
const ENOUGH_ROWS: usize = 10_000;
const MAX_SHUFFLES: usize = 10;
/// The first of these that a model has is reported beside its loss.
const SCORES: [&str; 3] = ["auc", "r2", "accuracy"];

/// A random choice of the batches that it is offered, within the limits above.
pub struct Sample {
    /// By a draw for each.
    batches: BTreeMap<u64, Batch>,
    offered: u64,
    room: usize,
    rows: usize,
}

impl Sample {
    pub fn new(Record { job, survey, .. }: &Record) -> Self {
        Self {
            batches: BTreeMap::new(),
            offered: 0,
            room: MAX_ROWS.min(MAX_BYTES / survey.batch_row_bytes(job).max(1)),
            rows: 0,
        }
    }

    pub fn offer(&mut self, batch: Batch) {
        self.rows += batch.rows;
        self.batches.insert(mix(0, self.offered), batch);
        self.offered += 1;
        while self.rows > self.room && self.batches.len() > 1 {
            self.rows -= self.batches.pop_last().map_or(0, |(_, batch)| batch.rows);
        }
    }

    /// An entry for each column, the costliest first.
    pub fn importance(self, job: &Job, model: &TrainedModel) -> Result<Vec<Value>> {
        let batches = Vec::from_iter(self.batches.into_values());
        let metrics = |batches: &mut dyn Iterator<Item = Batch>| {
            let mut sums = MetricAccumulator::default();
            for batch in batches {
                sums.merge(&model.score(&batch)?);
            }
            anyhow::Ok(json!(model.description().metrics(&sums)))
        };
        let value = |name: &str, metrics: &Value| Metric(name.into()).value(metrics);
        let intact = metrics(&mut batches.iter().cloned())?;
        let score = SCORES
            .into_iter()
            .find(|name| value(name, &intact).is_some());
        let seeds = 0..ENOUGH_ROWS.div_ceil(self.rows).min(MAX_SHUFFLES) as u64;
        let shufflers = Vec::from_iter(seeds.map(|seed| Shuffler::new(job, &batches, seed)));
        let mut entries = Vec::new();
        for column in BTreeSet::from_iter(job.features.iter().flat_map(FeatureSpec::sources)) {
            let shuffled = metrics(&mut shufflers.iter().flat_map(|it| it.batches(column)))?;
            let change = |name| Some(value(name, &shuffled)? - value(name, &intact)?);
            let mut entry = json!({"column": column, "loss_increase": change("loss")});
            if let Some(name) = score {
                entry[format!("{name}_decrease")] = json!(change(name).map(|change| 0.0 - change));
            }
            entries.push(entry);
        }
        let cost = |entry: &Value| entry["loss_increase"].as_f64().unwrap_or(f64::INFINITY);
        entries.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
        Ok(entries)
    }
}
