//! Which rows each step trains on: a pure function of the blocks' row counts, the seed and the job.
//!
//! A step has one batch in each lane, and async training has one lane. Steps never span two
//! epochs, so some lanes of an epoch's last step may be empty. A task is one lane's share of a run
//! of steps. With local steps, read "batch" as a window of them.

mod order;
mod permutation;
mod runs;
mod segments;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use crate::distributed::protocol::Ledger;
use crate::job::{FeatureType, Job, ScheduleSteps};
use crate::kernels::{mix, shuffle};
use order::BlockOrders;
use permutation::permuted;
pub use runs::Runs;
use runs::rows_of;

/// Enough tasks to share an epoch, yet few enough that each draws on many blocks.
const TASKS_PER_EPOCH: u64 = 8;
/// Of its batches. A worker holds two tasks for each of its lanes.
const MAX_TASK_BYTES: u64 = 12 << 20;
const MAX_TASK_STEPS: u64 = 512;
const MAX_EVAL_BATCH_ROWS: u64 = 2048;
/// A convolution's activations are many times the size of its images.
const MAX_EVAL_BATCH_IMAGES: u64 = 256;
const ROW_SHUFFLE: u64 = 2;

#[derive(Clone)]
pub struct Plan {
    seed: Option<u64>,
    batch_size: u64,
    window: u64,
    lanes: u64,
    /// Any image file costs as little to reach as the next, and much to decode.
    by_row: bool,
    steps: u64,
    /// Those of the epochs, whatever `max_steps` says.
    first_steps: u64,
    /// The steps that it may come to have. Only segments add any.
    most_steps: u64,
    schedule_steps: ScheduleSteps,
    train: Epochs,
    /// Those of `train.refit_epochs`. The evaluation's blocks are numbered after the training ones.
    refit: Option<Epochs>,
    /// With `data.follow`: one epoch over each new file.
    segments: Vec<Epochs>,
    /// The steps whose file was lost before they were trained.
    lost: Ledger,
    eval: Arc<BlockOrders>,
    eval_batch_rows: u64,
}

/// A run of epochs over the same rows.
#[derive(Clone)]
struct Epochs {
    first_step: u64,
    first_epoch: u64,
    earlier_rows: u64,
    /// Of one epoch. Zero for a job without data, which has one endless epoch.
    rows: u64,
    epoch_steps: u64,
    task_steps: u64,
    /// Most rows lie in files that are one run each.
    has_whole_files: bool,
    /// Of a segment, only a worker that reads it has them.
    orders: Option<Arc<BlockOrders>>,
}

fn rows_in_budget(row_bytes: u64) -> u64 {
    (MAX_TASK_BYTES / row_bytes.max(1)).max(1)
}

fn usual_task_rows(rows: u64, row_bytes: u64, batch_size: u64) -> u64 {
    (rows.div_ceil(TASKS_PER_EPOCH))
        .min(rows_in_budget(row_bytes))
        .min(MAX_TASK_STEPS * batch_size)
}

/// Tasks are of equal length, since a short last one would draw on few blocks.
fn even_task_steps(epoch_steps: u64, longest: u64) -> u64 {
    epoch_steps.div_ceil(epoch_steps.div_ceil(longest))
}

impl Epochs {
    fn new(job: &Job, files: &[Vec<u32>], row_bytes: u64, runs: Option<Runs>) -> Self {
        let by_row = job.image_feature().is_some();
        let orders = BlockOrders::new(
            files.concat(),
            job.train.shuffle.then_some(job.seed),
            by_row,
        )
        .in_runs(runs.map(|runs| runs.cut(files)));
        let whole = files
            .iter()
            .filter(|file| runs.is_some_and(|runs| runs.is_whole(file)));
        let in_whole_files: u64 = whole.map(|file| rows_of(file)).sum();
        let rows = orders.rows();
        let batch_size = u64::from(job.train.batch_size) * u64::from(job.train.local_steps);
        let lanes = u64::from(job.train.batches_per_step.unwrap_or(1));
        let (epoch_steps, task_steps) = if rows == 0 {
            (u64::MAX, MAX_TASK_STEPS)
        } else {
            let epoch_steps = rows.div_ceil(batch_size * lanes);
            let task_rows = usual_task_rows(rows, row_bytes, batch_size)
                .max(runs.map_or(0, |runs| runs.task / lanes));
            let longest = if job.has_dataset() {
                job.loaders() as u64
            } else if by_row {
                1
            } else {
                task_rows.div_ceil(batch_size)
            };
            (epoch_steps, even_task_steps(epoch_steps, longest))
        };
        Self {
            first_step: 0,
            first_epoch: 0,
            earlier_rows: 0,
            rows,
            epoch_steps,
            task_steps,
            has_whole_files: 2 * in_whole_files > rows,
            orders: Some(Arc::new(orders)),
        }
    }

    fn whole_epochs_before(&self, step: u64) -> u64 {
        (step - self.first_step) / self.epoch_steps
    }

    fn in_epoch(&self, step: u64) -> u64 {
        (step - self.first_step) % self.epoch_steps
    }
}

/// Consecutive good rows of one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub block: usize,
    pub rows: Range<u32>,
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
    /// `train` and `eval` give the rows in each block of each file, and `row_bytes` the mean size of
    /// one in a batch.
    pub fn new(
        job: &Job,
        [train, eval]: [Vec<Vec<u32>>; 2],
        row_bytes: u64,
        runs: Option<Runs>,
    ) -> Self {
        let rows_in_budget = rows_in_budget(row_bytes);
        let all_files = (job.refit_epochs() > 0).then(|| [&train[..], &eval].concat());
        let train = Epochs::new(job, &train, row_bytes, runs);
        let epochs = job.train.epochs.unwrap_or(1);
        let first = train.epoch_steps.saturating_mul(epochs);
        let refit = all_files.map(|files| Epochs {
            first_step: first,
            first_epoch: epochs,
            earlier_rows: train.rows.saturating_mul(epochs),
            ..Epochs::new(job, &files, row_bytes, runs)
        });
        let refit_steps =
            (refit.as_ref()).map_or(0, |it| it.epoch_steps.saturating_mul(job.refit_epochs()));
        let steps = match (job.train.epochs, job.train.max_steps) {
            (None, Some(max_steps)) if !job.follows() => max_steps,
            (_, max_steps) => first
                .saturating_add(refit_steps)
                .min(max_steps.unwrap_or(u64::MAX)),
        };
        let window = u64::from(job.train.local_steps);
        Self {
            seed: job.train.shuffle.then_some(job.seed),
            batch_size: u64::from(job.train.batch_size) * window,
            window,
            lanes: u64::from(job.train.batches_per_step.unwrap_or(1)),
            by_row: job.image_feature().is_some(),
            steps,
            first_steps: first,
            most_steps: match job.follows() {
                true => job.train.max_steps.unwrap_or(u64::MAX),
                false => steps,
            },
            schedule_steps: match job.train.epochs {
                Some(_) if train.rows > 0 => ScheduleSteps {
                    first,
                    refit: refit_steps,
                },
                _ => steps.into(),
            },
            train,
            refit,
            segments: Vec::new(),
            lost: Ledger::default(),
            eval: Arc::new(BlockOrders::new(eval.concat(), None, false)),
            eval_batch_rows: match u64::from(job.train.batch_size) {
                rows if job.image_feature().is_some() || job.is_python() => rows,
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

    /// How long a schedule without a length of its own lasts. `max_steps` does not shorten the
    /// epochs here, so a job that it interrupts goes on with the same rates.
    pub fn schedule_steps(&self) -> ScheduleSteps {
        self.schedule_steps
    }

    /// Steps that were trained beyond the end would leave some rows counted more often than others.
    pub fn refuse_ending_before(&self, reached: u64) -> anyhow::Result<()> {
        anyhow::ensure!(
            reached <= self.most_steps,
            "the job has reached step {reached}, but would now end at step {}; raise train.epochs \
             or train.max_steps, or choose another --model_dir",
            self.most_steps
        );
        Ok(())
    }

    pub fn lanes(&self) -> u32 {
        self.lanes as u32
    }

    /// The step after which the held-out rows are trained on, and so can no longer be scored.
    pub fn last_scored_step(&self) -> u64 {
        self.refit.as_ref().map_or(u64::MAX, |it| it.first_step)
    }

    pub fn eval_rows(&self) -> u64 {
        self.eval.rows()
    }

    fn epochs_at(&self, step: u64) -> &Epochs {
        let refit = self.refit.as_ref().filter(|it| step >= it.first_step);
        let begun = self.segments.partition_point(|it| it.first_step <= step);
        (self.segments[..begun].last().or(refit)).unwrap_or(&self.train)
    }

    /// Like the next, of the epochs before any refit or segment.
    pub fn rows_per_epoch(&self) -> u64 {
        self.train.rows
    }

    pub fn epoch_steps(&self) -> u64 {
        self.train.epoch_steps
    }

    /// The length of a whole task near this step.
    pub fn task_steps(&self, step: u64) -> u64 {
        self.epochs_at(step).task_steps
    }

    /// Whether a task near this step has files of its own, which whoever takes a part of it must read again.
    pub fn has_whole_files(&self, step: u64) -> bool {
        self.epochs_at(step).has_whole_files
    }

    pub fn epoch_of(&self, step: u64) -> u64 {
        let epochs = self.epochs_at(step);
        epochs.first_epoch + epochs.whole_epochs_before(step)
    }

    /// How many epochs have begun once so many steps are done, and at least 1.
    pub fn epochs_begun(&self, steps: u64) -> u64 {
        self.epoch_of(steps.saturating_sub(1)) + 1
    }

    /// Whether the plan ends where `max_steps` says, not where its epochs do.
    pub fn is_cut_short(&self, job: &Job) -> bool {
        match job.train.epochs {
            Some(_) => self.steps < self.first_steps.saturating_add(self.schedule_steps.refit),
            None => job.train.max_steps.is_some(),
        }
    }

    /// The number of the first batch in a window.
    pub fn batch_number(&self, step: u64, lane: u32) -> u64 {
        (step * self.lanes + u64::from(lane)).wrapping_mul(self.window)
    }

    /// The steps of the task that `step` lies in. `max_steps` does not move its bounds.
    fn task(&self, step: u64) -> Range<u64> {
        let epochs = self.epochs_at(step);
        let in_epoch = epochs.in_epoch(step);
        let start = step - in_epoch % epochs.task_steps;
        let epoch_end = (step - in_epoch).saturating_add(epochs.epoch_steps);
        start..start.saturating_add(epochs.task_steps).min(epoch_end)
    }

    pub fn is_in_one_task(&self, steps: &Range<u64>) -> bool {
        !steps.is_empty() && steps.end <= self.task(steps.start).end
    }

    /// From `step` to the end of its task.
    pub fn rest_of_task(&self, step: u64) -> Range<u64> {
        step..self.task(step).end.min(self.steps)
    }

    fn rows_before(&self, step: u64) -> u64 {
        let epochs = self.epochs_at(step);
        if epochs.rows == 0 {
            return step.saturating_mul(self.lanes * self.window);
        }
        let in_epoch = epochs.in_epoch(step) * self.lanes * self.batch_size;
        (epochs.whole_epochs_before(step))
            .saturating_mul(epochs.rows)
            .saturating_add(epochs.earlier_rows + in_epoch)
    }

    pub fn rows_in(&self, steps: &Ledger) -> u64 {
        let rows = |run: Range<u64>| self.rows_before(run.end) - self.rows_before(run.start);
        steps.without(&self.lost).ranges().map(rows).sum()
    }

    /// The rows that `lane` trains on in `steps`, which lie in one task, batch after batch.
    pub fn select(&self, steps: Range<u64>, lane: u32) -> Selection {
        let task = self.task(steps.start);
        let (epochs, epoch) = (self.epochs_at(task.start), self.epoch_of(task.start));
        let step_rows = self.lanes * self.batch_size;
        let first_row = epochs.in_epoch(task.start) * step_rows;
        let all_lanes = ((task.end - task.start) * step_rows).min(epochs.rows - first_row);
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
            spans: (epochs.orders.as_ref()).map_or_else(Vec::new, |orders| {
                orders.spans(epoch, first_row + start..first_row + end)
            }),
            order: order[position(steps.start)..position(steps.end)].to_vec(),
        }
    }

    /// In place of [`Self::select`], for rows that are read by index. Tasks have no bearing on it.
    pub fn indices(&self, step: u64, lane: u32) -> Vec<u64> {
        let start = (self.train.in_epoch(step) * self.lanes + u64::from(lane)) * self.batch_size;
        let seed = (self.seed).map(|seed| mix(mix(seed, ROW_SHUFFLE), self.epoch_of(step)));
        let index = |at| seed.map_or(at, |seed| permuted(at, self.train.rows, seed));
        (start..self.train.rows.min(start + self.batch_size))
            .map(index)
            .collect()
    }

    pub fn eval_indices(&self, batch: usize) -> Range<u64> {
        let start = batch as u64 * self.eval_batch_rows;
        start..(start + self.eval_batch_rows).min(self.eval.rows())
    }

    /// A job without data is evaluated by one forward pass.
    pub fn eval_batches(&self) -> usize {
        if self.train.rows == 0 {
            1
        } else {
            self.eval.rows().div_ceil(self.eval_batch_rows) as usize
        }
    }

    pub fn select_eval(&self, batch: usize) -> Selection {
        let Range { start, end } = self.eval_indices(batch);
        Selection {
            spans: self.eval.spans(0, start..end),
            order: (0..(end - start) as u32).collect(),
        }
    }
}
