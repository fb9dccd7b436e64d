//! Tests of the data layer, on files that each test writes.

mod copies;
mod features;
mod formats;
mod holdout;
mod images;
mod lists;
mod parquet;
mod pictures;
mod published;
mod saved;
mod text;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::*;

const JOB: &str = r#"{
    "data": {"train": "train", "label": {"column": "y", "type": "class"}},
    "features": [
        {"name": "x", "type": "numeric", "standardize": false},
        {"name": "city", "type": "vocabulary"}
    ]
}"#;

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

    /// All the training rows, in file order.
    fn rows(&self) -> Batch {
        let survey = self.survey().unwrap();
        let dataset = Dataset::open(&self.job, &survey, self.root()).unwrap();
        read_all(&dataset, &survey, Split::Train).unwrap()
    }

    fn stream(&self, bytes: impl AsRef<[u8]>, labels: bool) -> Result<Vec<Batch>> {
        let path = self.write("new", bytes);
        stream(&self.job, &self.survey()?, &path, labels, 100)?.collect()
    }
}

fn survey_of(job: &Job, root: &Path) -> Result<Survey> {
    let files = list_files(job, root)?;
    let parts = files.iter().map(|file| survey_file(job, root, file));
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
        Input::Dense(values) => values,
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
