//! Encoded rows, as the model takes them.

use std::ops::Range;

/// Consecutive good rows of one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub block: usize,
    pub rows: Range<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub rows: usize,
    /// One for each of the schema's inputs, in its order.
    pub inputs: Vec<Input>,
    /// A target or a class number for each row. Empty when the rows have no labels.
    pub labels: Vec<f32>,
    /// How much each row counts. Empty when every row counts once.
    pub weights: Vec<f32>,
    /// Like `labels`, for each of the schema's extra labels.
    pub extra_labels: Vec<Vec<f32>>,
    /// A key for each row's `data.group`. Empty without that, or without labels.
    pub groups: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// Row after row, channels last.
    Dense(Vec<f32>),
    /// Row `r` has `ids[offsets[r]..offsets[r + 1]]`, which is empty for a missing value.
    Categorical {
        offsets: Vec<u32>,
        ids: Vec<u64>,
        /// One for each id. Empty when all are 1.
        weights: Vec<f32>,
    },
}

impl Batch {
    pub fn weight(&self, row: usize) -> f32 {
        self.weights.get(row).copied().unwrap_or(1.0)
    }

    /// What a job without data trains on. It counts as one row.
    pub fn without_data() -> Self {
        Self {
            rows: 1,
            ..Self::default()
        }
    }
}
