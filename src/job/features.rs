//! The job's `features` section: how columns become the model's inputs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::data::{DataSpec, Format};

/// A `size` fits an `int64`, which is what exported models compute with.
pub(super) const MAX_IDS: u64 = i64::MAX as u64;
/// The survey keeps a mean and a deviation for each number of a feature.
const MAX_NUMBERS: usize = 100_000;

/// One flat struct, not an enum, so that an error can name the key inside a feature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FeatureSpec {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FeatureType,
    /// Left out: the feature's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<String>,
    /// Several numeric columns that form one vector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    /// Left out: true.
    #[serde(alias = "standardise", skip_serializing_if = "Option::is_none")]
    pub standardize: Option<bool>,
    /// Takes the number's sign times ln(1 + its size) first, which tames a long tail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<bool>,
    /// The column holds dates in this format, such as `%Y-%m-%d`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date: Option<String>,
    /// The number that is taken from a date. Left out: `days`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<DatePart>,
    /// The number that stands in for a missing one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundaries: Option<Vec<f64>>,
    /// Left out: the training files' values, sorted.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "Option<Vec<Value>>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Vec<String>>,
    /// Ids lie below this. Left out: any id of 64 bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// The earlier features that a cross combines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of: Option<Vec<String>>,
    /// The column holds any number of values in each row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub list: Option<bool>,
    /// What stands between the items of a list that is written as text, such as `|`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub separator: Option<char>,
    /// A column with a number for each item of the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    /// The shape of one row's numbers, channels last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FeatureType {
    Numeric,
    #[serde(alias = "bucketised")]
    Bucketized,
    Vocabulary,
    Identity,
    Hashed,
    Crossed,
    Image,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DatePart {
    /// Since 1970, with the time as a fraction.
    #[default]
    Days,
    /// 1 to 12.
    Month,
    /// 0 for Monday to 6.
    Weekday,
    Hour,
}

/// What `"log": true` makes of a number.
pub fn signed_log(number: f64) -> f64 {
    libm::log1p(number.abs()).copysign(number)
}

impl FeatureType {
    fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Numeric => &[
                "column",
                "columns",
                "standardize",
                "log",
                "default",
                "date",
                "part",
                "shape",
                "separator",
            ],
            Self::Bucketized => &["column", "boundaries", "default", "date", "part"],
            Self::Vocabulary => &["column", "values", "list", "separator", "weights"],
            Self::Identity => &[
                "column",
                "size",
                "date",
                "part",
                "list",
                "separator",
                "weights",
            ],
            Self::Hashed => &["column", "size", "list", "separator", "weights"],
            Self::Crossed => &["of", "size"],
            Self::Image => &[],
        }
    }

    fn is_categorical(self) -> bool {
        !matches!(self, Self::Numeric | Self::Image)
    }
}

impl FeatureSpec {
    /// The columns that this feature reads.
    pub fn sources(&self) -> &[String] {
        match (self.kind, &self.columns) {
            (FeatureType::Crossed, _) => &[],
            (_, Some(columns)) => columns,
            _ => std::slice::from_ref(self.column.as_ref().unwrap_or(&self.name)),
        }
    }

    /// Its sources, and the column of their weights.
    pub fn all_columns(&self) -> impl Iterator<Item = &String> {
        self.sources().iter().chain(&self.weights)
    }

    /// A categorical feature with any number of ids in a row.
    pub fn is_list(&self) -> bool {
        self.list.unwrap_or(
            self.kind.is_categorical() && (self.separator.is_some() || self.weights.is_some()),
        )
    }

    /// How many numbers its one column holds in each row, if that is a list of them.
    pub fn list_length(&self) -> Option<usize> {
        let shape = self
            .shape
            .as_ref()
            .filter(|_| self.kind == FeatureType::Numeric && self.columns.is_none())?;
        Some(
            shape
                .iter()
                .fold(1, |length: usize, &side| length.saturating_mul(side)),
        )
    }

    /// How many values it takes from a row. A list of ids counts as one.
    pub fn width(&self) -> usize {
        self.list_length().unwrap_or(self.sources().len())
    }

    pub fn reads_numbers(&self) -> bool {
        matches!(self.kind, FeatureType::Numeric | FeatureType::Bucketized) && self.date.is_none()
    }

    pub fn transformed(&self, number: f64) -> f64 {
        match self.log {
            Some(true) => signed_log(number),
            _ => number,
        }
    }

    pub(super) fn validate(&self, earlier: &[FeatureSpec], data: &DataSpec) -> Result<()> {
        let key = format!("features.{}", self.name);
        self.check_keys(&key)?;
        self.check_date(&key)?;
        self.check_list(&key, earlier)?;
        let declared: BTreeSet<_> = data.columns.iter().flatten().collect();
        for column in self.all_columns() {
            if !declared.contains(column) {
                data.check_column(&format!("{key}.column"), column)?;
            }
            ensure!(
                data.labels()
                    .all(|label| column.to_lowercase() != label.column.to_lowercase()),
                "{key} reads {column:?}, which is the label; remove the feature"
            );
        }
        if let Some(size) = self.size {
            ensure!(
                (1..=MAX_IDS).contains(&size),
                "{key}.size is {size}; use 1 to {MAX_IDS}"
            );
        }
        if let Some(default) = self.default {
            ensure!(
                (default as f32).is_finite(),
                "{key}.default is {default:e}; use a number that fits 32 bits"
            );
        }
        for (list, items) in [("columns", &self.columns), ("values", &self.values)] {
            let Some(items) = items else { continue };
            ensure!(
                !items.is_empty(),
                "{key}.{list} is empty; fill or remove it"
            );
            if let Some(item) = first_repeat(items) {
                bail!("{key}.{list} has {item:?} twice; remove one");
            }
        }
        match self.kind {
            FeatureType::Bucketized => self.check_boundaries(&key),
            FeatureType::Crossed => self.check_cross(&key, earlier),
            _ => Ok(()),
        }
    }

    fn check_keys(&self, key: &str) -> Result<()> {
        let written = serde_json::to_value(self)?;
        let allowed = [&["name", "type"], self.kind.keys()].concat();
        for name in written.as_object().into_iter().flat_map(|map| map.keys()) {
            ensure!(
                allowed.contains(&name.as_str()),
                "{key}.{name} does not apply to type {}, whose keys are {}",
                written["type"],
                allowed.join(", ")
            );
        }
        ensure!(
            self.column.is_none() || self.columns.is_none(),
            "{key} has both column and columns; keep one"
        );
        Ok(())
    }

    fn check_list(&self, key: &str, earlier: &[FeatureSpec]) -> Result<()> {
        let reads_list = self.is_list() || self.list_length().is_some();
        ensure!(
            reads_list || (self.separator.is_none() && self.weights.is_none()),
            "{key} has a separator or weights, but reads no list; set list to true, or give a numeric feature one column and its shape"
        );
        if let Some(mark) = self.separator {
            ensure!(
                mark.is_ascii(),
                "{key}.separator is {mark:?}; use one ASCII character"
            );
        }
        ensure!(
            self.weights
                .as_ref()
                .is_none_or(|column| !self.sources().contains(column)),
            "{key}.weights names the list itself; name a second column"
        );
        if let (FeatureType::Numeric, Some(shape)) = (self.kind, &self.shape) {
            let count = shape
                .iter()
                .fold(1, |count: usize, &side| count.saturating_mul(side));
            ensure!(
                (1..=4).contains(&shape.len()) && (1..=MAX_NUMBERS).contains(&count),
                "{key}.shape is {shape:?}; give 1 to 4 sides that hold 1 to {MAX_NUMBERS} numbers"
            );
            ensure!(
                count == self.width(),
                "{key}.shape {shape:?} holds {count} numbers, but there are {} columns; change one of them",
                self.width()
            );
        }
        let form = |feature: &FeatureSpec| (feature.is_list(), feature.list_length());
        for other in earlier.iter().filter(|other| form(other) != form(self)) {
            if let Some(column) = self
                .all_columns()
                .find(|own| other.all_columns().any(|c| c == *own))
            {
                bail!(
                    "{key} and features.{} disagree on whether {column:?} is a list, or on its length; read it one way",
                    other.name
                );
            }
        }
        Ok(())
    }

    fn check_date(&self, key: &str) -> Result<()> {
        let Some(format) = &self.date else {
            ensure!(
                self.part.is_none(),
                "{key}.part needs {key}.date, such as \"%Y-%m-%d\""
            );
            return Ok(());
        };
        ensure!(
            format.contains('%') && chrono::format::StrftimeItems::new(format).parse().is_ok(),
            "{key}.date is {format:?}; use a format such as \"%Y-%m-%d\" or \"%d/%m/%Y\""
        );
        ensure!(self.log.is_none(), "{key} has both date and log; keep one");
        let (least, part) = match self.part.unwrap_or_default() {
            _ if self.kind != FeatureType::Identity => return Ok(()),
            DatePart::Days => bail!("{key}.part must be month, weekday or hour for this type"),
            DatePart::Month => (13, "month"),
            DatePart::Weekday => (7, "weekday"),
            DatePart::Hour => (24, "hour"),
        };
        ensure!(
            self.size.is_none_or(|size| size >= least),
            "{key}.size is too small for the {part}; use {least}"
        );
        Ok(())
    }

    fn check_boundaries(&self, key: &str) -> Result<()> {
        let boundaries = self.boundaries.as_deref().unwrap_or_default();
        ensure!(
            !boundaries.is_empty(),
            "{key}.boundaries is missing; give rising numbers, such as [18, 30, 65]"
        );
        if let Some(pair) = boundaries.windows(2).find(|pair| pair[0] >= pair[1]) {
            bail!(
                "{key}.boundaries has {} before {}; each must be larger than the last",
                pair[0],
                pair[1]
            );
        }
        Ok(())
    }

    fn check_cross(&self, key: &str, earlier: &[FeatureSpec]) -> Result<()> {
        let parts = self.of.as_deref().unwrap_or_default();
        ensure!(
            parts.len() >= 2,
            "{key}.of must name at least two categorical features listed before it"
        );
        for part in parts {
            let found = earlier.iter().find(|feature| feature.name == *part);
            let found = found.with_context(|| {
                let names: Vec<_> = earlier.iter().map(|feature| &feature.name).collect();
                format!(
                    "{key}.of names {part:?}, which is not a feature listed before it; {}",
                    super::suggest(part, &names)
                )
            })?;
            ensure!(
                found.kind.is_categorical(),
                "{key}.of names {part:?}, which is not categorical; cross a bucketized feature instead"
            );
            ensure!(
                !found.is_list(),
                "{key}.of names {part:?}, which is a list; cross features that have one value a row"
            );
        }
        Ok(())
    }
}

pub(super) fn validate(features: &[FeatureSpec], data: &DataSpec) -> Result<()> {
    ensure!(
        !features.is_empty(),
        r#"features is empty; list the inputs, such as [{{"name": "age", "type": "numeric"}}]"#
    );
    if let Some(name) = first_repeat(features.iter().map(|feature| &feature.name)) {
        bail!("two features are named {name:?}; rename one, and say what it reads with \"column\"");
    }
    for (index, feature) in features.iter().enumerate() {
        ensure!(
            !feature.name.is_empty(),
            "features[{index}].name is empty; give it a name"
        );
        feature.validate(&features[..index], data)?;
    }
    let has_image = features.iter().any(|f| f.kind == FeatureType::Image);
    if has_image || data.format == Some(Format::Idx) {
        ensure!(
            has_image && features.len() == 1 && matches!(data.format, None | Some(Format::Idx)),
            r#"images are read from IDX files, which hold nothing else; use data.format "idx" and features [{{"name": "image", "type": "image"}}]"#
        );
    }
    Ok(())
}

pub(super) fn first_repeat<'a>(items: impl IntoIterator<Item = &'a String>) -> Option<&'a String> {
    let mut seen = BTreeSet::new();
    items.into_iter().find(|item| !seen.insert(*item))
}

/// Reads a list of values as a file would spell them, so `[0, 1]` means `["0", "1"]`.
pub(super) fn texts<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    let text = |item| match item {
        Value::String(text) => Ok(text.trim_ascii().to_owned()),
        Value::Number(_) | Value::Bool(_) => Ok(item.to_string()),
        other => Err(D::Error::custom(format!("{other} is not text or a number"))),
    };
    Option::<Vec<Value>>::deserialize(from)?
        .map(|items| items.into_iter().map(text).collect())
        .transpose()
}
