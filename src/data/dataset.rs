//! A job's files on this machine, checked against the survey and readable block by block.

use std::borrow::Cow;

use std::ops::Range;

use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};

use super::batch::{Batch, Span};
use super::blocks::Blocks;
use super::encode::Encoder;
use super::files::{self, Found, Split};
use super::fingerprint::FULL_HASH_BYTES;
use super::gallery::Verdicts;
use super::holdout::Holdout;
use super::parse::Labels;
use super::reader::{Entrance, Row, RowReader};
use super::scan::CHANGED_ADVICE;
use super::scratch::Scratch;
use super::survey::Survey;
use crate::job::Job;
use crate::kernels::mix;

/// Keeps the draws of augmentation apart from the job's other uses of its seed.
const AUGMENT: u64 = u64::from_le_bytes(*b"augments");
const CACHE_VARIABLE: &str = "GRADWELL_CACHE_MB";
const SCRATCH_VARIABLE: &str = "GRADWELL_SCRATCH_MB";
const DEFAULT_CACHE_MB: u64 = 256;
const DEFAULT_SCRATCH_MB: u64 = 64 << 10;

/// What one process may spend on its data, in bytes. No result depends on it.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    /// Memory for encoded rows, and then for decoded pictures.
    pub cache: u64,
    /// Disk for the encoded rows of files that cannot be entered in the middle.
    pub scratch: u64,
    /// Files hashed in full.
    pub hash: u64,
}

impl Budget {
    pub fn from_environment() -> Result<Self> {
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
    /// Encoded, in memory, block by block.
    Cached(Vec<Box<[u8]>>),
    /// Encoded, each block in a range of the scratch file.
    Scratch(Vec<Range<u64>>),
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
    seed: u64,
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
            seed: mix(job.seed, AUGMENT),
            encoder: Encoder::new(job, survey)?,
            splits: Default::default(),
            scratch: Scratch::default(),
        };
        let row_bytes = survey.row_bytes(job) as u64;
        for &split in splits {
            // A part of a large split would save little, so it is all or nothing.
            let left = budget.cache.checked_sub(survey.rows(split) * row_bytes);
            budget.cache = left.unwrap_or(budget.cache);
            let mut first_block = 0;
            for (file, found) in survey.files.iter().zip(&paths) {
                let path = &found.path;
                let Some(blocks) = file.blocks_of(split) else {
                    continue;
                };
                let mut reader = RowReader::open(job, found, Labels::Read(&survey.classes))?;
                reader.verdicts = Some(Verdicts {
                    hashes: file.pictures.clone(),
                    ..Verdicts::default()
                });
                ensure!(reader.image_shape() == survey.image_shape, changed(path));
                let share = Share {
                    split,
                    holdout: Holdout::of(job, &file.name),
                    blocks: blocks.clone(),
                };
                let rows = match &reader.entrance {
                    _ if left.is_some() => dataset.cache(reader, &share)?,
                    Some(entrance) if entrance.is_quick() => Rows::InPlace(entrance.clone()),
                    Some(entrance)
                        if dataset.scratch.len + blocks.rows * row_bytes > budget.scratch =>
                    {
                        static WARNING: Once = Once::new();
                        WARNING.call_once(|| tracing::warn!("{SCRATCH_VARIABLE} has no room to unpack {}, so it is read in place, which is much slower", path.display()));
                        Rows::InPlace(entrance.clone())
                    }
                    _ => dataset.spill(reader, &share, row_bytes, budget.scratch)?,
                };
                dataset.splits[split as usize].push(OpenFile {
                    first_block,
                    share,
                    rows,
                });
                first_block += blocks.len();
            }
        }
        if let Some(gallery) = dataset.encoder.gallery() {
            gallery.allow_cache(budget.cache);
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
        self.cut(split, spans, order, batch_size, |_| None)
    }

    /// Like [`Self::batches`], but with pictures augmented. `number` names the batch at each position.
    pub fn training_batches(
        &self,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
        number: impl Fn(u64) -> u64,
    ) -> Result<Vec<Batch>> {
        self.cut(Split::Train, spans, order, batch_size, |position| {
            Some(mix(self.seed, number(position)))
        })
    }

    fn cut(
        &self,
        split: Split,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
        seed: impl Fn(u64) -> Option<u64>,
    ) -> Result<Vec<Batch>> {
        let pieces = spans.iter().map(|span| self.read(split, span));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let rows = pieces.iter().zip(spans).flat_map(|(block, span)| {
            self.encoder
                .rows(block)
                .skip(span.rows.start as usize)
                .take(span.rows.len())
        });
        let rows: Vec<&[u8]> = rows.collect();
        let chosen = order
            .iter()
            .map(|&position| rows.get(position as usize).copied());
        let chosen: Option<Vec<&[u8]>> = chosen.collect();
        let chosen = chosen.context("a task asks for a row beyond its spans")?;
        chosen
            .chunks(batch_size)
            .zip(0..)
            .map(|(rows, position)| self.encoder.batch(rows, seed(position)))
            .collect()
    }

    /// The encoded rows of the span's whole block.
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
        let blocks = &file.share.blocks;
        match &file.rows {
            Rows::Cached(blocks) => Ok(blocks[block][..].into()),
            Rows::Scratch(ranges) => Ok(self.scratch.read(ranges[block].clone())?.into()),
            Rows::InPlace(entrance) => {
                let mut reader = RowReader::enter(entrance, blocks.place(block))?;
                reader.good_rows = blocks.earlier_rows(block);
                Ok(self.encode_block(&mut reader, &file.share, block)?.into())
            }
        }
    }

    fn cache(&self, mut reader: RowReader, share: &Share) -> Result<Rows> {
        let encode = |block| Ok(self.encode_block(&mut reader, share, block)?.into());
        (0..share.blocks.len())
            .map(encode)
            .collect::<Result<_>>()
            .map(Rows::Cached)
    }

    fn spill(
        &mut self,
        mut reader: RowReader,
        share: &Share,
        row_bytes: u64,
        limit: u64,
    ) -> Result<Rows> {
        let needed = self.scratch.len + share.blocks.rows * row_bytes;
        ensure!(
            needed <= limit,
            "unpacking {} would bring the scratch file to {} MiB, and {SCRATCH_VARIABLE} allows {}; raise it, or use Parquet or uncompressed files, which can do without",
            reader.path.display(),
            needed.div_ceil(1 << 20),
            limit >> 20
        );
        let encode = |block| {
            let bytes = self.encode_block(&mut reader, share, block)?;
            self.scratch.append(&bytes)
        };
        (0..share.blocks.len())
            .map(encode)
            .collect::<Result<_>>()
            .map(Rows::Scratch)
    }

    /// Checks and encodes the block that `reader` is at.
    fn encode_block(&self, reader: &mut RowReader, share: &Share, block: usize) -> Result<Vec<u8>> {
        let (blocks, mut out) = (&share.blocks, Vec::new());
        let (first_row, rows) = (blocks.first_row(block), blocks.rows_in(block));
        let (mut row, mut checksum) = (0, 0u32);
        while row < rows {
            match reader.next_row()? {
                Row::Good if share.has(reader.good_rows - 1) => {}
                Row::Good | Row::Bad(_) | Row::Empty => continue,
                Row::End => break,
            }
            checksum = checksum.wrapping_add(reader.record.checksum(first_row + u64::from(row)));
            self.encoder
                .encode(&reader.parsed, &reader.record.bytes, &mut out);
            if row == 0 {
                out.reserve_exact(self.encoder.fixed_bytes * (rows as usize - 1));
            }
            row += 1;
        }
        if (row, checksum) != (rows, blocks.checksum(block)) {
            let what = if reader.image_shape().is_empty() {
                "it"
            } else {
                "it or its labels file"
            };
            bail!(
                "{}: {what} has changed since the job first saw it, in {}; {CHANGED_ADVICE}",
                reader.path.display(),
                blocks.describe(block)
            );
        }
        Ok(out)
    }
}

/// This machine's copies of the survey's files, in its order.
fn verified_paths(
    job: &Job,
    survey: &Survey,
    root: &Path,
    mut hash_budget: u64,
) -> Result<Vec<Found>> {
    let (names, paths): (Vec<_>, Vec<_>) = files::find_all(job, root)?.into_iter().unzip();
    survey.check_files(&names)?;
    for (file, found) in survey.files.iter().zip(&paths) {
        ensure!(
            file.blocks.is_consistent() && file.held_out.iter().all(Blocks::is_consistent),
            "the stored survey of {} is damaged; use another model_dir",
            file.name.name
        );
        ensure!(
            file.fingerprint.matches(found, &mut hash_budget)?,
            changed(&found.path)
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
