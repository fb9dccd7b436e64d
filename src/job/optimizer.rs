//! The job's `optimizer` section. See `docs/models.md`.

use anyhow::{Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::patterns;

use super::model::refuse_other_keys;
use super::schedule::ScheduleSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OptimizerKind {
    Sgd,
    Momentum,
    Nesterov,
    Adagrad,
    /// One accumulator for each row of a table. Plain Adagrad on dense variables.
    RowwiseAdagrad,
    Rmsprop,
    Adam,
    Adamw,
    Ftrl,
}

/// The whole section, or one of its groups. Which settings apply depends on `type`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct OptimizerSpec {
    /// Left out: Adam. A group without it takes the section's type and settings.
    #[serde(rename = "type")]
    pub kind: Option<OptimizerKind>,
    pub learning_rate: Option<f64>,
    /// A group without one follows the section's.
    pub schedule: Option<ScheduleSpec>,
    pub momentum: Option<f64>,
    pub rho: Option<f64>,
    #[serde(alias = "centred")]
    pub centered: Option<bool>,
    pub weight_decay: Option<f64>,
    pub initial_accumulator: Option<f64>,
    pub epsilon: Option<f64>,
    pub beta1: Option<f64>,
    pub beta2: Option<f64>,
    pub l1: Option<f64>,
    pub l2: Option<f64>,
    pub l2_shrinkage: Option<f64>,
    pub beta: Option<f64>,
    pub learning_rate_power: Option<f64>,
    /// The largest size of any one value of a batch's gradient.
    pub clip_value: Option<f64>,
    /// The largest norm of a batch's whole gradient.
    pub clip_norm: Option<f64>,
    /// In a group: the pattern that its variables' names match, such as `wide/*`.
    pub variables: Option<String>,
    /// In a group: the fewest and the most dimensions that its variables have. A table has 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_dims: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_dims: Option<usize>,
    /// The first group that matches a variable updates it.
    pub groups: Vec<OptimizerSpec>,
}

#[derive(Clone, Copy)]
enum Range {
    Positive,
    NotNegative,
    Decay,
    Power,
}

impl Range {
    fn check(self, key: &str, value: f64) -> Result<()> {
        // The arithmetic is in 32 bits, so the value must be in range after rounding too.
        let single = value as f32;
        let (fits, advice) = match self {
            Self::Positive => (single >= 1e-30, "a number above 0 (at least 1e-30)"),
            Self::NotNegative => (single >= 0.0, "0 or more"),
            Self::Decay => ((0.0..1.0).contains(&single), "at least 0 and below 1"),
            Self::Power => ((-1.0..=0.0).contains(&single), "-1 to 0"),
        };
        ensure!(fits, "{key} is {value:?}; use {advice}");
        ensure!(
            single.is_finite(),
            "{key} is {value:?}; use a number that fits 32 bits"
        );
        Ok(())
    }
}

impl OptimizerSpec {
    /// `is_torch`: it is of a Python model.
    pub fn validate(&self, is_torch: bool) -> Result<()> {
        for (name, limit) in self.clip_limits() {
            Range::Positive.check(&format!("optimizer.{name}"), limit)?;
        }
        self.validate_section("optimizer", is_torch)
    }

    /// Checks a second optimizer, found under `section`, whose gradients come already clipped.
    pub fn validate_as(&self, section: &str, is_torch: bool) -> Result<()> {
        self.refuse_clipping(section)?;
        self.validate_section(section, is_torch)
    }

    fn clip_limits(&self) -> impl Iterator<Item = (&str, f64)> {
        let limits = [
            ("clip_value", self.clip_value),
            ("clip_norm", self.clip_norm),
        ];
        limits
            .into_iter()
            .filter_map(|(name, limit)| Some((name, limit?)))
    }

    fn refuse_clipping(&self, key: &str) -> Result<()> {
        match self.clip_limits().next() {
            Some((name, _)) => bail!(
                "{key}.{name}: clipping applies to the whole gradient; move it to optimizer.{name}"
            ),
            None => Ok(()),
        }
    }

    fn validate_section(&self, section: &str, is_torch: bool) -> Result<()> {
        if let Some((key, _)) = self.selectors().next() {
            bail!(
                "{section}.{key} only applies to a group; move it into an entry of {section}.groups"
            );
        }
        self.validate_settings(section, is_torch)?;
        for (index, group) in self.groups.iter().enumerate() {
            let key = format!("{section}.groups[{index}]");
            ensure!(
                group.groups.is_empty(),
                "{key}.groups: groups do not nest; list them all in {section}.groups"
            );
            group.refuse_clipping(&key)?;
            ensure!(
                group.selectors().next().is_some(),
                "{key}.variables is missing; give a name pattern such as \"wide/*\", or min_dims or max_dims"
            );
            if let Some(pattern) = &group.variables {
                patterns::validate(&format!("{key}.variables"), pattern)?;
            }
            self.complete(group).validate_settings(&key, is_torch)?;
        }
        Ok(())
    }

    pub fn chosen_kind(&self) -> OptimizerKind {
        self.kind.unwrap_or(OptimizerKind::Adam)
    }

    /// The keys by which this group selects, with their values.
    pub fn selectors(&self) -> impl Iterator<Item = (&str, String)> {
        let pattern = self.variables.as_ref().map(|text| format!("{text:?}"));
        let [min, max] = [self.min_dims, self.max_dims].map(|dims| Some(dims?.to_string()));
        let keys = [("variables", pattern), ("min_dims", min), ("max_dims", max)];
        keys.into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
    }

    /// Whether this group selects a variable of this name and so many dimensions.
    pub fn matches(&self, variable: &str, dims: usize) -> bool {
        (self.min_dims.unwrap_or(0)..=self.max_dims.unwrap_or(usize::MAX)).contains(&dims)
            && (self.variables.as_deref())
                .is_none_or(|pattern| patterns::matches(pattern, variable))
    }

    /// The settings in force for one variable.
    pub fn for_variable(&self, variable: &str, dims: usize) -> Self {
        let group = (self.groups.iter()).find(|group| group.matches(variable, dims));
        self.complete(group.unwrap_or(&Self::default()))
    }

    fn complete(&self, group: &Self) -> Self {
        let schedule = group.schedule.clone().or_else(|| self.schedule.clone());
        if group.kind.is_some() {
            return Self {
                schedule,
                ..group.clone()
            };
        }
        Self {
            schedule,
            momentum: group.momentum.or(self.momentum),
            rho: group.rho.or(self.rho),
            centered: group.centered.or(self.centered),
            weight_decay: group.weight_decay.or(self.weight_decay),
            kind: self.kind,
            learning_rate: group.learning_rate.or(self.learning_rate),
            initial_accumulator: group.initial_accumulator.or(self.initial_accumulator),
            epsilon: group.epsilon.or(self.epsilon),
            beta1: group.beta1.or(self.beta1),
            beta2: group.beta2.or(self.beta2),
            l1: group.l1.or(self.l1),
            l2: group.l2.or(self.l2),
            l2_shrinkage: group.l2_shrinkage.or(self.l2_shrinkage),
            beta: group.beta.or(self.beta),
            learning_rate_power: group.learning_rate_power.or(self.learning_rate_power),
            ..group.clone()
        }
    }

    fn validate_settings(&self, key: &str, is_torch: bool) -> Result<()> {
        let kind = self.chosen_kind();
        let own: &[&str] = match kind {
            OptimizerKind::Sgd => &[],
            OptimizerKind::Momentum | OptimizerKind::Nesterov => &["momentum"],
            OptimizerKind::Adagrad | OptimizerKind::RowwiseAdagrad => {
                &["initial_accumulator", "epsilon"]
            }
            OptimizerKind::Rmsprop => &[
                "rho",
                "momentum",
                "epsilon",
                "initial_accumulator",
                "centered",
            ],
            OptimizerKind::Adam => &["beta1", "beta2", "epsilon"],
            OptimizerKind::Adamw => &["beta1", "beta2", "epsilon", "weight_decay"],
            OptimizerKind::Ftrl => &[
                "initial_accumulator",
                "l2_shrinkage",
                "beta",
                "learning_rate_power",
            ],
        };
        let mut allowed = [&["learning_rate", "l1", "l2"], own].concat();
        if is_torch && !matches!(kind, OptimizerKind::Adamw | OptimizerKind::Ftrl) {
            allowed.push("weight_decay");
        }
        // Whatever is divided by must not be zero.
        let positive_if = |divides| {
            if divides {
                Range::Positive
            } else {
                Range::NotNegative
            }
        };
        let has_epsilon =
            kind == OptimizerKind::Rmsprop || self.epsilon.is_some_and(|epsilon| epsilon >= 1e-30);
        let settings = [
            ("learning_rate", self.learning_rate, Range::NotNegative),
            (
                "initial_accumulator",
                self.initial_accumulator,
                positive_if(!has_epsilon),
            ),
            (
                "epsilon",
                self.epsilon,
                positive_if(!matches!(
                    kind,
                    OptimizerKind::Adagrad | OptimizerKind::RowwiseAdagrad
                )),
            ),
            ("momentum", self.momentum, Range::Decay),
            ("rho", self.rho, Range::Decay),
            ("weight_decay", self.weight_decay, Range::NotNegative),
            ("beta1", self.beta1, Range::Decay),
            ("beta2", self.beta2, Range::Decay),
            ("l1", self.l1, Range::NotNegative),
            ("l2", self.l2, Range::NotNegative),
            ("l2_shrinkage", self.l2_shrinkage, Range::NotNegative),
            ("beta", self.beta, Range::NotNegative),
            (
                "learning_rate_power",
                self.learning_rate_power,
                Range::Power,
            ),
        ];
        let owner = format!("the optimizer {}", serde_json::to_string(&kind)?);
        let mut given = settings
            .map(|(name, value, _)| (name, value.is_some()))
            .to_vec();
        given.push(("centered", self.centered.is_some()));
        refuse_other_keys(key, &owner, &given, &allowed)?;
        if let Some(schedule) = &self.schedule {
            schedule.validate(&format!("{key}.schedule"))?;
        }
        for (name, value, range) in settings {
            if let Some(value) = value {
                range.check(&format!("{key}.{name}"), value)?;
            }
        }
        Ok(())
    }
}
