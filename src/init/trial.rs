//! Short training runs that choose among a few jobs for a table that is not large.
//!
//! No rule of thumb does: a noisy table needs a penalty a hundred times that of a clean one.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use serde_json::Value;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::data::{self, Dataset, Split, Survey};
use crate::distributed::control::{Minibatch, Pulled, Workload};
use crate::distributed::protocol::{Pull, Push};
use crate::distributed::ps::{Store, Update, gather};
use crate::engine;
use crate::job::{Job, Precision};
use crate::model::MetricAccumulator;
use crate::worker::WorkerContext;

const SPLITS: usize = 3;
const ROWS_FOR_ONE_SPLIT: u64 = 10_000;
const HELD_OUT: f64 = 0.25;
/// Another job than the first must lower the error by this share, or it may be luck.
const LEAST_GAIN: f64 = 0.005;
/// With fewer rows the trials are noise, and with more the penalty hardly matters.
const ROWS: std::ops::Range<u64> = 100..100_000;
/// Rows times epochs times input values in one run: a few seconds.
const MAX_WORK: u64 = 50_000_000;
/// Where this many held-out rows are expected, the chance of none is under one in 400 million.
const ENOUGH_HELD_OUT: f64 = 20.0;
const MAX_SEEDS: u64 = 16;

pub fn is_worthwhile(job: &Job, rows: u64, width: usize) -> bool {
    ROWS.contains(&rows) && rows * job.train.epochs.unwrap_or(1) * width as u64 <= MAX_WORK
}

/// The position of the job with the least error on held-out rows: the latest, from each of `cuts`
/// on, or else random ones.
pub fn best(jobs: &[Job], rows: u64, cuts: &[Value]) -> Result<usize> {
    let splits = if rows < ROWS_FOR_ONE_SPLIT { SPLITS } else { 1 };
    let error = |job: &Job, split: usize| {
        let cut = cuts.get(split % cuts.len().max(1));
        // Training will report titles and bad rows; a trial need not.
        with_default(NoSubscriber::new(), || {
            Trial::new(job, 1 + split as u64, cut)
        })?
        .error()
    };
    let on_each_split = |job| {
        (0..splits)
            .into_par_iter()
            .map(|split| error(job, split))
            .collect()
    };
    let errors: Vec<Vec<f64>> = jobs.par_iter().map(on_each_split).collect::<Result<_>>()?;
    let mut totals: Vec<f64> = errors.iter().map(|each| each.iter().sum()).collect();
    totals[0] *= 1.0 - LEAST_GAIN;
    let finite = (0..jobs.len()).filter(|&at| totals[at].is_finite());
    Ok(finite
        .min_by(|&a, &b| totals[a].total_cmp(&totals[b]))
        .unwrap_or(0))
}

/// Gives a job for a few rows a seed that holds out at least half of its share. Each row is drawn
/// by itself, so the first seed might take none.
pub fn choose_seed(job: &mut Value, rows: u64) -> Result<()> {
    let mut trial = Job::from_value(job.clone())?;
    let expected = trial.held_out_share().map(|share| share * rows as f64);
    let Some(expected) = expected.filter(|&rows| rows < ENOUGH_HELD_OUT) else {
        return Ok(());
    };
    let root = Path::new("/");
    let files = data::list_files(&trial, root)?;
    for seed in 0..MAX_SEEDS {
        trial.seed = seed;
        let survey = with_default(NoSubscriber::new(), || {
            let parts = files
                .iter()
                .map(|file| data::survey_file(&trial, root, file));
            Survey::merge(&trial, parts.collect::<Result<_>>()?)
        });
        if survey.is_ok_and(|survey| 2.0 * survey.rows(Split::Eval) as f64 >= expected) {
            if seed > 0 {
                job["seed"] = seed.into();
            }
            break;
        }
    }
    Ok(())
}

/// A job on one split of its training rows.
struct Trial {
    job: Job,
    survey: Survey,
    dataset: Arc<Dataset>,
}

impl Trial {
    /// It never sees the rows that `outer` holds out, or the choice would flatter that job's score.
    fn new(outer: &Job, seed: u64, cut: Option<&Value>) -> Result<Self> {
        let (mut job, root) = (
            Job {
                seed,
                ..outer.clone()
            },
            Path::new("/"),
        );
        if let Some(data) = &mut job.data {
            (data.eval, data.holdout) = (Vec::new(), cut.is_none().then_some(HELD_OUT));
            data.holdout_from = cut.cloned().map(serde_json::from_value).transpose()?;
        }
        // Fewer rows than the job's, in smaller batches, take as many steps as it does.
        job.train.batch_size = (f64::from(job.train.batch_size) * (1.0 - HELD_OUT)) as u32;
        (job.train.batches_per_step, job.train.refit_epochs) = (Some(1), None);
        let files = data::list_files(&job, root)?;
        let parts = files
            .iter()
            .map(|file| data::survey_training_rows(&job, outer, root, file));
        let survey = Survey::merge(&job, parts.collect::<Result<_>>()?)?;
        Ok(Self {
            dataset: Arc::new(Dataset::open(&job, &survey, root)?),
            job,
            survey,
        })
    }

    /// Trains with one worker and one shard. Gives the RMSE of a regression, else the loss.
    fn error(self) -> Result<f64> {
        let job = self.job;
        let engine = engine::build(&job, &self.survey, None, &Default::default())?;
        let worker = WorkerContext::new(job, &self.survey, engine, self.dataset, 1)?;
        let (plan, store) = (
            worker.plan(),
            Store::new(Arc::new(worker.layout.clone()), 0, 1),
        );
        let mut step = 0;
        while step < plan.steps() {
            for input in worker.clone().read(None, plan.rest_of_task(step), 0)? {
                let Ok(mut computed) = input.gradients(&pull(&store, &*input), step, 0) else {
                    // It diverged.
                    return Ok(f64::INFINITY);
                };
                let push = Push {
                    step,
                    lane: 0,
                    examples: input.rows() as u32,
                    gradient: computed.gradients.remove(0),
                    pulled_at: step,
                };
                step += 1;
                let update = Update {
                    applied_by: Vec::new(),
                    number: step,
                    rate_factor: 1.0,
                    staleness: 0,
                    pushes: vec![push],
                };
                update.apply(&store);
            }
        }
        let mut sums = MetricAccumulator::default();
        for batch in 0..plan.eval_batches() {
            let input = worker.clone().read_eval(batch)?;
            sums.merge(&input.evaluate(&pull(&store, &*input))?.parse()?);
        }
        let metrics = worker.engine.description().metrics(&sums);
        Ok(metrics.rmse.unwrap_or(metrics.loss))
    }
}

/// The jobs of `init` freeze nothing.
fn pull(store: &Store, input: &dyn Minibatch) -> Pulled {
    let pull = Pull {
        ids: vec![input.ids(0).clone()],
        ..Pull::default()
    };
    Pulled {
        answers: Arc::new([gather(store, &pull, Precision::F32)]),
        frozen: Arc::default(),
        position: 0,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::distributed::plan::Span;

    /// The labels of a split, which are the rows' numbers.
    fn labels(survey: &Survey, dataset: &Dataset, split: Split) -> Vec<u32> {
        let block = |(block, rows): (usize, u32)| {
            let (spans, order) = (
                [Span {
                    block,
                    rows: 0..rows,
                }],
                Vec::from_iter(0..rows),
            );
            dataset
                .batches(split, &spans, &order, order.len())
                .unwrap()
                .remove(0)
                .labels
        };
        let labels = survey.blocks(split).into_iter().enumerate().flat_map(block);
        labels.map(|label| label as u32).collect()
    }

    #[test]
    fn trials_share_out_exactly_the_jobs_training_rows() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rows) = (
            folder.path().join("t.csv"),
            (0..400).map(|row| format!("1,{row}\n")),
        );
        std::fs::write(&path, format!("x,label\n{}", String::from_iter(rows))).unwrap();
        let job = Job::from_value(json!({
            "data": {"train": path, "holdout": 0.1, "label": {"type": "number"}},
            "features": [{"name": "x", "type": "numeric"}],
        }));
        let (job, root) = (job.unwrap(), Path::new("/"));
        let file = data::survey_file(&job, root, &data::list_files(&job, root).unwrap()[0]);
        let survey = Survey::merge(&job, vec![file.unwrap()]).unwrap();
        let training = labels(
            &survey,
            &Dataset::open(&job, &survey, root).unwrap(),
            Split::Train,
        );
        assert!(training.len() < 380);
        for seed in 1..=3 {
            let trial = Trial::new(&job, seed, None).unwrap();
            let [train, eval] =
                Split::ALL.map(|split| labels(&trial.survey, &trial.dataset, split));
            assert!((60..120).contains(&eval.len()));
            let mut seen = [train, eval].concat();
            seen.sort();
            assert_eq!(seen, training);
        }
    }
}
