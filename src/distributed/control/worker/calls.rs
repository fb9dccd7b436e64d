//! What a worker has asked of its own threads, and the one request it has out with the shards.

use std::sync::Arc;

use crate::distributed::control::links::{Links, Target};
use crate::distributed::control::{Minibatch, Now, Pulled, Work, WorkerWork};
use crate::distributed::protocol::{
    Answer, Code, Era, Message, Outcome, Pull, Push, Reply, Request, ShardWeights,
};
use crate::job::Precision;

pub enum Response {
    /// From every shard.
    Done(Arc<[ShardWeights]>),
    MoveOn(u64),
}

#[derive(Default)]
pub struct Calls {
    pub shards: usize,
    /// Numbers both work and requests.
    counter: u64,
    /// `None` from when a shard refuses the era until the leader names one again.
    era: Option<Era>,
    open: Option<u64>,
    pub sent_at: Now,
    answers: Vec<Option<ShardWeights>>,
    response: Option<Response>,
    /// The frozen variables are pulled once in an era.
    frozen: Arc<Vec<f32>>,
    frozen_era: Option<Era>,
    awaits_frozen: bool,
    /// The steps that shard 0 had taken at its last answer.
    pub shard_steps: u64,
    /// While the shards are closed for an evaluation: its step, and the answers that had the dense weights.
    evaluated: Option<(u64, Arc<[ShardWeights]>)>,
}

impl Calls {
    pub fn run(&mut self, work: WorkerWork, links: &mut Links) -> u64 {
        self.counter += 1;
        links.io.run(Work::Worker(self.counter, work));
        self.counter
    }

    pub fn enter(&mut self, era: Option<Era>) {
        self.era = era;
    }

    pub fn is_in_era(&self) -> bool {
        self.era.is_some()
    }

    pub fn open_request(&self) -> Option<u64> {
        self.open
    }

    pub fn cancel(&mut self) {
        (self.open, self.response) = (None, None);
    }

    pub fn pull(
        &mut self,
        wire: Precision,
        step: u64,
        of: &[Arc<dyn Minibatch>],
        links: &mut Links,
    ) {
        self.request(wire, |_| None, Some((step, of)), links);
    }

    /// `answers` to a pull for the evaluation at `step`, with the dense weights of its first.
    pub fn for_evaluation(&mut self, step: u64, answers: Arc<[ShardWeights]>) -> Pulled {
        self.evaluated.take_if(|(of, _)| *of != step);
        let (_, first) = self
            .evaluated
            .get_or_insert_with(|| (step, answers.clone()));
        let completed = answers
            .iter()
            .zip(first.iter())
            .map(|(own, first)| ShardWeights {
                dense: first.dense.clone(),
                ..own.clone()
            });
        let answers = completed.collect();
        self.pulled(answers, 0)
    }

    pub fn end_evaluation(&mut self) {
        self.evaluated = None;
    }

    /// Sends every shard its part, and forgets any earlier request.
    pub fn request(
        &mut self,
        wire: Precision,
        mut push: impl FnMut(usize) -> Option<Push>,
        pull: Option<(u64, &[Arc<dyn Minibatch>])>,
        links: &mut Links,
    ) {
        self.cancel();
        let Some(era) = self.era else { return };
        self.counter += 1;
        (self.open, self.answers) = (Some(self.counter), vec![None; self.shards]);
        self.sent_at = links.io.now;
        self.awaits_frozen = pull.is_some() && self.frozen_era != Some(era);
        for shard in 0..self.shards {
            let pull = pull.map(|(step, inputs)| Pull {
                step,
                ids: inputs
                    .iter()
                    .map(|input| input.ids(shard).clone())
                    .collect(),
                frozen: self.awaits_frozen,
                rows_only: self.evaluated.as_ref().is_some_and(|(of, _)| *of == step),
            });
            let request = Request {
                era,
                id: self.counter,
                bf16: wire == Precision::Bf16,
                push: push(shard),
                pull,
            };
            links.send(Target::PushPull(shard), Message::Request(request));
        }
    }

    pub fn answered(&mut self, shard: usize, reply: Reply) -> Result<(), Outcome> {
        let Some(answer) = reply.answer.filter(|_| self.open == Some(reply.id)) else {
            return Ok(());
        };
        if shard == 0 {
            self.shard_steps = reply.steps;
        }
        match answer {
            Answer::Done(weights) => {
                self.answers[shard] = Some(weights);
                if self.answers.iter().any(Option::is_none) {
                    return Ok(());
                }
                if self.awaits_frozen {
                    self.keep_frozen();
                }
                self.response = Some(Response::Done(self.answers.drain(..).flatten().collect()));
            }
            Answer::MoveOn(step) => self.response = Some(Response::MoveOn(step)),
            Answer::WrongEra(_) => self.era = None,
            Answer::Invalid(reason) => {
                let message = format!("shard {shard} refused a request: {reason}");
                return Err(Outcome::new(Code::Failed, message));
            }
        }
        self.open = None;
        Ok(())
    }

    fn keep_frozen(&mut self) {
        let answers = self.answers.iter().flatten();
        let slices: Vec<&[f32]> = answers.map(|answer| answer.frozen.values()).collect();
        (self.frozen, self.frozen_era) = (Arc::new(slices.concat()), self.era);
    }

    /// The weights for the batch at `position` of an answered pull.
    pub fn pulled(&self, answers: Arc<[ShardWeights]>, position: usize) -> Pulled {
        Pulled {
            answers,
            frozen: self.frozen.clone(),
            position,
        }
    }

    pub fn take_response(&mut self) -> Option<Response> {
        self.response.take()
    }
}
