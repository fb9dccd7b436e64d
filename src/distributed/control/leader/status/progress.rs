//! The job's speed and loss, for the progress lines and the summary.

use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::distributed::control::leader::Session;
use crate::distributed::control::{Now, seconds};
use crate::distributed::protocol::{
    Code, FollowStatus, Ledger, Losses, Outcome, Report, Staleness,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Progress {
    pub step: u64,
    pub steps: u64,
    /// From 1.
    pub epoch: u64,
    pub loss: Option<f64>,
    pub examples_per_second: f64,
    pub workers: usize,
    /// A line of the log is due, where no bar is drawn.
    pub is_logged: bool,
}

#[derive(Serialize)]
pub struct Summary {
    status: &'static str,
    stop_reason: String,
    exit_code: u8,
    global_step: u64,
    rows_trained: u64,
    rows_per_epoch: u64,
    bad_rows: u64,
    examples_per_second: f64,
    recoveries: u64,
    mean_staleness: f64,
    max_staleness: u64,
    /// With `evaluate.keep_best`, the step that the digest and `eval` describe.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refit: Option<Refit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    follow: Option<FollowStatus>,
    pub weights_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval: Option<Value>,
}

/// The model has trained on the held-out rows since `eval` scored them.
#[derive(Serialize)]
struct Refit {
    scored_at_step: u64,
    held_out_rows: u64,
}

#[derive(Default)]
pub struct ProgressMeter {
    losses: Losses,
    last_loss: Option<f64>,
    staleness: Staleness,
    /// The rows that the ledgers held when last seen, and how many were added under this leader.
    rows: u64,
    rows_added: u64,
    first_step: Option<Now>,
    last_step: Now,
    shown: Now,
    logged: Option<Now>,
}

impl ProgressMeter {
    pub fn reported(&mut self, report: &Report, now: Now) {
        if report.started {
            self.first_step.get_or_insert(now);
        }
        self.staleness.add(report.staleness);
        self.losses.sum += report.losses.sum;
        self.losses.rows += report.losses.rows;
    }

    /// The ledgers changed, but not by training.
    pub fn recount(&mut self, rows: u64) {
        self.rows = rows;
    }

    pub fn advance(&mut self, rows: u64, now: Now) {
        if rows > self.rows {
            self.rows_added += rows - self.rows;
            (self.rows, self.last_step) = (rows, now);
        }
    }

    pub fn examples_per_second(&self) -> f64 {
        let time = self
            .first_step
            .map(|first| self.last_step.saturating_sub(first));
        time.filter(|time| !time.is_zero())
            .map_or(0.0, |t| self.rows_added as f64 / t.as_secs_f64())
    }

    pub fn progress(&mut self, session: &Session, workers: usize, now: Now) -> Option<Progress> {
        if now - self.shown < PROGRESS_INTERVAL || self.last_step <= self.shown {
            return None;
        }
        self.shown = now;
        if self.losses.rows > 0 {
            self.last_loss = Some(self.losses.sum / self.losses.rows as f64);
        }
        let is_logged = self
            .logged
            .is_none_or(|at| now - at >= seconds(session.job.job.log.every_secs));
        if is_logged {
            (self.logged, self.losses) = (Some(now), Losses::default());
        }
        let (plan, step) = (&session.plan, session.era.done.count());
        Some(Progress {
            step,
            steps: plan.steps(),
            epoch: plan.epochs_begun(step),
            loss: self.last_loss,
            examples_per_second: self.examples_per_second(),
            workers,
            is_logged,
        })
    }

    pub fn summary(
        &self,
        session: &Session,
        trained: &Ledger,
        outcome: &Outcome,
        stop_reason: &str,
    ) -> Summary {
        let (resolved, last) = (&session.job, session.hooks.policy.last.as_ref());
        let follower = session.follower.as_ref();
        let eval = last
            .filter(|_| outcome.code == Code::Done)
            .map(|(_, metrics)| metrics.clone());
        Summary {
            status: match outcome.code {
                Code::Done => "finished",
                Code::Terminated => "stopped",
                Code::Failed | Code::BadInput | Code::PeerAway => "failed",
            },
            stop_reason: stop_reason.to_owned(),
            exit_code: outcome.code as u8,
            global_step: trained.count(),
            rows_trained: session.plan.rows_in(trained),
            rows_per_epoch: resolved.plan.rows_per_epoch(),
            bad_rows: resolved.bad_rows + follower.map_or(0, |it| it.history.bad_rows),
            examples_per_second: self.examples_per_second(),
            recoveries: session.hooks.recoveries,
            mean_staleness: self.staleness.mean(),
            max_staleness: self.staleness.max,
            best_step: None,
            refit: (trained.count() > resolved.plan.last_scored_step()).then(|| Refit {
                scored_at_step: resolved.plan.last_scored_step(),
                held_out_rows: resolved.plan.eval_rows(),
            }),
            follow: follower.map(|it| it.status((&resolved.job, &session.plan), trained)),
            weights_sha256: None,
            eval,
        }
    }
}
