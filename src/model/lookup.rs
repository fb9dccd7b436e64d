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
    /// For each table and each id of the features that read it, that id's place in `ids`.
    places: Vec<Vec<u32>>,
    /// For each table, where each shard's ids start, and where the last ones end.
    starts: Vec<Vec<usize>>,
    /// For each node that is an embedding, where its feature's ids start in its table's `places`.
    firsts: Vec<usize>,
}

/// A categorical input, with each row's ids replaced by `T`.
#[derive(Clone, Copy)]
pub struct Bags<'a, T> {
    offsets: &'a [u32],
    items: &'a [T],
    /// Empty when all are 1.
    weights: &'a [f32],
}

impl<'a> Bags<'a, u64> {
    pub fn of(batch: &'a Batch, feature: usize) -> Self {
        match &batch.inputs[feature] {
            Input::Categorical {
                offsets,
                ids,
                weights,
            } => Self {
                offsets,
                items: ids,
                weights,
            },
            Input::Dense(_) => {
                unreachable!("a batch follows the schema that the model was built on")
            }
        }
    }
}

impl<'a, T> Bags<'a, T> {
    /// Each row's items, with their weights if any are given.
    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = (&'a [T], &'a [f32])> {
        self.offsets.windows(2).map(move |ends| {
            let range = ends[0] as usize..ends[1] as usize;
            (
                &self.items[range.clone()],
                self.weights.get(range).unwrap_or_default(),
            )
        })
    }
}

impl Lookup {
    pub(super) fn new(graph: &Graph, batch: &Batch, shards: usize) -> Self {
        let mut lookup = Self::default();
        let mut seen = HashMap::default();
        let mut lists = vec![Vec::new(); graph.layout.tables.len()];
        for (index, node) in graph.nodes.iter().enumerate() {
            if let Op::Embedding { feature, table, .. } = node.op {
                lookup.firsts.resize(index + 1, lists[table].len());
                lists[table].extend_from_slice(Bags::of(batch, feature).items);
            }
        }
        lists
            .iter()
            .for_each(|ids| lookup.add_table(ids, shards, &mut seen));
        lookup
    }

    /// The part of `ids[table]` that `shard` holds.
    pub fn range(&self, table: usize, shard: usize) -> Range<usize> {
        self.starts[table][shard]..self.starts[table][shard + 1]
    }

    /// How often the batch has each of `ids[table]`.
    pub fn counts(&self, table: usize) -> Vec<u32> {
        let mut counts = vec![0; self.ids[table].len()];
        self.places[table]
            .iter()
            .for_each(|&place| counts[place as usize] += 1);
        counts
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
        node: usize,
        feature: usize,
        table: usize,
    ) -> Bags<'a, u32> {
        let Bags {
            offsets, weights, ..
        } = Bags::of(batch, feature);
        Bags {
            offsets,
            weights,
            items: &self.places[table][self.firsts[node]..],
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
