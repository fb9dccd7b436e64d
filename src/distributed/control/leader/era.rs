//! Brings all shards into one era, the one they share or a new one from a checkpoint, and counts
//! the steps done in it.

use std::sync::Arc;

use tracing::{info, warn};

use super::hooks::Hooks;
use super::{Phase, Term};
use crate::distributed::checkpoint::Manifest;
use crate::distributed::control::links::Links;
use crate::distributed::control::{Halt, LeaderWork, Now, ResolvedJob, seconds};
use crate::distributed::protocol::{
    AuxKind, Blob, CheckpointId, Code, CommandKind, Empty, Era, Ledger, Load, Outcome,
};

#[derive(Default)]
enum Stage {
    /// For every shard to say where it stands.
    #[default]
    Gathering,
    FindingCheckpoint,
    /// For a worker's first values, of which checkpoint 0 is made.
    Initialising,
    /// From this checkpoint, or from the start.
    Loading(Era, Option<Arc<Manifest>>),
    Running,
}

#[derive(Default)]
pub struct EraState {
    stage: Stage,
    pub id: Option<Era>,
    /// Steps that no worker needs to compute again.
    pub done: Ledger,
    /// The live shards were loaded with other update rules than the job now has.
    pub must_reload: bool,
    damaged: Vec<CheckpointId>,
    is_rolling_back: bool,
    /// Since when a shard answers the workers but not the leader.
    cut_off: Option<Now>,
}

/// How training begins, or begins again.
pub enum Start {
    SameEra,
    /// With the checkpoint that it was loaded from, if this leader knows it.
    NewEra(Option<Arc<Manifest>>),
}

impl EraState {
    pub fn phase(&self) -> Phase {
        match self.stage {
            Stage::Gathering => Phase::Gathering,
            Stage::FindingCheckpoint => Phase::FindingCheckpoint,
            Stage::Initialising => Phase::Initialising,
            Stage::Loading(..) => Phase::Loading,
            Stage::Running => Phase::Training,
        }
    }

    pub fn is_loading(&self, era: Era) -> bool {
        matches!(self.stage, Stage::Loading(loading, _) if loading == era)
    }

    pub fn has_met_damage(&self) -> bool {
        !self.damaged.is_empty()
    }

    pub fn gather_again(&mut self) {
        self.stage = Stage::Gathering;
    }

    pub fn add_steps(&mut self, steps: &Ledger, term: &mut Term) {
        let before = self.done.count();
        self.done.add_all(steps);
        if self.done.count() > before {
            term.stalled.end();
        }
    }

    /// An async step is done once all shards have it. A sync step is done once any has, since the
    /// others then hold all of its lanes.
    pub fn count_ledgers(&mut self, is_sync: bool, term: &mut Term) {
        if term.shards.take_progress() {
            term.stalled.end();
        }
        let Some(statuses) = term.shards.statuses() else {
            return;
        };
        if self.id.is_none() || statuses.iter().any(|status| status.era != self.id) {
            return;
        }
        let mut steps = statuses[0].ledger.clone();
        for status in &statuses[1..] {
            match is_sync {
                true => steps.add_all(&status.ledger),
                false => steps = steps.intersection(&status.ledger),
            }
        }
        self.add_steps(&steps, term);
    }

    /// If workers reach a shard that the leader does not, one of them had better lead.
    pub fn resign_if_cut_off(
        &mut self,
        unreachable: Option<usize>,
        term: &Term,
        links: &Links,
    ) -> Result<(), Halt> {
        let mut others = term.workers.iter().filter(|w| w.peer != term.settings.me);
        let is_cut_off =
            |_: &usize| self.phase() == Phase::Gathering && others.any(|w| w.report.reaches_shards);
        let Some(shard) = unreachable.filter(is_cut_off) else {
            self.cut_off = None;
            return Ok(());
        };
        let since = *self.cut_off.get_or_insert(links.io.now);
        if links.io.now - since < seconds(links.io.timeouts.silence_secs * 2.0) {
            return Ok(());
        }
        let peer = &term.shards.peers[shard];
        Err(Halt::Resign(format!("only the workers reach {peer}")))
    }

    pub fn advance(
        &mut self,
        job: &ResolvedJob,
        hooks: &mut Hooks,
        term: &mut Term,
        links: &mut Links,
    ) -> Option<Start> {
        let (era, from) = match &self.stage {
            Stage::Gathering => (self.gather(job, hooks, term, links)?, None),
            Stage::Initialising => {
                let first_values = term.aux.gathered.pop()?;
                self.find_checkpoint(Some(first_values), term, links);
                return None;
            }
            Stage::Loading(era, from)
                if term.shards.answers()?.iter().all(|s| s.era == Some(*era)) =>
            {
                (*era, from.clone())
            }
            _ => return None,
        };
        self.stage = Stage::Running;
        if self.id.replace(era) == Some(era) {
            return Some(Start::SameEra);
        }
        self.done = Ledger::default();
        Some(Start::NewEra(from))
    }

    /// Returns the era that all shards share, or else sets out to load one.
    fn gather(
        &mut self,
        job: &ResolvedJob,
        hooks: &mut Hooks,
        term: &mut Term,
        links: &mut Links,
    ) -> Option<Era> {
        let Some(statuses) = term.shards.answers() else {
            // With one shard gone, no checkpoint can be made for another to wait for.
            for shard in 0..term.shards.count() {
                if term.shards.unreachable().is_some() && term.shards.take_leaving(shard) {
                    term.shards
                        .command(shard, CommandKind::Release(Empty {}), links);
                }
            }
            return None;
        };
        let is_ours = |era: &Era| era.generation >= term.first_generation;
        let (era, count) = (statuses[0].era.filter(is_ours), statuses.len() as u32);
        if self.id != era {
            hooks.policy = Default::default();
        }
        for status in statuses
            .iter()
            .filter(|s| s.era.as_ref().is_none_or(is_ours))
        {
            hooks.adopt(&serde_json::from_str(&status.hooks).unwrap_or_default());
        }
        let mut numbered = (0..).zip(&statuses);
        let is_shared = numbered.all(|(index, s)| (s.era, s.index, s.count) == (era, index, count));
        let (shared, layout) = (era.filter(|_| is_shared), job.layout.digest());
        self.must_reload = shared.is_some() && statuses.iter().any(|s| s.layout_digest != layout);
        if shared.is_none() {
            self.is_rolling_back |=
                self.id.take().is_some() || statuses.iter().any(|s| s.era.is_some());
            self.find_checkpoint(None, term, links);
        } else if self.id.is_none() {
            info!("carrying on from the live shards");
        }
        shared
    }

    /// Shards take new update rules only with a load, which from a sealed checkpoint loses nothing.
    pub fn reload(&mut self, term: &Term, links: &mut Links) {
        info!("the job's learning rates have changed, so the shards are loaded again");
        (self.must_reload, self.id) = (false, None);
        self.find_checkpoint(None, term, links);
    }

    pub fn ask_for_first_values(&mut self, term: &mut Term) {
        if self.phase() == Phase::FindingCheckpoint {
            term.aux.replace(vec![AuxKind::FirstValues(Empty {})]);
            self.stage = Stage::Initialising;
        }
    }

    fn find_checkpoint(&mut self, first_values: Option<Blob>, term: &Term, links: &mut Links) {
        let skip = self.damaged.clone();
        term.run(LeaderWork::FindCheckpoint { skip, first_values }, links);
        self.stage = Stage::FindingCheckpoint;
    }

    pub fn load(
        &mut self,
        from: Option<Arc<Manifest>>,
        job: &ResolvedJob,
        hooks: &mut Hooks,
        term: &mut Term,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        if self.phase() != Phase::FindingCheckpoint {
            return Ok(());
        }
        // Decisions go back with the weights that they were made on.
        hooks.policy = Default::default();
        let is_rolling_back = std::mem::take(&mut self.is_rolling_back);
        let mut load = Load {
            era: term.next_id(),
            layout: Blob::json(&job.layout),
            count: term.shards.count() as u32,
            sync: job.job.train.is_sync(),
            lanes: job.plan.lanes(),
            ..Load::default()
        };
        match &from {
            Some(from) if from.layout.dense_len() != job.layout.dense_len() => {
                let message = format!("checkpoint {} is of another model", from.name);
                return Err(Outcome::new(Code::BadInput, message));
            }
            Some(from) => {
                let step = from.ledger.count();
                let verb = match (is_rolling_back, step) {
                    (true, _) => "rolling back to",
                    // It holds the first values of a warm start or a Python model.
                    (false, 0) => "starting from",
                    (false, _) => "resuming from",
                };
                info!("{verb} checkpoint {}, at step {step}", from.name);
                hooks.adopt(&from.hooks);
                load.ledger = from.ledger.clone();
                load.chain = from.chain.iter().map(|delta| delta.version).collect();
                load.partial.clone_from(&from.partial);
            }
            None if is_rolling_back || self.has_met_damage() => {
                warn!("no checkpoint to go back to, so training starts again");
            }
            None => info!("initialising the weights"),
        }
        hooks.recoveries += u64::from(is_rolling_back);
        load.hooks = hooks.to_json().to_string();
        for shard in 0..term.shards.count() {
            load.index = shard as u32;
            if let Some(from) = &from {
                load.parts = from.parts_for(shard, term.shards.count());
            }
            term.shards
                .command(shard, CommandKind::Load(load.clone()), links);
        }
        self.stage = Stage::Loading(load.era, from);
        Ok(())
    }

    pub fn skip_damaged(&mut self, era: Era, message: &str, term: &Term, links: &mut Links) {
        if let (true, Stage::Loading(_, Some(from))) = (self.is_loading(era), &self.stage) {
            let name = from.name;
            warn!("checkpoint {name} is damaged, so the one before it is used: {message}");
            self.damaged.push(name);
            self.find_checkpoint(None, term, links);
        }
    }
}
