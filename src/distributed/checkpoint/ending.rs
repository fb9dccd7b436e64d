//! What an earlier run has left: a finished model, or nothing worth keeping.

use anyhow::Result;
use serde_json::Value;

use super::{Damaged, Manifest, ModelDir};

impl ModelDir {
    /// The summary, if it says that the job has finished.
    pub fn finished_summary(&self) -> Result<Option<Value>> {
        Ok(self.summary()?.filter(|it| it["status"] == "finished"))
    }

    /// If the job has finished, the step of its model. No other checkpoint may stand in for that.
    pub fn final_step(&self) -> Result<Option<u64>> {
        let summary = self.finished_summary()?;
        Ok(summary.and_then(|it| it["best_step"].as_u64().or(it["global_step"].as_u64())))
    }

    /// Whether the job has finished, and every part of its model passes its checksum.
    pub fn has_final_model(&self) -> Result<bool> {
        let Some(step) = self.final_step()? else {
            return Ok(false);
        };
        let verify = |dir: &Self, manifest: &Manifest| {
            let is_final = manifest.ledger.count() == step;
            for part in manifest.parts.iter().filter(|_| is_final) {
                dir.read_part(part)?;
            }
            Ok(is_final)
        };
        Ok(matches!(self.read_model(verify)?, Some((_, true))))
    }

    /// Whether no checkpoint can hold a step, so that any job may begin here.
    pub fn is_untrained(&self) -> Result<bool> {
        for name in self.checkpoints()? {
            match self.read_manifest(name) {
                Ok(manifest) if manifest.reached() == 0 => {}
                Err(error) if !error.is::<Damaged>() => return Err(error),
                _ => return Ok(false),
            }
        }
        Ok(self.final_step()?.is_none())
    }
}
