//! What a job's features and its survey tell the model about a batch.

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schema {
    pub inputs: Vec<InputSchema>,
    /// `None` for a job without data, or a Python model without `data.label`.
    pub label: Option<LabelSchema>,
    /// Each of `data.extra_labels`, with its column.
    pub extra_labels: Vec<(String, LabelSchema)>,
    /// The job has `data.group`.
    pub has_groups: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InputSchema {
    /// The feature's name in the job.
    pub name: String,
    pub kind: InputKind,
    /// A row may have several ids, and weights for them.
    pub is_list: bool,
    /// A number with `boundaries`, which comes with its linear pieces.
    pub is_piecewise: bool,
    /// The number of ids at the first training, which a warm start that appends to a vocabulary keeps.
    /// What depends on it, and not on the size, keeps its form from day to day.
    pub first_size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputKind {
    /// The shape of one row: `[1]` for a number, `[28, 28, 1]` for an image.
    Dense { shape: Vec<usize> },
    /// Ids lie below `size`, where there is one.
    Categorical { size: Option<u64> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum LabelSchema {
    Number,
    /// Names as the user wrote them, by class number. With two classes, 1 is the positive one.
    Classes(Vec<String>),
}
