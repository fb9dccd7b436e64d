//! The one way to wait: say for whom every few seconds, and give up at a limit.

use std::time::Duration;

use tracing::info;

use super::{Now, seconds};
use crate::distributed::protocol::{Code, Outcome};

const REMINDER_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Waiting {
    /// When the wait began, and when it is next mentioned.
    times: Option<(Now, Now)>,
}

impl Waiting {
    pub fn end(&mut self) {
        self.times = None;
    }

    pub fn elapsed(&self, now: Now) -> Duration {
        self.times.map_or(Duration::ZERO, |(since, _)| now - since)
    }

    /// Begins the wait or goes on with it. `limit` is a key of `timeouts` with its value.
    pub fn check(
        &mut self,
        now: Now,
        (key, limit_secs): (&str, f64),
        whom: impl Fn() -> String,
    ) -> Result<(), Outcome> {
        let (since, reminder) = self.times.get_or_insert((now, now + REMINDER_INTERVAL / 3));
        let waited = now - *since;
        if waited >= seconds(limit_secs) {
            let message = format!(
                "gave up after {limit_secs} s of waiting for {}; start the job again, or raise \
                 timeouts.{key}",
                whom()
            );
            return Err(Outcome::new(Code::PeerAway, message));
        }
        if now >= *reminder {
            *reminder = now + REMINDER_INTERVAL;
            info!(
                "waiting for {}: {} s of at most {limit_secs}",
                whom(),
                waited.as_secs()
            );
        }
        Ok(())
    }
}
