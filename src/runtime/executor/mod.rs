//! Does the work that `control` asks for. It may block, and decides nothing.

mod claim;
mod evaluator;
mod follow;
mod leader;
mod rehearsal;
mod reopen;
mod resolve;
mod shard;
mod worker;

use std::sync::Arc;

use parking_lot::Mutex;

use crate::data::Lister;
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::control::{Done, Halt, LeaderDone, Work};
use crate::distributed::protocol::{Code, Outcome};
use crate::engine::Python;
use crate::storage::{self, Storage};
use crate::warm_start::Source;
use crate::worker::WorkerContext;
pub use follow::replayed;
pub use rehearsal::rehearse;
pub use reopen::{begins_anew, open_record, reopen};

type Open = dyn Fn(&str) -> Arc<dyn Storage> + Send + Sync;

pub struct Executor {
    open: Box<Open>,
    random: Box<dyn Fn() -> u64 + Send + Sync>,
    claimed: Mutex<Option<Arc<claim::ClaimedDir>>>,
    /// Of a warm start, from the opening of `model_dir` until it is used.
    source: Mutex<Option<Source>>,
    scoring: Mutex<Option<Arc<WorkerContext>>>,
    lister: Mutex<Lister>,
    pub python: Python,
    /// Computing takes this many times as long as it would.
    slowdown: f64,
}

impl Executor {
    pub fn on_disk(python: Python, slowdown: f64) -> Self {
        let random = || getrandom::u64().expect("the system gave random numbers at the start");
        Self {
            python,
            slowdown,
            ..Self::new(|path| storage::open(path.as_ref()), random)
        }
    }

    pub fn new(
        open: impl Fn(&str) -> Arc<dyn Storage> + Send + Sync + 'static,
        random: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Self {
        Self {
            open: Box::new(open),
            random: Box::new(random),
            claimed: Mutex::default(),
            source: Mutex::default(),
            scoring: Mutex::default(),
            lister: Mutex::default(),
            python: Python::default(),
            slowdown: 1.0,
        }
    }

    fn model_dir(&self, path: &str) -> ModelDir {
        ModelDir::new((self.open)(path))
    }

    fn random_name(&self) -> String {
        format!("{:016x}{:016x}", (self.random)(), (self.random)())
    }

    pub fn run(&self, work: Work) -> Done {
        let outages = storage::outages();
        let mut done = self.dispatch(work);
        // A store that stayed away is nobody's mistake, and the same command may succeed later.
        if let Done::Worker(_, Err(outcome))
        | Done::Leader(_, Err(Halt::Fail(outcome)) | Ok(LeaderDone::NotSummarised(outcome)))
        | Done::Scored(Err(outcome)) = &mut done
            && storage::outages() > outages
        {
            outcome.code = Code::PeerAway;
        }
        done
    }

    fn dispatch(&self, work: Work) -> Done {
        match work {
            Work::Shard(task) => Done::Shard(self.for_shard(task)),
            Work::Worker(token, work) => Done::Worker(token, self.for_worker(work)),
            Work::Leader(term, work) => Done::Leader(term, self.for_leader(term, work)),
            Work::Score {
                model_dir,
                data_root,
                after,
            } => Done::Scored(
                self.score(&model_dir, data_root, after)
                    .map_err(|error| Outcome::from_error(Code::BadInput, &error)),
            ),
            Work::SeeIfFinished {
                model_dir,
                job,
                sets,
                data_root,
                is_newcomer,
            } => Done::Finished(
                self.has_finished(&model_dir, job.as_deref(), &sets, data_root, is_newcomer)
                    .unwrap_or(false),
            ),
        }
    }
}
