//! An evaluator's results, which reach the page through `model_dir`.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::{PAUSE_FACTOR, plotted};
use crate::distributed::checkpoint::SCORES;
use crate::report::live::LiveState;
use crate::storage::Storage;

pub const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Of more new files than this, an even sample is read.
const MAX_READ: usize = 100;

#[derive(Deserialize)]
pub struct Score {
    pub global_step: u64,
    pub eval: Value,
}

impl Score {
    pub fn latest(storage: &dyn Storage) -> Result<Option<Self>> {
        let files = storage.list(SCORES)?;
        Ok((files.iter().rev()).find_map(|file| Self::read(storage, &file.name)))
    }

    /// A file that is not a score is passed over.
    fn read(storage: &dyn Storage, name: &str) -> Option<Self> {
        serde_json::from_slice(&storage.read(name).ok()?).ok()
    }
}

#[derive(Default)]
pub struct ScoreReader {
    last_file: String,
    last_step: Option<u64>,
    next: Option<Instant>,
}

impl ScoreReader {
    pub fn is_due(&self) -> bool {
        self.next.is_none_or(|next| Instant::now() >= next)
    }

    /// Adds the new scores to the curves. Those beyond step `up_to` are void.
    pub fn read(&mut self, storage: &dyn Storage, up_to: u64, live: &LiveState) -> Result<()> {
        let began = Instant::now();
        let files = storage.list(SCORES);
        self.next = Some(Instant::now() + SHORTEST_PAUSE.max(began.elapsed() * PAUSE_FACTOR));
        let mut files = files?;
        files.retain(|file| file.name > self.last_file && file.name.ends_with(".json"));
        let stride = files.len().div_ceil(MAX_READ).max(1);
        for file in files.iter().rev().step_by(stride).rev() {
            self.last_file.clone_from(&file.name);
            let is_next =
                |s: &Score| s.global_step <= up_to && Some(s.global_step) > self.last_step;
            let Some(score) = Score::read(storage, &file.name).filter(is_next) else {
                continue;
            };
            self.last_step = Some(score.global_step);
            let point = |(name, value): (String, Value)| {
                Some((format!("evaluator/{name}"), value.as_f64()?))
            };
            let points = plotted(score.eval).into_iter().filter_map(point);
            live.history.lock().add_points(score.global_step, points);
        }
        Ok(())
    }
}
