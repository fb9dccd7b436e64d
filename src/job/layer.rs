//! One entry of `model.layers`. See `docs/models.md`.

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::model::{check_dropout, check_size, refuse_keys_besides};

/// The most values that one row of a layer may hold.
pub const MAX_LAYER_WIDTH: usize = 1 << 24;
pub(super) const MAX_EMBEDDING_DIM: usize = 4096;
const MAX_WINDOW_SIDE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Linear,
    Relu,
    Relu6,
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
    /// Embeddings that name one table share it. Left out: the layer's name.
    pub table: Option<String>,
    /// A convolution's output channels.
    pub filters: Option<usize>,
    /// Of the window.
    pub size: Option<Sides>,
    /// Left out: 1 for a convolution, and the size for a pool.
    pub stride: Option<Sides>,
    /// Left out: none.
    pub padding: Option<Padding>,
    /// The share of a moving average that each step keeps. Left out: 0.9.
    pub momentum: Option<f64>,
    /// Left out: 1e-5.
    pub epsilon: Option<f64>,
    /// A slice's first channel.
    pub start: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LayerKind {
    Variable,
    Dense,
    Embedding,
    OneHot,
    Conv,
    DepthwiseConv,
    MaxPool,
    AveragePool,
    GlobalMaxPool,
    GlobalAveragePool,
    BatchNorm,
    Relu,
    Relu6,
    Sigmoid,
    Tanh,
    Dropout,
    Concat,
    Add,
    /// The mean of its inputs. A head that reads it trains each of them on its own loss.
    Ensemble,
    Multiply,
    Flatten,
    Reshape,
    Slice,
    Sum,
    Fm,
    Dot,
}

/// How an embedding joins the vectors of a row that has several ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Combiner {
    Sum,
    Mean,
    /// The sum, over the root of the sum of the squared weights.
    Sqrtn,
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

/// One number for all sides, or one for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a whole number, or a list with one for each side"
)]
pub enum Sides {
    All(usize),
    Each(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "snake_case",
    expecting = r#"expected "same", "valid", a whole number, or a list with one for each side"#
)]
pub enum Padding {
    /// At stride 1, the output is as large as the input.
    Same,
    Valid,
    #[serde(untagged)]
    Zeros(Sides),
}

impl Sides {
    pub fn numbers(&self) -> &[usize] {
        match self {
            Self::All(number) => std::slice::from_ref(number),
            Self::Each(numbers) => numbers,
        }
    }
}

impl Activation {
    /// For those that clamp a value between zero and a limit.
    pub fn ceiling(self) -> Option<f32> {
        match self {
            Self::Relu => Some(f32::INFINITY),
            Self::Relu6 => Some(6.0),
            _ => None,
        }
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
            table: None,
            filters: None,
            size: None,
            stride: None,
            padding: None,
            momentum: None,
            epsilon: None,
            start: None,
        }
    }

    pub(super) fn validate(&self, key: &str) -> Result<()> {
        ensure!(
            !self.name.is_empty(),
            "{key}.name is empty; give the layer a name"
        );
        let (required, optional): (&[&str], &[&str]) = match self.kind {
            LayerKind::Variable => (&["shape"], &["init"]),
            LayerKind::Dense => (&["units"], &["inputs", "activation", "bias", "init"]),
            LayerKind::Embedding => (&["dim"], &["inputs", "combiner", "init", "table"]),
            LayerKind::Conv => (
                &["filters", "size"],
                &["inputs", "stride", "padding", "activation", "bias", "init"],
            ),
            LayerKind::DepthwiseConv => (
                &["size"],
                &["inputs", "stride", "padding", "activation", "bias", "init"],
            ),
            LayerKind::MaxPool | LayerKind::AveragePool => {
                (&["size"], &["inputs", "stride", "padding"])
            }
            LayerKind::BatchNorm => (&[], &["inputs", "activation", "momentum", "epsilon"]),
            LayerKind::Dropout => (&["rate"], &["inputs"]),
            LayerKind::Add => (&["inputs"], &["activation"]),
            LayerKind::Concat | LayerKind::Multiply | LayerKind::Ensemble => (&["inputs"], &[]),
            LayerKind::Reshape => (&["shape"], &["inputs"]),
            LayerKind::Slice => (&["start", "units"], &["inputs"]),
            _ => (&[], &["inputs"]),
        };
        let mut given = serde_json::to_value(self)?;
        (given["name"], given["type"]) = Default::default();
        let owner = format!("a layer of type {}", serde_json::to_string(&self.kind)?);
        refuse_keys_besides(key, &owner, &given, &[required, optional].concat())?;
        for name in required {
            ensure!(
                !given[name].is_null(),
                "{key}.{name} is missing; {owner} needs it"
            );
        }
        self.validate_image_keys(key)?;
        if let Some(shape) = &self.shape {
            let len = saturating_len(shape);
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

    fn validate_image_keys(&self, key: &str) -> Result<()> {
        if let Some(filters) = self.filters {
            check_size(&format!("{key}.filters"), filters, MAX_LAYER_WIDTH)?;
        }
        for (name, sides) in [("size", &self.size), ("stride", &self.stride)] {
            for &side in sides.iter().flat_map(Sides::numbers) {
                check_size(&format!("{key}.{name}"), side, MAX_WINDOW_SIDE)?;
            }
        }
        if let Some(momentum) = self.momentum {
            ensure!(
                (0.0..1.0).contains(&momentum),
                "{key}.momentum is {momentum}; use at least 0 and below 1, such as 0.9"
            );
        }
        if let Some(epsilon) = self.epsilon {
            ensure!(
                (1e-12..=1.0).contains(&epsilon),
                "{key}.epsilon is {epsilon}; use 1e-12 to 1"
            );
        }
        ensure!(
            self.kind != LayerKind::BatchNorm
                || !matches!(
                    self.activation,
                    Some(Activation::Sigmoid | Activation::Tanh)
                ),
            "{key}.activation must be linear, relu or relu6 here; make any other a layer of its own"
        );
        Ok(())
    }
}

/// The values in a shape that may be far too large, which gives `usize::MAX`.
pub fn saturating_len(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
