//! Where a worker's time goes, and how busy a shard is. They only watch the events go by.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Now;
use crate::distributed::protocol::{LinkId, Message, ShardStats, WorkerStats};
use crate::distributed::ps::{Done, Output, ShardWork};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Activity {
    Reading,
    Computing,
    AuxTask,
    Exchanging,
    #[default]
    Waiting,
}

#[derive(Default)]
pub struct Stopwatch {
    pub stats: WorkerStats,
    /// For each shard, the seconds in which it was the only one yet to answer.
    pub lags: Vec<f64>,
    activity: Activity,
    since: Now,
    /// The latest answer to the open request, if others are still to come.
    answered_at: Option<Now>,
}

impl Stopwatch {
    pub fn turn_to(&mut self, activity: Activity, now: Now) {
        // Only the last answer tells how an exchange's time divides.
        if (self.activity, activity) == (Activity::Exchanging, Activity::Exchanging) {
            return;
        }
        let (spent, seconds) = ((now - self.since).as_secs_f64(), &mut self.stats.seconds);
        match self.activity {
            Activity::Reading => seconds.reading += spent,
            Activity::Computing => seconds.computing += spent,
            Activity::AuxTask => {
                seconds.computing += spent;
                self.stats.aux_seconds += spent;
            }
            Activity::Exchanging | Activity::Waiting => seconds.waiting += spent,
        }
        (self.activity, self.since, self.answered_at) = (activity, now, None);
    }

    /// `held` is the time that the request spent inside the shard.
    pub fn answered(&mut self, shard: usize, held: Duration, is_last: bool, now: Now) {
        if self.activity != Activity::Exchanging {
            return;
        }
        let before = self.answered_at.replace(now);
        if !is_last {
            return;
        }
        if let Some(before) = before {
            self.lags.resize(self.lags.len().max(shard + 1), 0.0);
            self.lags[shard] += (now - before).as_secs_f64();
        }
        let under_way = (now - self.since).saturating_sub(held);
        self.stats.seconds.network += under_way.as_secs_f64();
        self.since += under_way;
        self.turn_to(Activity::Waiting, now);
    }
}

#[derive(Default)]
pub struct ShardMeter {
    served: ShardStats,
    /// When each link's latest request came.
    asked_at: BTreeMap<LinkId, Now>,
    under_way: usize,
    since: Now,
}

impl ShardMeter {
    pub fn served(&self, now: Now) -> ShardStats {
        let mut served = self.served;
        if self.under_way > 0 {
            served.busy_seconds += (now - self.since).as_secs_f64();
        }
        served
    }

    pub fn heard(&mut self, link: LinkId, message: &Message, now: Now) {
        if let Message::Request(_) = message {
            self.served.requests += 1;
            self.asked_at.insert(link, now);
        }
    }

    pub fn link_closed(&mut self, link: LinkId) {
        self.asked_at.remove(&link);
    }

    pub fn done(&mut self, done: &Done, now: Now) {
        if let Done::Served { applied, .. } = done {
            (self.served, self.since) = (self.served(now), now);
            self.served.updates += u64::from(*applied);
            self.under_way = self.under_way.saturating_sub(1);
        }
    }

    /// A shard has no clock, so its times are filled in on the way out.
    pub fn stamp(&mut self, output: &mut Output, now: Now) {
        match output {
            Output::Send(link, Message::Reply(reply)) => {
                let held = self.asked_at.get(link).map(|at| now - *at);
                reply.held_micros = held.unwrap_or_default().as_micros() as u64;
            }
            Output::Send(_, Message::ShardStatus(status)) => status.stats = self.served(now),
            Output::Run(ShardWork::Serve(_)) => {
                (self.served, self.since) = (self.served(now), now);
                self.under_way += 1;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exchange_divides_into_network_and_waiting_by_its_last_answer() {
        let (mut watch, secs) = (Stopwatch::default(), Duration::from_secs);
        watch.turn_to(Activity::Reading, secs(1));
        watch.turn_to(Activity::Computing, secs(3));
        watch.turn_to(Activity::Exchanging, secs(7));
        watch.answered(1, secs(1), false, secs(9));
        watch.turn_to(Activity::Exchanging, secs(9));
        watch.answered(0, secs(5), true, secs(15));
        assert_eq!(watch.stats.seconds.to_array(), [2.0, 4.0, 3.0, 6.0]);
        assert_eq!(watch.lags, [6.0]);
    }
}
