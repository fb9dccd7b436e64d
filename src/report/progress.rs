//! Progress for a person or a program: a bar on a terminal, else lines in the log.

use std::io::{self, IsTerminal};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tracing::info;

use crate::control::Progress;
use crate::model::Metrics;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Hides the bar while `write` uses the terminal.
pub fn suspend<R>(write: impl FnOnce() -> R) -> R {
    let bar = BAR.lock().clone();
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub(super) fn show(progress: &Progress, json_logs: bool) {
    let &Progress {
        step,
        steps,
        epoch,
        loss,
        examples_per_second,
        workers,
        ..
    } = progress;
    let loss_text = loss.map_or(String::new(), |loss| format!("loss {loss:.4}, "));
    let text = format!(
        "epoch {epoch}, {loss_text}{examples_per_second:.0} examples/s, workers: {workers}"
    );
    if !json_logs && io::stderr().is_terminal() {
        let mut bar = BAR.lock();
        let bar = bar.get_or_insert_with(new_bar);
        bar.set_length(steps);
        bar.set_position(step);
        bar.set_message(text);
    } else if progress.is_logged {
        info!(
            step,
            steps, epoch, loss, examples_per_second, workers, "step {step} of {steps}, {text}"
        );
    }
}

pub(super) fn evaluated(step: u64, metrics: &Metrics) {
    let &Metrics {
        rows,
        loss,
        accuracy,
        auc,
        rmse,
        ..
    } = metrics;
    let named = [
        ("loss", Some(loss)),
        ("accuracy", accuracy),
        ("auc", auc),
        ("rmse", rmse),
    ];
    let text: String = named
        .iter()
        .filter_map(|(name, value)| Some(format!(", {name} {:.4}", (*value)?)))
        .collect();
    info!(
        evaluated_step = step,
        rows, loss, accuracy, auc, rmse, "evaluated step {step}: {rows} rows{text}"
    );
}

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len}, {eta} left, {wide_msg}");
    ProgressBar::no_length().with_style(style.expect("the template is valid"))
}

pub(super) fn clear() {
    if let Some(bar) = BAR.lock().take() {
        bar.finish_and_clear();
    }
}
