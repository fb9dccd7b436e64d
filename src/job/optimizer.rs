//! The job's `optimizer` section. See `docs/models.md`.

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::model::refuse_other_keys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OptimizerKind {
    Sgd,
    Adagrad,
    Adam,
    Ftrl,
}

/// The whole section, or one of its groups. Which settings apply depends on `type`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct OptimizerSpec {
    /// Left out: Adam. A group without it takes the section's type and settings.
    #[serde(rename = "type")]
    pub kind: Option<OptimizerKind>,
    pub learning_rate: Option<f64>,
    pub initial_accumulator: Option<f64>,
    pub epsilon: Option<f64>,
    pub beta1: Option<f64>,
    pub beta2: Option<f64>,
    pub l1: Option<f64>,
    pub l2: Option<f64>,
    pub l2_shrinkage: Option<f64>,
    pub beta: Option<f64>,
    pub learning_rate_power: Option<f64>,
    /// In a group: the pattern that its variables' names match, such as `wide/*`.
    pub variables: Option<String>,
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
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.variables.is_none(),
            "optimizer.variables only applies to a group; move it into an entry of optimizer.groups"
        );
        self.validate_settings("optimizer")?;
        for (index, group) in self.groups.iter().enumerate() {
            let key = format!("optimizer.groups[{index}]");
            ensure!(
                group.groups.is_empty(),
                "{key}.groups: groups do not nest; list them all in optimizer.groups"
            );
            let pattern = group.variables.as_deref().ok_or_else(|| {
                anyhow!("{key}.variables is missing; give a name pattern such as \"wide/*\"")
            })?;
            glob::Pattern::new(pattern)
                .map_err(|error| anyhow!("{key}.variables is {pattern:?}: {}", error.msg))?;
            self.complete(group).validate_settings(&key)?;
        }
        Ok(())
    }

    pub fn chosen_kind(&self) -> OptimizerKind {
        self.kind.unwrap_or(OptimizerKind::Adam)
    }

    /// Whether this group's pattern matches a variable's name.
    pub fn matches(&self, variable: &str) -> bool {
        self.variables.as_deref().is_some_and(|pattern| {
            pattern == variable || glob::Pattern::new(pattern).is_ok_and(|p| p.matches(variable))
        })
    }

    /// The settings in force for one variable.
    pub fn for_variable(&self, variable: &str) -> Self {
        let group = self.groups.iter().find(|group| group.matches(variable));
        self.complete(group.unwrap_or(&Self::default()))
    }

    fn complete(&self, group: &Self) -> Self {
        if group.kind.is_some() {
            return group.clone();
        }
        Self {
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

    fn validate_settings(&self, key: &str) -> Result<()> {
        let kind = self.chosen_kind();
        let allowed: &[&str] = match kind {
            OptimizerKind::Sgd => &["learning_rate"],
            OptimizerKind::Adagrad => &["learning_rate", "initial_accumulator", "epsilon"],
            OptimizerKind::Adam => &["learning_rate", "beta1", "beta2", "epsilon"],
            OptimizerKind::Ftrl => &[
                "learning_rate",
                "initial_accumulator",
                "l1",
                "l2",
                "l2_shrinkage",
                "beta",
                "learning_rate_power",
            ],
        };
        // Whatever is divided by must not be zero.
        let positive_if = |divides| {
            if divides {
                Range::Positive
            } else {
                Range::NotNegative
            }
        };
        let has_epsilon = self.epsilon.is_some_and(|epsilon| epsilon >= 1e-30);
        let settings = [
            (
                "learning_rate",
                self.learning_rate,
                positive_if(kind == OptimizerKind::Ftrl),
            ),
            (
                "initial_accumulator",
                self.initial_accumulator,
                positive_if(!has_epsilon),
            ),
            (
                "epsilon",
                self.epsilon,
                positive_if(kind == OptimizerKind::Adam),
            ),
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
        let given = settings.map(|(name, value, _)| (name, value.is_some()));
        refuse_other_keys(key, &owner, &given, allowed)?;
        for (name, value, range) in settings {
            if let Some(value) = value {
                range.check(&format!("{key}.{name}"), value)?;
            }
        }
        Ok(())
    }
}
