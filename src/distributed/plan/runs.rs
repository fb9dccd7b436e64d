//! How a large data set is shuffled: in runs of blocks, so that a task touches few files and pages.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{TASKS_PER_EPOCH, usual_task_rows};
use crate::job::Job;
use crate::kernels::mix;

/// Fewer rows cost every worker little to read.
const LEAST_ROWS: u64 = 100_000;
const LEAST_RUNS: u64 = 4096;
const LEAST_RUNS_PER_TASK: u64 = 64;
/// Files are taken whole if a task can have the least of these, and it grows towards the most.
const FILES_PER_TASK: (u64, u64) = (7, 32);
/// With fewer files of a class in each task, its share would swing from task to task and cost accuracy.
const LEAST_FILES_PER_CLASS: f64 = 6.0;
const MAX_GROWN_TASK_BYTES: u64 = 64 << 20;
const MAX_GROWN_TASK_STEPS: u64 = 8192;

/// In rows. They are chosen once and stored, so a job keeps its plan whatever a later version would choose.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Runs {
    /// A file up to this size is one run.
    pub whole_file: u64,
    /// The runs of a larger one are about this long, and at least a block.
    pub run: u64,
    /// The tasks of a step's lanes have at least so many together.
    pub task: u64,
}

impl Runs {
    /// From the rows in each file, and the mean size of one in a batch. If a class has files of its
    /// own, `class_files` is how many the one with the fewest has.
    pub fn choose(
        job: &Job,
        mut files: Vec<u64>,
        row_bytes: u64,
        class_files: Option<f64>,
    ) -> Option<Self> {
        let rows: u64 = files.iter().sum();
        if rows < LEAST_ROWS || job.image_feature().is_some() {
            return None;
        }
        files.sort_unstable();
        let mut in_smaller = 0;
        let median = files.into_iter().find(|file| {
            in_smaller += file;
            2 * in_smaller >= rows
        })?;
        let batch_size = u64::from(job.train.batch_size) * u64::from(job.train.local_steps);
        let usual = usual_task_rows(rows, row_bytes, batch_size);
        let longest = (rows.div_ceil(TASKS_PER_EPOCH))
            .min(MAX_GROWN_TASK_BYTES / row_bytes.max(1))
            .min(MAX_GROWN_TASK_STEPS * batch_size);
        let grown = (FILES_PER_TASK.1 * median).min(longest).max(usual);
        let is_mixed = class_files
            .is_none_or(|files| files * grown as f64 >= LEAST_FILES_PER_CLASS * rows as f64);
        let task = if is_mixed && FILES_PER_TASK.0 * median <= longest {
            grown
        } else {
            usual
        };
        Some(Self {
            whole_file: if is_mixed { task / FILES_PER_TASK.0 } else { 0 },
            run: (usual / LEAST_RUNS_PER_TASK).min(rows / LEAST_RUNS),
            task,
        })
    }

    pub(super) fn is_whole(&self, blocks: &[u32]) -> bool {
        rows_of(blocks) <= self.whole_file
    }

    /// The blocks of each run, numbered through all files.
    pub(super) fn cut(&self, files: &[Vec<u32>]) -> Vec<Range<usize>> {
        let (mut runs, mut end) = (Vec::new(), 0);
        for blocks in files.iter().filter(|blocks| !blocks.is_empty()) {
            let length = match self.is_whole(blocks) {
                true => blocks.len(),
                false => (self.run / u64::from(blocks[0].max(1))).max(1) as usize,
            };
            for run in blocks.chunks(length) {
                runs.push(end..end + run.len());
                end += run.len();
            }
        }
        runs
    }
}

pub(super) fn rows_of(blocks: &[u32]) -> u64 {
    blocks.iter().copied().map(u64::from).sum()
}

/// A random order in which any stretch takes evenly from both halves, from their halves, and so on.
/// A few runs of a sorted file then have its classes in nearly the right shares.
pub(super) fn stratified(places: Range<usize>, seed: u64) -> Vec<usize> {
    if places.len() <= 1 {
        return places.collect();
    }
    let Range { start, end } = places;
    let lower_is_first = mix(mix(seed, start as u64), end as u64) & 1 == 0;
    // The half that comes first has the odd one.
    let middle = start + (end - start + usize::from(lower_is_first)) / 2;
    let [mut first, mut second] = [start..middle, middle..end].map(|half| stratified(half, seed));
    if !lower_is_first {
        std::mem::swap(&mut first, &mut second);
    }
    let in_turn = |at: usize| [&first, &second][at % 2][at / 2];
    (0..end - start).map(in_turn).collect()
}
