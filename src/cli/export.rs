//! `gradwell export`: a trained model as files that need no gradwell.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempPath;
use xxhash_rust::xxh3::Xxh3;

use crate::distributed::checkpoint::{ModelDir, Reader};
use crate::export::Export;
use crate::job::{FeatureSpec, FeatureType};

const WRITE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// A graph from raw columns to the prediction, for onnxruntime
    Onnx,
    /// The weights, with a description of the features and layers; of a Python model, its state_dict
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
    /// The file to write, or to replace. Large ONNX tables go to FILE.HASH.data, and a Python model's tables to NAME.tables.safetensors
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let (record, manifest, weights) = ModelDir::at(&args.model_dir).open_model(Reader::open)?;
    let export = Export::new(&record, &weights).with_context(|| {
        format!(
            "checkpoint {} in {}",
            manifest.name,
            args.model_dir.display()
        )
    })?;
    let mut output = Output::new(args.output.clone());
    match args.format {
        Format::Safetensors if record.job.is_python() => {
            export.write_state_dict(&mut output)?;
            let mut beside = output.beside(args.output.with_extension("tables.safetensors"));
            if !manifest.layout.tables.is_empty() {
                export.write_safetensors(&mut beside)?;
            }
            beside.finish()?;
            output.finish()
        }
        Format::Onnx if record.job.is_python() => bail!(
            "the model is in Python; use --format safetensors, load that into the module, and call torch.onnx.export"
        ),
        Format::Safetensors => {
            export.write_safetensors(&mut output)?;
            output.finish()
        }
        Format::Onnx => {
            let is_hashed = |feature: &FeatureSpec| feature.kind == FeatureType::Hashed;
            if record.survey.lacks_spellings() && record.job.features.iter().any(is_hashed) {
                tracing::warn!(
                    "gradwell 0.1.0 did not note how this model's files spell their text; the graph agrees with predict only on hashed text that is composed (NFC)"
                );
            }
            write_onnx(&export, output)
        }
    }
}

/// The external data is named for its content, so that replacing the model replaces both at once.
fn write_onnx(export: &Export, mut output: Output) -> Result<()> {
    let (path, mut model) = (output.path.clone(), export.onnx()?);
    let name = path.file_name().unwrap_or_default().display().to_string();
    let mut beside = output.beside(path.with_file_name(format!("{name}.HASH.data")));
    model.place_tensors(export, &mut beside)?;
    let location = format!("{name}.{:016x}.data", beside.hash.digest());
    beside.path.set_file_name(&location);
    output.write_all(&model.encode(&location)?)?;
    beside.finish()?;
    output.finish()?;

    let escaped = glob::Pattern::escape(&path.to_string_lossy());
    for earlier in glob::glob(&format!("{escaped}.{}.data", "[0-9a-f]".repeat(16)))?.flatten() {
        if !earlier.ends_with(&location) {
            fs::remove_file(&earlier)
                .with_context(|| format!("cannot remove {}", earlier.display()))?;
        }
    }
    Ok(())
}

/// A file that is made at its first byte and replaced in one step, so that a server watching it
/// never loads half of it.
struct Output {
    path: PathBuf,
    refusal: Option<&'static str>,
    file: Option<BufWriter<File>>,
    temporary: Option<TempPath>,
    bytes: u64,
    hash: Xxh3,
}

impl Output {
    fn new(path: PathBuf) -> Self {
        Self {
            path,
            refusal: None,
            file: None,
            temporary: None,
            bytes: 0,
            hash: Xxh3::new(),
        }
    }

    /// A second file of the same model.
    fn beside(&self, path: PathBuf) -> Self {
        let is_stream = self.path.metadata().is_ok_and(|found| !found.is_file());
        Self {
            refusal: is_stream
                .then_some("the model needs a second file, so the first must be a plain one"),
            ..Self::new(path)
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

    fn failure(&self) -> String {
        format!("cannot write {}; check --output", self.path.display())
    }

    fn finish(mut self) -> Result<()> {
        let Some(mut file) = self.file.take() else {
            return Ok(());
        };
        file.flush().with_context(|| self.failure())?;
        if let Some(temporary) = self.temporary.take() {
            file.get_ref().sync_all().with_context(|| self.failure())?;
            temporary
                .persist(&self.path)
                .with_context(|| self.failure())?;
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
            io::Error::new(error.kind(), format!("{}: {error}", self.failure()))
        })?;
        self.bytes += written as u64;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.as_mut().map_or(Ok(()), BufWriter::flush)
    }
}
