//! What `eval`, `predict` and `inspect` share: a model read from its folder, and stdout.

#[cfg(test)]
mod tests;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::checkpoint::{ModelDir, Reader, Record};
use crate::data::{self, Batch};
use crate::kernels;
use crate::model::{Layout, Lookup, Model, Weights, Workspace};

use crate::storage;

pub fn model_dir(path: &Path) -> ModelDir {
    ModelDir::new(storage::open(path))
}

pub struct Trained {
    pub record: Record,
    pub model: Model,
    pub weights: Reader,
}

impl Trained {
    pub fn open(path: &Path) -> Result<Self> {
        let (record, manifest, weights) = model_dir(path).open_model(Reader::open)?;
        let model = Model::build(&record.job, &record.survey.schema(&record.job)?)?;
        ensure!(
            shapes(model.layout()) == shapes(&manifest.layout),
            "checkpoint {} in {} is not of the model that its job.json describes; restore the job.json it was trained with",
            manifest.name,
            path.display()
        );
        Ok(Self {
            record,
            model,
            weights,
        })
    }

    /// The rows of a file, folder or glob, encoded as the training rows were.
    pub fn batches(&self, path: &Path, labels: bool) -> Result<data::Stream> {
        let Record { job, survey, .. } = &self.record;
        ensure!(
            job.has_data(),
            "this model was trained without data, so it has no use for {}; see its weights with `gradwell inspect`",
            path.display()
        );
        data::stream(job, survey, path, labels, job.train.batch_size as usize)
    }

    /// Calls `pass`, which is [`Model::evaluate`] or [`Model::predict`], with the batch's weights.
    pub fn run<T>(
        &self,
        pass: fn(&Model, &mut Workspace, &Batch, &Lookup, Weights) -> T,
        workspace: &mut Workspace,
        batch: &Batch,
    ) -> Result<T> {
        let lookup = self.model.lookup(batch, 1);
        let tables = lookup.ids.iter().enumerate();
        let pulled = tables
            .map(|(table, ids)| self.weights.pull(table, ids))
            .collect::<Result<Vec<_>>>()?;
        let rows: Vec<_> = pulled.iter().map(Vec::as_slice).collect();
        let weights = Weights {
            dense: self.weights.dense(),
            frozen: &[],
            rows: &rows,
        };
        Ok(pass(&self.model, workspace, batch, &lookup, weights))
    }
}

/// A layout without its update rules, whose rates a resumed job may have changed.
fn shapes(layout: &Layout) -> Vec<(&str, &[usize])> {
    let variables = layout
        .variables
        .iter()
        .map(|variable| (&*variable.name, &*variable.shape));
    let tables = layout
        .tables
        .iter()
        .map(|table| (&*table.name, std::slice::from_ref(&table.dim)));
    variables.chain(tables).collect()
}

pub fn use_every_core() {
    kernels::set_threads(crate::cluster::cores(&crate::cluster::process_env));
}

pub fn to_stdout(print: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    print(&mut out)?;
    Ok(out.flush()?)
}

/// Fails with a plain I/O error, by which the caller can tell a closed pipe.
pub fn write_json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}
