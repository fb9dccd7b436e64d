//! Deals this machine's GPUs to the processes that compute.

use std::collections::BTreeMap;

use crate::cluster::{Identity, Role};

pub const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// As CUDA names them.
pub fn visible() -> Vec<String> {
    if let Ok(list) = std::env::var(VARIABLE) {
        // CUDA sees none from the first entry that is no GPU, such as -1.
        let names = list.split(',').map(str::trim);
        return names
            .take_while(|name| !name.is_empty() && !name.starts_with('-'))
            .map(String::from)
            .collect();
    }
    // A container has only its own GPUs' files, and numbers them from 0.
    let files = glob::glob("/dev/nvidia[0-9]*").into_iter().flatten();
    (0..files.count())
        .map(|number| number.to_string())
        .collect()
}

/// One each, in turn. An evaluator comes last, since it is often idle.
pub fn deal(
    members: impl Iterator<Item = Identity>,
    gpus: &[String],
) -> BTreeMap<Identity, String> {
    let mut members =
        Vec::from_iter(members.filter(|it| !matches!(it.role, Role::Ps | Role::Coordinator)));
    members.sort_by_key(|member| member.role == Role::Evaluator);
    members
        .into_iter()
        .zip(gpus.iter().cloned().cycle())
        .collect()
}
