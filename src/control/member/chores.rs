//! A member's work beside training: listing, surveying and evaluating.

use std::sync::Arc;

use super::calls::{Calls, Response};
use crate::control::links::{Line, Links};
use crate::control::{Kit, MemberDone, MemberWork, Unit};
use crate::job::{Job, Wire};
use crate::protocol::{Chore, Message};

#[derive(Default)]
enum Stage {
    #[default]
    New,
    Running(u64),
    Read(Arc<Unit>),
    Pulling(Arc<Unit>),
    Finished,
}

#[derive(Default)]
pub struct Chores {
    current: Option<(u64, Chore)>,
    stage: Stage,
}

impl Chores {
    pub fn assign(&mut self, chore: Option<(u64, Chore)>) {
        if chore != self.current {
            (self.current, self.stage) = (chore, Stage::New);
        }
    }

    pub fn interrupt(&mut self) {
        if let Stage::Pulling(unit) = &self.stage {
            self.stage = Stage::Read(unit.clone());
        }
    }

    pub fn awaits(&self, token: u64) -> bool {
        matches!(self.stage, Stage::Running(running) if running == token)
    }

    pub fn done(&mut self, done: MemberDone, links: &mut Links) {
        self.stage = match (done, &self.current) {
            (MemberDone::Read(mut units), _) => units.pop().map_or(Stage::Finished, Stage::Read),
            (MemberDone::Found(finding), Some((chore, _))) => {
                let found = Message::Found {
                    chore: *chore,
                    finding: Box::new(finding),
                };
                links.send(Line::Follow, found);
                Stage::Finished
            }
            _ => Stage::Finished,
        };
    }

    /// `kit` is `None` while the shards cannot be used.
    pub fn advance(
        &mut self,
        job: &Job,
        data_root: impl Fn() -> String,
        kit: Option<&Arc<Kit>>,
        calls: &mut Calls,
        links: &mut Links,
    ) {
        let Some((_, chore)) = &self.current else {
            return;
        };
        let work = match (&self.stage, chore, kit.cloned()) {
            (Stage::New, Chore::List | Chore::Survey(_), _) => MemberWork::Scan {
                chore: chore.clone(),
                job: Box::new(job.clone()),
                data_root: data_root(),
            },
            (Stage::New, &Chore::Evaluate { batch, .. }, Some(kit)) => {
                MemberWork::ReadEval { kit, batch }
            }
            (Stage::Read(unit), &Chore::Evaluate { step, .. }, Some(kit)) => {
                calls.request(
                    kit.shards,
                    Wire::F32,
                    |_| None,
                    Some((step, std::slice::from_ref(unit))),
                    links,
                );
                self.stage = Stage::Pulling(unit.clone());
                return;
            }
            (Stage::Pulling(unit), _, Some(kit)) => {
                let Some(Response::Done(answers)) = calls.take_response() else {
                    return;
                };
                MemberWork::Evaluate {
                    kit,
                    unit: unit.clone(),
                    pulled: calls.pulled(answers, 0),
                }
            }
            (_, _, None) => return self.interrupt(),
            _ => return,
        };
        self.stage = Stage::Running(calls.run(work, links));
    }
}
