//! Who trains what. There is no queue: what is to do is the plan, less what is done or leased.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use tracing::{debug, warn};

use super::crew::{Crew, Follower};
use crate::control::Now;
use crate::plan::Plan;
use crate::protocol::{Ledger, Share};

/// An idle worker takes over part of a share that has not changed for this long.
const SLOW_SHARE: Duration = Duration::from_secs(1);
/// Near a gate leases shrink, so that workers end together, but not below this part of a task.
const SMALLEST_LEASE_DIVISOR: u64 = 8;

fn leases(follower: &Follower) -> &[Range<u64>] {
    match &follower.share {
        Share::Leases(leases) => leases,
        _ => &[],
    }
}

fn lanes(follower: &Follower) -> &[u32] {
    match &follower.share {
        Share::Lanes { lanes, .. } => lanes,
        _ => &[],
    }
}

fn set_leases(follower: &mut Follower, leases: Vec<Range<u64>>, now: Now) {
    let share = if leases.is_empty() {
        Share::Nothing
    } else {
        Share::Leases(leases)
    };
    if share != follower.share {
        (follower.share, follower.shared_at) = (share, now);
    }
}

fn add_lease(follower: &mut Follower, lease: Range<u64>, now: Now) {
    debug!(
        "leased steps {} to {} to {}",
        lease.start,
        lease.end - 1,
        follower.peer.identity
    );
    set_leases(follower, [leases(follower), &[lease]].concat(), now);
}

/// Async: every worker gets a lease, and a second to read ahead while plenty is left.
pub fn lease_steps(crew: &mut Crew, plan: &Plan, done: &Ledger, gate: u64, now: Now) {
    let mut taken = done.clone();
    for follower in crew.followers.values_mut() {
        let held = leases(follower).iter().filter(|_| follower.can_train());
        let kept: Vec<_> = held
            .filter(|&lease| !done.covers(lease.clone()))
            .cloned()
            .collect();
        kept.iter().for_each(|lease| taken.add(lease.clone()));
        set_leases(follower, kept, now);
    }
    let workers = crew.trainers() as u64;
    for holding in [0, 1] {
        let wanting = crew.followers.values_mut();
        for follower in wanting.filter(|f| f.can_train() && leases(f).len() == holding) {
            let Some(gap) = taken.first_gap(0..gate) else {
                break;
            };
            let fair = gate.saturating_sub(taken.count()).div_ceil(workers);
            if holding > 0 && workers > 1 && fair < plan.task_steps() {
                break;
            }
            let size = fair.max(plan.task_steps().div_ceil(SMALLEST_LEASE_DIVISOR));
            let end = gap
                .end
                .min(plan.rest_of_task(gap.start).end)
                .min(gap.start.saturating_add(size));
            taken.add(gap.start..end);
            add_lease(follower, gap.start..end, now);
        }
    }
    relieve_slow_workers(crew, done, now);
}

/// Async: these steps go before a worker's other leases, since no cut can be made without them.
pub fn hurry(crew: &mut Crew, steps: BTreeSet<u64>, now: Now) {
    let workers = crew
        .followers
        .values_mut()
        .filter(|f| f.can_train() && !leases(f).is_empty());
    for (step, follower) in steps.into_iter().zip(workers) {
        let lease = step..step + 1;
        let others = leases(follower)
            .iter()
            .filter(|other| **other != lease)
            .cloned();
        set_leases(
            follower,
            std::iter::once(lease.clone()).chain(others).collect(),
            now,
        );
    }
}

fn relieve_slow_workers(crew: &mut Crew, done: &Ledger, now: Now) {
    let idle = crew
        .followers
        .iter()
        .filter(|(_, f)| f.can_train() && leases(f).is_empty());
    for link in idle.map(|(&link, _)| link).collect::<Vec<_>>() {
        let slow = crew
            .followers
            .values_mut()
            .filter(|f| now - f.shared_at >= SLOW_SHARE);
        let spare = slow.filter_map(|follower| {
            let rest = done.first_gap(leases(follower).last()?.clone())?;
            let is_queued = leases(follower).len() > 1;
            let start = if is_queued {
                rest.start
            } else {
                rest.start + (rest.end - rest.start).div_ceil(2)
            };
            (start < rest.end).then_some((follower, start..rest.end))
        });
        let Some((owner, steps)) = spare.max_by_key(|(_, steps)| steps.end - steps.start) else {
            return;
        };
        let mut kept = leases(owner).to_vec();
        let shortened = kept.pop().map(|last| last.start..steps.start);
        kept.extend(shortened.filter(|lease| !done.covers(lease.clone())));
        set_leases(owner, kept, now);
        if let Some(follower) = crew.followers.get_mut(&link) {
            add_lease(follower, steps, now);
        }
    }
}

/// Sync: spreads the lanes evenly, and moves as few as it can.
pub fn deal_lanes(crew: &mut Crew, lane_count: u32, steps: Range<u64>) {
    let (mut able, unable): (Vec<_>, Vec<_>) = crew
        .followers
        .values_mut()
        .partition(|follower| follower.can_train());
    unable
        .into_iter()
        .for_each(|follower| follower.share = Share::Nothing);
    let mut hands: Vec<Vec<u32>> = able
        .iter()
        .map(|follower| {
            if follower.is_backup {
                Vec::new()
            } else {
                lanes(follower).to_vec()
            }
        })
        .collect();
    let mut is_held = vec![false; lane_count as usize];
    hands
        .iter()
        .flatten()
        .for_each(|&lane| is_held[lane as usize] = true);
    let mut free: Vec<u32> = (0..lane_count)
        .rev()
        .filter(|&lane| !is_held[lane as usize])
        .collect();

    let size = |hands: &[Vec<u32>], hand: usize| hands[hand].len();
    while let Some(least) = (0..hands.len()).min_by_key(|&hand| size(&hands, hand)) {
        let most = (0..hands.len())
            .max_by_key(|&hand| size(&hands, hand))
            .unwrap_or(least);
        let is_uneven = size(&hands, most) > size(&hands, least) + 1;
        let Some(lane) = free
            .pop()
            .or_else(|| if is_uneven { hands[most].pop() } else { None })
        else {
            break;
        };
        hands[least].push(lane);
    }

    for (follower, hand) in able.iter_mut().zip(hands) {
        let is_same = matches!(&follower.share,
            Share::Lanes { lanes, steps: held } if *lanes == hand && held.end == steps.end);
        follower.is_backup &= hand.is_empty();
        if hand.is_empty() {
            if !follower.is_backup {
                follower.share = Share::Nothing;
            }
            if !std::mem::replace(&mut follower.warned_idle, true) {
                warn!(
                    "{} has no lane, since train.batches_per_step is {lane_count}; it is a spare",
                    follower.peer.identity
                );
            }
        } else if !is_same {
            debug!(
                "dealt lanes {hand:?} to {} from step {}",
                follower.peer.identity, steps.start
            );
            follower.share = Share::Lanes {
                lanes: hand,
                steps: steps.clone(),
            };
        }
    }
}

/// The step and lane that a worker was most likely computing.
pub fn work_in_hand(follower: &Follower, done: &Ledger) -> Option<(u64, u32)> {
    match &follower.share {
        _ if follower.is_backup => None,
        Share::Nothing => None,
        Share::Leases(leases) => leases
            .iter()
            .find_map(|lease| Some((done.first_gap(lease.clone())?.start, 0))),
        Share::Lanes { lanes, steps } => {
            Some((done.first_gap(steps.clone())?.start, *lanes.first()?))
        }
    }
}
