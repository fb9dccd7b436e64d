//! Asks each listed process whether it is there and shares our secret.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::Report;
use crate::cli::flags::ProcessFlags;
use crate::cluster::Cluster;
use crate::distributed::protocol::{LinkEvent, Service};
use crate::distributed::rpc::{Network, Secret, Tls};
use crate::runtime::block_on;

const PATIENCE: Duration = Duration::from_secs(3);

enum Answer {
    Yes,
    Denied(String),
    No(String),
}

pub fn check(cluster: &Cluster, flags: &ProcessFlags, report: &mut Report) {
    let listed = cluster
        .members
        .iter()
        .map(|(member, address)| (member.to_string(), address));
    let joined = cluster
        .join
        .iter()
        .map(|address| ("the job to join".to_owned(), address));
    let (names, addresses): (Vec<_>, Vec<_>) = listed.chain(joined).unzip();
    if names.is_empty() {
        return report
            .lines
            .push("cluster: none, so one process does everything".into());
    }
    let Some(mut answers) = report.note(ask(&addresses, flags)) else {
        return;
    };
    report
        .lines
        .push(format!("cluster: {} processes", names.len()));
    for (index, (name, address)) in names.iter().zip(addresses).enumerate() {
        let answer = match answers.remove(&index) {
            Some(Answer::Yes) => "answers".into(),
            Some(Answer::No(reason)) => format!("does not answer ({reason})"),
            None => format!("does not answer within {PATIENCE:?}"),
            Some(Answer::Denied(reason)) => {
                report.problems.push(format!(
                    "{name} at {address} refuses our secret or TLS: {reason}"
                ));
                "answers, but refuses our secret or TLS".into()
            }
        };
        report.lines.push(format!("  {name} at {address} {answer}"));
    }
}

fn ask(addresses: &[&String], flags: &ProcessFlags) -> Result<BTreeMap<usize, Answer>> {
    let secret = Secret::load(flags.token_file.as_deref())?;
    let tls = Tls::load(&flags.tls)?;
    let mut answers = BTreeMap::new();
    block_on(async {
        let (network, mut events) = Network::new(secret, flags.insecure);
        let network = network
            .with_tls(tls)
            .with_no_encryption(flags.no_encryption)
            .with_tcp_only(flags.tcp_only);
        for (index, address) in addresses.iter().enumerate() {
            network.dial(2 * index as u64, Service::Discover, address);
        }
        let deadline = tokio::time::Instant::now() + PATIENCE;
        while answers.len() < addresses.len()
            && let Ok(Some(event)) = tokio::time::timeout_at(deadline, events.recv()).await
        {
            let (link, answer) = match event {
                LinkEvent::Opened(link) => (link, Answer::Yes),
                LinkEvent::Denied(link, reason) => (link, Answer::Denied(reason)),
                LinkEvent::Closed(link, reason) => (link, Answer::No(reason)),
                _ => continue,
            };
            answers.entry(link as usize / 2).or_insert(answer);
        }
    })?;
    Ok(answers)
}
