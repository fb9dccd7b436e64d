//! `gradwell export`: a trained model as one file that needs no gradwell.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

use super::trained::Trained;
use crate::export::Export;
use crate::storage::{Local, Storage};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// A graph from raw columns to the prediction, for onnxruntime
    Onnx,
    /// The weights, with a description of the features and layers
    Safetensors,
}

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  gradwell export --model_dir runs/census --format onnx --output census.onnx"
)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    model_dir: PathBuf,
    #[arg(long)]
    format: Format,
    /// The file to write, or to replace
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let Trained {
        record,
        model,
        store,
        ..
    } = Trained::open(&args.model_dir)?;
    let export = Export::new(&record.job, &record.survey, &model, &store)?;
    let bytes = match args.format {
        Format::Onnx => export.onnx()?,
        Format::Safetensors => export.safetensors()?,
    };
    let output = args.output.display();
    write(&args.output, &bytes)
        .with_context(|| format!("cannot write {output}; check --output"))?;
    tracing::info!("wrote {output} ({} bytes)", bytes.len());
    Ok(())
}

/// Replaces a file in one step, so that a server watching it never loads half a model.
fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A link, pipe or device such as /dev/stdout is written through, not replaced.
    let is_special = path.symlink_metadata().is_ok_and(|found| !found.is_file());
    let path = std::path::absolute(path)?;
    match (path.parent(), path.file_name().and_then(OsStr::to_str)) {
        (Some(folder), Some(name)) if !is_special => Local::new(folder).put(name, bytes),
        _ => fs::write(path, bytes),
    }
}
