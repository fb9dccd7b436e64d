//! What a member has asked of its own threads, and the one request it has out with the shards.

use std::sync::Arc;

use crate::control::links::{Line, Links};
use crate::control::{MemberWork, Now, Pulled, Unit, Work};
use crate::job::Wire;
use crate::protocol::{
    Answer, Blob, Code, Era, Message, Outcome, Pull, Push, Reply, Request, Tensors,
};

pub enum Response {
    /// From every shard.
    Done(Arc<[Tensors]>),
    MoveOn(u64),
}

#[derive(Default)]
pub struct Calls {
    /// Numbers both work and requests.
    counter: u64,
    /// `None` from when a shard refuses the era until the leader names one again.
    era: Option<Era>,
    open: Option<u64>,
    pub sent_at: Now,
    answers: Vec<Option<Tensors>>,
    response: Option<Response>,
    /// The frozen variables are pulled once in an era.
    frozen: Arc<Vec<f32>>,
    frozen_era: Option<Era>,
    awaits_frozen: bool,
    /// The steps that shard 0 had taken at its last answer.
    pub shard_steps: u64,
}

impl Calls {
    pub fn run(&mut self, work: MemberWork, links: &mut Links) -> u64 {
        self.counter += 1;
        links.io.run(Work::Member(self.counter, work));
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

    /// Sends every shard its part, and forgets any earlier request.
    pub fn request(
        &mut self,
        shards: usize,
        wire: Wire,
        mut push: impl FnMut(usize) -> Option<Push>,
        pull: Option<(u64, &[Arc<Unit>])>,
        links: &mut Links,
    ) {
        self.cancel();
        let Some(era) = self.era else { return };
        self.counter += 1;
        (self.open, self.answers) = (Some(self.counter), vec![None; shards]);
        self.sent_at = links.io.now;
        self.awaits_frozen = pull.is_some() && self.frozen_era != Some(era);
        for shard in 0..shards {
            let pull = pull.map(|(step, units)| {
                let ids = units
                    .iter()
                    .flat_map(|unit| unit.ids[shard].iter().cloned());
                Pull {
                    step,
                    ids: Tensors(ids.collect()),
                    frozen: self.awaits_frozen,
                }
            });
            let request = Request {
                era,
                id: self.counter,
                wire,
                push: push(shard),
                pull,
            };
            links.send(Line::Exchange(shard), Message::Request(request));
        }
    }

    pub fn answered(&mut self, shard: usize, reply: Reply) -> Result<(), Outcome> {
        if self.open != Some(reply.id) {
            return Ok(());
        }
        if shard == 0 {
            self.shard_steps = reply.steps;
        }
        match reply.answer {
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
            Answer::WrongEra => self.era = None,
            Answer::Invalid(reason) => {
                let message = format!("shard {shard} refused a request: {reason}");
                return Err(Outcome::new(Code::Failed, message));
            }
        }
        self.open = None;
        Ok(())
    }

    fn keep_frozen(&mut self) {
        let slices: Vec<_> = self
            .answers
            .iter_mut()
            .flatten()
            .filter_map(|answer| answer.0.pop())
            .collect();
        let slices: Vec<&[f32]> = slices.iter().map(Blob::values).collect();
        (self.frozen, self.frozen_era) = (Arc::new(slices.concat()), self.era);
    }

    /// The weights for the batch at `position` of an answered pull.
    pub fn pulled(&self, answers: Arc<[Tensors]>, position: usize) -> Pulled {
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
