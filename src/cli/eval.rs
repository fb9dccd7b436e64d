//! `gradwell eval`: a trained model's metrics on labelled rows.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tracing::info;

use super::flags::PythonFlags;
use super::importance::Sample;
use super::stdout::{to_stdout, write_json};
use super::trained;
use crate::cluster;
use crate::data::{Batch, Dataset, Purpose};
use crate::distributed::control::{Workload, saved_metrics};
use crate::job::{DataRoot, TextEncoding};
use crate::kernels;
use crate::model::{MetricAccumulator, Record};
use crate::worker::WorkerContext;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// A file, folder or glob of labelled rows, or a split of a Python dataset [default: the job's data.eval or held-out rows]
    pub data: Option<PathBuf>,
    /// The encoding of DATA's text, such as windows-1251 [default: by its content]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<TextEncoding>,
    /// Without DATA: where the job's data lies [default: where it lay in training]
    #[arg(long, value_name = "DIR")]
    pub data_root: Option<PathBuf>,
    /// Also rank the columns by what it costs to shuffle each
    #[arg(long)]
    pub importance: bool,
    #[command(flatten)]
    pub python: PythonFlags,
}

pub fn run(args: Args) -> Result<()> {
    kernels::set_threads(cluster::cores());
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let (data, data_root) = (args.data.as_deref(), args.data_root.as_deref());
    let (record, manifest, model) = trained::open(&args.model_dir, &args.python, data, data_root)?;
    let Record { job, survey, .. } = &record;
    ensure!(
        !args.importance || job.has_data(),
        "--importance shuffles columns, and this job reads none; give it data and features"
    );
    let mut sums = MetricAccumulator::default();
    let mut sample = args.importance.then(|| Sample::new(&record));
    let mut score = |batch: Result<Batch>| {
        let batch = batch?;
        sums.merge(&model.score(&batch)?);
        if let Some(sample) = &mut sample {
            sample.offer(batch);
        }
        anyhow::Ok(())
    };
    if let Some(mut batches) = trained::dataset_batches(job, &model, data) {
        batches.try_for_each(score)?;
    } else if let Some(path) = data {
        trained::batches(&record, path, args.encoding, Purpose::Score)?.try_for_each(score)?;
    } else {
        ensure!(
            survey.plan(job).eval_batches() > 0,
            "the job has no rows in data.eval and no data.holdout; name the rows to score: gradwell eval --model_dir DIR DATA"
        );
        // In the batches of training's evaluations, so the files must be the same.
        let root = record.data_root(data_root.map(DataRoot::explicit));
        let dataset = Arc::new(Dataset::open_for_eval(job, survey, root)?);
        let context = WorkerContext::new(job.clone(), survey, model.engine.clone(), dataset, 1)?;
        (0..context.plan().eval_batches())
            .try_for_each(|batch| score(context.eval_batch(batch)))?;
    }
    let metrics = model.description().metrics(&sums);
    ensure!(
        metrics.rows > 0,
        "the data has no rows to score; give a file with at least one"
    );
    let (mut result, scored_at) = (json!(metrics), survey.plan(job).last_scored_step());
    if data.is_none() && manifest.ledger.count() > scored_at {
        info!(
            "the model has since trained on its held-out rows, so their metrics are those of step {scored_at}, and any importance is on rows that it knows; to score it as it is, give newer rows as DATA"
        );
        result = saved_metrics(&manifest.hooks).context("the checkpoint lacks them")?;
    }
    if let Some(sample) = sample {
        result["importance"] = sample.importance(job, &model)?.into();
    }
    Ok(write_json(out, &result)?)
}
