//! A checkpoint: close the shards, even out their ledgers, save, and commit a manifest last.

use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, info};

use super::{Best, Chronicle, Leader, Phase, dealing};
use crate::checkpoint::Manifest;
use crate::control::links::Links;
use crate::control::{LeaderWork, Now};
use crate::protocol::{Command, Ledger, Name, Part};

/// A cut fails if a dead worker pushed to only some shards, until that step is computed again.
/// Patience doubles with each failure, in case the pushes are just large.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);
const MAX_DOUBLINGS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Closing,
    Evening {
        ledger: Ledger,
        until: Now,
    },
    /// With `seals`, the shards stay closed.
    Writing {
        name: Name,
        ledger: Ledger,
        parts: Vec<Option<Vec<Part>>>,
        seals: bool,
    },
    Committing {
        name: Name,
        seals: bool,
    },
    /// The shards are closed, and hold exactly the latest checkpoint.
    Sealed,
    /// The shards are closed after this many steps, which are not saved.
    Paused(u64),
}

#[derive(Default)]
pub struct Saving {
    stage: Stage,
    /// The checkpoint that this era last wrote or came from, if this leader knows it.
    pub latest: Option<Arc<Manifest>>,
    last_saved: Now,
    not_before: Now,
    failed_cuts: u32,
    /// Also of an abandoned checkpoint, whose parts a later one would prune from under it.
    is_committing: bool,
}

impl Saving {
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.stage, Stage::Sealed)
    }

    /// Past the cut, so that only the disk is waited for.
    pub fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Writing { .. } | Stage::Committing { .. })
    }

    pub fn is_writing(&self, of: Name) -> bool {
        matches!(self.stage, Stage::Writing { name, .. } if name == of)
    }

    /// How many steps the shards hold, while they are closed and no checkpoint is under way.
    pub fn held_steps(&self) -> Option<u64> {
        match self.stage {
            Stage::Sealed => Some(self.saved_steps()),
            Stage::Paused(steps) => Some(steps),
            _ => None,
        }
    }

    pub fn reopen(&mut self) {
        if self.held_steps().is_some() {
            self.stage = Stage::Idle;
        }
    }

    pub fn abandon(&mut self) {
        self.stage = Stage::Idle;
    }

    pub fn saved_steps(&self) -> u64 {
        self.latest
            .as_ref()
            .map_or(0, |manifest| manifest.ledger.count())
    }

    pub fn restart_timer(&mut self, now: Now) {
        self.last_saved = now;
    }

    pub fn is_older_than(&self, age: Duration, now: Now) -> bool {
        now - self.last_saved >= age
    }

    pub fn shard_saved(&mut self, shard: usize, of: Name, saved: Vec<Part>) {
        if let Stage::Writing { name, parts, .. } = &mut self.stage
            && *name == of
        {
            parts[shard] = Some(saved);
        }
    }
}

impl Leader {
    /// Goes on with a checkpoint, or begins one if it `is_due`.
    pub(super) fn checkpoint(&mut self, is_due: bool, links: &mut Links) {
        let now = links.io.now;
        match &self.saving.stage {
            Stage::Idle
                if is_due && now >= self.saving.not_before && !self.saving.is_committing =>
            {
                self.shards.command_all(
                    &Command::Close {
                        admit: Ledger::default(),
                    },
                    links,
                );
                self.saving.stage = Stage::Closing;
            }
            Stage::Closing => {
                let Some(statuses) = self.shards.answers() else {
                    return;
                };
                let mut ledger = self.done.clone();
                statuses
                    .iter()
                    .for_each(|status| ledger.add_all(&status.ledger));
                self.shards.command_all(
                    &Command::Close {
                        admit: ledger.clone(),
                    },
                    links,
                );
                let until =
                    now + FIRST_PATIENCE * (1 << self.saving.failed_cuts.min(MAX_DOUBLINGS));
                self.saving.stage = Stage::Evening { ledger, until };
            }
            Stage::Evening { ledger, until } => {
                let Some(statuses) = self.shards.answers() else {
                    return;
                };
                if statuses.iter().all(|status| status.ledger == *ledger) {
                    if statuses.iter().all(|status| status.settled) {
                        self.save(ledger.clone(), links);
                    }
                } else if now >= *until {
                    debug!("dropped a cut: a step has reached only some shards");
                    let lacking = statuses.iter().filter_map(|status| {
                        ledger
                            .ranges()
                            .find_map(|steps| status.ledger.first_gap(steps))
                    });
                    dealing::hurry(
                        &mut self.crew,
                        lacking.map(|steps| steps.start).collect(),
                        now,
                    );
                    self.saving.failed_cuts += 1;
                    (self.saving.stage, self.saving.not_before) = (Stage::Idle, now + RETRY_PAUSE);
                    self.open_shards(links);
                }
            }
            Stage::Writing {
                name,
                ledger,
                parts,
                seals,
            } if parts.iter().all(Option::is_some) => {
                let blueprint = self.blueprint();
                let layout = blueprint.model.layout().clone();
                let parts = parts.iter().flatten().flatten().cloned().collect();
                // No evaluation runs during a save, so the hooks are still those of the cut.
                let manifest =
                    Manifest::new(*name, layout, ledger.clone(), self.monitor.state(), parts);
                self.saving.stage = Stage::Committing {
                    name: *name,
                    seals: *seals,
                };
                self.saving.is_committing = true;
                let (manifest, keep) = (Arc::new(manifest), blueprint.job.checkpoint.keep);
                let best = self.kept_best().and_then(|best| best.checkpoint);
                self.run(
                    LeaderWork::Commit {
                        manifest,
                        keep,
                        best,
                    },
                    links,
                );
            }
            _ => {}
        }
    }

    fn save(&mut self, ledger: Ledger, links: &mut Links) {
        self.saving.failed_cuts = 0;
        self.done.add_all(&ledger);
        let seals = self.wants_seal();
        if !seals && self.is_evaluation_due() {
            self.saving.stage = Stage::Paused(ledger.count());
            return;
        }
        if ledger.covers(0..self.save_step) {
            self.schedule_checkpoint();
        }
        if self
            .saving
            .latest
            .as_ref()
            .is_some_and(|latest| latest.ledger == ledger)
        {
            self.saving.stage = Stage::Idle;
            return if seals {
                self.seal(links)
            } else {
                self.open_shards(links)
            };
        }
        let name = self.next_name();
        self.shards.command_all(&Command::Save(name), links);
        let parts = vec![None; self.shards.count()];
        self.saving.stage = Stage::Writing {
            name,
            ledger,
            parts,
            seals,
        };
        if !seals {
            self.open_shards(links);
        }
    }

    pub(super) fn committed(&mut self, manifest: Arc<Manifest>, links: &mut Links) {
        self.saving.is_committing = false;
        info!(
            "saved checkpoint {}, at step {}",
            manifest.name,
            manifest.ledger.count()
        );
        let (Phase::Training, &Stage::Committing { name, seals }) =
            (&self.phase, &self.saving.stage)
        else {
            return;
        };
        if name == manifest.name {
            self.stalled.end();
            self.saving.restart_timer(links.io.now);
            self.chronicle(Chronicle::Saved(manifest.clone()), links);
            (self.saving.stage, self.saving.latest) = (Stage::Idle, Some(manifest));
            if seals {
                self.seal(links);
            } else if let Some(since) = &mut self.stopping {
                // The time for a last cut begins only now.
                *since = links.io.now;
            }
        }
    }

    pub(super) fn kept_best(&self) -> Option<&Best> {
        self.monitor
            .judge()
            .kept_best(&self.blueprint().job.evaluate)
    }

    fn seal(&mut self, links: &mut Links) {
        self.saving.stage = Stage::Sealed;
        self.shards.command_all(&Command::Release, links);
    }
}
