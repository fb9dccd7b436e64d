//! Reads the data as training will, so that a job which is printed also trains.

use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::Value;
use tracing::subscriber::{NoSubscriber, with_default};
use tracing::warn;

use super::sample_table::MAX_BROKEN_SHARE;
use crate::data::{self, READ_BYTES, Split, Survey};
use crate::export::check_onnx;
use crate::job::Job;

/// Allows for a few bad rows that the guesses missed, and fails at more. Data too large to be read
/// in full is left to training.
pub fn verify(written: &mut Value) -> Result<()> {
    let (job, root) = (Job::from_value(written.clone())?, Path::new("/"));
    let files = data::list_files(&job, root)?;
    if files.iter().map(|file| file.size).sum::<u64>() > READ_BYTES {
        return Ok(());
    }
    let mut lenient = job.clone();
    if let Some(data) = &mut lenient.data {
        data.max_bad_rows = u64::MAX;
    }
    let read = |file| {
        with_default(NoSubscriber::new(), || {
            data::survey_file(&lenient, root, file)
        })
    };
    let parts: Vec<_> = files.par_iter().map(read).collect::<Result<_>>()?;
    let survey = match Survey::merge(&job, parts.clone()) {
        Ok(survey) => survey,
        Err(error) => {
            let Ok(survey) = Survey::merge(&lenient, parts) else {
                return Err(error);
            };
            let allowed = job.data.as_ref().map_or(0, |data| data.max_bad_rows);
            let (bad, rows) = (survey.bad_rows(), survey.rows(Split::Train));
            if (bad - allowed) as f64 > (MAX_BROKEN_SHARE * rows as f64).max(1.0) {
                return Err(error.context("no job fits; fix the data, or see --skip"));
            }
            warn!("data.max_bad_rows is set to {bad}, since otherwise {error}");
            written["data"]["max_bad_rows"] = bad.into();
            survey
        }
    };
    if let Err(error) = check_onnx(&job, &data::feature_encodings(&job, &survey)?) {
        warn!("export will refuse ONNX: {error}");
    }
    Ok(())
}
