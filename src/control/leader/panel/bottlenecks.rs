//! Names the worker or the ps that holds the job back.

use crate::cluster::Identity;
use crate::protocol::{Bottleneck, BottleneckKind, Effort, Times};

/// Less of a worker's time than this says too little about it.
const SHORTEST_STINT_SECS: f64 = 1.0;
/// A straggler takes this many times as long over a row as the median of the others.
const STRAGGLER_RATIO: f64 = 2.0;
/// A worker that mostly waits holds nobody back, however slowly it computes.
const STRAGGLER_OWN_SHARE: f64 = 0.5;
const OVERLOADED_BUSY_SHARE: f64 = 0.75;
/// Of the workers' time, spent on one ps after all others had answered.
const OVERLOADED_LAG_SHARE: f64 = 1.0 / 3.0;

/// A worker's recent work.
pub struct Stint {
    who: Identity,
    pub rows: u64,
    pub seconds: Times,
    chore_seconds: f64,
    lags: Vec<f64>,
}

pub struct Load {
    pub who: Identity,
    pub shard: usize,
    pub busy: f64,
}

impl Stint {
    pub fn between(who: Identity, old: &(Effort, Vec<f64>), new: &(Effort, Vec<f64>)) -> Self {
        let ((old, old_lags), (new, new_lags)) = (old, new);
        let (from, to) = (old.seconds.to_array(), new.seconds.to_array());
        let lags = new_lags.iter().enumerate();
        Self {
            who,
            rows: new.rows.saturating_sub(old.rows),
            seconds: Times::from_fn(|part| (to[part] - from[part]).max(0.0)),
            chore_seconds: new.chore_seconds - old.chore_seconds,
            lags: lags
                .map(|(shard, lag)| lag - old_lags.get(shard).unwrap_or(&0.0))
                .collect(),
        }
    }

    /// Spent on training by the worker itself.
    fn own_seconds(&self) -> f64 {
        self.seconds.reading + self.seconds.computing - self.chore_seconds
    }

    fn seconds_per_row(&self) -> f64 {
        self.own_seconds() / self.rows.max(1) as f64
    }
}

pub fn find(stints: &[Stint], loads: &[Load]) -> Vec<Bottleneck> {
    let is_telling = |stint: &&Stint| stint.seconds.total() >= SHORTEST_STINT_SECS;
    let stints: Vec<_> = stints.iter().filter(is_telling).collect();
    let mut paces: Vec<_> = (stints.iter().filter(|stint| stint.rows > 0))
        .map(|stint| stint.seconds_per_row())
        .collect();
    paces.sort_by(f64::total_cmp);
    // A straggler is among the slowest, so this is the median of the others.
    let usual = paces.get(paces.len().saturating_sub(2) / 2).copied();
    let stragglers = stints.iter().filter_map(|stint| straggler(stint, usual?));
    let overloaded = loads.iter().filter_map(|load| overloaded(load, &stints));
    stragglers.chain(overloaded).collect()
}

fn straggler(stint: &Stint, usual_seconds_per_row: f64) -> Option<Bottleneck> {
    let ratio = stint.seconds_per_row() / usual_seconds_per_row;
    let is_slow = ratio.is_finite()
        && ratio >= STRAGGLER_RATIO
        && stint.own_seconds() >= STRAGGLER_OWN_SHARE * stint.seconds.total();
    let (cause, advice) = match stint.seconds.reading > stint.seconds.computing {
        true => ("reading", "check its disk"),
        false => ("computing", "check what else runs on its machine"),
    };
    is_slow.then(|| Bottleneck {
        kind: BottleneckKind::Straggler,
        member: stint.who.to_string(),
        message: format!(
            "{} is a straggler: a row takes it {ratio:.1} times as long as the others, mostly in \
             {cause}; {advice}",
            stint.who
        ),
    })
}

fn overloaded(load: &Load, stints: &[&Stint]) -> Option<Bottleneck> {
    let total: f64 = stints.iter().map(|stint| stint.seconds.total()).sum();
    let lag: f64 = stints.iter().filter_map(|s| s.lags.get(load.shard)).sum();
    let reason = if total > 0.0 && lag >= OVERLOADED_LAG_SHARE * total {
        let percent = 100.0 * lag / total;
        format!("workers spend {percent:.0}% of their time on it alone; check its machine and link")
    } else if total > 0.0 && load.busy >= OVERLOADED_BUSY_SHARE {
        let percent = 100.0 * load.busy;
        format!("it is busy {percent:.0}% of the time; add a ps or raise train.batch_size")
    } else {
        return None;
    };
    Some(Bottleneck {
        kind: BottleneckKind::OverloadedPs,
        member: load.who.to_string(),
        message: format!("{} is overloaded: {reason}", load.who),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Role;

    fn stint(index: u32, rows: u64, seconds: [f64; 4], lags: &[f64]) -> Stint {
        let role = Role::Worker;
        Stint {
            who: Identity { role, index },
            rows,
            seconds: Times::from_fn(|part| seconds[part]),
            chore_seconds: 0.0,
            lags: lags.to_vec(),
        }
    }

    fn named(stints: &[Stint], busy: &[f64]) -> Vec<String> {
        let load = |(shard, &busy): (usize, _)| {
            let (role, index) = (Role::Ps, shard as u32);
            let who = Identity { role, index };
            Load { who, shard, busy }
        };
        let loads: Vec<_> = busy.iter().enumerate().map(load).collect();
        find(stints, &loads).into_iter().map(|b| b.member).collect()
    }

    #[test]
    fn a_straggler_is_told_by_its_own_time_per_row() {
        let quick = || stint(0, 1000, [0.0, 2.0, 1.0, 7.0], &[]);
        // In sync mode all have the same speed, and the others wait.
        let slow = || stint(1, 1000, [0.0, 9.0, 1.0, 0.0], &[]);
        assert_eq!(named(&[quick(), slow()], &[0.1]), ["worker 1"]);
        assert!(named(&[slow()], &[0.1]).is_empty());
        let with_many_lanes = stint(1, 4000, [0.0, 9.0, 1.0, 0.0], &[]);
        let without_work = stint(2, 0, [0.0, 0.0, 0.0, 10.0], &[]);
        assert!(named(&[quick(), with_many_lanes, without_work], &[0.1]).is_empty());
        let mut evaluating = slow();
        evaluating.chore_seconds = 7.0;
        assert!(named(&[quick(), evaluating], &[0.1]).is_empty());
    }

    #[test]
    fn a_ps_is_overloaded_when_always_busy_or_always_last() {
        let worker = |lags| [stint(0, 1000, [0.0, 2.0, 4.0, 4.0], lags)];
        assert_eq!(named(&worker(&[]), &[0.9]), ["ps 0"]);
        assert_eq!(named(&worker(&[0.1, 6.0]), &[0.1, 0.1]), ["ps 1"]);
        assert!(named(&worker(&[1.0, 1.0]), &[0.4, 0.4]).is_empty());
    }
}
