//! Which rows each step trains on: a pure function of the survey, the seed and the job.
//!
//! A step has one batch in each lane, and async training has one lane. Steps never span two
//! epochs, so some lanes of an epoch's last step may be empty. A task is one lane's share of a run
//! of steps. With local steps, read "batch" as a window of them.

mod order;
#[cfg(test)]
mod tests;

use std::ops::Range;

use crate::data::{Span, Split, Survey, picture_feature};
use crate::job::{FeatureType, Job};
use crate::kernels::{mix, shuffle};
use crate::protocol::Ledger;
use order::BlockOrders;

/// Enough tasks to share an epoch, yet few enough that each draws on many blocks.
const TASKS_PER_EPOCH: u64 = 8;
/// Of its batches. A worker holds two tasks for each of its lanes.
const MAX_TASK_BYTES: u64 = 12 << 20;
const MAX_TASK_STEPS: u64 = 512;
const MAX_EVAL_BATCH_ROWS: u64 = 2048;
/// A convolution's activations are many times the size of its images.
const MAX_EVAL_BATCH_IMAGES: u64 = 256;
const ROW_SHUFFLE: u64 = 2;

pub struct Plan {
    seed: Option<u64>,
    batch_size: u64,
    window: u64,
    lanes: u64,
    /// Zero for a job without data, which has one endless epoch.
    rows: u64,
    epoch_steps: u64,
    task_steps: u64,
    steps: u64,
    train: BlockOrders,
    eval: BlockOrders,
    eval_batch_rows: u64,
}

/// The rows at positions `order` of the concatenated spans.
#[derive(Debug, Default, PartialEq)]
pub struct Selection {
    pub spans: Vec<Span>,
    pub order: Vec<u32>,
}

impl Selection {
    /// The blocks that hold the selected rows.
    pub fn blocks(&self) -> Vec<usize> {
        let mut start = 0;
        let holds_a_row = |span: &&Span| {
            let positions = start..start + span.rows.len() as u32;
            start = positions.end;
            self.order
                .iter()
                .any(|position| positions.contains(position))
        };
        self.spans
            .iter()
            .filter(holds_a_row)
            .map(|span| span.block)
            .collect()
    }
}

impl Plan {
    pub fn new(job: &Job, survey: &Survey) -> Self {
        let row_bytes = survey.batch_row_bytes(job) as u64;
        Self::from_blocks(
            job,
            survey.blocks(Split::Train),
            survey.blocks(Split::Eval),
            row_bytes,
        )
    }

    fn from_blocks(job: &Job, train: Vec<u32>, eval: Vec<u32>, row_bytes: u64) -> Self {
        let seed = job.train.shuffle.then_some(job.seed);
        // Any picture file costs as little to reach as the next, and much to decode.
        let by_row = picture_feature(job).is_some();
        let train = BlockOrders::new(train, seed, by_row);
        let rows = train.rows();
        let window = u64::from(job.train.local_steps);
        let batch_size = u64::from(job.train.batch_size) * window;
        let lanes = u64::from(job.train.batches_per_step.unwrap_or(1));
        let rows_in_budget = (MAX_TASK_BYTES / row_bytes.max(1)).max(1);
        let (epoch_steps, task_steps) = if rows == 0 {
            (u64::MAX, MAX_TASK_STEPS)
        } else {
            let epoch_steps = rows.div_ceil(batch_size * lanes);
            let task_rows = rows.div_ceil(TASKS_PER_EPOCH).min(rows_in_budget);
            let longest = if by_row {
                1
            } else {
                task_rows.div_ceil(batch_size).min(MAX_TASK_STEPS)
            };
            // Tasks of equal length, since a short last one would draw on few blocks.
            (
                epoch_steps,
                epoch_steps.div_ceil(epoch_steps.div_ceil(longest)),
            )
        };
        let steps = match (job.train.epochs, job.train.max_steps) {
            (None, Some(max_steps)) => max_steps,
            (epochs, max_steps) => epoch_steps
                .saturating_mul(epochs.unwrap_or(1))
                .min(max_steps.unwrap_or(u64::MAX)),
        };
        Self {
            seed,
            batch_size,
            window,
            lanes,
            rows,
            epoch_steps,
            task_steps,
            steps,
            train,
            eval: BlockOrders::new(eval, None, false),
            eval_batch_rows: match u64::from(job.train.batch_size) {
                rows if by_row => rows,
                rows if job
                    .features
                    .iter()
                    .any(|feature| feature.kind == FeatureType::Image) =>
                {
                    rows_in_budget.min(rows.max(MAX_EVAL_BATCH_IMAGES))
                }
                _ => rows_in_budget.min(MAX_EVAL_BATCH_ROWS),
            },
        }
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn lanes(&self) -> u32 {
        self.lanes as u32
    }

    pub fn rows_per_epoch(&self) -> u64 {
        self.rows
    }

    pub fn task_steps(&self) -> u64 {
        self.task_steps
    }

    pub fn epoch_steps(&self) -> u64 {
        self.epoch_steps
    }

    pub fn epoch_of(&self, step: u64) -> u64 {
        step / self.epoch_steps
    }

    /// Whether the plan ends where `max_steps` says, not where its epochs do.
    pub fn is_cut_short(&self, job: &Job) -> bool {
        job.train
            .epochs
            .map_or(job.train.max_steps.is_some(), |epochs| {
                self.steps < self.epoch_steps.saturating_mul(epochs)
            })
    }

    /// The number of the first batch in a window.
    pub fn batch_number(&self, step: u64, lane: u32) -> u64 {
        (step * self.lanes + u64::from(lane)).wrapping_mul(self.window)
    }

    /// The steps of the task that `step` lies in. `max_steps` does not move its bounds.
    fn task(&self, step: u64) -> Range<u64> {
        let in_epoch = step % self.epoch_steps;
        let start = step - in_epoch % self.task_steps;
        let epoch_end = (step - in_epoch).saturating_add(self.epoch_steps);
        start..start.saturating_add(self.task_steps).min(epoch_end)
    }

    pub fn is_in_one_task(&self, steps: &Range<u64>) -> bool {
        !steps.is_empty() && steps.end <= self.task(steps.start).end
    }

    /// From `step` to the end of its task.
    pub fn rest_of_task(&self, step: u64) -> Range<u64> {
        step..self.task(step).end.min(self.steps)
    }

    fn rows_before(&self, step: u64) -> u64 {
        if self.rows == 0 {
            return step.saturating_mul(self.lanes * self.window);
        }
        let in_epoch = step % self.epoch_steps * self.lanes * self.batch_size;
        self.epoch_of(step)
            .saturating_mul(self.rows)
            .saturating_add(in_epoch)
    }

    pub fn rows_in(&self, steps: &Ledger) -> u64 {
        steps
            .ranges()
            .map(|run| self.rows_before(run.end) - self.rows_before(run.start))
            .sum()
    }

    /// The rows that `lane` trains on in `steps`, which lie in one task, batch after batch.
    pub fn select(&self, steps: Range<u64>, lane: u32) -> Selection {
        let task = self.task(steps.start);
        let epoch = self.epoch_of(task.start);
        let step_rows = self.lanes * self.batch_size;
        let first_row = task.start % self.epoch_steps * step_rows;
        let all_lanes = ((task.end - task.start) * step_rows).min(self.rows - first_row);
        let rows_below = |lane: u64| {
            let in_full_steps = all_lanes / step_rows * self.batch_size * lane;
            in_full_steps + (all_lanes % step_rows).min(lane * self.batch_size)
        };
        let (start, end) = (rows_below(lane.into()), rows_below(u64::from(lane) + 1));

        let mut order: Vec<u32> = (0..(end - start) as u32).collect();
        if let Some(seed) = self.seed {
            let task_name = self.batch_number(task.start, lane);
            shuffle(&mut order, mix(mix(seed, ROW_SHUFFLE), task_name));
        }
        let position =
            |step: u64| ((step - task.start) * self.batch_size).min(end - start) as usize;
        Selection {
            spans: self.train.spans(epoch, first_row + start..first_row + end),
            order: order[position(steps.start)..position(steps.end)].to_vec(),
        }
    }

    /// A job without data is evaluated by one forward pass.
    pub fn eval_batches(&self) -> usize {
        if self.rows == 0 {
            1
        } else {
            self.eval.rows().div_ceil(self.eval_batch_rows) as usize
        }
    }

    pub fn select_eval(&self, batch: usize) -> Selection {
        let start = batch as u64 * self.eval_batch_rows;
        let end = (start + self.eval_batch_rows).min(self.eval.rows());
        Selection {
            spans: self.eval.spans(0, start..end),
            order: (0..(end - start) as u32).collect(),
        }
    }
}
