//! A model as plain data: all that anyone but its engine needs to know of it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Head, PythonDescription, TorchVariable, name_list};
use crate::data::{InputKind, Schema};
use crate::distributed::variables::{Init, Layout, Table, Variable};
use crate::job::{InitSpec, Job, OptimizerSpec, ScheduleSteps, WindowKind};
use crate::kernels::mix_name;
use crate::optim::{Method, Rule};

pub const DEFAULT_TABLE_INIT: InitSpec = InitSpec::Uniform(0.05);
const MAX_NAMES_LISTED: usize = 12;

/// It is stored with the job, so it holds nothing that the job's keys may change when it resumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelDescription {
    /// The trainable ones, then the moving averages or buffers, then the frozen.
    pub variables: Vec<VariableDescription>,
    pub tables: Vec<TableDescription>,
    /// One for each of the engine's outputs.
    pub heads: Vec<Head>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonDescription>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VariableDescription {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: InitSpec,
    pub kind: WeightKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub torch: Option<TorchVariable>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableDescription {
    pub name: String,
    pub dim: usize,
    pub init: InitSpec,
    pub kind: WeightKind,
    /// The batch's inputs whose ids are looked up in it.
    pub features: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightKind {
    Trainable,
    /// Follows the batches' values, by this share of the gap at each step.
    MovingAverage(f64),
    /// Takes the value that a pass leaves in it.
    Buffer,
    Frozen,
}

impl ModelDescription {
    /// Of the variables, then of the tables.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.dims().map(|(name, _)| name)
    }

    pub fn variable(&self, name: &str) -> Option<&VariableDescription> {
        self.variables.iter().find(|it| it.name == name)
    }

    /// Each name with the dimensions that optimizer groups select by.
    fn dims(&self) -> impl Iterator<Item = (&str, usize)> {
        let variables = self.variables.iter().map(|it| (&*it.name, it.shape.len()));
        variables.chain(self.tables.iter().map(|table| (&*table.name, 2)))
    }

    /// Whether a checkpoint holds this model. Its update rules may be those of an earlier start.
    pub fn fits(&self, layout: &Layout) -> bool {
        let shapes = self.variables.iter().map(VariableDescription::stored_shape);
        self.names().eq(layout.names())
            && shapes.eq(layout.variables.iter().map(|it| &*it.shape))
            && (self.tables.iter().map(|it| it.dim)).eq(layout.tables.iter().map(|it| it.dim))
    }

    /// A stored description must be that of the model that its job gives now.
    pub fn check_equals(&self, stored: &Self) -> Result<()> {
        let (now, then) = (json!(self), json!(stored));
        for key in ["variables", "tables", "heads"] {
            for at in 0.. {
                let [now, then] = [&now[key][at], &then[key][at]];
                ensure!(
                    now == then,
                    "the job's checkpoints are not of the model that it gives now: model.{key}[{at}] is \
                     {then} in job.json but {now} here; use the gradwell and the job.json that it was \
                     trained with"
                );
                if now.is_null() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// What the shards load: these weights, with the job's seed, update rules and `tables` section.
    pub fn layout(&self, job: &Job, schedule_steps: ScheduleSteps) -> Result<Layout> {
        self.check_groups("optimizer", &job.optimizer)?;
        if let Some(local) = &job.train.local_optimizer {
            self.check_groups("train.local_optimizer", local)?;
        }
        let init = |name: &str, distribution| Init {
            distribution,
            seed: mix_name(job.seed, name),
        };
        let optimizer = job.shard_optimizer();
        let rule = |kind, name: &str, dims, exact| match kind {
            WeightKind::Trainable => {
                let warm_start = job.warm_start.as_ref();
                let adam_steps = warm_start.and_then(|spec| spec.adam_steps.get(name));
                Rule {
                    steps_before: adam_steps.copied().unwrap_or(0),
                    ..Rule::new(optimizer.for_variable(name, dims), job.is_python())
                        .lasting(schedule_steps)
                }
            }
            WeightKind::MovingAverage(gain) => {
                let gain = match job.train.window {
                    WindowKind::Sum | WindowKind::Mean => gain,
                    // As far as the window's batches would have moved it, one by one.
                    _ => 1.0 - libm::pow(1.0 - gain, job.train.local_steps.into()),
                };
                Rule::fixed(Method::MovingAverage { gain })
            }
            WeightKind::Buffer => Rule::fixed(Method::Buffer { exact }),
            WeightKind::Frozen => Rule::fixed(Method::Frozen),
        };
        let mut layout = Layout::default();
        for variable in &self.variables {
            let is_integer = variable
                .torch
                .as_ref()
                .is_some_and(|it| it.dtype.is_integer());
            layout.variables.push(Variable {
                name: variable.name.clone(),
                shape: variable.stored_shape(),
                offset: layout.dense_len(),
                init: init(&variable.name, variable.init),
                rule: rule(
                    variable.kind,
                    &variable.name,
                    variable.shape.len(),
                    is_integer,
                ),
            });
        }
        layout.tables.extend(self.tables.iter().map(|table| Table {
            name: table.name.clone(),
            dim: table.dim,
            init: init(&table.name, table.init),
            rule: rule(table.kind, &table.name, 2, false),
            retention: None,
        }));
        layout.set_growth(&job.tables)?;
        Ok(layout)
    }

    /// What a worker applies between the batches of a window: for each variable, then each table.
    pub fn local_rules(
        &self,
        job: &Job,
        layout: &Layout,
        schedule_steps: ScheduleSteps,
    ) -> Vec<Rule> {
        let local = job.local_optimizer();
        let schedule_steps = schedule_steps.times(job.train.local_steps.into());
        let of_shards = (layout.variables.iter().map(|it| &it.rule))
            .chain(layout.tables.iter().map(|it| &it.rule));
        let rules = self
            .dims()
            .zip(of_shards)
            .map(|((name, dims), own)| match &local {
                _ if !own.is_optimizer() => own.clone(),
                Some(local) => Rule::new(local.for_variable(name, dims), job.is_python())
                    .lasting(schedule_steps),
                None => Rule::fixed(Method::Frozen),
            });
        rules.collect()
    }

    fn check_groups(&self, section: &str, optimizer: &OptimizerSpec) -> Result<()> {
        let mut left = Vec::from_iter(self.dims());
        for (index, group) in optimizer.groups.iter().enumerate() {
            let selectors = Vec::from_iter(
                group
                    .selectors()
                    .map(|(key, value)| format!("{key} is {value}")),
            );
            let key = format!("{section}.groups[{index}].{}", selectors.join(" and "));
            ensure!(
                self.dims().any(|(name, dims)| group.matches(name, dims)),
                "{key}, which matches no variable; the model has {}",
                name_list(&Vec::from_iter(self.names()), MAX_NAMES_LISTED)
            );
            ensure!(
                left.iter().any(|&(name, dims)| group.matches(name, dims)),
                "{key}, but earlier groups take every variable that it matches; move it before them"
            );
            left.retain(|&(name, dims)| !group.matches(name, dims));
        }
        Ok(())
    }
}

impl VariableDescription {
    /// On the shards, with one more axis if a value takes several floats.
    pub fn stored_shape(&self) -> Vec<usize> {
        let floats = self.torch.as_ref().map(|torch| torch.dtype.floats());
        self.shape
            .iter()
            .copied()
            .chain(floats.filter(|&floats| floats > 1))
            .collect()
    }
}

impl TableDescription {
    /// How many ids its features have, if that is bounded.
    pub fn id_limit(&self, schema: &Schema) -> Option<u64> {
        let mut kinds = self.features.iter().map(|&at| &schema.inputs[at].kind);
        kinds.try_fold(0, |most: u64, kind| match kind {
            InputKind::Categorical { size } => Some(most.max((*size)?)),
            InputKind::Dense { .. } => None,
        })
    }
}

impl WeightKind {
    /// Variables lie in the flat vector in this order.
    pub fn rank(self) -> u8 {
        match self {
            Self::Trainable => 0,
            Self::MovingAverage(_) | Self::Buffer => 1,
            Self::Frozen => 2,
        }
    }
}
