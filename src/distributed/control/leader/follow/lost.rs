//! A taken file that was deleted or changed too early. Its steps would hold up all later ones, so they
//! are given up. For any other cause, which may pass, the job waits.

use std::collections::BTreeSet;

use crate::distributed::control::leader::Term;
use crate::distributed::control::leader::workers::WorkerState;
use crate::distributed::control::{Now, seconds};
use crate::distributed::follow::{Decision, History};
use crate::distributed::protocol::Ledger;
use crate::job::Job;

use super::watcher::Watcher;

#[derive(Default)]
pub struct LostFiles {
    /// Since when no worker has been able to read.
    since: Option<Now>,
}

impl LostFiles {
    /// The taken file that the watching worker cannot read, and why, once that has lasted.
    pub fn lasting<'a>(
        &mut self,
        job: &Job,
        (history, watcher): (&History, &Watcher),
        done: &Ledger,
        term: &'a Term,
        now: Now,
    ) -> Option<(usize, &'a str)> {
        let is_blocked = |worker: &WorkerState| !worker.can_train();
        let blocked = (watcher.worker(term)).filter(|_| term.workers.iter().all(is_blocked));
        let found = blocked.and_then(|worker| {
            let unreadable = worker.report.unreadable.as_ref()?;
            let number = history.files_before(unreadable.first_step);
            let taken = history.taken.get(number)?;
            // An unmounted volume is a folder that is away, or empty.
            let is_in_sight = job.replay().is_some() || watcher.folder.would_show(&taken.file);
            (is_in_sight && taken.untrained(done).count() > 0)
                .then_some((number, &*unreadable.cause))
        });
        self.since = found.and(self.since.or(Some(now)));
        // A worker that is away may have the file.
        let present = term
            .workers
            .iter()
            .filter(|it| it.report.unreadable.is_some());
        let limit = match present.count() >= term.listed_workers(job) {
            true => job.timeouts.read_secs,
            false => job.timeouts.peer_secs,
        };
        let since = self.since?;
        let is_listed = job.replay().is_some() || watcher.listed_at > since;
        found.filter(|_| is_listed && now - since >= seconds(limit))
    }

    /// Gives up that file and the later ones, as far as they are gone or changed.
    pub fn decide(
        first: usize,
        (history, watcher): (&History, &Watcher),
        done: &Ledger,
    ) -> Vec<Decision> {
        let folder = &watcher.folder;
        // A file that was moved has kept these.
        let listed = folder.files.values().map(|it| (it.size, it.modified));
        let listed = BTreeSet::from_iter(listed);
        let losses = (first..).zip(&history.taken[first..]);
        let losses = losses.filter_map(|(number, taken)| {
            let cause = match folder.files.get(&taken.file) {
                _ if done.covers(taken.steps.clone()) || taken.untrained(done).count() == 0 => {
                    return None;
                }
                _ if !folder.would_show(&taken.file) => return None,
                None if watcher.has_new_files()
                    && listed.contains(&(taken.stamp.size, taken.stamp.modified)) =>
                {
                    return None;
                }
                None => "it was deleted before every kept checkpoint held it",
                Some(&stamp) if stamp != taken.stamp && !history.is_new(&taken.file, stamp) => {
                    "it was changed after it was taken"
                }
                Some(_) => return None,
            };
            Some(history.loss(number, done, cause))
        });
        losses.collect()
    }
}
