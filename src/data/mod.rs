//! From files to batches.
//!
//! A format (`csv`, `jsonl`, `parquet`, `tfrecord`, `libsvm`, `idx`) yields records of text,
//! `header` finds the job's columns among them,
//! `parse` checks their cells, and `reader` joins the three.
//! The survey (`scan`, `survey`) reads through it once to count and measure. Training (`dataset`)
//! and scoring (`stream`) read through it again, and `encode` turns their rows into batches.

mod batch;
mod blocks;
mod cell;
mod criteo;
mod csv;
mod dataset;
mod date;
mod encode;
mod files;
mod finder;
mod fingerprint;
mod folder;
mod gallery;
mod hashing;
mod header;
mod holdout;
mod idx;
mod inherit;
mod jsonl;
mod layout;
mod libsvm;
mod lines;
mod list;
mod number;
mod parquet;
mod parse;
mod reader;
mod record;
mod remote;
mod sample;
mod scan;
mod schema;
mod scratch;
mod spelling;
mod stream;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod tfrecord;
mod unpack;

use anyhow::{Context, Result};

use crate::job::{DataSpec, Job};

pub use batch::{Batch, Input, Span};
pub use cell::read_id;
pub use csv::DELIMITERS;
pub use dataset::Dataset;
pub use date::read_date;
pub use encode::recipe::{Encoding, Recipe, ScaledColumn, recipes};
pub use files::{FileName, Split, list_files};
pub use folder::{PATH_COLUMN, pictures_at};
pub use gallery::{picture_feature, read_picture_file};
pub use hashing::LANES as CROSS_LANES;
pub use list::{ITEM_MARK, split_list};
pub use number::{NotRead, Notation};
pub use parquet::is_guarded;
pub use record::is_total;
pub use sample::{Hints, Sample};
pub use scan::{FileSurvey, survey_file};
pub use schema::{InputKind, InputSchema, LabelSchema, Schema};
pub use spelling::loose;
pub use stream::{Stream, stream};
pub use survey::Survey;

fn data_of(job: &Job) -> Result<&DataSpec> {
    job.data
        .as_ref()
        .context("this job has no data section, so it cannot read files")
}
