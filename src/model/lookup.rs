//! The distinct table rows that a batch needs, arranged so that each shard's are one slice.

use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashMap;

use super::graph::{Graph, Op};
use super::layout::shard_of;
use crate::data::{Batch, Input};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lookup {
    /// For each table its distinct ids: by shard, and within a shard as they first occur.
    pub ids: Vec<Vec<u64>>,
    /// For each table and each id in the batch, that id's place in `ids`.
    places: Vec<Vec<u32>>,
    /// For each table, where each shard's ids start, and where the last ones end.
    starts: Vec<Vec<usize>>,
}

/// A categorical input, with each row's ids replaced by `T`.
#[derive(Clone, Copy)]
pub struct Bags<'a, T> {
    offsets: &'a [u32],
    items: &'a [T],
}

impl<'a> Bags<'a, u64> {
    pub fn of(batch: &'a Batch, feature: usize) -> Self {
        match &batch.inputs[feature] {
            Input::Categorical { offsets, ids, .. } => Self {
                offsets,
                items: ids,
            },
            Input::Dense(_) => {
                unreachable!("a batch follows the schema that the model was built on")
            }
        }
    }
}

impl<'a, T> Bags<'a, T> {
    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = &'a [T]> {
        self.offsets
            .windows(2)
            .map(move |ends| &self.items[ends[0] as usize..ends[1] as usize])
    }
}

impl Lookup {
    pub(super) fn new(graph: &Graph, batch: &Batch, shards: usize) -> Self {
        let mut lookup = Self::default();
        let mut seen = HashMap::default();
        // Tables are numbered in the order of their nodes.
        for node in &graph.nodes {
            if let Op::Embedding { feature, .. } = node.op {
                lookup.add_table(Bags::of(batch, feature).items, shards, &mut seen);
            }
        }
        lookup
    }

    /// The part of `ids[table]` that `shard` holds.
    pub fn range(&self, table: usize, shard: usize) -> Range<usize> {
        self.starts[table][shard]..self.starts[table][shard + 1]
    }

    /// Each place in `ids[table]` once, in the order in which the batch first uses it.
    pub(super) fn places_by_first_use(&self, table: usize) -> impl Iterator<Item = usize> {
        let mut seen = vec![false; self.ids[table].len()];
        let places = self.places[table].iter().map(|&place| place as usize);
        places.filter(move |&place| !std::mem::replace(&mut seen[place], true))
    }

    /// For each row of the batch, the places of its ids among the table's pulled rows.
    pub(super) fn bags<'a>(
        &'a self,
        batch: &'a Batch,
        feature: usize,
        table: usize,
    ) -> Bags<'a, u32> {
        Bags {
            offsets: Bags::of(batch, feature).offsets,
            items: &self.places[table],
        }
    }

    fn add_table(&mut self, all: &[u64], shards: usize, seen: &mut HashMap<u64, u32, RandomState>) {
        seen.clear();
        seen.reserve(all.len());
        let mut ids = Vec::with_capacity(all.len());
        let place_of = |&id: &u64| {
            *seen.entry(id).or_insert_with(|| {
                ids.push(id);
                ids.len() as u32 - 1
            })
        };
        let mut places: Vec<u32> = all.iter().map(place_of).collect();
        let starts = match shards {
            1 => vec![0, ids.len()],
            _ => group_by_shard(&mut ids, &mut places, shards),
        };
        self.ids.push(ids);
        self.places.push(places);
        self.starts.push(starts);
    }
}

/// A counting sort of `ids`, which `places` follow. Returns where each shard starts.
fn group_by_shard(ids: &mut Vec<u64>, places: &mut [u32], shards: usize) -> Vec<usize> {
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
    for place in places {
        *place = moves[*place as usize] as u32;
    }
    *ids = grouped;
    starts
}
