//! Reads files that the survey never saw, from start to end, for `eval` and `predict`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::batch::Batch;
use super::data_of;
use super::dataset::Budget;
use super::encode::Encoder;
use super::files::{self, Found};
use super::finder::{ColumnFinder, printable, show};
use super::parse::Labels;
use super::reader::{BadRows, Row, RowReader};
use super::survey::Survey;
use crate::job::Job;

/// Batches of a file, a folder or a glob, in order. It ends after its first error.
///
/// With `labels`, `data.max_bad_rows` applies. Without, any bad row is an error, since the
/// predictions after it would no longer line up with their rows.
pub fn stream(
    job: &Job,
    survey: &Survey,
    path: &Path,
    labels: bool,
    batch_size: usize,
) -> Result<Stream> {
    let bad_rows = BadRows::allowing(data_of(job)?.max_bad_rows);
    let found = files::find_for(job, path, labels)?;
    ensure!(
        !found.is_empty(),
        "{}; check the path",
        files::nothing_at(path)
    );
    let mut stream = Stream {
        job: job.clone(),
        classes: survey.classes.clone(),
        image_shape: survey.image_shape.clone(),
        encoder: Encoder::new(job, survey)?,
        labels,
        batch_size,
        is_of_pictures: found[0].pictures.is_some(),
        waiting: found.into_iter().rev().collect(),
        reader: None,
        bad_rows,
        empty_rows: 0,
        encoded: Vec::new(),
        kept_columns: Vec::new(),
        kept_fields: Vec::new(),
        kept: Vec::new(),
        unseen: BTreeMap::new(),
    };
    if let Some(gallery) = stream.encoder.gallery().filter(|_| labels) {
        gallery.allow_cache(Budget::from_environment()?.cache);
    }
    stream.open_next()?;
    Ok(stream)
}

pub struct Stream {
    job: Job,
    classes: Vec<Vec<String>>,
    image_shape: Vec<usize>,
    encoder: Encoder,
    labels: bool,
    batch_size: usize,
    /// The next file is the last.
    waiting: Vec<Found>,
    /// Its rows are the pictures of a folder, each named in [`super::PATH_COLUMN`].
    pub is_of_pictures: bool,
    reader: Option<RowReader>,
    bad_rows: BadRows,
    empty_rows: u64,
    encoded: Vec<u8>,
    kept_columns: Vec<String>,
    /// Where the open file has them.
    kept_fields: Vec<usize>,
    kept: Vec<Vec<String>>,
    /// By feature: how many values its vocabulary lacked, and the first.
    unseen: BTreeMap<usize, (u64, String)>,
}

impl Stream {
    /// Collects these columns' text for [`Self::take_kept`].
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

    /// The kept cells of each row of the latest batch. Empty if no column is kept.
    pub fn take_kept(&mut self) -> Vec<Vec<String>> {
        std::mem::take(&mut self.kept)
    }

    fn open_next(&mut self) -> Result<()> {
        self.reader = None;
        let Some(file) = self.waiting.pop() else {
            if self.bad_rows.count > 0 {
                tracing::warn!("bad rows skipped: {}", self.bad_rows.count);
            }
            for (&feature, (count, first)) in &self.unseen {
                let name = &self.job.features[feature].name;
                tracing::warn!("{name}: {count} value(s) that training never saw, such as {first}");
            }
            return Ok(());
        };
        let labels = if self.labels {
            Labels::Read(&self.classes)
        } else {
            Labels::Ignored
        };
        let reader = RowReader::open_judged(
            &self.job,
            &file,
            labels,
            self.encoder.gallery().filter(|_| self.labels),
        )?;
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
            match reader.next_row()? {
                Row::Good => {
                    let record = &reader.record;
                    self.encoder
                        .encode(&reader.parsed, &record.bytes, &mut self.encoded);
                    count += 1;
                    for (feature, text) in self.encoder.unseen(&reader.parsed, &record.bytes) {
                        self.unseen
                            .entry(feature)
                            .or_insert_with(|| (0, show(text)))
                            .0 += 1;
                    }
                    if !self.kept_fields.is_empty() {
                        let text = |&field| printable(record.field(field));
                        self.kept.push(self.kept_fields.iter().map(text).collect());
                    }
                }
                Row::Bad(problem) if self.labels => self.bad_rows.skip(&problem)?,
                Row::Bad(problem) => bail!("{problem}. Fix or remove the row; predict skips none"),
                Row::Empty => {
                    self.empty_rows += 1;
                    if self.empty_rows == 1 && !self.labels {
                        tracing::warn!(
                            "{}: rows without any value get no prediction",
                            reader.position()
                        );
                    }
                }
                Row::End => self.open_next()?,
            }
        }
        let rows: Vec<&[u8]> = self.encoder.rows(&self.encoded).collect();
        let mut batch = self.encoder.batch(&rows, None)?;
        if !self.labels {
            batch.labels.clear();
            batch.extra_labels.clear();
            batch.groups.clear();
        }
        Ok((batch.rows > 0).then_some(batch))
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
