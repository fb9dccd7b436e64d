//! A hash of a row's values, which no file format, spelling or order of columns changes.

use std::sync::Once;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::data::format::{Labels, NameIndex, RowReader, RowStatus, Value, keys_of};
use crate::data::images::ImageCache;
use crate::data::source::DataFile;
use crate::job::{FeatureSpec, HoldoutKey, Job, LabelSpec};
use crate::kernels::{mix, mix_name};

/// Hashes one file's rows by the job's [`HoldoutKey`].
pub struct RowHasher {
    own: Columns,
    /// After a warm start that changed the features or labels: the same file, read as it was then.
    earlier: Option<(Columns, RowReader)>,
}

impl RowHasher {
    /// `reader` has opened `file` for the job.
    pub fn new(job: &Job, file: &DataFile, reader: &RowReader) -> Option<Self> {
        let (key, own) = (job.holdout_key()?, job.own_holdout_key()?);
        let is_own = (&key.features, &key.labels) == (&own.features, &own.labels);
        let open = || {
            open_as(job, file, &key).or_else(|error| {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| tracing::warn!(
                    "the score may overlap with earlier training, if these files repeat its rows: they lack what its holdout went by ({error:#})"
                ));
                open_as(job, file, &within(&key, &reader.columns))
            })
        };
        Some(Self {
            own: Columns::new(job, &own),
            earlier: (!is_own).then(open).and_then(Result::ok),
        })
    }

    /// Of the good row that `reader` is at.
    pub fn hash(&mut self, reader: &RowReader) -> Result<u64> {
        if let Some((columns, earlier)) = &mut self.earlier {
            let line = reader.record.position.line;
            while earlier.record.position.line < line {
                match earlier.next_row()? {
                    RowStatus::Good if earlier.record.position.line == line => {
                        return Ok(columns.hash(earlier));
                    }
                    RowStatus::End => break,
                    _ => {}
                }
            }
        }
        // What was a bad row then was not trained on, and may fall on either side.
        Ok(self.own.hash(reader))
    }
}

fn open_as(job: &Job, file: &DataFile, key: &HoldoutKey) -> Result<(Columns, RowReader)> {
    anyhow::ensure!(!key.features.is_empty(), "no feature is left");
    let (mut job, columns) = (job.clone(), Columns::new(job, key));
    job.features.clone_from(&key.features);
    let mut labels = Labels::Ignored;
    if let (Some(data), [label, extra @ ..]) = (&mut job.data, &key.labels[..]) {
        (data.label, data.extra_labels) = (Some(label.clone()), extra.to_vec());
        labels = Labels::Read(&columns.classes);
    }
    let reader =
        RowReader::open_checked(&job, file, labels, ImageCache::for_survey(&job).as_ref())?;
    Ok((columns, reader))
}

/// Without the features and labels that these columns cannot give.
fn within(key: &HoldoutKey, columns: &[String]) -> HoldoutKey {
    let (mut key, columns) = (key.clone(), NameIndex::new(columns));
    let is_there = |feature: &FeatureSpec| feature.all_columns().all(|name| columns.has(name));
    (key.features).retain(|feature| feature.width() > 0 && is_there(feature));
    key.labels.retain(|label| columns.has(&label.column));
    key
}

#[derive(Clone, Copy)]
enum Meaning {
    Itself,
    Logarithm,
    ImagePath,
}

struct Columns {
    /// For each of the parser's values: a seed from its column's name, and what it stands for.
    values: Vec<(u64, Meaning)>,
    labels: Vec<u64>,
    /// For each label, the keys of those that the job lists.
    classes: Vec<Vec<String>>,
}

impl Columns {
    fn new(job: &Job, key: &HoldoutKey) -> Self {
        let of_feature = |feature: &FeatureSpec| {
            let per_column = feature.list_length().unwrap_or(1) as u64;
            let places = (feature.sources().iter())
                .flat_map(|column| (0..per_column).map(|item| mix_name(item, column)));
            let meaning = match feature.log {
                Some(true) => Meaning::Logarithm,
                _ if feature.reads_image_files() => Meaning::ImagePath,
                _ => Meaning::Itself,
            };
            Vec::from_iter(places.map(|seed| (seed, meaning)))
        };
        let listed = |label: &LabelSpec| {
            let given = job.data.as_ref().zip(label.classes.as_ref());
            given.map_or(Vec::new(), |(data, classes)| keys_of(data, classes))
        };
        Self {
            values: key.features.iter().flat_map(of_feature).collect(),
            labels: Vec::from_iter(key.labels.iter().map(|label| mix_name(0, &label.column))),
            classes: key.labels.iter().map(listed).collect(),
        }
    }

    /// A sum, to which a missing value adds nothing.
    fn hash(&self, reader: &RowReader) -> u64 {
        let (row, bytes) = (&reader.parsed, &reader.record.bytes);
        let mut sum = 0u64;
        for (&(seed, meaning), value) in self.values.iter().zip(&row.values) {
            for item in row.each(value) {
                sum = sum.wrapping_add(match (item, meaning) {
                    (_, Meaning::ImagePath) => mix(seed, row.pixel_hash),
                    (Value::Number(log), Meaning::Logarithm) => {
                        of_number(seed, libm::expm1(log.abs()).copysign(*log))
                    }
                    _ => of_value(seed, item, bytes),
                });
            }
        }
        for ((&seed, classes), label) in self.labels.iter().zip(&self.classes).zip(&row.labels) {
            sum = sum.wrapping_add(match label {
                Value::Id(class) => xxh3_64_with_seed(classes[*class as usize].as_bytes(), seed),
                _ => of_value(seed, label, bytes),
            });
        }
        sum
    }
}

fn of_value(seed: u64, value: &Value, bytes: &[u8]) -> u64 {
    match value {
        Value::Number(number) => of_number(seed, *number),
        Value::Id(id) => mix(seed, *id),
        _ => (value.text(bytes)).map_or(0, |text| xxh3_64_with_seed(text, seed)),
    }
}

/// At 32 bits, since an export may change the last digits, or store no more. -0 is 0.
fn of_number(seed: u64, number: f64) -> u64 {
    mix(seed, (number as f32 + 0.0).to_bits().into())
}
