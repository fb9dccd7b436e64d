//! `data.follow`: a job that trains each new file as it arrives. See `docs/follow.md`.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::{DataSpec, FeatureType, Job, OptimizerSpec, ScheduleKind, ScheduleSpec};
use crate::storage::{check_scheme, join};

const SETTLE_SECS: f64 = 1.0;
const POLL_SECS: f64 = 0.5;
const LEAST_POLL_SECS: f64 = 0.01;

impl DataSpec {
    pub fn settle_secs(&self) -> f64 {
        self.settle_secs.unwrap_or(SETTLE_SECS)
    }

    pub fn poll_secs(&self) -> f64 {
        self.poll_secs.unwrap_or(POLL_SECS)
    }
}

impl Job {
    /// The `data` section, if its files are followed.
    pub fn followed(&self) -> Option<&DataSpec> {
        self.data.as_ref().filter(|data| data.follow)
    }

    pub fn follows(&self) -> bool {
        self.followed().is_some()
    }

    /// The `model_dir` whose files it trains again.
    pub fn replay(&self) -> Option<&str> {
        self.followed()?.replay.as_deref()
    }

    /// The job without its followed paths, whose files come and go.
    pub fn with_fixed_files(&self) -> Self {
        let mut job = self.clone();
        if let Some(data) = job.data.as_mut().filter(|data| data.follow) {
            data.train.clear();
        }
        job
    }

    /// Makes the paths of other models start from the job file's folder.
    pub fn anchor(&mut self, folder: &Path) {
        if let Some(spec) = &mut self.warm_start {
            spec.anchor(folder);
        }
        if let Some(path) = self.data.as_mut().and_then(|data| data.replay.as_mut()) {
            *path = join(folder, &*path).to_string_lossy().into_owned();
        }
    }

    pub(super) fn validate_follow(&self) -> Result<()> {
        let Some(data) = &self.data else {
            return Ok(());
        };
        let times = [
            ("settle_secs", data.settle_secs, 0.0),
            ("poll_secs", data.poll_secs, LEAST_POLL_SECS),
            ("idle_secs", data.idle_secs, 0.0),
        ];
        let given = times.iter().filter(|(_, secs, _)| secs.is_some());
        let mut keys = (given.map(|(key, ..)| *key)).chain(data.replay.as_ref().map(|_| "replay"));
        if let (false, Some(key)) = (data.follow, keys.next()) {
            bail!("data.{key} applies only with data.follow; set that to true, or remove it");
        }
        if !data.follow {
            return Ok(());
        }
        for (key, secs, least) in times {
            if let Some(secs) = secs.filter(|&secs| secs < least) {
                bail!("data.{key} is {secs}; use {least} or more");
            }
        }
        if let Some(path) = &data.replay {
            check_scheme(path.as_ref())?;
        }
        let mut images = (self.features.iter()).filter(|it| it.kind == FeatureType::Image);
        ensure!(
            images.all(|feature| feature.reads_image_files()),
            "data.follow cannot follow IDX files, which come in pairs; use tables of paths and labels"
        );
        self.refuse_what_needs_an_end()
    }

    fn refuse_what_needs_an_end(&self) -> Result<()> {
        let evaluate = &self.evaluate;
        let keys = [
            ("evaluate.keep_best", evaluate.keep_best),
            ("evaluate.early_stopping", evaluate.early_stopping.is_some()),
            (
                "evaluate.reduce_on_plateau",
                evaluate.reduce_on_plateau.is_some(),
            ),
            ("train.refit_epochs", self.train.refit_epochs.is_some()),
        ];
        if let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set) {
            bail!("{key} needs a job that ends, and data.follow has no end; {CURE}");
        }
        refuse_decay("optimizer", &self.optimizer)?;
        let local = self.train.local_optimizer.as_ref();
        local.map_or(Ok(()), |it| refuse_decay("train.local_optimizer", it))
    }
}

const CURE: &str = "remove it, or have the job written by gradwell init --follow";

fn refuse_decay(key: &str, section: &OptimizerSpec) -> Result<()> {
    ensure!(
        !section.schedule.as_ref().is_some_and(decays_away),
        "{key}.schedule decays away, so with data.follow later files would teach nothing; {CURE}. A \
         cosine with decay_steps and a final_factor above 0 is allowed"
    );
    let mut groups = section.groups.iter().enumerate();
    groups.try_for_each(|(at, group)| refuse_decay(&format!("{key}.groups[{at}]"), group))
}

fn decays_away(schedule: &ScheduleSpec) -> bool {
    match schedule.kind {
        ScheduleKind::Constant => false,
        ScheduleKind::Piecewise => schedule.factors.iter().flatten().last() == Some(&0.0),
        ScheduleKind::Exponential => schedule.decay_rate != Some(1.0),
        ScheduleKind::Cosine => {
            schedule.follows_the_job() || schedule.final_factor.is_none_or(|it| it == 0.0)
        }
    }
}
