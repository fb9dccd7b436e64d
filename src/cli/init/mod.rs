//! `gradwell init`: a job for a user's table, or for pictures (`images`).
//!
//! `table` tidies a sample of the rows, `label` and `columns` judge what they hold, and `features`
//! and `recipe` write the job, with the help of a `trial`. Each guess that a user might not expect is logged with its cure.

mod columns;
mod example;
mod features;
mod images;
mod label;
mod lists;
mod numbers;
mod print;
mod recipe;
mod table;
#[cfg(test)]
mod tests;
mod trial;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tracing::info;

use super::trained::to_stdout;
use crate::data::{DELIMITERS, Hints, Sample, pictures_at};
use crate::job::{Job, usual_missing};
use table::Table;

pub const EXAMPLES: &str = "\
Examples:
  gradwell init sales.csv --label bought > job.json
  gradwell init 'logs/*.jsonl.zst' --label clicked --category shop,item --skip comment
  gradwell init digits.csv --label 65                  a file without a header: its 65th column
  gradwell init photos/                                a folder of pictures for each class
  gradwell init --example census --save_data data > job.json";

#[derive(clap::Args, Debug, Default)]
pub struct Args {
    /// A file, folder or glob of CSV, TSV, JSON Lines, Parquet, TFRecord or LIBSVM, here or on S3; or a folder of class folders of pictures
    #[arg(required_unless_present = "example")]
    data: Option<PathBuf>,
    /// The column to predict: its name, or its position from 1 (-1 is the last)
    #[arg(long, value_name = "COLUMN", allow_negative_numbers = true)]
    label: Option<String>,
    /// Rows to evaluate on [default: a share held out of DATA]
    #[arg(long, value_name = "DATA")]
    eval: Option<PathBuf>,
    /// Print a job that comes with gradwell
    #[arg(long, value_name = "NAME", conflicts_with_all = ["data", "label"])]
    #[arg(value_parser = example::names())]
    example: Option<String>,
    /// With --example: write its data to this folder, and point the job there
    #[arg(long, value_name = "DIR", requires = "example")]
    save_data: Option<PathBuf>,
    #[command(flatten)]
    corrections: Corrections,
}

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Flags that correct a guess")]
struct Corrections {
    /// What the label is
    #[arg(long, value_enum)]
    task: Option<Task>,
    /// Read these columns as quantities
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    number: Vec<String>,
    /// Read these columns as categories or ids
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    category: Vec<String>,
    /// Leave these columns out
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    skip: Vec<String>,
    /// More spellings of a missing value
    #[arg(
        long,
        value_name = "TEXT,...",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    missing: Vec<String>,
    /// The names of the columns of a file without a header
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        conflicts_with = "header"
    )]
    columns: Vec<String>,
    /// Whether the first row names the columns
    #[arg(long, value_name = "true|false")]
    header: Option<bool>,
    /// The character between fields
    #[arg(long, value_name = "CHAR")]
    delimiter: Option<char>,
    /// The decimal mark
    #[arg(long, value_name = "MARK", value_parser = [".", ","])]
    decimal: Option<String>,
    /// How dates are written, such as %d/%m/%Y
    #[arg(long, value_name = "FORMAT")]
    date_format: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Task {
    #[value(aliases = ["binary", "multi_class", "multiclass"])]
    Classification,
    Regression,
}

pub fn run(args: &Args) -> Result<()> {
    let text = match &args.example {
        Some(name) => example::job(name, args.save_data.as_deref())?,
        None => print::pretty(&job_for(args)?),
    };
    to_stdout(|out| Ok(out.write_all(text.as_bytes())?))
}

fn job_for(args: &Args) -> Result<Value> {
    let path = args
        .data
        .as_ref()
        .context("give the data: gradwell init DATA --label COLUMN")?;
    let pictures = pictures_at(path)?;
    if !pictures.is_empty() {
        let (data, paths) = images::of_folders(path, args.eval.as_deref(), pictures)?;
        return images::job(data, "image", &paths, paths.len());
    }
    let label = args.label.as_ref().with_context(|| format!("{} is not a folder of pictures, so name the column to predict: gradwell init DATA --label COLUMN", path.display()))?;
    let flags = &args.corrections;
    ensure!(
        flags.delimiter.is_none_or(|mark| mark.is_ascii()),
        "--delimiter takes one ASCII character"
    );
    let hints = Hints {
        label: label.clone(),
        delimiter: flags.delimiter,
        has_header: flags
            .header
            .or((!flags.columns.is_empty()).then_some(false)),
    };
    let mut table = Table::new(Sample::take(path, &hints)?, label, flags)?;
    let label = label::judge(&mut table, flags.task)?;
    let pictures = images::in_table(&table).filter(|(column, _)| {
        !flags
            .skip
            .iter()
            .chain(&flags.category)
            .any(|name| name == column)
    });
    let pictures = pictures.map(|(column, paths)| (column.to_owned(), paths));
    let columns = match pictures {
        Some(_) => Vec::new(),
        None => columns::judge_all(&mut table, flags)?,
    };
    let rows = table.sample.total_rows;
    let holdout = args.eval.is_none().then(|| recipe::holdout(rows)).flatten();
    let train_rows = (rows as f64 * (1.0 - holdout.unwrap_or(0.0))) as u64;
    let features = features::choose(&columns, train_rows);

    let is_found = |mark: &char| flags.delimiter.is_none() && DELIMITERS.contains(&(*mark as u8));
    let mut data = json!({
        "train": absolute(path)?,
        "eval": args.eval.as_deref().map(absolute).transpose()?,
        "holdout": holdout,
        "delimiter": table.sample.delimiter.filter(|mark| !is_found(mark)),
        "columns": table.sample.names.is_none().then_some(&table.names),
        "decimal": table.notation.is_certain.then_some(table.notation.decimal),
        "units": Some(&table.notation.units).filter(|units| !units.is_empty()),
        "missing": Some(&table.missing).filter(|missing| **missing != usual_missing()),
        "max_bad_rows": table.allowed_bad_rows(),
        "label": label.spec(&table),
    });
    print::drop_nulls(&mut data);
    if let Some((column, paths)) = pictures {
        let mut job = images::job(data, &column, &paths, rows as usize)?;
        if let label::Label::Quantity(numbers) = &label {
            job["model"]["heads"] = recipe::regression_heads(numbers);
        }
        return Ok(job);
    }
    let mut job = json!({"data": data, "features": features.specs});
    recipe::add_training(&mut job, &features, &label, train_rows);
    if trial::is_worthwhile(&Job::from_value(job.clone())?, train_rows, features.width) {
        let mut choices = recipe::variations(&job, &label);
        let jobs = choices.iter().cloned().map(Job::from_value);
        job = choices.swap_remove(trial::best(&jobs.collect::<Result<Vec<_>>>()?)?);
    }
    let about = if table.is_whole() { "" } else { "about " };
    info!(
        "{about}{rows} rows; save the job and train it with: gradwell --config FILE --model_dir DIR"
    );
    Ok(job)
}

/// So that the job works wherever it is saved.
fn absolute(path: &Path) -> Result<String> {
    let full = crate::storage::absolute(path).context("no working directory")?;
    let text = full.to_str().map(str::to_owned);
    text.with_context(|| format!("{} is not UTF-8; rename it", full.display()))
}
