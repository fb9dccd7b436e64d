//! A sample of the rows of files that no job describes yet, for `init`.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::format::{
    Hints, Layout, MAX_COLUMNS, NameIndex, ParquetFile, ParquetReader, Position, RawRecord,
    SequentialFile, Sheet,
};
use super::source::{DataFile, decompress, find_files, nothing_at, open_file};
use crate::job::Format;
use crate::kernels::mix;
use crate::storage::is_remote;

/// Data up to this size is read in full. Of more, about this much is read, spread evenly.
pub const READ_BYTES: u64 = 128 << 20;
const MAX_PLAIN_FILES: usize = 64;
/// A packed file can only be read whole.
const MAX_PACKED_FILES: usize = 8;
const WINDOW_BYTES: u64 = 512 << 10;
/// How many of a large Parquet file's row groups are read from.
const MAX_ROW_GROUPS: usize = 8;
const MAX_CELLS: usize = 2_000_000;
const MAX_KEPT_BYTES: usize = 256 << 20;
const MIN_ROWS: usize = 100;
const MAX_ROWS: usize = 100_000;

pub struct SampleRow {
    /// Among the sample's `files`.
    pub file: usize,
    /// `None` in the middle of a large file.
    pub line: Option<u64>,
    pub cells: Vec<String>,
    /// The cells that spell typed numbers, and so have a decimal point.
    pub floats: Vec<usize>,
}

#[derive(Default)]
pub struct Sample {
    pub files: Vec<String>,
    /// `None` without a header.
    pub names: Option<Vec<String>>,
    pub width: usize,
    /// `None` for delimited text, which has a `delimiter` instead.
    pub format: Option<Format>,
    pub delimiter: Option<char>,
    pub has_workbooks: bool,
    /// In file order.
    pub rows: Vec<SampleRow>,
    /// The rows of all files; an estimate if only parts were read.
    pub total_rows: u64,
    /// Every row was kept.
    pub is_whole: bool,
    /// How many rows read could not be cut into the columns, and the first of them.
    pub broken_rows: u64,
    pub first_broken: Option<String>,
}

impl Sample {
    pub fn take(path: &Path, hints: &Hints) -> Result<Self> {
        let found = find_files(path)?;
        ensure!(!found.is_empty(), "{}; check the path", nothing_at(path));
        let bytes: u64 = found.iter().map(|file| file.size).sum();
        let context = |file: &DataFile| file.path.display().to_string();
        let mut chosen: Vec<&DataFile> = found.iter().collect();
        ensure!(
            is_remote(&found[0].path) || found[0].path.is_file(),
            "{} is a pipe or a device, which cannot be read twice; save it to a file",
            context(&found[0])
        );
        if bytes > READ_BYTES {
            let is_plain =
                || -> Result<bool> { Ok(decompress(&open_file(&found[0].path)?)?.start.is_some()) };
            let most = if is_plain().with_context(|| context(&found[0]))? {
                MAX_PLAIN_FILES
            } else {
                MAX_PACKED_FILES
            };
            chosen = found.iter().step_by(found.len().div_ceil(most)).collect();
        }
        let budget = (bytes > READ_BYTES).then_some(READ_BYTES / chosen.len() as u64);
        let (mut sampler, mut bytes_read) = (Sampler::default(), 0);
        for file in chosen {
            bytes_read += sampler
                .add_file(file, hints, budget)
                .with_context(|| context(file))?;
        }
        match &sampler.sample.first_broken {
            _ if sampler.seen > 0 => {}
            Some(first) if sampler.sample.format.is_none() => bail!(
                "{first}, and no row is sound; give each field a name in the header (in R, save with row.names=FALSE), or see --delimiter"
            ),
            Some(first) => bail!("{first}"),
            None => bail!("{} has no rows of data", path.display()),
        }
        sampler.kept.sort_by_key(|(number, _)| *number);
        let total_rows = (sampler.seen as f64 * (bytes as f64 / bytes_read as f64)).round() as u64;
        Ok(Self {
            is_whole: sampler.kept.len() as u64 == total_rows,
            rows: sampler.kept.into_iter().map(|(_, row)| row).collect(),
            total_rows,
            ..sampler.sample
        })
    }

    pub fn location(&self, row: &SampleRow) -> String {
        let file = &self.files[row.file];
        row.line
            .map_or(file.clone(), |line| format!("{file}, line {line}"))
    }
}

/// Keeps each row with the same chance (reservoir sampling).
#[derive(Default)]
struct Sampler {
    sample: Sample,
    kept: Vec<(u64, SampleRow)>,
    seen: u64,
    /// How many rows to keep. The first row settles it.
    capacity: Option<usize>,
}

impl Sampler {
    /// Returns how many of the file's bytes it has read.
    fn add_file(&mut self, file: &DataFile, hints: &Hints, budget: Option<u64>) -> Result<u64> {
        let input = open_file(&file.path)?;
        if let Some(parquet) = ParquetFile::open(&input, &file.path)? {
            let share = budget.map_or(1.0, |budget| budget as f64 / file.size as f64);
            return Ok((self.add_parquet(file, &parquet, share)? * file.size as f64) as u64);
        }
        // Later files are written as the first one is.
        let mut hints = hints.clone();
        if self.sample.width > 0 {
            hints.has_header = Some(self.sample.names.is_some());
            hints.names = self.sample.names.clone().unwrap_or_default();
        }
        if let Some((mut sheet, layout)) = Sheet::open(&input, &file.path, &hints)? {
            let fields = self.start_file(file, &layout)?;
            self.sample.has_workbooks = true;
            self.add_rows(|record| Ok(sheet.read(record)), &layout, &fields, true)?;
            return Ok(file.size);
        }
        let table = SequentialFile::open(&input, hints.decoding)?;
        let (syntax, layout) = Layout::of_file(&table, &hints)?;
        if layout.width == 0 {
            return Ok(file.size);
        }
        let fields = self.start_file(file, &layout)?;
        let Some(budget) = budget.filter(|&budget| table.start.is_some() && file.size > budget)
        else {
            let mut reader = table.rows_after(&syntax, layout.last_line)?;
            self.add_rows(|record| reader.read(record), &layout, &fields, true)?;
            return Ok(file.size);
        };
        if layout.format == Some(Format::Tfrecord) {
            // A record's start cannot be told from the middle of the file.
            let (mut reader, mut reached) = (table.rows_after(&syntax, 0)?, 0);
            let read = |record: &mut RawRecord| {
                let is_read = reader.read(record)?;
                reached = record.position.offset;
                Ok(is_read && reached < budget)
            };
            self.add_rows(read, &layout, &fields, true)?;
            return Ok(reached);
        }
        let windows = (budget / WINDOW_BYTES).max(2);
        for window in 0..windows {
            let mut input =
                BufReader::new(input.stream((file.size - WINDOW_BYTES) / (windows - 1) * window));
            let cut_lines = if window == 0 { layout.last_line } else { 1 };
            for _ in 0..cut_lines {
                input.skip_until(b'\n')?;
            }
            let mut bytes = Vec::new();
            (&mut input).take(WINDOW_BYTES).read_to_end(&mut bytes)?;
            input.take(WINDOW_BYTES).read_until(b'\n', &mut bytes)?;
            let mut reader =
                syntax.reader(Box::new(std::io::Cursor::new(bytes)), Position::default());
            // A window may start or end inside quotes, so its errors say nothing about the file.
            let _ = self.add_rows(|record| reader.read(record), &layout, &fields, false);
        }
        Ok(windows * WINDOW_BYTES)
    }

    /// Reads about `share` of the rows, from the starts of a few row groups. Returns the share it read.
    fn add_parquet(
        &mut self,
        file: &DataFile,
        parquet: &Arc<ParquetFile>,
        share: f64,
    ) -> Result<f64> {
        let layout = Layout::named(Format::Parquet, parquet.names.clone());
        let fields = self.start_file(file, &layout)?;
        let step = match share < 1.0 {
            true => parquet.groups.len().div_ceil(MAX_ROW_GROUPS).max(1),
            false => 1,
        };
        let mut rows_read = 0;
        for rows in parquet.groups.iter().step_by(step) {
            let count =
                ((rows.end - rows.start) as f64 * (share * step as f64).min(1.0)).ceil() as u64;
            let mut reader = ParquetReader::new(parquet.clone(), 0..layout.width, rows.start);
            let mut left = 0..count;
            let read = |record: &mut RawRecord| Ok(left.next().is_some() && reader.read(record)?);
            self.add_rows(read, &layout, &fields, true)?;
            rows_read += count;
        }
        Ok(match parquet.rows() {
            0 => 1.0,
            rows => rows_read as f64 / rows as f64,
        })
    }

    /// Where this file has each of the first file's columns.
    fn start_file(&mut self, file: &DataFile, layout: &Layout) -> Result<Vec<Option<usize>>> {
        if self.sample.width == 0 {
            ensure!(
                layout.width <= MAX_COLUMNS,
                "it has {} columns; the limit is {MAX_COLUMNS}",
                layout.width
            );
            (self.sample.names, self.sample.width) = (layout.names.clone(), layout.width);
            (self.sample.format, self.sample.delimiter) = (layout.format, layout.delimiter);
        }
        self.sample.files.push(file.path.display().to_string());
        Ok(match (&self.sample.names, &layout.names) {
            (Some(first), Some(own)) if first != own => {
                let own = NameIndex::new(own);
                let field = |name: &String| own.find(name.as_bytes()).map(|at| at as usize);
                first.iter().map(field).collect()
            }
            _ => (0..self.sample.width)
                .map(|field| (field < layout.width).then_some(field))
                .collect(),
        })
    }

    fn add_rows(
        &mut self,
        mut read: impl FnMut(&mut RawRecord) -> Result<bool>,
        layout: &Layout,
        fields: &[Option<usize>],
        from_start: bool,
    ) -> Result<()> {
        let (mut record, file) = (RawRecord::default(), self.sample.files.len() - 1);
        while read(&mut record)? {
            record.notes.clear();
            if record.is_empty() {
                continue;
            }
            if let Err(problem) = record.check(layout.width) {
                if from_start {
                    let (path, line) = (&self.sample.files[file], record.position.line);
                    let first = || format!("{path}, line {line}: {problem}");
                    self.sample.first_broken.get_or_insert_with(first);
                    self.sample.broken_rows += 1;
                }
                continue;
            }
            let fitting = (MAX_CELLS / self.sample.width.max(1))
                .min(MAX_KEPT_BYTES / record.bytes.len().max(1));
            let capacity = *self
                .capacity
                .get_or_insert(fitting.clamp(MIN_ROWS, MAX_ROWS));
            let slot = match self.kept.len() {
                len if len < capacity => len,
                _ => (mix(0, self.seen) % (self.seen + 1)) as usize,
            };
            self.seen += 1;
            if slot < capacity {
                let text = |field| record.text_with_zone(field);
                let is_float = |&cell: &usize| fields[cell].is_some_and(|at| record.has_floats(at));
                let row = SampleRow {
                    file,
                    line: from_start.then_some(record.position.line),
                    floats: (0..fields.len()).filter(is_float).collect(),
                    cells: fields
                        .iter()
                        .map(|field| field.map(text).unwrap_or_default())
                        .collect(),
                };
                self.kept.push((self.seen, row));
                if self.kept.len() > capacity {
                    self.kept.swap_remove(slot);
                }
            }
        }
        Ok(())
    }
}
