//! `gradwell export`: a trained model as files that need no gradwell.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

use super::trained::Trained;
use crate::export::Export;

const WRITE_BYTES: usize = 1 << 20;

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
    /// The file to write, or to replace. Large ONNX tables go to FILE.data
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let Trained {
        record,
        model,
        weights,
    } = Trained::open(&args.model_dir)?;
    let export = Export::new(&record.job, &record.survey, &model, &weights)?;
    let mut output = Output::new(args.output.clone());
    match args.format {
        Format::Safetensors => export.write_safetensors(&mut output)?,
        Format::Onnx => {
            let name = args.output.file_name().unwrap_or_default();
            let location = format!("{}.data", name.display());
            let mut beside = Output::new(args.output.with_file_name(&location));
            let is_stream = args.output.metadata().is_ok_and(|found| !found.is_file());
            beside.refusal = is_stream
                .then_some("the model needs a second file, so the first must be a plain one");
            output.write_all(&export.onnx()?.encode(&export, &location, &mut beside)?)?;
            beside.finish()?;
        }
    }
    output.finish()
}

/// A file that is made at its first byte and replaced in one step, so that a server watching it
/// never loads half of it.
struct Output {
    path: PathBuf,
    refusal: Option<&'static str>,
    file: Option<BufWriter<File>>,
    temporary: Option<TempPath>,
    bytes: u64,
}

impl Output {
    fn new(path: PathBuf) -> Self {
        Self {
            path,
            refusal: None,
            file: None,
            temporary: None,
            bytes: 0,
        }
    }

    fn open(&mut self) -> io::Result<File> {
        if let Some(refusal) = self.refusal {
            return Err(io::Error::other(refusal));
        }
        // A link, pipe or device such as /dev/stdout is written through, not replaced.
        if self
            .path
            .symlink_metadata()
            .is_ok_and(|found| !found.is_file())
        {
            return File::create(&self.path);
        }
        let path = std::path::absolute(&self.path)?;
        let folder = path.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(folder)?;
        let (file, temporary) = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?
            .into_parts();
        self.temporary = Some(temporary);
        Ok(file)
    }

    fn trouble(&self) -> String {
        format!("cannot write {}; check --output", self.path.display())
    }

    fn finish(mut self) -> Result<()> {
        let Some(mut file) = self.file.take() else {
            return Ok(());
        };
        file.flush().with_context(|| self.trouble())?;
        if let Some(temporary) = self.temporary.take() {
            file.get_ref().sync_all().with_context(|| self.trouble())?;
            temporary
                .persist(&self.path)
                .with_context(|| self.trouble())?;
        }
        tracing::info!("wrote {} ({} bytes)", self.path.display(), self.bytes);
        Ok(())
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut write = || {
            if self.file.is_none() {
                self.file = Some(BufWriter::with_capacity(WRITE_BYTES, self.open()?));
            }
            self.file.as_mut().map_or(Ok(0), |file| file.write(bytes))
        };
        let written = write().map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", self.trouble()))
        })?;
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.as_mut().map_or(Ok(()), BufWriter::flush)
    }
}
