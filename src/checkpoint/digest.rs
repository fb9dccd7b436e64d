//! One hash for a model's weights, however they were sharded.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::{Manifest, ModelDir};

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
        Ok(self.digest(manifest)?.0)
    }

    /// [`Self::weights_sha256`], and the rows in each table.
    pub fn digest(&self, manifest: &Manifest) -> Result<(String, Vec<u64>)> {
        let (name, layout) = (manifest.name, &manifest.layout);
        let mut hash = Sha256::new();
        let mut hashed = 0;
        let mut tables = vec![RowSum::default(); layout.tables.len()];
        self.each_portion(manifest, |portion| {
            for run in &portion.runs {
                ensure!(
                    layout.variables[run.variable].offset + run.start == hashed,
                    "the parts of checkpoint {name} are incomplete or out of order at dense weight {hashed}"
                );
                hash.update(bytemuck::cast_slice::<_, u8>(&run.values[..run.len]));
                hashed += run.len;
            }
            for rows in &portion.rows {
                for (id, weights) in rows.weights(layout) { tables[rows.table].add(id, weights); } }
 Ok(()) })?;
        ensure!(
            hashed == layout.dense_len(),
            "checkpoint {name} has {hashed} of the model's {} dense weights",
            layout.dense_len()
        );
        for table in &tables {
            hash.update(table.rows.to_le_bytes());
            hash.update(bytemuck::bytes_of(&table.halves));
        }
        let rows = tables.iter().map(|table| table.rows).collect();
        Ok((hex::encode(hash.finalize()), rows))
    }
}
