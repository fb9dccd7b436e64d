//! Reading a checkpoint one part at a time.

use std::cmp::Reverse;

use anyhow::Result;
use foldhash::HashSet;

use super::cursor::value_of;
use super::reader::SORT_BYTES;
use super::sorted::Sorter;
use super::{Manifest, ModelDir, Part, part};
use crate::distributed::ps::{PartContents, Rows};
use crate::distributed::variables::Layout;

/// A bit for each row and waiting id in a chain's parts: whether nothing later replaces or removes it.
struct CurrentRows {
    bits: Vec<u64>,
    next: usize,
}

impl CurrentRows {
    /// Leaves the current ones of the next rows, and makes them `steps` older.
    fn filter(&mut self, rows: &mut Rows, steps: u32) {
        let (mut ids, mut values, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        let row_len = rows.values.len() / rows.ids.len().max(1);
        for (at, place) in (self.next..).take(rows.ids.len()).enumerate() {
            if self.bits[place / 64] >> (place % 64) & 1 == 1 {
                ids.push(rows.ids[at]);
                values.extend_from_slice(&rows.values[at * row_len..][..row_len]);
                let seen = rows.counts.get(at);
                counts.extend(seen.map(|&[count, age]| [count, age.saturating_add(steps)]));
            }
        }
        self.next += rows.ids.len();
        (rows.ids, rows.values, rows.counts) = (ids.into(), values.into(), counts.into());
    }
}

impl ModelDir {
    /// As it is stored, checked against its checksum and the layout.
    pub(super) fn visit_part(
        &self,
        layout: &Layout,
        part: &Part,
        visit: impl FnOnce(PartContents) -> Result<()>,
    ) -> Result<()> {
        visit(part::decode(layout, part, &self.read_part(part)?)?)
    }

    /// Visits each part in the manifest's order. Of a chain it gives what a whole checkpoint would
    /// hold: each id once, with its last row and its age at the end.
    pub fn for_each_part(
        &self,
        manifest: &Manifest,
        mut visit: impl FnMut(PartContents) -> Result<()>,
    ) -> Result<()> {
        let [_, .., last] = &manifest.chain[..] else {
            let mut parts = manifest.parts.iter();
            return parts.try_for_each(|part| self.visit_part(&manifest.layout, part, &mut visit));
        };
        // These are the first to be pruned.
        for part in manifest.parts.iter().filter(|part| part.delta.is_none()) {
            self.visit_part(&manifest.layout, part, &mut visit)?;
        }
        let mut current = self.current_rows(manifest)?;
        for delta in &manifest.chain {
            let steps = last.version.steps.wrapping_sub(delta.version.steps);
            for part in manifest.parts_of(delta) {
                self.visit_part(&manifest.layout, part, |mut contents| {
                    for rows in contents.rows.iter_mut().chain(&mut contents.waiting) {
                        current.filter(rows, steps);
                    }
                    contents.removed.clear();
                    visit(contents)
                })?;
            }
        }
        Ok(())
    }

    /// Sorts the ids with their places, since a set of them might not fit in memory.
    fn current_rows(&self, manifest: &Manifest) -> Result<CurrentRows> {
        let tables = manifest.layout.tables.iter();
        let mut sorter = Sorter::new(tables.map(|_| size_of::<usize>()), SORT_BYTES);
        let mut count = 0_usize;
        for part in manifest.chain.iter().flat_map(|it| manifest.parts_of(it)) {
            self.visit_part(&manifest.layout, part, |contents| {
                for removed in &contents.removed {
                    for &id in &*removed.ids {
                        sorter.add(removed.table, id, None)?;
                    }
                }
                for rows in contents.rows.iter().chain(&contents.waiting) {
                    for &id in &*rows.ids {
                        sorter.add(rows.table, id, Some(&count.to_ne_bytes()))?;
                        count += 1;
                    }
                }
                Ok(())
            })?;
        }
        let mut bits = vec![0; count.div_ceil(64)];
        for mut table in sorter.sorted()? {
            while let Some(record) = table.next_record()? {
                if let Some(place) = value_of(record).map(bytemuck::pod_read_unaligned::<usize>) {
                    bits[place / 64] |= 1 << (place % 64);
                }
            }
        }
        Ok(CurrentRows { bits, next: 0 })
    }

    /// Visits pieces of each variable and table, by name, and stops once it has read `budget` bytes.
    /// Reads every shard's first part, then every shard's second and so on; of a chain, the newest
    /// delta first.
    pub fn visit_weights<'a>(
        &self,
        manifest: &'a Manifest,
        budget: u64,
        mut visit: impl FnMut(&'a str, &[f32]),
    ) -> Result<()> {
        let (layout, mut read) = (&manifest.layout, 0);
        let mut parts: Vec<_> = manifest.parts.iter().collect();
        parts.sort_by_key(|part| {
            let number = part.file.rsplit_once("-part-").map(|(_, number)| number);
            (part.delta.map(Reverse), number)
        });
        let mut replaced = vec![HashSet::default(); layout.tables.len()];
        let base = manifest.chain.first().map(|base| base.version.number);
        for delta in parts.chunk_by(|a, b| a.delta == b.delta) {
            // They hide the rows of earlier deltas, and none of their own.
            let mut removals = Vec::new();
            for part in delta {
                self.visit_part(layout, part, |contents| {
                    for slice in &contents.dense {
                        let name = &layout.variables[slice.variable].name;
                        visit(name, &slice.values[..slice.len]);
                    }
                    for rows in &contents.rows {
                        let replaced = &mut replaced[rows.table];
                        for (id, weights) in rows.weights(layout) {
                            if !replaced.contains(&id) {
                                visit(&layout.tables[rows.table].name, weights);
                            }
                            replaced.extend((part.delta > base).then_some(id));
                        }
                    }
                    removals.extend(
                        contents
                            .removed
                            .iter()
                            .map(|it| (it.table, it.ids.to_vec())),
                    );
                    Ok(())
                })?;
                read += part.size;
                if read >= budget {
                    return Ok(());
                }
            }
            for (table, ids) in removals {
                replaced[table].extend(ids);
            }
        }
        Ok(())
    }
}
