//! The evaluator: scores each new checkpoint in `model_dir`. Training never hears of it.

use std::time::Duration;

use tracing::warn;

use super::io::Io;
use super::{Now, Scored, Telemetry, Work};
use crate::distributed::protocol::{CheckpointId, Outcome};
use crate::job::DataRoot;
use crate::storage;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Each look at a bucket is several requests, which cost money.
const REMOTE_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Evaluator {
    model_dir: Option<String>,
    last: Option<CheckpointId>,
    /// While a look is under way: whether the job had finished when it began.
    looking: Option<bool>,
    next_look: Now,
    is_through: bool,
    saw_no_failure: bool,
    /// A leader held `model_dir` at the last look, or a checkpoint was new.
    pub sees_life: bool,
}

impl Evaluator {
    /// Whether it has scored the last checkpoint of a finished job, or never learnt where to look.
    pub fn is_through(&self) -> bool {
        self.is_through || self.model_dir.is_none()
    }

    pub fn tick(
        &mut self,
        model_dir: Option<String>,
        data_root: Option<DataRoot>,
        finished: bool,
        io: &mut Io,
    ) {
        self.model_dir = self.model_dir.take().or(model_dir);
        let Some(model_dir) = self.model_dir.clone() else {
            return;
        };
        if self.looking.is_none() && io.now >= self.next_look {
            self.looking = Some(finished);
            io.run(Work::Score {
                model_dir,
                data_root,
                after: self.last,
            });
        }
    }

    /// Fails with the job, unless that failure is older than this evaluator.
    pub fn done(&mut self, scored: Scored, io: &mut Io) -> Result<(), Outcome> {
        match scored.failure {
            Some(outcome) if self.saw_no_failure => return Err(outcome),
            Some(_) => {}
            None => self.saw_no_failure |= scored.next.is_none(),
        }
        let had_finished = self.looking.take() == Some(true);
        self.sees_life = scored.is_led || scored.next.is_some();
        match scored.next {
            Some((name, result)) => {
                self.last = Some(name);
                if let Some(score) = result {
                    io.show(Telemetry::Score(score));
                }
            }
            None => {
                let is_remote = self
                    .model_dir
                    .as_ref()
                    .is_some_and(|dir| storage::is_remote(dir.as_ref()));
                let pause = if is_remote {
                    REMOTE_POLL_INTERVAL
                } else {
                    POLL_INTERVAL
                };
                (self.is_through, self.next_look) = (had_finished, io.now + pause);
            }
        }
        if self.is_through && self.last.is_none() {
            warn!(
                "no checkpoint was scored; give the evaluator a --model_dir that it shares with the leader"
            );
        }
        Ok(())
    }
}
