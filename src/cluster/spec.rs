//! A cluster as one source wrote it, before flags override it and before it is checked.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use super::Role;

/// Addresses by task index.
pub(super) type Hosts = BTreeMap<u32, String>;

#[derive(Default)]
pub(super) struct Spec {
    /// Holds no job without hosts.
    pub jobs: BTreeMap<Role, Hosts>,
    pub role: Option<String>,
    pub index: Option<String>,
    /// `"worker": {}`, by which Kubeflow marks a dynamic cluster for all but its workers.
    pub dynamic: bool,
}

impl Spec {
    /// Reads `TF_CONFIG`'s form.
    pub fn from_config(text: &str) -> Result<Self> {
        Self::from_object(&parse_object(text)?)
    }

    /// Reads `TF_CONFIG`'s form or a bare map of jobs.
    pub fn from_file(text: &str) -> Result<Self> {
        let object = parse_object(text)?;
        let spec = if cluster_of(&object).is_some() {
            Self::from_object(&object)?
        } else {
            Self::from_jobs(&object)?
        };
        ensure!(!spec.jobs.is_empty(), "it lists no hosts; {EXAMPLE}");
        Ok(spec)
    }

    pub fn set_job(&mut self, role: Role, hosts: Hosts) {
        if hosts.is_empty() {
            self.jobs.remove(&role);
        } else {
            self.jobs.insert(role, hosts);
        }
    }

    fn from_object(object: &Map<String, Value>) -> Result<Self> {
        let mut spec = match cluster_of(object) {
            None => Self::default(),
            Some(Value::Object(jobs)) => Self::from_jobs(jobs)?,
            Some(other) => bail!("cluster is {other}, not a map of jobs; {EXAMPLE}"),
        };
        match object.get("task") {
            None | Some(Value::Null) => {}
            Some(Value::Object(task)) => {
                spec.role = task.get("type").and_then(as_written);
                spec.index = task.get("index").and_then(as_written);
            }
            Some(other) => bail!("task is {other}, not a type and an index; {EXAMPLE}"),
        }
        Ok(spec)
    }

    fn from_jobs(jobs: &Map<String, Value>) -> Result<Self> {
        let mut spec = Self::default();
        let mut names = BTreeMap::new();
        for (name, value) in jobs {
            let hosts = parse_hosts(value).with_context(|| format!("cluster.{name}"))?;
            if hosts.is_empty() {
                spec.dynamic |= name.eq_ignore_ascii_case("worker") && value.is_object();
                continue;
            }
            let role = parse_role(name)?;
            if let Some(other) = names.insert(role, name) {
                let role = role.name();
                bail!("cluster has \"{other}\" and \"{name}\", which both mean {role}; keep one");
            }
            spec.set_job(role, hosts);
        }
        Ok(spec)
    }
}

const EXAMPLE: &str = r#"write it like {"cluster": {"ps": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "worker", "index": 0}}"#;

fn parse_object(text: &str) -> Result<Map<String, Value>> {
    match serde_json::from_str(text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(other) => bail!("{other} is not a JSON object; {EXAMPLE}"),
        Err(error) if text.contains('\'') => {
            bail!("not valid JSON ({error}); JSON needs double quotes, as json.dumps writes them")
        }
        Err(error) => bail!("not valid JSON ({error}); {EXAMPLE}"),
    }
}

fn cluster_of(object: &Map<String, Value>) -> Option<&Value> {
    ["cluster", "sparseCluster"]
        .into_iter()
        .find_map(|key| object.get(key).filter(|value| !value.is_null()))
}

/// Templates quote numbers, so `1` and `"1"` are the same.
fn as_written(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

fn parse_hosts(job: &Value) -> Result<Hosts> {
    let address = |value: &Value| match value {
        Value::String(address) => Ok(address.clone()),
        other => Err(anyhow!("{other} is not a \"host:port\" string")),
    };
    match job {
        Value::Null => Ok(Hosts::new()),
        Value::Array(list) => (0..)
            .zip(list)
            .map(|(index, value)| Ok((index, address(value)?)))
            .collect(),
        Value::Object(map) => map
            .iter()
            .map(|(index, value)| Ok((parse_index(index)?, address(value)?)))
            .collect(),
        other => bail!("{other} is not a list; write it like [\"host:2222\"]"),
    }
}

pub(super) fn parse_index(written: &str) -> Result<u32> {
    let index = written.trim().parse();
    index.map_err(|_| anyhow!("the task index is \"{written}\"; use a whole number from 0"))
}

pub(super) fn parse_role(name: &str) -> Result<Role> {
    Ok(match name.trim().to_ascii_lowercase().as_str() {
        "chief" | "master" | "workerpool0" => Role::Chief,
        "worker" | "workerpool1" => Role::Worker,
        "ps" | "workerpool2" => Role::Ps,
        "evaluator" | "workerpool3" => Role::Evaluator,
        "coordinator" => Role::Coordinator,
        _ => bail!("there is no job \"{name}\"; use ps, worker, chief, coordinator or evaluator"),
    })
}
