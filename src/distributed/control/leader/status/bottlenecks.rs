//! Names the worker or the ps that holds the job back.

use crate::cluster::Identity;
use crate::distributed::protocol::{Bottleneck, BottleneckKind, Times, WorkerStats};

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
pub struct WorkerSample {
    who: Identity,
    pub rows: u64,
    pub seconds: Times,
    aux_seconds: f64,
    lags: Vec<f64>,
}

pub struct ShardSample {
    pub who: Identity,
    pub shard: usize,
    pub busy: f64,
}

impl WorkerSample {
    pub fn between(
        who: Identity,
        old: &(WorkerStats, Vec<f64>),
        new: &(WorkerStats, Vec<f64>),
    ) -> Self {
        let ((old, old_lags), (new, new_lags)) = (old, new);
        let (from, to) = (old.seconds.to_array(), new.seconds.to_array());
        let lags = new_lags.iter().enumerate();
        Self {
            who,
            rows: new.rows.saturating_sub(old.rows),
            seconds: Times::from_fn(|part| (to[part] - from[part]).max(0.0)),
            aux_seconds: new.aux_seconds - old.aux_seconds,
            lags: lags
                .map(|(shard, lag)| lag - old_lags.get(shard).unwrap_or(&0.0))
                .collect(),
        }
    }

    /// Spent on training by the worker itself.
    fn own_seconds(&self) -> f64 {
        self.seconds.reading + self.seconds.computing - self.aux_seconds
    }

    fn seconds_per_row(&self) -> f64 {
        self.own_seconds() / self.rows.max(1) as f64
    }
}

pub fn find(samples: &[WorkerSample], loads: &[ShardSample]) -> Vec<Bottleneck> {
    let is_telling = |sample: &&WorkerSample| sample.seconds.total() >= SHORTEST_STINT_SECS;
    let samples: Vec<_> = samples.iter().filter(is_telling).collect();
    let mut paces: Vec<_> = (samples.iter().filter(|sample| sample.rows > 0))
        .map(|sample| sample.seconds_per_row())
        .collect();
    paces.sort_by(f64::total_cmp);
    // A straggler is among the slowest, so this is the median of the others.
    let usual = paces.get(paces.len().saturating_sub(2) / 2).copied();
    let stragglers = samples
        .iter()
        .filter_map(|sample| straggler(sample, usual?));
    let overloaded = loads.iter().filter_map(|load| overloaded(load, &samples));
    stragglers.chain(overloaded).collect()
}

fn straggler(sample: &WorkerSample, usual_seconds_per_row: f64) -> Option<Bottleneck> {
    let ratio = sample.seconds_per_row() / usual_seconds_per_row;
    let is_slow = ratio.is_finite()
        && ratio >= STRAGGLER_RATIO
        && sample.own_seconds() >= STRAGGLER_OWN_SHARE * sample.seconds.total();
    let (cause, advice) = match sample.seconds.reading > sample.seconds.computing {
        true => ("reading", "check its disk"),
        false => ("computing", "check what else runs on its machine"),
    };
    is_slow.then(|| Bottleneck {
        kind: BottleneckKind::Straggler,
        member: sample.who.to_string(),
        message: format!(
            "{} is a straggler: a row takes it {ratio:.1} times as long as the others, mostly in \
             {cause}; {advice}",
            sample.who
        ),
    })
}

fn overloaded(load: &ShardSample, samples: &[&WorkerSample]) -> Option<Bottleneck> {
    let total: f64 = samples.iter().map(|sample| sample.seconds.total()).sum();
    let lag: f64 = samples.iter().filter_map(|s| s.lags.get(load.shard)).sum();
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

    fn sample(index: u32, rows: u64, seconds: [f64; 4], lags: &[f64]) -> WorkerSample {
        let role = Role::Worker;
        WorkerSample {
            who: Identity { role, index },
            rows,
            seconds: Times::from_fn(|part| seconds[part]),
            aux_seconds: 0.0,
            lags: lags.to_vec(),
        }
    }

    fn named(samples: &[WorkerSample], busy: &[f64]) -> Vec<String> {
        let load = |(shard, &busy): (usize, _)| {
            let (role, index) = (Role::Ps, shard as u32);
            let who = Identity { role, index };
            ShardSample { who, shard, busy }
        };
        let loads: Vec<_> = busy.iter().enumerate().map(load).collect();
        find(samples, &loads)
            .into_iter()
            .map(|b| b.member)
            .collect()
    }

    #[test]
    fn a_straggler_is_told_by_its_own_time_per_row() {
        let quick = || sample(0, 1000, [0.0, 2.0, 1.0, 7.0], &[]);
        // In sync mode all have the same speed, and the others wait.
        let slow = || sample(1, 1000, [0.0, 9.0, 1.0, 0.0], &[]);
        assert_eq!(named(&[quick(), slow()], &[0.1]), ["worker 1"]);
        assert!(named(&[slow()], &[0.1]).is_empty());
        let with_many_lanes = sample(1, 4000, [0.0, 9.0, 1.0, 0.0], &[]);
        let without_work = sample(2, 0, [0.0, 0.0, 0.0, 10.0], &[]);
        assert!(named(&[quick(), with_many_lanes, without_work], &[0.1]).is_empty());
        let mut evaluating = slow();
        evaluating.aux_seconds = 7.0;
        assert!(named(&[quick(), evaluating], &[0.1]).is_empty());
    }

    #[test]
    fn a_ps_is_overloaded_when_always_busy_or_always_last() {
        let worker = |lags| [sample(0, 1000, [0.0, 2.0, 4.0, 4.0], lags)];
        assert_eq!(named(&worker(&[]), &[0.9]), ["ps 0"]);
        assert_eq!(named(&worker(&[0.1, 6.0]), &[0.1, 0.1]), ["ps 1"]);
        assert!(named(&worker(&[1.0, 1.0]), &[0.4, 0.4]).is_empty());
    }
}
