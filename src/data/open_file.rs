//! The rows that one file gives to one split, encoded when they are first wanted.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once, OnceLock};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::encode::Encoder;
use super::fetch::MAX_SMALL_BYTES;
use super::format::{Labels, RowReader, RowStatus, SeekPoint};
use super::images::ImageChecks;
use super::source::{CHANGED_ADVICE, DataFile, Fingerprint, Split};
use super::spill::SpillFile;
use super::survey::{Blocks, RowSet, Survey, SurveyedFile, changed};
use crate::job::Job;
use crate::storage::is_remote;

pub const SCRATCH_VARIABLE: &str = "GRADWELL_SCRATCH_MB";
/// At least so many rows are encoded together, since a seek may cost a request or a row group.
const EXTENT_ROWS: u64 = 65_536;

/// What it takes to read any of a job's files.
pub struct Reading {
    job: Job,
    pub encoder: Encoder,
    /// How many have been encoded.
    pub blocks: AtomicU64,
    classes: Vec<Vec<String>>,
    image_shape: Vec<usize>,
    has_checksums_of_text: bool,
}

impl Reading {
    pub fn new(job: &Job, survey: &Survey) -> Result<Self> {
        Ok(Self {
            job: job.clone(),
            encoder: Encoder::new(job, survey)?,
            blocks: AtomicU64::new(0),
            classes: survey.classes.clone(),
            image_shape: survey.image_shape.clone(),
            has_checksums_of_text: survey.has_checksums_of_text,
        })
    }
}

/// How a split's files are read, and where their encoded rows may be kept.
#[derive(Clone)]
pub struct Room {
    /// Not all fingerprints have been compared.
    pub is_checked_late: bool,
    /// All of them fit the cache.
    pub is_cached: bool,
    pub row_bytes: u64,
    pub spill: Arc<SpillFile>,
    pub scratch_bytes: u64,
}

enum Kept {
    Cached(Box<[u8]>),
    Spilled(Range<u64>),
}

/// A reader that stands before a block, by its number in the split.
pub type Cursor = Option<(usize, RowReader)>;

pub struct OpenFile {
    /// The number of its first block within the split.
    pub first_block: usize,
    pub blocks: Blocks,
    reading: Arc<Reading>,
    room: Room,
    copy: DataFile,
    /// Unless it is known to match. The blocks' checksums do not cover a header.
    unchecked: Option<Fingerprint>,
    image_hashes: Vec<u32>,
    /// It consists of the held-out rows, and not of the others.
    is_held_out: bool,
    held_out_rows: RowSet,
    unused_rows: RowSet,
    /// Known once it has been opened, and then `None` if it can only be read from its start.
    seek_point: Mutex<Option<Option<SeekPoint>>>,
    kept: Vec<OnceLock<Kept>>,
}

impl OpenFile {
    /// `None` if the file gives nothing to `split`.
    pub fn new(
        reading: &Arc<Reading>,
        room: &Room,
        (file, copy): (&SurveyedFile, &DataFile),
        split: Split,
        first_block: usize,
    ) -> Option<Self> {
        let blocks = file.blocks_of(split)?.clone();
        Some(Self {
            first_block,
            reading: reading.clone(),
            room: room.clone(),
            copy: copy.clone(),
            unchecked: room.is_checked_late.then(|| file.fingerprint.clone()),
            image_hashes: file.image_hashes.clone(),
            is_held_out: split != file.name.split,
            held_out_rows: file.held_out_rows.clone(),
            unused_rows: file.unused_rows.clone(),
            seek_point: Mutex::default(),
            kept: (0..blocks.len()).map(|_| OnceLock::new()).collect(),
            blocks,
        })
    }

    /// Whether it is on S3, has not been read yet, and is mostly a matter of waiting. If so, it adds
    /// its share to `scratch`, so that files that are read side by side never compete for room.
    pub fn may_fetch_early(&self, scratch: &mut u64) -> bool {
        let is_small = self.copy.size <= MAX_SMALL_BYTES && self.copy.images.is_none();
        let needed = *scratch + self.blocks.rows * self.room.row_bytes;
        let fits = self.room.is_cached || self.room.spill.len() + needed <= self.room.scratch_bytes;
        let may =
            is_small && fits && is_remote(&self.copy.path) && self.seek_point.lock().is_none();
        if may && !self.room.is_cached {
            *scratch = needed;
        }
        may
    }

    /// Encodes all that would be kept.
    pub fn load(&self) -> Result<()> {
        let mut reader = self.open()?;
        let point = reader.seek_point.clone();
        self.keep(0..self.blocks.len(), point.as_ref(), &mut reader)?;
        *self.seek_point.lock() = Some(point);
        Ok(())
    }

    /// The encoded rows of one block. `cursor` saves a seek if the block before was read in place.
    pub fn read(&self, block: usize, cursor: &mut Cursor) -> Result<Cow<'_, [u8]>> {
        let number = self.first_block + block;
        loop {
            match self.kept[block].get() {
                Some(Kept::Cached(bytes)) => return Ok(bytes[..].into()),
                Some(Kept::Spilled(range)) => {
                    return Ok(self.room.spill.read(range.clone())?.into());
                }
                None => {}
            }
            let reader = match cursor.take().filter(|(at, _)| *at == number && block > 0) {
                Some((_, reader)) => Some(reader),
                None => self.keep_or_seek(block)?,
            };
            if let Some(mut reader) = reader {
                let bytes = self.encode_block(&mut reader, block)?;
                *cursor = Some((number + 1, reader));
                return Ok(bytes.into());
            }
        }
    }

    /// Keeps the block's extent, or gives a reader at the block if there is no room for that.
    pub fn keep_or_seek(&self, block: usize) -> Result<Option<RowReader>> {
        let mut known = self.seek_point.lock();
        if self.kept[block].get().is_some() {
            return Ok(None);
        }
        if let (None, Some(fingerprint)) = (&*known, &self.unchecked) {
            ensure!(
                fingerprint.matches(&self.copy, &mut 0)?,
                changed(&self.copy.path)
            );
        }
        let opened = known.is_none().then(|| self.open()).transpose()?;
        let point = known.get_or_insert_with(|| opened.as_ref()?.seek_point.clone());
        let point = point.as_ref();
        let extent = match point {
            Some(point) if point.is_cheap() && !self.room.is_cached => block..block + 1,
            Some(point) => self.extent(block, point),
            None => 0..self.blocks.len(),
        };
        // To read a long packed file again for each run would take for ever.
        let is_kept = self.has_room(extent.clone(), point)
            || (point.is_none() && self.blocks.rows > EXTENT_ROWS);
        let first = if is_kept { extent.start } else { block };
        let mut reader = match (opened, point) {
            (Some(reader), _) if first == 0 => reader,
            (_, Some(point)) => self.seek(point, first)?,
            (opened, None) => {
                let mut reader = opened.map_or_else(|| self.open(), Ok)?;
                (0..first).try_for_each(|at| self.encode_block(&mut reader, at).map(drop))?;
                reader
            }
        };
        if is_kept {
            self.keep(extent, point, &mut reader)?;
        }
        Ok((!is_kept).then_some(reader))
    }

    /// The blocks that are encoded together with this one.
    fn extent(&self, block: usize, point: &SeekPoint) -> Range<usize> {
        let (blocks, mut start) = (&self.blocks, 0);
        for next in 1..blocks.len() {
            let is_long = blocks.earlier_rows(next) - blocks.earlier_rows(start) >= EXTENT_ROWS;
            if is_long && point.may_cut(blocks.position(next - 1), blocks.position(next)) {
                if next > block {
                    return start..next;
                }
                start = next;
            }
        }
        start..blocks.len()
    }

    fn scratch_after(&self, extent: Range<usize>) -> u64 {
        let rows: u64 = extent.map(|at| u64::from(self.blocks.rows_in(at))).sum();
        self.room.spill.len() + rows * self.room.row_bytes
    }

    fn has_room(&self, extent: Range<usize>, point: Option<&SeekPoint>) -> bool {
        if self.room.is_cached || point.is_some_and(SeekPoint::is_cheap) {
            return self.room.is_cached;
        }
        let has_room = self.scratch_after(extent) <= self.room.scratch_bytes;
        if !has_room && point.is_some() {
            static WARNING: Once = Once::new();
            let path = self.copy.path.display();
            WARNING.call_once(|| tracing::warn!("{SCRATCH_VARIABLE} has no room to unpack {path}, so it is read in place, which is slower"));
        }
        has_room
    }

    /// `reader` is at the extent's start. Without room, an extent that can be read in place is left.
    fn keep(
        &self,
        extent: Range<usize>,
        point: Option<&SeekPoint>,
        reader: &mut RowReader,
    ) -> Result<()> {
        if !self.has_room(extent.clone(), point) {
            ensure!(
                point.is_some(),
                "unpacking {} would bring the scratch file to {} MiB, and {SCRATCH_VARIABLE} allows {}; raise it, or use Parquet or uncompressed files, which can do without",
                self.copy.path.display(),
                self.scratch_after(extent).div_ceil(1 << 20),
                self.room.scratch_bytes >> 20
            );
            return Ok(());
        }
        for block in extent {
            let bytes = self.encode_block(reader, block)?;
            let kept = match self.room.is_cached {
                true => Kept::Cached(bytes.into()),
                false => Kept::Spilled(self.room.spill.append(&bytes)?),
            };
            self.kept[block].get_or_init(|| kept);
        }
        Ok(())
    }

    fn open(&self) -> Result<RowReader> {
        let Reading { job, classes, .. } = &*self.reading;
        let mut reader = RowReader::open(job, &self.copy, Labels::Read(classes))?;
        reader.checks = Some(ImageChecks {
            hashes: self.image_hashes.clone(),
            ..ImageChecks::default()
        });
        ensure!(
            reader.image_shape() == self.reading.image_shape,
            changed(&self.copy.path)
        );
        Ok(reader)
    }

    fn seek(&self, point: &SeekPoint, block: usize) -> Result<RowReader> {
        let mut reader = RowReader::seek(point, self.blocks.position(block))?;
        reader.good_rows = self.blocks.earlier_rows(block);
        Ok(reader)
    }

    /// Tells of each good row from `start` on, in turn, whether it is one of them.
    fn members(&self, start: u64) -> impl FnMut(u64) -> bool {
        let [mut held_out, mut unused] =
            [&self.held_out_rows, &self.unused_rows].map(|rows| rows.starting_at(start).peekable());
        move |row| {
            unused.next_if_eq(&row).is_none()
                && held_out.next_if_eq(&row).is_some() == self.is_held_out
        }
    }

    /// Checks and encodes the block that `reader` is at.
    fn encode_block(&self, reader: &mut RowReader, block: usize) -> Result<Vec<u8>> {
        let (encoder, blocks, mut out) = (&self.reading.encoder, &self.blocks, Vec::new());
        let (first_row, rows) = (blocks.first_row(block), blocks.rows_in(block));
        let (mut row, mut checksum) = (0, 0u32);
        let mut is_member = self.members(reader.good_rows);
        while row < rows {
            match reader.next_row()? {
                RowStatus::Good if is_member(reader.good_rows - 1) => {}
                RowStatus::Good | RowStatus::Bad(_) | RowStatus::Empty => continue,
                RowStatus::End => break,
            }
            checksum = checksum.wrapping_add(reader.record.checksum(first_row + u64::from(row)));
            encoder.encode(&reader.parsed, &reader.record.bytes, &mut out);
            if row == 0 {
                out.reserve_exact(encoder.fixed_bytes * (rows as usize - 1));
            }
            row += 1;
        }
        let has_checksum = !(self.reading.has_checksums_of_text && reader.record.is_typed());
        if row != rows || (has_checksum && checksum != blocks.checksum(block)) {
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
        self.reading.blocks.fetch_add(1, Relaxed);
        Ok(out)
    }
}
