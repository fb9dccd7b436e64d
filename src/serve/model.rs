//! One checkpoint of one job, and its answer to a request's body.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use http::{HeaderName, HeaderValue};
use serde_json::Value;

use super::limits::MAX_INSTANCES;
use super::refusal::Refusal;
use crate::data::{Batch, InstanceEncoder};
use crate::distributed::checkpoint::{Manifest, Reader};
use crate::engine::{self, Engine, Python, TrainedModel};
use crate::model::{Column, Record, write_json_row};

const FORM: &str = r#"send {"instances": [{COLUMN: VALUE, ...}, ...]}"#;

/// What all checkpoints of a job share.
pub struct ServedJob {
    pub record: Record,
    /// `None` for a Python dataset.
    pub encoder: Option<InstanceEncoder>,
    engine: Arc<dyn Engine>,
    /// Empty without heads, where only a prediction shows how wide it is.
    columns: Vec<Column>,
}

impl ServedJob {
    pub fn new(record: Record, python: Python) -> Result<Self> {
        let Record { job, survey, .. } = &record;
        ensure!(
            job.has_data() || job.has_dataset(),
            "this model was trained without data, so it has no use for requests; see its weights with `gradwell inspect`"
        );
        let engine = engine::build(job, survey, record.model.as_ref(), &python.for_requests())?;
        engine.python().map_or(Ok(()), |it| it.check_serves())?;
        let encoder = job.has_data().then(|| InstanceEncoder::new(job, survey));
        Ok(Self {
            encoder: encoder.transpose()?,
            columns: engine.description().prediction_columns(),
            engine,
            record,
        })
    }

    fn instances(&self, body: &[u8]) -> Result<Vec<Value>, Refusal> {
        let bad = |problem: String| Refusal::bad_request(format!("{problem}; {FORM}"));
        let text = str::from_utf8(body).map_err(|error| {
            bad(format!(
                "the body is not UTF-8, from byte {}",
                error.valid_up_to()
            ))
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let document = match &self.encoder {
            Some(encoder) => encoder.read_json(text),
            None => serde_json::from_str(text),
        };
        let mut document =
            document.map_err(|error| bad(format!("the body is not JSON ({error})")))?;
        let signature = document.get("signature_name").and_then(Value::as_str);
        if signature.is_some_and(|name| !matches!(name, "" | "serving_default")) {
            return Err(bad("the only signature_name is serving_default".into()));
        }
        match document.get_mut("instances").map(Value::take) {
            Some(Value::Array(all)) if all.len() > MAX_INSTANCES => {
                Err(Refusal::too_large(format!(
                    "{} instances are more than {MAX_INSTANCES}; send fewer at a time",
                    all.len()
                )))
            }
            Some(Value::Array(instances)) => Ok(instances),
            _ => Err(bad(r#"the body has no list under "instances""#.into())),
        }
    }
}

pub struct ServedModel {
    pub job: Arc<ServedJob>,
    pub trained: TrainedModel,
    pub manifest: Manifest,
    pub step: u64,
    pub loaded_at: SystemTime,
    /// They name it in each answer.
    pub headers: [(HeaderName, HeaderValue); 2],
}

impl ServedModel {
    pub fn new(job: Arc<ServedJob>, manifest: Manifest, weights: Reader) -> Result<Self> {
        let (checkpoint, step) = (manifest.name, manifest.ledger.count());
        let trained = TrainedModel::new(job.engine.clone(), weights);
        Ok(Self {
            trained: trained.with_context(|| format!("checkpoint {checkpoint}"))?,
            headers: [
                (HeaderName::from_static("gradwell-step"), step.into()),
                (
                    HeaderName::from_static("gradwell-checkpoint"),
                    checkpoint.to_string().try_into()?,
                ),
            ],
            loaded_at: SystemTime::now(),
            job,
            manifest,
            step,
        })
    }

    /// The JSON, and how many predictions it has.
    pub fn answer(&self, body: &[u8], most_bytes: usize) -> Result<(Vec<u8>, usize), Refusal> {
        let instances = self.job.instances(body)?;
        let (mut json, mut count) = (br#"{"predictions":["#.to_vec(), 0);
        let take = &mut |batch: Batch| {
            let rows = self.trained.predict(&batch)?;
            let by_width = self
                .job
                .columns
                .is_empty()
                .then(|| Column::of_values(rows[0].len()));
            for cells in &rows {
                json.extend((count > 0).then_some(b','));
                write_json_row(
                    &mut json,
                    by_width.as_ref().unwrap_or(&self.job.columns),
                    cells,
                )?;
                count += 1;
                ensure!(
                    json.len() <= most_bytes,
                    Refusal::too_large(format!(
                        "the answer is larger than {} MiB; send fewer than {count} instances, or raise --max_request_mb",
                        most_bytes >> 20
                    ))
                );
            }
            Ok(())
        };
        match (&self.job.encoder, self.job.engine.python()) {
            (Some(encoder), _) => encoder.each_batch(instances, body.len(), take)?,
            (None, Some(python)) => python.each_batch(&instances, take)?,
            (None, None) => unreachable!("a job has data or a dataset"),
        }
        json.extend(b"]}\n");
        Ok((json, count))
    }
}
