//! How long a worker's computing and its round trips take, and whether to overlap them.

use std::time::Duration;

use crate::job::{Mode, TrainSpec};

/// The fastest of this many round trips shows the network, and not a moment's load.
const TRIPS: usize = 16;
/// Overlap costs a step of staleness. It must save this much time, and this share of a step.
const LEAST_SAVING: Duration = Duration::from_micros(500);
const LEAST_SHARE: f64 = 0.04;

#[derive(Clone, Default)]
pub struct Pace {
    /// A moving mean of the time to compute one lane.
    pub batch: Duration,
    /// The latest times in the network, without those inside the shards.
    trips: [Duration; TRIPS],
}

impl Pace {
    pub fn computed(&mut self, took: Duration) {
        self.batch = (self.batch * 7 + took) / 8;
    }

    pub fn travelled(&mut self, took: Duration) {
        self.trips.rotate_left(1);
        self.trips[TRIPS - 1] = took;
    }

    pub fn overlaps(&self, train: &TrainSpec) -> bool {
        let trip = self.trips.into_iter().min().unwrap_or_default();
        let pays =
            trip.min(self.batch) >= LEAST_SAVING.max(trip.max(self.batch).mul_f64(LEAST_SHARE));
        let is_free = train.mode == Some(Mode::Async) && train.max_staleness.is_none();
        is_free && train.overlap.unwrap_or(pays && train.local_steps == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_steadily_slow_network_beside_real_work_is_overlapped() {
        let train = TrainSpec {
            mode: Some(Mode::Async),
            ..TrainSpec::default()
        };
        let pace = |batch, trip| Pace {
            batch: Duration::from_micros(batch),
            trips: [Duration::from_micros(trip); TRIPS],
        };
        let mut distant = pace(30_000, 2000);
        assert!(
            distant.overlaps(&train)
                && !distant.overlaps(&TrainSpec {
                    max_staleness: Some(9),
                    ..train.clone()
                })
        );
        distant.travelled(Duration::from_micros(100));
        assert!(
            [distant, pace(20, 2000), pace(1_000_000, 2000)]
                .iter()
                .all(|pace| !pace.overlaps(&train))
        );
    }
}
