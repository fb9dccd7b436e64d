//! Finds the keys in which two jobs differ.

use std::fmt;
use std::path::Path;

use serde_json::{Value, json};

use super::data::USUAL_MISSING_IN_TEXT;
use super::features::is_inherited_image_key;
use super::{FeatureSpec, FeatureType, Job};

/// Longer values are cut short in messages.
const MAX_SHOWN_CHARS: usize = 120;

/// What says how a job runs, and not what it learns. Files are compared by content when they are opened.
const OPERATIONAL: &[&str] = &[
    "checkpoint",
    "log",
    "timeouts",
    "data.train",
    "data.eval",
    "data.max_bad_rows",
    "data.settle_secs",
    "data.poll_secs",
    "data.idle_secs",
    "data.replay",
    "model.watch",
    "model.python",
    "model.device",
    "model.loaders",
    "train.step_delay_ms",
    "train.chief_works",
];

/// What else a resumed job may change.
const FREE_ON_RESUME: &[&str] = &[
    // Every block of rows is checked against the survey as it is read.
    "data.encoding",
    "evaluate",
    "model.deterministic",
    "tables",
    "warm_start",
    "optimizer.clip_norm",
    "optimizer.clip_value",
    "train.epochs",
    "train.max_steps",
    "train.max_staleness",
    "train.overlap",
    "train.backups",
    "train.lane_rates",
    "train.wire",
    "train.precision",
];

/// Keys that the leader fills in at the first start, so leaving one out agrees with any value.
const FILLED_IN: &[&str] = &["train.mode", "train.batches_per_step", "model.threads"];

/// Whether a job that leaves this key out takes the stored value, in [`Job::read_like`]. Format 1
/// stored the usual spellings of a missing value, and has had its other settings written in.
fn is_inherited(key: &str, stored: &Value) -> bool {
    match key {
        "data.missing" => *stored == json!(USUAL_MISSING_IN_TEXT),
        _ => key == "data.values" || is_inherited_image_key(key),
    }
}

fn is_of_optimizer(key: &str) -> bool {
    key.starts_with("optimizer.") || key.starts_with("train.local_optimizer.")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub key: String,
    pub ours: String,
    pub theirs: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { key, ours, theirs } = self;
        write!(f, "{key} is {ours} here but {theirs} there")
    }
}

impl Job {
    pub fn first_difference(&self, other: &Job) -> Option<Difference> {
        // Only a leader reads the source of a warm start, and each worker has its own device.
        let is_free = |key: &str| matches!(key, "warm_start" | "model.device");
        differ("", &self.comparable(), &other.comparable(), &is_free)
    }

    /// The changes from `stored` that can give another model or other scores.
    pub fn changes_from(&self, stored: &Job) -> Vec<Difference> {
        let is_free = |key: &str| OPERATIONAL.contains(&key);
        differences("", &self.comparable(), &stored.comparable(), &is_free)
    }

    /// Paths count by their last part only, since machines keep files in different folders.
    fn comparable(&self) -> Value {
        let mut job = self.clone();
        let data = job.data.iter_mut();
        let data = data
            .flat_map(|data| (data.train.iter_mut().chain(&mut data.eval)).chain(&mut data.replay));
        let sources = job.warm_start.iter_mut();
        let sources = sources.flat_map(|spec| spec.from.iter_mut().chain(&mut spec.pretrained));
        for path in data.chain(sources).chain(&mut job.model.python) {
            if let Some(name) = Path::new(path).file_name() {
                *path = name.to_string_lossy().into_owned();
            }
        }
        json!(job)
    }

    /// Takes the keys that a leader filled in when `stored` first started.
    pub fn fill_in_from(&mut self, stored: &Job) {
        self.train.mode = stored.train.mode;
        self.train.batches_per_step = stored.train.batches_per_step;
        self.model.threads = stored.model.threads;
    }

    /// Where it does not say how values are read, it reads them as `stored` did.
    pub fn read_like(&mut self, stored: &Job) {
        if let (Some(data), Some(stored)) = (&mut self.data, &stored.data) {
            data.missing = data.missing.take().or(stored.missing.clone());
            data.values = data.values.or(stored.values);
        }
        self.read_images_like(stored);
    }

    /// The first change from `stored` that its checkpoints cannot follow.
    pub fn resume_conflict(&self, stored: &Job) -> Option<Difference> {
        let is_free = |key: &str| {
            OPERATIONAL.contains(&key)
                // The steps of a refit, and of new files, follow the last epoch's.
                || (FREE_ON_RESUME.contains(&key)
                    && !(key == "train.epochs" && (stored.refit_epochs() > 0 || stored.follows())))
                || (is_of_optimizer(key)
                    && (key.ends_with(".learning_rate") || key.ends_with(".schedule")))
        };
        differ("", &json!(self), &json!(stored), &is_free)
    }
}

impl FeatureSpec {
    /// The first key by which this feature gives a weight other values than `earlier` gave it.
    pub fn change_of_meaning(&self, earlier: &FeatureSpec) -> Option<Difference> {
        let key = format!("features.{}", self.name);
        differ(&key, &self.meaning(), &earlier.meaning(), &|_| false)
    }

    /// Leaves out how its cells are written, and what may grow or vary: a vocabulary, the range of
    /// ids that are taken as they are, and an image's size and file.
    fn meaning(&self) -> Value {
        let is = |kind| self.kind == kind;
        let sources = Some(self.sources()).filter(|_| !is(FeatureType::Image));
        json!({
            "type": self.kind,
            "column": sources.filter(|sources| sources.len() == 1).map(|sources| &sources[0]),
            "columns": sources.filter(|sources| sources.len() > 1),
            "standardize": self.standardize.unwrap_or(true),
            "log": self.log.unwrap_or(false),
            "part": self.date.as_ref().map(|_| self.part.unwrap_or_default()),
            "default": self.default,
            "clip": self.clip,
            "boundaries": self.boundaries,
            "size": self.size.filter(|_| !is(FeatureType::Identity)),
            "of": self.of,
            "weights": self.weights,
            "mean": self.mean,
            "deviation": self.deviation,
        })
    }
}

fn differ(
    key: &str,
    ours: &Value,
    theirs: &Value,
    is_free: &dyn Fn(&str) -> bool,
) -> Option<Difference> {
    differences(key, ours, theirs, is_free).into_iter().next()
}

fn differences(
    key: &str,
    ours: &Value,
    theirs: &Value,
    is_free: &dyn Fn(&str) -> bool,
) -> Vec<Difference> {
    let left_open = FILLED_IN.contains(&key) && (ours.is_null() || theirs.is_null());
    let is_inherited = ours.is_null() && is_inherited(key, theirs);
    if ours == theirs || left_open || is_inherited || is_free(key) {
        return Vec::new();
    }
    let inside = |name: &str| match key {
        "" => name.to_owned(),
        _ => format!("{key}.{name}"),
    };
    match (ours, theirs) {
        (Value::Object(a), Value::Object(b)) => a
            .keys()
            .chain(b.keys().filter(|name| !a.contains_key(*name)))
            .flat_map(|name| differences(&inside(name), &ours[name], &theirs[name], is_free))
            .collect(),
        (Value::Array(a), Value::Array(b)) if a.iter().chain(b).all(Value::is_object) => {
            let of_entry = |index: usize| {
                let (a, b) = (&ours[index], &theirs[index]);
                let entry = match a["name"].as_str() {
                    Some(name) if a["name"] == b["name"] => inside(name),
                    _ => format!("{key}[{index}]"),
                };
                differences(&entry, a, b, is_free)
            };
            (0..a.len().max(b.len())).flat_map(of_entry).collect()
        }
        _ => vec![Difference {
            key: key.into(),
            ours: show(ours),
            theirs: show(theirs),
        }],
    }
}

fn show(value: &Value) -> String {
    if value.is_null() {
        return "left out".into();
    }
    let text = value.to_string();
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
