//! The monitored training loop: count what is done, run the hooks that are due, and deal the rest.

use std::sync::Arc;

use tracing::info;

use super::checkpoints::Checkpointer;
use super::dealing::Dealer;
use super::era::{EraState, Start};
use super::evaluation::Evaluation;
use super::follow::Follower;
use super::hooks::Hooks;
use super::{Best, End, Phase, Term, TrainingEvent};
use crate::distributed::checkpoint::Manifest;
use crate::distributed::control::links::Links;
use crate::distributed::control::{LeaderWork, ResolvedJob, Telemetry};
use crate::distributed::follow::Decision;
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Code, CommandKind, FetchPart, Message, Open, Outcome, Watched};

pub const EARLY_STOPPING: &str = "early_stopping";

/// From the leader's claim on.
pub struct Session {
    pub job: Arc<ResolvedJob>,
    /// The job's, with the segments so far.
    pub plan: Plan,
    pub follower: Option<Follower>,
    pub era: EraState,
    pub dealer: Dealer,
    pub checkpoints: Checkpointer,
    evaluation: Evaluation,
    pub hooks: Hooks,
    /// Why the job ends after its next checkpoint, which is not in `model_dir`.
    moved: Option<String>,
}

impl Session {
    pub fn new(job: Arc<ResolvedJob>, decisions: Vec<Decision>) -> anyhow::Result<Self> {
        let (era, dealer, checkpoints, evaluation, hooks) = Default::default();
        let mut plan = job.plan.clone();
        let follower = (job.job.follows()).then(|| Follower::new(&job, decisions, &mut plan));
        Ok(Self {
            follower: follower.transpose()?,
            plan,
            job,
            era,
            dealer,
            checkpoints,
            evaluation,
            hooks,
            moved: None,
        })
    }

    pub fn phase(&self) -> Phase {
        match self.evaluation.is_running() {
            true => Phase::Evaluating,
            false => self.era.phase(),
        }
    }

    pub fn advance(&mut self, term: &mut Term, links: &mut Links) -> Result<Option<End>, Outcome> {
        // One phase may end and the next with it.
        loop {
            let (before, mut end) = (self.phase(), None);
            if before == Phase::Training {
                end = self.train(term, links)?;
            } else if before == Phase::Evaluating {
                self.evaluate(term, links)?;
            } else if let Some(start) = self.era.advance(&self.job, &mut self.hooks, term, links) {
                self.begin_training(start, term, links);
            }
            if self.phase() == before {
                return Ok(end);
            }
        }
    }

    pub fn lose_shard(&mut self, term: &mut Term) {
        self.checkpoints.abandon();
        self.evaluation.cancel(term);
        self.era.gather_again();
    }

    /// Begins the checkpoint again, in another folder.
    pub fn move_to(&mut self, path: String, cause: &str, term: &mut Term, links: &mut Links) {
        if self.moved.is_some() {
            return;
        }
        self.moved = Some(format!(
            "{cause}. The job is saved in {path}; give that as --model_dir"
        ));
        self.checkpoints = Checkpointer::default();
        if let Some(follower) = &mut self.follower {
            follower.store_all(term, links);
        }
        term.shards.reattach(links);
        let (model_dir, generation) = (path, term.shards.generation());
        TrainingEvent::Claimed {
            model_dir,
            generation,
        }
        .show(links);
    }

    /// A shard's word on a load or a save.
    pub fn transfer(
        &mut self,
        shard: usize,
        message: Message,
        term: &Term,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        match message {
            Message::FetchPart(FetchPart { era, part }) if self.era.is_loading(era) => {
                term.run(LeaderWork::ReadPart { shard, era, part }, links);
            }
            Message::StorePart(store) if self.checkpoints.is_writing(store.checkpoint) => {
                let (part, bytes) = (store.part, store.contents.data);
                term.run(LeaderWork::WritePart { shard, part, bytes }, links);
            }
            Message::ShardSaved(saved) => self.checkpoints.shard_saved(shard, saved),
            Message::TransferFailed(failed) if failed.damaged => {
                self.era
                    .skip_damaged(failed.id, &failed.message, term, links);
            }
            Message::TransferFailed(failed)
                if self.era.is_loading(failed.id) || self.checkpoints.is_writing(failed.id) =>
            {
                let message = format!("{}: {}", term.shards.peers[shard], failed.message);
                return Err(Outcome::new(Code::Failed, message));
            }
            _ => {}
        }
        Ok(())
    }

    /// The latest checkpoint, if it holds all steps that the job will ever have in this era.
    pub fn final_checkpoint(&self, is_stopped: bool) -> Option<&Arc<Manifest>> {
        let latest = self.checkpoints.latest.as_ref();
        latest.filter(|saved| {
            self.checkpoints.is_sealed() || (is_stopped && saved.ledger == self.era.done)
        })
    }

    fn begin_training(&mut self, start: Start, term: &mut Term, links: &mut Links) {
        if let Start::NewEra(from) = start {
            self.checkpoints.latest = from;
            self.dealer.begin_era(&mut term.workers);
        }
        self.era.count_ledgers(self.job.job.train.is_sync(), term);
        self.checkpoints
            .schedule(&self.job.job.checkpoint, &self.era.done);
        self.checkpoints.last_saved = links.io.now;
        self.hooks.policy.follow(&self.job.job.evaluate);
        self.evaluation
            .schedule(&self.job, &self.era.done, &self.hooks);
        // Drops what a shard that never lost its link was still saving.
        term.shards.reattach(links);
        self.open_shards(term, links);
    }

    fn open_shards(&mut self, term: &mut Term, links: &mut Links) {
        self.checkpoints.reopen();
        self.evaluation.is_unsent = false;
        let (hooks, rate_factor) = (
            self.hooks.to_json().to_string(),
            self.hooks.policy.rate_factor,
        );
        term.shards
            .command_all(&CommandKind::Open(Open { hooks, rate_factor }), links);
    }

    fn stops_early(&self) -> bool {
        self.hooks.policy.wants_to_stop(&self.job.job.evaluate)
    }

    fn is_over_training(&self) -> bool {
        (self.is_caught_up() && !self.may_get_files()) || self.stops_early()
    }

    fn is_caught_up(&self) -> bool {
        self.era.done.covers(0..self.plan.steps())
    }

    fn may_get_files(&self) -> bool {
        self.plan.can_grow() && (self.follower.as_ref()).is_some_and(|it| it.end.is_none())
    }

    /// Nothing is to do but to watch for files.
    pub fn awaits_files(&self) -> bool {
        self.phase() == Phase::Training
            && self.checkpoints.is_idle()
            && self.is_caught_up()
            && self.may_get_files()
            && !self.follower.as_ref().is_some_and(Follower::is_storing)
    }

    /// Whether the next cut must be saved, and the shards stay closed after it.
    fn wants_seal(&self, term: &Term) -> bool {
        let done = &self.era.done;
        let is_saved_too = || {
            self.job.job.evaluate.keep_best
                || done.count() == self.plan.last_scored_step()
                || done.covers(0..self.checkpoints.next_step)
        };
        term.stopping.is_some()
            || self.moved.is_some()
            || self.era.must_reload
            || done.end() > self.plan.steps()
            || term.shards.full().is_some()
            || term.shards.is_any_leaving()
            || self.is_over_training()
            || (self.evaluation.is_due(done) && is_saved_too())
    }

    fn train(&mut self, term: &mut Term, links: &mut Links) -> Result<Option<End>, Outcome> {
        let mut planned = self.plan.steps();
        if let Some(follower) = &mut self.follower {
            if term.stopping.is_none() && self.moved.is_none() {
                follower.advance((&self.job.job, &self.plan), &self.era.done, term, links)?;
            }
            planned = planned.min(follower.gate());
        }
        // Workers pass a gate only when every shard knows what was decided there.
        if term.shards.answers().is_some() && !self.evaluation.is_unsent && !self.stops_early() {
            let hooks_due = self.checkpoints.next_step.min(self.evaluation.next_step);
            self.dealer.gate = planned.min(hooks_due);
        }
        self.checkpoint(term, links);
        let Some(step) = self.checkpoints.held_steps() else {
            return Ok(None);
        };
        // A sync step that was answered after the cut began needs a cut of its own.
        let (is_whole, is_over) = (step == self.era.done.count(), self.is_over_training());
        let is_evaluated =
            self.hooks.policy.evaluated_at() == Some(step) || step > self.plan.last_scored_step();
        if !self.checkpoints.is_sealed() && self.wants_seal(term) {
            self.checkpoints.abandon();
            self.begin_cut(term, links);
        } else if self.moved.is_some() && self.follower.as_ref().is_some_and(Follower::is_storing) {
            // Without its segments, the checkpoint could not be resumed.
        } else if let Some(message) = &self.moved {
            return Err(Outcome::new(Code::Failed, message));
        } else if term.stopping.is_some() {
            return Ok(Some(End::Stopped));
        } else if let Err(error) = self.plan.refuse_ending_before(self.checkpoints.reached) {
            // Workers went on with an earlier leader's leases while this one shortened the job.
            return Err(Outcome::from_error(Code::BadInput, &error));
        } else if self.era.must_reload {
            self.checkpoints.abandon();
            self.era.reload(term, links);
        } else if let Some(why) = term.shards.full().filter(|_| !is_over) {
            let message = format!("{why}. The job is saved at step {step}, and resumes from there");
            return Err(Outcome::new(Code::Failed, message));
        } else if is_whole && is_over && (is_evaluated || self.plan.eval_batches() == 0) {
            info!("trained {step} steps");
            return Ok(Some(End::Finished(self.stop_reason())));
        } else if is_whole && (is_over || self.evaluation.is_due(&self.era.done)) {
            self.evaluation.begin(step, &self.job, term);
        } else if !term.shards.is_any_leaving() {
            self.open_shards(term, links);
        }
        Ok(None)
    }

    fn begin_cut(&mut self, term: &mut Term, links: &mut Links) {
        // A damaged checkpoint must not be kept in place of the sound one before it.
        let keep = match self.era.has_met_damage() {
            true => usize::MAX,
            false => self.job.job.checkpoint.keep,
        };
        self.checkpoints.begin_cut(keep, term, links);
    }

    /// Goes on with a checkpoint, or begins one that is due.
    fn checkpoint(&mut self, term: &mut Term, links: &mut Links) {
        let (spec, done) = (&self.job.job.checkpoint, &self.era.done);
        if self.checkpoints.is_idle() {
            if self.wants_seal(term)
                || self.evaluation.is_due(done)
                || self.checkpoints.is_due(spec, done, term, links.io.now)
            {
                self.begin_cut(term, links);
            }
            return;
        }
        self.checkpoints
            .commit_if_saved(&self.job, &self.hooks, term, links);
        let Some(cut) = self.checkpoints.advance_cut(&self.job, done, term, links) else {
            return;
        };
        self.era.done.add_all(&cut.ledger);
        let seals = self.wants_seal(term);
        if !seals && self.evaluation.is_due(&self.era.done) {
            return self.checkpoints.pause(&cut.ledger);
        }
        if cut.ledger.covers(0..self.checkpoints.next_step) {
            self.checkpoints.schedule(spec, &self.era.done);
        }
        self.checkpoints.save(cut, seals, term, links);
        if !seals {
            self.open_shards(term, links);
        }
    }

    fn evaluate(&mut self, term: &mut Term, links: &mut Links) -> Result<(), Outcome> {
        let must_save = term.shards.is_any_leaving() && !self.checkpoints.is_sealed();
        if must_save || term.stopping.is_some() {
            self.evaluation.cancel(term);
        }
        let Some((metrics, watched)) = self.evaluation.advance(term)? else {
            return Ok(());
        };
        let (spec, step) = (&self.job.job.evaluate, self.era.done.count());
        links.io.show(Telemetry::Evaluated {
            step,
            metrics: metrics.clone(),
        });
        let saved = self.checkpoints.latest.as_ref().filter(|_| spec.keep_best);
        let checkpoint = saved.map(|manifest| manifest.name);
        self.hooks.policy.evaluated(
            spec,
            Best {
                step,
                metrics,
                checkpoint,
            },
        );
        if step == self.plan.last_scored_step() && !self.is_over_training() {
            info!(
                "the {} held-out rows are scored, and are trained on from here (train.refit_epochs)",
                self.plan.eval_rows()
            );
        }
        for (name, values) in watched.into_iter().filter(|_| self.is_over_training()) {
            links
                .io
                .show(Telemetry::Watched(Watched { step, name, values }));
        }
        self.evaluation
            .schedule(&self.job, &self.era.done, &self.hooks);
        self.evaluation.is_unsent = true;
        Ok(())
    }

    fn stop_reason(&self) -> &'static str {
        if !self.era.done.covers(0..self.plan.steps()) {
            EARLY_STOPPING
        } else if let Some(follower) = &self.follower {
            let end = follower.end.filter(|_| self.plan.can_grow());
            end.unwrap_or("max_steps")
        } else if self.plan.is_cut_short(&self.job.job) {
            "max_steps"
        } else {
            "epochs"
        }
    }
}
