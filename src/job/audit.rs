//! Finds all the mistakes in a job, where loading it stops at the first.

use std::path::Path;

use serde_json::{Map, Value, json};
use serde_path_to_error::Segment;

use super::{Job, json, ranges, read_file, set};

const MAX_PROBLEMS: usize = 50;

#[derive(Default)]
pub struct Audit {
    pub problems: Vec<String>,
    /// The job less its faulty keys, if its files can still be read with it.
    pub readable: Option<Job>,
    /// Whether a model built from `readable` is the one that the user meant.
    pub has_sound_model: bool,
}

pub fn audit(config: &Path, sets: &[String]) -> Audit {
    let mut audit = Audit::default();
    let Some(mut value) = audit.note(read_file(config)) else {
        return audit;
    };
    for one in sets {
        audit.note(set::apply(&mut value, std::slice::from_ref(one)));
    }
    let original = value.clone();
    let Some(job) = audit.prune(&mut value) else {
        return audit;
    };
    let is_intact = |section: &str| value[section] == original[section];
    let mut is_readable = true;
    if let Some(data) = &job.data {
        is_readable = audit.note(data.validate()).is_some() && !job.features.is_empty();
        for (index, feature) in job.features.iter().enumerate() {
            is_readable &= audit
                .note(feature.validate(&job.features[..index], data))
                .is_some();
        }
    }
    audit.has_sound_model = is_intact("features")
        & (is_intact("model") && audit.note(job.model.validate()).is_some())
        & (is_intact("optimizer") && audit.note(job.validate_optimizer()).is_some());
    for (section, keys) in value.as_object().into_iter().flatten() {
        for (key, setting) in keys.as_object().into_iter().flatten() {
            if let Ok(mut alone) = json::typed::<Job>(&json!({section: {key: setting}}))
                && ["train", "checkpoint", "log", "timeouts"].contains(&section.as_str())
            {
                alone.warm_start.clone_from(&job.warm_start);
                alone.model.python.clone_from(&job.model.python);
                alone.train.window = job.train.window;
                audit.note(ranges::validate(&alone));
            }
        }
    }
    // Without the keys that were taken out, the rules between sections would mislead.
    if value == original {
        audit.note(job.validate());
    }
    audit.readable = (is_readable && (job.has_data() || is_intact("data"))).then_some(job);
    audit
}

impl Audit {
    fn note<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        if let Err(error) = &outcome {
            let problem = format!("{error:#}");
            if !self.problems.contains(&problem) && self.problems.len() < MAX_PROBLEMS {
                self.problems.push(problem);
            }
        }
        outcome.ok()
    }

    /// Notes and takes out one unreadable key after another, until the rest is a job.
    fn prune(&mut self, value: &mut Value) -> Option<Job> {
        let mut last_removed: Vec<String> = Vec::new();
        while self.problems.len() < MAX_PROBLEMS {
            let error = match serde_path_to_error::deserialize(&*value) {
                Ok(job) => return Some(job),
                Err(error) => error,
            };
            let step = |segment: &Segment| match segment {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            };
            let path: Vec<String> = error.path().iter().map(step).collect();
            let is_our_doing = last_removed.split_last().is_some_and(|(key, parent)| {
                parent == path && error.inner().to_string() == format!("missing field `{key}`")
            });
            if !is_our_doing {
                self.note(json::typed::<Job>(value));
            }
            remove(value, &path)?;
            last_removed = path;
        }
        None
    }
}

fn remove(value: &mut Value, path: &[String]) -> Option<()> {
    let (step, rest) = path.split_first()?;
    match (value, rest) {
        (Value::Object(entries), []) => Map::shift_remove(entries, step).map(drop),
        (Value::Object(entries), _) => remove(entries.get_mut(step)?, rest),
        (Value::Array(items), _) => {
            let index = step
                .parse()
                .ok()
                .filter(|&index: &usize| index < items.len())?;
            match rest {
                [] => drop(items.remove(index)),
                _ => remove(&mut items[index], rest)?,
            }
            Some(())
        }
        _ => None,
    }
}
