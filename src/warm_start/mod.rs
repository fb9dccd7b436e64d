//! Warm start: an earlier model or a file of weights becomes a job's checkpoint of step 0.
//!
//! From then on the job is like any other, and no longer needs its source. A Python model's
//! first values become that checkpoint too.

mod channels;
mod checkpoint;
mod hub;
mod images;
mod meaning;
mod model;
mod pretrained;
mod writer;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use crate::data::Survey;
use crate::distributed::checkpoint::{CheckpointId, Manifest, ModelDir};
use crate::distributed::variables::Layout;
use crate::job::{HoldoutKey, Job, WarmStartSpec};
use crate::model::{ModelDescription, Record, name_list};
use crate::optim::Rule;
use checkpoint::CheckpointSource;
use model::JobModel;
use pretrained::FileSource;
use writer::Writer;

const MAX_NAMES_LISTED: usize = 8;

pub struct Source {
    /// The key and its value, for messages.
    place: String,
    kind: Kind,
}

enum Kind {
    Checkpoint(Box<CheckpointSource>),
    File(Box<FileSource>),
}

/// How a source matches one variable or table.
enum Match {
    Fits,
    Missing,
    /// How it differs.
    Differs(String),
    /// It gives another number of outputs, or other classes.
    OtherOutputs(String),
}

/// What a job takes from its source.
pub struct WarmStartPlan {
    model: JobModel,
    taken: BTreeSet<String>,
    /// Lines for the user.
    pub notes: Vec<String>,
}

impl Source {
    /// Reads all of the source once, after any download, so that damage shows now.
    pub fn open(spec: &WarmStartSpec) -> Result<Self> {
        let (place, kind) = match (&spec.from, &spec.pretrained) {
            (Some(from), _) => (
                format!("warm_start.from {from}"),
                CheckpointSource::open(from).map(|found| Kind::Checkpoint(found.into())),
            ),
            (_, Some(name)) => (
                format!("warm_start.pretrained {name}"),
                FileSource::open(name).map(|found| Kind::File(found.into())),
            ),
            _ => bail!("warm_start names no source"),
        };
        Ok(Self {
            kind: kind.context(place.clone())?,
            place,
        })
    }

    /// Gives a new job what its survey depends on.
    pub fn hand_on(&self, job: &mut Job) -> Result<()> {
        self.hand_on_value_rules(job)?;
        self.hand_on_image_settings(job);
        self.hand_on_holdout(job);
        Ok(())
    }

    /// The files must be surveyed by the rules under which the source's ids were made.
    fn hand_on_value_rules(&self, job: &mut Job) -> Result<()> {
        let Kind::Checkpoint(source) = &self.kind else {
            return Ok(());
        };
        let (Some(data), Some(earlier)) = (&mut job.data, &source.model.job.data) else {
            return Ok(());
        };
        data.values = data.values.or(earlier.values);
        let (place, features) = (&self.place, &source.model.job.features);
        anyhow::ensure!(
            data.reads_as_text() == earlier.reads_as_text(),
            "{place} was trained with another data.values, so its inputs meant something else; remove that key"
        );
        let [zone, was] = [data.timezone, earlier.timezone].map(Option::unwrap_or_default);
        let has_dates = features.iter().any(|feature| feature.date.is_some());
        anyhow::ensure!(
            zone == was || !has_dates || data.reads_as_text(),
            "{place} took its days and hours in {was}, but data.timezone is {zone}; set it to \"{was}\""
        );
        Ok(())
    }

    /// Has a new job hold out the rows that the source did.
    fn hand_on_holdout(&self, job: &mut Job) {
        let key = match &self.kind {
            Kind::Checkpoint(source) => self.holdout_after(&source.model, job),
            Kind::File(_) => None,
        };
        if let Some(spec) = &mut job.warm_start {
            spec.holdout = key;
        }
    }

    fn holdout_after(&self, source: &JobModel, job: &Job) -> Option<HoldoutKey> {
        let (key, by_position) = (source.job.holdout_key()?, source.survey.holdout_by_position);
        let is_unseen = !by_position && source.job.refit_epochs() == 0;
        let key = match source.job.held_out_share().filter(|_| is_unseen) {
            Some(share) => HoldoutKey {
                unseen_share: key.unseen_share.min(share),
                ..key
            },
            None => HoldoutKey {
                unseen_share: 0.0,
                ..job.own_holdout_key()?
            },
        };
        if let Some(share) = job
            .held_out_share()
            .filter(|&share| share > key.unseen_share)
        {
            let reason = match by_position {
                true => "it was trained by gradwell 0.1.0, which held out other rows".into(),
                false => format!(
                    "data.holdout is {share}, but it or a model before it kept only a share of {} out of training",
                    key.unseen_share
                ),
            };
            warn!(
                "{}: the score may overlap with rows that it trained on, since {reason}; for a clean score, give data.eval files that it never saw",
                self.place
            );
        }
        if let Some(from) = job.holdout_from()
            && (source.job.holdout_from() != Some(from) || !is_unseen)
        {
            warn!(
                "{}: the score overlaps with rows that it trained on, unless all of those lie before data.holdout_from",
                self.place
            );
        }
        let missing = |job: &Job| {
            job.data
                .as_ref()
                .map(|data| (data.missing.clone(), data.missing_in.clone()))
        };
        if job.held_out_share().is_some() && !by_position && missing(job) != missing(&source.job) {
            warn!(
                "{}: the score may overlap with rows that it trained on, since it had other spellings of a missing value, and rows with those have other values now",
                self.place
            );
        }
        Some(key)
    }

    /// Gives a new job's survey the source's vocabularies and statistics.
    pub fn inherit(&self, job: &Job, survey: &mut Survey) -> Result<()> {
        let Kind::Checkpoint(source) = &self.kind else {
            return Ok(());
        };
        let JobModel {
            job: earlier,
            survey: surveyed,
            ..
        } = &source.model;
        let mut inherit = || {
            // Their kernels lie differently, which a square one would not show.
            ensure!(
                job.is_python() == earlier.is_python(),
                "only one of the two models is in Python; export it as safetensors, and name that file in warm_start.pretrained"
            );
            images::check_orientation(job, survey, earlier)?;
            survey.inherit(job, earlier, surveyed)
        };
        inherit().context(self.place.clone())
    }

    /// After that: finds every mistake, and notes in the job what it takes over. No I/O.
    /// `model` is as for [`JobModel::new`].
    pub fn prepare(
        &self,
        job: &mut Job,
        survey: &Survey,
        model: Option<&ModelDescription>,
    ) -> Result<WarmStartPlan> {
        let plan = JobModel::new(job, survey, model).and_then(|model| self.plan(model));
        let plan = plan.context(self.place.clone())?;
        if let Some(spec) = &mut job.warm_start {
            spec.adam_steps = match &self.kind {
                Kind::Checkpoint(source) if spec.optimizer_state => source.adam_steps(&plan),
                _ => BTreeMap::new(),
            };
        }
        Ok(plan)
    }

    /// The plan for a job that was prepared before, perhaps from a source that has changed since.
    pub fn confirm(
        &self,
        job: &Job,
        survey: &Survey,
        model: Option<&ModelDescription>,
    ) -> Result<WarmStartPlan> {
        let mut again = (job.clone(), survey.clone());
        self.inherit(job, &mut again.1)?;
        let plan = self.prepare(&mut again.0, &again.1, model)?;
        ensure!(
            (&again.0, &again.1) == (job, survey),
            "{} is not the model that this job first started from, and the job has no checkpoint of its own; choose another --model_dir",
            self.place
        );
        Ok(plan)
    }

    fn plan(&self, model: JobModel) -> Result<WarmStartPlan> {
        let spec = model.job.warm_start.as_ref();
        let spec = spec.context("the job has no warm_start section")?;
        // As in `load_state_dict`, a buffer that is not persistent is the new module's own affair.
        let is_stored = |name: &&str| model.torch(name).is_none_or(|torch| !torch.keys.is_empty());
        let names = Vec::from_iter(model.layout.names().filter(is_stored));
        if let Some(patterns) = &spec.variables {
            patterns.check_each_matches("warm_start.variables", &names)?;
        }
        spec.exclude
            .check_each_matches("warm_start.exclude", &names)?;
        let mut doubts = None;
        if let Kind::Checkpoint(source) = &self.kind
            && let Some(change) = meaning::of_python(&source.model, &model)
        {
            ensure!(
                spec.variables.is_some() || spec.exclude != Default::default(),
                "{change}; undo that change, or list the weights that it concerns in warm_start.exclude"
            );
            doubts = Some(format!(
                "{change}; see that warm_start takes no weight that it concerns"
            ));
        }
        let (mut taken, mut fresh) = (BTreeSet::new(), BTreeMap::<String, Vec<&str>>::new());
        let mut unfit = Vec::new();
        let frozen =
            |name: &&str| rule_of(&model.layout, name).is_some_and(|rule| rule.is_frozen());
        for &name in &names {
            let is_head = model.head_of(name).is_some();
            let (found, may_be_new) = match &self.kind {
                Kind::Checkpoint(source) => {
                    (source.matches(&model, name), spec.variables.is_none())
                }
                Kind::File(file) => (file.matches(&model, name), is_head),
            };
            let reason = match found {
                _ if !spec.takes(name) => "not chosen".into(),
                Match::Fits => {
                    taken.insert(name.to_owned());
                    continue;
                }
                Match::Missing if may_be_new => "not in the source".into(),
                Match::OtherOutputs(how) if is_head => how,
                Match::Missing => bail!(
                    "it has nothing for {name}; check that it is this model, or put that name in warm_start.exclude"
                ),
                Match::Differs(how) | Match::OtherOutputs(how) => {
                    unfit.push((name, how));
                    continue;
                }
            };
            fresh.entry(reason).or_default().push(name);
        }
        if let Some((name, how)) = unfit.first() {
            let alike = unfit.iter().filter(|(_, other)| other == how);
            bail!(
                "{name} does not fit: {how}; undo that change, or add to warm_start.exclude: {}",
                list(&Vec::from_iter(alike.map(|(name, _)| *name)))
            );
        }
        ensure!(
            !taken.is_empty(),
            "nothing in it fits this model; check the source, warm_start.variables and warm_start.exclude"
        );
        let mut notes = vec![format!(
            "{}: taking {} of {} variables and tables",
            self.place,
            taken.len(),
            names.len()
        )];
        notes.extend(doubts);
        for (reason, names) in &fresh {
            notes.push(format!("starting fresh ({reason}): {}", list(names)));
        }
        let stuck = Vec::from_iter(fresh.into_values().flatten().filter(frozen));
        if !stuck.is_empty() && !model.job.is_python() {
            notes.push(format!(
                "frozen at their first values, so never trained: {}",
                list(&stuck)
            ));
        }
        notes.extend(match &self.kind {
            Kind::Checkpoint(source) => source.warnings(&model, &taken),
            Kind::File(_) => pretrained::warnings(&model),
        });
        Ok(WarmStartPlan {
            model,
            taken,
            notes,
        })
    }
}

/// Writes and commits a job's checkpoint of step 0, holding no more of a table than one part. What
/// the `source` does not give comes from a Python model's `first_values`, or else from the seed.
pub fn write_first_checkpoint(
    record: &Record,
    source: Option<Source>,
    first_values: Option<&[f32]>,
    model_dir: &ModelDir,
    name: CheckpointId,
) -> Result<Manifest> {
    let (job, survey, model) = (&record.job, &record.survey, record.model.as_ref());
    let layout = JobModel::new(job, survey, model)?.layout;
    let mut writer = Writer::new(model_dir, &layout, name, first_values)?;
    let Some(source) = source else {
        (0..layout.variables.len()).try_for_each(|number| writer.fresh_variable(number))?;
        return writer.commit();
    };
    let plan = source.confirm(job, survey, model)?;
    plan.notes.iter().for_each(|note| info!("{note}"));
    match &source.kind {
        Kind::Checkpoint(found) => found.write(&plan, &mut writer),
        Kind::File(file) => file.write(&plan, &mut writer),
    }
    .context(source.place.clone())?;
    writer.commit()
}

fn rule_of<'a>(layout: &'a Layout, name: &str) -> Option<&'a Rule> {
    let of_variable = layout
        .variable_named(name)
        .map(|at| &layout.variables[at].rule);
    of_variable.or(layout.table_named(name).map(|at| &layout.tables[at].rule))
}

fn list(names: &[&str]) -> String {
    name_list(names, MAX_NAMES_LISTED)
}
