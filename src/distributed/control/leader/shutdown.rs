//! The end of a job: the summary, then word to the workers and the shards, and to shard 0 last.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::info;

use super::status::ProgressMeter;
use super::{Session, Term};
use crate::distributed::control::links::{Links, Target};
use crate::distributed::control::{LeaderWork, Now};
use crate::distributed::protocol::{Code, JobEnd, LinkId, Message, Outcome};

/// How long the end is announced for listed processes that have not been heard from.
const LINGER: Duration = Duration::from_secs(5);
/// The summary of a job that did not finish is not worth a long wait on a broken disk.
const UNFINISHED_SUMMARY_LIMIT: Duration = Duration::from_secs(15);

pub enum End {
    /// With `summary.json`'s `stop_reason`.
    Finished(&'static str),
    Stopped,
}

impl End {
    /// With the `stop_reason`.
    pub fn outcome(self, session: Option<&Session>) -> (Outcome, &'static str) {
        let message = match (
            self,
            session.and_then(|session| session.final_checkpoint(true)),
        ) {
            (Self::Finished(reason), _) => {
                return (Outcome::new(Code::Done, "the job has finished"), reason);
            }
            (_, Some(saved)) => format!(
                "stopped at step {}; the same command resumes",
                saved.ledger.count()
            ),
            (_, None) => "stopped; the same command resumes from the last checkpoint".into(),
        };
        (Outcome::new(Code::Terminated, message), "signal")
    }
}

/// The summary's digest describes the steps counted beside it, or is left out.
pub fn summarise(
    session: &Session,
    meter: &ProgressMeter,
    outcome: &Outcome,
    stop_reason: &str,
    failure: Option<&Outcome>,
) -> LeaderWork {
    let is_stopped = outcome.code == Code::Terminated;
    let manifest = session.final_checkpoint(is_stopped);
    let failure = failure.filter(|_| is_stopped);
    let (outcome, stop_reason) = failure.map_or((outcome, stop_reason), |it| (it, &it.message));
    let trained = manifest.map_or(&session.era.done, |saved| &saved.ledger);
    let best = session.hooks.policy.kept_best(&session.job.job.evaluate);
    LeaderWork::Summarise {
        summary: Box::new(meter.summary(session, trained, outcome, stop_reason)),
        manifest: manifest.cloned(),
        best: best.cloned().map(Box::new),
        is_committing: session.checkpoints.is_committing,
    }
}

pub struct Shutdown {
    pub outcome: Outcome,
    pub awaits_summary: bool,
    pub told_shards: BTreeSet<usize>,
    pub is_over: bool,
    since: Now,
    told_workers: BTreeSet<LinkId>,
    mentioned_linger: bool,
}

impl Shutdown {
    pub fn new(outcome: Outcome, awaits_summary: bool, since: Now) -> Self {
        let (told_shards, is_over, told_workers, mentioned_linger) = Default::default();
        Self {
            outcome,
            awaits_summary,
            told_shards,
            is_over,
            since,
            told_workers,
            mentioned_linger,
        }
    }

    /// A job has finished only once its summary says so.
    pub fn is_unconfirmed_finish(&self) -> bool {
        self.awaits_summary && self.outcome.code == Code::Done
    }

    pub fn summarised(&mut self, now: Now) {
        (self.awaits_summary, self.since) = (false, now);
    }

    pub fn fail(&mut self, outcome: Outcome, term: &Term, now: Now) {
        if self.is_unconfirmed_finish() {
            *self = Self::new(outcome, false, now);
            return;
        }
        tracing::debug!("while ending: {}", outcome.message);
        // Shard 0 has refused the lease, so nobody can be told.
        self.is_over |= term.shards.found_running().is_none();
    }

    pub fn announce(&mut self, term: &Term, links: &mut Links) {
        let (code, waited) = (self.outcome.code, links.io.now - self.since);
        if self.awaits_summary && (code == Code::Done || waited < UNFINISHED_SUMMARY_LIMIT) {
            return;
        }
        // A signal ends only this process, and a newcomer's own mistake must not end a running job.
        let generation = term.shards.generation();
        let is_newcomer = generation == 0 && code != Code::Done;
        if code == Code::Terminated || (is_newcomer && term.shards.found_running() == Some(true)) {
            self.is_over = true;
            return;
        }
        let is_late = waited >= LINGER || term.stopping.is_some() || code == Code::PeerAway;
        if waited >= LINGER / 5 && !std::mem::replace(&mut self.mentioned_linger, true) {
            info!("staying up to {LINGER:?}, to tell absent processes that the job is over");
        }
        if term.shards.found_running().is_none() {
            self.is_over = is_late;
            return;
        }
        let end = || {
            let mut outcome = self.outcome.clone();
            if code != Code::Done {
                // So that nobody looks for the cause in a process that was only told of it.
                let leader = term.settings.me.identity();
                outcome.message = format!("{leader} ended the job: {}", outcome.message);
            }
            Message::End(JobEnd {
                generation,
                code: code.into(),
                message: outcome.message,
            })
        };
        for link in term.workers.links() {
            if self.told_workers.insert(link) {
                links.reply(link, end());
            }
        }
        for shard in (1..term.shards.count()).filter(|&shard| term.shards.is_up(shard)) {
            if self.told_shards.insert(shard) {
                links.send(Target::Control(shard), end());
            }
        }
        let is_known =
            |member| term.workers.seen.contains(member) || *member == term.settings.me.identity();
        let all_know = self.told_shards.len() + 1 == term.shards.count()
            && term.shards.is_up(0)
            && term.settings.listed.iter().all(is_known);
        if all_know || is_late {
            links.send(Target::Control(0), end());
            self.is_over = true;
        }
    }
}
