//! The job's `features` section: how columns become the model's inputs.

mod check;
mod image;

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{AugmentSpec, saturating_len};
pub(super) use check::validate;
pub(super) use image::is_inherited_image_key;
pub use image::{Animations, ImageFormat, VolumeOrientation};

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
    /// A scaled number stays between minus this and this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clip: Option<f32>,
    /// Of buckets, or of a number's linear pieces. A number stays between the first and the last.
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
    /// The shape of one row's numbers or pixels, channels last. With it, an image is read from files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<usize>>,
    /// The sides that an image is stretched to, before `shape` is cut from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resize: Option<Vec<usize>>,
    /// Taken from each channel of an image, after a photo's values are brought to 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<Vec<f32>>,
    /// What each channel is then divided by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deviation: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub augment: Option<AugmentSpec>,
    /// The kinds of image files that are taken from `data.train` and `data.eval`. Left out: all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub formats: Option<Vec<ImageFormat>>,
    /// 8 or 16: photos are read at this depth at most, and may differ in depth. Left out: they are read in full, and must lie on one scale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bit_depth: Option<u8>,
    /// How NIfTI volumes are turned. Left out: `ras`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub orientation: Option<VolumeOrientation>,
    /// What becomes of an animated GIF, WebP or PNG. Left out: `refuse`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub animations: Option<Animations>,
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
    /// Free text, as the set of its words and of its pairs of words.
    Text,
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
                "clip",
                "boundaries",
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
            Self::Text => &["column"],
            Self::Image => &[
                "column",
                "shape",
                "resize",
                "mean",
                "deviation",
                "augment",
                "formats",
                "bit_depth",
                "orientation",
                "animations",
            ],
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
        let has_items = self.separator.is_some() || self.weights.is_some();
        (self.list)
            .unwrap_or(self.kind == FeatureType::Text || (self.kind.is_categorical() && has_items))
    }

    /// How many numbers its one column holds in each row, if that is a list of them.
    pub fn list_length(&self) -> Option<usize> {
        let shape = self
            .shape
            .as_ref()
            .filter(|_| self.kind == FeatureType::Numeric && self.columns.is_none())?;
        Some(saturating_len(shape))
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

    /// A numeric feature's number, held within its boundaries.
    pub fn bounded(&self, number: f64) -> f64 {
        match self.boundaries.as_deref() {
            Some(&[first, .., last]) => number.clamp(first, last),
            _ => number,
        }
    }

    /// An image feature whose column holds the paths of image files.
    pub fn reads_image_files(&self) -> bool {
        self.kind == FeatureType::Image && self.shape.is_some()
    }

    /// Whether it does more to an image than to divide it by 255.
    pub fn changes_images(&self) -> bool {
        self.resize.is_some()
            || self.augment.is_some()
            || self.mean.is_some()
            || self.deviation.is_some()
    }

    /// The shape in which the model gets its images. `in_files` is that of the images in IDX files.
    pub fn image_shape(&self, in_files: &[usize]) -> Vec<usize> {
        match (&self.shape, &self.resize) {
            (Some(shape), _) => shape.clone(),
            (None, Some(sides)) => sides.iter().chain(in_files.last()).copied().collect(),
            (None, None) => in_files.to_vec(),
        }
    }
}

pub fn first_repeat<'a>(items: impl IntoIterator<Item = &'a String>) -> Option<&'a String> {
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
