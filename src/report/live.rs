//! The latest status and curves, shared between the threads that write them and the HTTP server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::history::History;
use crate::distributed::control::ProcessStatus;
use crate::distributed::protocol::JobStatus;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A page that has not asked for this long is taken to be closed.
const PAGE_SILENCE: Duration = Duration::from_secs(5);
/// How long an exiting process stays for an open page to fetch the end.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LiveState {
    status: Mutex<Option<Arc<ProcessStatus>>>,
    /// The leader's last status, which outlasts its term.
    end: Mutex<Option<JobStatus>>,
    /// The training loop never takes this lock.
    pub history: Mutex<History>,
    page_asked: Mutex<Option<Instant>>,
    is_closing: watch::Sender<bool>,
}

impl LiveState {
    pub fn set_status(&self, status: Arc<ProcessStatus>) {
        *self.status.lock() = Some(status);
    }

    pub fn status(&self) -> Option<Arc<ProcessStatus>> {
        self.status.lock().clone()
    }

    pub fn set_end(&self, status: &JobStatus) {
        *self.end.lock() = Some(status.clone());
    }

    pub fn end(&self) -> Option<JobStatus> {
        self.end.lock().clone()
    }

    /// The server sets the page's pace, since a browser slows the timers of a hidden tab to one a
    /// minute, and the page would then miss the end.
    pub async fn next_refresh(&self) {
        *self.page_asked.lock() = Some(Instant::now());
        let mut is_closing = self.is_closing.subscribe();
        drop(timeout(REFRESH_INTERVAL, is_closing.wait_for(|&is| is)).await);
    }

    pub fn is_closing(&self) -> bool {
        *self.is_closing.borrow()
    }

    /// The process is about to exit.
    pub fn close(&self) {
        self.is_closing.send_replace(true);
        let asked = *self.page_asked.lock();
        if asked.is_some_and(|at| at.elapsed() < PAGE_SILENCE) {
            std::thread::sleep(LINGER);
        }
    }
}
