//! The segments that the leader has sent, and whose steps may still be assigned.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::distributed::plan::Plan;
use crate::distributed::protocol::Segment;

/// By their first steps.
#[derive(Default)]
pub struct Segments(BTreeMap<u64, Arc<Segment>>);

impl Segments {
    pub fn add(&mut self, segment: Segment) {
        self.0.insert(segment.first_step, Arc::new(segment));
    }

    pub fn forget_before(&mut self, step: u64) {
        self.0 = self.0.split_off(&step);
    }

    /// The last that begins at this step or earlier.
    pub fn at(&self, step: u64) -> Option<&Arc<Segment>> {
        Some(self.0.range(..=step).next_back()?.1)
    }

    /// Empty for a step that is in neither `plan` nor a segment.
    pub fn rest_of_task(&self, plan: &Plan, step: u64) -> Range<u64> {
        match self.at(step) {
            Some(segment) => plan.of_segment(segment).rest_of_task(step),
            None => plan.rest_of_task(step),
        }
    }
}
