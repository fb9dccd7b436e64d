//! Walking sorted runs of records as one. [`super::sorted`] says what a record is.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use anyhow::Result;

use super::spill::SpillBuffer;

const ID_BYTES: usize = size_of::<i64>();
pub(super) const HEAD_BYTES: usize = ID_BYTES + 1;
const MAX_READ_AHEAD_BYTES: usize = 1 << 20;

pub(super) fn id_of(record: &[u8]) -> i64 {
    bytemuck::pod_read_unaligned(&record[..ID_BYTES])
}

/// `None` if the id was removed.
pub(super) fn value_of(record: &[u8]) -> Option<&[u8]> {
    (record[ID_BYTES] == 0).then(|| &record[HEAD_BYTES..])
}

/// Walks a table's rows in ascending order.
pub struct RowCursor<'a> {
    runs: Vec<RunCursor<'a>>,
    /// Each run's current id, which is `None` before its first. Among equals the last run is on top.
    heads: BinaryHeap<(Reverse<Option<i64>>, usize)>,
    /// The same for the current row.
    current: (Option<i64>, usize),
}

impl<'a> RowCursor<'a> {
    /// A later run overrides an earlier one.
    pub(super) fn new(runs: Vec<RunCursor<'a>>) -> Self {
        Self {
            heads: (0..runs.len()).map(|run| (Reverse(None), run)).collect(),
            current: (None, 0),
            runs,
        }
    }

    /// Moves to the next id, even if it was removed.
    pub(super) fn next_record(&mut self) -> Result<Option<&[u8]>> {
        while let Some(mut head) = self.heads.peek_mut() {
            let (Reverse(id), run) = *head;
            if id != self.current.0 {
                self.current = (id, run);
                return Ok(Some(self.runs[run].record()));
            }
            match self.runs[run].advance()? {
                Some(id) => head.0 = Reverse(Some(id)),
                None => drop(PeekMut::pop(head)),
            }
        }
        Ok(None)
    }

    /// Moves to the next row, and gives its id.
    pub fn advance(&mut self) -> Result<Option<i64>> {
        while let Some(record) = self.next_record()? {
            if value_of(record).is_some() {
                return Ok(Some(id_of(record)));
            }
        }
        Ok(None)
    }

    /// The current row's weights, as little-endian floats.
    pub fn weights(&self) -> &[u8] {
        &self.runs[self.current.1].record()[HEAD_BYTES..]
    }
}

/// Walks records whose ids ascend.
pub(super) struct RunCursor<'a> {
    source: &'a SpillBuffer,
    unread: Range<u64>,
    record_bytes: usize,
    read_ahead: u64,
    buffer: Vec<u8>,
    /// Of the current record in `buffer`.
    end: usize,
}

impl<'a> RunCursor<'a> {
    pub fn new(
        source: &'a SpillBuffer,
        unread: Range<u64>,
        record_bytes: usize,
        read_ahead: usize,
    ) -> Self {
        let records = (read_ahead.min(MAX_READ_AHEAD_BYTES) / record_bytes.max(1)).max(1);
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

    fn advance(&mut self) -> Result<Option<i64>> {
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

    fn record(&self) -> &[u8] {
        &self.buffer[self.end - self.record_bytes..self.end]
    }
}
