//! Push and pull, between a member and a shard.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Blob, Era};
use crate::job::Wire;

/// Far above the lanes times the tables of any job; it bounds what a head can make us allocate.
const MAX_TENSORS: usize = 1 << 20;

/// Tensors travel beside a message's head, which holds only their number.
#[derive(Clone, Debug, Default)]
pub struct Tensors(pub Vec<Blob>);

impl Serialize for Tensors {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.len().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensors {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match usize::deserialize(deserializer)? {
            count @ ..=MAX_TENSORS => Ok(Self(vec![Blob::default(); count])),
            count => Err(de::Error::custom(format!(
                "{count} tensors, above {MAX_TENSORS}"
            ))),
        }
    }
}

/// A push, a pull, or a push and then a pull.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub era: Era,
    /// Rises with each request of a process. A later request replaces one that still waits.
    pub id: u64,
    /// For the gradients and for the weights in the answer.
    pub wire: Wire,
    pub push: Option<Push>,
    pub pull: Option<Pull>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Push {
    pub step: u64,
    pub lane: u32,
    pub rows: u32,
    /// The shard's dense slice, then ids and rows for each table. If any table counts sightings,
    /// each table's counts follow. Empty if `rows` is zero.
    pub gradients: Tensors,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pull {
    pub step: u64,
    /// For each batch, the ids wanted of each table.
    pub ids: Tensors,
    /// Whether to send the frozen variables too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub frozen: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// How long the request was inside the shard.
    pub held_micros: u64,
    pub id: u64,
    /// How many steps the shard had taken when it served the request.
    pub steps: u64,
    pub answer: Answer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// For a pull: the shard's slice of the trained variables, the rows for each list of ids, and
    /// last, if asked for, its slice of the frozen variables as `f32`.
    Done(Tensors),
    /// The pulled step is past, and the shard is at this one.
    MoveOn(u64),
    WrongEra,
    Invalid(String),
}
