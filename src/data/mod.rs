//! From files to batches, in four stages: `source` → `format` → `survey` → `encode`. Each imports
//! only the earlier ones. `images` reads from `source` and serves the other three.
//!
//! Four readers drive the stages: `dataset` for training, `stream` for `eval` and `predict`,
//! `instances` for `serve`, and `sample` for `init`. The model sees only `batch` and `schema`.

mod batch;
mod dataset;
mod encode;
mod fetch;
mod format;
mod guard;
pub mod images;
mod instances;
mod open_file;
mod sample;
mod schema;
mod shuffle;
mod source;
mod spill;
mod stream;
mod survey;
#[cfg(test)]
pub mod tests;

pub use batch::{Batch, Input, Items, Ragged};
pub use dataset::Dataset;
pub use encode::{
    Encoding, FeatureEncoding, Pieces, Ramp, ScaledColumn, feature_encodings, twin_of,
};
pub use format::{
    BOOLEANS, CROSS_HALVES, DATE_FORMATS, DELIMITERS, Hints, ITEM_MARK, MAX_EXACT_FLOAT, NameIndex,
    NumberError, NumberFormat, PATH_COLUMN, TIMESTAMP_FORMATS, compose, date_part, is_infinity,
    is_number_or_truth, is_total, keys_of, loose, missing_numbers, missing_times, missing_words,
    read_clock, read_id, read_offset, read_other_form, split_list, unambiguous_mark, widen, words,
};
pub use guard::is_guarded;
pub use instances::{BadInstance, InstanceEncoder};
pub use sample::{READ_BYTES, Sample, SampleRow};
pub use schema::{InputKind, InputSchema, LabelSchema, Schema};
pub use shuffle::Shuffler;
pub use source::{
    Decoding, FileName, Lister, Split, has_image_extension, image_path, images_at, list_files,
    masked_crc,
};
pub use stream::{InputRow, Purpose, Stream, stream};
pub use survey::{
    NoRows, Survey, SurveyedFile, check_files, conventional_positive, is_constant, positive_class,
    rows_by_position, survey_file, survey_first_file, survey_training_rows, without_residue,
};
