//! From data to a job: one for a user's table, or for images (`images`).
//!
//! `sample_table` tidies a sample of the rows, `label` and `columns` infer what they hold, and
//! `features` and `hyperparameters` write the job, with the help of a `trial`. Each guess that a
//! user might not expect is logged with the flag that corrects it.

mod column_types;
mod columns;
mod corrections;
mod dates;
mod distribution;
pub mod example;
mod features;
mod follow;
mod holdout;
mod hyperparameters;
mod images;
mod label;
mod lists;
mod positive;
mod print;
mod sample_table;
#[cfg(test)]
mod tests;
mod trial;
mod verify;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tracing::info;

use crate::data::images::IMAGE_FORMATS;
use crate::data::{DELIMITERS, Decoding, Hints, Sample, images_at};
use crate::job::Job;
use crate::storage::absolute_text;
pub use corrections::Corrections;
use hyperparameters::Training;
pub use print::pretty;
use sample_table::SampleTable;

/// A job for the data at `path`.
pub fn infer_job(
    path: &Path,
    label: Option<&str>,
    eval: Option<&Path>,
    flags: &Corrections,
) -> Result<Value> {
    if !flags.follow {
        return job_for(path, label, eval, flags);
    }
    follow::check_path(path)?;
    let mut job = job_for(path, label, eval, flags)?;
    follow::adapt(&mut job);
    Ok(job)
}

fn job_for(
    path: &Path,
    label: Option<&str>,
    eval: Option<&Path>,
    flags: &Corrections,
) -> Result<Value> {
    let images = images_at(path, label.is_some())?;
    if !images.is_empty() {
        ensure!(
            !flags.follow,
            "--follow takes tables, and no class folders; list each batch of images in a table of paths and labels"
        );
        return images::job_for_folders(path, eval, images, flags.positive.as_deref());
    }
    let label = label.with_context(|| format!("{} is not a folder of images ({IMAGE_FORMATS}), so name the column to predict: gradwell init DATA --label COLUMN", path.display()))?;
    ensure!(
        flags.delimiter.is_none_or(|mark| mark.is_ascii()),
        "--delimiter takes one ASCII character"
    );
    let has_header = flags
        .header
        .or((!flags.columns.is_empty()).then_some(false));
    let mut hints = Hints {
        names: Vec::from_iter((has_header != Some(false)).then(|| label.into())),
        has_header,
        widths: Vec::from_iter(Some(flags.columns.len()).filter(|&count| count > 0)),
        delimiter: flags.delimiter,
        decoding: flags.encoding.map_or(Decoding::Guess, Decoding::Stated),
        ..Hints::default()
    };
    let mut table = SampleTable::new(Sample::take(path, &hints)?, label, flags)?;
    if table.sample.has_workbooks && table.number_format.units.iter().any(|unit| unit == "%") {
        hints.drops_percent_signs = true;
        table = SampleTable::new(Sample::take(path, &hints)?, label, flags)?;
    }
    let label = label::infer(&mut table, flags.task)?;
    let is_overruled = |name: &String| flags.skip.contains(name) || flags.category.contains(name);
    let images = images::in_table(&table).filter(|(column, _)| !is_overruled(column));
    let columns = match images {
        Some(_) => Vec::new(),
        None => columns::infer_columns(&mut table, flags)?,
    };
    let zone = dates::zone(&table, &columns)?;
    if let Some(zone) = zone {
        info!("days and hours are taken in the zone {zone}; see data.timezone");
    }
    let rows = table.sample.total_rows;
    let holdout = holdout::share(rows).filter(|_| eval.is_none() && !flags.follow);
    let train_rows = match flags.follow {
        true => rows.max(follow::LEAST_ROWS),
        false => (rows as f64 * (1.0 - holdout.unwrap_or(0.0))) as u64,
    };
    ensure!(
        holdout.is_some() || flags.time.as_ref().is_none_or(|name| name == "none"),
        "--time chooses the rows to hold out, and none are, with --eval, --follow or so few rows; remove it"
    );
    let latest = holdout.map(|share| {
        holdout::latest(
            &table,
            &columns,
            flags.time.as_deref(),
            share,
            zone.unwrap_or_default(),
        )
    });
    let latest = latest.transpose()?.unwrap_or_default();
    let features = features::choose(
        &columns,
        train_rows,
        (latest.first().and_then(|it| it["feature"].as_str())).zip(holdout),
    );

    let is_found = |mark: &char| flags.delimiter.is_none() && DELIMITERS.contains(&(*mark as u8));
    let mut data = json!({
        "train": absolute_text(path)?,
        "eval": eval.map(absolute_text).transpose()?,
        "holdout": holdout.filter(|_| latest.is_empty()),
        "holdout_from": latest.first(),
        "encoding": flags.encoding,
        "delimiter": table.sample.delimiter.filter(|mark| !is_found(mark)),
        "columns": table.sample.names.is_none().then_some(&table.names),
        "decimal": table.number_format.is_certain.then_some(table.number_format.decimal),
        "units": Some(&table.number_format.units).filter(|units| !units.is_empty()),
        "missing": Some(&flags.missing).filter(|words| !words.is_empty()),
        "missing_in": Some(&table.missing_in).filter(|columns| !columns.is_empty()),
        "timezone": zone,
        "max_bad_rows": table.allowed_bad_rows(),
        "label": label.spec(&table),
    });
    let (classes, chosen) = (label.class_rows(&table), flags.positive.as_deref());
    positive::settle(&mut data["label"], &classes, table.sample.is_whole, chosen)?;
    print::drop_nulls(&mut data);
    if let Some((column, paths)) = images {
        let mut job = images::job_for_table(data, &column, paths, rows as usize)?;
        if let label::Label::Numeric(numbers) = &label {
            job["model"]["heads"] = hyperparameters::regression_heads(numbers, false);
        }
        trial::choose_seed(&mut job, rows)?;
        return Ok(job);
    }
    let (mut base, recipes) = (
        json!({"data": data}),
        hyperparameters::recipes(&label, &features),
    );
    let training = |job: &Value, recipe, members: Option<u32>| {
        let training = Training {
            job,
            features: &features,
            label: &label,
            rows: train_rows,
            epochs: flags.follow.then_some(follow::EPOCHS),
        };
        training.job(recipe, members.unwrap_or(training.members()))
    };
    let mut job = training(&base, recipes[0], None);
    trial::choose_seed(&mut job, rows)?;
    verify::verify(&mut job)?;
    if !flags.follow
        && recipes.len() > 1
        && trial::is_worthwhile(&Job::from_value(job.clone())?, train_rows, features.width)
    {
        (base["data"], base["seed"]) = (job["data"].take(), job["seed"].take());
        // One member is enough to compare recipes.
        let jobs = recipes
            .iter()
            .map(|&it| Job::from_value(training(&base, it, Some(1))));
        let earlier = latest.get(1..).unwrap_or_default();
        let best = trial::best(&jobs.collect::<Result<Vec<_>>>()?, train_rows, earlier)?;
        job = training(&base, recipes[best], None);
    }
    let about = if table.sample.is_whole { "" } else { "about " };
    info!(
        "{about}{rows} rows; save the job and train it with: gradwell --config FILE --model_dir DIR"
    );
    Ok(job)
}
