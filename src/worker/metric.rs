//! Whether the evaluation rows can give `evaluate.metric`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use ndarray::Array2;
use serde_json::json;

use super::WorkerContext;
use crate::job::Metric;
use crate::model::{MetricAccumulator, Outputs};

const MAX_LISTED: usize = 16;

impl WorkerContext {
    /// Scores outputs of zero until the metric has a value, which the first batch mostly gives.
    /// A Python model runs that batch in any case, so that no mistake in it waits for an epoch's end.
    pub fn check_metric(&self) -> Result<()> {
        let (spec, model) = (&self.job.evaluate, self.engine.description());
        let mut means = BTreeMap::new();
        if let Some(python) = self
            .engine
            .python()
            .filter(|_| self.plan.eval_batches() > 0)
        {
            means = python
                .rehearse_evaluation(&self.eval_batch(0)?, &self.layout)?
                .means;
        }
        if !spec.decides() || means.contains_key(&spec.metric.0) || spec.metric == Metric::default()
        {
            return Ok(());
        }
        let wanted = spec.metric.independent_of_predictions();
        let most = if model.heads.is_empty() {
            1
        } else {
            usize::MAX
        };
        let (batches, mut sums) = (
            self.plan.eval_batches().min(most),
            MetricAccumulator::default(),
        );
        for done in 1..=batches {
            let batch = self.eval_batch(done - 1)?;
            let heads = model.heads.iter();
            let outputs = Outputs {
                heads: (heads.map(|head| Array2::zeros((batch.rows, head.width)))).collect(),
                watched: Vec::new(),
                means: means.clone(),
            };
            sums.merge(&model.score(outputs, &batch));
            // Some metrics sort all the rows so far.
            let is_due = done.is_power_of_two() || done == batches;
            if is_due && wanted.value(&json!(model.metrics(&sums))).is_some() {
                return Ok(());
            }
        }
        let found = Metric::all_in(&json!(model.metrics(&sums)));
        let names = Vec::from_iter(found.iter().map(|(metric, _)| metric.0.as_str()));
        bail!(
            "evaluate.metric is {:?}, which this model cannot give on these evaluation rows{}; choose one of {}",
            spec.metric.0,
            needs(&wanted.0),
            crate::model::name_list(&names, MAX_LISTED)
        )
    }
}

fn needs(metric: &str) -> &'static str {
    match metric.rsplit('.').next() {
        Some("auc") => " (it needs two classes, and rows of both)",
        Some("group_auc") => " (it needs two classes, and a data.group with rows of both)",
        Some("pr_auc") => " (it needs two classes, and a row of the positive one)",
        Some("recall") => " (it needs a row of that class, or of the positive one)",
        Some("top_k_accuracy") => " (it needs a head with top_k)",
        _ => "",
    }
}
