//! A worker's reading and computing.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tracing::info;

use super::Executor;
use super::follow::survey_first_file;
use crate::data::{self, Schema, Survey};
use crate::distributed::control::{WorkerDone, WorkerWork, Workload};
use crate::distributed::protocol::{Blob, Code, JobAssignment, Outcome};
use crate::engine::python::{PythonEngine, TRAIN};
use crate::engine::{self, Engine, Python};
use crate::job::{DataRoot, Job, Precision};
use crate::worker::WorkerContext;

impl Executor {
    pub(super) fn for_worker(&self, work: WorkerWork) -> Result<WorkerDone, Outcome> {
        let (python, slowdown) = (&self.python, self.slowdown);
        let code = match work {
            WorkerWork::Compute { .. } | WorkerWork::Evaluate(..) => Code::Failed,
            _ => Code::BadInput,
        };
        let result = match work {
            WorkerWork::ListFiles(assigned) => list_files(&assigned).map(WorkerDone::Found),
            WorkerWork::SurveyFile(assigned, file) => {
                survey_file(&assigned, &file, python).map(WorkerDone::Found)
            }
            WorkerWork::SurveyFirstFile(assigned, file) => {
                survey_first_file(&assigned, &file).map(WorkerDone::Found)
            }
            WorkerWork::Watch(assigned, workload, watch) => {
                (self.watch(&assigned, workload.as_deref(), &watch)).map(WorkerDone::Found)
            }
            WorkerWork::DescribeModel(assigned) => {
                describe(&assigned, python).map(WorkerDone::Found)
            }
            WorkerWork::FirstValues(assigned) => {
                first_values(&assigned, python).map(WorkerDone::Found)
            }
            WorkerWork::Prepare(assigned) => prepare(&assigned, python).map(WorkerDone::Prepared),
            WorkerWork::Read {
                workload,
                segment,
                steps,
                lane,
            } => workload
                .read(segment.as_deref(), steps, lane)
                .map(WorkerDone::Read),
            WorkerWork::ReadEval(workload, batch) => {
                (workload.read_eval(batch)).map(|input| WorkerDone::Read(vec![input]))
            }
            WorkerWork::Compute {
                input,
                pulled,
                step,
                lane,
                ..
            } => {
                let start = Instant::now();
                let computed = input.gradients(&pulled, step, lane);
                if slowdown > 1.0 {
                    std::thread::sleep(start.elapsed().mul_f64(slowdown - 1.0));
                }
                computed.map(WorkerDone::Computed)
            }
            WorkerWork::Evaluate(input, pulled) => input.evaluate(&pulled).map(WorkerDone::Found),
        };
        result.map_err(|error| Outcome::from_error(code, &error))
    }
}

fn list_files(assigned: &JobAssignment) -> Result<Blob> {
    let job: Job = assigned.job.parse()?;
    if job.has_dataset() {
        return Ok(Blob::json(&["dataset"]));
    }
    let files = data::list_files(&job.with_fixed_files(), assigned.root())?;
    let items: Result<Vec<_>, _> = files.iter().map(serde_json::to_string).collect();
    Ok(Blob::json(&items?))
}

/// Of a Python dataset it gives the whole survey.
fn survey_file(assigned: &JobAssignment, file: &str, python: &Python) -> Result<Blob> {
    let job: Job = assigned.job.parse()?;
    if job.has_dataset() {
        return Ok(Blob::json(
            &PythonEngine::start(&job, Schema::default(), python)?.survey(TRAIN)?,
        ));
    }
    let survey = data::survey_file(&job, assigned.root(), &serde_json::from_str(file)?)?;
    Ok(Blob::json(&survey))
}

fn describe(assigned: &JobAssignment, python: &Python) -> Result<Blob> {
    let engine = engine::build(
        &assigned.job.parse()?,
        &assigned.survey.parse()?,
        None,
        python,
    )?;
    Ok(Blob::json(engine.description()))
}

fn first_values(assigned: &JobAssignment, python: &Python) -> Result<Blob> {
    let (job, survey): (_, Survey) = (assigned.job.parse()?, assigned.survey.parse()?);
    Ok(Blob::new(
        PythonEngine::start(&job, survey.schema(&job)?, python)?.first_values()?,
    ))
}

fn prepare(assigned: &JobAssignment, python: &Python) -> Result<Arc<dyn Workload>> {
    let (job, survey): (Job, _) = (assigned.job.parse()?, assigned.survey.parse()?);
    let (root, shards) = (assigned.root(), assigned.shards as usize);
    if job.train.precision == Precision::Bf16 {
        match job.train.precision.if_faster() {
            Precision::Bf16 => info!("training in bf16"),
            Precision::F32 => info!("training in f32, since this processor is not faster in bf16"),
        }
    }
    let engine = engine::build(&job, &survey, Some(&assigned.model.parse()?), python)?;
    Ok(context(job, &survey, engine, root, shards)?)
}

pub fn context(
    job: Job,
    survey: &Survey,
    engine: Arc<dyn Engine>,
    root: DataRoot,
    shards: usize,
) -> Result<Arc<WorkerContext>> {
    let context = WorkerContext::open(job, survey, engine, root, shards)?;
    context.check_metric()?;
    Ok(context)
}
