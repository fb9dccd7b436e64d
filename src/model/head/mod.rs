//! Heads: an engine's outputs turned into a loss and its gradient.

mod scores;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use ndarray::{ArrayView2, ArrayViewMut2};
use serde::{Deserialize, Serialize};

use super::unknown_name;
use crate::data::{Batch, LabelSchema, Schema};
use crate::job::{HeadKind, HeadSpec, ModelSpec, RegressionLoss, signed_log};
use crate::kernels::{flush, rows, rows_mut};

/// A confident, right answer has a gradient so small that the products behind it would be
/// denormal, and slow. Below this it is zero.
const MIN_GRADIENT: f32 = 1e-18;
const DEFAULT_TOP_K: usize = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    /// The values that it reads for each row.
    pub width: usize,
    /// A regression predicts `mean` plus `deviation` times its values.
    pub mean: f32,
    pub deviation: f32,
    /// That is then the logarithm of the prediction, as `signed_log` takes it.
    pub log: bool,
    pub top_k: Option<usize>,
    weight: f32,
    smoothing: f32,
    /// By class number, for training. Empty when all are 1.
    class_weights: Vec<f32>,
    /// Which of the extra labels it predicts, if not the main one.
    extra_label: Option<usize>,
    objective: Objective,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Objective {
    Regression(RegressionLoss, Target),
    /// These two hold the names of the classes.
    Binary(Vec<String>),
    MultiClass(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    Constant(f32),
    Label,
}

/// The job's heads. Left out, there is one for each label.
pub fn head_specs(model: &ModelSpec, schema: &Schema) -> Vec<HeadSpec> {
    if !model.heads.is_empty() {
        return model.heads.clone();
    }
    let extra = schema
        .extra_labels
        .iter()
        .map(|(name, _)| Some(name.clone()));
    let head = |label| HeadSpec {
        label,
        ..HeadSpec::default()
    };
    [None].into_iter().chain(extra).map(head).collect()
}

/// The size that a preset gives its last layer.
pub fn outputs_for(spec: &HeadSpec, schema: &Schema) -> Result<usize> {
    let (_, label) = label_of(spec, schema)?;
    Ok(match (kind_of(spec, label, 1), label) {
        (HeadKind::MultiClass, Some(LabelSchema::Classes(classes))) => classes.len().max(1),
        _ => 1,
    })
}

/// With its place among the extra labels.
fn label_of<'a>(
    spec: &HeadSpec,
    schema: &'a Schema,
) -> Result<(Option<usize>, Option<&'a LabelSchema>)> {
    let Some(name) = &spec.label else {
        return Ok((None, schema.label.as_ref()));
    };
    let columns = schema.extra_labels.iter().map(|(column, _)| &**column);
    let Some(at) = columns.clone().position(|column| column == name) else {
        let role = "in data.extra_labels (leave it out for data.label)";
        bail!("a head's label is {}", unknown_name(name, role, columns));
    };
    Ok((Some(at), Some(&schema.extra_labels[at].1)))
}

fn kind_of(spec: &HeadSpec, label: Option<&LabelSchema>, width: usize) -> HeadKind {
    spec.kind.unwrap_or(match label {
        _ if spec.mean.or(spec.deviation).is_some() || spec.log.is_some() => HeadKind::Regression,
        _ if spec.loss.is_some() || spec.target.is_some() => HeadKind::Regression,
        Some(LabelSchema::Classes(classes)) if classes.len() == 2 && width != 2 => HeadKind::Binary,
        Some(LabelSchema::Classes(_)) => HeadKind::MultiClass,
        Some(LabelSchema::Number) | None => HeadKind::Regression,
    })
}

impl Target {
    fn new(spec: &HeadSpec, label: Option<&LabelSchema>) -> Result<Self> {
        Ok(match (spec.target, label) {
            (Some(target), _) => Self::Constant(target),
            (None, None) => {
                bail!("the job has no label; give it data, or give the head a constant \"target\"")
            }
            (None, Some(LabelSchema::Number)) => Self::Label,
            (None, Some(LabelSchema::Classes(_))) => bail!(
                "it is a regression, but data.label.type is \"class\"; set that to \"number\", or \
                 use a head of type \"binary\" or \"multi_class\""
            ),
        })
    }

    fn of_row(&self, labels: &[f32], row: usize) -> f32 {
        match self {
            Self::Constant(target) => *target,
            Self::Label => labels[row],
        }
    }
}

fn classes_of(label: Option<&LabelSchema>) -> Result<Vec<String>> {
    match label {
        Some(LabelSchema::Classes(classes)) if classes.len() >= 2 => Ok(classes.clone()),
        Some(LabelSchema::Classes(classes)) => bail!(
            "the label's only values are {classes:?}; train on rows of at least two classes, or \
             list them in data.label.classes"
        ),
        Some(LabelSchema::Number) => bail!(
            "it predicts classes, but data.label.type is \"number\"; set that to \"class\", or \
             use a head of type \"regression\""
        ),
        None => bail!("it predicts classes, but the job has no label; give it data"),
    }
}

impl Head {
    /// Keeps a row with an extreme feature from an astronomical prediction.
    pub const MAX_LOG_DEVIATIONS: f32 = 5.0;

    /// It reads the output `name`, whose rows have this `shape`.
    pub fn new(spec: &HeadSpec, name: &str, shape: &[usize], schema: &Schema) -> Result<Self> {
        let width = shape.iter().product();
        let (extra_label, label) = label_of(spec, schema)?;
        let (objective, needed) = match kind_of(spec, label, width) {
            HeadKind::Regression => {
                let loss = spec.loss.unwrap_or(RegressionLoss::SquaredError);
                let needed = if spec.target.is_some() { width } else { 1 };
                (
                    Objective::Regression(loss, Target::new(spec, label)?),
                    needed,
                )
            }
            HeadKind::Binary => {
                let classes = classes_of(label)?;
                ensure!(
                    classes.len() == 2,
                    "it is binary, but the label has {} classes; use the type \"multi_class\"",
                    classes.len()
                );
                (Objective::Binary(classes), 1)
            }
            HeadKind::MultiClass => {
                let classes = classes_of(label)?;
                let needed = classes.len();
                (Objective::MultiClass(classes), needed)
            }
        };
        ensure!(
            width == needed,
            "it reads {name:?}, of shape {shape:?}, but this label needs the shape [{needed}]; end \
             with a dense layer with \"units\": {needed}"
        );
        ensure!(
            !matches!(objective, Objective::Regression(..)) || spec.label_smoothing.is_none(),
            "label_smoothing does not apply to a regression; remove it"
        );
        let is_ranked = matches!(objective, Objective::MultiClass(_));
        ensure!(
            is_ranked || spec.top_k.is_none(),
            "top_k applies only to the type \"multi_class\"; remove it"
        );
        Ok(Self {
            class_weights: Vec::new(),
            extra_label,
            smoothing: spec.label_smoothing.unwrap_or(0.0),
            top_k: spec
                .top_k
                .or((is_ranked && width > DEFAULT_TOP_K).then_some(DEFAULT_TOP_K)),
            width,
            mean: spec.mean.unwrap_or(0.0),
            deviation: spec.deviation.unwrap_or(1.0),
            log: spec.log == Some(true),
            weight: spec.weight.unwrap_or(1.0),
            objective,
        })
    }

    /// Gives `model.class_weights` to the heads that predict the classes of the main label.
    pub fn set_class_weights(heads: &mut [Self], named: &BTreeMap<String, f32>) -> Result<()> {
        let mut is_used = named.is_empty();
        for head in heads.iter_mut().filter(|_| !named.is_empty()) {
            let (Some(classes), None) = (head.classes(), head.extra_label) else {
                continue;
            };
            if let Some(name) = named.keys().find(|name| !classes.contains(name)) {
                let unknown = unknown_name(name, "a class", classes.iter().map(String::as_str));
                bail!("model.class_weights names {unknown}");
            }
            let weight = |class| named.get(class).copied().unwrap_or(1.0);
            (head.class_weights, is_used) = (classes.iter().map(weight).collect(), true);
        }
        ensure!(
            is_used,
            "model.class_weights is given, but the model predicts no classes; weigh its rows with data.weight"
        );
        Ok(())
    }

    /// The place of its label among the job's, where the main one is the first.
    pub fn label_index(&self) -> usize {
        self.extra_label.map_or(0, |at| at + 1)
    }

    fn labels<'a>(&self, batch: &'a Batch) -> &'a [f32] {
        self.extra_label
            .map_or(&batch.labels, |at| &batch.extra_labels[at])
    }

    fn scaled(&self, target: f32) -> f32 {
        let target = match self.log {
            true => signed_log(target.into()) as f32,
            false => target,
        };
        (target - self.mean) / self.deviation
    }

    fn unscaled(&self, output: f32) -> f32 {
        if !self.log {
            return output * self.deviation + self.mean;
        }
        let limit = Self::MAX_LOG_DEVIATIONS;
        let logarithm = output.clamp(-limit, limit) * self.deviation + self.mean;
        libm::expm1f(logarithm.abs()).copysign(logarithm)
    }

    /// Their names by number, or none for a regression.
    pub fn classes(&self) -> Option<&[String]> {
        match &self.objective {
            Objective::Regression(..) => None,
            Objective::Binary(classes) | Objective::MultiClass(classes) => Some(classes),
        }
    }

    /// The weighted loss summed over the rows. In training, adds the gradient of its *mean* to `gradient`.
    ///
    /// The mean divides by the rows, not by their weight, so that batches add up to a larger one.
    pub fn loss(
        &self,
        outputs: ArrayView2<f32>,
        batch: &Batch,
        gradient: Option<ArrayViewMut2<f32>>,
    ) -> f64 {
        let scale = self.weight / batch.rows as f32;
        let by_class = gradient.is_some() && !self.class_weights.is_empty();
        let (labels, mut gradients) = (self.labels(batch), gradient.map(rows_mut));
        let mut sum = 0.0;
        for (row, outputs) in rows(outputs).enumerate() {
            let mut weight = batch.weight(row);
            if by_class {
                weight *= self.class_weights[labels[row] as usize];
            }
            let gradient = gradients.as_mut().and_then(Iterator::next);
            let add = |derivative: &dyn Fn(usize) -> f32| {
                for (at, gradient) in gradient.into_iter().flatten().enumerate() {
                    *gradient += flush(derivative(at), MIN_GRADIENT) * (scale * weight);
                }
            };
            let loss = match &self.objective {
                Objective::Regression(loss, target) => {
                    let target = self.scaled(target.of_row(labels, row));
                    let share = (self.width as f32).recip();
                    add(&|at| error_derivative(*loss, outputs[at] - target) * share);
                    mean_error(*loss, outputs, target)
                }
                Objective::Binary(_) => {
                    let (sign, spread) = (1.0 - 2.0 * labels[row], self.smoothing / 2.0);
                    let wrong = sign * outputs[0];
                    add(&|_| sign * (sigmoid(wrong) - spread));
                    f64::from(softplus(wrong) - spread * wrong)
                }
                Objective::MultiClass(_) => {
                    let (label, softmax) = (labels[row] as usize, Softmax::new(outputs));
                    let (kept, spread) = (1.0 - self.smoothing, self.smoothing / self.width as f32);
                    add(&|at| {
                        softmax.probability(outputs[at]) - (kept * f32::from(at == label) + spread)
                    });
                    let others = outputs
                        .iter()
                        .filter(|_| spread > 0.0)
                        .map(|&logit| spread * softmax.cross_entropy(logit));
                    f64::from(kept * softmax.cross_entropy(outputs[label]) + others.sum::<f32>())
                }
            };
            sum += loss * f64::from(weight);
        }
        sum * f64::from(self.weight)
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

/// The loss at this logit of the wrong class, in a form that keeps its precision in both tails.
fn softplus(wrong: f32) -> f32 {
    wrong.max(0.0) + libm::log1pf(libm::expf(-wrong.abs()))
}

fn mean_error(loss: RegressionLoss, outputs: &[f32], target: f32) -> f64 {
    let errors = outputs
        .iter()
        .map(|&output| f64::from(output) - f64::from(target));
    let sum: f64 = match loss {
        RegressionLoss::SquaredError => errors.map(|error| error * error).sum(),
        RegressionLoss::AbsoluteError => errors.map(f64::abs).sum(),
    };
    sum / outputs.len() as f64
}

fn error_derivative(loss: RegressionLoss, error: f32) -> f32 {
    match loss {
        RegressionLoss::SquaredError => 2.0 * error,
        RegressionLoss::AbsoluteError if error == 0.0 => 0.0,
        RegressionLoss::AbsoluteError => error.signum(),
    }
}

/// Works relative to the largest logit, so that nothing overflows.
struct Softmax {
    largest: f32,
    total: f32,
}

impl Softmax {
    fn new(logits: &[f32]) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total = logits.iter().map(|logit| libm::expf(logit - largest)).sum();
        Self { largest, total }
    }

    fn probability(&self, logit: f32) -> f32 {
        libm::expf(logit - self.largest) / self.total
    }

    fn cross_entropy(&self, logit: f32) -> f32 {
        libm::logf(self.total) + (self.largest - logit)
    }
}
