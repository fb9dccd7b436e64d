//! When a process sets out to lead, and with what.

use std::time::Duration;

use tracing::info;

use super::Process;
use crate::distributed::control::leader::Leader;
use crate::distributed::control::links::{Signal, Target};
use crate::distributed::control::worker::Worker;
use crate::distributed::control::{Halt, Now, Opening, seconds};
use crate::distributed::protocol::{Code, Outcome};

/// Time for a restarted leader to return before a worker takes its place.
const TAKEOVER_GRACE: Duration = Duration::from_secs(2);
/// The same before any leader has brought the job to the shards. The first leader may just be late,
/// and only it may have the `model_dir` that the user means.
const UNCLAIMED_GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Candidacy {
    pub terms: u64,
    not_before: Now,
    /// Terms in a row that ended before their claim, with no other leader in between.
    failed_terms: u32,
    /// It has resigned once because the shards knew of a job that `model_dir` had not yet shown.
    was_outdated: bool,
    /// After SIGTERM it stands only once.
    pub has_stood_while_leaving: bool,
}

impl Process {
    pub(super) fn stand_for_leader(&mut self) {
        let Some(worker) = &self.worker else { return };
        if worker.is_led() {
            self.candidacy.failed_terms = 0;
        }
        if self.leader.is_some() || self.evaluator.is_some() {
            return;
        }
        let Some(opening) = self.due_opening(worker) else {
            return;
        };
        if opening.is_takeover {
            info!("the leader is gone; offering to take its place");
        }
        self.candidacy.terms += 1;
        let mut leader = Leader::new(
            self.candidacy.terms,
            opening,
            worker.shards().to_vec(),
            worker.known_leaders().clone(),
            &self.settings,
            &mut self.links,
        );
        if self.ending.is_some() {
            self.candidacy.has_stood_while_leaving = true;
            leader.stop(self.links.io.now);
        }
        self.leader = Some(leader);
    }

    fn due_opening(&self, worker: &Worker) -> Option<Opening> {
        let (settings, candidacy, now) = (&self.settings, &self.candidacy, self.links.io.now);
        let vacant = (worker.vacant_since())
            .filter(|_| worker.reaches_shards(&self.links))
            .map(|since| now - since);
        let (assigned, stored) = worker.assigned_job().unzip();
        let (running, stored) = (worker.job(), stored.flatten());
        // The rest of the wait for a leader is left for the takeover.
        let last_grace = seconds(self.links.io.timeouts.peer_secs) / 2;
        let is_due = if self.ending.is_some() {
            self.may_have_to_save() && worker.is_save_awaited() && vacant.is_some()
        } else if now < candidacy.not_before {
            false
        } else if settings.is_chief && candidacy.terms == 0 {
            // Without a model_dir, shard 0 says whether a running job has one.
            settings.model_dir.is_some() || worker.has_cluster_state()
        } else if settings.is_chief {
            vacant.is_some()
        } else if running.is_some() {
            vacant >= Some(TAKEOVER_GRACE)
        } else if candidacy.terms == 0 && (settings.job.is_some() || stored.is_some()) {
            vacant >= Some(UNCLAIMED_GRACE.min(last_grace))
        } else {
            // The stored job may lack changes that the absent leader was given.
            vacant >= Some(last_grace)
        };
        if !is_due {
            return None;
        }
        let known = (running.map(|job| (&job.id, &job.model_dir)))
            .or(stored.map(|job| (&job.id, &job.model_dir)));
        let (job_id, model_dir) = known.unzip();
        let model_dir = settings.model_dir.as_ref().or(model_dir).cloned();
        let mut opening = Opening {
            model_dir,
            job: settings.job.clone(),
            sets: Vec::new(),
            is_takeover: !settings.is_chief,
            job_id: job_id.filter(|_| !settings.is_chief).cloned(),
            may_begin: settings.is_chief,
            is_running: running.map(|_| true),
            data_root: settings.data_root.clone(),
            has_data: settings.job.as_ref().is_some_and(|job| settings.works(job)),
            cluster: match worker.shards()[0].address.as_str() {
                "" => format!("process {:016x}", settings.incarnation),
                address => address.to_owned(),
            },
        };
        match (running, stored) {
            _ if settings.is_chief => return Some(opening),
            (Some(_), _) => opening.job = None,
            (None, Some(_)) => opening.job = opening.job.or(assigned.cloned()),
            // A folder without a job may just not be the leader's, unless that had none either.
            (None, None) => {
                let is_new = assigned.is_some() || vacant >= Some(last_grace);
                opening.may_begin = is_new && settings.join.is_none();
                opening.sets.clone_from(&settings.sets);
            }
        }
        opening.model_dir.is_some().then_some(opening)
    }

    /// If the leader dies while the whole job is stopping, a worker makes the last checkpoint.
    pub(super) fn may_have_to_save(&self) -> bool {
        let can_lead =
            |worker: &Worker| worker.job().is_some() && worker.reaches_shards(&self.links);
        matches!(&self.ending, Some((outcome, _)) if outcome.code == Code::Terminated)
            && self.evaluator.is_none()
            && !self.candidacy.has_stood_while_leaving
            && self.worker.as_ref().is_some_and(can_lead)
    }

    /// A term has ended, and the job has not. Bounds the wait of one that can never lead.
    pub(super) fn resigned(&mut self, had_claimed: bool, reason: &str) {
        let (candidacy, limit) = (&mut self.candidacy, self.links.io.timeouts.peer_secs);
        candidacy.not_before = self.links.io.now + TAKEOVER_GRACE;
        candidacy.failed_terms = if had_claimed {
            0
        } else {
            candidacy.failed_terms + 1
        };
        self.alone.end();
        if TAKEOVER_GRACE * candidacy.failed_terms.saturating_sub(1) > seconds(limit) {
            let message = format!(
                "gave up after {limit} s (timeouts.peer_secs) without a leader, since this process \
                 cannot lead: {reason}"
            );
            self.give_up(Outcome::new(Code::PeerAway, message));
        }
    }

    /// A shard has refused the leader, since it belongs to the job in `model_dir`.
    pub(super) fn met_other_job(&mut self, target: Target, model_dir: &str, outcome: Outcome) {
        let is_outdated = self.settings.model_dir.as_deref() == Some(model_dir)
            && self.leader.as_ref().is_some_and(Leader::is_beginning_job)
            && !std::mem::replace(&mut self.candidacy.was_outdated, true);
        self.with_leader(|leader, links| match is_outdated {
            true => Err(Halt::Resign(format!(
                "the shards already have a job in {model_dir}"
            ))),
            false => leader.shard_signal(Signal::Failed(target, outcome), links),
        });
    }
}
