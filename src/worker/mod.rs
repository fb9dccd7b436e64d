//! A worker's step: read the rows, look up their ids (`input`), then compute, clip and cut the
//! gradients for the shards (`step`). When it does which is decided in `distributed/control/worker`.

mod clip;
mod followed;
mod input;
mod local_steps;
mod metric;
mod step;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::data::{Batch, Dataset, Split, Survey};
use crate::distributed::control::{Minibatch, Workload};
use crate::distributed::follow::Surveyed;
use crate::distributed::plan::{Plan, Selection};
use crate::distributed::protocol::{ListedFile, Segment};
use crate::distributed::variables::Layout;
use crate::engine::Engine;
use crate::engine::python::{EVAL, Rows, TRAIN};
use crate::job::{DataRoot, Job};
use crate::optim::Rule;
use followed::Followed;
use input::StepInput;
use local_steps::LocalState;

/// All that a worker needs to read and to compute.
pub struct WorkerContext {
    job: Job,
    plan: Plan,
    pub engine: Arc<dyn Engine>,
    pub layout: Layout,
    dataset: Arc<Dataset>,
    /// It then has the training rows, and `dataset` only the evaluation's.
    followed: Option<Followed>,
    shards: usize,
    local_rules: Vec<Rule>,
    local: Mutex<LocalState>,
}

impl WorkerContext {
    pub fn new(
        job: Job,
        survey: &Survey,
        engine: Arc<dyn Engine>,
        dataset: Arc<Dataset>,
        shards: usize,
    ) -> Result<Arc<Self>> {
        Self::build(job, survey, engine, dataset, shards).map(Arc::new)
    }

    /// For training on the files under `root`.
    pub fn open(
        job: Job,
        survey: &Survey,
        engine: Arc<dyn Engine>,
        root: DataRoot,
        shards: usize,
    ) -> Result<Arc<Self>> {
        let (dataset, followed) = match job.follows() {
            true => (
                Dataset::open_for_eval(&job, survey, root.clone())?,
                Some(Followed::new(survey.clone(), root)),
            ),
            false => (Dataset::open(&job, survey, root)?, None),
        };
        let context = Self::build(job, survey, engine, Arc::new(dataset), shards)?;
        Ok(Arc::new(Self {
            followed,
            ..context
        }))
    }

    fn build(
        job: Job,
        survey: &Survey,
        engine: Arc<dyn Engine>,
        dataset: Arc<Dataset>,
        shards: usize,
    ) -> Result<Self> {
        let plan = survey.plan(&job);
        let (model, steps) = (engine.description(), plan.schedule_steps());
        let layout = model.layout(&job, steps)?;
        Ok(Self {
            local_rules: model.local_rules(&job, &layout, steps),
            layout,
            engine,
            plan,
            dataset,
            job,
            shards,
            followed: None,
            local: Mutex::default(),
        })
    }

    pub fn eval_batch(&self, batch: usize) -> Result<Batch> {
        let batches = self.plan.eval_batches();
        ensure!(
            batch < batches,
            "there is no evaluation batch {batch} of {batches}"
        );
        if let Some(python) = self.engine.python().filter(|_| self.job.has_dataset()) {
            let rows = Rows::to_score(EVAL, batch as u64, self.plan.eval_indices(batch));
            return Ok(python.load(&[rows])?.remove(0));
        }
        if !self.job.has_data() {
            return Ok(Batch::without_data());
        }
        let Selection { spans, order } = self.plan.select_eval(batch);
        let read = self
            .dataset
            .batches(Split::Eval, &spans, &order, order.len());
        read?.pop().context("an evaluation batch is empty")
    }

    /// Those of a lane in steps of one task. In an epoch's last step it may be short, or empty.
    pub fn training_batches(&self, steps: Range<u64>, lane: u32) -> Result<Vec<Batch>> {
        let Self { job, plan, .. } = self;
        let size = job.train.batch_size as usize;
        if let Some(python) = self.engine.python().filter(|_| job.has_dataset()) {
            let mut batches = Vec::new();
            for step in steps {
                let (indices, numbers) =
                    (plan.indices(step, lane), plan.batch_number(step, lane)..);
                batches.extend(
                    indices
                        .chunks(size)
                        .zip(numbers)
                        .map(|(indices, number)| Rows {
                            split: TRAIN,
                            epoch: plan.epoch_of(step),
                            number,
                            indices: indices.into(),
                        }),
                );
            }
            return python.load(&batches);
        }
        match &self.followed {
            Some(followed) => followed.batches(self, None, steps, lane),
            None => self.select(plan, &self.dataset, steps, lane),
        }
    }

    fn select(
        &self,
        plan: &Plan,
        dataset: &Dataset,
        steps: Range<u64>,
        lane: u32,
    ) -> Result<Vec<Batch>> {
        let train = &self.job.train;
        let (size, window) = (train.batch_size as usize, u64::from(train.local_steps));
        let Selection { spans, order } = plan.select(steps.clone(), lane);
        let number =
            |batch: u64| plan.batch_number(steps.start + batch / window, lane) + batch % window;
        dataset.training_batches(&spans, &order, size, number)
    }
}

impl Workload for WorkerContext {
    fn job(&self) -> &Job {
        &self.job
    }

    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn read(
        self: Arc<Self>,
        segment: Option<&Segment>,
        steps: Range<u64>,
        lane: u32,
    ) -> Result<Vec<Arc<dyn Minibatch>>> {
        let of_segment = segment.map(|segment| self.plan.of_segment(segment));
        let (job, plan) = (&self.job, of_segment.as_ref().unwrap_or(&self.plan));
        ensure!(
            lane < plan.lanes() && plan.is_in_one_task(&steps),
            "the leader asked for steps {steps:?} of lane {lane}, which are not in one task of the plan"
        );
        let count = (steps.end - steps.start) as usize;
        let window = job.train.local_steps as usize;
        if !job.has_data() && !job.has_dataset() {
            let input = StepInput::prepare(&self, vec![Batch::without_data(); window]);
            return Ok(vec![input; count]);
        }
        let batches = match &self.followed {
            Some(followed) => followed.batches(&self, segment, steps.clone(), lane)?,
            None => self.training_batches(steps.clone(), lane)?,
        };
        let mut batches = batches.into_iter();
        let input = |step| {
            let mut own = Vec::from_iter(batches.by_ref().take(window));
            own.retain(|_| !segment.is_some_and(|segment| segment.lost.contains(step)));
            StepInput::prepare(&self, own)
        };
        Ok(steps.map(input).collect())
    }

    fn read_eval(self: Arc<Self>, batch: usize) -> Result<Arc<dyn Minibatch>> {
        Ok(StepInput::prepare(&self, vec![self.eval_batch(batch)?]))
    }

    fn blocks_read(&self) -> u64 {
        self.dataset.blocks_read()
    }

    fn survey(&self, file: &ListedFile) -> Result<Surveyed> {
        let followed = self.followed.as_ref();
        (followed.context("the job follows no files")?).survey(&self.job, file)
    }

    fn take_progressive_sums(&self) -> Option<String> {
        self.followed.as_ref()?.take_sums()
    }
}
