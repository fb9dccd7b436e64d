//! `evaluate.metric`: the place of one number in an evaluation's result.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::suggest;

const HIGHER_IS_BETTER: [&str; 9] = [
    "accuracy",
    "auc",
    "pr_auc",
    "group_auc",
    "top_k_accuracy",
    "precision",
    "recall",
    "r2",
    "best_f1.f1",
];
const LOWER_IS_BETTER: [&str; 5] = ["loss", "log_loss", "rmse", "mae", "calibration.error"];
/// In the names that a Python model gives its own metrics.
const WORDS_OF_SCORES: &str =
    "accuracy acc auc precision recall f1 dice iou miou hit hr ndcg mrr r2 psnr ssim bleu";
const WORDS_OF_ERRORS: &str = "loss error err mae mse rmse mape nll perplexity ppl bpc wer cer";

/// Any number that an evaluation reports, with dots between the keys that lead to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("examples" = [
    "loss", "accuracy", "auc", "pr_auc", "rmse", "calibration.error", "classes.cat.recall", "heads.head_1.auc",
]))]
pub struct Metric(pub String);

impl Default for Metric {
    fn default() -> Self {
        Self("loss".into())
    }
}

impl Metric {
    /// Those in an evaluation's result that have a value.
    pub fn all_in(result: &Value) -> Vec<(Self, f64)> {
        let mut found = Vec::new();
        collect(result, "", &mut found);
        found
    }

    /// `None` if it is undefined or not finite.
    pub fn value(&self, result: &Value) -> Option<f64> {
        let mut all = Self::all_in(result).into_iter();
        all.find_map(|(metric, value)| (metric == *self).then_some(value))
    }

    /// `None` if the name has no telling word, or words of both kinds.
    pub(super) fn is_higher_better(&self) -> Option<bool> {
        if self.is_known() {
            return Some(self.is_one_of(&HIGHER_IS_BETTER));
        }
        let name = self.0.to_lowercase();
        let words = || name.split(|c: char| !c.is_alphanumeric());
        let has = |known: &str| words().any(|word| known.split(' ').any(|known| known == word));
        let is_score = has(WORDS_OF_SCORES);
        (is_score != has(WORDS_OF_ERRORS)).then_some(is_score)
    }

    /// A metric that has a value, whatever is predicted, on just those rows on which this one can.
    pub fn independent_of_predictions(&self) -> Self {
        match self.0.strip_suffix("precision") {
            Some(place) => Self(format!("{place}recall")),
            None => self.clone(),
        }
    }

    fn is_one_of(&self, names: &[&str]) -> bool {
        let mut places = names.iter().filter_map(|name| self.0.strip_suffix(name));
        places.any(|place| place.is_empty() || place.ends_with('.'))
    }

    /// Whether the built-in heads report such a metric.
    pub fn is_known(&self) -> bool {
        self.is_one_of(&HIGHER_IS_BETTER) || self.is_one_of(&LOWER_IS_BETTER)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let names = [&LOWER_IS_BETTER[..], &HIGHER_IS_BETTER].concat();
        ensure!(
            self.is_known(),
            "evaluate.metric is {:?}, which is no metric; {}",
            self.0,
            suggest(&self.0, &names)
        );
        Ok(())
    }
}

fn collect(value: &Value, prefix: &str, found: &mut Vec<(Metric, f64)>) {
    for (key, value) in value.as_object().into_iter().flatten() {
        let metric = Metric(format!("{prefix}{key}"));
        collect(value, &format!("{}.", metric.0), found);
        for item in value.as_array().into_iter().flatten() {
            if let Some(name) = item["name"].as_str() {
                collect(item, &format!("{}.{name}.", metric.0), found);
            }
        }
        let is_metric = metric.is_known() || (prefix.is_empty() && key != "rows");
        if let Some(number) = value.as_f64().filter(|_| is_metric) {
            found.push((metric, number));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::EvaluateSpec;

    #[test]
    fn the_words_in_a_name_say_which_way_is_better() {
        let direction = |name: &str| Metric(name.into()).is_higher_better();
        assert_eq!(["HR@10", "val_acc"].map(direction), [Some(true); 2]);
        assert_eq!(
            ["perplexity", "top1_error"].map(direction),
            [Some(false); 2]
        );
        assert_eq!(["dice_loss", "margin"].map(direction), [None; 2]);
    }

    #[test]
    fn errors_count_down_and_the_rest_up_wherever_they_stand() {
        let head = serde_json::json!({
            "rows": 9, "log_loss": 0.1, "pr_auc": 0.2, "rmse": null,
            "calibration": {"error": 0.3, "bins": [{"rows": 9}]},
            "classes": [{"name": "no.loss", "precision": null, "recall": 0.4}],
        });
        let mut result = head.clone();
        result["heads"]["head_1"] = head;
        for prefix in ["", "heads.head_1."] {
            let score = |name| {
                let spec = EvaluateSpec {
                    metric: Metric(format!("{prefix}{name}")),
                    ..EvaluateSpec::default()
                };
                spec.score(&result)
            };
            assert_eq!(score("log_loss"), Some(-0.1));
            assert_eq!(score("pr_auc"), Some(0.2));
            assert_eq!(score("calibration.error"), Some(-0.3));
            assert_eq!(score("classes.no.loss.recall"), Some(0.4));
            for name in ["rows", "rmse", "auc", "classes.no.loss.precision"] {
                assert_eq!(score(name), None, "{name}");
            }
        }
    }
}
