//! Tests of the data layer, on files that each test writes.

mod archives;
mod copies;
mod encodings;
mod features;
mod formats;
mod holdout;
mod idx;
mod image_files;
mod layouts;
mod lists;
mod parquet;
mod published;
mod saved;
mod stages;
mod text;
pub mod typed_files;
mod values;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::dataset::ReadBudget;
use super::*;
use crate::distributed::plan::Span;
use crate::job::{DataRoot, Job};

const JOB: &str = r#"{
    "data": {"train": "train", "label": {"column": "y", "type": "class"}},
    "features": [
        {"name": "x", "type": "numeric", "standardize": false},
        {"name": "city", "type": "vocabulary"}
    ]
}"#;

const PLENTY: ReadBudget = ReadBudget {
    cache: 1 << 30,
    scratch: 1 << 30,
    hash: 1 << 30,
};
const NO_CACHE: ReadBudget = ReadBudget { cache: 0, ..PLENTY };

/// Every block is then parsed from its file.
const IN_PLACE: ReadBudget = ReadBudget {
    scratch: 0,
    ..NO_CACHE
};

fn purpose(labels: bool) -> Purpose {
    match labels {
        true => Purpose::Score,
        false => Purpose::Predict { max_bad_rows: 0 },
    }
}

/// A folder of files and a job whose `data.train` is `train` in it.
struct Fixture {
    folder: TempDir,
    job: Job,
}

impl Fixture {
    fn new(sets: &[&str]) -> Self {
        let sets: Vec<String> = sets.iter().map(|set| set.to_string()).collect();
        Self {
            folder: tempfile::tempdir().unwrap(),
            job: Job::from_json(JOB).unwrap().with_sets(&sets).unwrap(),
        }
    }

    fn root(&self) -> &Path {
        self.folder.path()
    }

    /// Sets the paths as a job file would, relative to the folder.
    fn paths(mut self, train: &[&str], eval: &[&str]) -> Self {
        let data = self.job.data.as_mut().unwrap();
        data.train = train.iter().map(|path| path.to_string()).collect();
        data.eval = eval.iter().map(|path| path.to_string()).collect();
        self
    }

    fn file(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        self.write(name, bytes);
        self
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn survey(&self) -> Result<Survey> {
        survey_of(&self.job, self.root())
    }

    fn schema(&self) -> Schema {
        self.survey().unwrap().schema(&self.job).unwrap()
    }

    fn open(&self, survey: &Survey, budget: ReadBudget) -> Result<Dataset> {
        Dataset::open_splits(&self.job, survey, self.root(), budget, &Split::ALL)
    }

    /// All the training rows, in file order.
    fn read(&self, survey: &Survey, budget: ReadBudget) -> Result<Batch> {
        read_all(&self.open(survey, budget)?, survey, Split::Train)
    }

    fn rows(&self) -> Batch {
        self.read(&self.survey().unwrap(), PLENTY).unwrap()
    }

    fn stream_train(&self, labels: bool) -> Result<Stream> {
        let path = self.root().join("train");
        stream(&self.job, &self.survey()?, &path, purpose(labels), 200)
    }

    fn stream(&self, bytes: impl AsRef<[u8]>, labels: bool) -> Result<Vec<Batch>> {
        let path = self.write("new", bytes);
        stream(&self.job, &self.survey()?, &path, purpose(labels), 100)?.collect()
    }
}

/// The usual job, on one file.
fn one_file(bytes: impl AsRef<[u8]>) -> Fixture {
    Fixture::new(&[]).file("train", bytes)
}

fn survey_of(job: &Job, root: impl Into<DataRoot>) -> Result<Survey> {
    let root = root.into();
    let files = list_files(job, root.clone())?;
    let parts = files
        .iter()
        .map(|file| survey_file(job, root.clone(), file));
    Survey::merge(job, parts.collect::<Result<_>>()?)
}

fn read_all(dataset: &Dataset, survey: &Survey, split: Split) -> Result<Batch> {
    let blocks = survey.blocks(split).into_iter().enumerate();
    let spans: Vec<_> = blocks
        .map(|(block, rows)| Span {
            block,
            rows: 0..rows,
        })
        .collect();
    let order: Vec<u32> = (0..survey.rows(split) as u32).collect();
    Ok(dataset
        .batches(split, &spans, &order, order.len())?
        .remove(0))
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn dense(batch: &Batch, input: usize) -> &[f32] {
    match &batch.inputs[input] {
        Input::Dense(values) => values.as_slice().unwrap(),
        other => panic!("{other:?} is not dense"),
    }
}

fn ids(batch: &Batch, input: usize) -> Vec<Option<u64>> {
    match &batch.inputs[input] {
        Input::Categorical { offsets, ids, .. } => offsets
            .windows(2)
            .map(|row| ids[row[0] as usize..row[1] as usize].first().copied())
            .collect(),
        other => panic!("{other:?} is not categorical"),
    }
}

/// Each row's ids, and all their weights.
fn bags(batch: &Batch, input: usize) -> (Vec<&[u64]>, &[f32]) {
    let Input::Categorical {
        offsets,
        ids,
        weights,
    } = &batch.inputs[input]
    else {
        panic!("input {input} is not categorical")
    };
    (
        offsets
            .windows(2)
            .map(|row| &ids[row[0] as usize..row[1] as usize])
            .collect(),
        weights,
    )
}

fn with_features(features: &str) -> Fixture {
    Fixture::new(&[
        &format!("features={features}"),
        "data.label.type=number",
        r#"data.missing=["?"]"#,
    ])
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else {
        panic!("no error, where one should say: {expected}");
    };
    let message = format!("{error:#}");
    assert!(
        message.contains(expected),
        "{message}\nshould say: {expected}"
    );
}
