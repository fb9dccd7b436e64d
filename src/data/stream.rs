//! Reads files that the survey never saw, from start to end, for `eval` and `predict`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::batch::Batch;
use super::dataset::ReadBudget;
use super::encode::Encoder;
use super::format::{BadRows, ColumnFinder, Labels, RowReader, RowStatus, printable, show};
use super::source::{DataFile, data_of, find_data_files, nothing_at};
use super::survey::Survey;
use crate::job::Job;

/// What the rows are read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// With their labels. `data.max_bad_rows` applies, and rows without any value are passed over.
    Score,
    /// Every row keeps its place in [`Stream::take_rows`], also an empty or a bad one.
    Predict { max_bad_rows: u64 },
}

/// A row of the input to `predict`.
#[derive(Debug)]
pub struct InputRow {
    /// The text of the kept columns.
    pub kept: Vec<String>,
    /// Only then is it in the batch.
    pub is_good: bool,
}

/// Batches of a file, a folder or a glob, in order. It ends after its first error.
pub fn stream(
    job: &Job,
    survey: &Survey,
    path: &Path,
    purpose: Purpose,
    batch_size: usize,
) -> Result<Stream> {
    let labels = purpose == Purpose::Score;
    let job = &job.taking_every_image_format();
    let bad_rows = BadRows::allowing(data_of(job)?.max_bad_rows);
    let mut found = find_data_files(job, path, labels)?;
    ensure!(!found.is_empty(), "{}; check the path", nothing_at(path));
    found.iter_mut().for_each(|file| survey.recognise(file));
    let mut stream = Stream {
        job: job.clone(),
        classes: survey.classes.clone(),
        image_shape: survey.image_shape.clone(),
        encoder: Encoder::new(job, survey)?,
        purpose,
        batch_size,
        is_of_images: found[0].images.is_some(),
        waiting: found.into_iter().rev().collect(),
        reader: None,
        bad_rows,
        unanswered: 0,
        empty_rows: 0,
        encoded: Vec::new(),
        kept_columns: Vec::new(),
        kept_fields: Vec::new(),
        rows: Vec::new(),
        unseen: BTreeMap::new(),
    };
    if let Some(image_cache) = stream.encoder.image_cache().filter(|_| labels) {
        image_cache.set_capacity(ReadBudget::from_environment()?.cache);
    }
    stream.open_next()?;
    Ok(stream)
}

pub struct Stream {
    job: Job,
    classes: Vec<Vec<String>>,
    image_shape: Vec<usize>,
    encoder: Encoder,
    purpose: Purpose,
    batch_size: usize,
    /// The next file is the last.
    waiting: Vec<DataFile>,
    /// Its rows are the images of a folder, each named in [`super::PATH_COLUMN`].
    pub is_of_images: bool,
    reader: Option<RowReader>,
    bad_rows: BadRows,
    /// The bad rows that `predict` went past.
    unanswered: u64,
    empty_rows: u64,
    encoded: Vec<u8>,
    kept_columns: Vec<String>,
    /// Where the open file has them.
    kept_fields: Vec<usize>,
    rows: Vec<InputRow>,
    /// By feature: how many values its vocabulary lacked, and the first.
    unseen: BTreeMap<usize, (u64, String)>,
}

impl Stream {
    /// Collects these columns' text for [`Self::take_rows`].
    pub fn keep(&mut self, columns: &[String]) -> Result<()> {
        self.kept_columns = columns.to_vec();
        let Some(reader) = &mut self.reader else {
            return Ok(());
        };
        let mut finder = ColumnFinder::new(&reader.columns);
        self.kept_fields = columns
            .iter()
            .map(|name| finder.field(name, "--keep"))
            .collect();
        finder
            .finish()
            .with_context(|| reader.path.display().to_string())?;
        reader.also_read(&self.kept_fields);
        Ok(())
    }

    /// For [`Purpose::Predict`]: the rows behind the latest batch.
    pub fn take_rows(&mut self) -> Vec<InputRow> {
        std::mem::take(&mut self.rows)
    }

    fn open_next(&mut self) -> Result<()> {
        self.reader = None;
        let Some(file) = self.waiting.pop() else {
            if self.bad_rows.count > 0 {
                tracing::warn!("bad rows skipped: {}", self.bad_rows.count);
            }
            if self.empty_rows > 0 {
                let count = self.empty_rows;
                tracing::warn!(
                    "{count} row(s) without any value keep their place, and are predicted from missing values"
                );
            }
            if self.unanswered > 0 {
                tracing::warn!("bad rows with an empty prediction: {}", self.unanswered);
            }
            for (&feature, (count, first)) in &self.unseen {
                let name = &self.job.features[feature].name;
                tracing::warn!("{name}: {count} value(s) that training never saw, such as {first}");
            }
            return Ok(());
        };
        let labels = match self.purpose {
            Purpose::Score => Labels::Read(&self.classes),
            Purpose::Predict { .. } => Labels::Ignored,
        };
        // Where the first broken image ends the stream, none need be decoded twice.
        let may_go_on = self.purpose != Purpose::Predict { max_bad_rows: 0 };
        let image_cache = self.encoder.image_cache().filter(|_| may_go_on);
        let mut reader = RowReader::open_checked(&self.job, &file, labels, image_cache)?;
        if self.purpose != Purpose::Score {
            reader.keep_empty_rows();
        }
        ensure!(
            reader.image_shape() == self.image_shape,
            "{} has images of shape {:?}, but the model takes {:?}; resize them",
            file.path.display(),
            reader.image_shape(),
            self.image_shape
        );
        self.reader = Some(reader);
        self.keep(&self.kept_columns.clone())
    }

    fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.encoded.clear();
        let mut count = 0;
        while count < self.batch_size
            && let Some(reader) = &mut self.reader
        {
            let is_good = match (reader.next_row()?, self.purpose) {
                (RowStatus::Good, _) => {
                    let record = &reader.record;
                    self.empty_rows += u64::from(record.is_empty());
                    self.encoder
                        .encode(&reader.parsed, &record.bytes, &mut self.encoded);
                    for (feature, text) in self.encoder.unseen(&reader.parsed, &record.bytes) {
                        self.unseen
                            .entry(feature)
                            .or_insert_with(|| (0, show(text)))
                            .0 += 1;
                    }
                    true
                }
                (RowStatus::Bad(problem), Purpose::Predict { max_bad_rows }) => {
                    self.unanswered += 1;
                    ensure!(
                        self.unanswered <= max_bad_rows,
                        "{problem}. Fix the row, or give such rows an empty prediction with a --max_bad_rows above {max_bad_rows}"
                    );
                    if self.unanswered <= BadRows::MAX_WARNINGS {
                        tracing::warn!("no prediction for a bad row: {problem}");
                    }
                    false
                }
                (RowStatus::Bad(problem), Purpose::Score) => {
                    self.bad_rows.skip(&problem)?;
                    continue;
                }
                (RowStatus::Empty, _) => continue,
                (RowStatus::End, _) => {
                    self.open_next()?;
                    continue;
                }
            };
            count += 1;
            if self.purpose != Purpose::Score {
                let record = &reader.record;
                // A bad row may be too short.
                let text = |&field: &usize| match field < record.fields.len() {
                    true => printable(record.text_with_zone(field).as_bytes()),
                    false => String::new(),
                };
                let kept = self.kept_fields.iter().map(text).collect();
                self.rows.push(InputRow { kept, is_good });
            }
        }
        let rows: Vec<&[u8]> = self.encoder.rows(&self.encoded).collect();
        let batch = match self.purpose {
            Purpose::Score => self.encoder.batch(&rows, None)?,
            Purpose::Predict { .. } => self.encoder.batch_to_predict(&rows, None)?,
        };
        Ok((count > 0).then_some(batch))
    }
}

impl Iterator for Stream {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        self.next_batch()
            .inspect_err(|_| self.reader = None)
            .transpose()
    }
}
