//! A job's files on this machine, checked against the survey and readable block by block.

use std::borrow::Cow;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::batch::{Batch, Span};
use super::blocks::Blocks;
use super::encode::Encoder;
use super::files::{self, Split};
use super::fingerprint::FULL_HASH_BYTES;
use super::holdout::Holdout;
use super::parse::Labels;
use super::reader::{Entrance, Row, RowReader};
use super::scan::CHANGED_ADVICE;
use super::survey::Survey;
use crate::job::Job;

const CACHE_VARIABLE: &str = "GRADWELL_CACHE_MB";
const SCRATCH_VARIABLE: &str = "GRADWELL_SCRATCH_MB";
const DEFAULT_CACHE_MB: u64 = 256;
const DEFAULT_SCRATCH_MB: u64 = 64 << 10;

/// What one process may spend on its data, in bytes. No result depends on it.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// Memory for encoded rows.
    pub cache: u64,
    /// Disk for the encoded rows of files that cannot be entered in the middle.
    pub scratch: u64,
    /// Files hashed in full.
    pub hash: u64,
}

impl Budget {
    fn from_environment() -> Result<Self> {
        let bytes = |variable, default| -> Result<u64> {
            let megabytes = match std::env::var(variable) {
                Ok(text) => text.parse().ok().with_context(|| {
                    format!("{variable} is {text:?}; use a whole number of MiB, such as {default}")
                })?,
                Err(_) => default,
            };
            Ok(u64::saturating_mul(megabytes, 1 << 20))
        };
        Ok(Self {
            cache: bytes(CACHE_VARIABLE, DEFAULT_CACHE_MB)?,
            scratch: bytes(SCRATCH_VARIABLE, DEFAULT_SCRATCH_MB)?,
            hash: FULL_HASH_BYTES,
        })
    }
}

/// Where a file's rows are kept.
enum Rows {
    /// Encoded, in memory.
    Cached(Vec<u8>),
    /// Encoded, from this offset of the scratch file.
    Scratch(u64),
    /// In the file, to be parsed at every read.
    InPlace(Entrance),
}

struct OpenFile {
    /// The number of its first block within the split.
    first_block: usize,
    share: Share,
    rows: Rows,
}

/// The rows that one file gives to one split.
struct Share {
    split: Split,
    holdout: Option<Holdout>,
    blocks: Blocks,
}

impl Share {
    fn has(&self, row: u64) -> bool {
        self.holdout
            .is_none_or(|holdout| holdout.split_of(row) == self.split)
    }
}

pub struct Dataset {
    encoder: Encoder,
    splits: [Vec<OpenFile>; 2],
    scratch: Scratch,
}

impl Dataset {
    /// Checks the files against the survey, and encodes those that fit the cache or are packed.
    pub fn open(job: &Job, survey: &Survey, root: &Path) -> Result<Dataset> {
        Self::open_within(job, survey, root, Budget::from_environment()?)
    }

    /// Has only [`Split::Eval`], so it needs the training files only if that is held out of them.
    pub fn open_for_eval(job: &Job, survey: &Survey, root: &Path) -> Result<Dataset> {
        let (mut job, mut survey) = (job.clone(), survey.clone());
        if let Some(data) = job
            .data
            .as_mut()
            .filter(|data| data.held_out_share().is_none())
        {
            data.train.clear();
            survey.files.retain(|file| file.name.split == Split::Eval);
        }
        let budget = Budget::from_environment()?;
        Self::open_splits(&job, &survey, root, budget, &[Split::Eval])
    }

    pub(super) fn open_within(
        job: &Job,
        survey: &Survey,
        root: &Path,
        budget: Budget,
    ) -> Result<Dataset> {
        Self::open_splits(job, survey, root, budget, &Split::ALL)
    }

    fn open_splits(
        job: &Job,
        survey: &Survey,
        root: &Path,
        mut budget: Budget,
        splits: &[Split],
    ) -> Result<Dataset> {
        let paths = verified_paths(job, survey, root, budget.hash)?;
        let mut dataset = Dataset {
            encoder: Encoder::new(job, survey)?,
            splits: Default::default(),
            scratch: Scratch::default(),
        };
        let row_bytes = dataset.encoder.row_bytes as u64;
        for &split in splits {
            // A part of a large split would save little, so it is all or nothing.
            let left = budget.cache.checked_sub(survey.rows(split) * row_bytes);
            budget.cache = left.unwrap_or(budget.cache);
            let mut first_block = 0;
            for (file, path) in survey.files.iter().zip(&paths) {
                let Some(blocks) = file.blocks_of(split) else {
                    continue;
                };
                let reader = RowReader::open(job, path, Labels::Read(survey.known_classes()))?;
                ensure!(reader.image_shape() == survey.image_shape, changed(path));
                let share = Share {
                    split,
                    holdout: Holdout::of(job, &file.name),
                    blocks: blocks.clone(),
                };
                let rows = match &reader.entrance {
                    _ if left.is_some() => dataset.cache(reader, &share)?,
                    Some(entrance) => Rows::InPlace(entrance.clone()),
                    None => dataset.spill(reader, &share, budget.scratch)?,
                };
                dataset.splits[split as usize].push(OpenFile {
                    first_block,
                    share,
                    rows,
                });
                first_block += blocks.len();
            }
        }
        Ok(dataset)
    }

    /// Joins the spans' rows, takes those at the positions `order`, and cuts them into batches.
    pub fn batches(
        &self,
        split: Split,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
    ) -> Result<Vec<Batch>> {
        let pieces = spans.iter().map(|span| self.read(split, span));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let rows = pieces
            .iter()
            .flat_map(|piece| piece.chunks_exact(self.encoder.row_bytes));
        let rows: Vec<&[u8]> = rows.collect();
        let chosen = order
            .iter()
            .map(|&position| rows.get(position as usize).copied());
        let chosen: Option<Vec<&[u8]>> = chosen.collect();
        let chosen = chosen.context("a task asks for a row beyond its spans")?;
        let batches = chosen
            .chunks(batch_size)
            .map(|rows| self.encoder.batch(rows));
        Ok(batches.collect())
    }

    fn read(&self, split: Split, span: &Span) -> Result<Cow<'_, [u8]>> {
        let files = &self.splits[split as usize];
        let earlier = &files[..files.partition_point(|file| file.first_block <= span.block)];
        let found = earlier
            .last()
            .map(|file| (file, span.block - file.first_block));
        let (file, block) = found
            .filter(|(file, block)| *block < file.share.blocks.len())
            .filter(|(file, block)| span.rows.end <= file.share.blocks.rows_in(*block))
            .with_context(|| format!("{split} has no {span:?}"))?;
        let (blocks, row_bytes) = (&file.share.blocks, self.encoder.row_bytes);
        let len = span.rows.len() * row_bytes;
        let start = (blocks.first_row(block) + u64::from(span.rows.start)) * row_bytes as u64;
        match &file.rows {
            Rows::Cached(bytes) => Ok(bytes[start as usize..][..len].into()),
            Rows::Scratch(offset) => Ok(self.scratch.read(offset + start, len)?.into()),
            Rows::InPlace(entrance) => {
                let mut reader = RowReader::enter(entrance, blocks.place(block))?;
                reader.good_rows = blocks.earlier_rows(block);
                let mut bytes = Vec::with_capacity(len);
                self.encode_span(
                    &mut reader,
                    &file.share,
                    &Span {
                        block,
                        ..span.clone()
                    },
                    &mut bytes,
                )?;
                Ok(bytes.into())
            }
        }
    }

    fn cache(&self, mut reader: RowReader, share: &Share) -> Result<Rows> {
        let blocks = &share.blocks;
        let mut bytes = Vec::with_capacity(blocks.rows as usize * self.encoder.row_bytes);
        for span in whole_blocks(blocks) {
            self.encode_span(&mut reader, share, &span, &mut bytes)?;
        }
        Ok(Rows::Cached(bytes))
    }

    fn spill(&mut self, mut reader: RowReader, share: &Share, limit: u64) -> Result<Rows> {
        let (blocks, start) = (&share.blocks, self.scratch.len);
        let needed = start + blocks.rows * self.encoder.row_bytes as u64;
        ensure!(
            needed <= limit,
            "unpacking {} would bring the scratch file to {} MiB, and {SCRATCH_VARIABLE} allows {}; raise it, or use plain UTF-8 files, which need no scratch",
            reader.path.display(),
            needed.div_ceil(1 << 20),
            limit >> 20
        );
        let mut bytes = Vec::new();
        for span in whole_blocks(blocks) {
            bytes.clear();
            self.encode_span(&mut reader, share, &span, &mut bytes)?;
            self.scratch.append(&bytes)?;
        }
        Ok(Rows::Scratch(start))
    }

    /// Reads the whole block that `reader` is at, to check it, and encodes the span's rows.
    /// The span counts the blocks of this one file.
    fn encode_span(
        &self,
        reader: &mut RowReader,
        share: &Share,
        span: &Span,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let blocks = &share.blocks;
        let (first_row, rows) = (blocks.first_row(span.block), blocks.rows_in(span.block));
        let (mut row, mut checksum) = (0, 0u32);
        while row < rows {
            match reader.next_row()? {
                Row::Good if share.has(reader.good_rows - 1) => {}
                Row::Good | Row::Bad(_) | Row::Empty => continue,
                Row::End => break,
            }
            checksum = checksum.wrapping_add(reader.record.checksum(first_row + u64::from(row)));
            if span.rows.contains(&row) {
                self.encoder
                    .encode(&reader.values, &reader.record.bytes, out);
            }
            row += 1;
        }
        if (row, checksum) != (rows, blocks.checksum(span.block)) {
            let what = if reader.image_shape().is_empty() {
                "it"
            } else {
                "it or its labels file"
            };
            bail!(
                "{}: {what} has changed since the job first saw it, in {}; {CHANGED_ADVICE}",
                reader.path.display(),
                blocks.describe(span.block)
            );
        }
        Ok(())
    }
}

fn whole_blocks(blocks: &Blocks) -> impl Iterator<Item = Span> {
    (0..blocks.len()).map(|block| Span {
        block,
        rows: 0..blocks.rows_in(block),
    })
}

/// This machine's copies of the survey's files, in its order.
fn verified_paths(
    job: &Job,
    survey: &Survey,
    root: &Path,
    mut hash_budget: u64,
) -> Result<Vec<PathBuf>> {
    let (names, paths): (Vec<_>, Vec<_>) = files::find_all(job, root)?.into_iter().unzip();
    survey.check_files(&names)?;
    for (file, path) in survey.files.iter().zip(&paths) {
        ensure!(
            file.blocks.is_consistent() && file.held_out.iter().all(Blocks::is_consistent),
            "the stored survey of {} is damaged; use another model_dir",
            file.name.name
        );
        ensure!(
            file.fingerprint
                .matches(path, file.name.size, &mut hash_budget)?,
            changed(path)
        );
    }
    Ok(paths)
}

fn changed(path: &Path) -> String {
    format!(
        "{} differs in content from the file that the job first saw; {CHANGED_ADVICE}",
        path.display()
    )
}

/// One file without a name, so that the system frees it however the process ends.
#[derive(Default)]
struct Scratch {
    file: Option<File>,
    len: u64,
}

impl Scratch {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile().with_context(Self::trouble)?),
        };
        file.write_all(bytes).with_context(Self::trouble)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        let file = self.file.as_ref().with_context(Self::trouble)?;
        file.read_exact_at(&mut bytes, offset)
            .with_context(Self::trouble)?;
        Ok(bytes)
    }

    fn trouble() -> String {
        format!(
            "cannot keep unpacked data in {}; point TMPDIR at a disk with room",
            std::env::temp_dir().display()
        )
    }
}
