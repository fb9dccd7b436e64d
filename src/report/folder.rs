//! A job as its `model_dir` shows it, for `gradwell status --model_dir`. It calls no process.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use serde::Serialize;
use serde_json::Value;

use super::record::{Score, latest_training};
use super::table::{aligned, follow_lines};
use crate::data::Lister;
use crate::distributed::checkpoint::{Manifest, ModelDir};
use crate::distributed::control::{explain, saved_evaluation};
use crate::distributed::follow::Folder;
use crate::distributed::protocol::{FollowStatus, Ledger, Scores};
use crate::job::{DataRoot, Mode};
use crate::storage::{self, Entry};

const INTERRUPTED: &str = "no leader holds it, and none has said how it ended; unless a worker \
                           is about to take over, the same command resumes";

#[derive(Serialize)]
pub struct FolderStatus {
    model_dir: String,
    /// `running`, `interrupted`, or the summary's status.
    state: String,
    reason: Option<String>,
    mode: Option<Mode>,
    step: u64,
    steps: u64,
    epoch: u64,
    epochs: u64,
    loss: Option<f64>,
    examples_per_second: Option<f64>,
    /// What `predict` and `export` would take.
    model: Option<Model>,
    evaluation: Option<Scores>,
    evaluator: Option<Scores>,
    /// Of the gradwell that wrote the model, or else of the last leader.
    version: Option<String>,
    summary: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    follow: Option<FollowStatus>,
    /// A folder counts as one.
    files: BTreeMap<String, Size>,
}

#[derive(Serialize)]
struct Model {
    checkpoint: String,
    step: u64,
}

#[derive(Default, Serialize)]
struct Size {
    files: u64,
    bytes: u64,
}

impl FolderStatus {
    /// `data_root` says where followed files are, if not where the job has them.
    pub fn read(path: &Path, data_root: Option<DataRoot>) -> Result<Self> {
        let storage = storage::open(path);
        let (model_dir, place) = (ModelDir::new(storage.clone()), storage.describe());
        let record = model_dir.record()?.with_context(|| {
            format!(
                "{place} has no job.json; give the --model_dir of a job that has begun to train"
            )
        })?;
        // A leader writes the summary before it lets go of its claim, so this order misses no end.
        let (claim, summary) = (model_dir.latest_claim()?, model_dir.summary()?);
        let ended = summary.as_ref().unwrap_or(&Value::Null);
        let (state, reason) = match ended["status"].as_str() {
            Some(state) => (state, ended["stop_reason"].as_str().map(explain)),
            None if matches!(claim, Some((.., true))) => ("running", None),
            None => ("interrupted", Some(INTERRUPTED)),
        };
        let latest = model_dir.latest(&[])?;
        let model = (model_dir.read_model(|_, _| Ok(()))?).map(|(manifest, ())| manifest);
        let is_damaged = model_dir.final_step()?.is_some() && !model_dir.has_final_model()?;
        let model = model.filter(|_| !is_damaged);
        let point =
            latest_training(path).with_context(|| format!("cannot read the curves in {place}"))?;
        let recent = |name| point.as_ref()?.values.get(name)?.as_f64();
        let step_of = |manifest: &Manifest| manifest.ledger.count();
        let saved = latest.as_ref().map_or(0, step_of);
        let step = match &point {
            Some(point) if state == "running" => saved.max(point.step),
            _ => ended["global_step"].as_u64().unwrap_or(saved),
        };
        let evaluation = match ended["best_step"].as_u64() {
            best if ended["eval"].is_object() => Some(Scores::new(
                best.or(ended["refit"]["scored_at_step"].as_u64())
                    .unwrap_or(step),
                &ended["eval"],
                best.is_some(),
            )),
            _ => latest
                .and_then(|latest| saved_evaluation(&latest.hooks, record.job.evaluate.keep_best)),
        };
        let generation = model.as_ref().map(|model| model.name.generation);
        let generation = generation.or(claim.map(|(generation, ..)| generation));
        let (plan, history) = model_dir.history(&record, &record.job)?;
        let follow = history.map(|history| -> Result<_> {
            let (job, mut folder) = (&record.job, Folder::default());
            folder.update(Lister::after(&history).list(job, &record.data_root(data_root), 0)?);
            let (done, held) = (Ledger::from(0..step), model_dir.steps_held_by_all()?);
            Ok(history.status((job, &plan), &folder, &done, held, usize::MAX))
        });
        let files = storage
            .list("")
            .with_context(|| format!("cannot list {place}"))?;
        Ok(Self {
            model_dir: place,
            state: state.to_owned(),
            reason: reason.map(str::to_owned),
            mode: record.job.train.mode,
            step,
            steps: plan.steps(),
            epoch: plan.epochs_begun(step),
            epochs: plan.epochs_begun(plan.steps()),
            loss: recent("loss"),
            examples_per_second: ended["examples_per_second"]
                .as_f64()
                .or(recent("examples_per_second")),
            model: model.map(|model| Model {
                checkpoint: model.name.to_string(),
                step: step_of(&model),
            }),
            evaluation,
            evaluator: Score::latest(&*storage)?
                .filter(|score| score.global_step <= step)
                .map(|score| Scores::new(score.global_step, &score.eval, false)),
            version: model_dir.version_of(generation.unwrap_or(0))?,
            files: sizes(files),
            follow: follow.transpose()?,
            summary,
        })
    }

    pub fn lines(&self) -> Vec<String> {
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}"));
        let heading = format!(
            "{}: {}{}",
            self.model_dir,
            self.state,
            reason.unwrap_or_default()
        );
        let Self {
            step,
            steps,
            epoch,
            epochs,
            ..
        } = self;
        let progress = [
            Some(format!("step {step} of {steps}, epoch {epoch} of {epochs}")),
            self.loss.map(|loss| format!("training loss {loss:.4}")),
            self.examples_per_second
                .map(|speed| format!("{speed:.0} examples/s")),
        ];
        let model = match &self.model {
            Some(Model { checkpoint, step }) => {
                format!("model: checkpoint {checkpoint}, at step {step}")
            }
            None if self.state == "finished" => {
                "model: damaged; run the training command again".into()
            }
            None => "model: none, since no checkpoint has been saved".into(),
        };
        let progress: Vec<_> = progress.into_iter().flatten().collect();
        let mut lines = vec![heading, progress.join(", "), model];
        lines.extend(
            self.evaluation
                .as_ref()
                .map(|scores| scored("evaluation", scores)),
        );
        lines.extend(
            self.evaluator
                .as_ref()
                .map(|scores| scored("evaluator", scores)),
        );
        lines.push(match &self.version {
            Some(version) => format!("trained by gradwell {version}"),
            None => "trained by an unknown version, since leaders/ lacks its claim".into(),
        });
        lines.extend(self.follow.iter().flat_map(follow_lines));
        lines.push(String::new());
        let row = |(name, size): (&String, &Size)| {
            let count = name.ends_with('/').then(|| size.files.to_string());
            vec![
                name.clone(),
                DecimalBytes(size.bytes).to_string(),
                count.unwrap_or_default(),
            ]
        };
        let mut rows = vec![["name", "size", "files"].map(String::from).to_vec()];
        rows.extend(self.files.iter().map(row));
        lines.extend(aligned(&rows, 1));
        lines
    }
}

fn scored(
    by: &str,
    Scores {
        step,
        is_kept,
        metrics,
    }: &Scores,
) -> String {
    let number = |(name, value): (&String, &Value)| match value.as_u64() {
        Some(count) => format!("{name} {count}"),
        None => format!("{name} {:.4}", value.as_f64().unwrap_or(f64::NAN)),
    };
    let numbers: Vec<_> = metrics.iter().map(number).collect();
    let best = if *is_kept { ", the best" } else { "" };
    format!("{by} at step {step}{best}: {}", numbers.join(", "))
}

fn sizes(files: Vec<Entry>) -> BTreeMap<String, Size> {
    let mut sizes = BTreeMap::<String, Size>::new();
    for Entry { name, size } in files {
        let top = name.split_inclusive('/').next().unwrap_or_default();
        let sum = sizes.entry(top.to_owned()).or_default();
        (sum.files, sum.bytes) = (sum.files + 1, sum.bytes + size);
    }
    sizes
}
