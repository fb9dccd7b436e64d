//! From files to batches.
//!
//! A format (`csv`, `idx`) yields records, `parse` checks their cells, and `reader` joins the two.
//! The survey (`scan`, `survey`) reads through it once to count and measure. Training (`dataset`)
//! and scoring (`stream`) read through it again, and `encode` turns their rows into batches.

mod batch;
mod blocks;
mod csv;
mod dataset;
mod encode;
mod files;
mod fingerprint;
mod hashing;
mod holdout;
mod idx;
mod parse;
mod reader;
mod record;
mod scan;
mod schema;
mod stream;
mod survey;
#[cfg(test)]
mod tests;
mod unpack;

use anyhow::{Context, Result};

use crate::job::{DataSpec, Job};

pub use batch::{Batch, Input, Span};
pub use dataset::Dataset;
pub use encode::recipe::{Encoding, Recipe, ScaledColumn, recipes};
pub use files::{FileName, Split, list_files};
pub use hashing::LANES as CROSS_LANES;
pub use scan::{FileSurvey, survey_file};
pub use schema::{InputKind, InputSchema, LabelSchema, Schema};
pub use stream::stream;
pub use survey::Survey;

fn data_of(job: &Job) -> Result<&DataSpec> {
    job.data
        .as_ref()
        .context("this job has no data section, so it cannot read files")
}
