//! What the leader shows of the job: its status now, and events for the curves. It decides nothing.

mod bottlenecks;
mod ending;
mod members;
mod progress;
mod window;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Phase, Session, Startup, Term};
use crate::cluster::Identity;
use crate::distributed::checkpoint::Manifest;
use crate::distributed::control::links::Links;
use crate::distributed::control::{Accumulator, Now, ResolvedJob, Telemetry, seconds};
use crate::distributed::protocol::{
    Blob, Era, JobStatus, Losses, MemberState, Peer, Report, Staleness,
};
use crate::optim::Rule;
pub use ending::{explain, saved_best, saved_evaluation, saved_metrics};
use members::MemberTracker;
pub use progress::{Progress, ProgressMeter, Summary};
use window::Window;

/// Points start this close together, and move apart as the job ages, up to `log.every_secs`.
const CLOSEST_POINTS: Duration = Duration::from_millis(100);
const POINTS_PER_AGE: u32 = 100;
/// Each metric of progressive validation that has a curve, and that curve's name.
const PROGRESSIVE: [(&str, &str); 4] = [
    ("loss", "progressive_loss"),
    ("auc", "auc"),
    ("accuracy", "accuracy"),
    ("rmse", "rmse"),
];

/// In order, from the leader's claim on.
pub enum TrainingEvent {
    Claimed {
        model_dir: String,
        generation: u64,
    },
    /// Training goes on from here, so whatever was told of later steps is void.
    Resumed(u64),
    Trained {
        step: u64,
        values: Vec<(String, f64)>,
    },
    Happened {
        step: u64,
        text: String,
    },
    Saved(Arc<Manifest>),
    Ended {
        status: Box<JobStatus>,
        /// Without one, `model_dir` is not this leader's, or cannot be written.
        has_summary: bool,
    },
}

impl TrainingEvent {
    pub fn show(self, links: &mut Links) {
        links.io.show(Telemetry::TrainingEvent(self));
    }
}

#[derive(Default)]
pub struct StatusTracker {
    pub progress: ProgressMeter,
    pub summary: Option<Value>,
    /// From the end on.
    pub last: Option<JobStatus>,
    members: MemberTracker,
    /// `None` before the claim, so that a `model_dir` that is refused stays as it was.
    step: Option<u64>,
    /// The steps and rows done, in this era.
    recent: Window<(u64, u64)>,
    era: Option<Era>,
    began: Option<Now>,
    /// The step, rows and time of the latest point.
    plotted: (u64, u64, Now),
    /// Since training last began.
    has_plotted: bool,
    losses: Losses,
    stale_steps: Staleness,
    /// Of the batches as they scored before they were trained.
    progressive: Option<Box<dyn Accumulator>>,
    loss: Option<f64>,
    staleness: Option<f64>,
}

impl StatusTracker {
    pub fn reported(&mut self, report: &Report, job: &ResolvedJob, now: Now) {
        self.progress.reported(report, now);
        self.losses.sum += report.losses.sum;
        self.losses.rows += report.losses.rows;
        self.stale_steps.add(report.staleness);
        if let Some(batches) = &report.progressive {
            let sums = (self.progressive).get_or_insert_with(|| job.details.accumulator());
            // They only feed a curve.
            _ = sums.add(&Blob::new(batches.clone().into_bytes()));
        }
    }

    pub fn note(&self, text: String, links: &mut Links) {
        if let Some(step) = self.step {
            TrainingEvent::Happened { step, text }.show(links);
        }
    }

    pub fn departed(&mut self, peer: &Peer, state: MemberState, links: &mut Links) {
        let text = match state {
            MemberState::Lost => format!("lost {}", peer.identity()),
            _ => format!("{} left", peer.identity()),
        };
        if self.members.depart(peer, state) {
            self.note(text, links);
        }
    }

    pub fn arrived(&mut self, who: Identity, links: &mut Links) {
        if self.members.arrive(who) {
            self.note(format!("{who} is back"), links);
        }
    }

    /// Follows the steps done, and notices a new era.
    pub fn observe(&mut self, Session { plan, era, .. }: &Session, term: &Term, links: &mut Links) {
        let (step, now) = (era.done.count(), links.io.now);
        if self.step.replace(step) == Some(step) && era.id == self.era {
            return;
        }
        let rows = plan.rows_in(&era.done);
        if era.id.is_none() || era.id == self.era {
            return self.progress.advance(rows, now);
        }
        let text = match std::mem::replace(&mut self.era, era.id) {
            Some(_) => format!("rolled back from step {}", self.plotted.0.max(step)),
            None => format!("{} leads", term.settings.me.identity()),
        };
        self.progress.recount(rows);
        self.began.get_or_insert(now);
        (self.plotted, self.has_plotted) = ((step, rows, now), false);
        (self.losses, self.stale_steps, self.progressive, self.recent) = Default::default();
        TrainingEvent::Resumed(step).show(links);
        self.note(text, links);
    }

    pub fn tick(&mut self, session: &Session, phase: Phase, term: &Term, links: &mut Links) {
        let (job, now) = (&session.job, links.io.now);
        if phase == Phase::Training
            && let Some(progress) = self
                .progress
                .progress(session, term.workers.trainers(), now)
        {
            links.io.show(Telemetry::Progress(progress));
        }
        let Some(began) = self.began else { return };
        let gap = ((now - began) / POINTS_PER_AGE).min(seconds(job.job.log.every_secs));
        if now - self.plotted.2 >= gap.max(CLOSEST_POINTS) {
            self.plot(session, links);
        }
    }

    pub fn plot(&mut self, session: &Session, links: &mut Links) {
        let (step, now) = (session.era.done.count(), links.io.now);
        let (last_step, last_rows, last_time) = self.plotted;
        if step <= last_step || self.losses.rows == 0 || self.era != session.era.id {
            return;
        }
        let resolved = &session.job;
        let rows = session.plan.rows_in(&session.era.done);
        let losses = std::mem::take(&mut self.losses);
        let loss = losses.sum / losses.rows as f64;
        let mut values = vec![("loss".to_owned(), loss)];
        if let Some((metrics, _)) = self.progressive.take().map(|sums| sums.finish()) {
            let found = |&(name, tag): &(&str, &str)| Some((tag.into(), metrics[name].as_f64()?));
            values.extend(PROGRESSIVE.iter().filter_map(found));
        }
        if now > last_time {
            let speed = rows.saturating_sub(last_rows) as f64 / (now - last_time).as_secs_f64();
            values.push(("examples_per_second".into(), speed));
        }
        let staleness = std::mem::take(&mut self.stale_steps);
        if !resolved.job.train.is_sync() && staleness.count > 0 {
            self.staleness = Some(staleness.mean());
            values.push(("staleness".into(), staleness.mean()));
            values.push(("staleness/max".into(), staleness.max as f64));
        }
        let factor = session.hooks.policy.rate_factor;
        let rate = |group: RateGroup| (group.tag, shortest(group.rule.rate_at(step) * factor));
        values.extend(rate_groups(resolved).into_iter().map(rate));
        (self.plotted, self.loss) = ((step, rows, now), Some(loss));
        // TensorBoard's server drops old points only from a new point's step on, so the first
        // values after a rollback also stand at their first step.
        if !std::mem::replace(&mut self.has_plotted, true) && step > last_step + 1 {
            let (step, values) = (last_step + 1, values.clone());
            TrainingEvent::Trained { step, values }.show(links);
        }
        TrainingEvent::Trained { step, values }.show(links);
    }

    pub fn job_status(
        &mut self,
        phase: &str,
        startup: &Startup,
        session: Option<&Session>,
        term: &Term,
        now: Now,
    ) -> JobStatus {
        if let Some(last) = &self.last {
            return last.clone();
        }
        let mut status = JobStatus {
            phase: phase.into(),
            generation: term.shards.generation(),
            step: session.map_or(0, |session| session.era.done.count()),
            ..JobStatus::default()
        };
        if let Some(opened) = &startup.opened {
            (status.model_dir, status.mode) = (opened.model_dir.clone(), opened.job.train.mode);
            status.features = opened.job.features.iter().map(|f| f.name.clone()).collect();
        }
        let first_plan = startup.resolved().map(|job| &job.plan);
        if let Some(plan) = session.map(|session| &session.plan).or(first_plan) {
            status.steps = plan.steps();
            status.epoch = plan.epochs_begun(status.step);
            status.epochs = plan.epochs_begun(plan.steps());
        }
        if let Some(session) = session {
            self.add_speed(&mut status, session, now);
            status.follow = (session.follower.as_ref()).map(|it| it.recent_status().clone());
            status.evaluation =
                ending::evaluation(&session.hooks, session.job.job.evaluate.keep_best);
            let groups = rate_groups(&session.job).into_iter();
            status.learning_rates = groups.map(|g| (g.tag.clone(), g.label().into())).collect();
        }
        self.members
            .describe(&mut status, term, phase == "training", now);
        status
    }

    fn add_speed(&mut self, status: &mut JobStatus, session: &Session, now: Now) {
        let (step, rows) = (status.step, session.plan.rows_in(&session.era.done));
        (status.loss, status.staleness) = (self.loss, self.staleness);
        status.recoveries = session.hooks.recoveries;
        if self.era.is_none() || self.era != session.era.id {
            return;
        }
        self.recent.push((step, rows), now);
        if let Some((&(old_step, old_rows), _, span)) = self.recent.ends() {
            status.examples_per_second = rows.saturating_sub(old_rows) as f64 / span;
            let left = status.steps.saturating_sub(step) as f64;
            status.seconds_left =
                (step > old_step && left > 0.0).then(|| left * span / (step - old_step) as f64);
        }
    }
}

/// 0.05 rather than 0.05000000074505806.
fn shortest(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(f64::from(value))
}

/// The variables that share an update rule.
struct RateGroup<'a> {
    /// `learning_rate` for the first group, and with its first variable's name for the others.
    tag: String,
    rule: &'a Rule,
    first: &'a str,
    others: usize,
}

impl RateGroup<'_> {
    fn label(&self) -> String {
        match self.others {
            0 => self.first.to_owned(),
            others => format!("{} and {others} more", self.first),
        }
    }
}

fn rate_groups(resolved: &ResolvedJob) -> Vec<RateGroup<'_>> {
    let layout = &resolved.layout;
    let rules = layout.variables.iter().map(|variable| &variable.rule);
    let rules = rules.chain(layout.tables.iter().map(|table| &table.rule));
    let mut groups = Vec::<RateGroup>::new();
    for (first, rule) in layout.names().zip(rules) {
        if let Some(group) = groups.iter_mut().find(|group| group.rule == rule) {
            group.others += 1;
        } else if rule.is_optimizer() {
            let tag = match groups.is_empty() {
                true => "learning_rate".into(),
                false => format!("learning_rate/{first}"),
            };
            groups.push(RateGroup {
                tag,
                rule,
                first,
                others: 0,
            });
        }
    }
    groups
}
