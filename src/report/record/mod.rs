//! Writes the leader's chronicle into `model_dir`, on a thread of its own.
//!
//! Training never waits for these files and never fails because of them.

mod events;
mod histograms;
mod lines;
mod mirror;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tracing::{debug, warn};

use super::board::Board;
use super::history::{Kind, Line};
use super::page;
use crate::checkpoint::{Manifest, ModelDir};
use crate::control::Chronicle;
use crate::model::Metrics;
use crate::protocol::Snapshot;
use crate::storage::{self, Storage};
use events::EventFile;
use lines::LineFile;
use mirror::Mirror;

const REPORT: &str = "report.html";
/// Beyond this many waiting entries, those that only add a point or a note are dropped.
const MAX_WAITING: usize = 1024;
/// How long an exiting process waits for the files.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// After making histograms, the next wait this many times as long as those took.
const HISTOGRAM_REST: u32 = 200;

pub enum Entry {
    Chronicle(Chronicle),
    Evaluated(u64, Box<Metrics>),
}

pub struct Recorder {
    entries: Option<mpsc::Sender<(Entry, SystemTime)>>,
    waiting: Arc<AtomicUsize>,
    /// Closes when the thread has written everything.
    finished: mpsc::Receiver<()>,
}

impl Recorder {
    pub fn start(board: Arc<Board>) -> Result<Self> {
        let (entries, queue) = mpsc::channel::<(Entry, SystemTime)>();
        let (finishing, finished) = mpsc::channel();
        let waiting = Arc::new(AtomicUsize::new(0));
        let count = waiting.clone();
        let write = move || {
            let (mut writer, _finishing) = (Writer::new(board), finishing);
            loop {
                match queue.recv_timeout(mirror::PAUSE) {
                    Ok((entry, time)) => {
                        let time = time.duration_since(SystemTime::UNIX_EPOCH);
                        writer.take(entry, time.unwrap_or_default().as_millis() as f64 / 1e3);
                        count.fetch_sub(1, Ordering::Relaxed);
                    }
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return writer.copy_out(|_| true),
                }
                writer.copy_out(Mirror::is_due);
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
            Entry::Chronicle(
                Chronicle::Claimed { .. } | Chronicle::Resumed(_) | Chronicle::Ended(_)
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

/// One term of leadership.
struct Term {
    storage: Arc<dyn Storage>,
    mirror: Option<Mirror>,
    generation: u64,
    lines: LineFile,
    events: EventFile,
    /// A checkpoint that has no histograms yet.
    undrawn: Option<Arc<Manifest>>,
}

impl Term {
    fn model_dir(&self) -> ModelDir {
        ModelDir::new(self.storage.clone())
    }

    /// A leader that wakes from a freeze must not replace its successor's files.
    fn is_superseded(&self) -> Result<bool> {
        let latest = self.model_dir().latest_claim()?;
        Ok(latest.is_some_and(|(generation, ..)| generation > self.generation))
    }
}

struct Writer {
    board: Arc<Board>,
    term: Option<Term>,
    next_histograms: Instant,
    has_warned: bool,
}

impl Writer {
    fn new(board: Arc<Board>) -> Self {
        Self {
            board,
            term: None,
            next_histograms: Instant::now(),
            has_warned: false,
        }
    }

    fn take(&mut self, entry: Entry, time: f64) {
        let written = self.write(entry, time);
        self.note(written);
    }

    fn copy_out(&mut self, is_time: impl Fn(&Mirror) -> bool) {
        let is_wanted = |term: &&mut Term| {
            term.lines.is_rewound() && term.mirror.as_ref().is_some_and(&is_time)
        };
        let Some(term) = self.term.as_mut().filter(is_wanted) else {
            return;
        };
        let copied = match (term.is_superseded(), &mut term.mirror) {
            (Ok(false), Some(mirror)) => mirror.copy(&*term.storage),
            (Err(error), _) => Err(error),
            _ => return self.term = None,
        };
        self.note(copied);
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            match std::mem::replace(&mut self.has_warned, true) {
                false => warn!("training goes on, but its curves will have gaps: {error:#}"),
                true => debug!("{error:#}"),
            }
        }
    }

    fn write(&mut self, entry: Entry, time: f64) -> Result<()> {
        let line = |kind, step, values| Line {
            kind,
            step,
            time,
            values,
        };
        let entry = match entry {
            Entry::Chronicle(entry) => entry,
            Entry::Evaluated(step, metrics) => {
                let mut values = Map::new();
                flatten(String::new(), serde_json::to_value(metrics)?, &mut values);
                values.shift_remove("rows");
                return self.append(&line(Kind::Eval, step, values));
            }
        };
        match entry {
            Chronicle::Claimed {
                model_dir,
                generation,
            } => {
                self.term = None;
                let model_dir = Path::new(&model_dir);
                let storage = storage::open(model_dir);
                let mirror = storage::is_remote(model_dir)
                    .then(|| Mirror::new(&*storage, lines::NAME))
                    .transpose()?;
                let folder = mirror.as_ref().map_or(model_dir, Mirror::folder);
                self.term = Some(Term {
                    lines: LineFile::new(folder),
                    events: EventFile::new(folder, generation),
                    storage,
                    mirror,
                    generation,
                    undrawn: None,
                });
                Ok(())
            }
            Chronicle::Resumed(step) => self.resume(step, time),
            Chronicle::Trained { step, values } => {
                let values = values.into_iter().map(|(name, value)| (name, value.into()));
                self.append(&line(Kind::Train, step, values.collect()))
            }
            Chronicle::Happened { step, text } => {
                let values = Map::from_iter([("text".into(), text.into())]);
                self.append(&line(Kind::Event, step, values))
            }
            Chronicle::Saved(manifest) => {
                if let Some(term) = &mut self.term {
                    term.undrawn = Some(manifest);
                }
                match Instant::now() >= self.next_histograms {
                    true => self.draw_histograms(time),
                    false => Ok(()),
                }
            }
            Chronicle::Ended(snapshot) => {
                let reported = self.report(&snapshot);
                self.draw_histograms(time).and(reported)
            }
        }
    }

    fn resume(&mut self, step: u64, time: f64) -> Result<()> {
        let Some(term) = &mut self.term else {
            return Ok(());
        };
        if term.is_superseded()? {
            self.term = None;
            return Ok(());
        }
        term.undrawn.take_if(|saved| saved.ledger.count() > step);
        let restarted = term.events.restart(step, time);
        let history = term.lines.rewind(step)?;
        *self.board.history.lock() = history;
        restarted
    }

    fn append(&mut self, line: &Line) -> Result<()> {
        let Some(term) = self.term.as_mut().filter(|term| !term.lines.repeats(line)) else {
            return Ok(());
        };
        self.board.history.lock().add(line);
        let appended = term.lines.append(line);
        term.events.scalars(line).and(appended)
    }

    fn draw_histograms(&mut self, time: f64) -> Result<()> {
        let Some(term) = &mut self.term else {
            return Ok(());
        };
        let Some(manifest) = term.undrawn.take() else {
            return Ok(());
        };
        let began = Instant::now();
        let drawn = histograms::of_checkpoint(&term.model_dir(), &manifest);
        self.next_histograms = Instant::now() + began.elapsed() * HISTOGRAM_REST;
        match drawn {
            Ok(drawn) => term.events.histograms(manifest.ledger.count(), time, drawn),
            // It may have been pruned meanwhile.
            Err(error) => {
                debug!("no histograms of checkpoint {}: {error:#}", manifest.name);
                Ok(())
            }
        }
    }

    fn report(&mut self, snapshot: &Snapshot) -> Result<()> {
        // A leader that never trained has not loaded the curves, and leaves the old report.
        let Some(term) = self.term.as_ref().filter(|term| term.lines.is_rewound()) else {
            return Ok(());
        };
        if term.is_superseded()? {
            return Ok(());
        }
        let html = page::saved(snapshot, &self.board.history.lock());
        let written = term.storage.put(REPORT, html.as_bytes());
        written.with_context(|| format!("cannot write {}/{REPORT}", term.storage.describe()))
    }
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
