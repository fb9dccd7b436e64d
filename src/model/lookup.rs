//! The distinct table rows that a batch needs, arranged so that each shard's are one slice.

use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashMap;

use super::ModelDescription;
use crate::data::{Batch, Ragged};
use crate::distributed::variables::shard_of;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lookup {
    /// For each table its distinct ids: by shard, and within a shard as they first occur.
    pub ids: Vec<Vec<u64>>,
    /// For each table and each id of the features that read it, that id's index in `ids`.
    indices: Vec<Vec<u32>>,
    /// For each table, those features with where each starts in `indices`.
    feature_starts: Vec<Vec<(usize, usize)>>,
    /// For each table, where each shard's ids start, and where the last ones end.
    shard_starts: Vec<Vec<usize>>,
}

impl Lookup {
    pub fn new(model: &ModelDescription, batch: &Batch, shards: usize) -> Self {
        let mut lookup = Self::default();
        let mut seen = HashMap::with_hasher(RandomState::default());
        for table in &model.tables {
            let lists = table.features.iter().map(|&at| (at, batch.ids(at).items));
            let len = lists.clone().map(|(_, ids)| ids.len()).sum();
            seen.clear();
            seen.reserve(len);
            let (mut ids, mut indices) = (Vec::with_capacity(len), Vec::with_capacity(len));
            let mut feature_starts = Vec::new();
            for (feature, list) in lists {
                feature_starts.push((feature, indices.len()));
                indices.extend(list.iter().map(|&id| {
                    *seen.entry(id).or_insert_with(|| {
                        ids.push(id);
                        ids.len() as u32 - 1
                    })
                }));
            }
            lookup.shard_starts.push(match shards {
                1 => vec![0, ids.len()],
                _ => group_by_shard(&mut ids, &mut indices, shards),
            });
            lookup.ids.push(ids);
            lookup.indices.push(indices);
            lookup.feature_starts.push(feature_starts);
        }
        lookup
    }

    /// The part of `ids[table]` that `shard` holds.
    pub fn range(&self, table: usize, shard: usize) -> Range<usize> {
        self.shard_starts[table][shard]..self.shard_starts[table][shard + 1]
    }

    /// How often the batch has each of `ids[table]`.
    pub fn counts(&self, table: usize) -> Vec<u32> {
        let mut counts = vec![0; self.ids[table].len()];
        for &index in &self.indices[table] {
            counts[index as usize] += 1;
        }
        counts
    }

    /// Each index of `ids[table]` once, in the order in which the batch first uses it.
    pub fn by_first_use(&self, table: usize) -> impl Iterator<Item = usize> {
        let mut seen = vec![false; self.ids[table].len()];
        let indices = self.indices[table].iter().map(|&index| index as usize);
        indices.filter(move |&index| !std::mem::replace(&mut seen[index], true))
    }

    /// A feature's ids, each replaced by its index among the table's pulled rows.
    pub fn indices<'a>(&'a self, batch: &'a Batch, table: usize, input: usize) -> Ragged<'a, u32> {
        let found = self.feature_starts[table].iter().find(|of| of.0 == input);
        let (&(_, start), ids) = (found.expect("it reads the table"), batch.ids(input));
        Ragged {
            offsets: ids.offsets,
            items: &self.indices[table][start..],
            weights: ids.weights,
        }
    }
}

/// A counting sort of `ids`, which `indices` follow. Returns where each shard starts.
fn group_by_shard(ids: &mut Vec<u64>, indices: &mut [u32], shards: usize) -> Vec<usize> {
    let mut starts = vec![0; shards + 1];
    let mut moves: Vec<usize> = ids.iter().map(|&id| shard_of(id, shards)).collect();
    for &shard in &moves {
        starts[shard + 1] += 1;
    }
    for shard in 0..shards {
        starts[shard + 1] += starts[shard];
    }
    let mut next = starts.clone();
    let mut grouped = vec![0; ids.len()];
    for (&id, destination) in ids.iter().zip(&mut moves) {
        let shard = *destination;
        *destination = next[shard];
        grouped[next[shard]] = id;
        next[shard] += 1;
    }
    for index in indices {
        *index = moves[*index as usize] as u32;
    }
    *ids = grouped;
    starts
}
