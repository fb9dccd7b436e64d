//! Bringing all shards into one era: the one they share, or a new one from a checkpoint.

use std::sync::Arc;

use tracing::{info, warn};

use super::judge::Judge;
use super::{Leader, Phase};
use crate::checkpoint::Manifest;
use crate::control::links::Links;
use crate::control::{Halt, LeaderWork, seconds};
use crate::protocol::{Code, Command, Era, Ledger, Load, Outcome};

impl Leader {
    pub(super) fn lost_shard(&mut self, shard: usize) {
        if matches!(
            self.phase,
            Phase::FindingCheckpoint | Phase::Loading(..) | Phase::Training | Phase::Evaluating
        ) {
            warn!(
                "lost {}; training waits for its return",
                self.shards.peers[shard]
            );
            self.saving.abandon();
            self.chores.replace(Vec::new());
            self.enter(Phase::Gathering);
        }
    }

    /// If workers reach a shard that the leader does not, one of them had better lead.
    pub(super) fn resign_if_cut_off(&mut self, shard: usize, links: &Links) -> Result<(), Halt> {
        let others = self
            .crew
            .followers
            .values()
            .filter(|f| f.peer != self.settings.me);
        let reachable = others
            .into_iter()
            .any(|follower| follower.report.reaches_shards);
        if !reachable || !matches!(self.phase, Phase::Gathering) {
            self.cut_off = None;
            return Ok(());
        }
        let since = *self.cut_off.get_or_insert(links.io.now);
        if links.io.now - since < seconds(links.io.timeouts.silence_secs * 2.0) {
            return Ok(());
        }
        Err(Halt::Resign(format!(
            "only the workers reach {}",
            self.shards.peers[shard]
        )))
    }

    pub(super) fn gather(&mut self, links: &mut Links) {
        let count = self.shards.count();
        let Some(statuses) = self.shards.answers() else {
            if self.shards.unreachable().is_some() {
                self.release_leaving_shards(links);
            }
            return;
        };
        let era = statuses[0].era;
        let in_place = |(index, status): (usize, &&crate::protocol::Status)| {
            status.era == era && status.place == (index, count)
        };
        let was_running = self.era.is_some() || statuses.iter().any(|status| status.era.is_some());
        let layout = self.blueprint().model.layout().digest();
        let has_other_rules = statuses.iter().any(|status| status.layout != layout);
        let shares_era = statuses.iter().enumerate().all(in_place);
        if self.era != era {
            *self.monitor.judge_mut() = Judge::default();
        }
        statuses
            .iter()
            .for_each(|status| self.monitor.adopt(&status.hooks));
        self.must_reload = shares_era && era.is_some() && has_other_rules;
        match era.filter(|_| shares_era) {
            Some(era) => {
                if self.era.is_none() {
                    info!("carrying on from the live shards");
                }
                self.begin_training(era, links);
            }
            None => {
                self.is_rolling_back |= was_running;
                self.era = None;
                self.find_checkpoint(links);
            }
        }
    }

    /// With one shard gone, no checkpoint can be made for another to wait for.
    fn release_leaving_shards(&mut self, links: &mut Links) {
        for shard in 0..self.shards.count() {
            if self.shards.take_leaving(shard) {
                self.shards.command(shard, Command::Release, links);
            }
        }
    }

    /// Shards take new update rules only with a load, which from a sealed checkpoint loses nothing.
    pub(super) fn reload(&mut self, links: &mut Links) {
        info!("the job's learning rates have changed, so the shards are loaded again");
        (self.must_reload, self.era) = (false, None);
        self.saving.abandon();
        self.find_checkpoint(links);
    }

    fn find_checkpoint(&mut self, links: &mut Links) {
        self.run(
            LeaderWork::FindCheckpoint {
                skip: self.damaged.clone(),
            },
            links,
        );
        self.enter(Phase::FindingCheckpoint);
    }

    pub(super) fn load(
        &mut self,
        from: Option<Arc<Manifest>>,
        links: &mut Links,
    ) -> Result<(), Halt> {
        if !matches!(self.phase, Phase::FindingCheckpoint) {
            return Ok(());
        }
        let blueprint = self.blueprint();
        let layout = blueprint.model.layout();
        // Decisions go back with the weights that they were made on.
        *self.monitor.judge_mut() = Judge::default();
        if let Some(manifest) = &from {
            if manifest.layout.dense_len() != layout.dense_len() {
                let message = format!("checkpoint {} is of another model", manifest.name);
                return Err(Outcome::new(Code::BadInput, message).into());
            }
            self.monitor.adopt(&manifest.hooks);
        }
        let verb = if self.is_rolling_back {
            "rolling back to"
        } else {
            "resuming from"
        };
        match &from {
            Some(from) => info!(
                "{verb} checkpoint {}, at step {}",
                from.name,
                from.ledger.count()
            ),
            None if self.is_rolling_back || !self.damaged.is_empty() => {
                warn!("no checkpoint to go back to, so training starts again");
            }
            None => info!("initialising the weights"),
        }
        if std::mem::take(&mut self.is_rolling_back) {
            self.monitor.count_recovery();
        }
        let (era, count) = (self.next_name(), self.shards.count());
        for index in 0..count {
            let load = Load {
                era,
                layout: layout.clone(),
                index,
                count,
                mode: blueprint.mode(),
                lanes: blueprint.plan.lanes(),
                ledger: from
                    .as_ref()
                    .map(|from| from.ledger.clone())
                    .unwrap_or_default(),
                hooks: self.monitor.state(),
                parts: from
                    .as_ref()
                    .map(|from| from.parts.clone())
                    .unwrap_or_default(),
            };
            self.shards.command(index, Command::Load(load), links);
        }
        self.enter(Phase::Loading(era, from));
        Ok(())
    }

    pub(super) fn is_loading(&self, era: Era) -> bool {
        matches!(self.phase, Phase::Loading(loading, _) if loading == era)
    }

    pub(super) fn damaged(&mut self, era: Era, message: &str, links: &mut Links) {
        if let (true, Phase::Loading(_, Some(manifest))) = (self.is_loading(era), &self.phase) {
            warn!(
                "checkpoint {} is damaged, so the one before it is used: {message}",
                manifest.name
            );
            self.damaged.push(manifest.name);
            self.find_checkpoint(links);
        }
    }

    pub(super) fn finish_loading(&mut self, links: &mut Links) {
        let (Phase::Loading(era, from), Some(statuses)) = (&self.phase, self.shards.answers())
        else {
            return;
        };
        if statuses.iter().all(|status| status.era == Some(*era)) {
            let (era, from) = (*era, from.clone());
            self.begin_training(era, links);
            self.saving.latest = from;
        }
    }

    fn begin_training(&mut self, era: Era, links: &mut Links) {
        if self.era.replace(era) != Some(era) {
            self.done = Ledger::default();
            self.saving.latest = None;
            self.gate = 0;
            self.deaths.clear();
            self.take_back_shares();
        }
        self.enter(Phase::Training);
        self.count_ledgers();
        self.monitor
            .recount(self.blueprint().plan.rows_in(&self.done));
        self.schedule_checkpoint();
        self.schedule_evaluation();
        self.chronicle_era(links);
        // Drops what a shard that never lost its link was still saving.
        self.shards.reattach(links);
        self.open_shards(links);
        self.saving.restart_timer(links.io.now);
    }
}
