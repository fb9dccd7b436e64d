//! Each member's state and recent speed, and a memory of those that have gone.

use std::collections::BTreeMap;

use super::bottlenecks::{self, ShardSample, WorkerSample};
use super::window::Window;
use crate::cluster::{Identity, Role};
use crate::distributed::control::Now;
use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::leader::Term;
use crate::distributed::control::leader::workers::WorkerState;
use crate::distributed::protocol::{JobStatus, MemberState, MemberView, Peer, Times, WorkerStats};

/// Workers that join have ever new names, so only so many departed ones are remembered.
const MAX_DEPARTED: usize = 64;

#[derive(Default)]
pub struct MemberTracker {
    /// With each worker's stats, its lags.
    stats: BTreeMap<Identity, Window<(WorkerStats, Vec<f64>)>>,
    busy_seconds: BTreeMap<Identity, Window<f64>>,
    departed: Vec<(Peer, MemberState)>,
}

fn view(peer: &Peer, state: MemberState) -> MemberView {
    MemberView {
        name: peer.identity().to_string(),
        address: peer.address.clone(),
        leads: false,
        state,
        examples_per_second: None,
        time: None,
        busy: None,
    }
}

impl MemberTracker {
    /// `state` is `Left` or `Lost`. A worker that hosts a shard goes twice, and is news once.
    pub fn depart(&mut self, peer: &Peer, state: MemberState) -> bool {
        if self.departed.iter().any(|(gone, _)| gone == peer) {
            return false;
        }
        self.stats.remove(&peer.identity());
        self.busy_seconds.remove(&peer.identity());
        if self.departed.len() == MAX_DEPARTED {
            self.departed.remove(0);
        }
        self.departed.push((peer.clone(), state));
        true
    }

    /// Returns whether it had departed.
    pub fn arrive(&mut self, who: Identity) -> bool {
        let before = self.departed.len();
        self.departed.retain(|(gone, _)| gone.identity() != who);
        self.departed.len() < before
    }

    fn state_of(worker: &WorkerState, term: &Term, is_training: bool) -> MemberState {
        let report = &worker.report;
        match () {
            () if worker.peer.identity().role == Role::Evaluator => MemberState::Evaluating,
            () if !worker.works => MemberState::Serving,
            () if !report.ready => MemberState::Starting,
            // A shard that is away is not the worker's trouble.
            () if term.shards.unreachable().is_some() => MemberState::Idle,
            () if !worker.can_train() => MemberState::Stuck,
            () if worker.aux_task.is_some() => MemberState::Evaluating,
            () if worker.share == StepAssignment::Nothing => MemberState::Idle,
            () if is_training && worker.is_backup => MemberState::Backup,
            () if is_training => MemberState::Training,
            () => MemberState::Idle,
        }
    }

    pub fn describe(
        &mut self,
        job_status: &mut JobStatus,
        term: &Term,
        is_training: bool,
        now: Now,
    ) {
        let mut views = BTreeMap::new();
        let listed = term
            .settings
            .listed
            .iter()
            .map(|&identity| Peer::new(identity, ""));
        for peer in listed.chain(term.shards.peers.iter().cloned()) {
            views.insert(peer.identity(), view(&peer, MemberState::Absent));
        }
        for (peer, state) in &self.departed {
            views.insert(peer.identity(), view(peer, *state));
        }
        let mut loads = Vec::new();
        for (shard, peer) in term.shards.peers.iter().enumerate() {
            let Some(status) = term.shards.status(shard) else {
                continue;
            };
            let window = self.busy_seconds.entry(peer.identity());
            let window = window.or_default();
            window.push(status.stats.busy_seconds, now);
            let busy = window
                .ends()
                .map(|(old, new, span)| ((new - old) / span).clamp(0.0, 1.0));
            let serving = view(peer, MemberState::Serving);
            views.insert(peer.identity(), MemberView { busy, ..serving });
            if peer.identity().role == Role::Ps {
                let (who, busy) = (peer.identity(), busy.unwrap_or(0.0));
                loads.push(ShardSample { who, shard, busy });
            }
        }
        let mut samples = Vec::new();
        for worker in term.workers.iter() {
            let (who, report) = (worker.peer.identity(), &worker.report);
            let mut member = view(&worker.peer, Self::state_of(worker, term, is_training));
            member.busy = views.get(&who).and_then(|hosting| hosting.busy);
            if report.started {
                let window = self.stats.entry(who).or_default();
                window.push((report.stats, report.lags.clone()), now);
                if let Some((old, new, span)) = window.ends() {
                    let sample = WorkerSample::between(who, old, new);
                    // A worker that has fallen silent has no speed.
                    let seconds = sample.seconds.total().max(span / 2.0);
                    member.time = sample.seconds.shares();
                    // A backup repeats another's rows, so it adds no speed and holds nobody back.
                    if !worker.is_backup {
                        member.examples_per_second = Some(sample.rows as f64 / seconds);
                        samples.push(sample);
                    }
                }
            }
            views.insert(who, member);
        }
        if let Some(me) = views.get_mut(&term.settings.me.identity()) {
            me.leads = true;
        }
        let sum = |part: usize| samples.iter().map(|s| s.seconds.to_array()[part]).sum();
        job_status.time = Times::from_fn(sum).shares();
        job_status.bottlenecks = bottlenecks::find(&samples, &loads);
        job_status.members = views.into_values().collect();
    }
}
