//! One hash for a model's weights, however they were sharded.

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::{Manifest, ModelDir};
use crate::distributed::ps::PartContents;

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
        let (mut hash, mut hashed) = (Sha256::new(), 0);
        let mut tables = vec![RowSum::default(); layout.tables.len()];
        let mut add_dense = |contents: &PartContents, hashed: &mut usize| {
            for slice in &contents.dense {
                if layout.variables[slice.variable].offset + slice.start == *hashed {
                    hash.update(bytemuck::cast_slice::<_, u8>(&slice.values[..slice.len]));
                    *hashed += slice.len;
                }
            }
        };
        self.for_each_part(manifest, |contents| {
            add_dense(&contents, &mut hashed);
            for rows in &contents.rows {
                for (id, weights) in rows.weights(layout) {
                    tables[rows.table].add(id, weights);
                }
            }
            Ok(())
        })?;
        // A shard's frozen weights lie before the trained ones of the next.
        for part in manifest.parts.iter().filter(|part| part.delta.is_none()) {
            let has_more =
                (part.dense.last()).map_or(part.hashes.is_empty(), |&last| last >= hashed as u64);
            if has_more && hashed < layout.dense_len() {
                self.visit_part(layout, part, |contents| {
                    add_dense(&contents, &mut hashed);
                    Ok(())
                })?;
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
        let rows = tables.iter().map(|table| table.rows).collect();
        Ok((hex::encode(hash.finalize()), rows))
    }
}
