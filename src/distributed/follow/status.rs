//! How far behind its files a job is, and which of them it no longer needs.

use super::history::Known;
use super::{Folder, History};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{FollowStatus, Ledger, SetAside};
use crate::job::Job;

impl History {
    /// Every kept checkpoint holds the steps before `held`. The lists have at most `limit` files.
    pub fn status(
        &self,
        (job, plan): (&Job, &Plan),
        folder: &Folder,
        done: &Ledger,
        held: u64,
        limit: usize,
    ) -> FollowStatus {
        // The evaluation reads the first files again.
        let needed = if job.holds_out() { self.first_files } else { 0 };
        let unneeded = needed..self.files_before(held);
        let untrained = &self.taken[self.files_before(done.first_open())..];
        let mut times = Vec::from_iter(untrained.iter().map(|it| it.stamp.modified));
        let mut deletable = Vec::new();
        for (file, &stamp) in &folder.files {
            times.extend(self.is_new(file, stamp).then_some(stamp.modified));
            if let Some(&Known::Taken(number, known)) = self.names.get(file) {
                let is_held = unneeded.contains(&number) && !self.taken[number].is_lost();
                deletable.extend((is_held && known == stamp).then_some((number, file)));
            }
        }
        deletable.sort_unstable();
        let now = folder.latest.now;
        let oldest = times.iter().copied().fold(now, u64::min);
        let set_aside = self.reasons.iter().map(|(file, reason)| SetAside {
            file: folder.path(file),
            reason: reason.to_string(),
        });
        FollowStatus {
            files: self.taken.len() as u64,
            untrained_files: untrained.len() as u64,
            untrained_rows: plan.rows_in(&Ledger::from(0..plan.steps()).without(done)),
            arriving_files: (times.len() - untrained.len()) as u64,
            lag_seconds: ((now - oldest) / 1_000_000) as f64 / 1e3,
            set_aside_files: self.reasons.len() as u64,
            set_aside: set_aside.take(limit).collect(),
            deletable_files: deletable.len() as u64,
            deletable: Vec::from_iter(deletable.iter().take(limit).map(|it| folder.path(it.1))),
            problems: folder.latest.problems.clone(),
        }
    }
}
