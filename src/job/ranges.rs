//! The ranges of the keys in `train`, `checkpoint`, `log` and `timeouts`.

use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::{Job, Mode, OptimizerKind, TimeoutSpec};

// Together these keep batch numbers within 64 bits and times within a `Duration`.
const MAX_EPOCHS: u64 = 1_000_000;
const MAX_STEPS: u64 = 1_000_000_000_000;
const MAX_BATCH_SIZE: u32 = 1 << 20;
const MAX_BATCHES_PER_STEP: u32 = 4096;
const MAX_LOCAL_STEPS: u32 = 1024;
const MAX_DELAY_MS: u64 = 3_600_000;
const MAX_KEPT: usize = 100_000;
const MAX_SECS: f64 = 1e9;
/// Heartbeats cannot be told from scheduling noise below this.
const MIN_TIMEOUT_SECS: f64 = 0.05;

fn within<T: PartialOrd + Display>(
    key: &str,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Result<()> {
    if let Some(value) = value.into() {
        let (low, high) = (range.start(), range.end());
        ensure!(
            range.contains(&value),
            "{key} is {value}; use {low} to {high}"
        );
    }
    Ok(())
}

pub(super) fn validate(job: &Job) -> Result<()> {
    let Job {
        train,
        checkpoint,
        log,
        ..
    } = job;
    within("train.epochs", train.epochs, 1..=MAX_EPOCHS)?;
    within("train.refit_epochs", train.refit_epochs, 1..=MAX_EPOCHS)?;
    within(
        "train.max_steps",
        train.max_steps,
        u64::from(job.warm_start.is_none())..=MAX_STEPS,
    )?;
    within("train.batch_size", train.batch_size, 1..=MAX_BATCH_SIZE)?;
    within(
        "train.batches_per_step",
        train.batches_per_step,
        1..=MAX_BATCHES_PER_STEP,
    )?;
    within("train.step_delay_ms", train.step_delay_ms, 0..=MAX_DELAY_MS)?;
    within(
        "checkpoint.every_secs",
        checkpoint.every_secs,
        0.001..=MAX_SECS,
    )?;
    within(
        "checkpoint.every_steps",
        checkpoint.every_steps,
        1..=MAX_STEPS,
    )?;
    within("checkpoint.keep", checkpoint.keep, 1..=MAX_KEPT)?;
    within("log.every_secs", log.every_secs, 0.0..=MAX_SECS)?;
    within(
        "log.watch_every_steps",
        log.watch_every_steps,
        1..=MAX_STEPS,
    )?;
    within("train.local_steps", train.local_steps, 1..=MAX_LOCAL_STEPS)?;
    within("train.max_staleness", train.max_staleness, 0..=MAX_STEPS)?;
    job.validate_window()?;
    validate_mode(job)?;
    validate_timeouts(&job.timeouts)
}

fn validate_mode(
    Job {
        train, optimizer, ..
    }: &Job,
) -> Result<()> {
    let mode = train.mode.or(train.implied_mode().map(|(mode, _)| mode));
    let lanes = train
        .batches_per_step
        .unwrap_or(train.lane_rates.len() as u32);
    ensure!(
        mode != Some(Mode::Async) || (lanes <= 1 && train.lane_rates.is_empty()),
        "async training has no lanes; remove train.batches_per_step and train.lane_rates, or use \
         train.mode sync without train.max_staleness"
    );
    ensure!(
        mode != Some(Mode::Sync) || train.max_staleness.is_none(),
        "train.max_staleness is set, but sync training is never stale; remove it, or use train.mode async"
    );
    ensure!(
        train.overlap != Some(true) || (mode != Some(Mode::Sync) && train.max_staleness.is_none()),
        "train.overlap makes weights staler, so it needs train.mode async without train.max_staleness; remove it"
    );
    if train.lane_rates.is_empty() {
        return Ok(());
    }
    ensure!(
        train.lane_rates.len() == lanes as usize,
        "train.lane_rates has {} rates but train.batches_per_step is {lanes}; give one for each lane",
        train.lane_rates.len()
    );
    train
        .lane_rates
        .iter()
        .try_for_each(|&rate| within("a rate in train.lane_rates", rate, 0.0..=1e6))?;
    let is_sgd = |kind| kind == OptimizerKind::Sgd;
    ensure!(
        optimizer.kind.is_some_and(is_sgd)
            && optimizer
                .groups
                .iter()
                .all(|group| group.kind.is_none_or(is_sgd)),
        "train.lane_rates scales gradients, which only SGD takes as a rate; use optimizer.type sgd"
    );
    Ok(())
}

pub(super) fn validate_timeouts(timeouts: &TimeoutSpec) -> Result<()> {
    let range = || MIN_TIMEOUT_SECS..=MAX_SECS;
    within("timeouts.silence_secs", timeouts.silence_secs, range())?;
    within("timeouts.peer_secs", timeouts.peer_secs, range())?;
    within("timeouts.stall_secs", timeouts.stall_secs, range())?;
    within("timeouts.read_secs", timeouts.read_secs, range())
}
