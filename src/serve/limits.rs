//! Every size and wait that a caller can meet. `docs/serve.md` has the same table.

use std::time::Duration;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_INSTANCES: usize = 100_000;
const MIN_HELD_BYTES: usize = 256 << 20;

/// For a new connection to show the token.
pub const STRANGER_LIMIT: Duration = Duration::from_secs(10);
pub const BODY_LIMIT: Duration = Duration::from_secs(30);
/// For a turn on a compute thread, and the work there.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// For a caller to take an answer and send the next head. It outlasts the two limits above, and the
/// minute for which load balancers keep a connection.
pub const IDLE_LIMIT: Duration = Duration::from_secs(75);
/// For a caller that is refused to finish sending, without which it may never see the answer.
pub const LINGER_LIMIT: Duration = Duration::from_secs(5);
/// For the requests under way at a signal.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Limits {
    pub threads: usize,
    pub connections: usize,
    pub request_bytes: usize,
}

impl Limits {
    /// Of all bodies and answers together.
    pub fn held_bytes(&self) -> usize {
        MIN_HELD_BYTES.max(16 * self.request_bytes)
    }

    pub fn answer_bytes(&self) -> usize {
        4 * self.request_bytes
    }
}
