//! Schemas, batches and a trainer in miniature, for tests.

use std::collections::BTreeMap;

use anyhow::Result;

use serde_json::{Value, json};

use super::native::{Graph, NativeEngine};
use super::{Engine, Inputs};
use crate::data::{Batch, Input, InputKind, InputSchema, LabelSchema, Schema};
use crate::distributed::variables::{Layout, Variable};
use crate::job::Job;
use crate::kernels::Rng;
use crate::model::*;
use crate::optim::Rule;

pub fn dense(name: &str, shape: &[usize]) -> InputSchema {
    let shape = shape.into();
    InputSchema {
        name: name.into(),
        kind: InputKind::Dense { shape },
        is_list: false,
        is_piecewise: false,
        first_size: None,
    }
}

pub fn categorical(name: &str, size: Option<u64>) -> InputSchema {
    InputSchema {
        name: name.into(),
        kind: InputKind::Categorical { size },
        first_size: size,
        is_list: true,
        is_piecewise: false,
    }
}

pub fn classes(count: usize) -> LabelSchema {
    LabelSchema::Classes((0..count).map(|class| format!("c{class}")).collect())
}

pub fn schema(inputs: impl Into<Vec<InputSchema>>, label: LabelSchema) -> Schema {
    Schema {
        inputs: inputs.into(),
        label: Some(label),
        ..Schema::default()
    }
}

/// One feature of each sort.
pub fn mixed(label: LabelSchema) -> Schema {
    let inputs = [
        dense("age", &[1]),
        dense("image", &[2, 3, 2]),
        categorical("city", Some(5)),
        categorical("tags", None),
    ];
    schema(inputs, label)
}

pub fn try_build(model: Value, optimizer: Value, schema: &Schema) -> Result<Trainer> {
    let job: Job = serde_json::from_value(
        json!({"seed": 7, "model": model, "optimizer": optimizer, "train": {"batch_size": 1}}),
    )?;
    job.model.validate()?;
    Trainer::new(&job, schema)
}

pub fn build(model: Value, schema: &Schema) -> Trainer {
    try_build(model, json!({}), schema).unwrap()
}

/// A model whose logits are its input: the added variable is zero.
pub fn identity(width: usize, label: LabelSchema, head: Value) -> Trainer {
    let model = json!({"heads": [head], "layers": [
        {"name": "zero", "type": "variable", "shape": [width]},
        {"name": "out", "type": "add", "inputs": ["x", "zero"]},
    ]});
    build(model, &schema([dense("x", &[width])], label))
}

pub fn batch_of(inputs: impl Into<Vec<Input>>, labels: &[f32]) -> Batch {
    Batch {
        rows: labels.len(),
        inputs: inputs.into(),
        labels: labels.into(),
        ..Batch::default()
    }
}

/// With one dense feature.
pub fn batch(values: &[f32], labels: &[f32]) -> Batch {
    let (rows, width) = (labels.len(), values.len() / labels.len());
    batch_of([Input::dense(rows, &[width], values.into())], labels)
}

pub fn ids(offsets: impl IntoIterator<Item = u32>, ids: impl Into<Vec<u64>>) -> Input {
    Input::Categorical {
        offsets: offsets.into_iter().collect(),
        ids: ids.into(),
        weights: Vec::new(),
    }
}

/// Categorical features have none, one or two ids in a row.
pub fn random_batch(schema: &Schema, rows: usize, seed: u64) -> Batch {
    let mut rng = Rng::new(seed);
    let input = |feature: &InputSchema| match &feature.kind {
        InputKind::Dense { shape } => {
            let values =
                (0..rows * shape.iter().product::<usize>()).map(|_| 2.0 * rng.unit() - 1.0);
            Input::dense(rows, shape, values.collect())
        }
        InputKind::Categorical { size } => {
            let (mut offsets, mut all) = (vec![0], Vec::new());
            for _ in 0..rows {
                for _ in 0..rng.below(3) {
                    all.push(match size {
                        Some(size) => rng.below(*size),
                        None => u64::MAX - rng.below(20),
                    });
                }
                offsets.push(all.len() as u32);
            }
            ids(offsets, all)
        }
    };
    let inputs: Vec<_> = schema.inputs.iter().map(input).collect();
    let label = |_| match &schema.label {
        Some(LabelSchema::Classes(classes)) => rng.below(classes.len() as u64) as f32,
        _ => 4.0 * rng.unit() - 2.0,
    };
    batch_of(inputs, &Vec::from_iter((0..rows).map(label)))
}

/// Each variable and each table row is its weights, then its optimizer state.
pub struct Trainer {
    pub engine: NativeEngine,
    pub layout: Layout,
    pub variables: Vec<Vec<f32>>,
    pub tables: Vec<BTreeMap<u64, Vec<f32>>>,
    pub shards: usize,
    pub steps: u64,
}

fn apply(rule: &Rule, step: u64, values: &mut [f32], gradient: &[f32]) {
    let (weights, state) = values.split_at_mut(gradient.len());
    rule.at_step(step).apply(weights, state, gradient);
}

impl Trainer {
    pub fn new(job: &Job, schema: &Schema) -> Result<Self> {
        let engine = NativeEngine::new(Graph::build(job, schema)?, job.train.precision);
        let layout = engine.description().layout(job, 1.into())?;
        let start = |variable: &Variable| {
            let mut values = vec![0.0; variable.len()];
            variable.init.fill(0, &mut values);
            [values, variable.rule.initial_state(variable.len())].concat()
        };
        Ok(Self {
            variables: layout.variables.iter().map(start).collect(),
            tables: vec![BTreeMap::new(); layout.tables.len()],
            engine,
            layout,
            shards: 1,
            steps: 0,
        })
    }

    pub fn model(&self) -> &ModelDescription {
        self.engine.description()
    }

    /// The dense weights, then each table's rows.
    pub fn pull(&mut self, batch: &Batch) -> (Lookup, Vec<Vec<f32>>) {
        let (lookup, layout) = (Lookup::new(self.model(), batch, self.shards), &self.layout);
        let variables = layout.variables.iter().zip(&self.variables);
        let dense = variables.flat_map(|(variable, values)| &values[..variable.len()]);
        let mut pulled = vec![dense.copied().collect()];
        for ((table, rows), ids) in layout.tables.iter().zip(&mut self.tables).zip(&lookup.ids) {
            let row = |&id: &u64| {
                let mut first = vec![0.0; table.row_len()];
                table.fill_new_row(id, &mut first);
                rows.entry(id).or_insert(first)[..table.dim].to_vec()
            };
            pulled.push(ids.iter().flat_map(row).collect());
        }
        (lookup, pulled)
    }

    pub fn call<T>(
        &self,
        batch: &Batch,
        lookup: &Lookup,
        pulled: &[Vec<f32>],
        call: impl FnOnce(&dyn Engine, Inputs) -> Result<T>,
    ) -> T {
        let (dense, frozen) = pulled[0].split_at(self.layout.trained_len());
        let weights = Weights {
            layout: &self.layout,
            dense,
            frozen,
            tables: &Vec::from_iter(pulled[1..].iter().map(Into::into)),
        };
        call(
            &self.engine,
            Inputs {
                batch,
                lookup,
                weights,
            },
        )
        .unwrap()
    }

    pub fn gradients(
        &self,
        batch: &Batch,
        lookup: &Lookup,
        pulled: &[Vec<f32>],
    ) -> (TrainOutput, Gradients<'_>) {
        // Stale values must not show through.
        let mut out = Gradients::new(&self.layout);
        out.dense.fill(f32::NAN);
        out.tables.fill(vec![f32::NAN; 64]);
        let output = self.call(batch, lookup, pulled, |engine, inputs| {
            engine.gradients(inputs, self.steps, &mut out)
        });
        (output, out)
    }

    /// Also gives the gradients, laid out like what is pulled.
    pub fn step(&mut self, batch: &Batch) -> (TrainOutput, Vec<Vec<f32>>) {
        let (lookup, pulled) = self.pull(batch);
        let (output, Gradients { dense, tables, .. }) = self.gradients(batch, &lookup, &pulled);
        self.steps += 1;
        for (variable, values) in self.layout.variables.iter().zip(&mut self.variables) {
            if let Some(gradient) = dense.get(variable.range()) {
                apply(&variable.rule, self.steps, values, gradient);
            }
        }
        for (at, table) in self.layout.tables.iter().enumerate() {
            for (id, gradient) in lookup.ids[at].iter().zip(tables[at].chunks(table.dim)) {
                let row = self.tables[at].get_mut(id).unwrap();
                apply(&table.rule, self.steps, row, gradient);
            }
        }
        (output, [vec![dense], tables].concat())
    }

    fn outputs(&mut self, batch: &Batch) -> Outputs {
        let (lookup, pulled) = self.pull(batch);
        self.call(batch, &lookup, &pulled, |engine, all| engine.outputs(all))
    }

    pub fn evaluate(&mut self, batch: &Batch) -> MetricAccumulator {
        let outputs = self.outputs(batch);
        self.model().score(outputs, batch)
    }

    pub fn metrics(&mut self, batch: &Batch) -> Metrics {
        let sums = self.evaluate(batch);
        self.model().metrics(&sums)
    }

    pub fn predict(&mut self, batch: &Batch) -> Vec<Vec<String>> {
        let outputs = self.outputs(batch);
        let rows = self.model().predictions(&outputs).into_iter();
        rows.map(|row| row.iter().map(ToString::to_string).collect())
            .collect()
    }

    pub fn prediction_columns(&self) -> Vec<String> {
        let columns = self.model().prediction_columns().into_iter();
        columns.map(|column| column.name).collect()
    }
}

pub fn norm(values: impl Iterator<Item = f32>) -> f64 {
    let squares = values.map(|value| f64::from(value).powi(2));
    squares.sum::<f64>().sqrt()
}

#[track_caller]
pub fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!(
        (value - expected).abs() <= tolerance,
        "{value} is not within {tolerance} of {expected}"
    );
}
