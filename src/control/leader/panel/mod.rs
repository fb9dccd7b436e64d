//! What the leader shows of the job: a snapshot of the present, and a chronicle for the curves.

mod bottlenecks;
mod members;
mod window;

use std::sync::Arc;
use std::time::Duration;

use super::{Leader, Phase};
use crate::checkpoint::Manifest;
use crate::control::links::Links;
use crate::control::{Blueprint, Now, Shown, seconds};
use crate::job::Mode;
use crate::protocol::{Code, Era, Losses, Report, Snapshot, Staleness};
use members::Roster;
use window::Window;

/// Points start this close together, and move apart as the job ages, up to `log.every_secs`.
const CLOSEST_POINTS: Duration = Duration::from_millis(100);
const POINTS_PER_AGE: u32 = 100;

/// The job's story, in order, from the leader's claim on.
pub enum Chronicle {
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
    Ended(Box<Snapshot>),
}

#[derive(Default)]
pub struct Panel {
    roster: Roster,
    /// The steps and rows done, in this era.
    pace: Window<(u64, u64)>,
    era: Option<Era>,
    began: Option<Now>,
    /// The step, rows and time of the latest point.
    plotted: (u64, u64, Now),
    /// Since training last began.
    has_plotted: bool,
    losses: Losses,
    stale_steps: Staleness,
    loss: Option<f64>,
    staleness: Option<f64>,
}

impl Panel {
    pub fn reported(&mut self, report: &Report) {
        self.losses.sum += report.losses.sum;
        self.losses.rows += report.losses.rows;
        self.stale_steps.add(report.staleness);
    }
}

impl Leader {
    /// Nothing is told before the claim, so a `model_dir` that is refused stays as it was.
    pub(super) fn chronicle(&self, entry: Chronicle, links: &mut Links) {
        if self.shards.generation() > 0 {
            links.io.show(Shown::Chronicle(entry));
        }
    }

    fn note(&self, text: String, links: &mut Links) {
        let step = self.done.count();
        self.chronicle(Chronicle::Happened { step, text }, links);
    }

    /// Training has begun, or begun again.
    pub(super) fn chronicle_era(&mut self, links: &mut Links) {
        if self.panel.era == self.era {
            return;
        }
        let (step, now) = (self.done.count(), links.io.now);
        let text = match std::mem::replace(&mut self.panel.era, self.era) {
            Some(_) => format!("rolled back from step {}", self.panel.plotted.0.max(step)),
            None => format!("{} leads", self.settings.me.identity),
        };
        self.panel.began.get_or_insert(now);
        self.panel.has_plotted = false;
        self.panel.plotted = (step, self.blueprint().plan.rows_in(&self.done), now);
        (self.panel.losses, self.panel.stale_steps, self.panel.pace) = Default::default();
        self.chronicle(Chronicle::Resumed(step), links);
        self.note(text, links);
    }

    pub(super) fn plot_if_due(&mut self, links: &mut Links) {
        let (Some(began), Some(blueprint)) = (self.panel.began, &self.blueprint) else {
            return;
        };
        let now = links.io.now;
        let gap = ((now - began) / POINTS_PER_AGE).min(seconds(blueprint.job.log.every_secs));
        if now - self.panel.plotted.2 >= gap.max(CLOSEST_POINTS) {
            self.plot(links);
        }
    }

    fn plot(&mut self, links: &mut Links) {
        let (step, now) = (self.done.count(), links.io.now);
        let (last_step, last_rows, last_time) = self.panel.plotted;
        if step <= last_step || self.panel.losses.rows == 0 || self.panel.era != self.era {
            return;
        }
        let blueprint = self.blueprint();
        let rows = blueprint.plan.rows_in(&self.done);
        let losses = std::mem::take(&mut self.panel.losses);
        let loss = losses.sum / losses.rows as f64;
        let mut values = vec![("loss".to_owned(), loss)];
        if now > last_time {
            let speed = (rows - last_rows) as f64 / (now - last_time).as_secs_f64();
            values.push(("examples_per_second".into(), speed));
        }
        let staleness = std::mem::take(&mut self.panel.stale_steps);
        if blueprint.mode() == Mode::Async && staleness.count > 0 {
            self.panel.staleness = Some(staleness.mean());
            values.push(("staleness".into(), staleness.mean()));
            values.push(("staleness/max".into(), staleness.max as f64));
        }
        let factor = self.monitor.judge().rate_factor;
        values.extend(learning_rates(&blueprint, step, factor));
        (self.panel.plotted, self.panel.loss) = ((step, rows, now), Some(loss));
        // TensorBoard's server drops old points only from a new point's step on, so the first
        // values after a rollback also stand at their first step.
        if !std::mem::replace(&mut self.panel.has_plotted, true) && step > last_step + 1 {
            let (step, values) = (last_step + 1, values.clone());
            self.chronicle(Chronicle::Trained { step, values }, links);
        }
        self.chronicle(Chronicle::Trained { step, values }, links);
    }

    pub(super) fn chronicle_end(&mut self, links: &mut Links) {
        self.plot(links);
        if let Some(outcome) = self.outcome().filter(|outcome| outcome.code != Code::Done) {
            self.note(outcome.message.clone(), links);
        }
        let snapshot = Snapshot {
            examples_per_second: self.monitor.examples_per_second(),
            seconds_left: None,
            ..self.snapshot(links)
        };
        self.chronicle(Chronicle::Ended(Box::new(snapshot)), links);
    }

    pub fn snapshot(&mut self, links: &Links) -> Snapshot {
        let mut snapshot = Snapshot {
            phase: self.phase_name().into(),
            generation: self.shards.generation(),
            recoveries: self.monitor.recoveries(),
            step: self.done.count(),
            loss: self.panel.loss,
            staleness: self.panel.staleness,
            ..Snapshot::default()
        };
        if let Some(opened) = &self.opened {
            snapshot.model_dir.clone_from(&opened.model_dir);
            snapshot.mode = opened.job.train.mode;
            snapshot.features = opened.job.features.iter().map(|f| f.name.clone()).collect();
        }
        if let Some(blueprint) = self.blueprint.clone() {
            self.describe_progress(&blueprint, &mut snapshot, links.io.now);
        }
        self.describe_members(&mut snapshot, links);
        snapshot
    }

    fn describe_progress(&mut self, blueprint: &Blueprint, snapshot: &mut Snapshot, now: Now) {
        let (plan, step) = (&blueprint.plan, snapshot.step);
        snapshot.steps = plan.steps();
        snapshot.epoch = plan.epoch_of(step.saturating_sub(1)) + 1;
        snapshot.epochs = plan.epoch_of(plan.steps().saturating_sub(1)) + 1;
        if self.era.is_none() || self.panel.era != self.era {
            return;
        }
        let rows = plan.rows_in(&self.done);
        self.panel.pace.push((step, rows), now);
        if let Some((&(old_step, old_rows), _, span)) = self.panel.pace.ends() {
            snapshot.examples_per_second = (rows - old_rows) as f64 / span;
            let left = plan.steps().saturating_sub(step) as f64;
            snapshot.seconds_left =
                (step > old_step && left > 0.0).then(|| left * span / (step - old_step) as f64);
        }
    }

    fn phase_name(&self) -> &'static str {
        match self.outcome().map(|outcome| outcome.code) {
            Some(Code::Done) => return "finished",
            Some(Code::Terminated) => return "stopped",
            Some(_) => return "failed",
            None => {}
        }
        match self.phase {
            _ if self.shards.unreachable().is_some() => "waiting for a shard",
            _ if self.needs_workers() && !self.crew.has_worker() => "waiting for a worker",
            Phase::Listing | Phase::Surveying => "surveying the data",
            Phase::Gathering | Phase::FindingCheckpoint | Phase::Loading(..) => "loading",
            Phase::Training => "training",
            Phase::Evaluating => "evaluating",
            _ => "starting",
        }
    }
}

/// 0.05 rather than 0.05000000074505806.
fn shortest(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(f64::from(value))
}

/// The first variable's rate, then that of each other rule under the name of its first variable.
fn learning_rates(blueprint: &Blueprint, step: u64, factor: f32) -> Vec<(String, f64)> {
    let layout = blueprint.model.layout();
    let rules = layout.variables.iter().map(|variable| &variable.rule);
    let rules = rules.chain(layout.tables.iter().map(|table| &table.rule));
    let (mut seen, mut rates) = (Vec::new(), Vec::new());
    for (name, rule) in layout.names().zip(rules) {
        if rule.is_optimizer() && !seen.contains(&rule) {
            let tag = match seen.is_empty() {
                true => "learning_rate".into(),
                false => format!("learning_rate/{name}"),
            };
            rates.push((tag, shortest(rule.rate_at(step) * factor)));
            seen.push(rule);
        }
    }
    rates
}
