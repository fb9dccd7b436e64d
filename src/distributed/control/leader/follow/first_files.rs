//! A new job with `data.follow` waits until it has files from which a survey can be made.

use tracing::{info, warn};

use super::watcher::{Arrival, Watcher};
use crate::distributed::control::leader::Term;
use crate::distributed::control::{Now, seconds};
use crate::distributed::follow::{History, listed_file};
use crate::distributed::protocol::{AuxKind, Code, Outcome};
use crate::job::DataSpec;

pub struct FirstFiles {
    pub watcher: Watcher,
    /// The surveys of `data.eval`.
    others: Vec<AuxKind>,
    tried: Vec<Arrival>,
    /// It found nothing at first, so nobody may be there to see an error.
    has_waited: bool,
}

impl FirstFiles {
    pub fn new(others: Vec<AuxKind>, now: Now) -> Self {
        let mut watcher = Watcher::default();
        watcher.last_arrival = now;
        Self {
            watcher,
            others,
            tried: Vec::new(),
            has_waited: false,
        }
    }

    /// Gives the survey's tasks, once there are files that have not been tried as they are.
    pub fn advance(
        &mut self,
        data: &DataSpec,
        term: &mut Term,
        now: Now,
    ) -> Result<Option<Vec<AuxKind>>, Outcome> {
        if self.watcher.is_due(now) {
            self.watcher.ask(Vec::new(), Vec::new(), term, now);
        }
        if (self.watcher.receive(data, &History::default(), term, now)?).is_none() {
            return Ok(None);
        }
        let (watcher, listed_at) = (&self.watcher, self.watcher.asked_at);
        let mut settled = watcher.settled(listed_at);
        let is_settling = watcher.settled(Now::MAX).len() > settled.len();
        settled.retain(|(_, stamp)| stamp.size > 0);
        settled.sort_by(|a, b| a.0.cmp(&b.0));
        if !settled.is_empty() && settled != self.tried {
            let files = settled
                .iter()
                .map(|(file, stamp)| listed_file(file, *stamp));
            let tasks = files.map(AuxKind::SurveyFirstFile);
            let tasks = tasks.chain(self.others.iter().cloned()).collect();
            self.tried = settled;
            return Ok(Some(tasks));
        }
        if is_settling {
            return Ok(None);
        }
        let paths = data.train.join(", ");
        if !std::mem::replace(&mut self.has_waited, true) {
            info!("waiting for a first file in {paths}");
        }
        match data.idle_secs {
            Some(idle) if listed_at >= watcher.last_arrival + seconds(idle) => {
                let message = format!(
                    "no file to begin with came to {paths} in {idle} s; check data.train, or raise data.idle_secs"
                );
                Err(Outcome::new(Code::BadInput, message))
            }
            _ => Ok(None),
        }
    }

    /// If no file that was there at the start fits the job, the mistake is most likely the job's.
    pub fn not_merged(&self, cause: Option<String>) -> Result<(), Outcome> {
        match cause {
            Some(cause) if !self.has_waited => return Err(Outcome::new(Code::BadInput, cause)),
            Some(cause) => warn!("waiting for more files, since the job cannot begin: {cause}"),
            None => {}
        }
        Ok(())
    }
}
