//! What each type of feature makes of its values.

use anyhow::{Context, Result};

use super::pieces::Pieces;
use super::row::id_at;
use crate::data::format::{Cross, NameIndex, Value, keys_of, text_key, widen};
use crate::data::images::ImageCache;
use crate::data::schema::InputKind;
use crate::data::survey::{ColumnStats, Survey, is_constant};
use crate::job::{DataSpec, FeatureSpec, FeatureType};

pub struct Scaling {
    pub mean: f64,
    pub deviation: f64,
    /// What a missing value is read as, before scaling.
    pub default: f64,
    /// Of the scaled number's size.
    pub clip: f32,
}

impl Scaling {
    fn new(data: &DataSpec, feature: &FeatureSpec, column: &ColumnStats) -> Self {
        let (mean, deviation) = match feature.standardize {
            Some(false) => (0.0, 1.0),
            _ => (column.moments.mean, column.moments.deviation()),
        };
        let varies = match data.reads_as_text() {
            true => deviation > 0.0,
            false => !is_constant(mean, deviation),
        };
        Self {
            mean,
            deviation: if varies { deviation } else { 1.0 },
            default: feature
                .default
                .map_or(mean, |number| feature.transformed(number)),
            clip: feature.clip.unwrap_or(f32::MAX),
        }
    }

    #[inline]
    pub fn apply(&self, value: &Value) -> f32 {
        let number = match value {
            Value::Number(number) => *number,
            _ => self.default,
        };
        self.scale(number)
    }

    #[inline]
    fn scale(&self, number: f64) -> f32 {
        (((number - self.mean) / self.deviation) as f32).clamp(-self.clip, self.clip)
    }
}

/// A number with `boundaries`.
pub struct Piecewise {
    pub scaling: Scaling,
    pub spec: FeatureSpec,
    pub pieces: Pieces,
}

impl Piecewise {
    /// NaN for a missing number without a default.
    pub fn apply(&self, value: &Value) -> f32 {
        let number = match value {
            Value::Number(number) => Some(*number),
            _ => self.spec.default,
        };
        number.map_or(f32::NAN, |number| {
            self.scaling.scale(self.spec.bounded(number))
        })
    }
}

pub enum Transform {
    Numbers(Vec<Scaling>),
    Piecewise(Box<Piecewise>),
    /// An IDX image of this shape. It needs no cache if it is only divided by 255.
    Pixels {
        shape: Vec<usize>,
        image_cache: Option<Box<ImageCache>>,
    },
    ImageFiles(Box<ImageCache>),
    Id(IdRule),
    Ids {
        rule: IdRule,
        is_weighted: bool,
    },
}

impl Transform {
    /// `start_of` says where in an encoded row an earlier feature lies.
    pub fn new(
        data: &DataSpec,
        spec: &FeatureSpec,
        columns: &[ColumnStats],
        survey: &Survey,
        start_of: impl Fn(&str) -> Option<usize>,
    ) -> Result<(Self, InputKind)> {
        let size = spec.size;
        let (rule, size) = match spec.kind {
            FeatureType::Numeric if let Some(boundaries) = &spec.boundaries => {
                let (scaling, spec) = (Scaling::new(data, spec, &columns[0]), spec.clone());
                let edges = boundaries.iter().map(|&edge| scaling.scale(edge));
                let pieces = Pieces::new(&Vec::from_iter(edges));
                let shape = vec![pieces.width()];
                let piecewise = Box::new(Piecewise {
                    scaling,
                    spec,
                    pieces,
                });
                return Ok((Self::Piecewise(piecewise), InputKind::Dense { shape }));
            }
            FeatureType::Numeric => {
                let scalings = columns
                    .iter()
                    .map(|column| Scaling::new(data, spec, column));
                let shape = spec.shape.clone().unwrap_or(vec![columns.len()]);
                let numbers = Self::Numbers(scalings.collect());
                return Ok((numbers, InputKind::Dense { shape }));
            }
            FeatureType::Image => {
                let image_shape = &survey.image_shape;
                spec.check_image(spec.shape.as_deref().unwrap_or(image_shape))?;
                let shape = spec.image_shape(image_shape);
                let image_cache = || {
                    Box::new(ImageCache::new(data, spec, &shape).trained_on(survey.image_depths()))
                };
                let transform = match spec.reads_image_files() {
                    true => Self::ImageFiles(image_cache()),
                    false => Self::Pixels {
                        shape: image_shape.to_vec(),
                        image_cache: spec.changes_images().then(image_cache),
                    },
                };
                return Ok((transform, InputKind::Dense { shape }));
            }
            FeatureType::Bucketized => {
                let edges = spec.boundaries.clone().unwrap_or_default();
                let (buckets, default) = (edges.len() as u64 + 1, spec.default);
                let twins = edges
                    .iter()
                    .filter(|_| !data.reads_as_text())
                    .map(|&edge| twin_of(edge))
                    .collect();
                (
                    IdRule::Buckets {
                        edges,
                        twins,
                        default,
                    },
                    Some(buckets),
                )
            }
            FeatureType::Vocabulary => {
                let values = columns[0].vocabulary(spec);
                let rule = IdRule::Vocabulary(NameIndex::new(&keys_of(data, values)));
                (rule, Some(values.len() as u64 + 1))
            }
            FeatureType::Identity | FeatureType::Text => (IdRule::Identity, size),
            FeatureType::Hashed => (IdRule::Hashed { size }, size),
            FeatureType::Crossed => {
                let start_of = |name: &String| {
                    start_of(name)
                        .with_context(|| format!("a cross names the unknown feature {name:?}"))
                };
                let names = spec.of.iter().flatten();
                let parts = names.map(start_of).collect::<Result<_>>()?;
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

/// The number below a boundary that reaches it too, or NaN. A 32-bit 0.7 arrives as 0.7 or as
/// 0.699999988, by who widened it, and both must fall into one bucket.
pub fn twin_of(edge: f64) -> f64 {
    let (exact, decimal) = (f64::from(edge as f32), widen(edge as f32));
    let (low, high) = (exact.min(decimal), exact.max(decimal));
    if exact.fract() != 0.0 && low < edge && edge <= high {
        low
    } else {
        f64::NAN
    }
}

pub enum IdRule {
    Buckets {
        edges: Vec<f64>,
        twins: Vec<f64>,
        default: Option<f64>,
    },
    /// Counts from 1. Any other value gets 0, so values can be appended without moving an id.
    Vocabulary(NameIndex),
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
        match (self, value) {
            (Self::Hashed { size }, _) => Some(fold(text_key(value.text(bytes)?), size)),
            (Self::Vocabulary(names), _) => {
                Some(names.find(value.text(bytes)?).map_or(0, |place| place + 1))
            }
            (
                Self::Buckets {
                    edges,
                    twins,
                    default,
                },
                _,
            ) => {
                let number = match value {
                    Value::Number(number) => *number,
                    _ => (*default)?,
                };
                let below = edges.partition_point(|&edge| edge <= number);
                let as_twin = twins.iter().skip(below).take_while(|&&twin| twin == number);
                Some((below + as_twin.count()) as u64)
            }
            (Self::Identity, Value::Id(id)) => Some(*id),
            (Self::Identity, _) => None,
            (Self::Crossed { parts, size }, _) => {
                let add = |cross: Cross, &at: &usize| Some(cross.with(id_at(row, at)?));
                let cross = parts.iter().try_fold(Cross::default(), add)?;
                Some(fold(cross.key(), size))
            }
        }
    }
}
