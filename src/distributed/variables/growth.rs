//! How tables grow: which ids get and keep a row, and within how much memory.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Layout, Table};
use crate::job::{TablesSpec, WhenFull, suggest};

/// For a table that counts how often each id occurs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub admit_after: u32,
    /// 0: never.
    pub expire_after_steps: u32,
}

/// For each shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryPolicy {
    pub megabytes: Option<u64>,
    pub when_full: WhenFull,
}

impl Table {
    /// The floats in a stored row: its weights, then its optimizer state.
    pub fn row_len(&self) -> usize {
        self.dim + self.rule.row_state_len(self.dim)
    }

    /// Makes `row`, of [`Self::row_len`] floats, that of an id that was never trained.
    pub fn fill_new_row(&self, id: u64, row: &mut [f32]) {
        let (weights, state) = row.split_at_mut(self.dim);
        self.init.fill_row(id, weights);
        for (slot, state) in state.chunks_mut(self.dim).enumerate() {
            state.fill(self.rule.initial_slot(slot));
        }
    }
}

impl Layout {
    /// Whether pushes carry counts.
    pub fn has_counts(&self) -> bool {
        self.tables.iter().any(|table| table.retention.is_some())
    }

    pub fn set_growth(&mut self, spec: &TablesSpec) -> Result<()> {
        let group_of = |table: &str| spec.groups.iter().position(|group| group.matches(table));
        let names: Vec<_> = self
            .tables
            .iter()
            .map(|table| table.name.as_str())
            .collect();
        for (index, group) in spec.groups.iter().enumerate() {
            let key = format!("tables.groups[{index}].variables is {:?}", group.variables);
            ensure!(
                !names.is_empty(),
                "{key}, but the model has no tables; remove the group"
            );
            if !names.iter().any(|name| group.matches(name)) {
                bail!(
                    "{key}, which matches no table; {}",
                    suggest(&group.variables, &names)
                );
            }
            ensure!(
                names.iter().any(|name| group_of(name) == Some(index)),
                "{key}, but earlier groups take every table that it matches; move it before them"
            );
        }
        self.memory = MemoryPolicy {
            megabytes: spec.memory_mb,
            when_full: spec.when_full,
        };
        for table in &mut self.tables {
            let group = group_of(&table.name).map(|index| &spec.groups[index]);
            let admit_after = group
                .and_then(|group| group.admit_after)
                .unwrap_or(spec.admit_after);
            let expire_after_steps = group
                .and_then(|group| group.expire_after_steps)
                .unwrap_or(spec.expire_after_steps);
            let counts =
                admit_after > 1 || expire_after_steps > 0 || spec.when_full == WhenFull::Evict;
            table.retention = (counts && !table.rule.is_frozen()).then_some(Retention {
                admit_after,
                expire_after_steps,
            });
        }
        Ok(())
    }
}
