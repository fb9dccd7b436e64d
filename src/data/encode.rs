//! Turns parsed values into encoded rows, and encoded rows into batches.
//!
//! An encoded row has a fixed size: each feature in turn (4 bytes a number, 1 a pixel, 8 an id)
//! then its weight if the job has one, and the label. So any row of a cache is found by multiplying.

pub(super) mod recipe;

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::batch::{Batch, Input};
use super::hashing::{Cross, text_key};
use super::parse::Value;
use super::scan::{Column, feature_of_each_column};
use super::schema::{InputKind, InputSchema, LabelSchema, Schema};
use super::spelling::Names;
use super::survey::Survey;
use crate::job::{FeatureSpec, FeatureType, Job};

/// Real ids have at most 63 bits.
const NO_ID: u64 = u64::MAX;
const NUMBER_BYTES: usize = size_of::<f32>();
const ID_BYTES: usize = size_of::<u64>();

pub(super) fn row_bytes(job: &Job, image_shape: &[usize]) -> usize {
    let features = job.features.iter().map(|f| feature_bytes(f, image_shape));
    features.sum::<usize>() + NUMBER_BYTES * (1 + usize::from(has_weights(job)))
}

fn has_weights(job: &Job) -> bool {
    job.data.as_ref().is_some_and(|data| data.weight.is_some())
}

fn feature_bytes(feature: &FeatureSpec, image_shape: &[usize]) -> usize {
    match feature.kind {
        FeatureType::Numeric => NUMBER_BYTES * feature.sources().len(),
        FeatureType::Image => image_shape.iter().product(),
        _ => ID_BYTES,
    }
}

struct Scaling {
    mean: f64,
    deviation: f64,
    /// What a missing value is read as, before scaling.
    default: f64,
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

    fn apply(&self, value: &Value) -> f32 {
        let number = match value {
            Value::Number(number) => *number,
            _ => self.default,
        };
        (((number - self.mean) / self.deviation) as f32).clamp(f32::MIN, f32::MAX)
    }
}

enum Transform {
    Numbers(Vec<Scaling>),
    Pixels,
    Id(IdRule),
}

enum IdRule {
    Buckets {
        boundaries: Vec<f64>,
        default: Option<f64>,
    },
    /// Any other value gets the id after the last.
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
    /// `row` holds the features before this one.
    fn id(&self, values: &[Value], bytes: &[u8], row: &[u8]) -> Option<u64> {
        let fold = |key: u64, size: &Option<u64>| size.map_or(key, |size| key % size);
        let bucket = |edges: &[f64], number: f64| edges.partition_point(|&e| e <= number) as u64;
        match (self, values) {
            (Self::Buckets { boundaries, .. }, [Value::Number(n)]) => Some(bucket(boundaries, *n)),
            (
                Self::Buckets {
                    boundaries,
                    default,
                },
                _,
            ) => default.map(|n| bucket(boundaries, n)),
            (Self::Vocabulary(ids), [Value::Bytes(text)]) => Some(
                ids.find(&bytes[text.clone()])
                    .unwrap_or(ids.exact.len() as u64),
            ),
            (Self::Identity, [Value::Id(id)]) => Some(*id),
            (Self::Hashed { size }, [Value::Bytes(text)]) => {
                Some(fold(text_key(&bytes[text.clone()]), size))
            }
            (Self::Crossed { parts, size }, _) => {
                let add = |cross: Cross, &at: &usize| Some(cross.with(id_at(row, at)?));
                Some(fold(
                    parts.iter().try_fold(Cross::default(), add)?.key(),
                    size,
                ))
            }
            _ => None,
        }
    }
}

fn id_at(row: &[u8], at: usize) -> Option<u64> {
    let id = bytemuck::pod_read_unaligned(&row[at..at + ID_BYTES]);
    (id != NO_ID).then_some(id)
}

struct Feature {
    transform: Transform,
    /// Among the parser's values.
    values: Range<usize>,
    /// In an encoded row.
    bytes: Range<usize>,
}

pub(super) struct Encoder {
    pub schema: Schema,
    pub row_bytes: usize,
    features: Vec<Feature>,
    has_weights: bool,
}

impl Encoder {
    pub fn new(job: &Job, survey: &Survey) -> Result<Self> {
        ensure!(
            feature_of_each_column(job).count() == survey.columns.len(),
            "the survey was made for other features than the job's; use another model_dir"
        );
        let label = match survey.known_classes() {
            Some(classes) => LabelSchema::Classes(classes.to_vec()),
            None => LabelSchema::Number,
        };
        let mut encoder = Self {
            schema: Schema {
                inputs: Vec::new(),
                label: Some(label),
                ..Schema::default()
            },
            row_bytes: row_bytes(job, &survey.image_shape),
            features: Vec::new(),
            has_weights: has_weights(job),
        };
        let (mut values, mut bytes) = (0..0, 0..0);
        for spec in &job.features {
            values = values.end..values.end + spec.sources().len();
            bytes = bytes.end..bytes.end + feature_bytes(spec, &survey.image_shape);
            let columns = &survey.columns[values.clone()];
            let (transform, kind) = encoder.transform(spec, columns, &survey.image_shape)?;
            let name = spec.name.clone();
            encoder.schema.inputs.push(InputSchema {
                name,
                kind,
                is_list: false,
            });
            encoder.features.push(Feature {
                transform,
                values: values.clone(),
                bytes: bytes.clone(),
            });
        }
        Ok(encoder)
    }

    fn transform(
        &self,
        spec: &FeatureSpec,
        columns: &[Column],
        image_shape: &[usize],
    ) -> Result<(Transform, InputKind)> {
        let dense = |transform, shape| (transform, InputKind::Dense { shape });
        let ids = |rule, size| (Transform::Id(rule), InputKind::Categorical { size });
        let size = spec.size;
        Ok(match spec.kind {
            FeatureType::Numeric => {
                let scalings = columns.iter().map(|column| Scaling::new(spec, column));
                dense(Transform::Numbers(scalings.collect()), vec![columns.len()])
            }
            FeatureType::Image => dense(Transform::Pixels, image_shape.to_vec()),
            FeatureType::Bucketized => {
                let boundaries = spec.boundaries.clone().unwrap_or_default();
                let (buckets, default) = (boundaries.len() as u64 + 1, spec.default);
                ids(
                    IdRule::Buckets {
                        boundaries,
                        default,
                    },
                    Some(buckets),
                )
            }
            FeatureType::Vocabulary => {
                let values = spec.values.as_ref().unwrap_or(&columns[0].values);
                ids(
                    IdRule::Vocabulary(Names::new(values)),
                    Some(values.len() as u64 + 1),
                )
            }
            FeatureType::Identity => ids(IdRule::Identity, size),
            FeatureType::Hashed => ids(IdRule::Hashed { size }, size),
            FeatureType::Crossed => {
                let parts = spec.of.iter().flatten().map(|name| self.start_of(name));
                let parts = parts.collect::<Result<_>>()?;
                ids(IdRule::Crossed { parts, size }, size)
            }
        })
    }

    fn start_of(&self, name: &str) -> Result<usize> {
        let index = self
            .schema
            .inputs
            .iter()
            .position(|input| input.name == name);
        let index = index.with_context(|| format!("a cross names the unknown feature {name:?}"))?;
        Ok(self.features[index].bytes.start)
    }

    /// Appends one row to `out`. `bytes` are its record's. Without a label, the label is 0.
    pub fn encode(&self, values: &[Value], bytes: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        for feature in &self.features {
            let values = &values[feature.values.clone()];
            match (&feature.transform, values) {
                (Transform::Numbers(scalings), _) => {
                    for (scaling, value) in scalings.iter().zip(values) {
                        out.extend_from_slice(&scaling.apply(value).to_ne_bytes());
                    }
                }
                (Transform::Id(rule), _) => {
                    let id = rule.id(values, bytes, &out[start..]).unwrap_or(NO_ID);
                    out.extend_from_slice(&id.to_ne_bytes());
                }
                (Transform::Pixels, [Value::Bytes(pixels)]) => {
                    out.extend_from_slice(&bytes[pixels.clone()]);
                }
                (Transform::Pixels, _) => unreachable!("the parser gives every image its pixels"),
            }
        }
        let rest = &values[self.features.last().map_or(0, |f| f.values.end)..];
        if self.has_weights {
            let weight = match rest {
                [Value::Number(weight), _] => *weight as f32,
                _ => 1.0,
            };
            out.extend_from_slice(&weight.to_ne_bytes());
        }
        let label = match rest.last() {
            Some(Value::Number(number)) => *number as f32,
            Some(Value::Id(class)) => *class as f32,
            _ => 0.0,
        };
        out.extend_from_slice(&label.to_ne_bytes());
    }

    /// The vocabularies that lack an encoded row's value, each with its place among the parser's.
    pub fn unseen(&self, row: &[u8]) -> impl Iterator<Item = (usize, usize)> {
        let lacks = |feature: &Feature| {
            matches!(&feature.transform, Transform::Id(IdRule::Vocabulary(ids))
                if id_at(row, feature.bytes.start) == Some(ids.exact.len() as u64))
        };
        let features = self.features.iter().enumerate();
        features.filter_map(move |(index, f)| lacks(f).then_some((index, f.values.start)))
    }

    pub fn batch(&self, rows: &[&[u8]]) -> Batch {
        let label = self.row_bytes - NUMBER_BYTES;
        Batch {
            rows: rows.len(),
            inputs: self.features.iter().map(|f| f.gather(rows)).collect(),
            labels: numbers(rows, label..self.row_bytes),
            weights: match self.has_weights {
                true => numbers(rows, label - NUMBER_BYTES..label),
                false => Vec::new(),
            },
            ..Batch::default()
        }
    }
}

impl Feature {
    fn gather(&self, rows: &[&[u8]]) -> Input {
        match self.transform {
            Transform::Numbers(_) => Input::Dense(numbers(rows, self.bytes.clone())),
            Transform::Pixels => {
                let mut pixels = Vec::with_capacity(rows.len() * self.bytes.len());
                for row in rows {
                    pixels.extend(
                        row[self.bytes.clone()]
                            .iter()
                            .map(|&p| f32::from(p) / 255.0),
                    );
                }
                Input::Dense(pixels)
            }
            Transform::Id(_) => {
                let mut ids = Vec::with_capacity(rows.len());
                let mut offsets = Vec::with_capacity(rows.len() + 1);
                offsets.push(0);
                for row in rows {
                    ids.extend(id_at(row, self.bytes.start));
                    offsets.push(ids.len() as u32);
                }
                Input::Categorical {
                    offsets,
                    ids,
                    weights: Vec::new(),
                }
            }
        }
    }
}

fn numbers(rows: &[&[u8]], bytes: Range<usize>) -> Vec<f32> {
    let mut numbers = Vec::with_capacity(rows.len() * bytes.len() / NUMBER_BYTES);
    for row in rows {
        let (words, _) = row[bytes.clone()].as_chunks();
        numbers.extend(words.iter().map(|word| f32::from_ne_bytes(*word)));
    }
    numbers
}
