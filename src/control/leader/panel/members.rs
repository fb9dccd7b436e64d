//! Each member's state and recent speed, and a memory of those that have gone.

use std::collections::BTreeMap;

use super::bottlenecks::{self, Load, Stint};
use super::window::Window;
use crate::cluster::{Identity, Role};
use crate::control::leader::crew::Follower;
use crate::control::leader::{Leader, Phase};
use crate::control::links::Links;
use crate::protocol::{Effort, MemberState, MemberView, Peer, Share, Snapshot, Times};

/// Workers that join have ever new names, so only so many departed ones are remembered.
const MAX_DEPARTED: usize = 64;

#[derive(Default)]
pub struct Roster {
    /// With each worker's effort, its lags.
    efforts: BTreeMap<Identity, Window<(Effort, Vec<f64>)>>,
    busy_seconds: BTreeMap<Identity, Window<f64>>,
    departed: Vec<(Peer, MemberState)>,
}

fn view(peer: &Peer, state: MemberState) -> MemberView {
    MemberView {
        name: peer.identity.to_string(),
        address: peer.address.clone(),
        leads: false,
        state,
        examples_per_second: None,
        time: None,
        busy: None,
    }
}

impl Leader {
    /// `state` is `Left` or `Lost`. A worker that hosts a shard goes twice, and is noted once.
    pub(in crate::control::leader) fn note_departure(
        &mut self,
        peer: &Peer,
        state: MemberState,
        links: &mut Links,
    ) {
        let roster = &mut self.panel.roster;
        let is_known = roster.departed.iter().any(|(gone, _)| gone == peer);
        if is_known || matches!(self.phase, Phase::Ending(_)) {
            return;
        }
        roster.efforts.remove(&peer.identity);
        roster.busy_seconds.remove(&peer.identity);
        if roster.departed.len() == MAX_DEPARTED {
            roster.departed.remove(0);
        }
        roster.departed.push((peer.clone(), state));
        let text = match state {
            MemberState::Lost => format!("lost {}", peer.identity),
            _ => format!("{} left", peer.identity),
        };
        self.note(text, links);
    }

    pub(in crate::control::leader) fn note_arrival(&mut self, who: Identity, links: &mut Links) {
        let departed = &mut self.panel.roster.departed;
        if departed.iter().any(|(gone, _)| gone.identity == who) {
            departed.retain(|(gone, _)| gone.identity != who);
            self.note(format!("{who} is back"), links);
        }
    }

    fn state_of(&self, follower: &Follower) -> MemberState {
        let report = &follower.report;
        match () {
            () if follower.peer.identity.role == Role::Evaluator => MemberState::Evaluating,
            () if !follower.works => MemberState::Serving,
            () if !report.ready => MemberState::Starting,
            () if !follower.can_train() => MemberState::Stuck,
            () if follower.chore.is_some() => MemberState::Evaluating,
            () if follower.share == Share::Nothing => MemberState::Idle,
            () if matches!(self.phase, Phase::Training) => MemberState::Training,
            () => MemberState::Idle,
        }
    }

    pub(super) fn describe_members(&mut self, snapshot: &mut Snapshot, links: &Links) {
        let mut views = BTreeMap::new();
        let listed = self.settings.listed.iter().map(|&identity| Peer {
            identity,
            address: String::new(),
        });
        for peer in listed.chain(self.shards.peers.iter().cloned()) {
            views.insert(peer.identity, view(&peer, MemberState::Absent));
        }
        for (peer, state) in &self.panel.roster.departed {
            views.insert(peer.identity, view(peer, *state));
        }
        let mut loads = Vec::new();
        for (shard, peer) in self.shards.peers.iter().enumerate() {
            let Some(status) = self.shards.status(shard) else {
                continue;
            };
            let window = self.panel.roster.busy_seconds.entry(peer.identity);
            let window = window.or_default();
            window.push(status.served.busy_seconds, links.io.now);
            let busy = window
                .ends()
                .map(|(old, new, span)| ((new - old) / span).clamp(0.0, 1.0));
            let serving = view(peer, MemberState::Serving);
            views.insert(peer.identity, MemberView { busy, ..serving });
            if peer.identity.role == Role::Ps {
                let (who, busy) = (peer.identity, busy.unwrap_or(0.0));
                loads.push(Load { who, shard, busy });
            }
        }
        let mut stints = Vec::new();
        for follower in self.crew.followers.values() {
            let (who, report) = (follower.peer.identity, &follower.report);
            let mut member = view(&follower.peer, self.state_of(follower));
            member.busy = views.get(&who).and_then(|hosting| hosting.busy);
            if report.started {
                let window = self.panel.roster.efforts.entry(who).or_default();
                window.push((report.effort, report.lags.clone()), links.io.now);
                if let Some((old, new, span)) = window.ends() {
                    let stint = Stint::between(who, old, new);
                    // A worker that has fallen silent has no speed.
                    let seconds = stint.seconds.total().max(span / 2.0);
                    member.examples_per_second = Some(stint.rows as f64 / seconds);
                    member.time = stint.seconds.shares();
                    stints.push(stint);
                }
            }
            views.insert(who, member);
        }
        if let Some(me) = views.get_mut(&self.settings.me.identity) {
            me.leads = true;
        }
        let sum = |part: usize| stints.iter().map(|s| s.seconds.to_array()[part]).sum();
        snapshot.time = Times::from_fn(sum).shares();
        snapshot.bottlenecks = bottlenecks::find(&stints, &loads);
        snapshot.members = views.into_values().collect();
    }
}
