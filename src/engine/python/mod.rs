//! The engine of a user's PyTorch model, which runs in a child process (`child/`).
//!
//! `host` says which file may run, `supervisor` keeps a `process` alive, and `describe` makes the
//! model's description. Weights and gradients pass through `memory`, and batches through `inputs`.

mod dataset;
mod describe;
mod host;
mod inputs;
mod instances;
mod local_optimizer;
mod memory;
mod process;
mod supervisor;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ndarray::{Array2, s};
use serde::Deserialize;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{Engine, Inputs, Window};
use crate::data::{Batch, Schema, Survey};
use crate::distributed::variables::Layout;
use crate::job::Job;
use crate::kernels::{mix, mix_name};
use crate::model::{
    Gradients, Lookup, ModelDescription, Outputs, PythonDescription, TrainOutput, Weights,
};
pub use dataset::Rows;
use host::Purpose;
pub use host::{EVAL, Python, TRAIN};
use inputs::Packer;
use memory::Copied;
use supervisor::{Compute, Kind, Supervisor};

pub struct PythonEngine {
    supervisor: Arc<Supervisor>,
    job: Job,
    schema: Schema,
    description: ModelDescription,
}

/// What a call computes with.
#[derive(Clone, Copy)]
struct Operands<'a> {
    /// `None`: whatever the child holds.
    dense: Option<Weights<'a>>,
    /// See [`Engine::predictions`].
    version: Option<u64>,
    ids: &'a [Vec<u64>],
    rows: &'a [Cow<'a, [f32]>],
}

impl<'a> Operands<'a> {
    fn new(weights: Weights<'a>, ids: &'a [Vec<u64>]) -> Self {
        Self {
            dense: Some(weights),
            version: None,
            ids,
            rows: weights.tables,
        }
    }

    /// Copies the weights for the child, and says so in the request.
    fn put(&self, compute: &mut Compute, request: &mut Value) {
        let put = |weights| compute.memory.put(weights, self.version);
        request["copied"] = json!(self.dense.map_or(Copied::Trained, put));
    }
}

#[derive(Deserialize)]
struct Trained {
    loss: String,
    skipped: Vec<u32>,
}

#[derive(Deserialize)]
struct Evaluated {
    means: BTreeMap<String, Option<f64>>,
}

impl PythonEngine {
    /// Compares nothing with a job that has begun.
    pub fn start(job: &Job, schema: Schema, python: &Python) -> Result<Self> {
        let tables = describe::tables(job, &schema)?;
        let supervisor = python.start(job, &schema)?;
        Ok(Self {
            description: supervisor.module.describe(job, &schema, tables)?,
            supervisor,
            job: job.clone(),
            schema,
        })
    }

    /// For a job with this survey, whose model must be the one that is `stored`, if any is.
    pub fn new(
        job: &Job,
        survey: &Survey,
        stored: Option<&ModelDescription>,
        python: &Python,
    ) -> Result<Self> {
        let mut engine = Self::start(job, survey.schema(job)?, python)?;
        engine.check_lengths(survey)?;
        let (module, trains) = (&engine.supervisor.module, python.purpose == Purpose::Train);
        // An evaluation may have edited code, or a split of its own.
        let first = stored.and_then(|stored| stored.python.as_ref());
        let is_compared = |split: &str| {
            trains
                || first.is_some_and(|it| it.code == module.code && it.samples.contains_key(split))
        };
        engine.description.python = Some(PythonDescription {
            code: module.code.clone(),
            torch: module.torch.clone(),
            device: module.device.clone(),
            threads: engine.supervisor.setup.threads,
            samples: engine.samples(is_compared)?,
        });
        match stored {
            Some(stored) if trains => engine.description.check_worker(stored, job)?,
            Some(stored) => engine.description.check_reader(stored)?,
            None => {}
        }
        Ok(engine)
    }

    pub fn first_values(&self) -> Result<Vec<f32>> {
        self.supervisor.first_values()
    }

    /// A whole window on the device. Without local steps it gives the mean gradient, unclipped.
    pub fn window(
        &self,
        window: &Window,
        weights: Weights,
        out: &mut Gradients,
    ) -> Result<TrainOutput> {
        let batches = Vec::from_iter(window.batches.iter().map(|(batch, _)| batch));
        let local = self.job.local_optimizer().map(|_| window);
        self.train(
            Operands::new(weights, window.ids),
            &batches,
            window.first_batch_number,
            local,
            out,
        )
    }

    fn train(
        &self,
        operands: Operands,
        batches: &[&Batch],
        first_number: u64,
        local: Option<&Window>,
        out: &mut Gradients,
    ) -> Result<TrainOutput> {
        let mut packer = Packer::new(self, operands.ids, operands.rows);
        let rows: usize = batches.iter().map(|batch| batch.rows).sum();
        let specs = Value::from_iter((first_number..).zip(batches).map(|(number, batch)| {
            let mut spec = packer.batch(batch);
            spec["seed"] = json!(mix(mix_name(self.job.seed, "pass"), number));
            spec["share"] = json!(batch.rows as f64 / rows as f64);
            spec
        }));
        let mut request =
            json!({"op": "train", "tables": packer.tables, "batches": specs, "local": null});
        self.supervisor.with_child(|child| {
            let compute = &mut *child.compute.lock();
            operands.put(compute, &mut request);
            if let Some(window) = local {
                // The bits must not depend on which worker held the lane before.
                let updates = if self.job.train.is_sync() {
                    0
                } else {
                    compute.local_updates
                };
                request["local"] =
                    local_optimizer::request(window, self.description.variables.len(), updates);
                compute.local_updates = updates + batches.len() as u64;
            }
            let (trained, rows): (Trained, _) = self.supervisor.call(
                child,
                &compute.socket,
                Kind::Train,
                &request,
                &packer.payload,
            )?;
            compute.memory.take(&trained.skipped, out);
            packer.unpack_rows(&rows, out);
            Ok(TrainOutput {
                loss: trained.loss.parse()?,
                watched: Vec::new(),
            })
        })
    }

    /// If it `scores`, the batch has its labels, and `predict` runs only for the heads.
    fn evaluate(&self, operands: Operands, batch: &Batch, scores: bool) -> Result<Outputs> {
        let mut packer = Packer::new(self, operands.ids, operands.rows);
        let start = packer.payload.len();
        let mut spec = packer.batch(batch);
        // An evaluation's batches have no numbers, but always the same rows.
        let name = (batch.items.as_ref()).map_or_else(
            || xxh3_64(&packer.payload[start..]),
            |items| items.indices[0],
        );
        spec["seed"] = json!(mix(mix_name(self.job.seed, "evaluation"), name));
        let predicts = !scores || !self.description.heads.is_empty();
        let mut request = json!({"op": "evaluate", "tables": packer.tables, "batches": [spec], "scores": scores, "predicts": predicts});
        let (Evaluated { means }, bytes) = self.supervisor.with_child(|child| {
            let compute = &mut *child.compute.lock();
            operands.put(compute, &mut request);
            self.supervisor.call(
                child,
                &compute.socket,
                Kind::Evaluate,
                &request,
                &packer.payload,
            )
        })?;
        let values = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        let values = Array2::from_shape_vec((batch.rows, values.len() / batch.rows), values)?;
        Ok(Outputs {
            heads: if predicts {
                self.for_heads(values)?
            } else {
                Vec::new()
            },
            watched: Vec::new(),
            means: means
                .into_iter()
                .map(|(name, mean)| (name, mean.unwrap_or(f64::NAN)))
                .collect(),
        })
    }

    fn check_predicts(&self) -> Result<()> {
        ensure!(
            self.supervisor.module.has_predict,
            "the Python file has no function predict(model, batch); define it"
        );
        Ok(())
    }

    /// The heads take `predict`'s columns in turn.
    fn for_heads(&self, values: Array2<f32>) -> Result<Vec<Array2<f32>>> {
        let heads = &self.description.heads;
        let needed: usize = heads.iter().map(|head| head.width).sum();
        ensure!(
            !matches!(&heads[..], [head] if head.classes().is_some() && are_not_logits(&values)),
            "predict() gave probabilities or classes, and would be scored wrongly; return the logits, before any softmax or argmax"
        );
        match (&heads[..], values.ncols()) {
            ([], _) => Ok(vec![values]),
            ([head], 2) if needed == 1 && head.classes().is_some() => Ok(vec![
                &values.slice(s![.., 1..]) - &values.slice(s![.., ..1]),
            ]),
            (_, found) if found != needed => bail!(
                "predict() gave {found} values for each row, but the label needs {needed}; return one logit for each class, or one value for a number"
            ),
            _ => {
                let mut start = 0;
                Ok(Vec::from_iter(heads.iter().map(|head| {
                    start += head.width;
                    values
                        .slice(s![.., start - head.width..start])
                        .as_standard_layout()
                        .into_owned()
                })))
            }
        }
    }

    /// Before there are shards: with the child's own weights, and the tables' first values.
    fn rehearse<T>(
        &self,
        batch: &Batch,
        layout: &Layout,
        call: impl FnOnce(Operands) -> Result<T>,
    ) -> Result<T> {
        let ids = Lookup::new(&self.description, batch, 1).ids;
        let rows = Vec::from_iter(layout.tables.iter().zip(&ids).map(|(table, ids)| {
            let mut rows = vec![0.0; ids.len() * table.dim];
            ids.iter()
                .zip(rows.chunks_mut(table.dim))
                .for_each(|(&id, row)| table.init.fill_row(id, row));
            Cow::Owned(rows)
        }));
        call(Operands {
            dense: None,
            version: None,
            ids: &ids,
            rows: &rows,
        })
    }

    pub fn rehearse_evaluation(&self, batch: &Batch, layout: &Layout) -> Result<Outputs> {
        self.rehearse(batch, layout, |operands| {
            self.evaluate(operands, batch, true)
        })
    }

    /// Gives the batch's loss, and the variables that it gave no gradient.
    pub fn rehearse_step<'a>(
        &self,
        batch: &Batch,
        layout: &'a Layout,
    ) -> Result<(f32, Vec<&'a str>)> {
        let mut out = Gradients::new(layout);
        let output = self.rehearse(batch, layout, |operands| {
            self.train(operands, &[batch], 0, None, &mut out)
        })?;
        let skipped = out.skipped.iter().map(|&at| &layout.variables[at as usize]);
        let unused = skipped.filter(|variable| variable.rule.is_optimizer());
        Ok((
            output.loss,
            unused.map(|variable| &*variable.name).collect(),
        ))
    }
}

impl Engine for PythonEngine {
    fn description(&self) -> &ModelDescription {
        &self.description
    }

    fn gradients(&self, inputs: Inputs, number: u64, out: &mut Gradients) -> Result<TrainOutput> {
        self.train(
            Operands::new(inputs.weights, &inputs.lookup.ids),
            &[inputs.batch],
            number,
            None,
            out,
        )
    }

    fn outputs(&self, inputs: Inputs) -> Result<Outputs> {
        self.evaluate(
            Operands::new(inputs.weights, &inputs.lookup.ids),
            inputs.batch,
            true,
        )
    }

    fn predictions(&self, inputs: Inputs, version: u64) -> Result<Outputs> {
        self.check_predicts()?;
        let operands = Operands {
            version: Some(version),
            ..Operands::new(inputs.weights, &inputs.lookup.ids)
        };
        self.evaluate(operands, inputs.batch, false)
    }

    fn python(&self) -> Option<&PythonEngine> {
        Some(self)
    }
}

/// A few rows of logits might look so by chance.
fn are_not_logits(values: &Array2<f32>) -> bool {
    let are_shares = values.iter().all(|value| (0.0..=1.0).contains(value));
    let is_whole = |row: ndarray::ArrayView1<f32>| match row.len() {
        1 => row[0].fract() == 0.0,
        _ => (row.sum() - 1.0).abs() < 1e-2,
    };
    values.nrows() >= 8
        && are_shares
        && values.sum() > 0.0
        && values.rows().into_iter().all(is_whole)
}
