//! Sync mode: the lanes of every step, and backups for slow ones.

use std::ops::Range;

use tracing::{debug, warn};

use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::leader::workers::{WorkerState, Workers};

/// A backup moves to another worker's lane only if that one is this much slower.
const BACKUP_HYSTERESIS: f64 = 1.5;

/// Spreads the lanes evenly, and moves as few as it can.
pub fn deal(workers: &mut Workers, lane_count: u32, steps: Range<u64>) {
    let (mut able, unable): (Vec<_>, Vec<_>) =
        workers.iter_mut().partition(|worker| worker.can_train());
    unable
        .into_iter()
        .for_each(|worker| worker.share = StepAssignment::Nothing);
    let mut hands: Vec<Vec<u32>> = able
        .iter()
        .map(|worker| {
            if worker.is_backup {
                Vec::new()
            } else {
                worker.share.lanes().to_vec()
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

    for (worker, hand) in able.iter_mut().zip(hands) {
        let is_same = matches!(&worker.share,
            StepAssignment::Lanes { lanes, steps: held } if *lanes == hand && held.end == steps.end);
        worker.is_backup &= hand.is_empty();
        if hand.is_empty() {
            if !worker.is_backup {
                worker.share = StepAssignment::Nothing;
            }
            if !std::mem::replace(&mut worker.warned_idle, true) {
                warn!(
                    "{} has no lane, since train.batches_per_step is {lane_count}; it is a spare",
                    worker.peer.identity()
                );
            }
        } else if !is_same {
            debug!(
                "dealt lanes {hand:?} to {} from step {}",
                worker.peer.identity(),
                steps.start
            );
            worker.share = StepAssignment::Lanes {
                lanes: hand,
                steps: steps.clone(),
            };
        }
    }
}

/// Each worker without a lane repeats the lane of one of the slowest. The first copy wins.
pub fn back_up_slowest(workers: &mut Workers) {
    let (spares, holders): (Vec<_>, Vec<_>) = workers
        .iter_mut()
        .filter(|worker| worker.can_train())
        .partition(|worker| worker.is_backup || worker.share == StepAssignment::Nothing);
    let mut open: Vec<&WorkerState> = holders.iter().map(|holder| &**holder).collect();
    open.sort_by_key(|holder| holder.report.batch_micros);
    for spare in spares {
        let Some(slowest) = open.last().map(|holder| holder.report.batch_micros as f64) else {
            (spare.share, spare.is_backup) = (StepAssignment::Nothing, false);
            continue;
        };
        let is_kept = |holder: &&WorkerState| {
            holder.share == spare.share
                && holder.report.batch_micros as f64 * BACKUP_HYSTERESIS >= slowest
        };
        let holder = open.remove(open.iter().position(is_kept).unwrap_or(open.len() - 1));
        if holder.share != spare.share {
            debug!(
                "{} backs up {}",
                spare.peer.identity(),
                holder.peer.identity()
            );
        }
        (spare.share, spare.is_backup) = (holder.share.clone(), true);
    }
}
