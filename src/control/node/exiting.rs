//! Why a process ends, and what it stays for until then.

use std::time::Duration;

use tracing::info;

use super::Node;
use crate::control::leader::Leader;
use crate::control::member::Member;
use crate::control::{Halt, Work, seconds};
use crate::protocol::{Code, Outcome};
use crate::shard::Shard;

/// After SIGTERM, how long a shard waits for its checkpoint to begin.
const LEAVING_LIMIT: Duration = Duration::from_secs(20);
/// After the job's end, how long a shard stays for the leader's last word.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(7);

impl Node {
    /// The job is over, or this process's part in it.
    pub(super) fn end(&mut self, outcome: Outcome) {
        self.ending.get_or_insert((outcome, self.links.io.now));
        if let Some(member) = self.member.take() {
            member.hang_up(&mut self.links);
        }
    }

    /// Nothing is left to wait for.
    pub(super) fn give_up(&mut self, outcome: Outcome) {
        if self.leader.is_some() {
            self.with_leader(|_, _| Err(Halt::Fail(outcome.clone())));
        } else {
            self.shard_may_go = true;
        }
        self.end(outcome);
    }

    pub(super) fn terminate(&mut self) {
        if self.ending.is_some() {
            self.evaluator = None;
            return;
        }
        info!("asked to stop");
        let outcome = Outcome::new(Code::Terminated, "stopped by a signal");
        self.ending = Some((outcome, self.links.io.now));
        self.with_leader(Leader::stop);
        self.with_shard(Shard::leave);
        self.with_member(Member::leave);
    }

    pub(super) fn exit(&self) -> Option<Outcome> {
        let (outcome, since) = self.ending.as_ref()?;
        let now = self.links.io.now;
        let shard_stays = self
            .shard
            .as_ref()
            .filter(|_| !self.shard_may_go)
            .is_some_and(|shard| {
                if outcome.code != Code::Terminated {
                    return shard.has_leader() && now - *since < LAST_WORD_LIMIT;
                }
                let abandoned =
                    self.alone.elapsed(now) >= seconds(self.links.io.timeouts.silence_secs);
                shard.is_unsaved()
                    && !abandoned
                    && (shard.is_saving() || now - *since < LEAVING_LIMIT)
            });
        let member_stays = self
            .member
            .as_ref()
            .is_some_and(|member| !member.has_left());
        let is_scoring = self
            .evaluator
            .as_ref()
            .is_some_and(|evaluator| !evaluator.is_through());
        let evaluator_stays = is_scoring && outcome.code == Code::Done;
        (self.leader.is_none() && !shard_stays && !member_stays && !evaluator_stays)
            .then(|| outcome.clone())
    }

    pub(super) fn see_if_finished(&mut self) {
        let Some(model_dir) = self.model_dir() else {
            return;
        };
        if self
            .next_finish_check
            .take_if(|at| self.links.io.now >= *at)
            .is_some()
        {
            let job = self.settings.job.clone().map(Box::new);
            self.links.io.run(Work::SeeIfFinished {
                model_dir,
                job,
                sets: self.settings.sets.clone(),
            });
        }
    }
}
