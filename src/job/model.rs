//! The job's `model` section: a preset, a graph of named layers, or a Python file.
//! See `docs/models.md` and `docs/pytorch-reference.md`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::layer::{Activation, Combiner, LayerSpec, MAX_EMBEDDING_DIM, MAX_LAYER_WIDTH};

const MAX_CROSS_LAYERS: usize = 64;
const MAX_MEMBERS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ModelSpec {
    /// Left out: `mlp`, unless `layers` or `python` is given.
    pub preset: Option<Preset>,
    /// The features that the preset reads. Left out: all of them.
    pub inputs: Option<Vec<String>>,
    /// The features of the linear half of `wide_and_deep`. Left out: the categorical ones.
    pub wide: Option<Vec<String>>,
    /// The features of the other half. Left out: all of them.
    pub deep: Option<Vec<String>>,
    pub hidden: Option<Vec<usize>>,
    pub activation: Option<Activation>,
    pub dropout: Option<f64>,
    /// How many networks `wide_and_deep` trains side by side and averages. Left out: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<usize>,
    /// The width to which the hidden layers' input brings each number with `boundaries`. Left out: 4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number_dim: Option<usize>,
    /// The width of every embedding that `embeddings` does not name. Left out: 16, and a feature
    /// with few ids is one-hot.
    pub embedding_dim: Option<usize>,
    pub embeddings: BTreeMap<String, usize>,
    /// How the ids of a list feature are pooled. Left out: by their sum.
    pub combiners: BTreeMap<String, Combiner>,
    /// Each table's name, with the features that share it.
    pub shared_tables: BTreeMap<String, Vec<String>>,
    /// Of `dcn`. Left out: 3.
    pub cross_layers: Option<usize>,
    /// The hidden layers through which `dlrm` reads the numbers. Left out: [64].
    pub bottom: Option<Vec<usize>>,
    /// The channels of each block of `cnn`. Left out: [32, 64].
    pub filters: Option<Vec<usize>>,
    /// Whether `linear` has a bias.
    pub bias: Option<bool>,
    pub layers: Vec<LayerSpec>,
    /// Left out: one head on the last layer, of the kind that the label calls for.
    pub heads: Vec<HeadSpec>,
    /// Each class's factor in the training loss. A class that is not named has 1.
    pub class_weights: BTreeMap<String, f32>,
    /// Layers whose values are printed during training.
    pub watch: Vec<String>,
    /// A file that defines a PyTorch model and its loss, from the job file's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python: Option<String>,
    /// Handed to that file's `model` and `dataset`.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub args: Map<String, Value>,
    /// `cpu`, `cuda` or `cuda:N`. Left out: `auto`, which is CUDA if it is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// PyTorch's threads in each worker, on which its bits depend. Left out: 1 in a job that sets
    /// `train.batches_per_step`, else the first worker's `--threads`, fixed at the first start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<usize>,
    /// The processes in each worker that load a `dataset` ahead of the step. Left out: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loaders: Option<usize>,
    /// `false` gives up the same bits in sync mode, for any algorithm, device and PyTorch version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deterministic: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    Linear,
    Mlp,
    WideAndDeep,
    Fm,
    Deepfm,
    #[serde(alias = "dcn_v2")]
    Dcn,
    Dlrm,
    Cnn,
    Resnet18,
    MobilenetV2,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HeadSpec {
    /// Left out: what the label calls for.
    #[serde(rename = "type")]
    pub kind: Option<HeadKind>,
    /// Left out: the last layer.
    pub input: Option<String>,
    /// The column of one of `data.extra_labels`. Left out: `data.label`.
    pub label: Option<String>,
    /// The share of each label that is spread evenly over all classes.
    pub label_smoothing: Option<f32>,
    /// For `top_k_accuracy`. Left out: 5, if there are more classes.
    pub top_k: Option<usize>,
    pub loss: Option<RegressionLoss>,
    /// A constant to regress on, in place of the label.
    pub target: Option<f32>,
    /// The layer predicts (label − `mean`) / `deviation`, and the loss is in those units.
    pub mean: Option<f32>,
    pub deviation: Option<f32>,
    /// The label is first replaced by its sign times ln(1 + its size).
    pub log: Option<bool>,
    /// This head's factor in the total loss.
    pub weight: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HeadKind {
    Regression,
    Binary,
    MultiClass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RegressionLoss {
    SquaredError,
    AbsoluteError,
}

impl ModelSpec {
    /// The preset in force: none when the layers are spelled out, or the model is Python's.
    pub fn chosen_preset(&self) -> Option<Preset> {
        (self.layers.is_empty() && self.python.is_none())
            .then(|| self.preset.unwrap_or(Preset::Mlp))
    }

    /// Checks what needs no data. Names and shapes are checked when the model is built.
    pub fn validate(&self) -> Result<()> {
        self.validate_preset()?;
        let mut names = BTreeSet::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let key = format!("model.layers[{index}]");
            layer.validate(&key)?;
            ensure!(
                names.insert(&layer.name),
                "{key}.name is {:?}, like an earlier layer; give each layer its own name",
                layer.name
            );
        }
        for (index, head) in self.heads.iter().enumerate() {
            head.validate(&format!("model.heads[{index}]"))?;
        }
        for (class, weight) in &self.class_weights {
            ensure!(
                *weight >= 0.0 && weight.is_finite(),
                "model.class_weights.{class} is {weight}; use a finite number, 0 or more"
            );
        }
        Ok(())
    }

    fn validate_preset(&self) -> Result<()> {
        const TABLES: &[&str] = &["combiners", "shared_tables"];
        const HIDDEN: &[&str] = &["hidden", "activation", "dropout"];
        const WIDTHS: &[&str] = &["embedding_dim", "embeddings", "number_dim"];
        let (owner, keys): (_, &[&[&str]]) = match self.chosen_preset() {
            None if self.python.is_some() => ("a Python model".into(), &[super::python::KEYS]),
            None => ("a model with \"layers\"".into(), &[]),
            Some(preset) => (
                format!("the preset {}", serde_json::to_string(&preset)?),
                match preset {
                    Preset::Linear => &[&["preset", "inputs", "bias"], TABLES],
                    Preset::Mlp => &[&["preset", "inputs"], HIDDEN, WIDTHS, TABLES],
                    Preset::WideAndDeep => &[
                        &["preset", "wide", "deep", "members"],
                        HIDDEN,
                        WIDTHS,
                        TABLES,
                    ],
                    Preset::Fm => &[&["preset", "inputs", "embedding_dim"], TABLES],
                    Preset::Deepfm => &[&["preset", "inputs", "embedding_dim"], HIDDEN, TABLES],
                    Preset::Dcn => &[
                        &["preset", "inputs", "cross_layers"],
                        HIDDEN,
                        WIDTHS,
                        TABLES,
                    ],
                    Preset::Dlrm => &[
                        &["preset", "inputs", "embedding_dim", "bottom"],
                        HIDDEN,
                        TABLES,
                    ],
                    Preset::Cnn => &[&["preset", "inputs", "filters"], HIDDEN],
                    Preset::Resnet18 | Preset::MobilenetV2 => &[&["preset", "inputs", "dropout"]],
                },
            ),
        };
        let mut given = serde_json::to_value(self)?;
        for common in ["layers", "heads", "class_weights", "watch"] {
            if self.python.is_none() || given[common] == Value::Array(Vec::new()) {
                given[common] = Value::Null;
            }
        }
        refuse_keys_besides("model", &owner, &given, &keys.concat())?;
        for (name, sizes) in [
            ("hidden", &self.hidden),
            ("bottom", &self.bottom),
            ("filters", &self.filters),
        ] {
            for (index, &size) in sizes.iter().flatten().enumerate() {
                check_size(&format!("model.{name}[{index}]"), size, MAX_LAYER_WIDTH)?;
            }
        }
        for (key, size, limit) in [
            ("model.cross_layers", self.cross_layers, MAX_CROSS_LAYERS),
            ("model.members", self.members, MAX_MEMBERS),
            ("model.number_dim", self.number_dim, MAX_EMBEDDING_DIM),
            ("model.embedding_dim", self.embedding_dim, MAX_EMBEDDING_DIM),
        ] {
            size.map_or(Ok(()), |size| check_size(key, size, limit))?;
        }
        if let Some(rate) = self.dropout {
            check_dropout("model.dropout", rate)?;
        }
        for (feature, &dim) in &self.embeddings {
            check_size(
                &format!("model.embeddings.{feature}"),
                dim,
                MAX_EMBEDDING_DIM,
            )?;
        }
        Ok(())
    }
}

impl HeadSpec {
    fn validate(&self, key: &str) -> Result<()> {
        if matches!(self.kind, Some(HeadKind::Binary | HeadKind::MultiClass)) {
            let given = [
                ("loss", self.loss.is_some()),
                ("target", self.target.is_some()),
                ("mean", self.mean.is_some()),
                ("deviation", self.deviation.is_some()),
                ("log", self.log.is_some()),
            ];
            refuse_other_keys(key, "a head that predicts classes", &given, &[])?;
        }
        if let Some(share) = self.label_smoothing {
            ensure!(
                (0.0..1.0).contains(&share),
                "{key}.label_smoothing is {share}; use at least 0 and below 1, such as 0.1"
            );
        }
        ensure!(self.top_k != Some(0), "{key}.top_k is 0; use 1 or more");
        if let Some(target) = self.target {
            ensure!(
                target.is_finite(),
                "{key}.target is {target}; use a number that fits 32 bits"
            );
        }
        let (mean, deviation) = (self.mean.unwrap_or(0.0), self.deviation.unwrap_or(1.0));
        ensure!(
            mean.is_finite() && deviation.is_normal() && deviation > 0.0,
            "{key} has mean {mean} and deviation {deviation}; use finite numbers, the second above 0"
        );
        if let Some(weight) = self.weight {
            ensure!(
                weight >= 0.0 && weight.is_finite(),
                "{key}.weight is {weight}; use a finite number, 0 or more"
            );
        }
        Ok(())
    }
}

/// A key that would be ignored is a mistake, so it is reported.
pub(super) fn refuse_other_keys(
    section: &str,
    owner: &str,
    given: &[(&str, bool)],
    allowed: &[&str],
) -> Result<()> {
    match given
        .iter()
        .find(|(name, is_given)| *is_given && !allowed.contains(name))
    {
        None => Ok(()),
        Some((name, _)) if allowed.is_empty() => {
            bail!("{section}.{name} does not apply to {owner}; remove it")
        }
        Some((name, _)) => bail!(
            "{section}.{name} does not apply to {owner}, which takes {}; remove it",
            allowed.join(", ")
        ),
    }
}

/// The same for a section as JSON, in which null and an empty object are not given.
pub(super) fn refuse_keys_besides(
    section: &str,
    owner: &str,
    given: &Value,
    allowed: &[&str],
) -> Result<()> {
    let is_given =
        |value: &Value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty());
    let keys = given.as_object().into_iter().flatten();
    refuse_other_keys(
        section,
        owner,
        &Vec::from_iter(keys.map(|(name, value)| (&**name, is_given(value)))),
        allowed,
    )
}

pub(super) fn check_size(key: &str, size: usize, limit: usize) -> Result<()> {
    ensure!(
        (1..=limit).contains(&size),
        "{key} is {size}; use 1 to {limit}"
    );
    Ok(())
}

pub(super) fn check_dropout(key: &str, rate: f64) -> Result<()> {
    ensure!(
        (0.0..1.0).contains(&rate),
        "{key} is {rate}; use the share of values to drop, at least 0 and below 1"
    );
    Ok(())
}
