//! Every decision of `launch`: whom to restart, when to stop, and what the job's outcome is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tracing::{error, info, warn};

use crate::cli::{BAD_INPUT, DONE, FAILED, PEER_AWAY, TERMINATED};
use crate::cluster::{Cluster, Identity, Role};

/// Once the job is over, how long the others get to exit by themselves.
const EXIT_GRACE: Duration = Duration::from_secs(10);
/// After a finished job, how long the evaluator gets to score the last checkpoint.
const EVALUATOR_GRACE: Duration = Duration::from_secs(600);
/// From SIGTERM to SIGKILL, as in Kubernetes and Slurm.
const STOP_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Termination {
    Exited(u8),
    Killed(i32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Signal {
    Terminate,
    Kill,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Interrupt,
    Terminate,
    Ended(Identity, Termination),
    Deadline,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Start(Identity),
    Signal(Identity, Signal),
    Exit(u8),
}

/// With the time at which it ends.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Over(Instant),
    /// Only the evaluator is left.
    Scoring(Instant),
    Stopping(Instant),
    Killing,
}

pub(super) struct Supervisor {
    leader: Identity,
    shard_hosts: Vec<Identity>,
    alive: BTreeSet<Identity>,
    restarts: BTreeMap<Identity, u32>,
    max_restarts: u32,
    phase: Phase,
    /// What the children's exit codes have said about the job.
    exit_code: Option<u8>,
    leader_finished: bool,
    asked_to_stop: bool,
}

impl Supervisor {
    pub fn new(cluster: &Cluster, max_restarts: u32) -> (Self, Vec<Action>) {
        let supervisor = Self {
            leader: cluster.leader(),
            shard_hosts: cluster.shards().into_iter().map(|(who, _)| who).collect(),
            alive: cluster.members.keys().copied().collect(),
            restarts: BTreeMap::new(),
            max_restarts,
            phase: Phase::Running,
            exit_code: None,
            leader_finished: false,
            asked_to_stop: false,
        };
        let starts = cluster.members.keys().copied().map(Action::Start);
        (supervisor, starts.collect())
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Over(at) | Phase::Scoring(at) | Phase::Stopping(at) => Some(at),
            Phase::Running | Phase::Killing => None,
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        let actions = match (event, self.phase) {
            (Event::Ended(who, termination), _) => self.ended(now, who, termination),
            (Event::Interrupt | Event::Terminate, Phase::Running | Phase::Over(_)) => {
                info!("stopping after a checkpoint; Ctrl-C again stops at once");
                self.asked_to_stop = true;
                self.stop(now)
            }
            (Event::Interrupt | Event::Terminate, Phase::Scoring(_)) => self.stop(now),
            (Event::Deadline, Phase::Over(_) | Phase::Scoring(_)) => {
                warn!("the job is over; stopping {}", self.names());
                self.stop(now)
            }
            (Event::Interrupt | Event::Deadline, Phase::Stopping(_)) => {
                warn!("killing {}", self.names());
                self.phase = Phase::Killing;
                self.signal_all(Signal::Kill)
            }
            _ => Vec::new(),
        };
        if self.alive.is_empty() {
            return vec![Action::Exit(self.outcome())];
        }
        if self.alive.iter().all(|one| one.role == Role::Evaluator)
            && matches!(self.phase, Phase::Running | Phase::Over(_))
        {
            if self.outcome() != DONE {
                return self.stop(now);
            }
            let secs = EVALUATOR_GRACE.as_secs();
            info!(
                "waiting up to {secs} s for {} to score the last checkpoint",
                self.names()
            );
            self.phase = Phase::Scoring(now + EVALUATOR_GRACE);
        }
        actions
    }

    fn ended(&mut self, now: Instant, who: Identity, termination: Termination) -> Vec<Action> {
        self.alive.remove(&who);
        // It may fail before it can tell anyone. A restarted one is just another worker.
        let is_first_leader = who == self.leader && !self.restarts.contains_key(&who);
        let how = match termination {
            Termination::Killed(number) => format!("was killed by signal {number}"),
            Termination::Exited(TERMINATED) => "was stopped".to_owned(),
            // It has waited long enough already, and the others keep their own time.
            Termination::Exited(PEER_AWAY) => return Vec::new(),
            Termination::Exited(code) if who.role == Role::Evaluator => {
                if code != DONE {
                    warn!("{who} exited with code {code}; the job does not depend on it");
                }
                return Vec::new();
            }
            // If the whole job has failed, the shards hear of it and exit too.
            Termination::Exited(code)
                if code != DONE && self.can_spare(who) && !is_first_leader =>
            {
                warn!("{who} exited with code {code}, and is not restarted");
                return Vec::new();
            }
            Termination::Exited(code) => {
                self.job_over(now, who, code);
                return Vec::new();
            }
        };
        if self.phase != Phase::Running {
            return Vec::new();
        }
        let (restarts, limit) = (self.restarts.entry(who).or_default(), self.max_restarts);
        if *restarts < limit {
            *restarts += 1;
            warn!("{who} {how}; restarting it ({restarts} of {limit})");
            self.alive.insert(who);
            return vec![Action::Start(who)];
        }
        if self.can_spare(who) {
            warn!("{who} {how} and has used its --max_restarts ({limit}); going on without it");
            return Vec::new();
        }
        error!("{who} {how} and has used its --max_restarts ({limit}); the job cannot go on");
        self.stop(now)
    }

    fn can_spare(&self, who: Identity) -> bool {
        let works = |one: &Identity| matches!(one.role, Role::Worker | Role::Chief);
        !self.shard_hosts.contains(&who) && self.alive.iter().any(works)
    }

    fn job_over(&mut self, now: Instant, who: Identity, code: u8) {
        self.leader_finished |= who == self.leader && code == DONE;
        // The first failure is the cause of those that follow.
        if self.exit_code.is_none_or(|earlier| earlier == DONE) {
            if code != DONE {
                error!("{who} exited with code {code}");
            }
            let known = [DONE, BAD_INPUT].contains(&code);
            self.exit_code = Some(if known { code } else { FAILED });
        }
        if self.phase == Phase::Running {
            self.phase = Phase::Over(now + EXIT_GRACE);
        }
    }

    fn outcome(&self) -> u8 {
        match self.exit_code {
            _ if self.leader_finished => DONE,
            Some(code) => code,
            None if self.asked_to_stop => TERMINATED,
            None => PEER_AWAY,
        }
    }

    fn stop(&mut self, now: Instant) -> Vec<Action> {
        self.phase = Phase::Stopping(now + STOP_GRACE);
        self.signal_all(Signal::Terminate)
    }

    fn signal_all(&self, signal: Signal) -> Vec<Action> {
        let alive = self.alive.iter();
        alive.map(|&who| Action::Signal(who, signal)).collect()
    }

    fn names(&self) -> String {
        let names: Vec<_> = self.alive.iter().map(Identity::to_string).collect();
        names.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::Termination::{Exited, Killed};
    use super::*;

    const fn member(role: Role, index: u32) -> Identity {
        Identity { role, index }
    }
    const PS: Identity = member(Role::Ps, 0);
    const LEADER: Identity = member(Role::Worker, 0);
    const WORKER: Identity = member(Role::Worker, 1);
    const EVALUATOR: Identity = member(Role::Evaluator, 0);

    struct Harness(Supervisor, Instant);

    impl Harness {
        fn new(max_restarts: u32) -> Self {
            Self::of(&[PS, LEADER, WORKER], max_restarts)
        }

        fn of(members: &[Identity], max_restarts: u32) -> Self {
            let cluster = Cluster {
                members: members.iter().map(|&who| (who, String::new())).collect(),
                ..Cluster::local()
            };
            let (supervisor, starts) = Supervisor::new(&cluster, max_restarts);
            let expected = members.iter().copied().map(Action::Start);
            assert!(expected.eq(starts));
            Self(supervisor, Instant::now())
        }

        fn on(&mut self, event: Event) -> Vec<Action> {
            self.0.handle(self.1, event)
        }

        fn end(&mut self, who: Identity, termination: Termination) -> Vec<Action> {
            self.on(Event::Ended(who, termination))
        }

        fn pass(&mut self, wait: Duration) -> Vec<Action> {
            self.1 += wait;
            assert_eq!(self.0.deadline(), Some(self.1));
            self.on(Event::Deadline)
        }
    }

    fn to(whom: &[Identity], signal: Signal) -> Vec<Action> {
        whom.iter()
            .map(|&who| Action::Signal(who, signal))
            .collect()
    }

    #[test]
    fn the_exit_code_is_the_jobs_outcome() {
        for (worker, leader, ps, outcome) in [
            (0, 0, 0, 0),
            (2, 1, 1, 1),
            (2, 2, 1, 2),
            (0, 1, 0, 1),
            (1, 0, 0, 0),
            (1, 127, 143, 1),
            (138, 138, 138, 138),
        ] {
            let mut launch = Harness::new(3);
            assert_eq!(launch.end(WORKER, Exited(worker)), []);
            assert_eq!(launch.end(LEADER, Exited(leader)), []);
            assert_eq!(launch.end(PS, Exited(ps)), [Action::Exit(outcome)]);
        }
    }

    #[test]
    fn restarts_are_bounded_and_a_lost_shard_ends_the_job() {
        let mut launch = Harness::new(2);
        for who in [WORKER, PS] {
            assert_eq!(launch.end(who, Killed(9)), [Action::Start(who)]);
            assert_eq!(launch.end(who, Exited(TERMINATED)), [Action::Start(who)]);
        }
        assert_eq!(launch.end(WORKER, Killed(9)), []);
        assert_eq!(launch.end(PS, Killed(9)), to(&[LEADER], Signal::Terminate));
        let last = launch.end(LEADER, Exited(TERMINATED));
        assert_eq!(last, [Action::Exit(PEER_AWAY)]);
    }

    #[test]
    fn the_job_goes_on_without_a_failed_worker_unless_it_was_the_last() {
        for (first, last) in [(WORKER, LEADER), (LEADER, WORKER)] {
            for code in [DONE, BAD_INPUT] {
                let mut launch = Harness::new(3);
                assert_eq!(launch.end(first, Killed(9)), [Action::Start(first)]);
                assert_eq!(launch.end(first, Exited(BAD_INPUT)), []);
                assert_eq!(launch.0.deadline(), None);
                assert_eq!(launch.end(last, Killed(9)), [Action::Start(last)]);
                assert_eq!(launch.end(last, Exited(code)), []);
                assert_eq!(launch.pass(EXIT_GRACE), to(&[PS], Signal::Terminate));
                assert_eq!(launch.end(PS, Exited(TERMINATED)), [Action::Exit(code)]);
            }
        }
    }

    #[test]
    fn a_failed_shard_or_first_leader_ends_the_job() {
        for who in [PS, LEADER] {
            let mut launch = Harness::new(3);
            assert_eq!(launch.end(who, Exited(BAD_INPUT)), []);
            assert_eq!(launch.pass(EXIT_GRACE).len(), 2);
        }
    }

    #[test]
    fn after_the_job_nobody_restarts_and_stragglers_are_stopped_then_killed() {
        let mut launch = Harness::new(3);
        assert_eq!(launch.end(LEADER, Exited(DONE)), []);
        assert_eq!(launch.end(WORKER, Killed(9)), []);
        assert_eq!(launch.pass(EXIT_GRACE), to(&[PS], Signal::Terminate));
        assert_eq!(launch.pass(STOP_GRACE), to(&[PS], Signal::Kill));
        assert_eq!(launch.end(PS, Killed(9)), [Action::Exit(DONE)]);
    }

    #[test]
    fn an_evaluator_never_decides_the_outcome() {
        let mut launch = Harness::of(&[EVALUATOR, PS, LEADER], 1);
        assert_eq!(launch.end(EVALUATOR, Killed(9)), [Action::Start(EVALUATOR)]);
        assert_eq!(launch.end(EVALUATOR, Exited(FAILED)), []);
        assert_eq!(launch.0.deadline(), None);
        assert_eq!(launch.end(LEADER, Exited(DONE)), []);
        assert_eq!(launch.end(PS, Exited(DONE)), [Action::Exit(DONE)]);
    }

    #[test]
    fn an_evaluator_is_awaited_for_a_bounded_time_and_only_after_a_finished_job() {
        let stop = to(&[EVALUATOR], Signal::Terminate);
        for code in [DONE, FAILED, PEER_AWAY] {
            let mut launch = Harness::of(&[EVALUATOR, PS, LEADER], 1);
            assert_eq!(launch.end(LEADER, Exited(code)), []);
            let mut actions = launch.end(PS, Exited(code));
            if code == DONE {
                assert_eq!(actions, []);
                actions = launch.pass(EVALUATOR_GRACE);
            }
            assert_eq!(actions, stop);
            assert_eq!(
                launch.end(EVALUATOR, Exited(TERMINATED)),
                [Action::Exit(code)]
            );
        }
    }

    #[test]
    fn only_a_second_ctrl_c_cuts_the_checkpoint_short() {
        let mut launch = Harness::new(3);
        let all = to(&[PS, LEADER, WORKER], Signal::Terminate);
        assert_eq!(launch.on(Event::Interrupt), all);
        assert_eq!(launch.on(Event::Terminate), []);
        assert_eq!(launch.end(WORKER, Exited(TERMINATED)), []);
        assert_eq!(launch.on(Event::Interrupt), to(&[PS, LEADER], Signal::Kill));
        assert_eq!(launch.end(PS, Killed(9)), []);
        assert_eq!(launch.end(LEADER, Killed(9)), [Action::Exit(TERMINATED)]);
    }
}
