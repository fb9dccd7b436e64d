//! Scoring a checkpoint from `model_dir` alone.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::Executor;
use crate::data::Dataset;
use crate::distributed::checkpoint::{Damaged, Manifest, ModelDir, Reader};
use crate::distributed::control::{Scored, Workload};
use crate::distributed::protocol::{CheckpointId, Code, Outcome};
use crate::engine::{self, TrainedModel};
use crate::job::DataRoot;
use crate::model::{MetricAccumulator, Record};
use crate::worker::WorkerContext;

impl Executor {
    /// Scores the oldest checkpoint that is later than `after`.
    pub(super) fn score(
        &self,
        path: &str,
        data_root: Option<DataRoot>,
        after: Option<CheckpointId>,
    ) -> Result<Scored> {
        let model_dir = self.model_dir(path);
        let is_led = model_dir.latest_claim()?.is_some_and(|(.., held)| held);
        // The next leader may put another job in its place.
        let is_discarded = !is_led && model_dir.is_untrained()?;
        let Some(name) = model_dir
            .checkpoints()?
            .into_iter()
            .rfind(|&name| Some(name) > after && !is_discarded)
        else {
            let failed = model_dir
                .summary()?
                .filter(|summary| summary["status"] == "failed");
            let failure = failed.map(|summary| {
                let is_retried = summary["exit_code"] == Code::PeerAway as u8;
                let reason = summary["stop_reason"].as_str().unwrap_or_default();
                let code = if is_retried {
                    Code::PeerAway
                } else {
                    Code::Failed
                };
                Outcome::new(code, format!("the job failed: {reason}"))
            });
            return Ok(Scored {
                is_led,
                failure,
                next: None,
            });
        };
        let Some(record) = model_dir.record()? else {
            bail!("{path} has checkpoints but no job.json")
        };
        let context = self.scoring_context(record, data_root)?;
        let scored = model_dir.read_manifest(name).and_then(|manifest| {
            if manifest.ledger.count() > context.plan().last_scored_step() {
                info!("passing over checkpoint {name}, which has trained on the held-out rows");
                return Ok(None);
            }
            score(&model_dir, &context, &manifest).map(Some)
        });
        let line = match scored {
            Ok(line) => line,
            // Not every file system calls a file missing that is deleted while it is read.
            Err(error) if error.is::<Damaged>() || !model_dir.checkpoints()?.contains(&name) => {
                info!("passing over checkpoint {name}, which was pruned or is damaged");
                None
            }
            Err(error) => return Err(error),
        };
        // The scores also go to stdout, so a folder that is read-only here is no obstacle.
        if let Some(Err(error)) = line.as_ref().map(|line| model_dir.put_score(name, line)) {
            warn!("{error:#}");
        }
        Ok(Scored {
            is_led,
            failure: None,
            next: Some((name, line)),
        })
    }

    fn scoring_context(
        &self,
        record: Record,
        data_root: Option<DataRoot>,
    ) -> Result<Arc<WorkerContext>> {
        let mut context = self.scoring.lock();
        if let Some(context) = &*context {
            return Ok(context.clone());
        }
        let data_root = record.data_root(data_root);
        let Record { job, survey, .. } = record;
        let engine = engine::build(&job, &survey, record.model.as_ref(), &self.python)?;
        let dataset = Arc::new(Dataset::open_for_eval(&job, &survey, data_root)?);
        let new = WorkerContext::new(job, &survey, engine, dataset, 1)?;
        ensure!(
            new.plan().eval_batches() > 0,
            "the job has no rows for an evaluator to score; {}",
            new.job().cure_for_no_eval_rows()
        );
        Ok(context.insert(new).clone())
    }
}

fn score(model_dir: &ModelDir, context: &WorkerContext, manifest: &Manifest) -> Result<Value> {
    let model = TrainedModel::new(context.engine.clone(), Reader::open(model_dir, manifest)?)
        .with_context(|| format!("checkpoint {}", manifest.name))?;
    let mut sums = MetricAccumulator::default();
    for batch in 0..context.plan().eval_batches() {
        sums.merge(&model.score(&context.eval_batch(batch)?)?);
    }
    let metrics = model.description().metrics(&sums);
    Ok(
        json!({"checkpoint": manifest.name.to_string(), "global_step": manifest.ledger.count(), "eval": metrics}),
    )
}
