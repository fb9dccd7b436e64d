//! A job's files on this machine, checked against the survey and readable block by block.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::batch::Batch;
use super::fetch::side_by_side;
use super::open_file::{Cursor, OpenFile, Reading, Room, SCRATCH_VARIABLE};
use super::source::{DataFile, FULL_HASH_BYTES, Split};
use super::spill::SpillFile;
use super::survey::{COMPARED_FILES, Survey, SurveyedFile, check_files, surveyed_files};
use crate::distributed::plan::Span;
use crate::job::{DataRoot, Job};
use crate::kernels::mix;

/// Keeps the draws of augmentation apart from the job's other uses of its seed.
const AUGMENT: u64 = u64::from_le_bytes(*b"augments");
const CACHE_VARIABLE: &str = "GRADWELL_CACHE_MB";
const DEFAULT_CACHE_MB: u64 = 256;
const DEFAULT_SCRATCH_MB: u64 = 64 << 10;
/// A new file is read once, so of a larger one a worker had better parse only its own blocks.
const NEW_FILE_CACHE_BYTES: u64 = 16 << 20;

/// What one process may spend on its data, in bytes. No result depends on it.
#[derive(Clone, Copy)]
pub(super) struct ReadBudget {
    /// Memory for encoded rows, and then for decoded images.
    pub cache: u64,
    /// Disk for the encoded rows of files that allow no seeking.
    pub scratch: u64,
    /// Files hashed in full.
    pub hash: u64,
}

impl ReadBudget {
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
        let eighth = (crate::cluster::memory_bytes() / 8) >> 20;
        Ok(Self {
            cache: bytes(CACHE_VARIABLE, DEFAULT_CACHE_MB.min(eighth))?,
            scratch: bytes(SCRATCH_VARIABLE, DEFAULT_SCRATCH_MB)?,
            hash: FULL_HASH_BYTES,
        })
    }
}

pub struct Dataset {
    seed: u64,
    reading: Arc<Reading>,
    splits: [Vec<OpenFile>; 2],
    spill: Arc<SpillFile>,
}

impl Dataset {
    /// Checks the files against the survey, and encodes a small data set. Of a large one, a
    /// worker reads only what its tasks draw on.
    pub fn open(job: &Job, survey: &Survey, root: impl Into<DataRoot>) -> Result<Dataset> {
        let budget = ReadBudget::from_environment()?;
        Self::open_splits(job, survey, root, budget, &Split::ALL)
    }

    /// Compares every file with the survey, and every block of a small data set.
    pub fn check(job: &Job, survey: &Survey, root: &DataRoot) -> Result<()> {
        match survey.is_large() {
            true => check_files(job, survey, root),
            false => Self::open(job, survey, root.clone()).map(drop),
        }
    }

    /// Has only [`Split::Eval`], so it needs the training files only if that is held out of them.
    pub fn open_for_eval(job: &Job, survey: &Survey, root: impl Into<DataRoot>) -> Result<Dataset> {
        // The training files say on which scale the images are.
        let reading = Reading::new(job, survey)?;
        let (mut job, mut survey) = (job.clone(), survey.clone());
        if !job.holds_out()
            && let Some(data) = &mut job.data
        {
            data.train.clear();
            survey.files.retain(|file| file.name.split == Split::Eval);
        }
        let budget = ReadBudget::from_environment()?;
        Self::open_with(reading, &job, &survey, root, budget, &[Split::Eval])
    }

    /// Has only the rows of a file that has arrived, and shares all else with `self`.
    pub fn of_new_file(
        &self,
        job: &Job,
        survey: &Survey,
        root: &DataRoot,
        file: SurveyedFile,
    ) -> Result<Dataset> {
        let mut copy = survey.locate_new_file(job, root, &file.name)?;
        copy.encoding = file.encoding;
        let mut budget = ReadBudget::from_environment()?;
        budget.cache = budget.cache.min(NEW_FILE_CACHE_BYTES);
        let mut dataset = Self::empty(job, self.reading.clone());
        dataset.add_split(job, survey, (&[file], &[copy]), Split::Train, &mut budget);
        dataset.splits[0].iter().try_for_each(OpenFile::load)?;
        Ok(dataset)
    }

    fn empty(job: &Job, reading: Arc<Reading>) -> Self {
        Self {
            seed: mix(job.seed, AUGMENT),
            reading,
            splits: Default::default(),
            spill: Arc::default(),
        }
    }

    pub(super) fn open_splits(
        job: &Job,
        survey: &Survey,
        root: impl Into<DataRoot>,
        budget: ReadBudget,
        splits: &[Split],
    ) -> Result<Dataset> {
        Self::open_with(
            Reading::new(job, survey)?,
            job,
            survey,
            root,
            budget,
            splits,
        )
    }

    fn open_with(
        reading: Reading,
        job: &Job,
        survey: &Survey,
        root: impl Into<DataRoot>,
        mut budget: ReadBudget,
        splits: &[Split],
    ) -> Result<Dataset> {
        let is_large = survey.is_large();
        let compared = if is_large { COMPARED_FILES } else { usize::MAX };
        let copies = surveyed_files(job, survey, &root.into(), budget.hash, compared)?;
        let mut dataset = Self::empty(job, Arc::new(reading));
        for &split in splits {
            dataset.add_split(job, survey, (&survey.files, &copies), split, &mut budget);
        }
        if !is_large {
            let (files, mut scratch) = (dataset.splits.iter().flatten(), 0);
            let (small, others): (Vec<_>, Vec<_>) =
                files.partition(|it| it.may_fetch_early(&mut scratch));
            side_by_side(&small, |file| file.load())?;
            others.into_iter().try_for_each(OpenFile::load)?;
        }
        if let Some(image_cache) = dataset.reading.encoder.image_cache() {
            image_cache.set_capacity(budget.cache);
        }
        Ok(dataset)
    }

    fn add_split(
        &mut self,
        job: &Job,
        survey: &Survey,
        (files, copies): (&[SurveyedFile], &[DataFile]),
        split: Split,
        budget: &mut ReadBudget,
    ) {
        let row_bytes = survey.row_bytes_in(job, files) as u64;
        let blocks = files.iter().filter_map(|file| file.blocks_of(split));
        let rows: u64 = blocks.map(|blocks| blocks.rows).sum();
        // A part of a large split would save little, so it is all or nothing.
        let left = budget.cache.checked_sub(rows * row_bytes);
        budget.cache = left.unwrap_or(budget.cache);
        let room = Room {
            // Rows may be added to a followed file, and are then passed over.
            is_checked_late: survey.is_large() && files.len() > COMPARED_FILES && !job.follows(),
            is_cached: left.is_some(),
            row_bytes,
            spill: self.spill.clone(),
            scratch_bytes: budget.scratch,
        };
        let mut first_block = 0;
        for file in files.iter().zip(copies) {
            if let Some(file) = OpenFile::new(&self.reading, &room, file, split, first_block) {
                first_block += file.blocks.len();
                self.splits[split as usize].push(file);
            }
        }
    }

    pub fn blocks_read(&self) -> u64 {
        self.reading.blocks.load(Relaxed)
    }

    /// Joins the spans' rows, takes those at the positions `order`, and cuts them into batches.
    pub fn batches(
        &self,
        split: Split,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
    ) -> Result<Vec<Batch>> {
        self.make_batches(split, spans, order, batch_size, |_| None)
    }

    /// Like [`Self::batches`], but with images augmented. `number` names the batch at each position.
    pub fn training_batches(
        &self,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
        number: impl Fn(u64) -> u64,
    ) -> Result<Vec<Batch>> {
        self.make_batches(Split::Train, spans, order, batch_size, |position| {
            Some(mix(self.seed, number(position)))
        })
    }

    fn make_batches(
        &self,
        split: Split,
        spans: &[Span],
        order: &[u32],
        batch_size: usize,
        seed: impl Fn(u64) -> Option<u64>,
    ) -> Result<Vec<Batch>> {
        let encoder = &self.reading.encoder;
        let blocks = spans.iter().map(|span| self.locate(split, span));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let (mut early, mut scratch) = (blocks.clone(), 0);
        early.sort_by_key(|(split, file, _)| (*split as usize, file.first_block));
        early.dedup_by_key(|(split, file, _)| (*split, file.first_block));
        early.retain(|(_, file, _)| file.may_fetch_early(&mut scratch));
        side_by_side(&early, |(_, file, block)| {
            file.keep_or_seek(*block).map(drop)
        })?;
        let mut cursors: [Cursor; 2] = Default::default();
        let pieces = (blocks.iter())
            .map(|&(split, file, block)| file.read(block, &mut cursors[split as usize]));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let rows = pieces.iter().zip(spans).flat_map(|(block, span)| {
            encoder
                .rows(block)
                .skip(span.rows.start as usize)
                .take(span.rows.len())
        });
        let rows: Vec<&[u8]> = rows.collect();
        let row_at = |&position: &u32| rows.get(position as usize).copied();
        let chosen: Option<Vec<&[u8]>> = order.iter().map(row_at).collect();
        let chosen = chosen.context("a task asks for a row beyond its spans")?;
        chosen
            .chunks(batch_size)
            .zip(0..)
            .map(|(rows, position)| encoder.batch(rows, seed(position)))
            .collect()
    }

    /// The split and the file that have the span's block, and its number in that file.
    fn locate(&self, split: Split, span: &Span) -> Result<(Split, &OpenFile, usize)> {
        let files = &self.splits[split as usize];
        let count = files
            .last()
            .map_or(0, |it| it.first_block + it.blocks.len());
        // A refit numbers the held-out blocks after the others.
        if let (Split::Train, Some(block)) = (split, span.block.checked_sub(count)) {
            let rows = span.rows.clone();
            return self.locate(Split::Eval, &Span { block, rows });
        }
        let earlier = &files[..files.partition_point(|file| file.first_block <= span.block)];
        let found = earlier
            .last()
            .map(|file| (file, span.block - file.first_block));
        let (file, block) = found
            .filter(|(file, block)| *block < file.blocks.len())
            .filter(|(file, block)| span.rows.end <= file.blocks.rows_in(*block))
            .with_context(|| format!("{split} has no {span:?}"))?;
        Ok((split, file, block))
    }
}
