//! `--set KEY=VALUE`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::json;

/// Far deeper than any key, and far from overflowing the stack.
const MAX_STEPS: usize = 32;

/// Applies each `KEY=VALUE` in turn. `null` removes a key, which brings back its default.
pub(super) fn apply(job: &mut Value, sets: &[String]) -> Result<()> {
    for set in sets {
        apply_one(job, set).with_context(|| format!("--set {set}"))?;
    }
    Ok(())
}

fn apply_one(job: &mut Value, set: &str) -> Result<()> {
    let (key, text) = set
        .split_once('=')
        .context("write KEY=VALUE, such as train.epochs=3")?;
    let key = key.trim().replace('[', ".").replace(']', "");
    let steps: Vec<&str> = key.split('.').collect();
    ensure!(
        steps.len() <= MAX_STEPS,
        "the key has more than {MAX_STEPS} parts"
    );
    ensure!(
        steps.iter().all(|step| !step.is_empty()),
        "the key is incomplete; write it like train.epochs"
    );
    let mut value = match json::parse(text) {
        Ok(value) => value,
        Err(error) if text.starts_with('{') => bail!("the value is not valid JSON: {error}"),
        Err(_) => text.into(),
    };
    match steps[..] {
        ["data", "train" | "eval" | "replay", ..] | ["warm_start", "from"] => {
            if value.is_number() {
                // A folder may be called 2024.
                value = text.into();
            }
            anchor(&mut value)?;
        }
        ["warm_start", "pretrained"] => anchor_weights(&mut value)?,
        ["data" | "warm_start"] => {
            for key in ["train", "eval", "replay", "from"] {
                value.get_mut(key).map(anchor).transpose()?;
            }
            let weights = value.get_mut("pretrained");
            weights.map(anchor_weights).transpose()?;
        }
        _ => {}
    }
    put(job, &steps, 0, value)
}

/// Paths in flags are relative to the working directory, unlike those in the job file.
fn anchor(paths: &mut Value) -> Result<()> {
    match paths {
        Value::String(path) if !path.is_empty() => {
            let absolute = crate::storage::absolute(path.as_ref())?;
            *path = absolute.to_string_lossy().into_owned();
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(anchor),
        _ => Ok(()),
    }
}

fn anchor_weights(name: &mut Value) -> Result<()> {
    if name.as_str().is_some_and(super::is_weights_file) {
        anchor(name)
    } else {
        Ok(())
    }
}

fn put(node: &mut Value, steps: &[&str], depth: usize, value: Value) -> Result<()> {
    let Some(&step) = steps.get(depth) else {
        *node = value;
        return Ok(());
    };
    if node.is_null() {
        *node = Map::new().into();
    }
    let here = steps[..depth].join(".");
    let child = match node {
        // A key that is not there stays as null, so that a misspelt one is still reported.
        Value::Object(map) if value.is_null() && depth + 1 == steps.len() => {
            if map.shift_remove(step).is_none() {
                map.insert(step.into(), Value::Null);
            }
            return Ok(());
        }
        Value::Object(map) => map.entry(step).or_insert(Value::Null),
        Value::Array(items) => {
            let count = items.len();
            let by_name = items.iter().position(|item| item["name"] == step);
            let index = by_name.or(step.parse().ok());
            index.and_then(|i| items.get_mut(i)).with_context(|| {
                format!(
                    "{here} has no entry {step:?}; use an entry's name or a position below {count}"
                )
            })?
        }
        other => bail!("{here} is {other}, which has no key {step:?}; set {here} as a whole"),
    };
    put(child, steps, depth + 1, value)
}
