//! The job file: its keys and their ranges.

mod audit;
mod augment;
mod compare;
mod data;
mod data_root;
mod encoding;
mod evaluate;
mod features;
mod follow;
mod freeze;
mod json;
mod layer;
mod metric;
mod model;
mod optimizer;
mod patterns;
#[cfg(test)]
mod properties;
mod python;
mod ranges;
mod refit;
mod schedule;
mod set;
mod tables;
#[cfg(test)]
mod tests;
mod train;
mod warm_start;
mod window;
mod zone;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use audit::audit;
pub use augment::{AugmentSpec, Flip};
pub use compare::Difference;
pub use data::{DataSpec, DecimalMark, Format, LabelSpec, LabelType, MAX_CLASSES, USUAL_MISSING};
pub use data_root::DataRoot;
pub use encoding::TextEncoding;
pub use evaluate::EvaluateSpec;
pub use features::{
    Animations, DatePart, FeatureSpec, FeatureType, ImageFormat, VolumeOrientation, first_repeat,
    signed_log,
};
pub use freeze::FreezeSpec;
pub use json::suggest;
pub use layer::{
    Activation, Combiner, InitSpec, LayerKind, LayerSpec, MAX_LAYER_WIDTH, Padding, Sides,
    saturating_len,
};
pub use metric::Metric;
pub use model::{HeadKind, HeadSpec, ModelSpec, Preset, RegressionLoss};
pub use optimizer::{OptimizerKind, OptimizerSpec};
pub use patterns::Patterns;
pub use refit::Threshold;
pub use schedule::{ScheduleKind, ScheduleSpec, ScheduleSteps};
pub use tables::{TablesSpec, WhenFull};
pub use train::{CheckpointSpec, LogSpec, Mode, TimeoutSpec, TrainSpec};

pub use crate::kernels::Precision;
pub use warm_start::{HoldoutKey, WarmStartSpec, is_weights_file};
pub use window::WindowKind;
pub use zone::Zone;

/// Room for large vocabularies, but not for a data file given by mistake.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// Tells an editor where the JSON Schema is.
const SCHEMA_KEY: &str = "$schema";

/// Everything that defines a training run. It is the same on every machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Job {
    #[serde(default)]
    pub seed: u64,
    pub data: Option<DataSpec>,
    #[serde(default)]
    pub features: Vec<FeatureSpec>,
    #[serde(default)]
    pub model: ModelSpec,
    #[serde(default)]
    pub optimizer: OptimizerSpec,
    #[serde(default)]
    pub tables: TablesSpec,
    #[serde(default)]
    pub freeze: FreezeSpec,
    pub warm_start: Option<WarmStartSpec>,
    #[serde(default)]
    pub train: TrainSpec,
    #[serde(default)]
    pub evaluate: EvaluateSpec,
    #[serde(default)]
    pub checkpoint: CheckpointSpec,
    #[serde(default)]
    pub log: LogSpec,
    #[serde(default)]
    pub timeouts: TimeoutSpec,
}

#[derive(Clone, Debug)]
pub struct LoadedJob {
    pub job: Job,
    /// The absolute folder of the job file, where its relative paths start.
    pub data_root: PathBuf,
}

/// Reads a job file and applies the `--set` flags to it.
pub fn load(config: &Path, sets: &[String]) -> Result<LoadedJob> {
    let read = || Job::build(read_file(config)?, sets);
    let mut job = read().with_context(|| format!("job file {}", config.display()))?;
    let mut data_root = std::path::absolute(config).context("no working directory")?;
    data_root.pop();
    job.anchor(&data_root);
    Ok(LoadedJob { job, data_root })
}

fn read_file(config: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    File::open(config)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .context("cannot read it; check --config")?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is larger than {} MiB; --config takes the job, not the data",
        MAX_FILE_BYTES >> 20
    );
    parse(&json::decode(&bytes)?)
}

/// The timeouts of a process that has `--set` flags but no job file. Other keys are the leader's.
pub fn timeouts(sets: &[String]) -> Result<TimeoutSpec> {
    #[derive(Deserialize)]
    struct Partial {
        #[serde(default)]
        timeouts: TimeoutSpec,
    }
    let mut ours = sets.to_vec();
    ours.retain(|set| set.starts_with("timeouts") || !set.contains('='));
    let mut value = serde_json::json!({});
    set::apply(&mut value, &ours)?;
    let Partial { timeouts } = json::typed(&value)?;
    ranges::validate_timeouts(&timeouts)?;
    Ok(timeouts)
}

fn parse(text: &str) -> Result<Value> {
    let text = text.trim_start_matches('\u{feff}');
    let mut value = json::parse(text).map_err(|error| json::explain_syntax(text, &error))?;
    let keys = value
        .as_object_mut()
        .context("a job is a JSON object, in braces")?;
    keys.shift_remove(SCHEMA_KEY);
    Ok(value)
}

impl Job {
    #[cfg(test)]
    pub fn from_json(text: &str) -> Result<Job> {
        Self::build(parse(text)?, &[])
    }

    pub fn from_value(value: Value) -> Result<Job> {
        Self::build(value, &[])
    }

    /// Made from the same types that read a job, so it cannot fall behind them.
    pub fn json_schema() -> Value {
        let mut schema = schemars::schema_for!(Job).to_value();
        schema["properties"][SCHEMA_KEY] = serde_json::json!({"type": "string"});
        schema
    }

    pub fn with_sets(&self, sets: &[String]) -> Result<Job> {
        Self::build(serde_json::to_value(self)?, sets)
    }

    /// The feature whose images are files of their own.
    pub fn image_feature(&self) -> Option<&FeatureSpec> {
        self.features
            .iter()
            .find(|feature| feature.reads_image_files())
    }

    /// What to raise, for a finished job to go on.
    pub fn keys_that_extend(&self) -> &'static str {
        match self.evaluate.early_stopping {
            _ if self.replay().is_some() => "train.max_steps, or remove data.replay,",
            _ if self.follows() => "data.idle_secs or train.max_steps, or add a file,",
            _ if self.refit_epochs() > 0 => {
                "train.max_steps (after a refit, warm-start another job instead)"
            }
            Some(_) => {
                "train.epochs or train.max_steps (evaluate.early_stopping.patience, if it stopped early)"
            }
            None => "train.epochs or train.max_steps",
        }
    }

    pub fn has_data(&self) -> bool {
        self.data.is_some()
    }

    fn build(mut value: Value, sets: &[String]) -> Result<Job> {
        set::apply(&mut value, sets)?;
        let job: Job = json::typed(&value)?;
        job.validate()?;
        Ok(job)
    }

    pub fn validate(&self) -> Result<()> {
        if let Some(data) = &self.data {
            data.validate()?;
            ensure!(
                data.label.is_some() || self.is_python(),
                r#"data.label is missing; give it, as in {{"column": "income", "type": "class"}}"#
            );
            features::validate(&self.features, data)?;
        } else {
            ensure!(
                self.features.is_empty(),
                "the job has features but no data; add data.train and data.label"
            );
            ensure!(
                self.train.max_steps.is_some() || self.has_dataset(),
                "a job without data has no epochs to count; set train.max_steps, or add data"
            );
        }
        self.validate_refit()?;
        self.model.validate()?;
        self.validate_python()?;
        self.validate_optimizer()?;
        self.tables.validate()?;
        self.freeze.validate()?;
        self.warm_start
            .iter()
            .try_for_each(WarmStartSpec::validate)?;
        self.evaluate.validate(self)?;
        self.validate_follow()?;
        ranges::validate(self)
    }

    fn validate_optimizer(&self) -> Result<()> {
        self.shard_optimizer().validate(self.is_python())
    }
}
