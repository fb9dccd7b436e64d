//! What a shard knows of a model: its variables and tables, never its layers.

mod growth;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::job::InitSpec;
use crate::kernels::{Rng, mix, unit};
use crate::optim::Rule;
pub use growth::{MemoryPolicy, Retention};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// They lie in one flat vector, in this order: those with an optimizer, the moving
    /// averages or buffers, the frozen.
    pub variables: Vec<Variable>,
    pub tables: Vec<Table>,
    pub memory: MemoryPolicy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub shape: Vec<usize>,
    pub offset: usize,
    pub init: Init,
    pub rule: Rule,
}

/// Maps 64-bit ids to rows of `dim` weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    pub dim: usize,
    pub init: Init,
    pub rule: Rule,
    /// `None`: every id gets a row at once, and keeps it.
    pub retention: Option<Retention>,
}

/// First values: a function of the seed and the position or id, so any shard can draw its own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Init {
    pub distribution: InitSpec,
    pub seed: u64,
}

impl Layout {
    /// Changes with any shape, first value or update rule.
    pub fn digest(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).expect("a layout has only text keys"))
    }

    pub fn dense_len(&self) -> usize {
        self.variables.last().map_or(0, |last| last.range().end)
    }

    /// The start of the flat vector that has gradients.
    pub fn optimized_len(&self) -> usize {
        self.len_while(Rule::is_optimizer)
    }

    /// The start of the flat vector that is pushed and pulled at each step.
    pub fn trained_len(&self) -> usize {
        self.len_while(|rule| !rule.is_frozen())
    }

    /// The trained and the frozen part of the flat vector that shard `index` of `count` holds. They
    /// are cut apart, since only the first is work at each step.
    pub fn slices(&self, index: usize, count: usize) -> [Range<usize>; 2] {
        let (trained, all) = (self.trained_len(), self.dense_len());
        [0..trained, trained..all].map(|part| {
            let bound = |index: usize| part.start + part.len() * index / count;
            bound(index)..bound(index + 1)
        })
    }

    /// How many of these weights may travel as bfloat16. A buffer is read, changed a little and
    /// sent back, so rounding would undo the change.
    pub fn rounded_in(&self, held: Range<usize>) -> usize {
        let end = self.len_while(|rule| !rule.is_buffer() && !rule.is_frozen());
        end.clamp(held.start, held.end) - held.start
    }

    fn len_while(&self, holds: fn(&Rule) -> bool) -> usize {
        let first_other = self.variables.get(
            self.variables
                .partition_point(|variable| holds(&variable.rule)),
        );
        first_other.map_or(self.dense_len(), |variable| variable.offset)
    }

    pub fn variable_named(&self, name: &str) -> Option<usize> {
        self.variables.iter().position(|it| it.name == name)
    }

    pub fn table_named(&self, name: &str) -> Option<usize> {
        self.tables.iter().position(|it| it.name == name)
    }

    /// Of the variables, then of the tables.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let variables = self.variables.iter().map(|variable| variable.name.as_str());
        variables.chain(self.tables.iter().map(|table| table.name.as_str()))
    }
}

impl Variable {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its place in the flat vector.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len()
    }

    /// What of that lies in a shard's [`Layout::slices`].
    pub fn range_in(&self, slices: &[Range<usize>; 2]) -> Range<usize> {
        let (all, held) = (
            self.range(),
            &slices[usize::from(self.offset >= slices[0].end)],
        );
        all.start.max(held.start)..all.end.min(held.end)
    }
}

impl Init {
    /// A variable's elements from `position` on.
    pub fn fill(&self, position: u64, out: &mut [f32]) {
        for (out, position) in out.iter_mut().zip(position..) {
            let bits = mix(self.seed, position);
            *out = match self.distribution {
                InitSpec::Zeros => 0.0,
                InitSpec::Constant(value) => value,
                InitSpec::Uniform(limit) => limit * (2.0 * unit(bits) - 1.0),
                InitSpec::Normal(deviation) => deviation * normal(bits, f32::INFINITY),
                InitSpec::TruncatedNormal(deviation) => deviation * normal(bits, 2.0),
            };
        }
    }

    pub fn fill_row(&self, id: u64, out: &mut [f32]) {
        let seed = mix(self.seed, id);
        Self { seed, ..*self }.fill(0, out);
    }
}

/// A standard normal value within `limit`, by the Box-Muller transform.
fn normal(bits: u64, limit: f32) -> f32 {
    let mut rng = Rng::new(bits);
    loop {
        let radius = (-2.0 * libm::logf(1.0 - rng.unit())).sqrt();
        let value = radius * libm::cosf(std::f32::consts::TAU * rng.unit());
        if value.abs() <= limit {
            return value;
        }
    }
}

/// Each shard holds the ids of one range of these hashes.
#[inline]
pub fn hash_of(id: u64) -> u64 {
    mix(0, id)
}

#[inline]
pub fn shard_of_hash(hash: u64, shards: usize) -> usize {
    ((u128::from(hash) * shards as u128) >> 64) as usize
}

/// Which of `shards` shards holds the rows with this id.
#[inline]
pub fn shard_of(id: u64, shards: usize) -> usize {
    shard_of_hash(hash_of(id), shards)
}
