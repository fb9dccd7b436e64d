//! The latest of everything, shared between the threads that write it and the one that serves it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::history::History;
use crate::protocol::Overview;

#[derive(Default)]
pub struct Board {
    overview: Mutex<Option<Arc<Overview>>>,
    /// The training loop never takes this lock.
    pub history: Mutex<History>,
}

impl Board {
    pub fn post(&self, overview: Arc<Overview>) {
        *self.overview.lock() = Some(overview);
    }

    pub fn overview(&self) -> Option<Arc<Overview>> {
        self.overview.lock().clone()
    }
}
