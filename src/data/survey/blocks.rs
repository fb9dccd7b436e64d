//! The positions where a reader can start in one file, and a checksum of the rows after each.

use serde::{Deserialize, Serialize};

use crate::data::format::{Position, RawRecord};

/// Small enough that a task draws on many blocks, so a sorted file shuffles well.
const MIN_BLOCK_ROWS: u32 = 32;
/// Bounds what is parsed to get at one row.
const MAX_BLOCK_ROWS: u32 = 8192;
/// Blocks double when there are more than this many for each row in a block. So their size and
/// their number both grow with the square root of the data, and a survey stays small.
const BLOCKS_PER_BLOCK_ROW: u64 = 64;

/// Counted in good rows, so that a file's encoding does not change the plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    pub rows: u64,
    /// The rows of every block but the last.
    pub block_rows: u32,
    offsets: Vec<u64>,
    lines: Vec<u64>,
    /// How many good rows of the file, of either split, precede each block.
    earlier_rows: Vec<u64>,
    /// Sums over rows, so that blocks can be joined.
    checksums: Vec<u32>,
}

impl Blocks {
    pub fn new() -> Self {
        Self {
            rows: 0,
            block_rows: MIN_BLOCK_ROWS,
            offsets: Vec::new(),
            lines: Vec::new(),
            earlier_rows: Vec::new(),
            checksums: Vec::new(),
        }
    }

    pub fn add(&mut self, record: &RawRecord, earlier_rows: u64) {
        if self.rows == self.first_row(self.len()) {
            self.grow_for(self.rows + 1);
            self.offsets.push(record.position.offset);
            self.lines.push(record.position.line);
            self.earlier_rows.push(earlier_rows);
            self.checksums.push(0);
        }
        if let Some(sum) = self.checksums.last_mut() {
            *sum = sum.wrapping_add(record.checksum(self.rows));
        }
        self.rows += 1;
    }

    /// Joins neighbours until the blocks suit a data set of `total_rows`.
    pub fn grow_for(&mut self, total_rows: u64) {
        while self.block_rows < MAX_BLOCK_ROWS
            && total_rows > BLOCKS_PER_BLOCK_ROW * u64::from(self.block_rows).pow(2)
        {
            self.block_rows *= 2;
            for starts in [&mut self.offsets, &mut self.lines, &mut self.earlier_rows] {
                *starts = starts.iter().copied().step_by(2).collect();
            }
            let sum = |pair: &[u32]| pair.iter().copied().fold(0, u32::wrapping_add);
            self.checksums = self.checksums.chunks(2).map(sum).collect();
        }
    }

    pub fn len(&self) -> usize {
        self.checksums.len()
    }

    pub fn first_row(&self, block: usize) -> u64 {
        block as u64 * u64::from(self.block_rows)
    }

    pub fn rows_in(&self, block: usize) -> u32 {
        (self.rows - self.first_row(block)).min(self.block_rows.into()) as u32
    }

    /// The rows of each.
    pub fn sizes(&self) -> impl Iterator<Item = u32> {
        (0..self.len()).map(|block| self.rows_in(block))
    }

    pub fn position(&self, block: usize) -> Position {
        Position {
            offset: self.offsets[block],
            line: self.lines[block],
        }
    }

    pub fn earlier_rows(&self, block: usize) -> u64 {
        self.earlier_rows[block]
    }

    /// Counts the file's good rows from 1. With a holdout, the last block may reach further.
    pub fn describe(&self, block: usize) -> String {
        let before = self.earlier_rows[block];
        let next = self.earlier_rows.get(block + 1).copied();
        let last = next.unwrap_or(before + u64::from(self.rows_in(block)));
        format!("rows {} to {last}", before + 1)
    }

    pub fn checksum(&self, block: usize) -> u32 {
        self.checksums[block]
    }

    /// False for a stored survey that was damaged, on which the methods above would panic.
    pub fn is_consistent(&self) -> bool {
        self.block_rows > 0
            && self.rows.div_ceil(self.block_rows.into()) == self.len() as u64
            && [
                self.offsets.len(),
                self.lines.len(),
                self.earlier_rows.len(),
            ] == [self.len(); 3]
    }
}
