//! A look at a checkpoint's weights without loading it.

use anyhow::Result;

use super::{Manifest, ModelDir, part};

impl ModelDir {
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
                let table = &layout.tables[rows.table];
                let values = rows
                    .values
                    .chunks_exact(table.dim * (1 + table.rule.slots()));
                values.for_each(|row| visit(&table.name, &row[..table.dim]));
            }
            read += part.size;
            if read >= budget {
                break;
            }
        }
        Ok(())
    }
}
