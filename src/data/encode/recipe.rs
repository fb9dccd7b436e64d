//! Each feature's encoding, spelled out for a model that is served elsewhere.
//!
//! The matches here name every case and field, so that no new encoding is exported as an old one.

use anyhow::Result;
use serde::Serialize;

use super::Encoder;
use super::transform::{IdRule, Scaling, Transform};
use crate::data::Survey;
use crate::job::{DatePart, FeatureSpec, FeatureType, Job};

#[derive(Debug, Serialize)]
pub struct Recipe {
    pub name: String,
    #[serde(flatten)]
    pub encoding: Encoding,
    /// The format of the column's dates, and the number that is taken from each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date: Option<(String, DatePart)>,
    /// The column holds any number of ids in each row.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub list: bool,
    /// The column with a weight for each of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Encoding {
    Numeric {
        columns: Vec<ScaledColumn>,
        shape: Vec<usize>,
    },
    /// One column that holds all the numbers of `shape`.
    #[serde(rename = "numeric")]
    NumericList {
        column: String,
        shape: Vec<usize>,
        log: bool,
        means: Vec<f64>,
        deviations: Vec<f64>,
        defaults: Vec<f64>,
    },
    /// Encodes x as (x / `divisor` − mean) / deviation, by channel.
    Image {
        column: String,
        shape: Vec<usize>,
        /// 255 for the bytes of photos, and 1 for the numbers of scans.
        divisor: f32,
        mean: Vec<f32>,
        deviation: Vec<f32>,
    },
    Bucketized {
        column: String,
        boundaries: Vec<f64>,
        default: Option<f64>,
    },
    /// The values have the ids from 1 on. Any other gets 0.
    Vocabulary {
        column: String,
        values: Vec<String>,
    },
    Identity {
        column: String,
        size: Option<u64>,
    },
    Hashed {
        column: String,
        size: Option<u64>,
    },
    Crossed {
        of: Vec<String>,
        size: Option<u64>,
    },
}

/// Encodes x as (x − mean) / deviation.
#[derive(Debug, Serialize)]
pub struct ScaledColumn {
    pub column: String,
    /// x is the number's sign times ln(1 + its size).
    pub log: bool,
    pub mean: f64,
    pub deviation: f64,
    /// Stands in for a missing x.
    pub default: f64,
}

/// One for each of the schema's inputs, in its order.
pub fn recipes(job: &Job, survey: &Survey) -> Result<Vec<Recipe>> {
    if !job.has_data() {
        return Ok(Vec::new());
    }
    let encoder = Encoder::new(job, survey)?;
    let features = job.features.iter().zip(&encoder.features);
    let recipes = features.map(|(spec, feature)| Recipe {
        name: spec.name.clone(),
        date: (spec.date.clone()).map(|format| (format, spec.part.unwrap_or_default())),
        list: spec.is_list(),
        weights: spec.weights.clone(),
        encoding: encoding(spec, &feature.transform, survey),
    });
    Ok(recipes.collect())
}

fn encoding(spec: &FeatureSpec, transform: &Transform, survey: &Survey) -> Encoding {
    // These read a cell as a plain number, a whole number or text, which an export can take as is.
    let (FeatureType::Numeric
    | FeatureType::Image
    | FeatureType::Bucketized
    | FeatureType::Vocabulary
    | FeatureType::Identity
    | FeatureType::Hashed
    | FeatureType::Crossed) = spec.kind;
    let column = spec.sources().first().cloned().unwrap_or_default();
    let shape = spec.shape.clone().unwrap_or(vec![spec.width()]);
    match transform {
        Transform::Numbers(scalings) if spec.list_length().is_some() => {
            let each = |part: fn(&Scaling) -> f64| scalings.iter().map(part).collect();
            Encoding::NumericList {
                column,
                shape,
                log: spec.log == Some(true),
                means: each(|s| s.mean),
                deviations: each(|s| s.deviation),
                defaults: each(|s| s.default),
            }
        }
        Transform::Numbers(scalings) => {
            let scaled = |(
                column,
                &Scaling {
                    mean,
                    deviation,
                    default,
                },
            ): (&String, _)| ScaledColumn {
                column: column.clone(),
                log: spec.log == Some(true),
                mean,
                deviation,
                default,
            };
            Encoding::Numeric {
                columns: spec.sources().iter().zip(scalings).map(scaled).collect(),
                shape,
            }
        }
        Transform::Pixels { .. } | Transform::PictureFiles(_) => Encoding::Image {
            column,
            shape: spec.image_shape(&survey.image_shape),
            divisor: if survey.files.iter().any(|file| file.has_scans) {
                1.0
            } else {
                255.0
            },
            mean: spec.mean.clone().unwrap_or(vec![0.0]),
            deviation: spec.deviation.clone().unwrap_or(vec![1.0]),
        },
        Transform::Id(rule) | Transform::Ids { rule, .. } => id_encoding(spec, rule, column),
    }
}

fn id_encoding(spec: &FeatureSpec, rule: &IdRule, column: String) -> Encoding {
    match rule {
        IdRule::Buckets {
            boundaries,
            default,
        } => Encoding::Bucketized {
            column,
            boundaries: boundaries.clone(),
            default: *default,
        },
        IdRule::Vocabulary(names) => {
            let mut values = vec![String::new(); names.exact.len()];
            for (value, &place) in &names.exact {
                values[place as usize] = String::from_utf8_lossy(value).into();
            }
            Encoding::Vocabulary { column, values }
        }
        IdRule::Identity => Encoding::Identity {
            column,
            size: spec.size,
        },
        &IdRule::Hashed { size } => Encoding::Hashed { column, size },
        &IdRule::Crossed { parts: _, size } => Encoding::Crossed {
            of: spec.of.clone().unwrap_or_default(),
            size,
        },
    }
}
