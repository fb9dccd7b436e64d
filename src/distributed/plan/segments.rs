//! With `data.follow`, each new file adds a segment to the plan's end: one pass over its rows.

use std::ops::Range;
use std::sync::Arc;

use super::order::BlockOrders;
use super::{Epochs, MAX_TASK_STEPS, Plan, even_task_steps, rows_in_budget};
use crate::distributed::protocol::{Ledger, Segment};

impl Plan {
    /// Gives the segment's steps. A file without rows has no segment.
    pub fn append(&mut self, rows: u64, row_bytes: u64) -> Range<u64> {
        let last = self.segments.last();
        let start = last.map_or(self.first_steps, |last| last.first_step + last.epoch_steps);
        let segment = Epochs {
            earlier_rows: self.rows_before(start),
            ..self.segment(start, rows, row_bytes)
        };
        let end = start + segment.epoch_steps;
        self.segments.push(segment);
        self.steps = end.min(self.most_steps);
        start..end
    }

    /// Whether a new file would add steps.
    pub fn can_grow(&self) -> bool {
        self.steps < self.most_steps
    }

    /// The steps before the first segment.
    pub fn first_steps(&self) -> u64 {
        self.first_steps
    }

    /// These steps have no rows from now on.
    pub fn lose(&mut self, steps: &Ledger) {
        self.lost.add_all(steps);
    }

    /// A worker's plan for the steps of one segment. `self` has none.
    pub fn of_segment(&self, segment: &Segment) -> Self {
        let train = self.segment(segment.first_step, segment.rows, segment.row_bytes);
        Self {
            steps: (train.first_step + train.epoch_steps).min(self.most_steps),
            train,
            ..self.clone()
        }
    }

    /// Such a plan, with the rows in each of the file's blocks, so that it can select them.
    pub fn with_blocks(mut self, blocks: Vec<u32>) -> Self {
        let orders = BlockOrders::new(blocks, self.seed, self.by_row);
        self.train.orders = Some(Arc::new(orders));
        self
    }

    /// Its tasks are as long as memory allows, since a small file is no use in eighths.
    fn segment(&self, first_step: u64, rows: u64, row_bytes: u64) -> Epochs {
        let epoch_steps = rows.div_ceil(self.batch_size * self.lanes).max(1);
        let longest = match self.by_row {
            true => 1,
            false => (rows_in_budget(row_bytes).div_ceil(self.batch_size)).min(MAX_TASK_STEPS),
        };
        Epochs {
            first_step,
            first_epoch: self.epoch_of(self.first_steps - 1),
            earlier_rows: 0,
            rows,
            epoch_steps,
            task_steps: even_task_steps(epoch_steps, longest),
            has_whole_files: false,
            orders: None,
        }
    }
}
