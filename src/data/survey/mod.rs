//! The third stage: one pass over the files that counts rows, cuts them into blocks and gathers
//! statistics. Start with `scan`, which reads one file; `merged` joins the results.

mod blocks;
mod copies;
mod followed;
mod holdout;
mod images;
mod inherit;
mod merged;
mod positive;
mod row_hash;
mod row_set;
mod row_size;
mod scan;
mod totals;
mod written;

pub use blocks::Blocks;
pub use copies::{COMPARED_FILES, changed, check_files, surveyed_files};
pub use followed::survey_first_file;
pub use holdout::rows_by_position;
pub use merged::{NoRows, Survey};
pub use positive::{conventional_positive, positive_class};
pub use row_set::RowSet;
pub use row_size::{ID_BYTES, NUMBER_BYTES, feature_bytes, fixed_bytes};
pub use scan::{
    ColumnStats, SurveyedFile, feature_of_each_column, is_constant, survey_file,
    survey_training_rows, without_residue,
};
pub use written::Written;
