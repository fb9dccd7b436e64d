//! The job's `model` section: a preset, or a graph of named layers. See `docs/models.md`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most values that one row of a layer may hold.
pub const MAX_LAYER_WIDTH: usize = 1 << 24;
const MAX_EMBEDDING_DIM: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct ModelSpec {
    /// Left out: `mlp`, unless `layers` is given.
    pub preset: Option<Preset>,
    /// The features of `linear` and `mlp`. Left out: all of them.
    pub inputs: Option<Vec<String>>,
    /// The features of the linear half of `wide_and_deep`. Left out: the categorical ones.
    pub wide: Option<Vec<String>>,
    /// The features of the other half. Left out: all of them.
    pub deep: Option<Vec<String>>,
    pub hidden: Option<Vec<usize>>,
    pub activation: Option<Activation>,
    pub dropout: Option<f64>,
    /// The width of every embedding that `embeddings` does not name. Left out: 16, and a feature
    /// with few ids is one-hot.
    pub embedding_dim: Option<usize>,
    pub embeddings: BTreeMap<String, usize>,
    /// Whether `linear` has a bias.
    pub bias: Option<bool>,
    pub layers: Vec<LayerSpec>,
    /// Left out: one head on the last layer, of the kind that the label calls for.
    pub heads: Vec<HeadSpec>,
    /// Each class's factor in the training loss. A class that is not named has 1.
    pub class_weights: BTreeMap<String, f32>,
    /// Layers whose values are printed during training.
    pub watch: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Preset {
    Linear,
    Mlp,
    WideAndDeep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Linear,
    Relu,
    Sigmoid,
    Tanh,
}

/// One layer. Which of the optional keys apply depends on `type`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LayerSpec {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: LayerKind,
    /// Features or earlier layers. Left out: the layer before.
    pub inputs: Option<Vec<String>>,
    pub shape: Option<Vec<usize>>,
    pub units: Option<usize>,
    pub activation: Option<Activation>,
    pub bias: Option<bool>,
    pub dim: Option<usize>,
    pub combiner: Option<Combiner>,
    pub rate: Option<f64>,
    pub init: Option<InitSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerKind {
    Variable,
    Dense,
    Embedding,
    OneHot,
    Relu,
    Sigmoid,
    Tanh,
    Dropout,
    Concat,
    Add,
    Flatten,
}

/// How an embedding joins the vectors of a row that has several ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Combiner {
    Sum,
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InitSpec {
    Zeros,
    Constant(f32),
    /// Between minus this and plus this.
    Uniform(f32),
    /// With this standard deviation.
    Normal(f32),
    /// Normal, drawn again when beyond two standard deviations.
    TruncatedNormal(f32),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HeadSpec {
    /// Left out: what the label calls for.
    #[serde(rename = "type")]
    pub kind: Option<HeadKind>,
    /// Left out: the last layer.
    pub input: Option<String>,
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
    /// The preset in force: none when the layers are spelled out.
    pub fn chosen_preset(&self) -> Option<Preset> {
        self.layers
            .is_empty()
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
        const DEEP: [&str; 5] = [
            "hidden",
            "activation",
            "dropout",
            "embedding_dim",
            "embeddings",
        ];
        let (owner, allowed) = match self.chosen_preset() {
            None => ("a model with \"layers\"", vec![]),
            Some(Preset::Linear) => ("the preset \"linear\"", vec!["preset", "inputs", "bias"]),
            Some(Preset::Mlp) => (
                "the preset \"mlp\"",
                [&["preset", "inputs"][..], &DEEP].concat(),
            ),
            Some(Preset::WideAndDeep) => (
                "the preset \"wide_and_deep\"",
                [&["preset", "wide", "deep"][..], &DEEP].concat(),
            ),
        };
        let given = [
            ("preset", self.preset.is_some()),
            ("inputs", self.inputs.is_some()),
            ("wide", self.wide.is_some()),
            ("deep", self.deep.is_some()),
            ("hidden", self.hidden.is_some()),
            ("activation", self.activation.is_some()),
            ("dropout", self.dropout.is_some()),
            ("embedding_dim", self.embedding_dim.is_some()),
            ("embeddings", !self.embeddings.is_empty()),
            ("bias", self.bias.is_some()),
        ];
        refuse_other_keys("model", owner, &given, &allowed)?;
        for (index, &units) in self.hidden.iter().flatten().enumerate() {
            check_size(&format!("model.hidden[{index}]"), units, MAX_LAYER_WIDTH)?;
        }
        if let Some(rate) = self.dropout {
            check_dropout("model.dropout", rate)?;
        }
        if let Some(dim) = self.embedding_dim {
            check_size("model.embedding_dim", dim, MAX_EMBEDDING_DIM)?;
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

impl LayerSpec {
    pub fn new(name: impl Into<String>, kind: LayerKind, inputs: Vec<String>) -> Self {
        Self {
            name: name.into(),
            kind,
            inputs: Some(inputs),
            shape: None,
            units: None,
            activation: None,
            bias: None,
            dim: None,
            combiner: None,
            rate: None,
            init: None,
        }
    }

    fn validate(&self, key: &str) -> Result<()> {
        ensure!(
            !self.name.is_empty(),
            "{key}.name is empty; give the layer a name"
        );
        let (required, allowed): (_, &[&str]) = match self.kind {
            LayerKind::Variable => (Some("shape"), &["shape", "init"]),
            LayerKind::Dense => (
                Some("units"),
                &["inputs", "units", "activation", "bias", "init"],
            ),
            LayerKind::Embedding => (Some("dim"), &["inputs", "dim", "combiner", "init"]),
            LayerKind::Dropout => (Some("rate"), &["inputs", "rate"]),
            LayerKind::Concat | LayerKind::Add => (Some("inputs"), &["inputs"]),
            _ => (None, &["inputs"]),
        };
        let given = [
            ("inputs", self.inputs.is_some()),
            ("shape", self.shape.is_some()),
            ("units", self.units.is_some()),
            ("activation", self.activation.is_some()),
            ("bias", self.bias.is_some()),
            ("dim", self.dim.is_some()),
            ("combiner", self.combiner.is_some()),
            ("rate", self.rate.is_some()),
            ("init", self.init.is_some()),
        ];
        let owner = format!("a layer of type {}", serde_json::to_string(&self.kind)?);
        refuse_other_keys(key, &owner, &given, allowed)?;
        if let Some(name) = required {
            ensure!(
                given.contains(&(name, true)),
                "{key}.{name} is missing; {owner} needs it"
            );
        }
        if let Some(shape) = &self.shape {
            let len = shape
                .iter()
                .fold(1usize, |len, &side| len.saturating_mul(side));
            ensure!(
                !shape.is_empty() && (1..=MAX_LAYER_WIDTH).contains(&len),
                "{key}.shape is {shape:?}; use one or more sizes whose product is 1 to {MAX_LAYER_WIDTH}"
            );
        }
        if let Some(units) = self.units {
            check_size(&format!("{key}.units"), units, MAX_LAYER_WIDTH)?;
        }
        if let Some(dim) = self.dim {
            check_size(&format!("{key}.dim"), dim, MAX_EMBEDDING_DIM)?;
        }
        if let Some(rate) = self.rate {
            check_dropout(&format!("{key}.rate"), rate)?;
        }
        match self.init {
            Some(InitSpec::Constant(value)) if !value.is_finite() => {
                bail!("{key}.init.constant is {value}; use a number that fits 32 bits")
            }
            Some(
                InitSpec::Uniform(scale)
                | InitSpec::Normal(scale)
                | InitSpec::TruncatedNormal(scale),
            ) if !(scale > 0.0 && scale.is_finite()) => {
                bail!("{key}.init has the scale {scale}; use a finite number above 0, or \"zeros\"")
            }
            _ => Ok(()),
        }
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

fn check_size(key: &str, size: usize, limit: usize) -> Result<()> {
    ensure!(
        (1..=limit).contains(&size),
        "{key} is {size}; use 1 to {limit}"
    );
    Ok(())
}

fn check_dropout(key: &str, rate: f64) -> Result<()> {
    ensure!(
        (0.0..1.0).contains(&rate),
        "{key} is {rate}; use the share of values to drop, at least 0 and below 1"
    );
    Ok(())
}
