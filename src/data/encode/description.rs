//! Each feature's encoding, spelled out for a model that is served elsewhere.
//!
//! The matches here name every case and field, so that no new encoding is exported as an old one.

use anyhow::Result;
use serde::Serialize;

use super::encoder::Encoder;
use super::pieces::Pieces;
use super::transform::{IdRule, Scaling, Transform};
use crate::data::survey::{ColumnStats, Survey, Written};
use crate::job::{DatePart, FeatureSpec, FeatureType, Job};

#[derive(Debug, Serialize)]
pub struct FeatureEncoding {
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
    /// Of all its columns.
    #[serde(skip)]
    pub written: Written,
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Encoding {
    Numeric {
        columns: Vec<ScaledColumn>,
        shape: Vec<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        clip: Option<f32>,
    },
    /// The number is held within `range`, scaled, and spread over `pieces`.
    #[serde(rename = "numeric")]
    Piecewise {
        column: String,
        range: [f64; 2],
        mean: f64,
        deviation: f64,
        default: Option<f64>,
        #[serde(flatten)]
        pieces: Pieces,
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
        #[serde(skip_serializing_if = "Option::is_none")]
        clip: Option<f32>,
    },
    /// Encodes x as (x / `divisor` − mean) / deviation, by channel.
    Image {
        column: String,
        shape: Vec<usize>,
        /// 255 or 65535 for photos of 8 or 16 bits, and 1 for the numbers of scans.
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
    Text {
        column: String,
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
pub fn feature_encodings(job: &Job, survey: &Survey) -> Result<Vec<FeatureEncoding>> {
    let encoder = Encoder::new(job, survey)?;
    let features = job.features.iter().zip(&encoder.features);
    let mut columns = &survey.columns[..];
    let encodings = features.map(|(spec, feature)| {
        let columns = columns.split_off(..spec.width()).unwrap_or_default();
        let mut written = Written::default();
        for column in columns {
            written.merge(&column.written);
        }
        FeatureEncoding {
            name: spec.name.clone(),
            date: (spec.date.clone()).map(|format| (format, spec.part.unwrap_or_default())),
            list: spec.is_list(),
            weights: spec.weights.clone(),
            encoding: encoding(spec, &feature.transform, survey, columns),
            written,
        }
    });
    Ok(encodings.collect())
}

fn encoding(
    spec: &FeatureSpec,
    transform: &Transform,
    survey: &Survey,
    stats: &[ColumnStats],
) -> Encoding {
    // These read a cell as a plain number, a whole number or text, which an export can take as is.
    let (FeatureType::Numeric
    | FeatureType::Image
    | FeatureType::Bucketized
    | FeatureType::Vocabulary
    | FeatureType::Identity
    | FeatureType::Hashed
    | FeatureType::Crossed
    | FeatureType::Text) = spec.kind;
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
                clip: spec.clip,
            }
        }
        Transform::Numbers(scalings) => {
            let scaled = |(
                column,
                &Scaling {
                    mean,
                    deviation,
                    default,
                    clip: _,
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
                clip: spec.clip,
            }
        }
        Transform::Piecewise(piecewise) => Encoding::Piecewise {
            column,
            range: [f64::MIN, f64::MAX].map(|end| spec.bounded(end)),
            mean: piecewise.scaling.mean,
            deviation: piecewise.scaling.deviation,
            default: spec.default,
            pieces: piecewise.pieces.clone(),
        },
        Transform::Pixels { .. } | Transform::ImageFiles(_) => Encoding::Image {
            column,
            shape: spec.image_shape(&survey.image_shape),
            divisor: survey.image_divisor(),
            mean: spec.mean.clone().unwrap_or(vec![0.0]),
            deviation: spec.deviation.clone().unwrap_or(vec![1.0]),
        },
        Transform::Id(rule) | Transform::Ids { rule, .. } => id_encoding(spec, rule, column, stats),
    }
}

fn id_encoding(
    spec: &FeatureSpec,
    rule: &IdRule,
    column: String,
    stats: &[ColumnStats],
) -> Encoding {
    match rule {
        IdRule::Buckets {
            edges,
            twins: _,
            default,
        } => Encoding::Bucketized {
            column,
            boundaries: edges.clone(),
            default: *default,
        },
        IdRule::Vocabulary(_) => Encoding::Vocabulary {
            column,
            values: stats[0].vocabulary(spec).to_vec(),
        },
        IdRule::Identity if spec.kind == FeatureType::Text => Encoding::Text { column },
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
