//! The last status: why the job ended, and how good its model is.

use serde::Deserialize;
use serde_json::Value;

use super::{StatusTracker, TrainingEvent};
use crate::cluster::Role;
use crate::distributed::checkpoint::CheckpointId;
use crate::distributed::control::leader::hooks::Hooks;
use crate::distributed::control::leader::{EARLY_STOPPING, IDLE, REPLAYED, Session, Startup, Term};
use crate::distributed::control::links::Links;
use crate::distributed::protocol::{Code, Outcome, Peer, Scores};

/// A summary's `stop_reason` in words.
pub fn explain(stop_reason: &str) -> &str {
    match stop_reason {
        "epochs" => "it trained all its epochs",
        "max_steps" => "it reached train.max_steps",
        EARLY_STOPPING => "its evaluations no longer improved (evaluate.early_stopping)",
        IDLE => "no new file came in data.idle_secs",
        REPLAYED => "it trained all files of data.replay",
        "signal" => "a signal asked for it; the same command resumes",
        error => error,
    }
}

pub fn evaluation(hooks: &Hooks, keeps_best: bool) -> Option<Scores> {
    let policy = &hooks.policy;
    match &policy.best {
        Some(best) if keeps_best && best.checkpoint.is_some() => {
            Some(Scores::new(best.step, &best.metrics, true))
        }
        _ => (policy.last.as_ref()).map(|(step, metrics)| Scores::new(*step, metrics, false)),
    }
}

/// The same, from a manifest's `hooks`.
pub fn saved_evaluation(hooks: &Value, keeps_best: bool) -> Option<Scores> {
    evaluation(&Hooks::deserialize(hooks).ok()?, keeps_best)
}

/// The last evaluation in full, from a manifest's `hooks`.
pub fn saved_metrics(hooks: &Value) -> Option<Value> {
    Some(Hooks::deserialize(hooks).ok()?.policy.last?.1)
}

/// The checkpoint of the best evaluation, from a manifest's `hooks`.
pub fn saved_best(hooks: &Value) -> Option<CheckpointId> {
    Hooks::deserialize(hooks).ok()?.policy.best?.checkpoint
}

/// Whether a signal has reached only the leader, and another process is there to lead.
fn goes_on(term: &Term) -> bool {
    let could_lead =
        |peer: &Peer| *peer != term.settings.me && peer.identity().role != Role::Evaluator;
    term.shards.unreachable().is_none()
        && !term.shards.is_any_leaving()
        && term.workers.iter().any(|worker| could_lead(&worker.peer))
}

impl StatusTracker {
    pub fn end(
        &mut self,
        outcome: &Outcome,
        startup: &Startup,
        session: Option<&Session>,
        term: &Term,
        links: &mut Links,
    ) {
        let summary = self.summary.take().unwrap_or_default();
        let stop_reason = summary["stop_reason"].as_str();
        let reason = explain(stop_reason.unwrap_or(&outcome.message)).to_owned();
        let (phase, reason) = match outcome.code {
            Code::Done => ("finished", reason),
            Code::Terminated if session.is_some() && goes_on(term) => {
                let me = term.settings.me.identity();
                let reason = format!("a signal stopped {me}, which left the job to the others");
                ("handed over", reason)
            }
            Code::Terminated if links.io.failure.is_some() => ("failed", reason),
            Code::Terminated => ("stopped", reason),
            Code::Failed | Code::BadInput | Code::PeerAway => ("failed", outcome.message.clone()),
        };
        let mut status = self.job_status(phase, startup, session, term, links.io.now);
        if let Some(session) = session {
            self.plot(session, links);
            status.loss = self.loss;
            // The summary knows whether the best checkpoint could still be read.
            if summary["weights_sha256"].is_string() {
                status.evaluation = evaluation(&session.hooks, summary["best_step"].is_number());
            }
        }
        if outcome.code != Code::Done {
            self.note(format!("{phase}: {reason}"), links);
        }
        (status.reason, status.seconds_left) = (Some(reason), None);
        status.examples_per_second = self.progress.examples_per_second();
        let (status, has_summary) = (
            Box::new(self.last.insert(status).clone()),
            summary.is_object(),
        );
        TrainingEvent::Ended {
            status,
            has_summary,
        }
        .show(links);
    }
}
