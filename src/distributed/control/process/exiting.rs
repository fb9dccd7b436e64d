//! Why a process ends, and what it stays for until then.

use std::time::Duration;

use tracing::info;

use super::{FINISH_CHECK_INTERVAL, Process};
use crate::distributed::control::leader::Leader;
use crate::distributed::control::worker::Worker;
use crate::distributed::control::{Halt, Work, seconds};
use crate::distributed::protocol::{Code, Outcome};
use crate::distributed::ps::Shard;

/// After SIGTERM, how long a shard waits for its checkpoint to begin.
const LEAVING_LIMIT: Duration = Duration::from_secs(20);
/// How much later than a worker the shards may get the same SIGTERM.
const SIGNAL_SPREAD: Duration = Duration::from_millis(300);
/// After the job's end, how long a shard stays for the leader's last word.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(7);

impl Process {
    /// The job is over, or this process's part in it.
    pub(super) fn end(&mut self, outcome: Outcome) {
        self.ending.get_or_insert((outcome, self.links.io.now));
        if let Some(worker) = self.worker.take() {
            worker.hang_up(&mut self.links);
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
        self.with_leader(|leader, links| {
            leader.stop(links.io.now);
            Ok(())
        });
        self.with_shard(Shard::leave);
        self.with_worker(Worker::leave);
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
                // A worker can take over only once shard 0 has noticed the silence, too.
                let silences = if shard.has_callers() { 3 } else { 1 };
                let silence = seconds(self.links.io.timeouts.silence_secs);
                let abandoned = self.alone.elapsed(now) >= silence * silences;
                shard.is_unsaved()
                    && !abandoned
                    && (shard.is_saving() || now - *since < LEAVING_LIMIT)
            });
        let worker_stays = self.worker.as_ref().is_some_and(|worker| {
            let limit = match worker.is_save_awaited() {
                true => LEAVING_LIMIT,
                false => SIGNAL_SPREAD,
            };
            !worker.has_left() || (self.may_have_to_save() && now - *since < limit)
        });
        let is_scoring = self
            .evaluator
            .as_ref()
            .is_some_and(|evaluator| !evaluator.is_through());
        let evaluator_stays = is_scoring && outcome.code == Code::Done;
        (self.leader.is_none() && !shard_stays && !worker_stays && !evaluator_stays)
            .then(|| outcome.clone())
    }

    /// Whether the job can have finished without a word to this process.
    fn is_out_of_touch(&self) -> bool {
        !self.has_leader() || self.leader.as_ref().is_some_and(Leader::is_cut_off)
    }

    pub(super) fn see_if_finished(&mut self) {
        let (now, has_met_job) = (self.links.io.now, self.job().is_some());
        if self.is_out_of_touch()
            && (has_met_job || now >= self.finish_grace)
            && let Some(model_dir) = self.model_dir()
            && self.next_finish_check.take_if(|at| now >= *at).is_some()
        {
            self.links.io.run(Work::SeeIfFinished {
                model_dir,
                job: self.settings.job.clone().map(Box::new),
                sets: self.settings.sets.clone(),
                data_root: self.settings.data_root.clone(),
                is_newcomer: !has_met_job,
            });
        }
    }

    pub(super) fn saw_if_finished(&mut self, finished: bool) {
        self.next_finish_check = Some(self.links.io.now + FINISH_CHECK_INTERVAL);
        if finished && self.is_out_of_touch() {
            self.end(Outcome::new(
                Code::Done,
                "model_dir shows that the job has finished",
            ));
            self.shard_may_go = true;
            self.with_leader(|_, _| Err(Halt::Resign("another leader has finished".into())));
        }
    }
}
