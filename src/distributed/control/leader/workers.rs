//! The processes that follow this leader, and what each has been told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cluster::Identity;
use crate::distributed::control::Now;
use crate::distributed::control::assignment::StepAssignment;
use crate::distributed::control::links::Links;
use crate::distributed::control::process::role_works;
use crate::distributed::protocol::{
    AuxTask, Era, JobAssignment, LinkId, Message, Peer, Report, Segment, StepRange, WorkAssignment,
};
use crate::job::Job;

const MAX_NAMED: usize = 4;
/// Of a worker's pause between two routine reports, so that a large cluster sends no more than a small one.
const REPORT_MILLIS_PER_WORKER: u64 = 8;

/// The segments whose steps may be dealt now.
#[derive(Default)]
pub struct SegmentWindow {
    /// Every step before this one is done.
    pub from: u64,
    pub segments: Arc<Vec<Arc<Segment>>>,
}

#[derive(Default)]
pub struct WorkerState {
    pub peer: Peer,
    pub report: Report,
    pub share: StepAssignment,
    /// When the share last changed.
    pub shared_at: Now,
    pub aux_task: Option<AuxTask>,
    pub watch_task: Option<AuxTask>,
    /// False until it has the job, and for a process that only leads.
    pub works: bool,
    pub warned_idle: bool,
    /// Its share is a copy of another's.
    pub is_backup: bool,
    /// What puts its clock on the same scale as the others', while it has work.
    pub clock_offset: Option<i64>,
    pub clock_limit: Option<u64>,
    has_job: bool,
    sent: WorkAssignment,
    sent_segments: Arc<Vec<Arc<Segment>>>,
}

impl WorkerState {
    pub fn can_train(&self) -> bool {
        self.works && self.report.ready && self.report.reaches_shards && !self.is_stuck()
    }

    fn is_stuck(&self) -> bool {
        self.report.stuck_reading || self.report.stuck_computing
    }

    pub fn has_confirmed_assignment(&self) -> bool {
        self.report.version == self.sent.version
    }
}

#[derive(Default)]
pub struct Workers {
    by_link: BTreeMap<LinkId, WorkerState>,
    /// Those that may have changed or gone since the dealer looked, and since their last assignment.
    /// So an event costs the leader no walk over all workers.
    undealt: BTreeSet<LinkId>,
    unsent: BTreeSet<LinkId>,
    sent_era: Option<Era>,
    pub seen: BTreeSet<Identity>,
    /// Those that left because of an error.
    pub failed: BTreeSet<Identity>,
    window: SegmentWindow,
    assigned_job: Option<(JobAssignment, Job)>,
}

impl Workers {
    pub fn join(&mut self, link: LinkId, peer: Peer) {
        self.seen.insert(peer.identity());
        self.failed.remove(&peer.identity());
        let worker = WorkerState {
            peer,
            ..WorkerState::default()
        };
        self.by_link.insert(link, worker);
        self.touch(link);
    }

    fn touch(&mut self, link: LinkId) {
        self.undealt.insert(link);
        self.unsent.insert(link);
    }

    pub fn take_undealt(&mut self) -> BTreeSet<LinkId> {
        std::mem::take(&mut self.undealt)
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.by_link.keys().copied()
    }

    pub fn get(&self, link: LinkId) -> Option<&WorkerState> {
        self.by_link.get(&link)
    }

    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut WorkerState> {
        self.touch(link);
        self.by_link.get_mut(&link)
    }

    pub fn set_window(&mut self, window: SegmentWindow) {
        self.window = window;
        self.unsent.extend(self.by_link.keys());
    }

    pub fn iter(&self) -> impl Iterator<Item = &WorkerState> {
        self.by_link.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut WorkerState> {
        self.undealt.extend(self.by_link.keys());
        self.iter_to_assign()
    }

    /// For changes that do not concern the dealer.
    pub fn iter_to_assign(&mut self) -> impl Iterator<Item = &mut WorkerState> {
        self.unsent.extend(self.by_link.keys());
        self.by_link.values_mut()
    }

    pub fn remove(&mut self, link: LinkId) -> Option<WorkerState> {
        self.touch(link);
        self.by_link.remove(&link)
    }

    pub fn hang_up(&mut self, links: &mut Links) {
        for link in std::mem::take(&mut self.by_link).into_keys() {
            links.close(link, "no longer leading");
        }
    }

    pub fn has_worker(&self) -> bool {
        self.iter().any(|worker| worker.works)
    }

    pub fn trainers(&self) -> usize {
        self.iter().filter(|worker| worker.can_train()).count()
    }

    /// Names those that have work.
    pub fn busy(&self) -> String {
        let busy = self
            .iter()
            .filter(|f| f.share != StepAssignment::Nothing || f.aux_task.is_some() || f.is_stuck());
        let mut names: Vec<_> = busy.map(|worker| worker.peer.to_string()).collect();
        if names.len() > MAX_NAMED {
            let more = names.split_off(MAX_NAMED).len();
            names.push(format!("{more} more"));
        }
        if names.is_empty() {
            "a worker that reaches its data and every shard".into()
        } else {
            names.join(", ")
        }
    }

    pub fn assign_job(&mut self, assigned_job: JobAssignment, job: Job) {
        self.assigned_job = Some((assigned_job, job));
        for worker in self.iter_mut() {
            worker.has_job = false;
        }
    }

    pub fn send_jobs(&mut self, links: &mut Links) {
        let Some((assigned_job, job)) = &self.assigned_job else {
            return;
        };
        for &link in &self.unsent {
            let Some(worker) = self.by_link.get_mut(&link).filter(|it| !it.has_job) else {
                continue;
            };
            self.undealt.insert(link);
            worker.has_job = true;
            worker.works = role_works(worker.peer.identity().role, job);
            links.reply(link, Message::JobAssignment(assigned_job.clone()));
        }
    }

    pub fn send_assignments(&mut self, era: Option<Era>, links: &mut Links) {
        if std::mem::replace(&mut self.sent_era, era) != era {
            self.unsent.extend(self.by_link.keys());
        }
        let report_millis = self.by_link.len() as u64 * REPORT_MILLIS_PER_WORKER;
        for link in std::mem::take(&mut self.unsent) {
            let Some(worker) = self.by_link.get_mut(&link) else {
                continue;
            };
            let (known, window) = (&worker.sent_segments, &self.window);
            if worker.works && !Arc::ptr_eq(known, &window.segments) {
                for segment in window.segments.iter() {
                    if !known.iter().any(|known| Arc::ptr_eq(known, segment)) {
                        links.reply(link, Message::Segment(Segment::clone(segment)));
                    }
                }
                worker.sent_segments = window.segments.clone();
            }
            let (sent, share) = (&mut worker.sent, &worker.share);
            let steps = share.ranges().iter().cloned().map(StepRange::from);
            let is_known = (sent.era, sent.clock_limit, &sent.aux_task)
                == (era, worker.clock_limit, &worker.aux_task)
                && (&sent.watch_task, sent.segments_from) == (&worker.watch_task, window.from)
                && sent.lanes == share.lanes()
                && steps.clone().eq(sent.steps.iter().copied());
            if !is_known {
                *sent = WorkAssignment {
                    version: sent.version + 1,
                    era,
                    steps: steps.collect(),
                    lanes: share.lanes().to_vec(),
                    clock_limit: worker.clock_limit,
                    aux_task: worker.aux_task.clone(),
                    watch_task: worker.watch_task.clone(),
                    segments_from: window.from,
                    report_millis,
                };
                links.reply(link, Message::WorkAssignment(sent.clone()));
            }
        }
    }
}
