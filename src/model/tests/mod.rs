//! A trainer in miniature, for the tests in this folder.

mod building;
mod freezing;
mod gradients;
mod outputs;
mod recommenders;

mod torch;
mod training;
mod weighing;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::data::{Input, InputKind, InputSchema, LabelSchema};
use crate::kernels::Rng;

fn dense(name: &str, shape: &[usize]) -> InputSchema {
    InputSchema {
        name: name.into(),
        kind: InputKind::Dense {
            shape: shape.into(),
        },
        is_list: false,
        first_size: None,
    }
}

fn categorical(name: &str, size: Option<u64>) -> InputSchema {
    InputSchema {
        name: name.into(),
        kind: InputKind::Categorical { size },
        first_size: size,
        is_list: true,
    }
}

fn classes(count: usize) -> LabelSchema {
    LabelSchema::Classes((0..count).map(|class| format!("c{class}")).collect())
}

fn schema(inputs: impl Into<Vec<InputSchema>>, label: LabelSchema) -> Schema {
    Schema {
        inputs: inputs.into(),
        label: Some(label),
        ..Schema::default()
    }
}

/// One feature of each sort.
fn mixed(label: LabelSchema) -> Schema {
    let inputs = [
        dense("age", &[1]),
        dense("image", &[2, 3, 2]),
        categorical("city", Some(5)),
        categorical("tags", None),
    ];
    schema(inputs, label)
}

fn try_build(model: Value, optimizer: Value, schema: &Schema) -> Result<Model> {
    let job: Job = serde_json::from_value(
        json!({"seed": 7, "model": model, "optimizer": optimizer, "train": {"batch_size": 1}}),
    )?;
    job.model.validate()?;
    Model::build(&job, schema)
}

fn build(model: Value, schema: &Schema) -> Model {
    try_build(model, json!({}), schema).unwrap()
}

/// Categorical features have none, one or two ids in a row.
fn random_batch(schema: &Schema, rows: usize, seed: u64) -> Batch {
    let mut rng = Rng::new(seed);
    let input = |feature: &InputSchema| match &feature.kind {
        InputKind::Dense { shape } => {
            let len = rows * shape.iter().product::<usize>();
            Input::Dense((0..len).map(|_| 2.0 * rng.unit() - 1.0).collect())
        }
        InputKind::Categorical { size } => {
            let (mut offsets, mut ids) = (vec![0], Vec::new());
            for _ in 0..rows {
                for _ in 0..rng.below(3) {
                    ids.push(match size {
                        Some(size) => rng.below(*size),
                        None => u64::MAX - rng.below(20),
                    });
                }
                offsets.push(ids.len() as u32);
            }
            Input::Categorical {
                offsets,
                ids,
                weights: Vec::new(),
            }
        }
    };
    let inputs = schema.inputs.iter().map(input).collect();
    let label = |_| match &schema.label {
        Some(LabelSchema::Classes(classes)) => rng.below(classes.len() as u64) as f32,
        _ => 4.0 * rng.unit() - 2.0,
    };
    Batch {
        rows,
        inputs,
        labels: (0..rows).map(label).collect(),
        ..Batch::default()
    }
}

/// Each variable and each table row is its weights, then its optimizer state.
struct Trainer {
    model: Model,
    variables: Vec<Vec<f32>>,
    tables: Vec<BTreeMap<u64, Vec<f32>>>,
    shards: usize,
    steps: u64,
    workspace: Workspace,
    gradients: Gradients,
}

fn with_state(len: usize, rule: &crate::optim::Rule, fill: impl FnOnce(&mut [f32])) -> Vec<f32> {
    let mut values = vec![0.0; len];
    fill(&mut values);
    values.extend((0..rule.slots()).flat_map(|slot| vec![rule.initial_slot(slot); len]));
    values
}

impl Trainer {
    fn new(model: Model) -> Self {
        let start = |variable: &Variable| {
            with_state(variable.len(), &variable.rule, |out| {
                variable.init.fill(0, out)
            })
        };
        Self {
            variables: model.layout().variables.iter().map(start).collect(),
            tables: vec![BTreeMap::new(); model.layout().tables.len()],
            model,
            shards: 1,
            steps: 0,
            workspace: Workspace::default(),
            gradients: Gradients::default(),
        }
    }

    /// The dense weights, then each table's rows.
    fn pull(&mut self, lookup: &Lookup) -> Vec<Vec<f32>> {
        let layout = self.model.layout();
        let variables = layout.variables.iter().zip(&self.variables);
        let mut pulled = vec![
            variables
                .flat_map(|(variable, values)| &values[..variable.len()])
                .copied()
                .collect(),
        ];
        for ((table, rows), ids) in layout.tables.iter().zip(&mut self.tables).zip(&lookup.ids) {
            let row = |&id: &u64| {
                let start =
                    || with_state(table.dim, &table.rule, |out| table.init.fill_row(id, out));
                rows.entry(id).or_insert_with(start)[..table.dim].to_vec()
            };
            pulled.push(ids.iter().flat_map(row).collect());
        }
        pulled
    }

    fn step(&mut self, batch: &Batch) -> Pass {
        let lookup = self.model.lookup(batch, self.shards);
        let pulled = self.pull(&lookup);
        let pass = with_weights(&pulled, |weights| {
            self.model.gradients(
                &mut self.workspace,
                batch,
                &lookup,
                weights,
                self.steps,
                &mut self.gradients,
            )
        });
        self.steps += 1;
        let layout = self.model.layout();
        for (variable, values) in layout.variables.iter().zip(&mut self.variables) {
            let (weights, state) = values.split_at_mut(variable.len());
            variable.rule.at_step(self.steps).apply(
                weights,
                state,
                &self.gradients.dense[variable.range()],
            );
        }
        for (index, table) in layout.tables.iter().enumerate() {
            for (id, gradient) in lookup.ids[index]
                .iter()
                .zip(self.gradients.rows[index].chunks(table.dim))
            {
                let (weights, state) = self.tables[index]
                    .get_mut(id)
                    .unwrap()
                    .split_at_mut(table.dim);
                table
                    .rule
                    .at_step(self.steps)
                    .apply(weights, state, gradient);
            }
        }
        pass
    }

    fn evaluate(&mut self, batch: &Batch) -> Tally {
        let lookup = self.model.lookup(batch, self.shards);
        with_weights(&self.pull(&lookup), |weights| {
            self.model
                .evaluate(&mut self.workspace, batch, &lookup, weights)
        })
    }

    fn metrics(&mut self, batch: &Batch) -> Metrics {
        let tally = self.evaluate(batch);
        self.model.metrics(&tally)
    }

    fn predict(&mut self, batch: &Batch) -> Vec<Vec<String>> {
        let lookup = self.model.lookup(batch, self.shards);
        with_weights(&self.pull(&lookup), |weights| {
            self.model
                .predict(&mut self.workspace, batch, &lookup, weights)
        })
    }
}

fn with_weights<T>(pulled: &[Vec<f32>], call: impl FnOnce(Weights) -> T) -> T {
    let rows: Vec<&[f32]> = pulled[1..].iter().map(|rows| &rows[..]).collect();
    call(Weights {
        dense: &pulled[0],
        frozen: &[],
        rows: &rows,
    })
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!(
        (value - expected).abs() <= tolerance,
        "{value} is not within {tolerance} of {expected}"
    );
}
