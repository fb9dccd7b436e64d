//! A checkpoint: close the shards, align their ledgers (the *cut*), save, and commit a manifest last.

use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::Term;
use super::hooks::Hooks;
use crate::distributed::checkpoint::{Manifest, SavePlan};
use crate::distributed::control::links::Links;
use crate::distributed::control::{LeaderWork, Now, ResolvedJob, seconds};
use crate::distributed::protocol::{
    CheckpointId, CommandKind, Empty, Ledger, Part, PartialSteps, ShardSaved, ShardStatus,
};
use crate::job::CheckpointSpec;

/// How long an async cut waits for pushes that have reached only some shards.
const ALIGNING_LIMIT: Duration = Duration::from_millis(500);

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Closing,
    Aligning {
        ledger: Ledger,
        until: Now,
    },
    /// The ledgers stay unequal, and must only stop changing.
    Settling,
    /// With `seals`, the shards stay closed.
    Writing {
        name: CheckpointId,
        cut: Cut,
        parts: Vec<Option<Vec<Part>>>,
        seals: bool,
    },
    Committing {
        name: CheckpointId,
        seals: bool,
    },
    /// The shards are closed, and hold exactly the latest checkpoint.
    Sealed,
    /// The shards are closed after this many steps, which are not saved.
    Paused(u64),
}

#[derive(Default)]
pub struct Checkpointer {
    stage: Stage,
    /// The checkpoint that this era last wrote or came from, if this leader knows it.
    pub latest: Option<Arc<Manifest>>,
    /// The next step at which one is due.
    pub next_step: u64,
    pub last_saved: Now,
    /// Also of an abandoned checkpoint, whose parts a later one would prune from under it.
    pub is_committing: bool,
    /// No checkpoint that an earlier leader or a lost shard cut short can be taking up the disk.
    has_pruned: bool,
    is_pruning: bool,
    /// The step after the last that any weight held at the latest save.
    pub reached: u64,
    /// Parts of `latest` may be gone, so the next checkpoint shares none with it.
    is_chain_lost: bool,
}

/// What the closed shards hold.
pub struct Cut {
    /// The steps that all have.
    pub ledger: Ledger,
    partial: Vec<PartialSteps>,
    plan: SavePlan,
}

impl Cut {
    fn of(statuses: &[&ShardStatus], job: &ResolvedJob, parent: Option<&Manifest>) -> Self {
        let tables = Vec::from_iter(statuses.iter().map(|it| it.tables.unwrap_or_default()));
        let (first, count) = (statuses[0], statuses.len() as u32);
        let ledger = (statuses.iter()).fold(first.ledger.clone(), |all, status| {
            all.intersection(&status.ledger)
        });
        let loaded = (first.partial.iter()).map(|it| (it.index, it.count, &it.steps));
        let own = (statuses.iter()).map(|status| (status.index, count, &status.ledger));
        let partial = loaded.chain(own).map(|(index, count, steps)| PartialSteps {
            index,
            count,
            steps: steps.without(&ledger),
        });
        let partial = Vec::from_iter(partial.filter(|it| it.steps.count() > 0));
        Self {
            partial,
            ledger,
            // Shards that an earlier leader has loaded may keep other rows than this job would.
            plan: match first.layout_digest == job.layout.digest() {
                true => SavePlan::new(&job.layout, &tables, parent),
                false => SavePlan::whole(&tables),
            },
        }
    }
}

impl Checkpointer {
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle)
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.stage, Stage::Sealed)
    }

    /// Only the disk is waited for.
    pub fn is_under_way(&self) -> bool {
        self.is_pruning || matches!(self.stage, Stage::Writing { .. } | Stage::Committing { .. })
    }

    pub fn is_writing(&self, of: CheckpointId) -> bool {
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
        self.has_pruned &= !matches!(self.stage, Stage::Writing { .. });
        self.stage = Stage::Idle;
    }

    fn saved_steps(&self) -> u64 {
        self.latest
            .as_ref()
            .map_or(0, |manifest| manifest.ledger.count())
    }

    pub fn schedule(&mut self, spec: &CheckpointSpec, done: &Ledger) {
        let next = |every: u64| (done.first_open() / every + 1).saturating_mul(every);
        self.next_step = spec.every_steps.map_or(u64::MAX, next);
    }

    pub fn is_due(&self, spec: &CheckpointSpec, done: &Ledger, term: &Term, now: Now) -> bool {
        let is_wanted =
            || now - self.last_saved >= seconds(spec.every_secs) || !term.workers.has_worker();
        done.covers(0..self.next_step) || (done.count() > self.saved_steps() && is_wanted())
    }

    /// Or first prunes down to `keep`, so that a resumed job needs no more disk than any other.
    pub fn begin_cut(&mut self, keep: usize, term: &mut Term, links: &mut Links) {
        if !self.is_idle() || self.is_committing || self.is_pruning {
            return;
        }
        if !self.has_pruned {
            (self.has_pruned, self.is_pruning) = (true, true);
            return term.run(LeaderWork::Prune { keep }, links);
        }
        term.shards
            .command_all(&CommandKind::Close(Ledger::default()), links);
        self.stage = Stage::Closing;
    }

    pub fn pruned(&mut self) {
        self.is_pruning = false;
    }

    pub fn advance_cut(
        &mut self,
        job: &ResolvedJob,
        done: &Ledger,
        term: &mut Term,
        links: &mut Links,
    ) -> Option<Cut> {
        let (statuses, now) = (term.shards.answers()?, links.io.now);
        let is_settled = statuses.iter().all(|status| status.settled);
        let parent = self.latest.as_deref().filter(|_| !self.is_chain_lost);
        let (admitted, next) = match &self.stage {
            Stage::Closing => {
                let mut ledger = done.clone();
                statuses
                    .iter()
                    .for_each(|status| ledger.add_all(&status.ledger));
                let until = now + ALIGNING_LIMIT;
                (ledger.clone(), Stage::Aligning { ledger, until })
            }
            Stage::Aligning { ledger, .. } if statuses.iter().all(|s| s.ledger == *ledger) => {
                return is_settled.then(|| Cut::of(&statuses, job, parent));
            }
            // In sync mode a shard holds all lanes of the step that it lacks, and needs no worker.
            Stage::Aligning { until, .. } if now >= *until && !job.job.train.is_sync() => {
                debug!("a step has reached only some shards, and is saved so");
                (Ledger::default(), Stage::Settling)
            }
            Stage::Settling => return is_settled.then(|| Cut::of(&statuses, job, parent)),
            _ => return None,
        };
        term.shards
            .command_all(&CommandKind::Close(admitted), links);
        self.stage = next;
        None
    }

    /// After a cut: keeps the shards closed, and saves nothing.
    pub fn pause(&mut self, ledger: &Ledger) {
        self.stage = Stage::Paused(ledger.count());
    }

    /// After a cut.
    pub fn save(&mut self, cut: Cut, seals: bool, term: &mut Term, links: &mut Links) {
        self.reached = cut.ledger.end_with(&cut.partial);
        if (self.latest.as_ref()).is_some_and(|latest| latest.ledger == cut.ledger) {
            return self.finish(seals, term, links);
        }
        let (name, parts) = (term.next_id(), vec![None; term.shards.count()]);
        term.shards
            .command_all(&CommandKind::Save(cut.plan.command(name)), links);
        self.stage = Stage::Writing {
            name,
            cut,
            parts,
            seals,
        };
    }

    pub fn shard_saved(&mut self, shard: usize, saved: ShardSaved) {
        if let Stage::Writing { name, parts, .. } = &mut self.stage
            && *name == saved.checkpoint
        {
            parts[shard] = Some(saved.parts);
        }
    }

    /// No evaluation runs during a save, so the hooks are still those of the cut.
    pub fn commit_if_saved(
        &mut self,
        job: &ResolvedJob,
        hooks: &Hooks,
        term: &Term,
        links: &mut Links,
    ) {
        let Stage::Writing {
            name,
            ref cut,
            ref parts,
            seals,
        } = self.stage
        else {
            return;
        };
        if parts.iter().any(Option::is_none) {
            return;
        }
        let (layout, parts) = (
            job.layout.clone(),
            parts.iter().flatten().flatten().cloned().collect(),
        );
        let manifest = Arc::new(cut.plan.complete(Manifest {
            partial: cut.partial.clone(),
            ..Manifest::new(name, layout, cut.ledger.clone(), hooks.to_json(), parts)
        }));
        let best = hooks.policy.kept_best(&job.job.evaluate);
        let (best, keep) = (
            best.and_then(|best| best.checkpoint),
            job.job.checkpoint.keep,
        );
        term.run(
            LeaderWork::Commit {
                manifest,
                keep,
                best,
            },
            links,
        );
        (self.stage, self.is_committing) = (Stage::Committing { name, seals }, true);
    }

    /// In place of a commit. The shards still hold all rows, and save them at once.
    pub fn lose_chain(&mut self) {
        (self.is_committing, self.is_chain_lost, self.has_pruned) = (false, true, false);
        if matches!(self.stage, Stage::Committing { .. }) {
            (self.stage, self.next_step) = (Stage::Idle, 0);
        }
    }

    /// Returns false for a checkpoint that was abandoned meanwhile.
    pub fn committed(
        &mut self,
        manifest: &Arc<Manifest>,
        term: &mut Term,
        links: &mut Links,
    ) -> bool {
        // Even an abandoned commit has pruned.
        (self.is_committing, self.is_chain_lost) = (false, true);
        let seals = match self.stage {
            Stage::Committing { name, seals } if name == manifest.name => seals,
            _ => return false,
        };
        term.stalled.end();
        self.is_chain_lost = false;
        (self.latest, self.last_saved) = (Some(manifest.clone()), links.io.now);
        if !seals {
            term.restart_stopping(links.io.now);
        }
        self.finish(seals, term, links);
        true
    }

    fn finish(&mut self, seals: bool, term: &mut Term, links: &mut Links) {
        self.stage = Stage::Idle;
        if seals {
            self.stage = Stage::Sealed;
            term.shards
                .command_all(&CommandKind::Release(Empty {}), links);
        }
    }
}
