//! The survey of one file: its rows, blocks and column statistics.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::holdout::{Holdout, LatestRows};
use super::row_hash::RowHasher;
use super::row_set::{RowSet, RowSetBuilder};
use super::row_size::tail_bytes;
use super::totals::LabelSum;
use super::written::{Written, WrittenAccumulator};
use crate::data::format::{
    BadRows, Labels, ParsedRow, RowReader, RowStatus, TextMap, Value, keys_of,
};
use crate::data::images::{Depths, ImageCache};
use crate::data::source::{
    CHANGED_ADVICE, DataFile, FileName, Fingerprint, Split, data_of, file_size, locate_file,
};
use crate::job::{
    DataRoot, DataSpec, DecimalMark, FeatureSpec, FeatureType, Job, MAX_CLASSES, TextEncoding,
};

/// A surveyed vocabulary travels to every worker and into the model's folder.
const MAX_VOCABULARY: usize = 100_000;
const MAX_VOCABULARY_BYTES: usize = 16 << 20;

/// What training needs to know about a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SurveyedFile {
    pub name: FileName,
    pub fingerprint: Fingerprint,
    /// Of text that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<TextEncoding>,
    /// The job states a decimal comma, and this is JSON Lines or delimited by commas.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_commas_for_both: bool,
    pub blocks: Blocks,
    /// The rows that `data.holdout` took out of `blocks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out: Option<Blocks>,
    /// Which of the good rows those are.
    #[serde(default)]
    pub held_out_rows: RowSet,
    /// The good rows that are in neither split. Only [`survey_training_rows`] leaves any.
    #[serde(skip)]
    pub unused_rows: RowSet,
    pub bad_rows: u64,
    /// What all its encoded rows take beyond their fixed part.
    pub tail_bytes: u64,
    /// A hash of the image file of each row that is otherwise good; 0 for a broken one.
    #[serde(rename = "pictures", default, skip_serializing_if = "Vec::is_empty")]
    pub image_hashes: Vec<u32>,
    /// Some of them hold plain numbers, and are no photos.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_scans: bool,
    /// Empty where photos are rounded to 8 bits.
    #[serde(default, skip_serializing_if = "Depths::is_empty")]
    pub depths: Depths,
}

impl SurveyedFile {
    /// Of both splits.
    pub fn rows(&self) -> u64 {
        self.blocks.rows + self.held_out.as_ref().map_or(0, |blocks| blocks.rows)
    }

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
    pub(super) columns: Vec<ColumnStats>,
    /// For each label: each class with the line where it first appears, in that order.
    pub(super) classes: Vec<Vec<(String, u64)>>,
    /// For each label: each class with the number of its rows.
    pub(super) class_rows: Vec<BTreeMap<String, u64>>,
    pub(super) label_moments: Vec<Moments>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnStats {
    pub moments: Moments,
    /// Only for a vocabulary that the job leaves open. Sorted, but a warm start's come first.
    pub values: Vec<String>,
    /// After a warm start: the vocabulary's ids at its first training.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_size: Option<u64>,
    #[serde(default, skip_serializing_if = "Written::is_plain")]
    pub written: Written,
}

impl ColumnStats {
    pub fn vocabulary<'a>(&'a self, feature: &'a FeatureSpec) -> &'a [String] {
        feature.values.as_ref().unwrap_or(&self.values)
    }
}

/// Welford's running mean and sum of squared distances, which stay exact far from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moments {
    count: u64,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    fn add(&mut self, number: f64) {
        let number = without_residue(number);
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

/// What rounding leaves of a difference that should be 0 is tiny, and has only a few bits. A measured
/// quantity that small has all of them.
pub fn without_residue(number: f64) -> f64 {
    let is_residue = number.abs() < 1e-9 && number.to_bits().trailing_zeros() >= 40;
    if is_residue { 0.0 } else { number }
}

/// Whether numbers differ by no more than rounding makes them: in 64 bits, or in 32 if they are as
/// small as shares and percentages. Larger ones, such as times, may well differ in their ninth digit.
pub fn is_constant(mean: f64, deviation: f64) -> bool {
    let size = mean.abs();
    deviation <= (64.0 * f64::EPSILON * size).max(2.0 * f64::from(f32::EPSILON) * size.min(100.0))
}

/// The feature behind each of the parser's values.
pub fn feature_of_each_column(job: &Job) -> impl Iterator<Item = &FeatureSpec> {
    let features = job.features.iter();
    features.flat_map(|feature| std::iter::repeat_n(feature, feature.width()))
}

pub fn check_vocabulary(feature: &FeatureSpec, values: usize, bytes: usize) -> Result<()> {
    ensure!(
        values <= MAX_VOCABULARY && bytes <= MAX_VOCABULARY_BYTES,
        "the feature {:?} has more than {MAX_VOCABULARY} different values or {} MiB of them; give it the type \"hashed\"",
        feature.name,
        MAX_VOCABULARY_BYTES >> 20
    );
    Ok(())
}

pub fn check_classes(classes: usize, bytes: usize) -> Result<()> {
    ensure!(
        classes <= MAX_CLASSES && bytes <= MAX_VOCABULARY_BYTES,
        "the label has more than {MAX_CLASSES} classes or {} MiB of them; to predict a quantity, set data.label.type to \"number\"",
        MAX_VOCABULARY_BYTES >> 20
    );
    Ok(())
}

/// The different texts of one column.
#[derive(Default)]
struct DistinctValues {
    texts: TextMap,
    bytes: usize,
}

impl DistinctValues {
    /// True if the text is new.
    fn add(&mut self, text: &[u8]) -> bool {
        let is_new = !self.texts.contains_key(text);
        if is_new {
            self.texts.insert(text.into(), 0);
            self.bytes += text.len();
        }
        is_new
    }

    fn sorted(&self) -> Vec<String> {
        let texts = self
            .texts
            .keys()
            .map(|text| String::from_utf8_lossy(text).into());
        let mut texts = Vec::from_iter(texts);
        texts.sort();
        texts
    }
}

/// The statistics of the rows read so far.
struct StatsAccumulator<'a> {
    columns: Vec<(&'a FeatureSpec, Moments, DistinctValues)>,
    /// The keys, and how each is first spelled, with that line.
    classes: Vec<(DistinctValues, Vec<(String, u64)>)>,
    class_rows: Vec<TextMap>,
}

impl StatsAccumulator<'_> {
    fn add_features(&mut self, reader: &RowReader) -> Result<()> {
        let (bytes, parsed) = (&reader.record.bytes, &reader.parsed);
        for ((feature, moments, distinct), value) in self.columns.iter_mut().zip(&parsed.values) {
            match (feature.kind, value) {
                (FeatureType::Numeric, Value::Number(number)) => {
                    moments.add(feature.bounded(*number))
                }
                (FeatureType::Vocabulary, _) if feature.values.is_none() => {
                    for text in parsed.texts(value, bytes) {
                        if distinct.add(text) {
                            check_vocabulary(feature, distinct.texts.len(), distinct.bytes)?;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Held-out rows count too, or a rare class could be missing from the model.
    fn add_class(&mut self, data: &DataSpec, reader: &RowReader) -> Result<()> {
        let (bytes, line) = (&reader.record.bytes, reader.record.position.line);
        for (rows, label) in self.class_rows.iter_mut().zip(&reader.parsed.labels) {
            if let Some(class) = label.text(bytes) {
                match rows.get_mut(class) {
                    Some(count) => *count += 1,
                    None => _ = rows.insert(class.into(), 1),
                }
            }
        }
        let labels = reader.parsed.labels.iter().enumerate();
        for ((keys, classes), (index, label)) in self.classes.iter_mut().zip(labels) {
            if let Some(key) = label.text(bytes)
                && keys.add(key)
            {
                check_classes(keys.texts.len(), keys.bytes)?;
                let (key, text) = (String::from_utf8_lossy(key), reader.label_text(index));
                let is_spelling = keys_of(data, std::slice::from_ref(&text)) == [&*key];
                classes.push((if is_spelling { text } else { key.into() }, line));
            }
        }
        Ok(())
    }
}

/// Reads one file from start to end. Fails as soon as it alone has too many bad rows.
pub fn survey_file(job: &Job, root: impl Into<DataRoot>, name: &FileName) -> Result<FileSurvey> {
    scan(job, locate_file(job, &root.into(), name)?, name, Scope::All)
}

/// Like [`survey_file`], but of only the rows that `outer` trains on. The two read the same features.
pub fn survey_training_rows(
    job: &Job,
    outer: &Job,
    root: &Path,
    name: &FileName,
) -> Result<FileSurvey> {
    let file = locate_file(job, &root.into(), name)?;
    scan(job, file, name, Scope::TrainedBy(outer))
}

#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    All,
    TrainedBy(&'a Job),
    /// Only its rows, of which none is held out. The job has these classes and depths of images, and
    /// each row must pass that check.
    Rows(
        &'a [Vec<String>],
        &'a Depths,
        &'a dyn Fn(&ParsedRow) -> Result<()>,
    ),
}

pub(super) fn scan(job: &Job, file: DataFile, name: &FileName, scope: Scope) -> Result<FileSurvey> {
    let data = data_of(job)?;
    let (outer, known) = match scope {
        Scope::All => (None, None),
        Scope::TrainedBy(outer) => (Some(outer), None),
        Scope::Rows(classes, ..) => (None, Some(classes)),
    };
    let splitting = Some(job).filter(|_| known.is_none());
    check_size(&file.path, file.size, name.size)?;
    let mut fingerprint = Fingerprint::of(&file)?;
    if job.follows() && file.images.is_none() {
        fingerprint.add_pages(&file.path)?;
    }
    let image_cache = ImageCache::for_survey(job).map(|cache| match scope {
        Scope::Rows(_, depths, _) => cache.trained_on(depths.clone()),
        _ => cache,
    });
    let given = Vec::from_iter(
        data.labels()
            .map(|label| label.classes.clone().unwrap_or_default()),
    );
    let labels = Labels::Read(known.unwrap_or(&given));
    let mut reader = RowReader::open_checked(job, &file, labels, image_cache.as_ref())?;
    let mut stats = StatsAccumulator {
        columns: feature_of_each_column(job)
            .filter(|_| name.split == Split::Train && known.is_none())
            .map(|feature| (feature, Moments::default(), DistinctValues::default()))
            .collect(),
        classes: data.labels().map(|_| Default::default()).collect(),
        class_rows: data.labels().map(|_| TextMap::default()).collect(),
    };
    let features = stats.columns.iter().map(|(feature, ..)| *feature);
    let mut written = WrittenAccumulator::new(&name.name, features, &reader);
    let mut holdout = splitting
        .and_then(Holdout::of)
        .and_then(|draw| Some((draw, RowHasher::new(job, &file, &reader)?)));
    let (latest, outer_latest) = (
        splitting.and_then(LatestRows::of),
        outer.and_then(LatestRows::of),
    );
    let mut outer = outer.and_then(Holdout::of);
    let (mut held_out_rows, mut unused_rows) = (RowSetBuilder::default(), RowSetBuilder::default());
    let (mut blocks, mut held_out) = (Blocks::new(), Blocks::new());
    let mut bad_rows = BadRows::allowing(data.max_bad_rows);
    let (mut first_bad_row, mut tails) = (None, 0);
    let mut label_moments = vec![Moments::default(); data.labels().count()];
    let mut label_sum = LabelSum::default();
    loop {
        match reader.next_row()? {
            RowStatus::Good => {
                let (row, here) = (reader.good_rows - 1, || reader.location());
                if let Scope::Rows(.., check) = scope {
                    check(&reader.parsed).with_context(here)?;
                }
                for (moments, label) in label_moments.iter_mut().zip(&reader.parsed.labels) {
                    if let &Value::Number(number) = label {
                        moments.add(number);
                    }
                }
                label_sum.add(&reader);
                let is_among = |rows: &Option<LatestRows>| {
                    rows.as_ref().is_some_and(|it| it.has(&reader.parsed))
                };
                let split = match &mut holdout {
                    _ if is_among(&outer_latest) => None,
                    None if is_among(&latest) => Some(Split::Eval),
                    None => Some(Split::Train),
                    Some((holdout, hasher)) => match hasher.hash(&reader)? {
                        hash if outer.as_mut().is_some_and(|outer| outer.takes(hash)) => None,
                        hash if holdout.takes(hash) => Some(Split::Eval),
                        _ => Some(Split::Train),
                    },
                };
                let is_trained_on = split == Some(Split::Train) || job.refit_epochs() > 0;
                written.add(&reader, is_trained_on);
                match split {
                    None => unused_rows.push(row),
                    Some(Split::Eval) => {
                        held_out.add(&reader.record, row);
                        held_out_rows.push(row);
                    }
                    Some(Split::Train) => blocks.add(&reader.record, row),
                }
                if is_trained_on {
                    stats.add_features(&reader).with_context(here)?;
                }
                stats.add_class(data, &reader).with_context(here)?;
                tails += tail_bytes(&reader.parsed) as u64;
            }
            RowStatus::Bad(problem) => {
                bad_rows.skip(&problem)?;
                first_bad_row.get_or_insert(problem);
            }
            RowStatus::Empty => {}
            RowStatus::End => break,
        }
    }
    label_sum.check(&reader)?;
    if file.images.is_none() {
        let size = file_size(&file.path)
            .with_context(|| format!("cannot read {}", file.path.display()))?;
        check_size(&file.path, size, name.size)?;
    }
    let checks = reader.checks.take().unwrap_or_default();
    let column =
        |((_, moments, distinct), (_, written)): ((_, _, DistinctValues), _)| ColumnStats {
            moments,
            values: distinct.sorted(),
            first_size: None,
            written,
        };
    let named = |(class, rows): (Box<[u8]>, u64)| (String::from_utf8_lossy(&class).into(), rows);
    let class_rows = stats.class_rows.into_iter();
    let has_scans = checks.depths.iter().any(|(depth, _)| !depth.is_photo());
    let depths = job
        .image_feature()
        .filter(|feature| !feature.rounds_to_8_bits())
        .map(|_| checks.depths);
    Ok(FileSurvey {
        class_rows: Vec::from_iter(class_rows.map(|rows| rows.into_iter().map(named).collect())),
        file: SurveyedFile {
            name: name.clone(),
            fingerprint,
            encoding: reader.encoding.get().copied(),
            has_commas_for_both: reader.is_between_commas
                && data.decimal == Some(DecimalMark::Comma),
            blocks,
            held_out: (holdout.is_some() || latest.is_some()).then_some(held_out),
            held_out_rows: held_out_rows.finish(),
            unused_rows: unused_rows.finish(),
            bad_rows: bad_rows.count,
            tail_bytes: tails,
            image_hashes: checks.hashes,
            has_scans,
            depths: depths.unwrap_or_default(),
        },
        label_moments,
        first_bad_row,
        image_shape: reader.image_shape().to_vec(),
        columns: stats
            .columns
            .into_iter()
            .zip(written.columns)
            .map(column)
            .collect(),
        classes: stats.classes.into_iter().map(|(_, found)| found).collect(),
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
