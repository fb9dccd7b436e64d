//! A worker's tasks beside training: listing, surveying, describing the model, giving its first
//! values, evaluating, and watching for new files.

use std::sync::Arc;

use super::calls::{Calls, Response};
use crate::distributed::control::links::{Links, Target};
use crate::distributed::control::{Minibatch, WorkerDone, WorkerWork, Workload};
use crate::distributed::protocol::{AuxKind, AuxResult, AuxTask, Evaluate, JobAssignment, Message};
use crate::job::Precision;

#[derive(Default)]
enum Stage {
    #[default]
    New,
    Running(u64),
    Read(Arc<dyn Minibatch>),
    Pulling(Arc<dyn Minibatch>),
    Finished,
}

#[derive(Default)]
pub struct AuxRunner {
    current: Option<AuxTask>,
    stage: Stage,
}

impl AuxRunner {
    pub fn assign(&mut self, aux_task: Option<AuxTask>) {
        if aux_task != self.current {
            (self.current, self.stage) = (aux_task, Stage::New);
        }
    }

    pub fn interrupt(&mut self) {
        if let Stage::Pulling(input) = &self.stage {
            self.stage = Stage::Read(input.clone());
        }
    }

    pub fn awaits(&self, token: u64) -> bool {
        matches!(self.stage, Stage::Running(running) if running == token)
    }

    pub fn done(&mut self, done: WorkerDone, links: &mut Links) {
        self.stage = match (done, &self.current) {
            (WorkerDone::Read(mut inputs), _) => inputs.pop().map_or(Stage::Finished, Stage::Read),
            (WorkerDone::Found(result), Some(AuxTask { number, kind })) => {
                let result = AuxResult {
                    number: *number,
                    result,
                    is_of_watch: matches!(kind, Some(AuxKind::Watch(_))),
                };
                links.send(Target::Follow, Message::AuxResult(result));
                Stage::Finished
            }
            _ => Stage::Finished,
        };
    }

    /// `workload` is `None` while the task cannot use it.
    pub fn advance(
        &mut self,
        assigned: &JobAssignment,
        workload: Option<&Arc<dyn Workload>>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let Some(AuxTask {
            kind: Some(kind), ..
        }) = &self.current
        else {
            return;
        };
        let work = match (&self.stage, kind, workload.cloned()) {
            (Stage::New, &AuxKind::Evaluate(Evaluate { batch, .. }), Some(workload)) => {
                WorkerWork::ReadEval(workload, batch as usize)
            }
            (Stage::New, AuxKind::ListFiles(_), _) => WorkerWork::ListFiles(assigned.clone()),
            (Stage::New, AuxKind::SurveyFile(file), _) => {
                WorkerWork::SurveyFile(assigned.clone(), file.clone())
            }
            (Stage::New, AuxKind::SurveyFirstFile(file), _) => {
                WorkerWork::SurveyFirstFile(assigned.clone(), file.clone())
            }
            (Stage::New, AuxKind::Watch(watch), workload)
                if workload.is_some() || watch.survey.is_empty() =>
            {
                WorkerWork::Watch(assigned.clone(), workload, watch.clone())
            }
            (Stage::New, AuxKind::DescribeModel(_), _) => {
                WorkerWork::DescribeModel(assigned.clone())
            }
            (Stage::New, AuxKind::FirstValues(_), _) => WorkerWork::FirstValues(assigned.clone()),
            (Stage::Read(input), &AuxKind::Evaluate(Evaluate { step, .. }), Some(_)) => {
                calls.pull(Precision::F32, step, std::slice::from_ref(input), links);
                self.stage = Stage::Pulling(input.clone());
                return;
            }
            (Stage::Pulling(input), &AuxKind::Evaluate(Evaluate { step, .. }), Some(_)) => {
                let Some(Response::Done(answers)) = calls.take_response() else {
                    return;
                };
                WorkerWork::Evaluate(input.clone(), calls.for_evaluation(step, answers))
            }
            (_, _, None) => return self.interrupt(),
            _ => return,
        };
        self.stage = Stage::Running(calls.run(work, links));
    }
}
