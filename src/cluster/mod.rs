//! From `TF_CONFIG`, flags and schedulers to one identity.

mod address;
mod args;
mod identity;
#[cfg(test)]
mod properties;
mod resolve;
mod resources;
mod slurm;
mod spec;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

pub use address::split_address;
pub use args::ClusterArgs;
pub use identity::{Identity, Role};
pub use resolve::resolve;
pub use resources::{available_bytes, cores, mappable_bytes, memory_bytes, ulimit};

/// Looks up an environment variable. Tests pass their own.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

const FIRST_WORKER: Identity = Identity {
    role: Role::Worker,
    index: 0,
};

/// What one process was told about its cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub me: Identity,
    /// This process's own `host:port`, if it is listed.
    pub address: Option<String>,
    /// Kubeflow's dynamic clusters list only some: a ps sees itself, a worker itself and the ps.
    pub members: BTreeMap<Identity, String>,
    /// The running process to ask for the cluster, with `--join`.
    pub join: Option<String>,
}

impl Cluster {
    /// One worker with its shard in memory.
    pub fn local() -> Self {
        Self {
            me: FIRST_WORKER,
            address: None,
            members: BTreeMap::new(),
            join: None,
        }
    }

    pub fn is_local(&self) -> bool {
        self.members.is_empty() && self.join.is_none()
    }

    /// Who leads at the start: the coordinator, else the chief, else worker 0.
    pub fn leader(&self) -> Identity {
        self.with_role(Role::Coordinator)
            .chain(self.with_role(Role::Chief))
            .next()
            .map_or(FIRST_WORKER, |(identity, _)| identity)
    }

    pub fn is_chief(&self) -> bool {
        self.join.is_none() && self.me == self.leader()
    }

    /// The hosts of the shards, in order: the ps, else the workers, else the chief.
    pub fn shards(&self) -> Vec<(Identity, String)> {
        [Role::Ps, Role::Worker, Role::Chief]
            .into_iter()
            .map(|role| self.with_role(role).collect::<Vec<_>>())
            .find(|hosts| !hosts.is_empty())
            .unwrap_or_default()
    }

    /// How many addresses this process was given for each job.
    pub fn counts(&self) -> BTreeMap<Role, usize> {
        if self.is_local() {
            return BTreeMap::from([(Role::Worker, 1)]);
        }
        let mut counts = BTreeMap::new();
        for member in self.members.keys() {
            *counts.entry(member.role).or_default() += 1;
        }
        counts
    }

    /// Moves a cluster whose members all name one host to loopback, where the user's own secret serves.
    pub fn stay_on_loopback_if_on_one_host(&mut self) {
        let places = self.members.values().filter_map(|a| split_address(a).ok());
        if places.map(|(host, _)| host).collect::<BTreeSet<_>>().len() > 1 {
            return;
        }
        for address in self.members.values_mut().chain(&mut self.address) {
            if let Ok((_, port)) = split_address(address) {
                *address = format!("127.0.0.1:{port}");
            }
        }
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = (Identity, String)> {
        self.members
            .iter()
            .filter(move |(identity, _)| identity.role == role)
            .map(|(identity, address)| (*identity, address.clone()))
    }
}

/// An empty variable counts as unset.
fn variable(env: Env, name: &str) -> Option<String> {
    env(name).filter(|value| !value.trim().is_empty())
}

/// The real environment. Bytes that are not UTF-8 stay visible, so they are reported.
pub fn process_env(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}
