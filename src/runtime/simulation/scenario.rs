//! What a seed stands for (a job and a cluster), and what must hold at the end.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::arrivals::{self, Arrival, BAD_FILE, IDLE_SECS};
use super::faults::{self, Fault};
use super::world::{REPLAYED, World};
use crate::cluster::{Identity, Role};
use crate::distributed::checkpoint::{CheckpointId, ModelDir, Reader};
use crate::distributed::control::Settings;
use crate::distributed::protocol::Peer;
use crate::job::Job;
use crate::kernels::Rng;
use crate::storage::{Memory, Storage};

pub const ROWS: u64 = 61;
/// Of the first file.
pub const FIRST_ROWS: u64 = 7;
const EPOCHS: u64 = 2;

pub fn csv(ids: Range<u64>) -> String {
    let rows = ids.map(|id| format!("{id},{},{},1000000\n", id * 7 % 11, id % 2));
    format!("id,x,odd,target\n{}", String::from_iter(rows))
}

pub struct Fixture {
    data: TempDir,
    /// The digest of an undisturbed single process, for each sync job.
    references: Mutex<BTreeMap<String, Value>>,
}

impl Fixture {
    pub fn new() -> Self {
        let data = tempfile::tempdir().unwrap();
        for (name, ids) in [
            ("rows-a.csv", 0..FIRST_ROWS),
            ("rows-b.csv", FIRST_ROWS..ROWS),
        ] {
            fs::write(data.path().join(name), csv(ids)).unwrap();
        }
        Self {
            data,
            references: Mutex::default(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    ps: u32,
    workers: u32,
    leader: Role,
    /// Workers that are not listed, and join.
    joiners: u32,
    evaluators: u32,
}

impl Shape {
    const ALONE: Self = Self {
        ps: 0,
        workers: 1,
        leader: Role::Worker,
        joiners: 0,
        evaluators: 0,
    };

    pub fn draw(rng: &mut Rng) -> Self {
        Self {
            ps: rng.below(4) as u32,
            workers: 1 + rng.below(3) as u32,
            leader: [Role::Worker, Role::Chief, Role::Coordinator][rng.below(3) as usize],
            joiners: u32::from(rng.below(4) == 0),
            evaluators: u32::from(rng.below(6) == 0),
        }
    }

    pub fn settings(self, job: &Job, data_root: &str) -> Vec<Settings> {
        let peers = |role, indices: std::ops::Range<u32>| -> Vec<Peer> {
            let peer = |index| {
                Peer::new(
                    Identity { role, index },
                    format!("{}{index}:1", Role::name(role)),
                )
            };
            indices.map(peer).collect()
        };
        let (ps, workers) = (
            peers(Role::Ps, 0..self.ps),
            peers(Role::Worker, 0..self.workers),
        );
        let leaders = peers(self.leader, 0..u32::from(self.leader != Role::Worker));
        let joiners = peers(Role::Worker, 100..100 + self.joiners);
        let evaluators = peers(Role::Evaluator, 0..self.evaluators);
        let shards = if ps.is_empty() { &workers } else { &ps };
        let listed = [&leaders[..], &workers].concat();
        let settings = |me: &Peer| {
            let (is_chief, joins) = (*me == listed[0], joiners.contains(me));
            Settings {
                me: me.clone(),
                incarnation: 0,
                shards: if joins { Vec::new() } else { shards.clone() },
                hosts_shard: shards.contains(me),
                join: joins.then(|| shards[shards.len() - 1].address.clone()),
                listed: listed
                    .iter()
                    .filter(|_| !joins)
                    .map(|peer| peer.identity())
                    .collect(),
                is_chief,
                job: is_chief.then(|| job.clone()),
                sets: Vec::new(),
                page: None,
                model_dir: Some("model".into()),
                data_root: is_chief.then(|| data_root.into()),
                timeouts: job.timeouts,
            }
        };
        listed
            .iter()
            .chain(&ps)
            .chain(&joiners)
            .chain(&evaluators)
            .map(settings)
            .collect()
    }
}

pub struct Scenario {
    rng: Rng,
    shape: Shape,
    /// Sync if there are any.
    lanes: Option<u64>,
    /// As for `--set`. All that may change the bits is in here.
    variant: Vec<String>,
    checkpoint: Value,
    /// With `data.follow`: where its files arrive.
    folder: Option<TempDir>,
}

const ASYNC_VARIANTS: &[&[&str]] = &[
    &[],
    &[],
    &["train.overlap=true"],
    &["train.overlap=true", "evaluate.every_steps=25"],
    &["train.max_staleness=0"],
    // A count that is lost or added twice shows as a wrong number of visits.
    &["tables.admit_after=2"],
    &["train.max_staleness=2", "evaluate.every_steps=25"],
    &["train.local_steps=3", "train.window=sum", "train.wire=bf16"],
];

const SYNC_VARIANTS: &[&[&str]] = &[
    &[],
    &["train.backups=false"],
    &["train.local_steps=2", "train.wire=bf16"],
    &["tables.admit_after=2", "tables.expire_after_steps=12"],
    &[
        "tables.expire_after_steps=3",
        "train.local_steps=2",
        "optimizer.type=rowwise_adagrad",
    ],
    // Gains this large never come, so every decision is taken.
    &[
        "evaluate.every_steps=4",
        "evaluate.min_delta=9",
        "evaluate.early_stopping.patience=3",
        r#"evaluate.reduce_on_plateau={"patience": 1, "factor": 0.5}"#,
    ],
    &[
        "evaluate.every_steps=5",
        "evaluate.keep_best=true",
        "evaluate.min_delta=0.05",
    ],
];

impl Scenario {
    pub fn draw(seed: u64, follows: bool) -> Self {
        let mut rng = Rng::new(seed);
        let checkpoint = match rng.below(3) {
            0 => json!({"every_steps": 7, "keep": 2}),
            1 => json!({"every_secs": 0.3, "keep": 1}),
            _ => json!({}),
        };
        let lanes = (rng.below(2) == 0).then(|| 1 + rng.below(4));
        let variants = if lanes.is_some() {
            SYNC_VARIANTS
        } else {
            ASYNC_VARIANTS
        };
        let decides = |sets: &&[&str]| sets.iter().any(|set| set.contains("min_delta"));
        let variants = Vec::from_iter(
            variants
                .iter()
                .copied()
                .filter(|it| !(follows && decides(it))),
        );
        let variant = variants[rng.below(variants.len() as u64) as usize];
        let variant = variant.iter().map(|&set| set.to_owned()).collect();
        Self {
            shape: Shape::draw(&mut rng),
            rng,
            lanes,
            variant,
            checkpoint,
            folder: follows.then(|| tempfile::tempdir().unwrap()),
        }
    }

    fn job(&self, checkpoint: &Value) -> Job {
        let id = json!({"name": "id", "type": "identity", "size": ROWS});
        let mut job = match self.lanes {
            // Each visit adds exactly 1 to the row's weight.
            None => json!({
                "data": {"train": "rows-*.csv", "label": {"column": "target", "type": "number"}},
                "features": [id],
                "model": {"preset": "linear", "bias": false, "heads": [{"loss": "absolute_error"}]},
                "optimizer": {"type": "sgd", "learning_rate": 1},
                "train": {"mode": "async", "epochs": EPOCHS, "batch_size": 1},
            }),
            Some(lanes) => json!({
                "data": {"train": "rows-*.csv", "label": {"column": "odd", "type": "class"}},
                "features": [id, {"name": "x", "type": "numeric"}],
                "model": {"preset": "mlp", "hidden": [4], "embedding_dim": 2, "dropout": 0.25},
                "optimizer": {"type": "adam", "learning_rate": 0.05},
                "train": {"mode": "sync", "epochs": EPOCHS, "batch_size": 2, "batches_per_step": lanes},
            }),
        };
        job["data"]["eval"] = json!("rows-b.csv");
        if self.folder.is_some() {
            let data = &mut job["data"];
            (data["follow"], data["eval"]) = (json!(true), json!("eval.csv"));
            (data["settle_secs"], data["poll_secs"]) = (json!(0.3), json!(0.2));
            data["idle_secs"] = json!(IDLE_SECS);
        }
        job["checkpoint"] = checkpoint.clone();
        job["timeouts"] =
            json!({"silence_secs": 1, "read_secs": 1, "peer_secs": 20, "stall_secs": 60});
        Job::from_json(&job.to_string())
            .unwrap()
            .with_sets(&self.variant)
            .unwrap()
    }

    /// Returns how many faults hit the job before it ended.
    pub fn run(mut self, fixture: &Fixture, fault: Option<Fault>) -> Result<usize> {
        let data_root = self
            .folder
            .as_ref()
            .unwrap_or(&fixture.data)
            .path()
            .to_owned();
        if self.folder.is_some() {
            for (name, ids) in [
                ("rows-a.csv", 0..FIRST_ROWS),
                ("eval.csv", FIRST_ROWS..ROWS),
            ] {
                Arrival::Write(name.into(), csv(ids)).happen(&data_root, Duration::ZERO);
            }
        }
        let data_root = data_root.to_str().unwrap();
        let (job, disk) = (self.job(&self.checkpoint), Memory::default());
        tracing::info!(
            "{:?}, lanes {:?}, {:?}, checkpoint {}",
            self.shape,
            self.lanes,
            self.variant,
            self.checkpoint
        );
        let is_disturbed = fault == Some(Fault::Any);
        if is_disturbed && self.rng.below(8) == 0 {
            tracing::info!("FAULT another job has claimed model_dir, and saved nothing");
            let other = job.with_sets(&["train.batch_size=3".into()])?;
            World::new(0, &other, data_root, Shape::ALONE, disk.clone())
                .run_until(|world| world.model_dir().record().unwrap().is_some())?;
        }
        let mut world = World::new(
            self.rng.next_u64(),
            &job,
            data_root,
            self.shape,
            disk.clone(),
        );
        if let Some(fault) = fault {
            faults::schedule(&mut world, fault);
        }
        if job.follows() {
            arrivals::schedule(&mut world);
        }
        let hits = world.run()?;

        let model_dir = world.model_dir();
        let last = model_dir.latest(&[])?.context("no checkpoint")?;
        // A leader may have shortened it.
        let job = model_dir.record()?.context("no job")?.job;
        let epochs = job.train.epochs.context("no epochs")?;
        if is_disturbed && self.rng.below(8) == 0 {
            tracing::info!("FAULT damage the last checkpoint, and start the finished job again");
            disk.put(&last.parts[0].file, b"damaged")?;
            let shape = Shape::draw(&mut self.rng);
            World::new(self.rng.next_u64(), &job, data_root, shape, disk.clone()).run()?;
        }
        ensure!(model_dir.has_final_model()?, "the model is damaged");
        let files = disk.list("")?;
        model_dir.remove_unfinished(CheckpointId::after(u64::MAX))?;
        ensure!(disk.list("")? == files, "an unfinished checkpoint is left");
        let summary = model_dir.summary()?.context("no summary")?;
        ensure!(summary["status"] == "finished", "{summary}");
        let stops_early = job.evaluate.early_stopping.is_some();
        let first = arrivals::first_rows(&model_dir.record()?.context("no job")?);
        let visits_of = |row| {
            if !job.follows() || first.contains(row) {
                epochs
            } else {
                1
            }
        };
        ensure!(
            summary["rows_trained"] == (0..ROWS).map(visits_of).sum::<u64>() || stops_early,
            "{summary}"
        );
        ensure!(summary["eval"]["rows"] == ROWS - FIRST_ROWS, "{summary}");
        if job.follows() {
            let set_aside = &summary["follow"]["set_aside"];
            let named = set_aside[0]["file"].as_str().unwrap_or_default();
            ensure!(
                named.ends_with(BAD_FILE) && set_aside[1].is_null(),
                "{summary}"
            );
        }
        if self.lanes.is_some() {
            let reference = match job.follows() {
                true => replay(&job, data_root, &disk)?,
                false => self.reference(fixture, epochs)?,
            };
            ensure!(
                result_of(&summary) == reference,
                "other bits than one process gives: {summary}"
            );
        } else {
            let (_, weights) = model_dir
                .read_model(Reader::open)?
                .context("no checkpoint")?;
            let visits = weights.pull(0, &(0..ROWS).collect::<Vec<_>>())?;
            let counted = |row| (visits_of(row) + 1 - u64::from(job.tables.admit_after)) as f32;
            ensure!(
                visits == Vec::from_iter((0..ROWS).map(counted)),
                "rows were visited {visits:?} times"
            );
        }
        Ok(hits)
    }

    fn reference(&self, fixture: &Fixture, epochs: u64) -> Result<Value> {
        let mut job = self.job(&json!({}));
        job.train.epochs = Some(epochs);
        let key = format!("{:?} {:?} {epochs}", self.lanes, self.variant);
        if let Some(known) = fixture.references.lock().get(&key) {
            return Ok(known.clone());
        }
        let disk = Memory::default();
        let data_root = fixture.data.path().to_str().unwrap();
        World::new(0, &job, data_root, Shape::ALONE, disk.clone()).run()?;
        let reference = result_of(
            &ModelDir::new(Arc::new(disk))
                .summary()?
                .context("no summary")?,
        );
        ensure!(reference[0].is_string(), "no digest");
        fixture.references.lock().insert(key, reference.clone());
        Ok(reference)
    }
}

/// What one undisturbed process makes of the files in the order that `disk` records.
fn replay(job: &Job, data_root: &str, disk: &Memory) -> Result<Value> {
    let job = job.with_sets(&[format!("data.replay={REPLAYED}")])?;
    let mut world = World::new(0, &job, data_root, Shape::ALONE, Memory::default());
    world.replayed = disk.clone();
    world.run()?;
    Ok(result_of(
        &world.model_dir().summary()?.context("no summary")?,
    ))
}

fn result_of(summary: &Value) -> Value {
    json!([
        summary["weights_sha256"],
        summary["eval"],
        summary["global_step"],
        summary["best_step"]
    ])
}
