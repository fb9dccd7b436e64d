//! Small methods and conversions of the generated messages.

use std::fmt;
use std::ops::Range;

use super::{
    Blob, CheckpointId, Peer, Reason, Refusal, Request, Staleness, StepRange, TableIds, Timeouts,
};
use crate::cluster::Identity;
use crate::job::{Precision, TimeoutSpec};

impl Peer {
    pub fn new(Identity { role, index }: Identity, address: impl Into<String>) -> Self {
        let (role, address) = (role.into(), address.into());
        Self {
            role,
            index,
            address,
        }
    }

    pub fn identity(&self) -> Identity {
        let (role, index) = (self.role(), self.index);
        Identity { role, index }
    }

    pub fn is_on_loopback(&self) -> bool {
        self.address.is_empty()
            || ["localhost:", "127.", "[::1]:"]
                .iter()
                .any(|host| self.address.starts_with(host))
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.address {
            "" => write!(f, "{}", self.identity()),
            address => write!(f, "{} at {address}", self.identity()),
        }
    }
}

impl CheckpointId {
    /// Later than every checkpoint of this generation, and earlier than those of the next.
    pub fn after(generation: u64) -> Self {
        let sequence = u64::MAX;
        Self {
            generation,
            sequence,
        }
    }
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06}-{:06}", self.generation, self.sequence)
    }
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let (reason, message) = (reason.into(), message.into());
        Self {
            reason,
            message,
            model_dir: None,
        }
    }

    pub fn superseded() -> Self {
        Self::new(Reason::Superseded, "another process leads")
    }
}

impl Request {
    pub fn wire(&self) -> Precision {
        if self.bf16 {
            Precision::Bf16
        } else {
            Precision::F32
        }
    }
}

impl TableIds {
    pub fn new(tables: impl Iterator<Item = impl AsRef<[u64]>>) -> Self {
        let mut ids = Vec::new();
        let ends = Vec::from_iter(tables.map(|table| {
            ids.extend_from_slice(table.as_ref());
            ids.len() as u32
        }));
        let ids = Blob::new(ids);
        Self { ids, ends }
    }

    /// Whether each id belongs to exactly one table.
    pub fn is_well_formed(&self) -> bool {
        let count = self.ends.last().map_or(0, |&end| end as usize);
        self.ends.is_sorted() && count * size_of::<u64>() == self.ids.data.len()
    }

    /// Empty if its ends lie outside the ids.
    pub fn table(&self, number: usize) -> &[u64] {
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before]);
        let range = start as usize..self.ends[number] as usize;
        self.ids.values().get(range).unwrap_or_default()
    }

    pub fn tables(&self) -> Vec<&[u64]> {
        (0..self.ends.len()).map(|at| self.table(at)).collect()
    }
}

impl Staleness {
    pub fn add(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
        self.max = self.max.max(other.max);
    }

    pub fn mean(self) -> f64 {
        self.sum as f64 / self.count.max(1) as f64
    }
}

impl From<Range<u64>> for StepRange {
    fn from(Range { start, end }: Range<u64>) -> Self {
        Self { start, end }
    }
}

impl From<TimeoutSpec> for Timeouts {
    fn from(spec: TimeoutSpec) -> Self {
        Self {
            silence_secs: spec.silence_secs,
            peer_secs: spec.peer_secs,
            read_secs: spec.read_secs,
            stall_secs: spec.stall_secs,
        }
    }
}

impl From<Timeouts> for TimeoutSpec {
    fn from(sent: Timeouts) -> Self {
        Self {
            silence_secs: sent.silence_secs,
            peer_secs: sent.peer_secs,
            read_secs: sent.read_secs,
            stall_secs: sent.stall_secs,
        }
    }
}
