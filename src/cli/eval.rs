//! `gradwell eval`: a trained model's metrics on labelled rows.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::trained::{Trained, to_stdout, use_every_core, write_json};
use crate::checkpoint::Record;
use crate::data::{Batch, Dataset, Span, Split};
use crate::model::{Model, Tally, Workspace};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// A file, folder or glob of labelled rows [default: the job's data.eval or data.holdout]
    pub data: Option<PathBuf>,
    /// Without DATA: where the job's data lies [default: where it lay in training]
    #[arg(long, value_name = "DIR")]
    pub data_root: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    use_every_core();
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let trained = Trained::open(&args.model_dir)?;
    let (mut tally, mut workspace) = (Tally::default(), Workspace::default());
    let mut score = |batch: &Batch| {
        tally.merge(&trained.run(Model::evaluate, &mut workspace, batch)?);
        Ok(())
    };
    match &args.data {
        Some(path) => {
            for batch in trained.batches(path, true)? {
                score(&batch?)?;
            }
        }
        None if trained.record.job.has_data() => {
            each_eval_batch(&trained.record, args.data_root.as_deref(), score)?
        }
        None => score(&Batch::without_data())?,
    }
    let metrics = trained.model.metrics(&tally);
    ensure!(
        metrics.rows > 0,
        "the data has no rows to score; give a file with at least one"
    );
    Ok(write_json(out, &metrics)?)
}

/// Reads `data.eval` as training did, so its files must be the same.
fn each_eval_batch(
    record: &Record,
    data_root: Option<&Path>,
    mut score: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    let Record { job, survey, .. } = record;
    ensure!(
        survey.rows(Split::Eval) > 0,
        "the job has no rows in data.eval and no data.holdout; name the rows to score: gradwell eval --model_dir DIR DATA"
    );
    let dataset = Dataset::open_for_eval(
        job,
        survey,
        data_root.unwrap_or(Path::new(&record.data_root)),
    )?;
    for (block, rows) in survey.blocks(Split::Eval).into_iter().enumerate() {
        let span = Span {
            block,
            rows: 0..rows,
        };
        let order: Vec<u32> = (0..rows).collect();
        let batches =
            dataset.batches(Split::Eval, &[span], &order, job.train.batch_size as usize)?;
        batches.iter().try_for_each(&mut score)?;
    }
    Ok(())
}
