//! Writes the leader's training events into `model_dir`, on a thread of its own.
//!
//! Training never waits for these files and never fails because of them.

mod events;
mod histograms;
mod metrics;
mod mirror;
mod scores;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tracing::{debug, warn};

use super::history::{Kind, MetricRecord};
use super::live::LiveState;
use super::page;
use crate::distributed::checkpoint::{Manifest, ModelDir, SCORES};
use crate::distributed::control::TrainingEvent;
use crate::distributed::protocol::JobStatus;
use crate::storage::{self, Storage};
use events::EventFile;
use metrics::MetricsFile;
pub use metrics::latest_training;
use mirror::Mirror;
pub use scores::Score;
use scores::ScoreReader;

const REPORT: &str = "report.html";
/// Beyond this many waiting entries, those that only add a point or a note are dropped.
const MAX_WAITING: usize = 1024;
/// How long an exiting process waits for the files.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// Histograms, and looks for new scores, lie this many times as far apart as they take.
const PAUSE_FACTOR: u32 = 200;

/// Whether this file of a `model_dir` holds curves or scores.
pub fn is_of_curves(name: &str) -> bool {
    name == metrics::NAME || name.starts_with(events::PREFIX) || name.starts_with(SCORES)
}

pub enum Entry {
    TrainingEvent(TrainingEvent),
    Evaluated(u64, Value),
}

pub struct Recorder {
    entries: Option<mpsc::Sender<(Entry, SystemTime)>>,
    waiting: Arc<AtomicUsize>,
    /// Closes when the thread has written everything.
    finished: mpsc::Receiver<()>,
}

impl Recorder {
    pub fn start(live: Arc<LiveState>) -> Result<Self> {
        let (entries, queue) = mpsc::channel::<(Entry, SystemTime)>();
        let (finishing, finished) = mpsc::channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let count = waiting.clone();
        let write = move || {
            let (mut writer, _finishing) = (Writer::new(live), finishing);
            loop {
                match queue.recv_timeout(scores::SHORTEST_PAUSE) {
                    Ok((entry, time)) => {
                        let time = time.duration_since(SystemTime::UNIX_EPOCH);
                        let seconds = time.unwrap_or_default().as_millis() as f64 / 1e3;
                        let written = writer.write(entry, seconds);
                        writer.warn_once(written);
                        count.fetch_sub(1, Ordering::Relaxed);
                    }
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return writer.upload(|_| true),
                }
                writer.upload(Mirror::is_due);
                writer.look_for_scores();
            }
        };
        let thread = std::thread::Builder::new().name("monitor-files".into());
        thread.spawn(write).context("cannot start a thread")?;
        Ok(Self {
            entries: Some(entries),
            waiting,
            finished,
        })
    }

    pub fn add(&self, entry: Entry) {
        let is_needed = matches!(
            entry,
            Entry::TrainingEvent(
                TrainingEvent::Claimed { .. }
                    | TrainingEvent::Resumed(_)
                    | TrainingEvent::Ended { .. }
            )
        );
        let has_room = self.waiting.load(Ordering::Relaxed) < MAX_WAITING;
        if let Some(entries) = self.entries.as_ref().filter(|_| is_needed || has_room) {
            self.waiting.fetch_add(1, Ordering::Relaxed);
            drop(entries.send((entry, SystemTime::now())));
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.entries = None;
        if self.finished.recv_timeout(FLUSH_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            warn!("model_dir is slow, so its curves and {REPORT} may lack the end");
        }
    }
}

/// The files of one generation.
struct LeaderFiles {
    storage: Arc<dyn Storage>,
    mirror: Option<Mirror>,
    generation: u64,
    metrics: MetricsFile,
    events: EventFile,
    scores: ScoreReader,
    /// A checkpoint that has no histograms yet.
    pending: Option<Arc<Manifest>>,
}

impl LeaderFiles {
    fn open(model_dir: &Path, generation: u64) -> Result<Self> {
        let storage = storage::open(model_dir);
        let mirror = storage::is_remote(model_dir)
            .then(|| Mirror::new(&*storage, metrics::NAME))
            .transpose()?;
        let folder = mirror.as_ref().map_or(model_dir, Mirror::folder);
        Ok(Self {
            metrics: MetricsFile::new(folder),
            events: EventFile::new(folder, generation),
            scores: ScoreReader::default(),
            storage,
            mirror,
            generation,
            pending: None,
        })
    }

    /// A leader that wakes from a pause must not replace its successor's files.
    fn is_superseded(&self) -> Result<bool> {
        let last = ModelDir::new(self.storage.clone()).last_generation()?;
        Ok(last > Some(self.generation))
    }

    fn resume(&mut self, step: u64, time: f64, live: &LiveState) -> Result<()> {
        self.pending.take_if(|saved| saved.ledger.count() > step);
        let restarted = self.events.restart(step, time);
        let history = self.metrics.rewind(step)?;
        *live.history.lock() = history;
        self.scores = ScoreReader::default();
        restarted.and(self.scores.read(&*self.storage, step, live))
    }

    fn append(&mut self, record: &MetricRecord, live: &LiveState) -> Result<()> {
        if self.metrics.repeats(record) {
            return Ok(());
        }
        live.history.lock().add(record);
        let appended = self.metrics.append(record);
        self.events.scalars(record).and(appended)
    }

    /// Sets `next` to the earliest time for more of them.
    fn write_histograms(&mut self, time: f64, next: &mut Instant) -> Result<()> {
        let Some(manifest) = self.pending.take() else {
            return Ok(());
        };
        let began = Instant::now();
        let made = histograms::of_checkpoint(&ModelDir::new(self.storage.clone()), &manifest);
        *next = Instant::now() + began.elapsed() * PAUSE_FACTOR;
        match made {
            Ok(made) => return self.events.histograms(manifest.ledger.count(), time, made),
            // It may have been pruned meanwhile.
            Err(error) => debug!("no histograms of checkpoint {}: {error:#}", manifest.name),
        }
        Ok(())
    }

    /// Like the summary, a report is there only while the job is not running.
    fn remove_report(&self) -> Result<()> {
        if self.is_superseded()? {
            return Ok(());
        }
        let deleted = self.storage.delete(REPORT);
        deleted.with_context(|| format!("cannot delete {}/{REPORT}", self.storage.describe()))
    }

    fn write_report(&mut self, status: &JobStatus, live: &LiveState) -> Result<()> {
        if self.is_superseded()? {
            return Ok(());
        }
        // A leader that never trained has yet to load the curves.
        if !self.metrics.is_rewound() {
            let history = self.metrics.rewind(u64::MAX)?;
            *live.history.lock() = history;
        }
        let scored = self.scores.read(&*self.storage, u64::MAX, live);
        let html = page::saved(status, &live.history.lock());
        let written = self.storage.put(REPORT, html.as_bytes());
        written.with_context(|| format!("cannot write {}/{REPORT}", self.storage.describe()))?;
        scored
    }
}

struct Writer {
    live: Arc<LiveState>,
    files: Option<LeaderFiles>,
    next_histograms: Instant,
    has_warned: bool,
}

impl Writer {
    fn new(live: Arc<LiveState>) -> Self {
        Self {
            live,
            files: None,
            next_histograms: Instant::now(),
            has_warned: false,
        }
    }

    fn upload(&mut self, is_time: impl Fn(&Mirror) -> bool) {
        let is_wanted = |files: &&mut LeaderFiles| {
            files.metrics.is_rewound() && files.mirror.as_ref().is_some_and(&is_time)
        };
        let Some(files) = self.files.as_mut().filter(is_wanted) else {
            return;
        };
        let copied = match (files.is_superseded(), &mut files.mirror) {
            (Ok(false), Some(mirror)) => mirror.copy(&*files.storage),
            (Err(error), _) => Err(error),
            _ => return self.files = None,
        };
        self.warn_once(copied);
    }

    fn look_for_scores(&mut self) {
        let is_due = |files: &&mut LeaderFiles| files.metrics.is_rewound() && files.scores.is_due();
        if let Some(files) = self.files.as_mut().filter(is_due) {
            let read = files.scores.read(&*files.storage, u64::MAX, &self.live);
            self.warn_once(read);
        }
    }

    fn warn_once(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            match std::mem::replace(&mut self.has_warned, true) {
                false => warn!("training goes on, but its curves will have gaps: {error:#}"),
                true => debug!("{error:#}"),
            }
        }
    }

    fn write(&mut self, entry: Entry, time: f64) -> Result<()> {
        if let Entry::TrainingEvent(TrainingEvent::Claimed {
            model_dir,
            generation,
        }) = &entry
        {
            self.files = None;
            self.files = Some(LeaderFiles::open(Path::new(model_dir), *generation)?);
        }
        let (Some(files), live) = (&mut self.files, &*self.live) else {
            return Ok(());
        };
        let record = |kind, step, values| MetricRecord {
            kind,
            step,
            time,
            values,
        };
        let event = match entry {
            Entry::TrainingEvent(event) => event,
            Entry::Evaluated(step, metrics) => {
                return files.append(&record(Kind::Eval, step, plotted(metrics)), live);
            }
        };
        match event {
            TrainingEvent::Claimed { .. } => files.remove_report()?,
            TrainingEvent::Resumed(_) if files.is_superseded()? => self.files = None,
            TrainingEvent::Resumed(step) => files.resume(step, time, live)?,
            TrainingEvent::Trained { step, values } => {
                let values = values.into_iter().map(|(name, value)| (name, value.into()));
                files.append(&record(Kind::Train, step, values.collect()), live)?;
            }
            TrainingEvent::Happened { step, text } => {
                let values = Map::from_iter([("text".into(), text.into())]);
                files.append(&record(Kind::Event, step, values), live)?;
            }
            TrainingEvent::Saved(manifest) => {
                files.pending = Some(manifest);
                if Instant::now() >= self.next_histograms {
                    files.write_histograms(time, &mut self.next_histograms)?;
                }
            }
            TrainingEvent::Ended {
                has_summary: false, ..
            } => {}
            TrainingEvent::Ended { status, .. } => {
                let reported = files.write_report(&status, live);
                files.write_histograms(time, &mut self.next_histograms)?;
                reported?;
            }
        }
        Ok(())
    }
}

/// The numbers of an evaluation that get a curve.
fn plotted(metrics: Value) -> Map<String, Value> {
    let mut values = Map::new();
    flatten(String::new(), metrics, &mut values);
    values.shift_remove("rows");
    values
}

/// The numbers in nested objects, under their paths.
fn flatten(path: String, value: Value, out: &mut Map<String, Value>) {
    match value {
        Value::Number(_) => drop(out.insert(path, value)),
        Value::Object(fields) => {
            let slash = if path.is_empty() { "" } else { "/" };
            for (name, value) in fields {
                flatten(format!("{path}{slash}{name}"), value, out);
            }
        }
        _ => {}
    }
}
