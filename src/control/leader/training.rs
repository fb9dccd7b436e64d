//! The loop itself: count what is done, run the hooks that are due, and give out the rest.

use std::time::Duration;

use tracing::info;

use super::crew::Follower;
use super::{Best, Leader, Phase, dealing, pacing};
use crate::control::links::Links;
use crate::control::{Blueprint, Halt, Shown, seconds};
use crate::data::Split;
use crate::job::Mode;
use crate::protocol::{Chore, Code, Command, Finding, LinkId, Outcome, Report, Share, Watched};

/// This many deaths at one batch are no coincidence.
const MAX_DEATHS_AT_A_BATCH: u32 = 5;
pub const EARLY_STOPPING: &str = "early_stopping";
const MAX_NAMED_BLOCKS: usize = 8;
/// Leasing looks at every worker, and every worker reports. So for each member beyond the first
/// few, leases wait a little longer for the next look.
const LEASING_REST: Duration = Duration::from_micros(400);
const PROMPTLY_LEASED: usize = 8;

impl Leader {
    pub(super) fn reported(&mut self, link: LinkId, mut report: Report, links: &mut Links) {
        if report.era.is_some() && report.era == self.era {
            // A step outside the plan would reach no shard, and every later cut would wait for it.
            let steps = self
                .blueprint
                .as_ref()
                .map_or(0, |known| known.plan.steps());
            report.finished = report.finished.intersection(&vec![(0, steps)].into());
            let before = self.done.count();
            self.done.add_all(&report.finished);
            self.note_progress(before);
            self.monitor.reported(&report, links.io.now);
            self.panel.reported(&report);
            report
                .watched
                .drain(..)
                .for_each(|watched| links.io.show(Shown::Watched(watched)));
        }
        if let Some(follower) = self.crew.followers.get_mut(&link) {
            if report.stuck_reading && !follower.report.stuck_reading {
                tracing::warn!(
                    "{} is stuck reading; others take over its work",
                    follower.peer
                );
            }
            follower.report = report;
        }
    }

    fn note_progress(&mut self, steps_before: u64) {
        if self.done.count() > steps_before {
            self.stalled.end();
        }
    }

    /// An async step is done once all shards have it. A sync step is done once any has, since the
    /// others then hold all of its lanes.
    pub(super) fn count_ledgers(&mut self) {
        let Some(statuses) = self.shards.statuses() else {
            return;
        };
        if self.era.is_none() || statuses.iter().any(|status| status.era != self.era) {
            return;
        }
        let before = self.done.count();
        let ledgers = statuses.iter().map(|status| &status.ledger);
        match self.blueprint().mode() {
            Mode::Sync => ledgers.for_each(|ledger| self.done.add_all(ledger)),
            Mode::Async => {
                let first = statuses[0].ledger.clone();
                self.done
                    .add_all(&ledgers.fold(first, |all, ledger| all.intersection(ledger)));
            }
        }
        self.note_progress(before);
    }

    fn first_open_step(&self) -> u64 {
        self.done
            .first_gap(0..u64::MAX)
            .map_or(u64::MAX, |gap| gap.start)
    }

    pub(super) fn schedule_checkpoint(&mut self) {
        let every = self.blueprint().job.checkpoint.every_steps;
        let next = every.map(|every| (self.first_open_step() / every + 1).saturating_mul(every));
        self.save_step = next.unwrap_or(u64::MAX);
    }

    /// The first multiple that is not yet evaluated, and that no step has gone past.
    pub(super) fn schedule_evaluation(&mut self) {
        let blueprint = self.blueprint();
        let spec = &blueprint.job.evaluate;
        let epochs = || {
            blueprint
                .plan
                .epoch_steps()
                .saturating_mul(spec.every_epochs.unwrap_or(1))
        };
        let every = spec
            .runs_in_training()
            .then(|| spec.every_steps.unwrap_or_else(epochs));
        let reached = self.done.ranges().last().map_or(0, |steps| steps.end);
        let earliest = reached.max(self.monitor.judge().evaluated_at().unwrap_or(0) + 1);
        self.eval_step = every
            .and_then(|every| earliest.checked_next_multiple_of(every))
            .unwrap_or(u64::MAX);
    }

    pub(super) fn open_shards(&mut self, links: &mut Links) {
        self.saving.reopen();
        self.has_news_for_shards = false;
        let (hooks, rate_factor) = (self.monitor.state(), self.monitor.judge().rate_factor);
        self.shards
            .command_all(&Command::Open { hooks, rate_factor }, links);
    }

    fn stops_early(&self) -> bool {
        self.monitor
            .judge()
            .wants_to_stop(&self.blueprint().job.evaluate)
    }

    fn is_over_training(&self) -> bool {
        self.done.covers(0..self.blueprint().plan.steps()) || self.stops_early()
    }

    pub(super) fn is_evaluation_due(&self) -> bool {
        self.done.covers(0..self.eval_step)
    }

    /// Whether the next cut must be saved, and the shards stay closed after it.
    pub(super) fn wants_seal(&self) -> bool {
        let is_saved_too =
            || self.blueprint().job.evaluate.keep_best || self.done.covers(0..self.save_step);
        self.stopping.is_some()
            || self.must_reload
            || self.shards.full().is_some()
            || self.shards.is_any_leaving()
            || self.is_over_training()
            || (self.is_evaluation_due() && is_saved_too())
    }

    pub(super) fn train(&mut self, links: &mut Links) {
        let (blueprint, now) = (self.blueprint(), links.io.now);
        self.monitor
            .advance(blueprint.plan.rows_in(&self.done), now);
        // Workers pass a gate only when every shard knows what was decided there.
        if self.shards.answers().is_some() && !self.has_news_for_shards && !self.stops_early() {
            self.gate = blueprint
                .plan
                .steps()
                .min(self.save_step)
                .min(self.eval_step);
        }
        if self.saving.held_steps().is_none() {
            let every = seconds(blueprint.job.checkpoint.every_secs);
            let is_unsaved = self.done.count() > self.saving.saved_steps();
            let is_due = self.wants_seal()
                || self.done.covers(0..self.save_step.min(self.eval_step))
                || (is_unsaved
                    && (self.saving.is_older_than(every, now) || !self.crew.has_worker()));
            self.checkpoint(is_due, links);
        }
        let Some(step) = self.saving.held_steps() else {
            return;
        };
        // A sync step that was answered after the cut began needs a cut of its own.
        let is_whole = step == self.done.count();
        let is_evaluated = self.monitor.judge().evaluated_at() == Some(step);
        if !self.saving.is_sealed() && self.wants_seal() {
            self.saving.abandon();
            self.checkpoint(true, links);
        } else if self.stopping.is_some() {
            self.end_stopped(links);
        } else if self.must_reload {
            self.reload(links);
        } else if let Some(why) = self.shards.full().filter(|_| !self.is_over_training()) {
            let message = format!("{why}. The job is saved at step {step}, and resumes from there");
            self.fail(Outcome::new(Code::Failed, message), links);
        } else if is_whole
            && self.is_over_training()
            && (is_evaluated || blueprint.plan.eval_batches() == 0)
        {
            self.finish(links);
        } else if is_whole && (self.is_over_training() || self.is_evaluation_due()) {
            let batches = 0..blueprint.plan.eval_batches();
            self.chores.replace(
                batches
                    .map(|batch| Chore::Evaluate { step, batch })
                    .collect(),
            );
            self.enter(Phase::Evaluating);
        } else if !self.shards.is_any_leaving() {
            self.open_shards(links);
        }
    }

    pub(super) fn evaluate(&mut self, links: &mut Links) -> Result<(), Halt> {
        let must_save = self.shards.is_any_leaving() && !self.saving.is_sealed();
        if must_save || self.stopping.is_some() {
            self.chores.replace(Vec::new());
            self.enter(Phase::Training);
            return Ok(());
        }
        let is_finished = self.chores.is_finished();
        let Some(Finding::Tally(tally)) = self.chores.gathered.pop_if(|_| is_finished) else {
            return Ok(());
        };
        let (blueprint, step) = (self.blueprint(), self.done.count());
        let (spec, metrics) = (&blueprint.job.evaluate, blueprint.model.metrics(&tally));
        links.io.show(Shown::Evaluated {
            step,
            metrics: Box::new(metrics.clone()),
        });
        let saved = self.saving.latest.as_ref().filter(|_| spec.keep_best);
        let result = Best {
            step,
            metrics,
            checkpoint: saved.map(|manifest| manifest.name),
        };
        let judged = self.monitor.judge_mut().evaluated(spec, result);
        judged.map_err(|error| Outcome::from_error(Code::BadInput, &error))?;
        for (name, values) in tally
            .watched()
            .iter()
            .filter(|_| self.is_over_training())
            .cloned()
        {
            links
                .io
                .show(Shown::Watched(Watched { step, name, values }));
        }
        self.schedule_evaluation();
        self.has_news_for_shards = true;
        self.enter(Phase::Training);
        Ok(())
    }

    fn finish(&mut self, links: &mut Links) {
        let Blueprint { plan, job, .. } = &*self.blueprint();
        let reason = if !self.done.covers(0..plan.steps()) {
            EARLY_STOPPING
        } else if plan.is_cut_short(job) {
            "max_steps"
        } else {
            "epochs"
        };
        info!("trained {} steps", self.done.count());
        let eval = self
            .monitor
            .judge()
            .last
            .clone()
            .map(|(_, metrics)| metrics);
        self.summarise(
            Outcome::new(Code::Done, "the job has finished"),
            reason,
            eval,
            links,
        );
    }

    pub(super) fn take_back_shares(&mut self) {
        self.crew
            .followers
            .values_mut()
            .for_each(|follower| follower.share = Share::Nothing);
    }

    pub(super) fn give_orders(&mut self, links: &mut Links) {
        let now = links.io.now;
        if matches!(self.phase, Phase::Ending(_)) {
            return;
        }
        self.crew.send_briefs(links);
        if let Phase::Training = self.phase {
            let blueprint = self.blueprint();
            let (plan, steps) = (&blueprint.plan, self.first_open_step()..self.gate);
            match blueprint.mode() {
                Mode::Async if now < self.next_leasing => {}
                Mode::Async => {
                    dealing::lease_steps(&mut self.crew, plan, &self.done, self.gate, now);
                    let many = self.crew.followers.len().saturating_sub(PROMPTLY_LEASED);
                    self.next_leasing = now + LEASING_REST * many as u32;
                }
                Mode::Sync => dealing::deal_lanes(&mut self.crew, plan.lanes(), steps),
            }
            pacing::bound_staleness(&mut self.crew, blueprint.job.train.max_staleness);
            if blueprint.mode() == Mode::Sync && blueprint.job.train.backups {
                pacing::back_up_slow_lanes(&mut self.crew);
            }
        }
        // A leader that has data of its own says which files the job has.
        let lists = self
            .opened
            .as_ref()
            .is_some_and(|opened| self.settings.works(&opened.job));
        let can_do = |follower: &Follower| match self.phase {
            Phase::Listing if lists => follower.peer == self.settings.me,
            Phase::Evaluating => follower.can_train(),
            _ => follower.works,
        };
        self.chores.deal(
            &mut self.crew,
            can_do,
            now,
            seconds(links.io.timeouts.read_secs),
        );
        self.crew.send_orders(self.era, links);
    }

    pub(super) fn count_death(&mut self, dead: &Follower) -> Result<(), Halt> {
        let was_working = matches!(self.phase, Phase::Training) && dead.has_confirmed_orders();
        let in_hand = dealing::work_in_hand(dead, &self.done).filter(|_| was_working);
        let Some((step, lane)) = in_hand else {
            return Ok(());
        };
        self.deaths
            .retain(|(step, _), _| !self.done.contains(*step));
        let deaths = *self
            .deaths
            .entry((step, lane))
            .and_modify(|deaths| *deaths += 1)
            .or_insert(1);
        if deaths < MAX_DEATHS_AT_A_BATCH {
            return Ok(());
        }
        let message = format!(
            "{deaths} workers died at step {step}, lane {lane}; see whether its batch needs too much \
             memory{}",
            self.describe_rows(step, lane)
        );
        Err(Outcome::new(Code::Failed, message).into())
    }

    fn describe_rows(&self, step: u64, lane: u32) -> String {
        let blueprint = self.blueprint();
        if !blueprint.job.has_data() {
            return String::new();
        }
        let blocks = blueprint.plan.select(step..step + 1, lane).blocks();
        let named = blocks.iter().take(MAX_NAMED_BLOCKS);
        let names: Vec<_> = named
            .map(|&b| blueprint.survey.describe_block(Split::Train, b))
            .collect();
        format!(
            ". It draws on {} blocks, among them: {}",
            blocks.len(),
            names.join("; ")
        )
    }

    pub(super) fn show_progress(&mut self, links: &mut Links) {
        if let Phase::Training = self.phase {
            let (blueprint, workers) = (self.blueprint(), self.crew.trainers());
            let progress = self
                .monitor
                .progress(&blueprint, &self.done, workers, links.io.now);
            progress
                .into_iter()
                .for_each(|progress| links.io.show(Shown::Progress(progress)));
        }
    }
}
