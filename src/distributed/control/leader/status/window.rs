//! Recent readings of counters, from which speeds and shares follow.

use std::collections::VecDeque;
use std::time::Duration;

use crate::distributed::control::Now;

const LENGTH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Window<T>(VecDeque<(T, Now)>);

impl<T> Window<T> {
    pub fn push(&mut self, reading: T, now: Now) {
        while self.0.pop_front_if(|(_, at)| now - *at > LENGTH).is_some() {}
        self.0.push_back((reading, now));
    }

    /// The oldest reading, the newest, and the seconds between them, which are not zero.
    pub fn ends(&self) -> Option<(&T, &T, f64)> {
        let ((old, from), (new, to)) = (self.0.front()?, self.0.back()?);
        (to > from).then(|| (old, new, (*to - *from).as_secs_f64()))
    }
}
