//! A seeded simulation of whole clusters. It runs the product's own `control`, `shard`, `plan`,
//! model and checkpoint code; only the network, the clock, the threads and the disk are simulated.
//!
//! `GRADWELL_SEED=17 cargo test --release --lib one_schedule -- --nocapture` replays a failure with
//! its log, and `GRADWELL_SCHEDULES=100000` makes the search longer.

mod arrivals;
mod faults;
mod network;
mod scenario;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use crate::distributed::ps::flaw::{Flaw, PLANTED};
use faults::Fault;
use scenario::{Fixture, Scenario};

const SCHEDULES: u64 = 2000;
/// The seeds that stand for [`Fault::KillWhileStopping`].
const STOPPING_SEEDS: Range<u64> = 1_000_000_000..1_000_000_300;
/// The seeds whose job follows files that arrive while it runs.
const FOLLOWING_SEEDS: Range<u64> = 2_000_000_000..3_000_000_000;

fn from_env(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().expect("a number"))
}

/// Returns how many faults hit the job before it ended.
fn run(fixture: &Fixture, seed: u64, with_faults: bool) -> Result<usize> {
    let fault = with_faults.then_some(match STOPPING_SEEDS.contains(&seed) {
        true => Fault::KillWhileStopping,
        false => Fault::Any,
    });
    let simulate = || Scenario::draw(seed, FOLLOWING_SEEDS.contains(&seed)).run(fixture, fault);
    catch_unwind(AssertUnwindSafe(simulate)).unwrap_or_else(|_| Err(anyhow!("it panicked")))
}

/// Returns the faults that hit, over all schedules.
fn search(seeds: Range<u64>, with_faults: bool) -> usize {
    let fixture = Fixture::new();
    let results: Vec<_> = (seeds.clone())
        .into_par_iter()
        .map(|seed| run(&fixture, seed, with_faults))
        .collect();
    let failures = seeds.zip(&results).filter_map(|(seed, result)| {
        Some(format!(
            "GRADWELL_SEED={seed}: {:#}",
            result.as_ref().err()?
        ))
    });
    let failures: Vec<_> = failures.collect();
    assert!(
        failures.is_empty(),
        "{} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(20)].join("\n")
    );
    results.into_iter().flatten().sum()
}

#[test]
fn every_cluster_keeps_the_promises_without_faults() {
    assert_eq!(search(0..200, false), 0);
}

#[test]
fn every_schedule_of_faults_keeps_the_promises() {
    let schedules = from_env("GRADWELL_SCHEDULES").unwrap_or(SCHEDULES);
    let hits = search(0..schedules, true);
    println!("{hits} faults hit {schedules} jobs");
    assert!(
        hits as u64 > 2 * schedules,
        "only {hits} faults hit a running job"
    );
}

#[test]
fn files_that_arrive_during_faults_count_once() {
    let (first, schedules) = (
        FOLLOWING_SEEDS.start,
        from_env("GRADWELL_SCHEDULES").unwrap_or(SCHEDULES) / 4,
    );
    assert_eq!(search(first..first + 50, false), 0);
    let hits = search(first..first + schedules, true);
    assert!(
        hits as u64 > 2 * schedules,
        "only {hits} faults hit a running job"
    );
}

#[test]
fn a_worker_killed_while_the_job_stops_costs_no_step() {
    let hits = search(STOPPING_SEEDS, true);
    assert!(hits > 50, "only {hits} kills hit a running job");
}

#[test]
fn one_schedule() {
    let seed = from_env("GRADWELL_SEED");
    if seed.is_some() {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .without_time()
            .with_target(false)
            .init();
    }
    run(&Fixture::new(), seed.unwrap_or(0), true).unwrap();
}

fn assert_found(flaw: Flaw) {
    let fixture = Fixture::new();
    PLANTED.set(Some(flaw));
    let found = (0..5 * SCHEDULES).find_map(|seed| Some((seed, run(&fixture, seed, true).err()?)));
    PLANTED.set(None);
    let (seed, error) = found.expect("the simulation did not notice the flaw");
    println!("{flaw:?}: seed {seed}: {error:#}");
    run(&fixture, seed, true).expect("the schedule passes without the flaw");
}

#[test]
fn it_goes_red_without_the_ledger_check() {
    assert_found(Flaw::NoLedgerCheck);
}

#[test]
fn it_goes_red_without_the_era_check() {
    assert_found(Flaw::NoEraCheck);
}

#[test]
fn it_goes_red_if_a_partly_saved_step_is_applied_whole() {
    assert_found(Flaw::NoPartialCheck);
}

#[test]
fn it_goes_red_without_the_delayed_commit() {
    assert_found(Flaw::EagerCommit);
}
