//! What any engine's model has: its description, the weights and table rows that a batch reads,
//! and the heads, which make losses, metrics and predictions of its outputs.

mod description;
mod head;
mod lookup;
mod metrics;
mod migration;
mod outputs;
mod prediction;
mod python;
mod record;
mod weights;

use crate::job::suggest;
pub use description::{
    DEFAULT_TABLE_INIT, ModelDescription, TableDescription, VariableDescription, WeightKind,
};
pub use head::{Head, head_specs, outputs_for, sigmoid};
pub use lookup::Lookup;
#[cfg(test)]
pub use metrics::LogitHistogram;
pub use metrics::{MetricAccumulator, Metrics};
pub use outputs::{Outputs, TrainOutput, Watched, output_name};
pub use prediction::{Cell, Column, write_json_row};
pub use python::{PythonDescription, Sample, TorchType, TorchVariable};
pub use record::Record;
pub use weights::{Gradients, Weights};

/// Says that `name` is not `role`, and what is.
pub fn unknown_name<'a>(name: &str, role: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    format!("{name:?}, which is not {role}; {}", suggest(name, &known))
}

/// Names the first `most`, and counts the rest.
pub fn name_list(names: &[&str], most: usize) -> String {
    let shown = names[..names.len().min(most)].join(", ");
    match names.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
