//! Encoded rows, as the model takes them.

use bytes::Bytes;
use ndarray::{ArrayD, Dimension, IxDyn};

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
    /// In place of all those, for the rows of a Python dataset.
    pub items: Option<Items>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Items {
    pub indices: Vec<u64>,
    /// What `collate` made of them, which only Python reads.
    pub pickled: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The rows, then the schema's shape, channels last. It is row-major.
    Dense(ArrayD<f32>),
    /// Row `r` has `ids[offsets[r]..offsets[r + 1]]`, which is empty for a missing value.
    Categorical {
        offsets: Vec<u32>,
        ids: Vec<u64>,
        /// One for each id. Empty when all are 1.
        weights: Vec<f32>,
    },
}

impl Input {
    pub fn dense(rows: usize, shape: &[usize], values: Vec<f32>) -> Self {
        let mut whole = IxDyn::zeros(1 + shape.len());
        whole[0] = rows;
        whole.slice_mut()[1..].copy_from_slice(shape);
        Self::Dense(ArrayD::from_shape_vec(whole, values).expect("each row has this shape"))
    }
}

/// A view of a categorical input, whose ids may be replaced by other items.
#[derive(Clone, Copy)]
pub struct Ragged<'a, T> {
    pub offsets: &'a [u32],
    pub items: &'a [T],
    pub weights: &'a [f32],
}

impl<'a, T> Ragged<'a, T> {
    pub fn skip_rows(self, rows: usize) -> Self {
        let offsets = &self.offsets[rows..];
        Self { offsets, ..self }
    }

    /// Each row's items, with their weights if any are given.
    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = (&'a [T], &'a [f32])> {
        self.offsets.windows(2).map(move |ends| {
            let range = ends[0] as usize..ends[1] as usize;
            let weights = self.weights.get(range.clone()).unwrap_or_default();
            (&self.items[range], weights)
        })
    }
}

impl Batch {
    /// The schema says that this input is dense.
    pub fn dense(&self, input: usize) -> &[f32] {
        match &self.inputs[input] {
            Input::Dense(values) => values.as_slice().expect("an input is row-major"),
            Input::Categorical { .. } => unreachable!("a batch follows its schema"),
        }
    }

    /// The schema says that this input is categorical.
    pub fn ids(&self, input: usize) -> Ragged<'_, u64> {
        match &self.inputs[input] {
            Input::Categorical {
                offsets,
                ids,
                weights,
            } => Ragged {
                offsets,
                items: ids,
                weights,
            },
            Input::Dense(_) => unreachable!("a batch follows its schema"),
        }
    }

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
