//! When a read or a step has taken so long that its worker hands its work back.

use std::time::Duration;

use crate::distributed::control::io::Io;
use crate::distributed::control::{Now, seconds};

/// Grows with slow work that did end, so that a slow disk or model still makes progress, and
/// shrinks again, so that one slow first step does not excuse a later hang for as long.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    slowest: Duration,
}

impl Patience {
    pub fn finished(&mut self, took: Duration) {
        self.slowest = took.max(self.slowest * 7 / 8);
    }

    pub fn has_run_out(self, since: Now, io: &Io) -> bool {
        io.now - since >= seconds(io.timeouts.read_secs).max(self.slowest * 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_slow_work_of_late() {
        let (mut patience, mut io) = (Patience::default(), Io::default());
        io.now = Duration::from_secs(100);
        assert!(patience.has_run_out(Now::ZERO, &io));
        patience.finished(Duration::from_secs(300));
        patience.finished(Duration::from_secs(1));
        assert!(!patience.has_run_out(Now::ZERO, &io));
        (0..30).for_each(|_| patience.finished(Duration::from_secs(1)));
        assert!(patience.has_run_out(Now::ZERO, &io));
        assert!(!patience.has_run_out(Duration::from_secs(95), &io));
    }
}
