//! Scoring a checkpoint from `model_dir` alone.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::{Host, member};
use crate::checkpoint::{Damaged, Manifest, ModelDir, Reader, Record};
use crate::control::{Kit, Pulled, Scored};

use crate::model::Tally;
use crate::protocol::{Blob, Brief, Code, Name, Outcome, Tensors};

impl Host {
    /// Scores the oldest checkpoint that is later than `after`.
    pub(super) fn score(
        &self,
        path: &str,
        data_root: Option<String>,
        after: Option<Name>,
    ) -> Result<Scored> {
        let model_dir = self.model_dir(path);
        let is_led = model_dir.latest_claim()?.is_some_and(|(.., held)| held);
        let Some(name) = model_dir
            .checkpoints()?
            .into_iter()
            .rfind(|&name| Some(name) > after)
        else {
            let failed = model_dir
                .summary()?
                .filter(|summary| summary["status"] == "failed");
            let failure = failed.map(|summary| {
                let is_retried = summary["exit_code"] == Code::PeerAway as u8;
                let reason = summary["stop_reason"].as_str().unwrap_or_default();
                Outcome::new(
                    if is_retried {
                        Code::PeerAway
                    } else {
                        Code::Failed
                    },
                    format!("the job failed: {reason}"),
                )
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
        let kit = self.scoring_kit(record, data_root)?;
        let line = match model_dir
            .read_manifest(name)
            .and_then(|m| score(&model_dir, &kit, &m))
        {
            Ok(line) => Some(line),
            Err(error) if error.is::<Damaged>() => {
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

    fn scoring_kit(&self, record: Record, data_root: Option<String>) -> Result<Arc<Kit>> {
        let mut kit = self.scoring.lock();
        if let Some(kit) = &*kit {
            return Ok(kit.clone());
        }
        let data_root = data_root.unwrap_or(record.data_root);
        let brief = Brief {
            job: record.job,
            survey: Some(record.survey),
            data_root,
            shards: 1,
        };
        let new = member::equip(&brief, &brief.data_root)?;
        ensure!(
            new.blueprint.plan.eval_batches() > 0,
            "the job has no rows for an evaluator to score; set data.eval or data.holdout"
        );
        Ok(kit.insert(new).clone())
    }
}

fn score(model_dir: &ModelDir, kit: &Kit, manifest: &Manifest) -> Result<Value> {
    let reader = Reader::open(model_dir, manifest)?;
    let (dense, frozen) = reader
        .dense()
        .split_at(kit.blueprint.model.layout().trained_len());
    let (dense, frozen) = (Blob::new(dense.to_vec()), Arc::new(frozen.to_vec()));
    let mut tally = Tally::default();
    for batch in 0..kit.blueprint.plan.eval_batches() {
        let unit = member::read_eval(kit, batch)?;
        let mut weights = Tensors(vec![dense.clone()]);
        for (table, ids) in unit.ids[0].iter().enumerate() {
            weights.0.push(Blob::new(reader.pull(table, ids.values())?));
        }
        let pulled = Pulled {
            answers: Arc::new([weights]),
            frozen: frozen.clone(),
            position: 0,
        };
        tally.merge(&member::evaluate(kit, &unit, &pulled)?);
    }
    let metrics = kit.blueprint.model.metrics(&tally);
    Ok(
        json!({"checkpoint": manifest.name.to_string(), "global_step": manifest.ledger.count(), "eval": metrics}),
    )
}
