//! `gradwell init`: prints a job for a user's data, or an example.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::stdout::print_lines;
use crate::init::{Corrections, example, infer_job, pretty};

pub const EXAMPLES: &str = "\
Examples:
  gradwell init sales.csv --label bought > job.json
  gradwell init 'logs/*.jsonl.zst' --label clicked --category shop,item --skip comment
  gradwell init digits.csv --label 65                  a file without a header: its 65th column
  gradwell init clicks/ --label clicked --follow       also trains each file that arrives later
  gradwell init photos/                                a folder of images for each class
  gradwell init --example census --save_data data > job.json";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// A file, folder or glob of CSV, TSV, JSON Lines, Parquet, TFRecord or LIBSVM, here or on S3; or a folder of class folders of images
    #[arg(required_unless_present = "example")]
    data: Option<PathBuf>,
    /// The column to predict: its name, or its position from 1 (-1 is the last)
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    label: Option<String>,
    /// Rows to evaluate on [default: a share held out of DATA]
    #[arg(long, value_name = "DATA")]
    eval: Option<PathBuf>,
    /// Print a job that comes with gradwell
    #[arg(long, value_name = "NAME", conflicts_with_all = ["data", "label"])]
    #[arg(value_parser = example::names())]
    example: Option<String>,
    /// With --example: write its data or Python files to this folder, and point the job there [default for Python files: here]
    #[arg(long, value_name = "DIR", requires = "example")]
    save_data: Option<PathBuf>,
    #[command(flatten)]
    corrections: Corrections,
}

pub fn run(args: &Args) -> Result<()> {
    let text = match &args.example {
        Some(name) => example::job(name, args.save_data.as_deref())?,
        None => {
            let data = args
                .data
                .as_ref()
                .context("give the data: gradwell init DATA --label COLUMN")?;
            let (label, eval) = (args.label.as_deref(), args.eval.as_deref());
            pretty(&infer_job(data, label, eval, &args.corrections)?)
        }
    };
    print_lines(text.lines())
}
