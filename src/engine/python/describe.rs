//! From what the child found in the user's module, and from the job, to the model's description.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::data::{InputKind, LabelSchema, Schema};
use crate::job::{FeatureType, FreezeSpec, InitSpec, Job, first_repeat};
use crate::model::{
    DEFAULT_TABLE_INIT, Head, ModelDescription, TableDescription, TorchVariable,
    VariableDescription, WeightKind, head_specs, outputs_for, unknown_name,
};

/// The child's answer at its start.
#[derive(Deserialize, PartialEq)]
pub struct Module {
    pub code: String,
    pub torch: String,
    pub device: String,
    /// Of its datasets.
    pub lengths: BTreeMap<String, u64>,
    pub has_predict: bool,
    pub has_from_instance: bool,
    /// In the order of the modules.
    tensors: Vec<Tensor>,
}

#[derive(Deserialize, PartialEq)]
struct Tensor {
    name: String,
    shape: Vec<usize>,
    torch: TorchVariable,
    is_buffer: bool,
    requires_grad: bool,
}

impl Tensor {
    fn names(&self) -> impl Iterator<Item = &str> {
        self.torch
            .keys
            .iter()
            .chain([&self.name])
            .map(String::as_str)
    }
}

impl Module {
    /// The place of the first tensor inside the module `name`.
    fn start_of(&self, name: &str) -> Option<usize> {
        let is_inside = |tensor: &Tensor| {
            let rest = tensor.name.strip_prefix(name);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.tensors.iter().position(is_inside)
    }

    /// In the order of the flat vector.
    pub fn variables(&self, freeze: &FreezeSpec) -> Vec<VariableDescription> {
        let first_trained = freeze.before.as_ref().and_then(|name| self.start_of(name));
        let mut variables = Vec::from_iter(self.tensors.iter().enumerate().map(|(at, tensor)| {
            let is_frozen = Some(at) < first_trained
                || tensor.names().any(|name| freeze.variables.matches(name));
            VariableDescription {
                name: tensor.name.clone(),
                shape: tensor.shape.clone(),
                // Never used: checkpoint 0 has the module's own.
                init: InitSpec::Zeros,
                kind: match tensor {
                    _ if is_frozen => WeightKind::Frozen,
                    Tensor {
                        is_buffer: true, ..
                    } => WeightKind::Buffer,
                    Tensor {
                        requires_grad: true,
                        ..
                    } => WeightKind::Trainable,
                    _ => WeightKind::Frozen,
                },
                torch: Some(tensor.torch.clone()),
            }
        }));
        variables.sort_by_key(|variable| variable.kind.rank());
        variables
    }

    /// Without what the workers compare.
    pub fn describe(
        &self,
        job: &Job,
        schema: &Schema,
        tables: Vec<TableDescription>,
    ) -> Result<ModelDescription> {
        let model = ModelDescription {
            variables: self.variables(&job.freeze),
            tables,
            heads: self.heads(job, schema)?,
            python: None,
        };
        let of_tables = model.tables.iter().map(|table| &*table.name);
        let names = Vec::from_iter(self.tensors.iter().flat_map(Tensor::names).chain(of_tables));
        job.freeze
            .variables
            .check_each_matches("freeze.variables", &names)?;
        if let Some(name) = job
            .freeze
            .before
            .as_ref()
            .filter(|name| self.start_of(name).is_none())
        {
            let modules = names
                .iter()
                .filter_map(|name| Some(name.rsplit_once('.')?.0));
            bail!(
                "freeze.before is {}",
                unknown_name(name, "a module with weights", modules)
            );
        }
        if let Some(name) = first_repeat(&Vec::from_iter(model.names().map(String::from))) {
            bail!("{name:?} names both a table and a tensor of the module; rename one of them");
        }
        let mut kinds =
            (model.variables.iter().map(|it| it.kind)).chain(model.tables.iter().map(|it| it.kind));
        ensure!(
            kinds.any(|kind| kind == WeightKind::Trainable),
            "the model has nothing to train; check requires_grad in model(), and the job's freeze"
        );
        Ok(model)
    }

    fn heads(&self, job: &Job, schema: &Schema) -> Result<Vec<Head>> {
        if !self.has_predict || schema.label.is_none() {
            ensure!(
                job.model.heads.is_empty(),
                "model.heads is given, but the Python file has no predict(model, batch) for them to read"
            );
            return Ok(Vec::new());
        }
        let specs = head_specs(&job.model, schema).into_iter().enumerate();
        let heads = specs.map(|(index, spec)| {
            let head = outputs_for(&spec, schema)
                .and_then(|width| Head::new(&spec, "predict", &[width], schema));
            head.with_context(|| format!("model.heads[{index}]"))
        });
        heads.collect()
    }
}

/// One for each feature of `model.embeddings`, or for each of `model.shared_tables`.
pub fn tables(job: &Job, schema: &Schema) -> Result<Vec<TableDescription>> {
    let model = &job.model;
    let sharing = Vec::from_iter(model.shared_tables.values().flatten());
    let categories = || {
        let inputs = schema.inputs.iter();
        inputs
            .filter(|input| matches!(input.kind, InputKind::Categorical { .. }))
            .map(|input| &*input.name)
    };
    for (key, names) in [
        ("embeddings", Vec::from_iter(model.embeddings.keys())),
        ("shared_tables", sharing.clone()),
    ] {
        if let Some(name) = names
            .iter()
            .find(|name| !categories().any(|known| known == **name))
        {
            bail!(
                "model.{key} names {}",
                unknown_name(name, "a categorical feature", categories())
            );
        }
    }
    if let Some(name) = first_repeat(sharing.iter().copied()) {
        bail!("model.shared_tables names {name:?} twice; remove one");
    }
    let mut tables: Vec<TableDescription> = Vec::new();
    for (feature, input) in schema.inputs.iter().enumerate() {
        let shared =
            (model.shared_tables.iter()).find(|(_, features)| features.contains(&input.name));
        let name = shared.map_or(&input.name, |(name, _)| name);
        let Some(&dim) = model.embeddings.get(&input.name) else {
            ensure!(
                shared.is_none(),
                "{:?} shares the table {name:?}, so give its width in model.embeddings",
                input.name
            );
            continue;
        };
        if let Some(table) = tables.iter_mut().find(|table| table.name == *name) {
            ensure!(
                table.dim == dim,
                "model.embeddings.{} is {dim}, but the table {name:?} has rows of {}; give its features one width",
                input.name,
                table.dim
            );
            table.features.push(feature);
            continue;
        }
        tables.push(TableDescription {
            name: name.clone(),
            dim,
            init: DEFAULT_TABLE_INIT,
            kind: match job.freeze.variables.matches(name) {
                true => WeightKind::Frozen,
                false => WeightKind::Trainable,
            },
            features: vec![feature],
        });
    }
    Ok(tables)
}

/// `model.args`, with the features' sizes and the label's classes.
pub fn args(job: &Job, schema: &Schema) -> Map<String, Value> {
    let mut args = job.model.args.clone();
    let sizes = schema
        .inputs
        .iter()
        .zip(&job.features)
        .map(|(input, feature)| {
            let size = match (&input.kind, job.model.embeddings.get(&input.name)) {
                (_, Some(width)) => json!(width),
                (InputKind::Categorical { size }, _) => json!(size),
                (InputKind::Dense { shape }, _) => {
                    let mut shape = shape.clone();
                    shape.rotate_right(usize::from(feature.kind == FeatureType::Image));
                    if let [count] = shape[..] {
                        json!(count)
                    } else {
                        json!(shape)
                    }
                }
            };
            (input.name.clone(), size)
        });
    if job.has_data() {
        args.insert("features".into(), Value::Object(sizes.collect()));
    }
    if let Some(LabelSchema::Classes(classes)) = &schema.label {
        args.entry("classes").or_insert(json!(classes));
    }
    args
}
