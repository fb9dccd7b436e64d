//! The file that makes a set of parts a checkpoint.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

use super::{CheckpointId, Damaged, Part, checksum, refuse_newer_format};
use crate::distributed::protocol::{Ledger, PartialSteps, Version};
use crate::distributed::variables::{Layout, shard_of_hash};

pub(super) const MANIFEST: &str = "manifest.json";

/// Of a checkpoint that has each row once, in parts of its own.
const WHOLE_FORMAT: u32 = 1;
pub(super) const CHAIN_FORMAT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub name: CheckpointId,
    pub layout: Layout,
    pub ledger: Ledger,
    /// Steps outside the ledger that some of the weights hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partial: Vec<PartialSteps>,
    pub hooks: Value,
    /// If the tables are saved incrementally: a base, and the deltas that follow it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<Delta>,
    /// All that it needs, also in the folders of earlier checkpoints. By delta, with those of none
    /// first, then by shard, and then in the order they were written.
    pub parts: Vec<Part>,
}

/// The changes up to one version of the tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub version: Version,
    /// The last of [`Manifest::digests`] in the checkpoint that had this version. It names those
    /// tables, however their deltas are rewritten later.
    pub digest: String,
}

impl Manifest {
    pub fn new(
        name: CheckpointId,
        layout: Layout,
        ledger: Ledger,
        hooks: Value,
        parts: Vec<Part>,
    ) -> Self {
        Self {
            format: WHOLE_FORMAT,
            name,
            layout,
            ledger,
            partial: Vec::new(),
            hooks,
            chain: Vec::new(),
            parts,
        }
    }

    /// The step after the last that any weight holds.
    pub fn reached(&self) -> u64 {
        self.ledger.end_with(&self.partial)
    }

    pub(super) fn parts_of(&self, delta: &Delta) -> impl Iterator<Item = &Part> + use<'_> {
        let number = Some(delta.version.number);
        self.parts.iter().filter(move |part| part.delta == number)
    }

    /// For each delta, a hash of its parts and of those of the deltas before it.
    pub(super) fn digests(&self) -> Vec<String> {
        let mut hash = Xxh3::new();
        let digest = |delta| {
            (self.parts_of(delta)).for_each(|part| hash.update(part.checksum.as_bytes()));
            format!("{:032x}", hash.digest128())
        };
        self.chain.iter().map(digest).collect()
    }

    /// Those that may hold something of shard `index` of `count`.
    pub fn parts_for(&self, index: usize, count: usize) -> Vec<Part> {
        let held = self.layout.slices(index, count);
        let shard = |upper: u32, lower: u32| {
            shard_of_hash(u64::from(upper) << 32 | u64::from(lower), count)
        };
        let is_needed = |part: &&Part| {
            let has_dense = part.dense.as_chunks().0.iter().any(|&[first, last]| {
                (held.iter()).any(|held| first < held.end as u64 && held.start as u64 <= last)
            });
            let has_ids = matches!(part.hashes[..], [lowest, highest]
                if (shard(lowest, 0)..=shard(highest, u32::MAX)).contains(&index));
            has_dense || has_ids || (part.dense.is_empty() && part.hashes.is_empty())
        };
        self.parts.iter().filter(is_needed).cloned().collect()
    }

    /// JSON with one more key, the checksum of the compact form of the others.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let mut document = serde_json::to_value(self)?;
        document["checksum"] = checksum(&serde_json::to_vec(&document)?).into();
        Ok(serde_json::to_vec_pretty(&document)?)
    }

    pub(super) fn decode(file: &str, bytes: &[u8]) -> Result<Self> {
        let damaged = |error: serde_json::Error| Damaged::new(file, error);
        let mut document: Value = serde_json::from_slice(bytes).map_err(damaged)?;
        refuse_newer_format(file, &document, CHAIN_FORMAT)?;
        let stated = document
            .as_object_mut()
            .and_then(|keys| keys.shift_remove("checksum"));
        if stated != Some(checksum(&serde_json::to_vec(&document)?).into()) {
            return Err(Damaged::new(file, "its checksum does not match").into());
        }
        Ok(serde_json::from_value(document).map_err(damaged)?)
    }
}
