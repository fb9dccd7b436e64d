//! The processes that are known to be of this cluster, by their incarnations.

use std::collections::VecDeque;

/// Beyond this many, the one that was heard of longest ago is forgotten.
const MAX_MEMBERS: usize = 4096;

#[derive(Clone, Default)]
pub struct Members(VecDeque<u64>);

impl Members {
    pub fn add(&mut self, incarnation: u64) {
        self.0.retain(|&known| known != incarnation);
        if self.0.len() == MAX_MEMBERS {
            self.0.pop_front();
        }
        self.0.push_back(incarnation);
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> + '_ {
        self.0.iter().copied()
    }
}
