//! The job's `data` section: where the rows lie and how they are written.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::encoding::TextEncoding;
use super::features::{first_repeat, texts};
use super::refit::HoldoutFrom;
use super::zone::Zone;
use crate::storage::check_scheme;

/// Class numbers travel as `f32`, and the head has one output for each.
pub const MAX_CLASSES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataSpec {
    /// A file, a folder, a glob, or a list of them.
    #[serde(deserialize_with = "paths")]
    #[schemars(with = "Paths")]
    pub train: Vec<String>,
    #[serde(default, deserialize_with = "paths")]
    #[schemars(with = "Option<Paths>")]
    pub eval: Vec<String>,
    /// The share of the training rows that stands in for `eval` when that is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdout: Option<f64>,
    /// In place of `holdout`: the latest rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holdout_from: Option<HoldoutFrom>,
    /// After the files that are there, train each new one under `train` once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follow: bool,
    /// With `follow`: a file is taken once it has been unchanged for this long. Left out: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settle_secs: Option<f64>,
    /// With `follow`: the time between two listings. Left out: 0.5.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll_secs: Option<f64>,
    /// With `follow`: the job finishes after this long with nothing to train. Left out: never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_secs: Option<f64>,
    /// With `follow`: train the files that the job in this `model_dir` took, in its order, and finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<String>,
    /// Left out: IDX with an image feature that has no shape, else by each file's content.
    pub format: Option<Format>,
    /// Of text files without a byte order mark, such as `shift_jis`. Left out: by each file's content.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub encoding: Option<TextEncoding>,
    pub delimiter: Option<char>,
    #[serde(default = "yes")]
    pub quotes: bool,
    /// Lines that start with this character are skipped.
    pub comment: Option<char>,
    /// Names for files that have no header line.
    pub columns: Option<Vec<String>>,
    /// Spellings of a missing value in any column. `NA` and the like need no listing among numbers.
    pub missing: Option<Vec<String>>,
    /// More of them, by column.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub missing_in: BTreeMap<String, Vec<String>>,
    /// Where the day and hour of a time with a zone are taken, such as `Europe/Oslo`. Left out: UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub timezone: Option<Zone>,
    /// Left out: `typed`, or that of the job which this one resumes or starts from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<ValueRules>,
    /// Left out: the point, unless a file's first numbers prove the comma.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal: Option<DecimalMark>,
    /// Signs such as `$` or `%` that are dropped from either end of a number.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<String>,
    /// Only a Python model can do without.
    pub label: Option<LabelSpec>,
    /// More columns to predict, each by a head of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_labels: Vec<LabelSpec>,
    /// A column, such as the user, within whose values the AUC per group compares rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// A column of numbers: how much each row counts in the loss and the metrics.
    pub weight: Option<String>,
    #[serde(default)]
    pub max_bad_rows: u64,
    /// An image file with more pixels is a bad row. Left out: 100 million.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pixels: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Tsv,
    Jsonl,
    Parquet,
    Xlsx,
    Tfrecord,
    Libsvm,
    Criteo,
    Idx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ValueRules {
    /// A value has one meaning in every format.
    Typed,
    /// As in version 0.1.0: a value is its text, zones are ignored, and `missing` replaces the usual spellings, which count in every column.
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DecimalMark {
    #[default]
    #[serde(rename = ".")]
    Point,
    #[serde(rename = ",")]
    Comma,
}

impl DecimalMark {
    pub fn as_char(self) -> char {
        match self {
            Self::Point => '.',
            Self::Comma => ',',
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Point => Self::Comma,
            Self::Comma => Self::Point,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = r#"an object such as {"column": "income", "type": "class"}"#
)]
pub struct LabelSpec {
    #[serde(default = "default_label_column")]
    pub column: String,
    #[serde(rename = "type")]
    pub kind: LabelType,
    /// Of two, the second is the positive one. Left out: the training files' values.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "Option<Vec<Value>>")]
    pub classes: Option<Vec<String>>,
    /// Dropped from the end of a label that has it.
    pub strip_suffix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LabelType {
    Class,
    Number,
}

/// What stands for a missing number, date or id. Among categories, `NA` is a region.
pub const USUAL_MISSING: [&str; 10] = [
    "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "\\N",
];
/// Those under `"values": "text"`.
pub const USUAL_MISSING_IN_TEXT: &[&str] = USUAL_MISSING.split_at(9).0;

fn yes() -> bool {
    true
}

fn default_label_column() -> String {
    "label".into()
}

/// What [`paths`] accepts, for the schema.
struct Paths;

impl JsonSchema for Paths {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Paths".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
    }
}

fn paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let items = match Value::deserialize(deserializer)? {
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        one => vec![one],
    };
    let path = |item| match item {
        Value::String(path) if !path.is_empty() => Ok(path),
        other => Err(D::Error::custom(format!(
            "{other} is not a path; give a file, a folder, a glob or a list of them"
        ))),
    };
    items.into_iter().map(path).collect()
}

impl DataSpec {
    /// The label, and then the extra ones.
    pub fn labels(&self) -> impl Iterator<Item = &LabelSpec> {
        self.label.iter().chain(&self.extra_labels)
    }

    /// Where the job has the one of [`Self::labels`] at `index`.
    pub fn label_key(index: usize) -> String {
        match index {
            0 => "data.label".into(),
            _ => format!("data.extra_labels[{}]", index - 1),
        }
    }

    pub fn reads_as_text(&self) -> bool {
        self.values == Some(ValueRules::Text)
    }

    /// The spellings of a missing value in a column, besides the empty one.
    pub fn missing_words(&self, column: &str, is_category: bool) -> Vec<String> {
        let usual = match self.reads_as_text() {
            true if self.missing.is_none() => USUAL_MISSING_IN_TEXT,
            false if !is_category => &USUAL_MISSING,
            _ => &[],
        };
        let own = self.missing.iter().chain(self.missing_in.get(column));
        usual
            .iter()
            .map(|&word| word.to_owned())
            .chain(own.flatten().cloned())
            .collect()
    }

    /// `holdout`, unless files are named for the evaluation.
    pub fn held_out_share(&self) -> Option<f64> {
        self.holdout.filter(|_| self.eval.is_empty())
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            !self.train.is_empty(),
            "data.train is empty; give a file, a folder, a glob or a list of them"
        );
        for (key, paths) in [("data.train", &self.train), ("data.eval", &self.eval)] {
            for path in paths {
                check_scheme(path.as_ref()).context(key)?;
            }
        }
        if let Some(holdout) = self.holdout {
            ensure!(
                (0.0001..=0.5).contains(&holdout),
                "data.holdout is {holdout}; use a share from 0.0001 to 0.5, such as 0.2"
            );
        }
        for (key, mark) in [("delimiter", self.delimiter), ("comment", self.comment)] {
            if let Some(mark) = mark {
                ensure!(
                    mark.is_ascii() && !matches!(mark, '"' | '\r' | '\n' | '\0'),
                    "data.{key} is {mark:?}; use one ASCII character that is not a quote or a line break"
                );
            }
        }
        if let Some(comment) = self.comment {
            ensure!(
                comment != self.delimiter.unwrap_or(',') && comment != '\t',
                "data.comment is {comment:?}, which separates fields; use another character"
            );
        }
        if let Some(name) = first_repeat(self.columns.iter().flatten()) {
            bail!("data.columns names {name:?} twice; give each column its own name");
        }
        ensure!(
            self.label.is_some() || self.extra_labels.is_empty(),
            "data.extra_labels is given without data.label; move the first of them there"
        );
        if let Some(weight) = &self.weight {
            self.check_column("data.weight", weight)?;
        }
        if let Some(group) = &self.group {
            self.check_column("data.group", group)?;
        }
        if let Some(column) = first_repeat(self.labels().map(|label| &label.column)) {
            bail!("data.label and data.extra_labels name {column:?} twice; remove one");
        }
        for (index, label) in self.labels().enumerate() {
            let key = Self::label_key(index);
            self.check_column(&format!("{key}.column"), &label.column)?;
            label.validate(&key)?;
        }
        Ok(())
    }

    /// Refuses a column that `data.columns` lacks. Headers are checked when the files are read.
    pub(super) fn check_column(&self, key: &str, column: &str) -> Result<()> {
        match &self.columns {
            Some(columns) if !columns.iter().any(|name| name == column) => bail!(
                "{key} is {column:?}, which data.columns does not have; {}",
                super::suggest(column, columns)
            ),
            _ => Ok(()),
        }
    }
}

impl LabelSpec {
    fn validate(&self, key: &str) -> Result<()> {
        let Some(classes) = &self.classes else {
            return Ok(());
        };
        ensure!(
            self.kind == LabelType::Class,
            "{key}.classes is given but {key}.type is \"number\"; remove one of them"
        );
        ensure!(
            (2..=MAX_CLASSES).contains(&classes.len()),
            "{key}.classes has {} entries; give 2 to {MAX_CLASSES}",
            classes.len()
        );
        if let Some(class) = first_repeat(classes) {
            bail!("{key}.classes has {class:?} twice; remove one");
        }
        Ok(())
    }
}
