//! An external merge sort of table rows by id, and look-ups in its result.
//!
//! A record is an id, a byte that says whether the id was removed, and a value of fixed size. Of
//! several with one id, the last counts. Ids are compared as signed numbers, which is how ONNX and
//! most readers of safetensors see them.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::Result;

use super::cursor::{HEAD_BYTES, RowCursor, RunCursor, id_of, value_of};
use super::spill::SpillBuffer;

/// A look-up reads this much. The first id of each page stays in memory.
const PAGE_BYTES: usize = 2048;

pub(super) struct Sorter {
    budget: usize,
    tables: Vec<UnsortedTable>,
    pending_bytes: usize,
    runs: SpillBuffer,
}

struct UnsortedTable {
    record_bytes: usize,
    pending: Vec<u8>,
    runs: Vec<Range<u64>>,
}

impl Sorter {
    /// With the size of each table's values. Memory stays within a few times `budget`.
    pub fn new(value_bytes: impl Iterator<Item = usize>, budget: usize) -> Self {
        let table = |bytes| UnsortedTable {
            record_bytes: HEAD_BYTES + bytes,
            pending: Vec::new(),
            runs: Vec::new(),
        };
        Self {
            budget,
            tables: value_bytes.map(table).collect(),
            pending_bytes: 0,
            runs: SpillBuffer::new(budget),
        }
    }

    /// Without a value, the id is removed.
    pub fn add(&mut self, table: usize, id: u64, value: Option<&[u8]>) -> Result<()> {
        let table = &mut self.tables[table];
        let end = table.pending.len() + table.record_bytes;
        table.pending.extend_from_slice(&id.to_le_bytes());
        table.pending.push(value.is_none().into());
        table.pending.extend_from_slice(value.unwrap_or_default());
        table.pending.resize(end, 0);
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
            let mut order: Vec<(i64, _)> = ids.zip((0..).map(Reverse::<usize>)).collect();
            order.sort_unstable();
            order.dedup_by_key(|&mut (id, _)| id);
            for (_, Reverse(at)) in order {
                self.runs
                    .append(&pending[at * table.record_bytes..][..table.record_bytes])?;
            }
            table.runs.push(start..self.runs.len());
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// A cursor for each table. Each takes its memory only once it is walked.
    pub fn sorted(&mut self) -> Result<Vec<RowCursor<'_>>> {
        self.end_runs()?;
        let cursor = |table: &UnsortedTable| {
            let read_ahead = self.budget / table.runs.len().max(1);
            let open = |run: &Range<u64>| {
                RunCursor::new(&self.runs, run.clone(), table.record_bytes, read_ahead)
            };
            RowCursor::new(table.runs.iter().map(open).collect())
        };
        Ok(self.tables.iter().map(cursor).collect())
    }
}

pub(super) struct SortedRows {
    records: SpillBuffer,
    tables: Vec<SortedTable>,
}

#[derive(Default)]
struct SortedTable {
    record_bytes: usize,
    page_bytes: u64,
    place: Range<u64>,
    /// The first id of each page.
    first_ids: Vec<i64>,
}

impl SortedRows {
    /// From a cursor for each table. Removals matter only if there are earlier rows to hide.
    pub fn new(cursors: Vec<RowCursor>, keeps_removals: bool, memory: usize) -> Result<Self> {
        let (mut records, mut tables) = (SpillBuffer::new(memory), Vec::new());
        for mut cursor in cursors {
            let (start, mut table) = (records.len(), SortedTable::default());
            while let Some(record) = cursor.next_record()? {
                if !keeps_removals && value_of(record).is_none() {
                    continue;
                }
                if records.len() - start == table.first_ids.len() as u64 * table.page_bytes {
                    table.first_ids.push(id_of(record));
                    table.record_bytes = record.len();
                    table.page_bytes = ((PAGE_BYTES / record.len()).max(1) * record.len()) as u64;
                }
                records.append(record)?;
            }
            table.place = start..records.len();
            tables.push(table);
        }
        Ok(Self { records, tables })
    }

    pub fn bytes(&self) -> u64 {
        self.records.len()
    }

    /// With any removals.
    pub fn count(&self, table: usize) -> u64 {
        let table = &self.tables[table];
        (table.place.end - table.place.start) / table.record_bytes.max(1) as u64
    }

    /// The record of `id`, if the table has one.
    pub fn find<'a>(
        &'a self,
        table: usize,
        id: u64,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>> {
        let (table, id) = (&self.tables[table], id.cast_signed());
        let Some(page) = table
            .first_ids
            .partition_point(|&first| first <= id)
            .checked_sub(1)
        else {
            return Ok(None);
        };
        let start = table.place.start + page as u64 * table.page_bytes;
        let page = self
            .records
            .view(start..table.place.end.min(start + table.page_bytes), buffer)?;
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
        Ok(Some(record(at)).filter(|record| id_of(record) == id))
    }

    pub fn records(&self, table: usize) -> RunCursor<'_> {
        let table = &self.tables[table];
        RunCursor::new(
            &self.records,
            table.place.clone(),
            table.record_bytes,
            usize::MAX,
        )
    }
}
