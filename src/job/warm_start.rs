//! The job's `warm_start` section. See `docs/warm-start.md`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FeatureSpec, Job, LabelSpec, Patterns};
use crate::storage;

/// Where the weights come from while `model_dir` has no checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct WarmStartSpec {
    /// The `model_dir` of an earlier job.
    pub from: Option<String>,
    /// A `.safetensors` file, or a Hugging Face name: `OWNER/MODEL`, perhaps with `@REVISION`.
    pub pretrained: Option<String>,
    /// The variables and tables to take, by name or pattern. Left out: all.
    pub variables: Option<Patterns>,
    /// Those among them that start fresh all the same.
    pub exclude: Patterns,
    /// Also take the optimizer's state, where the method is the same.
    pub optimizer_state: bool,
    /// Filled in at the first start: for each variable whose Adam state is taken, the steps behind it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub adam_steps: BTreeMap<String, u64>,
    /// Filled in at the first start: how the source chose its held-out rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdout: Option<HoldoutKey>,
}

/// What decides a row's side of `data.holdout`. Warm starts hand it on, so no change of theirs moves a row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldoutKey {
    pub seed: u64,
    pub features: Vec<FeatureSpec>,
    pub labels: Vec<LabelSpec>,
    /// The largest `data.holdout` whose rows no earlier model has trained on.
    pub unseen_share: f64,
}

impl Job {
    /// `None` without data.
    pub fn holdout_key(&self) -> Option<HoldoutKey> {
        let inherited = self
            .warm_start
            .as_ref()
            .and_then(|spec| spec.holdout.clone());
        inherited.or_else(|| self.own_holdout_key())
    }

    /// That of a job without a source.
    pub fn own_holdout_key(&self) -> Option<HoldoutKey> {
        Some(HoldoutKey {
            seed: self.seed,
            features: self.features.clone(),
            labels: self.data.as_ref()?.labels().cloned().collect(),
            unseen_share: 1.0,
        })
    }

    pub fn held_out_share(&self) -> Option<f64> {
        self.data.as_ref()?.held_out_share()
    }
}

impl Default for WarmStartSpec {
    fn default() -> Self {
        Self {
            from: None,
            pretrained: None,
            variables: None,
            exclude: Patterns::default(),
            optimizer_state: true,
            adam_steps: BTreeMap::new(),
            holdout: None,
        }
    }
}

/// Whether this value of `pretrained` is a path, and not a name on the Hub.
pub fn is_weights_file(pretrained: &str) -> bool {
    pretrained.to_ascii_lowercase().ends_with(".safetensors")
}

/// Its parts become parts of a URL and of a path.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
    model.splitn(2, '/').chain([revision]).all(is_word)
}

impl WarmStartSpec {
    pub fn validate(&self) -> Result<()> {
        for path in self.from.iter().chain(&self.pretrained) {
            storage::check_scheme(path.as_ref()).context("warm_start")?;
        }
        match (&self.from, &self.pretrained) {
            (Some(_), Some(_)) => bail!(
                "warm_start has both from and pretrained; keep one, and set the other to null"
            ),
            (None, Some(name)) => ensure!(
                is_weights_file(name) || is_hub_name(name),
                "warm_start.pretrained is {name:?}; use a file that ends in .safetensors, or a Hugging Face name such as timm/resnet18.a1_in1k"
            ),
            (from, None) => ensure!(
                from.as_ref().is_some_and(|from| !from.is_empty()),
                "warm_start names no source; set warm_start.from to a model_dir, or warm_start.pretrained"
            ),
        }
        self.variables
            .iter()
            .try_for_each(|patterns| patterns.validate("warm_start.variables"))?;
        self.exclude.validate("warm_start.exclude")
    }

    /// Makes its paths start from the job file's folder, which `--data_root` does not replace.
    pub fn anchor(&mut self, folder: &Path) {
        let file = self
            .pretrained
            .as_mut()
            .filter(|name| is_weights_file(name));
        for path in self.from.iter_mut().chain(file) {
            *path = storage::join(folder, &*path).to_string_lossy().into_owned();
        }
    }

    pub fn takes(&self, name: &str) -> bool {
        self.variables
            .as_ref()
            .is_none_or(|patterns| patterns.matches(name))
            && !self.exclude.matches(name)
    }
}
