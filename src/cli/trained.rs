//! What `eval` and `predict` share: a model read from its folder, and the rows that it is given.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::flags::PythonFlags;
use crate::data::{self, Batch, Schema};
use crate::distributed::checkpoint::{Manifest, ModelDir, Reader};
use crate::engine::python::{EVAL, PythonEngine, Rows};
use crate::engine::{self, Python, TrainedModel};
use crate::job::{Job, TextEncoding};
use crate::model::Record;

/// `data` is the command's DATA, which for a Python dataset names a split.
pub fn open(
    path: &Path,
    flags: &PythonFlags,
    data: Option<&Path>,
    data_root: Option<&Path>,
) -> Result<(Record, Manifest, TrainedModel)> {
    let (mut record, manifest, weights) = ModelDir::at(path).open_model(Reader::open)?;
    let (config, interpreter) = (flags.config.as_deref(), flags.python.as_deref());
    let python = Python::for_model(&record.job, config, data_root, interpreter)?;
    let (
        Record {
            job, survey, model, ..
        },
        python,
    ) = (&mut record, python.for_split(&split(data)));
    if job.has_dataset() {
        // It may have other rows by now.
        *survey = PythonEngine::start(job, Schema::default(), &python)?.survey(&split(data))?;
    }
    let engine = engine::build(job, survey, model.as_ref(), &python)?;
    let model = TrainedModel::new(engine, weights)
        .with_context(|| format!("checkpoint {} in {}", manifest.name, path.display()))?;
    Ok((record, manifest, model))
}

fn split(data: Option<&Path>) -> Cow<'_, str> {
    data.map_or(EVAL.into(), Path::to_string_lossy)
}

/// The batches of the split that `data` names, if the job has a Python dataset.
pub fn dataset_batches<'a>(
    job: &Job,
    model: &'a TrainedModel,
    data: Option<&'a Path>,
) -> Option<impl Iterator<Item = Result<Batch>> + Send + use<'a>> {
    let python = model.engine.python().filter(|_| job.has_dataset())?;
    let (split, size) = (split(data), u64::from(job.train.batch_size));
    let rows = python.length(&split);
    Some((0..rows.div_ceil(size)).map(move |number| {
        let indices = number * size..rows.min((number + 1) * size);
        Ok(python
            .load(&[Rows::to_score(&split, number, indices)])?
            .remove(0))
    }))
}

/// The rows of a file, folder or glob, encoded as the training rows were.
pub fn batches(
    record: &Record,
    path: &Path,
    encoding: Option<TextEncoding>,
    purpose: data::Purpose,
) -> Result<data::Stream> {
    let Record { job, survey, .. } = record;
    ensure!(
        job.has_data(),
        "this model was trained without data, so it has no use for {}; see its weights with `gradwell inspect`",
        path.display()
    );
    // `data.encoding` is that of the job's own files.
    let mut job = job.clone();
    job.data
        .iter_mut()
        .for_each(|data| data.encoding = encoding);
    data::stream(&job, survey, path, purpose, job.train.batch_size as usize)
}
