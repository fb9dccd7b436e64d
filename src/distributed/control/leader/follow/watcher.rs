//! Has a worker list `data.train` again and again, and tells when a file has settled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracing::warn;

use crate::cluster::Identity;
use crate::distributed::control::leader::Term;
use crate::distributed::control::leader::workers::WorkerState;
use crate::distributed::control::{Now, seconds};
use crate::distributed::follow::{
    FileKey, Findings, Folder, History, Stamp, Surveyed, listed_file,
};
use crate::distributed::protocol::{AuxKind, Code, Outcome, Watch};
use crate::job::DataSpec;

/// The rest between two listings is at least so many times what one takes.
const REST_PER_LISTING: u32 = 4;
/// A file that is set aside is surveyed again after this, and then ever more seldom, since the cause
/// may have been its permissions or the network.
const FIRST_RETRY: Duration = Duration::from_secs(15);
const RETRY_GROWTH: u32 = 4;
/// A survey that is slower goes to another worker too.
const LEAST_BYTES_PER_SECOND: u64 = 1 << 20;
const MAX_REMEMBERED_PROBLEMS: usize = 1000;

pub type Arrival = (FileKey, Stamp);

struct Pending {
    due: Now,
    /// Surveys that have found it bad as it is now.
    failures: u32,
    /// By this leader, whose job may allow more than an earlier one's.
    is_surveyed: bool,
}

#[derive(Default)]
pub struct Watcher {
    pub folder: Folder,
    /// The files to survey, each once it has been unchanged until it is due.
    pending: BTreeMap<FileKey, Pending>,
    /// The files that the task under way surveys.
    asked: Option<Vec<Arrival>>,
    pub asked_at: Now,
    /// The latest listing shows nothing earlier than this.
    pub listed_at: Now,
    next_listing: Now,
    /// When a listing last had a new or changed file.
    pub last_arrival: Now,
    /// The workers that could not list. Another may have a better view.
    passed_over: BTreeSet<Identity>,
    logged: BTreeSet<String>,
}

impl Watcher {
    pub fn is_asking(&self) -> bool {
        self.asked.is_some()
    }

    pub fn is_due(&self, now: Now) -> bool {
        !self.is_asking() && now >= self.next_listing
    }

    pub fn has_new_files(&self) -> bool {
        self.pending.values().any(|file| !file.is_surveyed)
    }

    /// The files that are due by then: new ones first, the oldest ahead.
    pub fn settled(&self, by: Now) -> Vec<Arrival> {
        let due = self.pending.iter().filter(|(_, it)| it.due <= by);
        let mut due = Vec::from_iter(due.map(|(file, it)| (it, file, self.folder.files[file])));
        due.sort_by_key(|(it, _, stamp)| (it.failures, stamp.modified));
        Vec::from_iter(
            due.into_iter()
                .map(|(_, file, stamp)| (file.clone(), stamp)),
        )
    }

    pub fn ask(
        &mut self,
        survey: Vec<Arrival>,
        reused_names: Vec<String>,
        term: &mut Term,
        now: Now,
    ) {
        term.watch.replace(vec![AuxKind::Watch(Watch {
            survey: Vec::from_iter(survey.iter().map(|(file, stamp)| listed_file(file, *stamp))),
            since: self.folder.latest.digest,
            reused_names,
        })]);
        (self.asked, self.asked_at) = (Some(survey), now);
    }

    fn may_ask(&self, worker: &WorkerState) -> bool {
        worker.works && !self.passed_over.contains(&worker.peer.identity())
    }

    /// The one that is asked while it answers.
    pub fn worker<'a>(&self, term: &'a Term) -> Option<&'a WorkerState> {
        (term.workers.iter()).find(|worker| self.may_ask(worker) && worker.report.ready)
    }

    pub fn deal(&mut self, term: &mut Term, now: Now, patience: Duration) {
        if !term.workers.iter().any(|worker| self.may_ask(worker)) {
            self.passed_over.clear();
        }
        let surveyed = self.asked.as_deref().unwrap_or_default();
        let bytes: u64 = surveyed.iter().map(|(_, stamp)| stamp.size).sum();
        term.watch.deal(
            &mut term.workers,
            |worker| &mut worker.watch_task,
            |worker| self.may_ask(worker) && (worker.report.ready || surveyed.is_empty()),
            now,
            patience + Duration::from_secs(bytes / LEAST_BYTES_PER_SECOND),
        );
    }

    /// Once the task is answered, gives the surveys of the files that have not changed meanwhile.
    #[expect(clippy::type_complexity, reason = "it is used in one place")]
    pub fn receive(
        &mut self,
        data: &DataSpec,
        history: &History,
        term: &mut Term,
        now: Now,
    ) -> Result<Option<Vec<(Arrival, Result<Surveyed, String>)>>, Outcome> {
        let (Some(answer), Some(asked)) = (term.watch.gathered.pop(), &mut self.asked) else {
            return Ok(None);
        };
        let Findings { surveyed, listing } =
            (answer.parse()).map_err(|error| Outcome::from_error(Code::Failed, &error))?;
        let mut surveyed = Vec::from_iter(std::mem::take(asked).into_iter().zip(surveyed));
        let least_rest = (now - self.asked_at) * REST_PER_LISTING * u32::from(surveyed.is_empty());
        if listing.has_failed || listing.folders.iter().all(|(_, is_seen)| !is_seen) {
            let asked = term.workers.iter().filter(|it| it.watch_task.is_some());
            (self.passed_over).extend(asked.map(|worker| worker.peer.identity()));
        }
        self.log(&listing.problems);
        for file in self.folder.update(listing) {
            self.notice(file, history, now + seconds(data.settle_secs()), now);
        }
        surveyed.retain(|((file, stamp), _)| self.folder.files.get(file) == Some(stamp));
        for ((file, _), survey) in &surveyed {
            let failures = self.pending.remove(file).map_or(0, |it| it.failures);
            if survey.is_err() && !history.was_taken(file) {
                let due = now + FIRST_RETRY.saturating_mul(RETRY_GROWTH.saturating_pow(failures));
                let failures = failures + 1;
                self.pending.insert(
                    file.clone(),
                    Pending {
                        due,
                        failures,
                        is_surveyed: true,
                    },
                );
            }
        }
        let dues = self.pending.values().map(|file| file.due);
        let dues = dues.filter(|&due| due > self.asked_at || !surveyed.is_empty());
        self.next_listing = dues.fold(now + seconds(data.poll_secs()).max(least_rest), Now::min);
        (self.asked, self.listed_at) = (None, self.asked_at);
        Ok(Some(surveyed))
    }

    /// A file that is new to this leader, changed or gone.
    fn notice(&mut self, file: FileKey, history: &History, settled: Now, now: Now) {
        self.pending.remove(&file);
        let Some(&stamp) = self.folder.files.get(&file) else {
            return;
        };
        let (due, failures) = match history.is_new(&file, stamp) {
            true => (settled, 0),
            // The job may allow more bad rows by now.
            false if history.is_set_aside(&file) => (settled, 1),
            false => return,
        };
        if failures == 0 {
            self.last_arrival = now;
        }
        if !stamp.is_open {
            self.pending.insert(
                file,
                Pending {
                    due,
                    failures,
                    is_surveyed: false,
                },
            );
        }
    }

    fn log(&mut self, problems: &[String]) {
        if problems.is_empty() {
            self.logged.clear();
        }
        for problem in problems {
            if self.logged.len() < MAX_REMEMBERED_PROBLEMS && self.logged.insert(problem.clone()) {
                warn!("data.train: {problem}");
            }
        }
    }
}
