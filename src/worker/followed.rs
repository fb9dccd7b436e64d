//! A worker's part in `data.follow`. It opens a file only for its steps, since it may be deleted
//! after them, and scores each new batch before that is trained.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tracing::subscriber::{NoSubscriber, with_default};

use super::{StepInput, WorkerContext};
use crate::data::{Batch, Dataset, Survey, SurveyedFile};
use crate::distributed::control::Pulled;
use crate::distributed::follow::Surveyed;
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{ListedFile, Segment};
use crate::engine::Inputs;
use crate::job::{DataRoot, Job};
use crate::model::{MetricAccumulator, Weights};

/// The current segment, the next, and one that another worker has left unfinished.
const OPEN_SEGMENTS: usize = 3;

pub struct Followed {
    survey: Survey,
    root: DataRoot,
    /// The most recently read comes first.
    open: Mutex<VecDeque<Arc<OpenRows>>>,
    /// Since the last report.
    sums: Mutex<Option<MetricAccumulator>>,
}

struct OpenRows {
    /// `None`: those of the first files.
    segment: Option<(u64, ListedFile)>,
    plan: Plan,
    dataset: Dataset,
}

impl Followed {
    pub fn new(survey: Survey, root: DataRoot) -> Self {
        Self {
            survey,
            root,
            open: Mutex::default(),
            sums: Mutex::default(),
        }
    }

    pub fn survey(&self, job: &Job, file: &ListedFile) -> Result<Surveyed> {
        let file = self.survey.survey_new_file(job, &self.root, file)?;
        Ok(Surveyed {
            measures: self.survey.measure(job, &file),
            survey: serde_json::to_string(&file)?,
        })
    }

    pub fn batches(
        &self,
        context: &WorkerContext,
        segment: Option<&Segment>,
        steps: Range<u64>,
        lane: u32,
    ) -> Result<Vec<Batch>> {
        if segment.is_some_and(|segment| segment.lost.covers(steps.clone())) {
            return Ok(Vec::new());
        }
        let name = segment.map(|segment| (segment.first_step, segment.file.clone()));
        let known = {
            let mut open = self.open.lock();
            let at = open.iter().position(|rows| rows.segment == name);
            at.and_then(|at| open.remove(at))
        };
        let select = |rows: Arc<OpenRows>| {
            let batches = context.select(&rows.plan, &rows.dataset, steps.clone(), lane)?;
            anyhow::Ok((rows, batches))
        };
        // Its file may have been moved since it was opened.
        let (rows, batches) = match known.map(select) {
            Some(Ok(found)) => found,
            _ => {
                let (plan, dataset) = self.open(context, segment)?;
                select(Arc::new(OpenRows {
                    segment: name,
                    plan,
                    dataset,
                }))?
            }
        };
        let mut open = self.open.lock();
        open.push_front(rows);
        open.truncate(OPEN_SEGMENTS);
        Ok(batches)
    }

    fn open(&self, context: &WorkerContext, segment: Option<&Segment>) -> Result<(Plan, Dataset)> {
        let (job, survey, root) = (&context.job, &self.survey, &self.root);
        let Some(segment) = segment else {
            let dataset = Dataset::open(job, survey, root.clone())?;
            return Ok((context.plan.clone(), dataset));
        };
        let mut file: SurveyedFile = match segment.survey.data.is_empty() {
            true => self.survey_again(job, segment)?,
            false => segment.survey.parse()?,
        };
        // It may have been moved.
        file.name = (&segment.file).into();
        let plan = context.plan.of_segment(segment);
        let plan = plan.with_blocks(file.blocks.sizes().collect());
        Ok((plan, context.dataset.of_new_file(job, survey, root, file)?))
    }

    /// Its bad rows were allowed, and named, when it was taken.
    fn survey_again(&self, job: &Job, segment: &Segment) -> Result<SurveyedFile> {
        let mut lenient = job.clone();
        (lenient.data.iter_mut()).for_each(|data| data.max_bad_rows = u64::MAX);
        let file = with_default(NoSubscriber::new(), || {
            (self.survey).survey_new_file(&lenient, &self.root, &segment.file)
        })?;
        let found = self.survey.measure(job, &file);
        ensure!(
            (found.rows, found.content) == (segment.rows, segment.content),
            "{} differs from the file that was taken",
            segment.file.name
        );
        Ok(file)
    }

    /// Scores the batches of a step with the weights that it pulled, if their rows are new to those.
    pub fn score(&self, input: &StepInput, pulled: &Pulled, step: u64) -> Result<()> {
        let WorkerContext {
            job, plan, engine, ..
        } = &*input.context;
        if (plan.epoch_steps()..plan.first_steps()).contains(&step) {
            return Ok(());
        }
        input.with_weights(pulled, job.train.wire, |weights| {
            let tables = 0..weights.tables.len();
            // A window's rows are pulled once for all its batches.
            let places = tables.filter(|_| input.batches.len() > 1);
            let places: Vec<HashMap<_, _>> =
                Vec::from_iter(places.map(|table| input.ids_in(table).zip(0..).collect()));
            for (batch, lookup) in &input.batches {
                let own_rows = |(table, places): (usize, &HashMap<_, usize>)| {
                    let (rows, dim) = (&weights.tables[table], weights.layout.tables[table].dim);
                    let ids = lookup.ids[table].iter();
                    (ids.flat_map(|id| &rows[places[&id] * dim..][..dim])
                        .copied())
                    .collect()
                };
                let own = Vec::from_iter(places.iter().enumerate().map(own_rows));
                let tables = if own.is_empty() { weights.tables } else { &own };
                let outputs = engine.outputs(Inputs {
                    batch,
                    lookup,
                    weights: Weights { tables, ..weights },
                })?;
                let sums = engine.description().score(outputs, batch).condensed();
                self.sums.lock().get_or_insert_default().merge(&sums);
            }
            Ok(())
        })
    }

    pub fn take_sums(&self) -> Option<String> {
        serde_json::to_string(&self.sums.lock().take()?).ok()
    }
}
