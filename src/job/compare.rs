//! Finds the first key in which two jobs differ.

use std::fmt;
use std::path::Path;

use serde_json::{Value, json};

use super::Job;

/// Longer values are cut short in messages.
const MAX_SHOWN_CHARS: usize = 120;

/// What a resumed job may change. Files are compared by content when they are opened.
const FREE_ON_RESUME: &[&str] = &[
    "checkpoint",
    "evaluate",
    "log",
    "tables",
    "timeouts",
    "warm_start",
    "data.train",
    "data.eval",
    "data.max_bad_rows",
    "model.watch",
    "optimizer.clip_norm",
    "optimizer.clip_value",
    "train.epochs",
    "train.max_steps",
    "train.max_staleness",
    "train.overlap",
    "train.backups",
    "train.lane_rates",
    "train.wire",
    "train.step_delay_ms",
    "train.chief_works",
];

/// Keys that the leader fills in at the first start, so leaving one out agrees with any value.
const FILLED_IN: &[&str] = &["train.mode", "train.batches_per_step"];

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
    /// Data paths count by their last part only, since machines keep files in different folders.
    pub fn first_difference(&self, other: &Job) -> Option<Difference> {
        let comparable = |job: &Job| {
            // Only a leader reads the source of a warm start.
            let mut job = Job {
                warm_start: None,
                ..job.clone()
            };
            if let Some(data) = &mut job.data {
                for path in data.train.iter_mut().chain(&mut data.eval) {
                    if let Some(name) = Path::new(path).file_name() {
                        *path = name.to_string_lossy().into_owned();
                    }
                }
            }
            json!(job)
        };
        differ("", &comparable(self), &comparable(other), &|_| false)
    }

    /// The first change from `stored` that its checkpoints cannot follow.
    pub fn resume_conflict(&self, stored: &Job) -> Option<Difference> {
        let is_free = |key: &str| {
            FREE_ON_RESUME.contains(&key)
                || key.ends_with(".learning_rate")
                || (key.contains("optimizer") && key.ends_with(".schedule"))
        };
        differ("", &json!(self), &json!(stored), &is_free)
    }
}

fn differ(
    key: &str,
    ours: &Value,
    theirs: &Value,
    is_free: &dyn Fn(&str) -> bool,
) -> Option<Difference> {
    let left_open = FILLED_IN.contains(&key) && (ours.is_null() || theirs.is_null());
    if ours == theirs || left_open || is_free(key) {
        return None;
    }
    let inside = |name: &str| match key {
        "" => name.to_owned(),
        _ => format!("{key}.{name}"),
    };
    match (ours, theirs) {
        (Value::Object(a), Value::Object(b)) => a
            .keys()
            .chain(b.keys())
            .find_map(|name| differ(&inside(name), &ours[name], &theirs[name], is_free)),
        (Value::Array(a), Value::Array(b)) if a.iter().chain(b).all(Value::is_object) => {
            (0..a.len().max(b.len())).find_map(|index| {
                let (a, b) = (&ours[index], &theirs[index]);
                let entry = match a["name"].as_str() {
                    Some(name) if a["name"] == b["name"] => inside(name),
                    _ => format!("{key}[{index}]"),
                };
                differ(&entry, a, b, is_free)
            })
        }
        _ => Some(Difference {
            key: key.into(),
            ours: show(ours),
            theirs: show(theirs),
        }),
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
