//! Which rows of a training file `data.holdout` keeps for the evaluation.

use super::files::{FileName, Split};
use crate::job::Job;
use crate::kernels::mix;

/// Keeps these draws apart from the job's other uses of its seed.
const STREAM: u64 = u64::from_le_bytes(*b"hold-out");
const MILLION: u128 = 1_000_000;

/// Cuts a file into runs of about 1 / fraction rows and draws one row from each. Unlike a draw
/// for each row, this takes the right share from every part of a small or sorted file.
#[derive(Clone, Copy)]
pub(super) struct Holdout {
    seed: u64,
    per_million: u128,
}

impl Holdout {
    pub fn of(job: &Job, file: &FileName) -> Option<Self> {
        let fraction = job.data.as_ref()?.held_out_share()?;
        Some(Self {
            seed: mix(mix(job.seed, STREAM), file.number as u64),
            per_million: (fraction * MILLION as f64).round() as u128,
        })
    }

    /// `row` counts the file's good rows from 0.
    pub fn split_of(&self, row: u64) -> Split {
        let run = u128::from(row) * self.per_million / MILLION;
        let start = |run: u128| (run * MILLION).div_ceil(self.per_million) as u64;
        let (first, end) = (start(run), start(run + 1));
        if row == first + mix(self.seed, run as u64) % (end - first) {
            Split::Eval
        } else {
            Split::Train
        }
    }
}
