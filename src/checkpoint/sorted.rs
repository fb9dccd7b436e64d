//! An external merge sort of table rows by id, and look-ups in its result.
//!
//! A record is an id and its weights. Ids are compared as signed numbers, which is how ONNX and
//! most readers of safetensors see them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use anyhow::Result;

use super::scratch::Scratch;

const ID_BYTES: usize = size_of::<i64>();
/// A look-up reads this much. The first id of each page stays in memory.
const PAGE_BYTES: usize = 2048;
const MAX_READ_AHEAD_BYTES: usize = 1 << 20;

fn id_of(record: &[u8]) -> i64 {
    bytemuck::pod_read_unaligned(&record[..ID_BYTES])
}

pub(super) struct Sorter {
    budget: usize,
    tables: Vec<Unsorted>,
    pending_bytes: usize,
    runs: Scratch,
}

struct Unsorted {
    record_bytes: usize,
    pending: Vec<u8>,
    runs: Vec<Range<u64>>,
}

impl Sorter {
    /// Memory stays within a few times `budget`.
    pub fn new(dims: impl Iterator<Item = usize>, budget: usize) -> Self {
        let table = |dim| Unsorted {
            record_bytes: ID_BYTES + dim * size_of::<f32>(),
            pending: Vec::new(),
            runs: Vec::new(),
        };
        Self {
            budget,
            tables: dims.map(table).collect(),
            pending_bytes: 0,
            runs: Scratch::new(budget),
        }
    }

    pub fn add(&mut self, table: usize, id: u64, weights: &[f32]) -> Result<()> {
        let table = &mut self.tables[table];
        table.pending.extend_from_slice(&id.to_le_bytes());
        table
            .pending
            .extend_from_slice(bytemuck::cast_slice(weights));
        self.pending_bytes += table.record_bytes;
        if self.pending_bytes >= self.budget {
            self.end_runs()?;
        }
        Ok(())
    }

    fn end_runs(&mut self) -> Result<()> {
        for table in self
            .tables
            .iter_mut()
            .filter(|table| !table.pending.is_empty())
        {
            let (pending, start) = (std::mem::take(&mut table.pending), self.runs.len());
            let ids = pending.chunks_exact(table.record_bytes).map(id_of);
            let mut order: Vec<(i64, usize)> = ids.zip(0..).collect();
            order.sort_unstable();
            for (_, at) in order {
                self.runs
                    .append(&pending[at * table.record_bytes..][..table.record_bytes])?;
            }
            table.runs.push(start..self.runs.len());
        }
        self.pending_bytes = 0;
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted> {
        self.end_runs()?;
        let (mut records, mut tables) = (Scratch::new(2 * self.budget), Vec::new());
        for table in &self.tables {
            let (record_bytes, start) = (table.record_bytes, records.len());
            let read_ahead = self.budget / table.runs.len().max(1);
            let open =
                |run: &Range<u64>| Records::new(&self.runs, run.clone(), record_bytes, read_ahead);
            let mut runs: Vec<_> = table.runs.iter().map(open).collect();
            let mut heads = BinaryHeap::new();
            for (number, run) in runs.iter_mut().enumerate() {
                heads.extend(run.advance()?.map(|id| Reverse((id, number))));
            }
            let page_bytes = ((PAGE_BYTES / record_bytes).max(1) * record_bytes) as u64;
            let mut fences = Vec::new();
            while let Some(Reverse((id, number))) = heads.pop() {
                if records.len() - start == fences.len() as u64 * page_bytes {
                    fences.push(id);
                }
                records.append(runs[number].record())?;
                heads.extend(runs[number].advance()?.map(|id| Reverse((id, number))));
            }
            tables.push(SortedTable {
                record_bytes,
                page_bytes,
                place: start..records.len(),
                fences,
            });
        }
        Ok(Sorted { records, tables })
    }
}

pub(super) struct Sorted {
    records: Scratch,
    tables: Vec<SortedTable>,
}

struct SortedTable {
    record_bytes: usize,
    page_bytes: u64,
    place: Range<u64>,
    /// The first id of each page.
    fences: Vec<i64>,
}

impl Sorted {
    pub fn count(&self, table: usize) -> u64 {
        let table = &self.tables[table];
        (table.place.end - table.place.start) / table.record_bytes as u64
    }

    /// Copies the weights of `id` to `out`, if the table has it.
    pub fn find(
        &self,
        table: usize,
        id: u64,
        spare: &mut Vec<u8>,
        out: &mut [f32],
    ) -> Result<bool> {
        let (table, id) = (&self.tables[table], id.cast_signed());
        let Some(page) = table
            .fences
            .partition_point(|&first| first <= id)
            .checked_sub(1)
        else {
            return Ok(false);
        };
        let start = table.place.start + page as u64 * table.page_bytes;
        let page = self
            .records
            .view(start..table.place.end.min(start + table.page_bytes), spare)?;
        let record = |at: usize| &page[at * table.record_bytes..][..table.record_bytes];
        let (mut at, mut count) = (0, page.len() / table.record_bytes);
        while count > 1 {
            let half = count / 2;
            at += if id_of(record(at + half)) <= id {
                half
            } else {
                0
            };
            count -= half;
        }
        let is_found = id_of(record(at)) == id;
        if is_found {
            bytemuck::cast_slice_mut(out).copy_from_slice(&record(at)[ID_BYTES..]);
        }
        Ok(is_found)
    }

    pub fn records(&self, table: usize) -> Records<'_> {
        let table = &self.tables[table];
        Records::new(
            &self.records,
            table.place.clone(),
            table.record_bytes,
            usize::MAX,
        )
    }
}

/// Walks a table's rows in ascending order.
pub struct Records<'a> {
    source: &'a Scratch,
    unread: Range<u64>,
    record_bytes: usize,
    read_ahead: u64,
    buffer: Vec<u8>,
    /// Of the current record in `buffer`.
    end: usize,
}

impl<'a> Records<'a> {
    fn new(
        source: &'a Scratch,
        unread: Range<u64>,
        record_bytes: usize,
        read_ahead: usize,
    ) -> Self {
        let records = (read_ahead.min(MAX_READ_AHEAD_BYTES) / record_bytes).max(1);
        let read_ahead = (records * record_bytes) as u64;
        Self {
            source,
            unread,
            record_bytes,
            read_ahead,
            buffer: Vec::new(),
            end: 0,
        }
    }

    /// Moves to the next row, and gives its id.
    pub fn advance(&mut self) -> Result<Option<i64>> {
        if self.end == self.buffer.len() {
            if self.unread.is_empty() {
                return Ok(None);
            }
            let end = self.unread.end.min(self.unread.start + self.read_ahead);
            self.source.read(self.unread.start..end, &mut self.buffer)?;
            (self.unread.start, self.end) = (end, 0);
        }
        self.end += self.record_bytes;
        Ok(Some(id_of(self.record())))
    }

    /// The current row's weights, as little-endian floats.
    pub fn weights(&self) -> &[u8] {
        &self.record()[ID_BYTES..]
    }

    fn record(&self) -> &[u8] {
        &self.buffer[self.end - self.record_bytes..self.end]
    }
}
