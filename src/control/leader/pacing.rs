//! Who waits for whom beyond the mode itself: bounded staleness, and backups for slow lanes.

use tracing::debug;

use super::crew::{Crew, Follower};
use crate::protocol::Share;

/// A backup moves to another worker's lane only if that one is this much slower.
const BACKUP_HYSTERESIS: f64 = 1.5;

/// Async: a worker may begin a step only while it is at most `bound` steps ahead of the slowest.
/// One that has nothing to do holds nobody back, and comes back level with the slowest.
pub fn bound_staleness(crew: &mut Crew, bound: Option<u64>) {
    let Some(bound) = bound else { return };
    let clock = |follower: &Follower| Some(follower.report.clock as i64 + follower.clock_offset?);
    for follower in crew
        .followers
        .values_mut()
        .filter(|f| f.share == Share::Nothing)
    {
        follower.clock_offset = None;
    }
    let slowest = crew.followers.values().filter_map(clock).min().unwrap_or(0);
    for follower in crew
        .followers
        .values_mut()
        .filter(|f| f.share != Share::Nothing)
    {
        let offset = *follower
            .clock_offset
            .get_or_insert(slowest - follower.report.clock as i64);
        follower.clock_limit = Some(((slowest - offset).max(0) as u64).saturating_add(bound + 1));
    }
}

/// Sync: each worker without a lane repeats the lane of one of the slowest. The first copy wins.
pub fn back_up_slow_lanes(crew: &mut Crew) {
    let (spares, holders): (Vec<_>, Vec<_>) = crew
        .followers
        .values_mut()
        .filter(|follower| follower.can_train())
        .partition(|follower| follower.is_backup || follower.share == Share::Nothing);
    let mut open: Vec<&Follower> = holders.iter().map(|holder| &**holder).collect();
    open.sort_by_key(|holder| holder.report.batch_micros);
    for spare in spares {
        let Some(slowest) = open.last().map(|holder| holder.report.batch_micros as f64) else {
            (spare.share, spare.is_backup) = (Share::Nothing, false);
            continue;
        };
        let is_kept = |holder: &&Follower| {
            holder.share == spare.share
                && holder.report.batch_micros as f64 * BACKUP_HYSTERESIS >= slowest
        };
        let holder = open.remove(open.iter().position(is_kept).unwrap_or(open.len() - 1));
        if holder.share != spare.share {
            debug!("{} backs up {}", spare.peer.identity, holder.peer.identity);
        }
        (spare.share, spare.is_backup) = (holder.share.clone(), true);
    }
}
