//! `gradwell whoami`: the role that this process would take.

use anyhow::Result;
use serde_json::{Value, json};

use super::stdout::print_lines;
use crate::cluster::{self, ClusterArgs, Env};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let answer = describe(args, &cluster::process_env)?;
    print_lines([answer.to_string()])
}

fn describe(args: &Args, env: Env) -> Result<Value> {
    let cluster = cluster::resolve(&args.cluster, env)?;
    Ok(json!({
        "job": cluster.me.role,
        "index": cluster.me.index,
        "is_chief": cluster.is_chief(),
        "counts": cluster.counts(),
        "address": cluster.address,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{Command, parse};

    #[test]
    #[ignore = "reads ../shared"]
    fn every_launcher_case_resolves_as_expected() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read(root.join("../shared/reference/cluster_cases.json")).unwrap();
        let cases: Vec<Value> = serde_json::from_slice(&text).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let flags = case["args"].as_array().unwrap().iter();
            let flags = flags.map(|flag| flag.as_str().unwrap());
            let line = parse(["gradwell", "whoami"].into_iter().chain(flags)).unwrap();
            let Some(Command::Whoami(args)) = line.command else {
                panic!("not parsed as whoami");
            };
            let env = |name: &str| case["env"][name].as_str().map(str::to_owned);
            let (name, outcome) = (&case["name"], describe(&args, &env));
            if let Some(word) = case["expect_error"].as_str() {
                let message = format!("{:#}", outcome.unwrap_err()).to_lowercase();
                assert!(message.contains(&word.to_lowercase()), "{name}: {message}");
            } else {
                let answer = outcome.unwrap();
                for key in ["job", "index", "is_chief", "counts"] {
                    assert_eq!(answer[key], case["expect"][key], "{name}: {key}");
                }
            }
        }
    }
}
