//! What this process's own command line says of Python. No job from a peer or a `model_dir` can
//! choose the file that runs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::json;
use tracing::warn;

use super::describe;
use super::supervisor::{Setup, Supervisor};
use crate::data::Schema;
use crate::job::{self, Job};
use crate::storage;

pub const TRAIN: &str = "train";
pub const EVAL: &str = "eval";
const MAX_FILE_BYTES: u64 = 64 << 20;

/// What a process runs the file for. Unless it trains, its code may differ from the workers'.
#[derive(Default, PartialEq)]
pub(super) enum Purpose {
    #[default]
    Train,
    /// It reads only this split.
    Score(String),
    /// It reads no split.
    Serve,
}

/// The default can run no Python model.
#[derive(Default)]
pub struct Python {
    file: Option<PathBuf>,
    interpreter: PathBuf,
    /// The child's working directory.
    folder: PathBuf,
    device: String,
    /// For a job that has not fixed them.
    threads: usize,
    pub(super) purpose: Purpose,
    /// Read once, so that every child runs the same code.
    source: OnceLock<Arc<Vec<u8>>>,
    /// It serves the survey, the description and the training, since a start takes seconds.
    running: Mutex<Option<Arc<Supervisor>>>,
}

impl Python {
    /// `job` was read from `config`, and its data starts at `data_root`. Reads nothing yet, since a
    /// ps or a coordinator need not have the file.
    pub fn new(
        job: &Job,
        config: &Path,
        data_root: &Path,
        interpreter: Option<&Path>,
        threads: usize,
    ) -> Result<Self> {
        let config = std::path::absolute(config)?;
        let job_folder = config.parent().unwrap_or(&config);
        let reads_there = job.has_dataset() && !storage::is_remote(data_root) && data_root.is_dir();
        let interpreter = interpreter.unwrap_or("python3".as_ref());
        Ok(Self {
            file: job.model.python.as_ref().map(|file| job_folder.join(file)),
            // A bare name is looked up in PATH.
            interpreter: match interpreter.components().count() {
                1 => interpreter.into(),
                _ => std::path::absolute(interpreter)?,
            },
            folder: if reads_there { data_root } else { job_folder }.into(),
            device: job.model.device.clone().unwrap_or("auto".into()),
            threads,
            ..Self::default()
        })
    }

    /// For the model of the job that was `trained`, from a command's flags.
    pub fn for_model(
        trained: &Job,
        config: Option<&Path>,
        data_root: Option<&Path>,
        interpreter: Option<&Path>,
    ) -> Result<Self> {
        let Some(config) = config.filter(|_| trained.is_python()) else {
            return Ok(Self::default());
        };
        let own = job::load(config, &[])?;
        ensure!(
            own.job.is_python(),
            "{} has no model.python; give the job file that the model was trained with",
            config.display()
        );
        if own.job.model.args != trained.model.args {
            warn!(
                "model.args in {} differs from what the model was trained with, which is used",
                config.display()
            );
        }
        let data_root = data_root.unwrap_or(&own.data_root);
        Self::new(&own.job, config, data_root, interpreter, 1)
    }

    /// For a process that only scores or predicts.
    pub fn for_split(self, split: &str) -> Self {
        Self {
            purpose: Purpose::Score(split.into()),
            ..self
        }
    }

    pub fn for_requests(self) -> Self {
        Self {
            purpose: Purpose::Serve,
            ..self
        }
    }

    pub fn stop(&self) {
        if let Some(supervisor) = self
            .running
            .try_lock()
            .and_then(|mut running| running.take())
        {
            supervisor.stop();
        }
    }

    fn source(&self) -> Result<(&Path, &Arc<Vec<u8>>)> {
        let file = self.file.as_deref().context(
            "the job's model is in Python, and a process runs only the file that its own job file names; give it --config",
        )?;
        if let Some(source) = self.source.get() {
            return Ok((file, source));
        }
        let mut bytes = Vec::new();
        File::open(file)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| {
                format!(
                    "cannot read {}; check model.python, which starts from the job file's folder",
                    file.display()
                )
            })?;
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "{} is larger than {} MiB; check model.python",
            file.display(),
            MAX_FILE_BYTES >> 20
        );
        Ok((file, self.source.get_or_init(|| Arc::new(bytes))))
    }

    pub(super) fn start(&self, job: &Job, schema: &Schema) -> Result<Arc<Supervisor>> {
        let (file, source) = self.source()?;
        let splits = match &self.purpose {
            Purpose::Train if job.has_dataset() => vec![TRAIN, EVAL],
            Purpose::Score(split) if job.has_dataset() => vec![&**split],
            _ => vec![],
        };
        let threads = job.model.threads.unwrap_or(self.threads);
        let setup = Setup {
            interpreter: self.interpreter.clone(),
            folder: self.folder.clone(),
            source: source.clone(),
            start: json!({
                "op": "start",
                "file": file.to_string_lossy(),
                "args": describe::args(job, schema),
                "seed": job.seed,
                "splits": splits,
                "threads": threads,
                "device": self.device,
                "deterministic": job.is_deterministic(),
            }),
            threads,
            loaders: if splits.is_empty() { 0 } else { job.loaders() },
            is_serving: self.purpose == Purpose::Serve,
            freeze: job.freeze.clone(),
            timeouts: job.timeouts,
        };
        let mut running = self.running.lock();
        match running
            .take()
            .filter(|supervisor| supervisor.setup == setup)
        {
            Some(supervisor) => Ok(running.insert(supervisor).clone()),
            None => Ok(running.insert(Arc::new(Supervisor::start(setup)?)).clone()),
        }
    }
}
