//! Reads files that the survey never saw, from start to end, for `eval` and `predict`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::batch::Batch;
use super::encode::Encoder;
use super::parse::Labels;
use super::reader::{BadRows, Row, RowReader};
use super::survey::Survey;
use super::{data_of, files};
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
    let found = files::find(job, path)?;
    ensure!(
        !found.is_empty(),
        "{}; check the path",
        files::nothing_at(path)
    );
    let mut stream = Stream {
        job: job.clone(),
        classes: survey.known_classes().map(<[String]>::to_vec),
        image_shape: survey.image_shape.clone(),
        encoder: Encoder::new(job, survey)?,
        labels,
        batch_size,
        waiting: found.into_iter().rev().map(|file| file.path).collect(),
        reader: None,
        bad_rows,
        empty_rows: 0,
        encoded: Vec::new(),
    };
    stream.open_next()?;
    Ok(stream)
}

pub struct Stream {
    job: Job,
    classes: Option<Vec<String>>,
    image_shape: Vec<usize>,
    encoder: Encoder,
    labels: bool,
    batch_size: usize,
    /// The next file is the last.
    waiting: Vec<PathBuf>,
    reader: Option<RowReader>,
    bad_rows: BadRows,
    empty_rows: u64,
    encoded: Vec<u8>,
}

impl Stream {
    fn open_next(&mut self) -> Result<()> {
        self.reader = None;
        let Some(path) = self.waiting.pop() else {
            if self.bad_rows.count > 0 {
                tracing::warn!("bad rows skipped: {}", self.bad_rows.count);
            }
            return Ok(());
        };
        let labels = if self.labels {
            Labels::Read(self.classes.as_deref())
        } else {
            Labels::Ignored
        };
        let reader = RowReader::open(&self.job, &path, labels)?;
        ensure!(
            reader.image_shape() == self.image_shape,
            "{} has images of shape {:?}, but the model takes {:?}; resize them",
            path.display(),
            reader.image_shape(),
            self.image_shape
        );
        self.reader = Some(reader);
        Ok(())
    }

    fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.encoded.clear();
        while self.encoded.len() < self.batch_size * self.encoder.row_bytes
            && let Some(reader) = &mut self.reader
        {
            match reader.next_row()? {
                Row::Good => {
                    self.encoder
                        .encode(&reader.values, &reader.record.bytes, &mut self.encoded)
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
        let rows: Vec<&[u8]> = self.encoded.chunks_exact(self.encoder.row_bytes).collect();
        let mut batch = self.encoder.batch(&rows);
        if !self.labels {
            batch.labels.clear();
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
