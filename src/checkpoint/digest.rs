//! One hash for a model's weights, however they were sharded.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::{Manifest, ModelDir, part};

/// A table's rows lie in the order they were first trained, so their hashes are added up.
#[derive(Clone, Default)]
struct RowSum {
    rows: u64,
    halves: [u128; 2],
}

impl RowSum {
    fn add(&mut self, id: u64, weights: &[f32]) {
        let mut hash = Sha256::new();
        hash.update(id.to_le_bytes());
        hash.update(bytemuck::cast_slice::<_, u8>(weights));
        let halves: [u128; 2] = bytemuck::pod_read_unaligned(&hash.finalize());
        for (sum, half) in self.halves.iter_mut().zip(halves) {
            *sum = sum.wrapping_add(half);
        }
        self.rows += 1;
    }
}

impl ModelDir {
    /// Covers the weights and no optimizer state. Reads one part at a time.
    pub fn weights_sha256(&self, manifest: &Manifest) -> Result<String> {
        let (name, layout) = (manifest.name, &manifest.layout);
        let mut hash = Sha256::new();
        let mut hashed = 0;
        let mut tables = vec![RowSum::default(); layout.tables.len()];
        for part in &manifest.parts {
            let bytes = self.read_part(part)?;
            let portion = part::decode(layout, part, &bytes)?;
            for run in &portion.runs {
                ensure!(
                    layout.variables[run.variable].offset + run.start == hashed,
                    "the parts of checkpoint {name} are incomplete or out of order at {}",
                    part.file
                );
                hash.update(bytemuck::cast_slice::<_, u8>(&run.values[..run.len]));
                hashed += run.len;
            }
            for rows in &portion.rows {
                let table = &layout.tables[rows.table];
                let values = rows
                    .values
                    .chunks_exact(table.dim * (1 + table.rule.slots()));
                for (&id, row) in rows.ids.iter().zip(values) {
                    tables[rows.table].add(id, &row[..table.dim]);
                }
            }
        }
        ensure!(
            hashed == layout.dense_len(),
            "checkpoint {name} has {hashed} of the model's {} dense weights",
            layout.dense_len()
        );
        for table in &tables {
            hash.update(table.rows.to_le_bytes());
            hash.update(bytemuck::bytes_of(&table.halves));
        }
        Ok(hex::encode(hash.finalize()))
    }
}
