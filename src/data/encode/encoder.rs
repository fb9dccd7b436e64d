//! Turns parsed values into encoded rows, and encoded rows into batches.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::row::{listed_ids, numbers, put, single_ids, tail_at, word_at};
use super::transform::{IdRule, Transform};
use crate::data::batch::{Batch, Input};
use crate::data::format::{NO_ID, ParsedRow, Value, text_key};
use crate::data::images::{Image, ImageCache};
use crate::data::schema::{InputKind, InputSchema, LabelSchema, Schema};
use crate::data::survey::{
    ID_BYTES, NUMBER_BYTES, Survey, feature_bytes, feature_of_each_column, fixed_bytes,
};
use crate::job::Job;

/// Each row's image, in place of the file that it names.
type Decoded<'a> = Option<&'a [Arc<Image>]>;

pub struct Feature {
    pub transform: Transform,
    /// Among the parser's values.
    values: Range<usize>,
    /// In an encoded row.
    bytes: Range<usize>,
}

#[derive(Default)]
pub struct Encoder {
    pub schema: Schema,
    pub fixed_bytes: usize,
    pub(super) features: Vec<Feature>,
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
            let start_of = |name: &str| {
                let index = encoder
                    .schema
                    .inputs
                    .iter()
                    .position(|input| input.name == name)?;
                Some(encoder.features[index].bytes.start)
            };
            let (transform, kind) = Transform::new(data, spec, columns, survey, start_of)?;
            let first_size = match kind {
                InputKind::Categorical { size } => columns
                    .first()
                    .and_then(|column| column.first_size)
                    .or(size),
                InputKind::Dense { .. } => None,
            };
            if spec.is_list() || spec.reads_image_files() {
                encoder.with_tails.push(encoder.features.len());
            }
            encoder.schema.inputs.push(InputSchema {
                name: spec.name.clone(),
                kind,
                is_list: spec.is_list(),
                is_piecewise: matches!(transform, Transform::Piecewise(_)),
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
    pub fn encode(&self, row: &ParsedRow, bytes: &[u8], out: &mut Vec<u8>) {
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
                (Transform::Piecewise(piecewise), _) => {
                    put(fixed, &mut at, piecewise.apply(&values[0]).to_ne_bytes());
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
                (Transform::Ids { .. } | Transform::ImageFiles(_), _) => {}
            }
            at = feature.bytes.end;
        }
        for index in 0..self.schema.label.iter().len() + self.schema.extra_labels.len() {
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
            let group = row.group.text(bytes).map_or(0, text_key);
            put(fixed, &mut at, group.to_ne_bytes());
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
        row: &'a ParsedRow,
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
            row.texts(value, bytes)
                .filter(|text| names.find(text).is_none())
                .map(move |text| (index, text))
        })
    }

    /// That of the feature that reads image files.
    pub fn image_cache(&self) -> Option<&ImageCache> {
        self.features
            .iter()
            .find_map(|feature| match &feature.transform {
                Transform::ImageFiles(image_cache) => Some(&**image_cache),
                _ => None,
            })
    }

    /// Images are augmented if there is a seed.
    pub fn batch(&self, rows: &[&[u8]], seed: Option<u64>) -> Result<Batch> {
        self.gather(rows, seed, None)
    }

    /// For rows whose labels were not read.
    pub fn batch_to_predict(&self, rows: &[&[u8]], images: Decoded) -> Result<Batch> {
        Ok(Batch {
            labels: Vec::new(),
            extra_labels: Vec::new(),
            groups: Vec::new(),
            ..self.gather(rows, None, images)?
        })
    }

    fn gather(&self, rows: &[&[u8]], seed: Option<u64>, images: Decoded) -> Result<Batch> {
        let mut at = self.features.last().map_or(0, |feature| feature.bytes.end);
        let mut next = || {
            at += NUMBER_BYTES;
            numbers(rows, at - NUMBER_BYTES..at)
        };
        let features = self.features.iter().zip(&self.schema.inputs);
        let groups = rows.iter().filter(|_| self.schema.has_groups);
        Ok(Batch {
            rows: rows.len(),
            inputs: features
                .map(|(feature, input)| feature.gather(&input.kind, rows, seed, images))
                .collect::<Result<_>>()?,
            labels: self.schema.label.as_ref().map_or(Vec::new(), |_| next()),
            extra_labels: self.schema.extra_labels.iter().map(|_| next()).collect(),
            weights: if self.has_weights { next() } else { Vec::new() },
            groups: groups
                .map(|row| word_at(row, self.fixed_bytes - ID_BYTES))
                .collect(),
            items: None,
        })
    }
}

impl Survey {
    pub fn schema(&self, job: &Job) -> Result<Schema> {
        Ok(Encoder::new(job, self)?.schema)
    }
}

impl Feature {
    fn add_tail(&self, row: &ParsedRow, bytes: &[u8], out: &mut Vec<u8>) {
        let value = &row.values[self.values.start];
        if let Transform::ImageFiles(_) = self.transform {
            let (path, hash) = &row.image;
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

    fn gather(
        &self,
        kind: &InputKind,
        rows: &[&[u8]],
        seed: Option<u64>,
        images: Decoded,
    ) -> Result<Input> {
        let dense = |values| match kind {
            InputKind::Dense { shape } => Input::dense(rows.len(), shape, values),
            InputKind::Categorical { .. } => unreachable!("numbers make a dense input"),
        };
        let at = self.bytes.start;
        Ok(match self.transform {
            Transform::Numbers(_) => dense(numbers(rows, self.bytes.clone())),
            Transform::Piecewise(ref piecewise) => {
                dense(piecewise.pieces.spread(&numbers(rows, self.bytes.clone())))
            }
            Transform::ImageFiles(ref image_cache) if let Some(images) = images => {
                dense(image_cache.batch(images, seed, |image| Ok(image.clone()))?)
            }
            Transform::ImageFiles(ref image_cache) => {
                dense(image_cache.batch(rows, seed, |row| {
                    let (hash, path) = row[tail_at(row, at)].split_at(size_of::<u32>());
                    image_cache.load(
                        OsStr::from_bytes(path).as_ref(),
                        bytemuck::pod_read_unaligned(hash),
                    )
                })?)
            }
            Transform::Pixels {
                image_cache: Some(ref image_cache),
                ref shape,
            } => dense(image_cache.batch(rows, seed, |row| {
                Ok(image_cache.resize(&row[self.bytes.clone()], shape))
            })?),
            Transform::Pixels {
                image_cache: None, ..
            } => {
                let mut pixels = Vec::with_capacity(rows.len() * self.bytes.len());
                for row in rows {
                    pixels.extend(
                        row[self.bytes.clone()]
                            .iter()
                            .map(|&p| f32::from(p) / 255.0),
                    );
                }
                dense(pixels)
            }
            Transform::Id(_) => single_ids(rows, at),
            Transform::Ids { is_weighted, .. } => listed_ids(rows, at, is_weighted),
        })
    }
}
