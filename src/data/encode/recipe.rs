//! Each feature's encoding, spelled out for a model that is served elsewhere.
//!
//! The matches here name every case and field, so that no new encoding is exported as an old one.

use anyhow::Result;
use serde::Serialize;

use super::{Encoder, IdRule, Scaling, Transform};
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
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Encoding {
    Numeric {
        columns: Vec<ScaledColumn>,
    },
    Image {
        column: String,
        shape: Vec<usize>,
    },
    Bucketized {
        column: String,
        boundaries: Vec<f64>,
        default: Option<f64>,
    },
    /// Any other value gets the id after the last.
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
    match transform {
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
            }
        }
        Transform::Pixels => Encoding::Image {
            column,
            shape: survey.image_shape.clone(),
        },
        Transform::Id(IdRule::Buckets {
            boundaries,
            default,
        }) => Encoding::Bucketized {
            column,
            boundaries: boundaries.clone(),
            default: *default,
        },
        Transform::Id(IdRule::Vocabulary(ids)) => {
            let mut values = vec![String::new(); ids.exact.len()];
            for (value, &id) in &ids.exact {
                values[id as usize] = String::from_utf8_lossy(value).into();
            }
            Encoding::Vocabulary { column, values }
        }
        Transform::Id(IdRule::Identity) => Encoding::Identity {
            column,
            size: spec.size,
        },
        &Transform::Id(IdRule::Hashed { size }) => Encoding::Hashed { column, size },
        &Transform::Id(IdRule::Crossed { parts: _, size }) => Encoding::Crossed {
            of: spec.of.clone().unwrap_or_default(),
            size,
        },
    }
}
