//! A worker's part of the training, as the leader deals it and the worker follows it.

use std::ops::Range;

use crate::distributed::protocol::WorkAssignment;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum StepAssignment {
    #[default]
    Nothing,
    /// Async: runs of steps, each inside one task, to be done in this order.
    Leases(Vec<Range<u64>>),
    /// Sync: these lanes of every step from `steps.start`, which every shard can reach.
    Lanes { lanes: Vec<u32>, steps: Range<u64> },
}

impl StepAssignment {
    pub fn of(assignment: &WorkAssignment) -> Self {
        let from = assignment.segments_from;
        let mut ranges = (assignment.steps.iter()).map(|steps| steps.start.max(from)..steps.end);
        match &assignment.lanes[..] {
            _ if assignment.steps.is_empty() => Self::Nothing,
            [] => Self::Leases(ranges.filter(|lease| !lease.is_empty()).collect()),
            lanes => Self::Lanes {
                lanes: lanes.to_vec(),
                steps: ranges.next().unwrap_or_default(),
            },
        }
    }

    pub fn ranges(&self) -> &[Range<u64>] {
        match self {
            Self::Nothing => &[],
            Self::Leases(leases) => leases,
            Self::Lanes { steps, .. } => std::slice::from_ref(steps),
        }
    }

    pub fn lanes(&self) -> &[u32] {
        match self {
            Self::Lanes { lanes, .. } => lanes,
            _ => &[],
        }
    }
}
