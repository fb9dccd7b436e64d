//! Does the work that `control` asks for. It may block, and decides nothing.

mod evaluator;
mod leader;
mod member;
mod shard;

use std::sync::Arc;

use parking_lot::Mutex;

use crate::checkpoint::ModelDir;
use crate::control::{Done, Kit, Work};
use crate::storage::{self, Storage};

type Open = dyn Fn(&str) -> Arc<dyn Storage> + Send + Sync;

pub struct Host {
    open: Box<Open>,
    random: Box<dyn Fn() -> u64 + Send + Sync>,
    tenure: Mutex<Option<Arc<leader::Tenure>>>,
    scoring: Mutex<Option<Arc<Kit>>>,
    slowdown: f64,
}

impl Host {
    pub fn on_disk(slowdown: f64) -> Self {
        let random = || getrandom::u64().expect("the system gave random numbers at the start");
        Self {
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
            tenure: Mutex::default(),
            scoring: Mutex::default(),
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
        match work {
            Work::Shard(task) => Done::Shard(self.for_shard(task)),
            Work::Member(token, work) => Done::Member(token, member::run(work, self.slowdown)),
            Work::Leader(term, work) => Done::Leader(term, self.for_leader(term, work)),
            Work::Score {
                model_dir,
                data_root,
                after,
            } => Done::Scored(self.score(&model_dir, data_root, after)),
            Work::SeeIfFinished {
                model_dir,
                job,
                sets,
            } => Done::Finished(
                self.has_finished(&model_dir, job.as_deref(), &sets)
                    .unwrap_or(false),
            ),
        }
    }
}
