//! The leader's links to the shards, and what each last said.

use crate::distributed::control::links::{Links, Target};
use crate::distributed::protocol::{
    Attach, ClusterState, Command, CommandKind, JobInfo, Members, Message, Peer, ShardStatus,
};

#[derive(Clone, Default)]
struct State {
    up: bool,
    /// The last command sent on this link.
    serial: u64,
    status: Option<ShardStatus>,
    released: bool,
}

pub struct Shards {
    pub peers: Vec<Peer>,
    states: Vec<State>,
    job_id: String,
    /// Whether shard 0 was already in a job when it first gave this leader the lease.
    found_running: Option<bool>,
    /// How far shard 0 had trained then.
    pub found_reached: u64,
    /// All that this process and the shards know to be of this cluster.
    pub members: Members,
    claim: Option<(u64, CommandKind)>,
    serial: u64,
    /// A shard has loaded or saved another part.
    has_progressed: bool,
}

impl Shards {
    pub fn new(peers: Vec<Peer>) -> Self {
        let states = vec![State::default(); peers.len()];
        Self {
            peers,
            states,
            job_id: String::new(),
            found_running: None,
            found_reached: 0,
            members: Members::default(),
            claim: None,
            serial: 0,
            has_progressed: false,
        }
    }

    pub fn count(&self) -> usize {
        self.peers.len()
    }

    /// Zero before the claim.
    pub fn generation(&self) -> u64 {
        self.claim.as_ref().map_or(0, |(generation, _)| *generation)
    }

    pub fn found_running(&self) -> Option<bool> {
        self.found_running
    }

    pub fn ask_for_lease(&mut self, job_id: &str, links: &mut Links) {
        if self.job_id != job_id {
            job_id.clone_into(&mut self.job_id);
            self.dial(0, links);
        }
    }

    pub fn has_asked_for_lease(&self) -> bool {
        !self.job_id.is_empty()
    }

    fn dial(&self, shard: usize, links: &mut Links) {
        links.dial_peer(
            Target::Control(shard),
            &self.peers[shard],
            Some(self.job_id.clone()),
        );
    }

    pub fn take_cluster_state(
        &mut self,
        shard: usize,
        cluster_state: &ClusterState,
        links: &mut Links,
    ) {
        for &member in cluster_state
            .members
            .iter()
            .filter(|_| self.claim.is_none())
        {
            self.members.add(member);
        }
        if shard == 0 && self.found_running.is_none() {
            self.found_reached = cluster_state.reached;
            self.found_running = Some(cluster_state.job.is_some());
            (1..self.count()).for_each(|shard| self.dial(shard, links));
        }
    }

    pub fn hang_up(&self, links: &mut Links) {
        (0..self.count()).for_each(|shard| links.hang_up(Target::Control(shard)));
    }

    pub fn attach(&mut self, generation: u64, job: JobInfo, nonce: String, links: &mut Links) {
        self.claim = Some((generation, CommandKind::Attach(Attach { job, nonce })));
        self.reattach(links);
    }

    /// Also makes every shard drop a load or a save, and say where it stands.
    pub fn reattach(&mut self, links: &mut Links) {
        if let Some((_, attach)) = self.claim.clone() {
            self.command_all(&attach, links);
        }
    }

    pub fn came_up(&mut self, shard: usize, links: &mut Links) {
        self.states[shard] = State {
            up: true,
            ..State::default()
        };
        if let Some((_, attach)) = self.claim.clone() {
            self.command(shard, attach, links);
        }
    }

    pub fn went_down(&mut self, shard: usize) {
        self.states[shard] = State::default();
    }

    pub fn reported(&mut self, shard: usize, status: ShardStatus) {
        let before = self.status(shard);
        self.has_progressed |= before.is_some_and(|it| it.parts_done < status.parts_done);
        self.states[shard].status = Some(status);
    }

    /// True once after a shard has loaded or saved another part.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    pub fn command(&mut self, shard: usize, command: CommandKind, links: &mut Links) {
        self.serial += 1;
        self.states[shard].serial = self.serial;
        let command = Command {
            generation: self.generation(),
            serial: self.serial,
            kind: Some(command),
        };
        links.send(Target::Control(shard), Message::Command(command));
    }

    pub fn command_all(&mut self, command: &CommandKind, links: &mut Links) {
        (0..self.count()).for_each(|shard| self.command(shard, command.clone(), links));
    }

    pub fn is_up(&self, shard: usize) -> bool {
        self.states[shard].up
    }

    /// A shard that has been dialled and does not answer.
    pub fn unreachable(&self) -> Option<usize> {
        self.states
            .iter()
            .position(|state| !state.up)
            .filter(|_| self.has_asked_for_lease())
    }

    pub fn status(&self, shard: usize) -> Option<&ShardStatus> {
        self.states[shard].status.as_ref()
    }

    /// Every shard's latest word, however old.
    pub fn statuses(&self) -> Option<Vec<&ShardStatus>> {
        self.states
            .iter()
            .map(|state| state.status.as_ref())
            .collect()
    }

    /// Every shard's word, if each has obeyed its last command.
    pub fn answers(&self) -> Option<Vec<&ShardStatus>> {
        let current = |(status, state): (&&ShardStatus, &State)| status.serial == state.serial;
        self.statuses()
            .filter(|statuses| statuses.iter().zip(&self.states).all(current))
    }

    /// True once for a shard that wants to exit.
    pub fn take_leaving(&mut self, shard: usize) -> bool {
        let State {
            status, released, ..
        } = &mut self.states[shard];
        status.as_ref().is_some_and(|status| status.leaving) && !std::mem::replace(released, true)
    }

    /// What the first shard says whose memory is full.
    pub fn full(&self) -> Option<String> {
        (0..self.count()).find_map(|shard| {
            Some(format!(
                "{}: {}",
                self.peers[shard],
                self.status(shard)?.full.as_ref()?
            ))
        })
    }

    pub fn is_any_leaving(&self) -> bool {
        (0..self.count()).any(|shard| self.status(shard).is_some_and(|status| status.leaving))
    }
}
