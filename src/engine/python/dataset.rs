//! The rows of the user's `dataset`, which the child's loaders read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread;

use anyhow::{Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use super::supervisor::Kind;
use super::{EVAL, PythonEngine, TRAIN};
use crate::data::{Batch, Items, Split, Survey};
use crate::kernels::{mix, mix_name};
use crate::model::Sample;

/// The rows of each split that the workers compare, besides the last.
const SAMPLES: u64 = 8;

/// The rows of one batch.
pub struct Rows<'a> {
    pub split: &'a str,
    pub epoch: u64,
    pub number: u64,
    pub indices: Vec<u64>,
}

impl<'a> Rows<'a> {
    /// They are the same in every epoch.
    pub fn to_score(split: &'a str, number: u64, indices: Range<u64>) -> Self {
        Self {
            split,
            epoch: 0,
            number,
            indices: indices.collect(),
        }
    }
}

impl PythonEngine {
    /// 0 if `dataset` gave `None`.
    pub fn length(&self, split: &str) -> u64 {
        self.supervisor
            .module
            .lengths
            .get(split)
            .copied()
            .unwrap_or(0)
    }

    /// The dataset as it is now, in which the `needed` split must have rows.
    pub fn survey(&self, needed: &str) -> Result<Survey> {
        ensure!(
            self.length(needed) > 0,
            "dataset({needed:?}) gave no rows; return at least one"
        );
        Ok(Survey::of_dataset(
            [TRAIN, EVAL].map(|split| self.length(split)),
        ))
    }

    pub(super) fn check_lengths(&self, survey: &Survey) -> Result<()> {
        for (name, split) in [(TRAIN, Split::Train), (EVAL, Split::Eval)] {
            let (is, was) = (self.supervisor.module.lengths.get(name), survey.rows(split));
            ensure!(
                is.is_none_or(|&is| is == was),
                "dataset({name:?}) has {} rows here, but had {was} when the job began; restore the data, or warm-start a new --model_dir from this one",
                self.length(name)
            );
        }
        Ok(())
    }

    /// Spreads the batches over the loaders.
    pub fn load(&self, batches: &[Rows]) -> Result<Vec<Batch>> {
        let load = |loader: usize, rows: &Rows| {
            let (IgnoredAny, pickled) = self.ask_loader(loader, "load", rows)?;
            let (indices, pickled) = (rows.indices.clone(), pickled.into());
            Ok(Batch {
                rows: indices.len(),
                items: Some(Items { indices, pickled }),
                ..Batch::default()
            })
        };
        let each = batches.len().div_ceil(self.supervisor.setup.loaders).max(1);
        let pieces: Result<Vec<Vec<_>>> = thread::scope(|scope| {
            let threads =
                Vec::from_iter(batches.chunks(each).enumerate().map(|(loader, batches)| {
                    scope.spawn(move || batches.iter().map(|rows| load(loader, rows)).collect())
                }));
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a panic ends the process"))
                .collect()
        });
        Ok(pieces?.concat())
    }

    fn ask_loader<T: DeserializeOwned>(
        &self,
        loader: usize,
        op: &str,
        rows: &Rows,
    ) -> Result<(T, Vec<u8>)> {
        let seed = |name| mix_name(mix_name(self.job.seed, name), rows.split);
        let of_epoch = mix(seed("item"), rows.epoch);
        let request = json!({
            "op": op,
            "split": rows.split,
            "indices": rows.indices,
            "seeds": Vec::from_iter(rows.indices.iter().map(|&index| mix(of_epoch, index))),
            "seed": mix(seed("collate"), rows.number),
        });
        let supervisor = &self.supervisor;
        supervisor.with_child(|child| {
            supervisor.call(
                child,
                &child.loaders[loader].lock(),
                Kind::Load,
                &request,
                &[],
            )
        })
    }

    /// By split and index. A row that differs from one read to the next cannot be compared.
    pub(super) fn samples(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, BTreeMap<u64, Sample>>> {
        let mut samples = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (split, &length) in self
            .supervisor
            .module
            .lengths
            .iter()
            .filter(|(split, length)| **length > 0 && is_wanted(split))
        {
            for index in (0..length)
                .step_by(length.div_ceil(SAMPLES) as usize)
                .chain([length - 1])
            {
                let rows = Rows::to_score(split, 0, index..index + 1);
                let read = || {
                    self.ask_loader::<Sample>(0, "sample", &rows)
                        .map(|(sample, _)| sample)
                };
                let sample = read()?;
                let repeats = sample.matches(&read()?);
                ensure!(
                    repeats || !self.job.is_deterministic(),
                    "row {index} of dataset({split:?}) differs from one read to the next; draw from the global generators of random, NumPy or PyTorch, which gradwell seeds for each row, or give up the same bits with model.deterministic false"
                );
                samples
                    .entry(split.clone())
                    .or_default()
                    .extend(repeats.then_some((index, sample)));
            }
        }
        Ok(samples)
    }
}
