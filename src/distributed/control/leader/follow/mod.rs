//! `data.follow`: the leader has new files surveyed, stores its decision on each, and only then
//! deals their steps.

mod first_files;
mod lost;
mod watcher;
mod window;

use std::time::Duration;

use anyhow::Result;
use tracing::{info, warn};

use super::Term;
use crate::distributed::control::links::Links;
use crate::distributed::control::{LeaderWork, Now, ResolvedJob, seconds};
use crate::distributed::follow::{Decision, History, Verdict};
use crate::distributed::plan::Plan;
use crate::distributed::protocol::{Code, FollowStatus, Ledger, Outcome};
use crate::job::Job;
pub use first_files::FirstFiles;
use lost::LostFiles;
pub use watcher::Watcher;
use window::Window;

pub const IDLE: &str = "idle";
pub const REPLAYED: &str = "replayed";

/// Of one task, so that training need not wait for a whole backlog's survey.
const SURVEYED_AT_ONCE: usize = 64;
/// Of each list in a status.
const MAX_LISTED: usize = 100;
/// A status looks at every file, so it is kept this long for each.
const STATUS_AGE_PER_FILE: Duration = Duration::from_micros(50);

/// What is on its way to `model_dir`.
struct Storing {
    decisions: Vec<Decision>,
    /// Beside each, the survey of its file.
    surveys: Vec<Option<String>>,
    /// The plan must then have this many steps, since they were trained.
    trained: u64,
}

pub struct Follower {
    pub history: History,
    pub watcher: Watcher,
    window: Window,
    lost: LostFiles,
    storing: Option<Storing>,
    /// When there last was a step to train.
    last_busy: Now,
    /// No more files are taken. This is then the job's `stop_reason`.
    pub end: Option<&'static str>,
    /// Every kept checkpoint holds the steps before this one.
    pub held: u64,
    status: (FollowStatus, Now),
}

impl Follower {
    pub fn new(job: &ResolvedJob, decisions: Vec<Decision>, plan: &mut Plan) -> Result<Self> {
        Ok(Self {
            history: History::new(job.details.first_files(&job.job), decisions, plan)?,
            watcher: Watcher::default(),
            window: Window::default(),
            lost: LostFiles::default(),
            storing: None,
            last_busy: Now::ZERO,
            end: job.job.replay().map(|_| REPLAYED),
            held: 0,
            status: Default::default(),
        })
    }

    pub fn is_storing(&self) -> bool {
        self.storing.is_some()
    }

    /// No step from this one on may be dealt.
    pub fn gate(&self) -> u64 {
        self.window.end(&self.history)
    }

    /// While the shards are in an era whose steps are `done`.
    pub fn advance(
        &mut self,
        (job, plan): (&Job, &Plan),
        done: &Ledger,
        term: &mut Term,
        links: &mut Links,
    ) -> Result<(), Outcome> {
        let now = links.io.now;
        if let Some(window) = self.window.advance(&self.history, done) {
            term.workers.set_window(window);
        }
        let is_busy = !done.covers(0..plan.steps());
        if is_busy || self.last_busy.is_zero() {
            self.last_busy = now;
        }
        let Some(data) = job.followed().filter(|_| !self.is_storing()) else {
            return Ok(());
        };
        if done.end() > plan.steps() && plan.can_grow() {
            // A leader that did not yet know of its successor has taken more files.
            self.store(Vec::new(), done.end(), term, links);
            return Ok(());
        }
        let mut decisions = Vec::new();
        if let Some(surveyed) = self.watcher.receive(data, &self.history, term, now)? {
            let Self {
                history, watcher, ..
            } = &*self;
            for ((file, stamp), survey) in surveyed {
                let measures = survey.as_ref().map(|it| it.measures).map_err(|it| &**it);
                if let Some(verdict) = history.judge(&file, stamp, measures, &watcher.folder) {
                    let decision = Decision {
                        file,
                        stamp,
                        verdict,
                    };
                    decisions.push((decision, survey.ok().map(|it| it.survey)));
                }
            }
            let quiet = (watcher.asked_at).checked_sub(self.last_busy.max(watcher.last_arrival));
            let is_idle = (data.idle_secs.zip(quiet)).is_some_and(|(idle, it)| it >= seconds(idle));
            let has_more = watcher.has_new_files() || watcher.folder.latest.has_failed;
            if is_idle && !is_busy && !has_more && decisions.is_empty() {
                info!("no new file has come in data.idle_secs");
                self.end = Some(IDLE);
            }
        }
        let files = (&self.history, &self.watcher);
        if let Some(loss) = self.lost.lasting(job, files, done, term, now) {
            if job.replay().is_some() {
                let message = format!("data.replay needs every file as it was taken: {}", loss.1);
                return Err(Outcome::new(Code::BadInput, message));
            }
            if decisions.is_empty() {
                decisions.extend(
                    LostFiles::decide(loss.0, files, done)
                        .into_iter()
                        .map(|it| (it, None)),
                );
            }
        }
        if !decisions.is_empty() {
            self.store(decisions, 0, term, links);
        } else if self.watcher.is_due(now)
            && (self.end.is_none() || self.end == Some(IDLE) && is_busy)
        {
            let mut settled = self.watcher.settled(now);
            settled.truncate(SURVEYED_AT_ONCE);
            self.watcher
                .ask(settled, self.history.reused_names(), term, now);
        }
        Ok(())
    }

    fn store(
        &mut self,
        decisions: Vec<(Decision, Option<String>)>,
        trained: u64,
        term: &Term,
        links: &mut Links,
    ) {
        let (decisions, surveys): (Vec<_>, _) = decisions.into_iter().unzip();
        let next = self.history.decisions.len();
        term.run(LeaderWork::Decide(next, decisions.clone()), links);
        self.storing = Some(Storing {
            decisions,
            surveys,
            trained,
        });
    }

    /// For a folder that takes the place of a lost one.
    pub fn store_all(&mut self, term: &Term, links: &mut Links) {
        term.run(LeaderWork::Decide(0, self.history.decisions.clone()), links);
        self.storing = Some(Storing {
            decisions: Vec::new(),
            surveys: Vec::new(),
            trained: 0,
        });
    }

    /// Returns a line for the curves' events for each file that is not trained as it is.
    pub fn stored(
        &mut self,
        (from, stored): (usize, Vec<Decision>),
        plan: &mut Plan,
    ) -> Result<Vec<String>> {
        let Some(storing) = self.storing.take() else {
            return Ok(Vec::new());
        };
        let new = &stored[(self.history.decisions.len() - from).min(stored.len())..];
        let mut surveys = storing.surveys;
        if new != storing.decisions {
            // Another leader came first, so what is still new must be found again.
            (self.watcher, surveys) = Default::default();
        }
        let (mut surveys, mut events) = (surveys.into_iter(), Vec::new());
        for decision in new {
            let (number, survey) = (self.history.taken.len(), surveys.next().flatten());
            self.history.add(decision.clone(), plan)?;
            let path = self.watcher.folder.path(&decision.file);
            match decision.verdict {
                Verdict::Taken(measures) => {
                    info!("taking {path}: {} rows", measures.rows);
                    self.window.keep_survey(number, survey.unwrap_or_default());
                }
                Verdict::SameAs(number) | Verdict::Lost { number, .. } => self.window.renew(number),
                Verdict::SetAside(_) | Verdict::Changed => {}
            }
            if let Some(reason) = self.history.reason(&decision.file) {
                warn!("setting {path} aside: {reason}");
                events.push(format!("set {path} aside"));
            }
        }
        anyhow::ensure!(
            plan.steps() >= storing.trained || !plan.can_grow(),
            "the job has reached step {}, but the records in model_dir's segments/ end at step {}; restore that folder from a backup",
            storing.trained,
            plan.steps()
        );
        Ok(events)
    }

    pub fn status(&self, job: (&Job, &Plan), done: &Ledger) -> FollowStatus {
        (self.history).status(job, &self.watcher.folder, done, self.held, MAX_LISTED)
    }

    pub fn recent_status(&self) -> &FollowStatus {
        &self.status.0
    }

    pub fn refresh_status(&mut self, job: (&Job, &Plan), done: &Ledger, now: Now) {
        if now >= self.status.1 {
            let files = self.watcher.folder.files.len() as u32;
            self.status = (self.status(job, done), now + STATUS_AGE_PER_FILE * files);
        }
    }
}
