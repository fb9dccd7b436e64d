//! Turns parsed values into encoded rows, and encoded rows into batches.
//!
//! An encoded row starts with a part of fixed size: each feature in turn (4 bytes a number, 1 a
//! pixel, 8 an id), then the labels, and the weight and the group if the job has them. For a list,
//! or a picture file's hash and path, that part says where in the row's tail they lie.

pub(super) mod recipe;
mod transform;

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

use super::batch::{Batch, Input};
use super::cell::{NO_ID, Value};
use super::gallery::Gallery;
use super::parse::Parsed;
use super::scan::feature_of_each_column;
use super::schema::{InputKind, InputSchema, LabelSchema, Schema};
use super::survey::Survey;
use crate::job::{FeatureSpec, FeatureType, Job};
use transform::{IdRule, Transform};

const NUMBER_BYTES: usize = size_of::<f32>();
const ID_BYTES: usize = size_of::<u64>();
/// Stands in for a picture's hash and path, whose length differs between machines.
const PICTURE_TAIL_BYTES: usize = 128;

pub(super) fn fixed_bytes(job: &Job, image_shape: &[usize]) -> usize {
    let features = job.features.iter().map(|f| feature_bytes(f, image_shape));
    let rest = job.data.as_ref().map_or(0, |data| {
        NUMBER_BYTES * (data.labels().count() + data.weight.iter().len())
            + ID_BYTES * data.group.iter().len()
    });
    features.sum::<usize>() + rest
}

pub(super) fn tail_bytes(row: &Parsed) -> usize {
    let has_picture = !row.picture.0.as_os_str().is_empty();
    PICTURE_TAIL_BYTES * usize::from(has_picture)
        + ID_BYTES * row.items.len()
        + NUMBER_BYTES * row.item_weights.len()
}

fn feature_bytes(feature: &FeatureSpec, image_shape: &[usize]) -> usize {
    match feature.kind {
        FeatureType::Numeric => NUMBER_BYTES * feature.width(),
        FeatureType::Image if !feature.reads_picture_files() => image_shape.iter().product(),
        _ => ID_BYTES,
    }
}

#[inline]
fn word_at(row: &[u8], at: usize) -> u64 {
    bytemuck::pod_read_unaligned(&row[at..at + ID_BYTES])
}

#[inline]
fn id_at(row: &[u8], at: usize) -> Option<u64> {
    Some(word_at(row, at)).filter(|&id| id != NO_ID)
}

/// The piece of the tail that the fixed part points to at `at`.
fn tail_at(row: &[u8], at: usize) -> Range<usize> {
    let word = word_at(row, at);
    (word >> 32) as usize..word as u32 as usize
}

struct Feature {
    transform: Transform,
    /// Among the parser's values.
    values: Range<usize>,
    /// In an encoded row.
    bytes: Range<usize>,
}

#[derive(Default)]
pub(super) struct Encoder {
    pub schema: Schema,
    pub fixed_bytes: usize,
    features: Vec<Feature>,
    /// The features that have a piece of the tail, in its order.
    with_tails: Vec<usize>,
    has_weights: bool,
}

impl Encoder {
    pub fn new(job: &Job, survey: &Survey) -> Result<Self> {
        let Some(data) = &job.data else {
            return Ok(Self::default());
        };
        ensure!(
            feature_of_each_column(job).count() == survey.columns.len()
                && data.labels().count() == survey.classes.len(),
            "the survey was made for other features than the job's; use another model_dir"
        );
        let mut labels = data.labels().zip(&survey.classes).map(|(label, classes)| {
            let schema = if classes.is_empty() {
                LabelSchema::Number
            } else {
                LabelSchema::Classes(classes.clone())
            };
            (label.column.clone(), schema)
        });
        let mut encoder = Self {
            schema: Schema {
                inputs: Vec::new(),
                label: labels.next().map(|(_, schema)| schema),
                extra_labels: labels.collect(),
                has_groups: data.group.is_some(),
            },
            fixed_bytes: fixed_bytes(job, &survey.image_shape),
            features: Vec::new(),
            with_tails: Vec::new(),
            has_weights: data.weight.is_some(),
        };
        let (mut values, mut bytes) = (0..0, 0..0);
        for spec in &job.features {
            values = values.end..values.end + spec.width();
            bytes = bytes.end..bytes.end + feature_bytes(spec, &survey.image_shape);
            let columns = &survey.columns[values.clone()];
            let (transform, kind) =
                Transform::new(data, spec, columns, &survey.image_shape, &encoder)?;
            let first_size = match kind {
                InputKind::Categorical { size } => columns
                    .first()
                    .and_then(|column| column.first_size)
                    .or(size),
                InputKind::Dense { .. } => None,
            };
            if spec.is_list() || spec.reads_picture_files() {
                encoder.with_tails.push(encoder.features.len());
            }
            encoder.schema.inputs.push(InputSchema {
                name: spec.name.clone(),
                kind,
                is_list: spec.is_list(),
                first_size,
            });
            encoder.features.push(Feature {
                transform,
                values: values.clone(),
                bytes: bytes.clone(),
            });
        }
        Ok(encoder)
    }

    /// Appends one row to `out`. `bytes` are its record's. A label that was not read is 0.
    pub fn encode(&self, row: &Parsed, bytes: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + self.fixed_bytes, 0);
        let fixed = &mut out[start..];
        let mut at = 0;
        for feature in &self.features {
            let values = &row.values[feature.values.clone()];
            at = feature.bytes.start;
            match (&feature.transform, values) {
                (Transform::Numbers(scalings), _) => {
                    for (scaling, value) in scalings.iter().zip(values) {
                        put(fixed, &mut at, scaling.apply(value).to_ne_bytes());
                    }
                }
                (Transform::Id(rule), _) => {
                    let id = rule.id(values.first().unwrap_or(&Value::Missing), bytes, fixed);
                    put(fixed, &mut at, id.unwrap_or(NO_ID).to_ne_bytes());
                }
                (Transform::Pixels { .. }, [Value::Bytes(pixels)]) => {
                    fixed[feature.bytes.clone()].copy_from_slice(&bytes[pixels.clone()])
                }
                (Transform::Pixels { .. }, _) => {
                    unreachable!("the parser gives every image its pixels")
                }
                (Transform::Ids { .. } | Transform::PictureFiles(_), _) => {}
            }
            at = feature.bytes.end;
        }
        for index in 0..=self.schema.extra_labels.len() {
            let label = match row.labels.get(index) {
                Some(Value::Number(number)) => *number as f32,
                Some(Value::Id(class)) => *class as f32,
                _ => 0.0,
            };
            put(fixed, &mut at, label.to_ne_bytes());
        }
        if self.has_weights {
            put(fixed, &mut at, row.weight.to_ne_bytes());
        }
        if self.schema.has_groups {
            put(fixed, &mut at, row.group.to_ne_bytes());
        }
        for feature in self.with_tails.iter().map(|&index| &self.features[index]) {
            let from = (out.len() - start) as u64;
            feature.add_tail(row, bytes, out);
            let piece = from << 32 | (out.len() - start) as u64;
            put(out, &mut (start + feature.bytes.start), piece.to_ne_bytes());
        }
    }

    /// Cuts what [`Self::encode`] wrote into its rows.
    pub fn rows<'a>(&self, mut bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let last = self
            .with_tails
            .last()
            .map(|&index| self.features[index].bytes.start);
        let fixed_bytes = self.fixed_bytes;
        std::iter::from_fn(move || {
            let length = (!bytes.is_empty())
                .then(|| last.map_or(fixed_bytes, |at| tail_at(bytes, at).end))?;
            bytes.split_off(..length)
        })
    }

    /// Each feature whose vocabulary lacks a value of the row, with that value.
    pub fn unseen<'a>(
        &'a self,
        row: &'a Parsed,
        bytes: &'a [u8],
    ) -> impl Iterator<Item = (usize, &'a [u8])> {
        let vocabularies = self
            .features
            .iter()
            .enumerate()
            .filter_map(|(index, feature)| match &feature.transform {
                Transform::Id(IdRule::Vocabulary(names))
                | Transform::Ids {
                    rule: IdRule::Vocabulary(names),
                    ..
                } => Some((index, names, &row.values[feature.values.start])),
                _ => None,
            });
        vocabularies.flat_map(move |(index, names, value)| {
            let texts = row.each(value).iter().filter_map(|value| value.text(bytes));
            texts
                .filter(|text| names.find(text).is_none())
                .map(move |text| (index, text))
        })
    }

    /// That of the feature that reads picture files.
    pub fn gallery(&self) -> Option<&Gallery> {
        self.features
            .iter()
            .find_map(|feature| match &feature.transform {
                Transform::PictureFiles(gallery) => Some(&**gallery),
                _ => None,
            })
    }

    /// Pictures are augmented if there is a seed.
    pub fn batch(&self, rows: &[&[u8]], seed: Option<u64>) -> Result<Batch> {
        let mut at = self.features.last().map_or(0, |feature| feature.bytes.end);
        let mut next = || {
            at += NUMBER_BYTES;
            numbers(rows, at - NUMBER_BYTES..at)
        };
        let groups = rows.iter().filter(|_| self.schema.has_groups);
        Ok(Batch {
            rows: rows.len(),
            inputs: self
                .features
                .iter()
                .map(|f| f.gather(rows, seed))
                .collect::<Result<_>>()?,
            labels: next(),
            extra_labels: self.schema.extra_labels.iter().map(|_| next()).collect(),
            weights: if self.has_weights { next() } else { Vec::new() },
            groups: groups
                .map(|row| word_at(row, self.fixed_bytes - ID_BYTES))
                .collect(),
        })
    }
}

#[inline]
fn put<const N: usize>(row: &mut [u8], at: &mut usize, bytes: [u8; N]) {
    row[*at..*at + N].copy_from_slice(&bytes);
    *at += N;
}

impl Feature {
    fn add_tail(&self, row: &Parsed, bytes: &[u8], out: &mut Vec<u8>) {
        let value = &row.values[self.values.start];
        if let Transform::PictureFiles(_) = self.transform {
            let (path, hash) = &row.picture;
            out.extend(hash.to_ne_bytes().iter().chain(path.as_os_str().as_bytes()));
        }
        if let (Transform::Ids { rule, is_weighted }, Value::List { first_weight, .. }) =
            (&self.transform, value)
        {
            for (item, weight) in row.each(value).iter().zip(*first_weight as usize..) {
                out.extend(rule.id(item, bytes, &[]).unwrap_or(NO_ID).to_ne_bytes());
                if *is_weighted {
                    out.extend(row.item_weights[weight].to_ne_bytes());
                }
            }
        }
    }

    fn gather(&self, rows: &[&[u8]], seed: Option<u64>) -> Result<Input> {
        let at = self.bytes.start;
        Ok(match self.transform {
            Transform::Numbers(_) => Input::Dense(numbers(rows, self.bytes.clone())),
            Transform::PictureFiles(ref gallery) => {
                Input::Dense(gallery.render(rows, seed, |row| {
                    let (hash, path) = row[tail_at(row, at)].split_at(size_of::<u32>());
                    gallery.load(
                        OsStr::from_bytes(path).as_ref(),
                        bytemuck::pod_read_unaligned(hash),
                    )
                })?)
            }
            Transform::Pixels {
                gallery: Some(ref gallery),
                ref shape,
            } => Input::Dense(gallery.render(rows, seed, |row| {
                Ok(gallery.stretch(&row[self.bytes.clone()], shape))
            })?),
            Transform::Pixels { gallery: None, .. } => {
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
            Transform::Id(_) => single_ids(rows, at),
            Transform::Ids { is_weighted, .. } => listed_ids(rows, at, is_weighted),
        })
    }
}

/// Has no branch on whether an id is missing, which a processor could not foresee.
fn single_ids(rows: &[&[u8]], at: usize) -> Input {
    let (mut ids, mut offsets, mut count) = (vec![0; rows.len()], vec![0; rows.len() + 1], 0);
    for (row, end) in rows.iter().zip(&mut offsets[1..]) {
        let id = word_at(row, at);
        ids[count] = id;
        count += usize::from(id != NO_ID);
        *end = count as u32;
    }
    ids.truncate(count);
    Input::Categorical {
        offsets,
        ids,
        weights: Vec::new(),
    }
}

fn listed_ids(rows: &[&[u8]], at: usize, is_weighted: bool) -> Input {
    let (mut ids, mut weights) = (Vec::with_capacity(rows.len()), Vec::new());
    let mut offsets = Vec::with_capacity(rows.len() + 1);
    offsets.push(0);
    for row in rows {
        for item in
            row[tail_at(row, at)].chunks_exact(ID_BYTES + NUMBER_BYTES * usize::from(is_weighted))
        {
            ids.push(word_at(item, 0));
            weights.extend(
                item[ID_BYTES..]
                    .first_chunk()
                    .map(|word| f32::from_ne_bytes(*word)),
            );
        }
        offsets.push(ids.len() as u32);
    }
    Input::Categorical {
        offsets,
        ids,
        weights,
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
