//! The end of a job: the summary, then word to the members and the shards, and to shard 0 last.

use std::collections::BTreeSet;
use std::time::Duration;

use tracing::{info, warn};

use super::{Leader, Phase};
use crate::control::links::{Line, Links};
use crate::control::{LeaderWork, Now, Shown};
use crate::model::Metrics;
use crate::protocol::{Code, LinkId, Message, Outcome};

/// How long the end is announced for listed processes that have not been heard from.
const LINGER: Duration = Duration::from_secs(5);
/// After SIGTERM, how long the shards may take to answer, and then to agree on a cut.
const STOP_GATHER_LIMIT: Duration = Duration::from_secs(2);
const STOP_CUT_LIMIT: Duration = Duration::from_secs(6);
/// The summary of a job that did not finish is not worth a long wait on a broken disk.
const UNFINISHED_SUMMARY_LIMIT: Duration = Duration::from_secs(15);

pub struct Ending {
    outcome: Outcome,
    since: Now,
    awaits_summary: bool,
    told_members: BTreeSet<LinkId>,
    told_shards: BTreeSet<usize>,
    is_over: bool,
    mentioned_linger: bool,
}

impl Leader {
    fn ending(&self) -> Option<&Ending> {
        if let Phase::Ending(ending) = &self.phase {
            Some(ending)
        } else {
            None
        }
    }

    pub fn is_over(&self) -> bool {
        self.ending().is_some_and(|ending| ending.is_over)
    }

    /// This wait has a limit of its own.
    pub(super) fn is_announcing(&self) -> bool {
        self.ending().is_some_and(|ending| !ending.awaits_summary)
    }

    pub(super) fn has_dismissed(&self, shard: usize) -> bool {
        self.ending()
            .is_some_and(|ending| ending.told_shards.contains(&shard))
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.ending().map(|ending| &ending.outcome)
    }

    /// An end that holds for this process even if another one leads on.
    pub fn own_failure(&self) -> Option<&Outcome> {
        let ending = self.ending()?;
        let is_unconfirmed_finish = ending.outcome.code == Code::Done && ending.awaits_summary;
        (!is_unconfirmed_finish).then_some(&ending.outcome)
    }

    pub(super) fn end(&mut self, outcome: Outcome, links: &mut Links) {
        self.enter(Phase::Ending(Ending {
            outcome,
            since: links.io.now,
            awaits_summary: false,
            told_members: BTreeSet::new(),
            told_shards: BTreeSet::new(),
            is_over: false,
            mentioned_linger: false,
        }));
    }

    pub(super) fn summarise(
        &mut self,
        outcome: Outcome,
        stop_reason: &str,
        eval: Option<Metrics>,
        links: &mut Links,
    ) {
        let has_claim = self.shards.generation() > 0;
        if has_claim {
            // The digest describes the steps counted beside it, or is left out.
            let manifest = self.saving.latest.clone().filter(|saved| {
                self.saving.is_sealed()
                    || (outcome.code == Code::Terminated && saved.ledger == self.done)
            });
            let trained = manifest
                .as_ref()
                .map_or(&self.done, |manifest| &manifest.ledger);
            let summary =
                self.monitor
                    .summary(&self.blueprint(), trained, &outcome, stop_reason, eval);
            let best = self
                .kept_best()
                .filter(|_| manifest.is_some())
                .cloned()
                .map(Box::new);
            self.run(
                LeaderWork::Summarise {
                    summary: Box::new(summary),
                    manifest,
                    best,
                },
                links,
            );
        }
        self.end(outcome, links);
        if let Phase::Ending(ending) = &mut self.phase {
            ending.awaits_summary = has_claim;
        }
    }

    pub(super) fn summarised(&mut self, summary: serde_json::Value, links: &mut Links) {
        if let Phase::Ending(ending) = &mut self.phase {
            (ending.awaits_summary, ending.since) = (false, links.io.now);
            links.io.show(Shown::Summary(summary));
            self.chronicle_end(links);
        }
    }

    pub fn fail(&mut self, outcome: Outcome, links: &mut Links) {
        match &mut self.phase {
            Phase::Ending(ending) if ending.awaits_summary && ending.outcome.code == Code::Done => {
                self.end(outcome, links);
            }
            Phase::Ending(ending) => {
                tracing::debug!("while ending: {}", outcome.message);
                ending.awaits_summary &= outcome.code == Code::PeerAway;
                // Shard 0 has refused the lease, so nobody can be told.
                ending.is_over |= self.shards.found_running().is_none();
            }
            Phase::Opening => {
                // The lease is how waiting processes can be told not to wait.
                self.shards.ask_for_lease("unopened", links);
                self.end(outcome, links);
            }
            _ => self.summarise(outcome.clone(), &outcome.message, None, links),
        }
    }

    pub(super) fn end_stopped(&mut self, links: &mut Links) {
        let message = match self
            .saving
            .latest
            .as_ref()
            .filter(|saved| self.saving.is_sealed() || saved.ledger == self.done)
        {
            Some(saved) => format!(
                "stopped at step {}; the same command resumes",
                saved.ledger.count()
            ),
            None => "stopped; the same command resumes from the last checkpoint".into(),
        };
        self.summarise(
            Outcome::new(Code::Terminated, message),
            "signal",
            None,
            links,
        );
    }

    pub(super) fn stop_if_nothing_can_be_saved(&mut self, links: &mut Links) {
        let Some(waited) = self.stopping.map(|since| links.io.now - since) else {
            return;
        };
        let is_hopeless = match self.phase {
            // An evaluation gives way to the last checkpoint by itself.
            Phase::Evaluating | Phase::Ending(_) => false,
            Phase::Claiming | Phase::Gathering => waited >= STOP_GATHER_LIMIT,
            Phase::Training => waited >= STOP_CUT_LIMIT && !self.saving.is_under_way(),
            _ => true,
        };
        if is_hopeless {
            if matches!(self.phase, Phase::Training) && !self.saving.is_sealed() {
                warn!("no last checkpoint: a worker died before its push reached every shard");
            }
            self.end_stopped(links);
        }
    }

    pub(super) fn announce_end(&mut self, links: &mut Links) {
        let Phase::Ending(ending) = &mut self.phase else {
            return;
        };
        let (code, waited) = (ending.outcome.code, links.io.now - ending.since);
        if ending.awaits_summary && (code == Code::Done || waited < UNFINISHED_SUMMARY_LIMIT) {
            return;
        }
        // A signal ends only this process, and a newcomer's own mistake must not end a running job.
        let generation = self.shards.generation();
        let is_newcomer = generation == 0 && code != Code::Done;
        if code == Code::Terminated || (is_newcomer && self.shards.found_running() == Some(true)) {
            ending.is_over = true;
            return;
        }
        let is_late = waited >= LINGER || self.stopping.is_some() || code == Code::PeerAway;
        if waited >= LINGER / 5 && !std::mem::replace(&mut ending.mentioned_linger, true) {
            info!("staying up to {LINGER:?}, to tell absent processes that the job is over");
        }
        if self.shards.found_running().is_none() {
            ending.is_over = is_late;
            return;
        }
        let end = || {
            let mut outcome = ending.outcome.clone();
            if code != Code::Done {
                // So that nobody looks for the cause in a process that was only told of it.
                let leader = self.settings.me.identity;
                outcome.message = format!("{leader} ended the job: {}", outcome.message);
            }
            Message::End {
                generation,
                outcome,
            }
        };
        for &link in self.crew.followers.keys() {
            if ending.told_members.insert(link) {
                links.reply(link, end());
            }
        }
        for shard in (1..self.shards.count()).filter(|&shard| self.shards.is_up(shard)) {
            if ending.told_shards.insert(shard) {
                links.send(Line::Lead(shard), end());
            }
        }
        let is_known =
            |member| self.crew.seen.contains(member) || *member == self.settings.me.identity;
        let all_know = ending.told_shards.len() + 1 == self.shards.count()
            && self.shards.is_up(0)
            && self.settings.listed.iter().all(is_known);
        if all_know || is_late {
            links.send(Line::Lead(0), end());
            ending.is_over = true;
        }
    }
}
