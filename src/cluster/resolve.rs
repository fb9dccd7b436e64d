//! Chooses a source, lays the flags over it and checks the result.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail, ensure};

use super::address::normalise;
use super::spec::{Hosts, Spec, parse_index, parse_role};
use super::{Cluster, ClusterArgs, Env, Identity, Role, slurm, variable};

/// What `--job_name` alone means: the two-terminal example.
const DEFAULT_HOSTS: [(Role, &str); 2] = [
    (Role::Ps, "localhost:2222"),
    (Role::Worker, "localhost:2223"),
];

/// Joining workers draw their index from above this, where no listed worker is.
const LAST_LISTED_INDEX: u32 = 1_000_000;
const JOINING_INDEXES: u32 = 998_000_000;

pub fn resolve(args: &ClusterArgs, env: Env) -> Result<Cluster> {
    if let Some(address) = &args.join {
        return joining(args, address);
    }
    let mut spec = read_source(args, env)?;
    apply_flags(&mut spec, args);
    if spec.jobs.is_empty() {
        if args.job_name.is_none() || spec.dynamic {
            return without_cluster(&spec);
        }
        for (role, address) in DEFAULT_HOSTS {
            spec.set_job(role, Hosts::from([(0, address.to_owned())]));
        }
    }
    let me = own_identity(&spec, args)?;
    if spec.dynamic && me.role == Role::Ps {
        adopt_only_ps(&mut spec, me.index);
    }
    let members = check_members(&spec)?;
    check_listed(&spec, me)?;
    Ok(Cluster {
        me,
        address: members.get(&me).cloned(),
        members,
        join: None,
    })
}

fn joining(args: &ClusterArgs, address: &str) -> Result<Cluster> {
    if let Some(name) = &args.job_name {
        ensure!(
            parse_role(name)? == Role::Worker,
            "only a worker can --join, but --job_name is {name}; leave it out"
        );
    }
    let index = match &args.task_index {
        Some(index) => parse_index(index)?,
        None => {
            let random = getrandom::u32().ok().context("no source of randomness")?;
            LAST_LISTED_INDEX + 1 + random % JOINING_INDEXES
        }
    };
    Ok(Cluster {
        me: Identity {
            role: Role::Worker,
            index,
        },
        join: Some(normalise(address).context("--join")?),
        ..Cluster::local()
    })
}

fn read_source(args: &ClusterArgs, env: Env) -> Result<Spec> {
    if let Some(jobs) = &args.slurm_jobs {
        return slurm::read(jobs, env).with_context(|| format!("--slurm_jobs {jobs}"));
    }
    let Some(path) = &args.cluster else {
        return read_environment(env);
    };
    let mut spec = fs::read_to_string(path)
        .map_err(anyhow::Error::from)
        .and_then(|text| Spec::from_file(&text))
        .with_context(|| format!("--cluster {}", path.display()))?;
    if spec.role.is_none() {
        let inherited = read_environment(env)?;
        (spec.role, spec.index) = (inherited.role, inherited.index);
    }
    Ok(spec)
}

fn read_environment(env: Env) -> Result<Spec> {
    for name in ["TF_CONFIG", "CLUSTER_SPEC"] {
        if let Some(text) = variable(env, name) {
            return Spec::from_config(&text).context(name);
        }
    }
    Ok(Spec::default())
}

fn apply_flags(spec: &mut Spec, args: &ClusterArgs) {
    let lists = [
        (Role::Ps, &args.ps_hosts),
        (Role::Worker, &args.worker_hosts),
        (Role::Chief, &args.chief_hosts),
        (Role::Coordinator, &args.coordinator_hosts),
        (Role::Evaluator, &args.evaluator_hosts),
    ];
    for (role, list) in lists {
        let Some(list) = list else { continue };
        let hosts = list.split(',').map(str::trim).filter(|h| !h.is_empty());
        spec.set_job(role, (0..).zip(hosts.map(str::to_owned)).collect());
        spec.dynamic &= !matches!(role, Role::Ps | Role::Worker);
    }
    spec.role = args.job_name.clone().or(spec.role.take());
    spec.index = args.task_index.clone().or(spec.index.take());
}

/// A task that could only be one of several must not quietly train alone.
fn without_cluster(spec: &Spec) -> Result<Cluster> {
    let role = spec.role.as_deref().map_or(Ok(Role::Worker), parse_role)?;
    let index = spec.index.as_deref().map_or(Ok(0), parse_index)?;
    let name = role.name();
    ensure!(
        !spec.dynamic || role == Role::Worker,
        "Kubeflow's enableDynamicWorker gives a {name} no address; use only PS and Worker replicas"
    );
    ensure!(
        index == 0 && matches!(role, Role::Worker | Role::Chief),
        "this task is {name} with index {index}, but there is no cluster; \
         give one with TF_CONFIG, --cluster FILE or --ps_hosts and --worker_hosts"
    );
    Ok(Cluster::local())
}

fn own_identity(spec: &Spec, args: &ClusterArgs) -> Result<Identity> {
    let Some(name) = &spec.role else {
        bail!(
            "there is a cluster, but no task says which of its processes this is; \
             add --job_name and --task_index, or a \"task\" to TF_CONFIG"
        );
    };
    let role = parse_role(name)?;
    let listed = spec.jobs.get(&role).map_or(0, Hosts::len);
    let index = match &spec.index {
        Some(index) => parse_index(index)?,
        None if args.job_name.is_some() || listed <= 1 => 0,
        None => bail!(
            "the task has no index, and cluster.{name} lists {listed} hosts; \
             add task.index or --task_index"
        ),
    };
    Ok(Identity { role, index })
}

/// Kubeflow gives a dynamic ps a list of one entry, its own, whatever its index.
fn adopt_only_ps(spec: &mut Spec, index: u32) {
    if let Some(hosts) = spec.jobs.get_mut(&Role::Ps)
        && hosts.len() == 1
        && let Some(address) = hosts.remove(&0)
    {
        hosts.insert(index, address);
    }
}

fn check_members(spec: &Spec) -> Result<BTreeMap<Identity, String>> {
    let mut owners = BTreeMap::new();
    for (&role, hosts) in &spec.jobs {
        let (name, count) = (role.name(), hosts.len());
        ensure!(
            count == 1 || !matches!(role, Role::Chief | Role::Coordinator),
            "cluster.{name} lists {count} hosts, but there can be only one {name}; \
             make the others workers"
        );
        for (&index, written) in hosts {
            let member = Identity { role, index };
            let address = normalise(written).with_context(|| member.to_string())?;
            if let Some(other) = owners.insert(address.clone(), member) {
                bail!(
                    "duplicate address {address}, listed for {other} and {member}; \
                     give each process its own host or port"
                );
            }
        }
    }
    let by_member = owners.into_iter().map(|(address, owner)| (owner, address));
    Ok(by_member.collect())
}

fn check_listed(spec: &Spec, me: Identity) -> Result<()> {
    let name = me.role.name();
    let Some(hosts) = spec.jobs.get(&me.role) else {
        let jobs: Vec<_> = spec.jobs.keys().map(|role| role.name()).collect();
        ensure!(
            me.role == Role::Evaluator,
            "this task is {me}, but the cluster has no {name} (it has {}); \
             list the {name}'s address or change the job name",
            jobs.join(", ")
        );
        return Ok(());
    };
    if hosts.contains_key(&me.index) {
        return Ok(());
    }
    let count = hosts.len();
    let choices = if count > 1 && hosts.keys().copied().eq((0..).take(count)) {
        format!("0 to {}", count - 1)
    } else {
        let indexes: Vec<_> = hosts.keys().map(u32::to_string).collect();
        indexes.join(" or ")
    };
    let noun = if count == 1 { "host" } else { "hosts" };
    bail!(
        "the task index is {} but cluster.{name} lists {count} {noun}; use {choices} or add a host",
        me.index
    )
}
