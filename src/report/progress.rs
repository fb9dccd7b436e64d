//! Progress for a person or a program: a bar on a terminal, else lines in the log.

use std::io::{self, IsTerminal};

use serde_json::Value;
use tracing::info;

use super::output::{self, Bar};
use crate::distributed::control::Progress;
use crate::job::Metric;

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
        output::bar(Some(Bar { step, steps, text }));
    } else if progress.is_logged {
        info!(
            step,
            steps, epoch, loss, examples_per_second, workers, "step {step} of {steps}, {text}"
        );
    }
}

pub(super) fn evaluated(step: u64, metrics: &Value) {
    let [loss, accuracy, auc, rmse] =
        ["loss", "accuracy", "auc", "rmse"].map(|name| metrics[name].as_f64());
    let (rows, loss) = (
        metrics["rows"].as_u64().unwrap_or(0),
        loss.unwrap_or(f64::NAN),
    );
    // A built-in model has many more, and they are in the summary.
    let is_shown = |name: &str| {
        ["loss", "accuracy", "auc", "rmse"].contains(&name) || !Metric(name.into()).is_known()
    };
    let numbers = Metric::all_in(metrics)
        .into_iter()
        .filter(|(name, _)| name.0 != "loss" && is_shown(&name.0));
    let text: String = numbers
        .map(|(name, value)| format!(", {} {value:.4}", name.0))
        .collect();
    info!(
        evaluated_step = step,
        rows, loss, accuracy, auc, rmse, "evaluated step {step}: {rows} rows, loss {loss:.4}{text}"
    );
}
