//! What a message may ask for. Checked before anything is allocated on its word.

use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};

use super::Load;
use crate::model::Layout;

/// Parsed, free-form JSON takes up to 40 times its length.
const MAX_HEAD_BYTES: usize = 4 << 20;
/// These carry a survey, which grows with the data and has no free-form part.
const LONG_HEADS: [&[u8]; 2] = [br#"{"brief":"#, br#"{"found":"#];
const MAX_SHARDS: usize = 1 << 16;
const MAX_LANES: u32 = 1 << 16;
const MAX_DENSE_WEIGHTS: usize = 1 << 40;
const MAX_ROW_WIDTH: usize = 1 << 24;
const MAX_PART_NAME_BYTES: usize = 255;

pub(super) fn check_head(head: &[u8]) -> Result<()> {
    ensure!(
        head.len() <= MAX_HEAD_BYTES || LONG_HEADS.iter().any(|kind| head.starts_with(kind)),
        "a head of {} bytes, above {MAX_HEAD_BYTES}",
        head.len()
    );
    Ok(())
}

impl Load {
    pub fn check(&self) -> Result<()> {
        let (index, count, lanes) = (self.index, self.count, self.lanes);
        ensure!(
            index < count && count <= MAX_SHARDS,
            "cannot host shard {index} of {count}; a job has 1 to {MAX_SHARDS} shards"
        );
        ensure!(
            (1..=MAX_LANES).contains(&lanes),
            "cannot sum {lanes} lanes; a step has 1 to {MAX_LANES}"
        );
        for part in &self.parts {
            let mut steps = Path::new(&part.file).components();
            ensure!(
                part.file.len() <= MAX_PART_NAME_BYTES
                    && steps.all(|step| matches!(step, Component::Normal(_))),
                "{:.100} is not the name of a file inside model_dir",
                part.file
            );
        }
        check_layout(&self.layout)
    }
}

fn check_layout(layout: &Layout) -> Result<()> {
    let mut end = 0_usize;
    for variable in &layout.variables {
        let (name, offset) = (&variable.name, variable.offset);
        ensure!(
            offset == end,
            "variable {name} starts at {offset}, not {end}"
        );
        end = (variable.shape.iter())
            .try_fold(1_usize, |len, &side| len.checked_mul(side))
            .and_then(|len| end.checked_add(len))
            .filter(|&end| end <= MAX_DENSE_WEIGHTS)
            .with_context(|| format!("variable {name} ends beyond {MAX_DENSE_WEIGHTS} weights"))?;
    }
    for table in &layout.tables {
        ensure!(
            (1..=MAX_ROW_WIDTH).contains(&table.dim),
            "the rows of table {} are {} wide; use 1 to {MAX_ROW_WIDTH}",
            table.name,
            table.dim
        );
    }
    Ok(())
}
