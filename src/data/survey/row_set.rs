//! Some of a file's rows, stored in about a byte each, and readable from any row on.

use serde::{Deserialize, Serialize};

/// A reader decodes at most this many rows to find its place.
const RUN_ROWS: u64 = 4096;
/// From `ZERO` to `ZERO + LONG_GAP`, no character needs an escape in JSON.
const ZERO: u8 = b'#';
const LONG_GAP: u64 = 56;

/// A text for each run of rows. A character passes over so many rows and then, unless that was a
/// long gap, takes one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RowSet(Vec<String>);

impl RowSet {
    /// The members from `start` on, ascending.
    pub fn starting_at(&self, start: u64) -> impl Iterator<Item = u64> {
        let runs = (0..).zip(&self.0).skip((start / RUN_ROWS) as usize);
        let rows = runs.flat_map(|(run, text): (u64, _)| {
            let mut next = run * RUN_ROWS;
            text.bytes().filter_map(move |mark| {
                let gap = u64::from(mark.saturating_sub(ZERO));
                let takes_one = gap < LONG_GAP;
                next += gap + u64::from(takes_one);
                takes_one.then(|| next - 1)
            })
        });
        rows.skip_while(move |&row| row < start)
    }
}

#[derive(Default)]
pub struct RowSetBuilder {
    set: RowSet,
    next: u64,
}

impl RowSetBuilder {
    /// Rows must ascend.
    pub fn push(&mut self, row: u64) {
        let run = (row / RUN_ROWS) as usize;
        self.set.0.resize(run + 1, String::new());
        let gap = row - self.next.max(row - row % RUN_ROWS);
        let gaps = std::iter::repeat_n(LONG_GAP, (gap / LONG_GAP) as usize);
        let marks = gaps.chain([gap % LONG_GAP]);
        self.set.0[run].extend(marks.map(|gap| char::from(ZERO + gap as u8)));
        self.next = row + 1;
    }

    pub fn finish(self) -> RowSet {
        self.set
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::mix;

    #[test]
    fn a_reader_finds_the_same_rows_from_any_start() {
        for one_in in [1, 2, 56, 57, 9000] {
            let rows =
                Vec::from_iter((0..30_000).filter(|&row| mix(7, row).is_multiple_of(one_in)));
            let mut builder = RowSetBuilder::default();
            rows.iter().for_each(|&row| builder.push(row));
            let set = builder.finish();
            for start in [0, 1, 55, 4095, 4096, 4097, 20_000, 50_000] {
                let expected = rows.iter().copied().filter(|&row| row >= start);
                assert!(set.starting_at(start).eq(expected), "{one_in} from {start}");
            }
        }
    }
}
