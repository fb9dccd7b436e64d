//! Validation in time: `data.holdout_from`, and `train.refit_epochs`, which trains on held-out rows
//! once they are scored.

use anyhow::{Context, Result, ensure};
use chrono::{NaiveDate, NaiveDateTime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DatePart, FeatureType, Job, suggest};

/// The training rows in which a feature has reached a value stand in for `data.eval`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldoutFrom {
    /// A numeric feature of one column.
    pub feature: String,
    pub value: Threshold,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = r#"expected a number, or a date such as "2031-01-25""#
)]
pub enum Threshold {
    Number(f64),
    /// `2031-01-25` or `2031-01-25 13:45:00`, in `data.timezone`.
    Date(String),
}

impl Threshold {
    pub fn clock(&self) -> Option<NaiveDateTime> {
        let Self::Date(text) = self else { return None };
        let time = text.replacen(' ', "T", 1).parse().ok();
        time.or_else(|| Some(text.parse::<NaiveDate>().ok()?.into()))
    }
}

impl Job {
    /// `data.holdout_from`, unless files are named for the evaluation.
    pub fn holdout_from(&self) -> Option<&HoldoutFrom> {
        let data = self.data.as_ref().filter(|data| data.eval.is_empty())?;
        data.holdout_from.as_ref()
    }

    /// Whether rows of the training files are the evaluation's.
    pub fn holds_out(&self) -> bool {
        self.held_out_share().is_some() || self.holdout_from().is_some()
    }

    /// 0 without held-out rows.
    pub fn refit_epochs(&self) -> u64 {
        self.train
            .refit_epochs
            .filter(|_| self.holds_out())
            .unwrap_or(0)
    }

    pub(super) fn validate_refit(&self) -> Result<()> {
        let data = self.data.as_ref();
        if let Some(from) = data.and_then(|data| data.holdout_from.as_ref()) {
            ensure!(
                data.is_some_and(|data| data.holdout.is_none()),
                "data has both holdout and holdout_from; keep one, and set the other to null"
            );
            self.validate_holdout_from(from)?;
        }
        if self.train.refit_epochs.is_none() {
            return Ok(());
        }
        ensure!(
            data.is_some_and(|data| data.holdout.is_some() || data.holdout_from.is_some()),
            "train.refit_epochs trains on held-out rows, and the job has none; remove it, or set data.holdout or data.holdout_from"
        );
        ensure!(
            self.train.epochs.is_some(),
            "train.refit_epochs follows train.epochs, which is left out; set it"
        );
        ensure!(
            self.refit_epochs() == 0 || !self.evaluate.decides(),
            "train.refit_epochs trains on the rows that evaluate.keep_best, early_stopping and reduce_on_plateau go by; remove it or them"
        );
        Ok(())
    }

    fn validate_holdout_from(&self, HoldoutFrom { feature, value }: &HoldoutFrom) -> Result<()> {
        let suitable = self.features.iter().filter(|it| {
            (it.kind, it.width(), it.part.unwrap_or_default())
                == (FeatureType::Numeric, 1, DatePart::Days)
        });
        let found = suitable.clone().find(|it| it.name == *feature).with_context(|| {
            format!(
                "data.holdout_from.feature is {feature:?}, which is no numeric feature of one number or date; {}",
                suggest(feature, &Vec::from_iter(suitable.map(|it| &it.name)))
            )
        })?;
        let (fits, example) = match found.date {
            Some(_) => (
                value.clock().is_some(),
                r#"a date such as "2031-01-25" or "2031-01-25 13:45:00""#,
            ),
            None => (matches!(value, Threshold::Number(_)), "a number"),
        };
        ensure!(
            fits,
            "data.holdout_from.value is {}; for the feature {feature:?}, give {example}",
            serde_json::json!(value)
        );
        Ok(())
    }
}
