//! The survey of one file: its rows, blocks and column statistics.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::cell::Value;
use super::data_of;
use super::encode::tail_bytes;
use super::files::{self, FileName, Split};
use super::fingerprint::Fingerprint;
use super::gallery::{Gallery, picture_feature};
use super::holdout::Holdout;
use super::parse::Labels;
use super::reader::{BadRows, Row, RowReader};
use super::spelling::Numbering;
use crate::job::{FeatureSpec, FeatureType, Job, MAX_CLASSES};

/// A surveyed vocabulary travels to every worker and into the model's folder.
const MAX_VOCABULARY: usize = 100_000;
const MAX_VOCABULARY_BYTES: usize = 16 << 20;

/// What training needs to know about a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SurveyedFile {
    pub name: FileName,
    pub fingerprint: Fingerprint,
    pub blocks: Blocks,
    /// The rows that `data.holdout` took out of `blocks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out: Option<Blocks>,
    pub bad_rows: u64,
    /// What all its encoded rows take beyond their fixed part.
    pub tail_bytes: u64,
    /// A hash of the picture file of each row that is otherwise good; 0 for a broken one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pictures: Vec<u32>,
    /// Some of them hold plain numbers, and are no photos.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_scans: bool,
}

impl SurveyedFile {
    /// The rows that this file gives to a split.
    pub fn blocks_of(&self, split: Split) -> Option<&Blocks> {
        match split {
            _ if split == self.name.split => Some(&self.blocks),
            Split::Eval => self.held_out.as_ref(),
            Split::Train => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileSurvey {
    pub(super) file: SurveyedFile,
    pub(super) first_bad_row: Option<String>,
    pub(super) image_shape: Vec<usize>,
    /// One for each of the parser's values. Empty in an evaluation file.
    pub(super) columns: Vec<Column>,
    /// For each label: each class with the line where it first appears, in that order.
    pub(super) classes: Vec<Vec<(String, u64)>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Column {
    pub moments: Moments,
    /// Only for a vocabulary that the job leaves open. Sorted, but a warm start's come first.
    pub values: Vec<String>,
    /// After a warm start: the vocabulary's ids at its first training.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_size: Option<u64>,
}

impl Column {
    pub fn vocabulary<'a>(&'a self, feature: &'a FeatureSpec) -> &'a [String] {
        feature.values.as_ref().unwrap_or(&self.values)
    }
}

/// Welford's running mean and sum of squared distances, which stay exact far from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Moments {
    count: u64,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, number: f64) {
        self.count += 1;
        let distance = number - self.mean;
        self.mean += distance / self.count as f64;
        self.squares += distance * (number - self.mean);
    }

    pub fn merge(&mut self, other: Self) {
        if other.count == 0 {
            return;
        }
        let share = other.count as f64 / (self.count + other.count) as f64;
        let distance = other.mean - self.mean;
        self.squares += other.squares + distance * distance * self.count as f64 * share;
        self.mean += distance * share;
        self.count += other.count;
    }

    pub fn deviation(&self) -> f64 {
        (self.squares / self.count.max(1) as f64).sqrt()
    }
}

/// The feature behind each of the parser's values.
pub(super) fn feature_of_each_column(job: &Job) -> impl Iterator<Item = &FeatureSpec> {
    let features = job.features.iter();
    features.flat_map(|feature| std::iter::repeat_n(feature, feature.width()))
}

pub(super) fn check_vocabulary(feature: &FeatureSpec, values: usize, bytes: usize) -> Result<()> {
    ensure!(
        values <= MAX_VOCABULARY && bytes <= MAX_VOCABULARY_BYTES,
        "the feature {:?} has more than {MAX_VOCABULARY} different values or {} MiB of them; give it the type \"hashed\"",
        feature.name,
        MAX_VOCABULARY_BYTES >> 20
    );
    Ok(())
}

pub(super) fn check_classes(classes: usize, bytes: usize) -> Result<()> {
    ensure!(
        classes <= MAX_CLASSES && bytes <= MAX_VOCABULARY_BYTES,
        "the label has more than {MAX_CLASSES} classes or {} MiB of them; to predict a quantity, set data.label.type to \"number\"",
        MAX_VOCABULARY_BYTES >> 20
    );
    Ok(())
}

/// The different texts of one column, each with its first line.
#[derive(Default)]
struct Distinct {
    lines: Numbering,
    bytes: usize,
}

impl Distinct {
    /// True if the text is new.
    fn add(&mut self, text: &[u8], line: u64) -> bool {
        let is_new = !self.lines.contains_key(text);
        if is_new {
            self.lines.insert(text.into(), line);
            self.bytes += text.len();
        }
        is_new
    }

    fn sorted(self) -> Vec<(String, u64)> {
        let entry = |(text, line): (Box<[u8]>, u64)| (String::from_utf8_lossy(&text).into(), line);
        let mut entries: Vec<_> = self.lines.into_iter().map(entry).collect();
        entries.sort();
        entries
    }
}

/// The statistics of the rows read so far.
struct Measures<'a> {
    columns: Vec<(&'a FeatureSpec, Moments, Distinct)>,
    classes: Vec<Distinct>,
}

impl Measures<'_> {
    fn add_features(&mut self, reader: &RowReader) -> Result<()> {
        let (bytes, line) = (&reader.record.bytes, reader.record.place.line);
        for ((feature, moments, distinct), value) in
            self.columns.iter_mut().zip(&reader.parsed.values)
        {
            match (feature.kind, value) {
                (FeatureType::Numeric, Value::Number(number)) => moments.add(*number),
                (FeatureType::Vocabulary, _) if feature.values.is_none() => {
                    for text in reader
                        .parsed
                        .each(value)
                        .iter()
                        .filter_map(|item| item.text(bytes))
                    {
                        if distinct.add(text, line) {
                            check_vocabulary(feature, distinct.lines.len(), distinct.bytes)?;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Held-out rows count too, or a rare class could be missing from the model.
    fn add_class(&mut self, reader: &RowReader) -> Result<()> {
        let (bytes, line) = (&reader.record.bytes, reader.record.place.line);
        for (classes, label) in self.classes.iter_mut().zip(&reader.parsed.labels) {
            if label
                .text(bytes)
                .is_some_and(|class| classes.add(class, line))
            {
                check_classes(classes.lines.len(), classes.bytes)?;
            }
        }
        Ok(())
    }
}

/// Reads one file from start to end. Fails as soon as it alone has too many bad rows.
pub fn survey_file(job: &Job, root: &Path, name: &FileName) -> Result<FileSurvey> {
    let data = data_of(job)?;
    let file = files::locate(job, root, name)?;
    check_size(&file.path, file.size, name.size)?;
    let fingerprint = Fingerprint::of(&file)?;
    let gallery =
        picture_feature(job).map(|feature| Gallery::new(data, feature, &feature.image_shape(&[])));
    let given = Vec::from_iter(
        data.labels()
            .map(|label| label.classes.clone().unwrap_or_default()),
    );
    let mut reader = RowReader::open_judged(job, &file, Labels::Read(&given), gallery.as_ref())?;
    let mut measures = Measures {
        columns: feature_of_each_column(job)
            .filter(|_| name.split == Split::Train)
            .map(|feature| (feature, Moments::default(), Distinct::default()))
            .collect(),
        classes: data.labels().map(|_| Distinct::default()).collect(),
    };
    let holdout = Holdout::of(job, name);
    let (mut blocks, mut held_out) = (Blocks::new(), Blocks::new());
    let mut bad_rows = BadRows::allowing(data.max_bad_rows);
    let (mut first_bad_row, mut tails) = (None, 0);
    loop {
        match reader.next_row()? {
            Row::Good => {
                let (row, here) = (reader.good_rows - 1, || reader.position());
                if holdout.is_some_and(|holdout| holdout.split_of(row) == Split::Eval) {
                    held_out.add(&reader.record, row);
                } else {
                    blocks.add(&reader.record, row);
                    measures.add_features(&reader).with_context(here)?;
                }
                measures.add_class(&reader).with_context(here)?;
                tails += tail_bytes(&reader.parsed) as u64;
            }
            Row::Bad(problem) => {
                bad_rows.skip(&problem)?;
                first_bad_row.get_or_insert(problem);
            }
            Row::Empty => {}
            Row::End => break,
        }
    }
    if file.pictures.is_none() {
        let size = files::size(&file.path)
            .with_context(|| format!("cannot read {}", file.path.display()))?;
        check_size(&file.path, size, name.size)?;
    }
    let verdicts = reader.verdicts.take().unwrap_or_default();
    let column = |(_, moments, distinct): (_, _, Distinct)| Column {
        moments,
        values: distinct
            .sorted()
            .into_iter()
            .map(|(value, _)| value)
            .collect(),
        first_size: None,
    };
    let mut classes: Vec<_> = measures.classes.into_iter().map(Distinct::sorted).collect();
    for found in &mut classes {
        found.sort_by_key(|(_, line)| *line);
    }
    Ok(FileSurvey {
        file: SurveyedFile {
            name: name.clone(),
            fingerprint,
            blocks,
            held_out: holdout.map(|_| held_out),
            bad_rows: bad_rows.count,
            tail_bytes: tails,
            pictures: verdicts.hashes,
            has_scans: verdicts.has_scans,
        },
        first_bad_row,
        image_shape: reader.image_shape().to_vec(),
        columns: measures.columns.into_iter().map(column).collect(),
        classes,
    })
}

fn check_size(path: &Path, size: u64, expected: u64) -> Result<()> {
    let shown = path.display();
    ensure!(
        size == expected,
        "{shown} has {size} bytes, but had {expected} when the job first saw it; {CHANGED_ADVICE}"
    );
    Ok(())
}

pub(super) const CHANGED_ADVICE: &str =
    "give every machine the same files, or train on the new data in another model_dir";
