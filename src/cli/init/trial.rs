//! Short training runs that choose among a few jobs for a small table.
//!
//! No rule of thumb does: a noisy table needs a penalty a hundred times that of a clean one.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use tracing::subscriber::{NoSubscriber, with_default};

use crate::data::{self, Batch, Dataset, Span, Split, Survey};
use crate::job::Job;
use crate::kernels::{mix, shuffle};
use crate::model::{Gradients, Lookup, Model, Tally, Weights, Workspace};
use crate::shard::{Contribution, Store};

const SPLITS: u64 = 3;
const HELD_OUT: f64 = 0.25;
/// Another job than the first must lower the error by this share, or it may be luck.
const LEAST_GAIN: f64 = 0.005;
/// With fewer rows the trials are noise, and with more the penalty hardly matters.
const ROWS: std::ops::Range<u64> = 100..20_000;
/// Rows times epochs times input values in one run: about a second.
const MAX_WORK: u64 = 50_000_000;

pub fn is_worthwhile(job: &Job, rows: u64, width: usize) -> bool {
    ROWS.contains(&rows) && rows * job.train.epochs.unwrap_or(1) * width as u64 <= MAX_WORK
}

/// The position of the job with the least error on held-out rows. All read the same features.
pub fn best(jobs: &[Job]) -> Result<usize> {
    let job = &jobs[0];
    // Training will report titles and bad rows; a trial need not.
    let quietly = |seed| with_default(NoSubscriber::new(), || Trial::new(job, seed));
    let trials = (1..=SPLITS).map(quietly).collect::<Result<Vec<_>>>()?;
    let on_each_split = |job: &Job| trials.par_iter().map(|trial| trial.error(job)).collect();
    let errors: Vec<Vec<f64>> = jobs.par_iter().map(on_each_split).collect::<Result<_>>()?;
    let mut totals: Vec<f64> = errors.iter().map(|each| each.iter().sum()).collect();
    totals[0] *= 1.0 - LEAST_GAIN;
    let finite = (0..jobs.len()).filter(|&at| totals[at].is_finite());
    Ok(finite
        .min_by(|&a, &b| totals[a].total_cmp(&totals[b]))
        .unwrap_or(0))
}

/// One split of the training rows.
struct Trial {
    job: Job,
    survey: Survey,
    dataset: Dataset,
}

impl Trial {
    fn new(job: &Job, seed: u64) -> Result<Self> {
        let (mut job, root) = (
            Job {
                seed,
                ..job.clone()
            },
            Path::new("/"),
        );
        if let Some(data) = &mut job.data {
            (data.eval, data.holdout) = (Vec::new(), Some(HELD_OUT));
        }
        let files = data::list_files(&job, root)?;
        let parts = files.iter().map(|file| data::survey_file(&job, root, file));
        let survey = Survey::merge(&job, parts.collect::<Result<_>>()?)?;
        let dataset = Dataset::open(&job, &survey, root)?;
        Ok(Self {
            job,
            survey,
            dataset,
        })
    }

    /// The RMSE of a regression, else the loss.
    fn error(&self, candidate: &Job) -> Result<f64> {
        let job = Job {
            seed: self.job.seed,
            ..candidate.clone()
        };
        let model = Model::build(&job, &self.survey.schema(&job)?)?;
        let store = Store::new(Arc::new(model.layout().clone()), 0, 1);
        let (mut workspace, mut gradients, mut step) =
            (Workspace::default(), Gradients::default(), 0);
        for epoch in 0..job.train.epochs.unwrap_or(1) {
            for batch in self.shuffled(Split::Train, epoch)? {
                step += 1;
                let lookup = model.lookup(&batch, 1);
                with_weights(&store, &lookup, |weights| {
                    model.gradients(
                        &mut workspace,
                        &batch,
                        &lookup,
                        weights,
                        step,
                        &mut gradients,
                    )
                });
                let gradient = Contribution {
                    weight: 1.0,
                    dense: &gradients.dense,
                    ids: slices(&lookup.ids),
                    rows: slices(&gradients.rows),
                    counts: Vec::new(),
                };
                store.apply(step, 1.0, &[gradient]);
            }
        }
        let mut tally = Tally::default();
        for batch in self.shuffled(Split::Eval, 0)? {
            let lookup = model.lookup(&batch, 1);
            let score = |weights: Weights| model.evaluate(&mut workspace, &batch, &lookup, weights);
            tally.merge(&with_weights(&store, &lookup, score));
        }
        let metrics = model.metrics(&tally);
        Ok(metrics.rmse.unwrap_or(metrics.loss))
    }

    fn shuffled(&self, split: Split, epoch: u64) -> Result<Vec<Batch>> {
        let blocks = self.survey.blocks(split).into_iter().enumerate();
        let spans: Vec<_> = blocks
            .map(|(block, rows)| Span {
                block,
                rows: 0..rows,
            })
            .collect();
        let mut order: Vec<u32> = (0..self.survey.rows(split) as u32).collect();
        shuffle(&mut order, mix(self.job.seed, epoch));
        // Fewer rows than the job's, in smaller batches, take as many steps as its schedule expects.
        let batch_size = f64::from(self.job.train.batch_size) * (1.0 - HELD_OUT);
        self.dataset
            .batches(split, &spans, &order, batch_size as usize)
    }
}

fn slices<T>(lists: &[Vec<T>]) -> Vec<&[T]> {
    lists.iter().map(Vec::as_slice).collect()
}

fn with_weights<T>(store: &Store, lookup: &Lookup, pass: impl FnOnce(Weights) -> T) -> T {
    let pulled = store.pull(&slices(&lookup.ids), true);
    pass(Weights {
        dense: &pulled.dense,
        frozen: &[],
        rows: &slices(&pulled.rows),
    })
}
