//! Which rows `data.holdout` keeps for the evaluation: a draw from a row's values, and from how
//! often they have occurred in its file.
//! `data.holdout_from` goes by one value instead.
//!
//! Only the survey draws. It lists the rows, so a reader needs no counts to start in the middle.

use hashbrown::HashMap;

use super::blocks::Blocks;
use super::row_set::{RowSet, RowSetBuilder};
use crate::data::format::{ParsedRow, Value, date_part};
use crate::job::{DatePart, FeatureSpec, Job, Threshold};
use crate::kernels::mix;

/// Keeps these draws apart from the job's other uses of its seed.
const STREAM: u64 = u64::from_le_bytes(*b"hold-out");
/// The counts start anew after this many different rows. They then take 17 MiB.
const MAX_COUNTED_ROWS: usize = 900_000;
/// 2⁶⁴ over the golden ratio. Its multiples spread evenly, so identical rows are split in proportion.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Holdout {
    seed: u64,
    /// A row with a lower draw is held out. So a smaller share's rows are among a larger one's.
    limit: u64,
    /// By a row's hash. Only looked up, so its order reaches no result.
    occurrences: HashMap<u64, u64, foldhash::fast::RandomState>,
}

impl Holdout {
    /// For one file.
    pub fn of(job: &Job) -> Option<Self> {
        let share = job.held_out_share()?;
        Some(Self {
            seed: mix(job.holdout_key()?.seed, STREAM),
            limit: (share * u64::MAX as f64) as u64,
            occurrences: HashMap::default(),
        })
    }

    /// Whether the file's next row, which has this hash, is held out.
    pub fn takes(&mut self, hash: u64) -> bool {
        if self.occurrences.len() == MAX_COUNTED_ROWS {
            self.occurrences.clear();
        }
        let earlier = self.occurrences.entry(hash).or_default();
        let draw = mix(self.seed, hash).wrapping_add(earlier.wrapping_mul(GOLDEN_STEP));
        *earlier += 1;
        draw < self.limit
    }
}

/// The rows of `data.holdout_from`. One without a time is trained on.
pub struct LatestRows {
    /// Among the parser's values.
    place: usize,
    least: f64,
}

impl LatestRows {
    pub fn of(job: &Job) -> Option<Self> {
        let from = job.holdout_from()?;
        let at = job.features.iter().position(|it| it.name == from.feature)?;
        Some(Self {
            place: job.features[..at].iter().map(FeatureSpec::width).sum(),
            least: match from.value {
                Threshold::Number(number) => job.features[at].transformed(number),
                Threshold::Date(_) => date_part(from.value.clock()?, DatePart::Days),
            },
        })
    }

    pub fn has(&self, row: &ParsedRow) -> bool {
        matches!(row.values[self.place], Value::Number(number) if number >= self.least)
    }
}

/// The rows that format 1 held out of a job's file of this number: one from each run of about
/// 1 / share rows. `held_out` are their blocks.
pub fn rows_by_position(seed: u64, share: f64, file: u64, held_out: &Blocks) -> RowSet {
    const MILLION: u128 = 1_000_000;
    let seed = mix(mix(seed, STREAM), file);
    let per_million = ((share * MILLION as f64).round() as u128).clamp(100, MILLION);
    let start = |run: u64| (u128::from(run) * MILLION).div_ceil(per_million) as u64;
    let mut rows = RowSetBuilder::default();
    // A damaged survey is reported when its files are opened.
    for run in (0..held_out.rows).take_while(|_| held_out.is_consistent()) {
        rows.push(start(run) + mix(seed, run) % (start(run + 1) - start(run)));
    }
    rows.finish()
}
