//! Watches a `model_dir`, and swaps in the checkpoint that `predict` would take.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Context, Error, Result, ensure};
use tracing::{info, warn};

use super::Server;
use super::model::{ServedJob, ServedModel};
use crate::distributed::checkpoint::{CheckpointId, Claim, Damaged, Manifest, ModelDir, Reader};
use crate::engine::Python;
use crate::model::Record;
use crate::storage;

/// Between two looks at a folder on a disk, one on S3, and one in which no job has trained.
const LOCAL_PAUSE: Duration = Duration::from_millis(200);
const REMOTE_PAUSE: Duration = Duration::from_millis(500);
const COPY_PAUSE: Duration = Duration::from_secs(2);
/// What failed may be half copied, or get repaired. So it is tried again, after pauses that double.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub struct Source {
    pub model_dir: PathBuf,
    /// Names the code of a Python model.
    pub config: Option<PathBuf>,
    pub interpreter: Option<PathBuf>,
}

/// The folder's best or newest checkpoint. Its name is not enough, since each job uses the same.
#[derive(PartialEq)]
struct Offer {
    name: CheckpointId,
    /// `None` if it is damaged.
    manifest: Option<Manifest>,
    origin: Origin,
}

/// Tells whose a checkpoint is, if possible without `job.json`, which may be large.
#[derive(Clone, PartialEq)]
enum Origin {
    /// That of its leader, who writes the job before any checkpoint and never after.
    Claim(Claim),
    /// For one that was copied without the claims.
    Record(Option<Box<Record>>),
}

struct Attempt {
    offer: Offer,
    /// If it failed: when that was, and the pause until the next.
    failure: Option<(Instant, Duration)>,
}

pub struct Follower {
    source: Source,
    dir: ModelDir,
    server: Arc<Server>,
    /// The latest that was read. It may have no checkpoint yet.
    job: Option<Arc<ServedJob>>,
    /// The checkpoints that are known to be that job's.
    origin: Option<Origin>,
    last: Option<Attempt>,
    /// The job pruned the last offer while it was read.
    was_overtaken: bool,
    /// Earlier models, kept here so that no request has to free one.
    retired: Vec<Arc<ServedModel>>,
    /// What the log last said of why the folder's model is not served.
    reason: String,
}

impl Follower {
    pub fn new(source: Source, server: Arc<Server>) -> Self {
        Self {
            dir: ModelDir::at(&source.model_dir),
            source,
            server,
            job: None,
            origin: None,
            last: None,
            was_overtaken: false,
            retired: Vec::new(),
            reason: String::new(),
        }
    }

    /// Returns only with a mistake that shows at the start. Whatever goes wrong later may pass.
    pub fn run(mut self) -> Error {
        if let Err(error) = self.read_job() {
            return error;
        }
        loop {
            if let Err(error) = self.poll() {
                self.server.metrics.count_failed_load();
                if let Some(message) = self.news(format!("{error:#}")) {
                    warn!("{message}");
                }
            }
            self.retired.retain(|model| Arc::strong_count(model) > 1);
            thread::sleep(match self.last.as_ref().map(|last| &last.offer.origin) {
                Some(Origin::Record(_)) => COPY_PAUSE,
                _ if storage::is_remote(&self.source.model_dir) => REMOTE_PAUSE,
                _ => LOCAL_PAUSE,
            });
        }
    }

    fn poll(&mut self) -> Result<()> {
        let Some(offer) = self.offer()? else {
            let reason = format!("waiting for a checkpoint in {}", self.dir.describe());
            if let Some(message) = self.news(reason) {
                info!("{message}");
            }
            self.last = None;
            return Ok(());
        };
        let same = self.last.as_ref().filter(|last| last.offer == offer);
        let pause = match same.map(|last| last.failure) {
            None => FIRST_RETRY,
            Some(Some((time, pause))) if time.elapsed() >= pause => LAST_RETRY.min(2 * pause),
            Some(_) => return Ok(()),
        };
        let outcome = self.take_up(&offer);
        let failure = outcome.is_err().then(|| (Instant::now(), pause));
        self.last = Some(Attempt { offer, failure });
        outcome
    }

    /// A line for the log, unless it has had it.
    fn news(&mut self, reason: String) -> Option<String> {
        if mem::replace(&mut self.reason, reason) == self.reason {
            return None;
        }
        Some(match &mut *self.server.model.write() {
            Ok(model) => format!("still serving step {}: {}", model.step, self.reason),
            Err(reason) => {
                reason.clone_from(&self.reason);
                self.reason.clone()
            }
        })
    }

    fn served(&self) -> Option<Arc<ServedModel>> {
        self.server.model.read().clone().ok()
    }

    fn offer(&self) -> Result<Option<Offer>> {
        let name = match self.dir.best()? {
            None => self.dir.checkpoints()?.first().copied(),
            best => best,
        };
        let Some(name) = name else {
            return Ok(None);
        };
        let manifest = match self.dir.read_manifest(name) {
            Err(error) if error.is::<Damaged>() => None,
            manifest => Some(manifest?),
        };
        Ok(Some(Offer {
            name,
            manifest,
            origin: self.origin_of(name)?,
        }))
    }

    fn origin_of(&self, name: CheckpointId) -> Result<Origin> {
        Ok(match self.dir.read_claim(name.generation)? {
            Some(claim) => Origin::Claim(claim),
            None => Origin::Record(self.dir.record()?.map(Box::new)),
        })
    }

    /// Keeps the engine, and with it any Python process, unless the job has changed.
    fn read_job(&mut self) -> Result<Option<Arc<ServedJob>>> {
        self.origin = None;
        let Some(record) = self.dir.record()? else {
            return Ok(None);
        };
        if self.job.as_ref().is_none_or(|job| job.record != record) {
            let (config, interpreter) = (&self.source.config, &self.source.interpreter);
            let python =
                Python::for_model(&record.job, config.as_deref(), None, interpreter.as_deref())?;
            self.job = Some(ServedJob::new(record, python)?.into());
        }
        Ok(self.job.clone())
    }

    fn take_up(&mut self, offer: &Offer) -> Result<()> {
        let job = match self.origin.as_ref() == Some(&offer.origin) {
            true => self.job.clone(),
            false => self.read_job()?,
        };
        let job = job.with_context(|| format!("{} has no job.json", self.dir.describe()))?;
        let is_offered = |model: Arc<ServedModel>| {
            Arc::ptr_eq(&model.job, &job) && offer.manifest.as_ref() == Some(&model.manifest)
        };
        if self.served().is_some_and(is_offered) {
            self.origin = Some(offer.origin.clone());
            self.reason.clear();
            return Ok(());
        }
        let mut taken = None;
        if let Some((manifest, weights)) = self.read_weights(offer, &job.record)? {
            // The folder may have been given to another job meanwhile.
            let generation = manifest.name.generation;
            ensure!(
                self.origin_of(offer.name)? == offer.origin
                    && generation >= job.record.first_generation
                    && (generation == offer.name.generation
                        || self.dir.record()?.as_ref() == Some(&job.record)),
                "the job in {} was replaced while it was read",
                self.dir.describe()
            );
            (self.origin, taken) = (Some(offer.origin.clone()), Some(manifest.name));
            self.install(ServedModel::new(job, manifest, weights)?);
        }
        ensure!(
            taken == Some(offer.name) || self.offer()?.as_ref() != Some(offer),
            "checkpoint {} is damaged",
            offer.name
        );
        Ok(())
    }

    /// Of the offer, or of one that has followed it. Only the first model of a job may be any
    /// that stands in for a damaged one; later, the one that is served is as good.
    fn read_weights(
        &mut self,
        offer: &Offer,
        record: &Record,
    ) -> Result<Option<(Manifest, Reader)>> {
        let id = |record: &Record| (record.job_id.clone(), record.first_generation);
        let Some(served) = self
            .served()
            .filter(|model| id(&model.job.record) == id(record))
        else {
            let (_, manifest, weights) = self.dir.open_model(Reader::open)?;
            return Ok(Some((manifest, weights)));
        };
        // `read_model` copies a whole chain once it has lost a race with pruning, so it comes second.
        if let Some(manifest) = offer
            .manifest
            .as_ref()
            .filter(|_| !std::mem::take(&mut self.was_overtaken))
        {
            match served.trained.weights.updated(&self.dir, manifest) {
                Ok(weights) => return Ok(Some((manifest.clone(), weights))),
                Err(_) if self.offer()?.as_ref() != Some(offer) => {
                    self.was_overtaken = true;
                    return Ok(None);
                }
                Err(_) => {}
            }
        }
        let found = self.dir.read_model(|dir, manifest| {
            let name = manifest.name;
            let is_wanted = name == offer.name
                || (dir.best()?).map_or(name > served.manifest.name, |best| name == best);
            let read = || served.trained.weights.updated(dir, manifest);
            is_wanted.then(read).transpose()
        })?;
        Ok(found.and_then(|(manifest, weights)| Some((manifest, weights?))))
    }

    fn install(&mut self, model: ServedModel) {
        let (step, checkpoint) = (model.step, model.manifest.name.to_string());
        let earlier = mem::replace(&mut *self.server.model.write(), Ok(model.into()));
        self.retired.extend(earlier);
        self.reason.clear();
        self.server.metrics.count_load();
        info!(
            step,
            checkpoint, "serving step {step}, from checkpoint {checkpoint}"
        );
    }
}
