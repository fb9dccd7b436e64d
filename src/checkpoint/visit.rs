//! Reading a checkpoint one part at a time.

use anyhow::Result;

use super::{Manifest, ModelDir, part};
use crate::shard::Portion;

impl ModelDir {
    /// Shows each part in the manifest's order, checked against its checksum and the layout.
    pub fn each_portion(
        &self,
        manifest: &Manifest,
        mut visit: impl FnMut(Portion) -> Result<()>,
    ) -> Result<()> {
        for part in &manifest.parts {
            visit(part::decode(
                &manifest.layout,
                part,
                &self.read_part(part)?,
            )?)?;
        }
        Ok(())
    }

    /// Shows pieces of each variable and table, by name. Reads every shard's first part, then every
    /// shard's second and so on, and stops once it has read `budget` bytes.
    pub fn visit_weights<'a>(
        &self,
        manifest: &'a Manifest,
        budget: u64,
        mut visit: impl FnMut(&'a str, &[f32]),
    ) -> Result<()> {
        let (layout, mut read) = (&manifest.layout, 0);
        let mut parts: Vec<_> = manifest.parts.iter().collect();
        parts.sort_by_key(|part| part.file.rsplit_once("-part-").map(|(_, number)| number));
        for part in parts {
            let bytes = self.read_part(part)?;
            let portion = part::decode(layout, part, &bytes)?;
            for run in &portion.runs {
                visit(&layout.variables[run.variable].name, &run.values[..run.len]);
            }
            for rows in &portion.rows {
                let name = &layout.tables[rows.table].name;
                rows.weights(layout)
                    .for_each(|(_, weights)| visit(name, weights));
            }
            read += part.size;
            if read >= budget {
                break;
            }
        }
        Ok(())
    }
}
