//! What a message may ask for. Checked before anything is allocated on its word.

use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};

use super::{Load, PartialSteps};
use crate::distributed::variables::Layout;

const MAX_SHARDS: u32 = 1 << 16;
const MAX_LANES: u32 = 1 << 16;
const MAX_DENSE_WEIGHTS: usize = 1 << 40;
const MAX_ROW_WIDTH: usize = 1 << 24;
const MAX_PART_NAME_BYTES: usize = 255;

impl Load {
    pub fn checked_layout(&self) -> Result<Layout> {
        let (index, count, lanes) = (self.index, self.count, self.lanes);
        ensure!(
            index < count && count <= MAX_SHARDS,
            "cannot host shard {index} of {count}; a job has 1 to {MAX_SHARDS} shards"
        );
        ensure!(
            (1..=MAX_LANES).contains(&lanes),
            "cannot sum {lanes} lanes; a step has 1 to {MAX_LANES}"
        );
        for &PartialSteps { index, count, .. } in &self.partial {
            ensure!(
                index < count && count <= MAX_SHARDS,
                "no step can have reached shard {index} of {count}"
            );
        }
        for part in &self.parts {
            let mut steps = Path::new(&part.file).components();
            ensure!(
                part.file.len() <= MAX_PART_NAME_BYTES
                    && steps.all(|step| matches!(step, Component::Normal(_))),
                "{:.100} is not the name of a file inside model_dir",
                part.file
            );
        }
        let layout = self.layout.parse().context("cannot read the layout")?;
        check_layout(&layout)?;
        Ok(layout)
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
