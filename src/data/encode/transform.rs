//! What each type of feature makes of its values.

use anyhow::{Context, Result};

use super::{Encoder, id_at};
use crate::data::cell::Value;
use crate::data::gallery::Gallery;
use crate::data::hashing::{Cross, text_key};
use crate::data::scan::Column;
use crate::data::schema::InputKind;
use crate::data::spelling::Names;
use crate::job::{DataSpec, FeatureSpec, FeatureType};

pub struct Scaling {
    pub mean: f64,
    pub deviation: f64,
    /// What a missing value is read as, before scaling.
    pub default: f64,
}

impl Scaling {
    fn new(feature: &FeatureSpec, column: &Column) -> Self {
        let (mean, deviation) = match feature.standardize {
            Some(false) => (0.0, 1.0),
            _ => (column.moments.mean, column.moments.deviation()),
        };
        Self {
            mean,
            deviation: if deviation > 0.0 { deviation } else { 1.0 },
            default: feature
                .default
                .map_or(mean, |number| feature.transformed(number)),
        }
    }

    #[inline]
    pub fn apply(&self, value: &Value) -> f32 {
        let number = match value {
            Value::Number(number) => *number,
            _ => self.default,
        };
        (((number - self.mean) / self.deviation) as f32).clamp(f32::MIN, f32::MAX)
    }
}

pub(super) enum Transform {
    Numbers(Vec<Scaling>),
    /// An IDX image of this shape. It needs no gallery if it is only divided by 255.
    Pixels {
        shape: Vec<usize>,
        gallery: Option<Box<Gallery>>,
    },
    PictureFiles(Box<Gallery>),
    Id(IdRule),
    Ids {
        rule: IdRule,
        is_weighted: bool,
    },
}

impl Transform {
    /// `earlier` has the features before this one.
    pub(super) fn new(
        data: &DataSpec,
        spec: &FeatureSpec,
        columns: &[Column],
        image_shape: &[usize],
        earlier: &Encoder,
    ) -> Result<(Self, InputKind)> {
        let size = spec.size;
        let (rule, size) = match spec.kind {
            FeatureType::Numeric => {
                let scalings = columns.iter().map(|column| Scaling::new(spec, column));
                let shape = spec.shape.clone().unwrap_or(vec![columns.len()]);
                return Ok((
                    Self::Numbers(scalings.collect()),
                    InputKind::Dense { shape },
                ));
            }
            FeatureType::Image => {
                spec.check_image(spec.shape.as_deref().unwrap_or(image_shape))?;
                let shape = spec.image_shape(image_shape);
                let gallery = || Box::new(Gallery::new(data, spec, &shape));
                let transform = match spec.reads_picture_files() {
                    true => Self::PictureFiles(gallery()),
                    false => Self::Pixels {
                        shape: image_shape.to_vec(),
                        gallery: spec.changes_pictures().then(gallery),
                    },
                };
                return Ok((transform, InputKind::Dense { shape }));
            }
            FeatureType::Bucketized => {
                let boundaries = spec.boundaries.clone().unwrap_or_default();
                let (buckets, default) = (boundaries.len() as u64 + 1, spec.default);
                (
                    IdRule::Buckets {
                        boundaries,
                        default,
                    },
                    Some(buckets),
                )
            }
            FeatureType::Vocabulary => {
                let values = columns[0].vocabulary(spec);
                (
                    IdRule::Vocabulary(Names::new(values)),
                    Some(values.len() as u64 + 1),
                )
            }
            FeatureType::Identity => (IdRule::Identity, size),
            FeatureType::Hashed => (IdRule::Hashed { size }, size),
            FeatureType::Crossed => {
                let start_of = |name: &String| {
                    let index = earlier
                        .schema
                        .inputs
                        .iter()
                        .position(|input| input.name == *name);
                    let index = index
                        .with_context(|| format!("a cross names the unknown feature {name:?}"))?;
                    Ok(earlier.features[index].bytes.start)
                };
                let parts = spec
                    .of
                    .iter()
                    .flatten()
                    .map(start_of)
                    .collect::<Result<_>>()?;
                (IdRule::Crossed { parts, size }, size)
            }
        };
        let transform = match spec.is_list() {
            true => Self::Ids {
                rule,
                is_weighted: spec.weights.is_some(),
            },
            false => Self::Id(rule),
        };
        Ok((transform, InputKind::Categorical { size }))
    }
}

pub enum IdRule {
    Buckets {
        boundaries: Vec<f64>,
        default: Option<f64>,
    },
    /// Counts from 1. Any other value gets 0, so values can be appended without moving an id.
    Vocabulary(Names),
    Identity,
    Hashed {
        size: Option<u64>,
    },
    /// Of the ids that start at these places in the row.
    Crossed {
        parts: Vec<usize>,
        size: Option<u64>,
    },
}

impl IdRule {
    /// `bytes` are the record's, and `row` holds the features before this one.
    #[inline(always)]
    pub fn id(&self, value: &Value, bytes: &[u8], row: &[u8]) -> Option<u64> {
        let fold = |key: u64, size: &Option<u64>| size.map_or(key, |size| key % size);
        let bucket = |edges: &[f64], number: f64| edges.partition_point(|&e| e <= number) as u64;
        match (self, value) {
            (Self::Hashed { size }, _) => Some(fold(text_key(value.text(bytes)?), size)),
            (Self::Vocabulary(names), _) => {
                Some(names.find(value.text(bytes)?).map_or(0, |place| place + 1))
            }
            (Self::Buckets { boundaries, .. }, Value::Number(n)) => Some(bucket(boundaries, *n)),
            (
                Self::Buckets {
                    boundaries,
                    default,
                },
                _,
            ) => default.map(|n| bucket(boundaries, n)),
            (Self::Identity, Value::Id(id)) => Some(*id),
            (Self::Identity, _) => None,
            (Self::Crossed { parts, size }, _) => {
                let add = |cross: Cross, &at: &usize| Some(cross.with(id_at(row, at)?));
                Some(fold(
                    parts.iter().try_fold(Cross::default(), add)?.key(),
                    size,
                ))
            }
        }
    }
}
