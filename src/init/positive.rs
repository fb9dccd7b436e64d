//! Names the positive class, and writes it into the job where training would not find it.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tracing::info;

use crate::data::{conventional_positive, loose, positive_class};

/// A sample's counts settle which class is the rarer if they are this many standard errors apart.
const CLEAR_GAP: f64 = 5.0;

/// `label` is the job's `data.label`. `classes` have their rows, in all the data or in a sample.
pub fn settle(
    label: &mut Value,
    classes: &[(String, u64)],
    is_whole: bool,
    chosen: Option<&str>,
) -> Result<()> {
    let [(first, first_rows), (second, second_rows)] = classes else {
        match (chosen, classes.len()) {
            (None, _) => return Ok(()),
            (_, 0) => bail!(
                "--positive needs a label of two classes, but this one is a quantity; see --task"
            ),
            (_, count) => {
                bail!("--positive needs a label of two classes, but this one has {count}")
            }
        }
    };
    let (names, rows) = ([&**first, &**second], [*first_rows, *second_rows]);
    let find = |chosen: &str| {
        let exactly = names.iter().position(|name| *name == chosen);
        let loosely = || names.iter().position(|name| loose(name) == loose(chosen));
        exactly.or_else(loosely).with_context(|| {
            format!("--positive is {chosen:?}, but the classes are {first:?} and {second:?}")
        })
    };
    let at = chosen.map_or(Ok(positive_class(names, rows)), find)?;
    let (negative, positive) = (names[1 - at], names[at]);
    let is_certain = is_whole
        || conventional_positive(names).is_some()
        || rows[0].abs_diff(rows[1]) as f64 > CLEAR_GAP * ((rows[0] + rows[1]) as f64).sqrt();
    // Left out, the classes can follow those of a warm start's source.
    if chosen.is_some() || !is_certain || !label["classes"].is_null() {
        label["classes"] = json!([negative, positive]);
    }
    info!("the positive class is {positive:?}, and the other is {negative:?}; see --positive");
    Ok(())
}
