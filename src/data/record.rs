//! One row as its file has it, before any cell is understood.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A longer row is taken for a missing quote or a damaged header.
pub(super) const MAX_RECORD_BYTES: usize = 16 << 20;

/// Where a row starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    /// Among the unpacked bytes.
    pub offset: u64,
    /// From 1. In an IDX file, the image's number.
    pub line: u64,
}

#[derive(Default)]
pub(super) struct Record {
    /// The fields' text. Reused, so it may go on past the last field.
    pub bytes: Vec<u8>,
    pub fields: Vec<Range<usize>>,
    pub place: Place,
}

impl Record {
    pub fn field(&self, index: usize) -> &[u8] {
        &self.bytes[self.fields[index].clone()]
    }

    pub fn texts(&self) -> Vec<String> {
        let text = |index| String::from_utf8_lossy(self.field(index)).into_owned();
        (0..self.fields.len()).map(text).collect()
    }

    /// Depends on the row's number too, so that a sum of checksums notices rows that swap places.
    pub fn checksum(&self, row: u64) -> u32 {
        let mix = |seed: u64, field: &Range<usize>| seed.rotate_left(7) ^ field.end as u64;
        let end = self.fields.last().map_or(0, |field| field.end);
        xxh3_64_with_seed(&self.bytes[..end], self.fields.iter().fold(row, mix)) as u32
    }
}
