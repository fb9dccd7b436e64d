//! Who trains what. There is no queue: what is to do is the plan, less what is done or leased.
//! The dealer looks only at the workers that have changed.

mod lanes;
mod leases;

use std::collections::{BTreeMap, BTreeSet};

use super::workers::{WorkerState, Workers};
use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::{Now, ResolvedJob};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Code, Ledger, LinkId, Outcome};
use crate::job::TrainSpec;
use leases::Leases;

/// This many deaths at one batch are no coincidence.
const MAX_DEATHS_AT_A_BATCH: u32 = 5;
const MAX_NAMED_BLOCKS: usize = 8;

#[derive(Default)]
pub struct Dealer {
    /// No step from this one on is dealt until the hooks that are due there have run.
    pub gate: u64,
    dealt_gate: u64,
    trainers: BTreeSet<LinkId>,
    leases: Leases,
    /// How many workers died at each step and lane.
    deaths: BTreeMap<(u64, u32), u32>,
}

impl Dealer {
    pub fn begin_era(&mut self, workers: &mut Workers) {
        *self = Self::default();
        workers
            .iter_mut()
            .for_each(|worker| worker.share = StepAssignment::Nothing);
    }

    pub fn deal(
        &mut self,
        train: &TrainSpec,
        plan: &Plan,
        done: &Ledger,
        workers: &mut Workers,
        now: Now,
    ) {
        let changed = workers.take_undealt();
        let is_new_gate = std::mem::replace(&mut self.dealt_gate, self.gate) != self.gate;
        let mut is_regrouped = false;
        for &link in &changed {
            is_regrouped |= match workers.get(link).is_some_and(WorkerState::can_train) {
                true => self.trainers.insert(link),
                false => self.trainers.remove(&link),
            };
        }
        if train.is_sync() {
            if is_regrouped || is_new_gate {
                lanes::deal(workers, plan.lanes(), done.first_open()..self.gate);
            }
            if train.backups && self.trainers.len() > plan.lanes() as usize {
                lanes::back_up_slowest(workers);
            }
            return;
        }
        if is_new_gate {
            self.leases.move_gate(self.gate, done);
        }
        self.leases.update(&changed, workers, done, now);
        self.leases.deal(workers, plan, done, now);
        leases::bound_staleness(workers, train.max_staleness);
    }

    pub fn count_death(
        &mut self,
        dead: &WorkerState,
        job: &ResolvedJob,
        done: &Ledger,
    ) -> Result<(), Outcome> {
        // What it was most likely computing.
        let gap = dead
            .share
            .ranges()
            .iter()
            .find_map(|steps| done.first_gap(steps.clone()));
        let Some(steps) = gap.filter(|_| dead.has_confirmed_assignment() && !dead.is_backup) else {
            return Ok(());
        };
        let (step, lane) = (
            steps.start,
            dead.share.lanes().first().copied().unwrap_or(0),
        );
        self.deaths.retain(|(step, _), _| !done.contains(*step));
        let deaths = self.deaths.entry((step, lane)).or_default();
        *deaths += 1;
        if *deaths < MAX_DEATHS_AT_A_BATCH {
            return Ok(());
        }
        let mut message = format!(
            "{deaths} workers died at step {step}, lane {lane}; see whether its batch needs too much memory"
        );
        if job.job.has_data() && step < job.plan.steps() {
            let blocks = job.plan.select(step..step + 1, lane).blocks();
            let named = blocks.iter().take(MAX_NAMED_BLOCKS);
            let names: Vec<_> = named.map(|&b| job.details.describe_block(b)).collect();
            let (count, names) = (blocks.len(), names.join("; "));
            message += &format!(". It draws on {count} blocks, among them: {names}");
        }
        Err(Outcome::new(Code::Failed, message))
    }
}
