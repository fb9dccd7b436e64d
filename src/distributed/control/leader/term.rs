//! What all parts of a leader share.

use super::aux_tasks::AuxQueue;
use super::shards::Shards;
use super::workers::Workers;
use crate::distributed::control::links::Links;
use crate::distributed::control::process::role_works;
use crate::distributed::control::waiting::Waiting;
use crate::distributed::control::{LeaderWork, Now, Settings, Work};
use crate::distributed::protocol::{CheckpointId, Peer};
use crate::job::Job;

/// One stretch of leading, by this process.
pub struct Term {
    number: u64,
    /// Numbers its eras and checkpoints.
    sequence: u64,
    pub settings: Settings,
    pub shards: Shards,
    pub workers: Workers,
    pub aux: AuxQueue,
    /// With `data.follow`.
    pub watch: AuxQueue,
    /// The earliest whose eras are of this job.
    pub first_generation: u64,
    /// Ends with any progress.
    pub stalled: Waiting,
    /// Since when, after SIGTERM.
    pub stopping: Option<Now>,
}

impl Term {
    pub fn new(number: u64, shards: Vec<Peer>, settings: &Settings) -> Self {
        Self {
            number,
            sequence: 0,
            settings: settings.clone(),
            shards: Shards::new(shards),
            workers: Workers::default(),
            aux: AuxQueue::default(),
            watch: AuxQueue::default(),
            first_generation: 0,
            stalled: Waiting::default(),
            stopping: None,
        }
    }

    pub fn run(&self, work: LeaderWork, links: &mut Links) {
        links.io.run(Work::Leader(self.number, work));
    }

    /// After SIGTERM, time spent on the disk does not count against the last cut.
    pub fn restart_stopping(&mut self, now: Now) {
        self.stopping = self.stopping.map(|_| now);
    }

    pub fn next_id(&mut self) -> CheckpointId {
        self.sequence += 1;
        let (generation, sequence) = (self.shards.generation(), self.sequence);
        CheckpointId {
            generation,
            sequence,
        }
    }

    pub fn listed_workers(&self, job: &Job) -> usize {
        let listed = self.settings.listed.iter();
        listed.filter(|member| role_works(member.role, job)).count()
    }
}
