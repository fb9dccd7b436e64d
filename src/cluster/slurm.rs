//! Assigns the tasks of a Slurm step to jobs.

use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::spec::{Spec, parse_role};
use super::{Env, Role, variable};

/// Bounds what a hostlist or a repeat count may expand to.
const MAX_TASKS: usize = 100_000;
/// Above most services and below Linux's ports for outgoing connections.
const PORTS: Range<usize> = 12_000..32_000;
/// Steps get ports in blocks of this many, so that steps of different sizes line up.
const PORT_BLOCK: usize = 16;
/// Keeps the first steps of neighbouring jobs in different blocks.
const BLOCKS_PER_JOB: usize = 37;

pub(super) fn read(jobs: &str, env: Env) -> Result<Spec> {
    let jobs = parse_jobs(jobs)?;
    let required = |name: &str| {
        variable(env, name).with_context(|| format!("{name} is not set; start gradwell with srun"))
    };
    let optional = |name: &str| {
        let parsed = variable(env, name).map(|value| number(&value).context(name.to_owned()));
        parsed.transpose()
    };
    let nodes =
        expand_hostlist(&required("SLURM_STEP_NODELIST")?).context("SLURM_STEP_NODELIST")?;
    let per_node = expand_counts(&required("SLURM_STEP_TASKS_PER_NODE")?)
        .context("SLURM_STEP_TASKS_PER_NODE")?;
    ensure!(
        nodes.len() == per_node.len(),
        "SLURM_STEP_NODELIST has {} nodes but SLURM_STEP_TASKS_PER_NODE has {}",
        nodes.len(),
        per_node.len()
    );
    let wanted: usize = jobs.iter().map(|(_, count)| count).sum();
    let started: usize = per_node.iter().sum();
    ensure!(
        wanted == started && started <= MAX_TASKS,
        "it adds up to {wanted} tasks but the step has {started}; change it or srun's --ntasks"
    );
    let rank = number(&required("SLURM_PROCID")?).context("SLURM_PROCID")?;
    ensure!(
        rank < started,
        "SLURM_PROCID is {rank} but the step has {started} tasks"
    );
    let most_per_node = per_node.iter().copied().max().unwrap_or(1);
    let ports = match variable(env, "SLURM_STEP_RESV_PORTS") {
        Some(reserved) => reserved_ports(&reserved, most_per_node)?,
        None => {
            let (job, step) = (optional("SLURM_JOB_ID")?, optional("SLURM_STEP_ID")?);
            let first = first_port(job.unwrap_or(0), step.unwrap_or(0), most_per_node)?;
            (first..first + most_per_node).collect()
        }
    };

    let places = (per_node.iter().enumerate())
        .flat_map(|(node, &tasks)| ports[..tasks].iter().map(move |port| (node, port)));
    let members =
        (jobs.iter()).flat_map(|&(role, count)| (0..).take(count).map(move |i| (role, i)));
    let mut spec = Spec::default();
    for (task, ((node, port), (role, index))) in places.zip(members).enumerate() {
        let hosts = spec.jobs.entry(role).or_default();
        hosts.insert(index, format!("{}:{port}", nodes[node]));
        if task == rank {
            ensure!(
                optional("SLURM_NODEID")?.is_none_or(|actual| actual == node),
                "task {rank} should run on {} but does not; add --distribution=block to srun",
                nodes[node]
            );
            spec.role = Some(role.name().to_owned());
            spec.index = Some(index.to_string());
        }
    }
    Ok(spec)
}

/// What the step asked for, else an equal share of its CPUs on this node. `None` outside a step.
pub(super) fn cpus_of_task(env: Env) -> Option<usize> {
    let value = |name| number(&variable(env, name)?).ok();
    let per_node = expand_counts(&variable(env, "SLURM_STEP_TASKS_PER_NODE")?).ok()?;
    value("SLURM_CPUS_PER_TASK").or_else(|| {
        value("SLURM_CPUS_ON_NODE")?.checked_div(*per_node.get(value("SLURM_NODEID")?)?)
    })
}

/// From `srun --resv-ports`.
fn reserved_ports(ranges: &str, needed: usize) -> Result<Vec<usize>> {
    let ports = expand_ranges(ranges, MAX_TASKS).context("SLURM_STEP_RESV_PORTS")?;
    ensure!(
        ports.len() >= needed,
        "the step has {} reserved ports but {needed} tasks on one node; raise --resv-ports",
        ports.len()
    );
    ports.iter().map(|port| number(port)).collect()
}

/// Every task computes the same port, and steps that share a node rarely do.
fn first_port(job: usize, step: usize, most_per_node: usize) -> Result<usize> {
    let width = most_per_node.next_multiple_of(PORT_BLOCK);
    let blocks = PORTS.len() / width;
    ensure!(
        blocks > 0,
        "there are not enough ports for {most_per_node} tasks on one node"
    );
    let block = (job % blocks * BLOCKS_PER_JOB + step % blocks) % blocks;
    Ok(PORTS.start + block * width)
}

fn number(text: &str) -> Result<usize> {
    let parsed = text.trim().parse::<u32>();
    Ok(parsed.map_err(|_| anyhow!("\"{text}\" is not a whole number"))? as usize)
}

fn parse_jobs(text: &str) -> Result<Vec<(Role, usize)>> {
    let mut jobs: Vec<(Role, usize)> = Vec::new();
    for item in text.split(',').filter(|item| !item.trim().is_empty()) {
        let Some((name, count)) = item.split_once('=') else {
            bail!("\"{item}\" has no count; write it like ps=1,worker=3");
        };
        let role = parse_role(name)?;
        ensure!(
            jobs.iter().all(|(seen, _)| *seen != role),
            "{} is named twice; keep one",
            role.name()
        );
        jobs.push((role, number(count)?));
    }
    Ok(jobs)
}

/// `2(x3),1` is 2, 2, 2, 1.
fn expand_counts(text: &str) -> Result<Vec<usize>> {
    let mut counts = Vec::new();
    for item in text.trim().split(',') {
        let repeated = item.strip_suffix(')').and_then(|i| i.split_once("(x"));
        let (count, times) = repeated.unwrap_or((item, "1"));
        let total = counts.len() + number(times)?;
        ensure!(total <= MAX_TASKS, "it has over {MAX_TASKS} nodes");
        counts.resize(total, number(count)?);
    }
    Ok(counts)
}

/// `n[1-2,7],m5` is n1, n2, n7, m5.
fn expand_hostlist(text: &str) -> Result<Vec<String>> {
    let mut in_brackets = false;
    let patterns = text.trim().split(|c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern).with_context(|| format!("\"{pattern}\""))?);
        ensure!(hosts.len() <= MAX_TASKS, "it has over {MAX_TASKS} nodes");
    }
    Ok(hosts)
}

/// Several brackets multiply, the leftmost slowest.
fn expand_pattern(pattern: &str) -> Result<Vec<String>> {
    let mut hosts = vec![String::new()];
    let mut rest = pattern;
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').context("a bracket is not closed")?;
        let numbers = expand_ranges(ranges, MAX_TASKS / hosts.len())?;
        hosts = (hosts.iter())
            .flat_map(|host| numbers.iter().map(move |n| format!("{host}{text}{n}")))
            .collect();
        rest = after;
    }
    Ok(hosts.into_iter().map(|host| host + rest).collect())
}

/// Leading zeros fix the width: `098-100` is 098, 099, 100.
fn expand_ranges(ranges: &str, limit: usize) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let (width, low, high) = (low.len(), number(low)?, number(high)?);
        ensure!(low <= high, "the range {range} runs backwards");
        ensure!(
            numbers.len() + (high - low) < limit,
            "it has over {MAX_TASKS} nodes"
        );
        numbers.extend((low..=high).map(|n| format!("{n:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostlists_expand_in_written_order() {
        for (list, hosts) in [
            ("n[1-3,7],m5", "n1 n2 n3 n7 m5"),
            ("g[098-100]", "g098 g099 g100"),
            ("n[9-10]", "n9 n10"),
            ("r[1-2]b[1-2]", "r1b1 r1b2 r2b1 r2b2"),
            ("n[1-2]-ib", "n1-ib n2-ib"),
        ] {
            assert_eq!(expand_hostlist(list).unwrap().join(" "), hosts);
        }
        assert_eq!(expand_counts("2(x3),1").unwrap(), [2, 2, 2, 1]);
    }

    #[test]
    fn malformed_and_endless_lists_are_errors() {
        for list in ["n[1-", "n[]", "n[3-1]", "n[0-999999]", "a[0-999]b[0-999]"] {
            assert!(expand_hostlist(list).is_err(), "{list}");
        }
        for counts in ["", "2(x)", "1(x4000000000)"] {
            assert!(expand_counts(counts).is_err(), "{counts}");
        }
    }

    fn step(extra: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> {
        let usual = [
            ("SLURM_STEP_NODELIST", "n[1-2]"),
            ("SLURM_STEP_TASKS_PER_NODE", "1,3"),
            ("SLURM_PROCID", "2"),
            ("SLURM_NODEID", "1"),
            ("SLURM_CPUS_ON_NODE", "12"),
        ];
        move |name| {
            let found = extra.iter().chain(&usual).find(|(key, _)| *key == name);
            found.map(|(_, value)| value.to_string())
        }
    }

    #[test]
    fn a_task_takes_its_own_cpus_or_an_equal_share() {
        assert_eq!(cpus_of_task(&step(&[])), Some(4));
        assert_eq!(
            cpus_of_task(&step(&[("SLURM_CPUS_PER_TASK", "2")])),
            Some(2)
        );
        assert_eq!(cpus_of_task(&|_| None), None);
    }

    #[test]
    fn reserved_ports_are_used_if_there_are_enough() {
        let with = |ports| read("ps=1,worker=3", &step(&[("SLURM_STEP_RESV_PORTS", ports)]));
        let workers = with("7000-7001,7005").unwrap().jobs[&Role::Worker].clone();
        assert!(workers.values().eq(["n2:7000", "n2:7001", "n2:7005"]));
        assert!(with("7000-7001").is_err());
    }

    #[test]
    fn neighbouring_jobs_and_steps_share_no_port() {
        let mut seen = std::collections::BTreeSet::new();
        for job in 48_200..48_230 {
            for step in 0..10 {
                let first = first_port(job, step, 16).unwrap();
                assert!((first..first + 16).all(|p| PORTS.contains(&p) && seen.insert(p)));
            }
        }
    }
}
