//! `gradwell predict`: a trained model's answer for each row, as CSV.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::trained::{Trained, to_stdout, use_every_core};
use crate::model::{Model, Workspace};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// A file, folder or glob in the format of the job's data; it needs no labels
    pub data: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    use_every_core();
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let trained = Trained::open(&args.model_dir)?;
    let batches = trained.batches(&args.data, false)?;
    let mut workspace = Workspace::default();
    write_rows(out, &[trained.model.prediction_columns()])?;
    for batch in batches {
        write_rows(out, &trained.run(Model::predict, &mut workspace, &batch?))?;
    }
    Ok(())
}

/// Goes through memory, since the CSV writer's errors would hide a closed pipe.
fn write_rows(out: &mut dyn Write, rows: &[Vec<String>]) -> Result<()> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    for row in rows {
        csv.write_record(row)?;
    }
    Ok(out.write_all(&csv.into_inner()?)?)
}
