//! Batches in which one column's values have changed rows, for `eval --importance`.

use std::ops::Range;

use super::batch::{Batch, Input};
use super::format::Cross;
use crate::job::{FeatureSpec, FeatureType, Job};
use crate::kernels::shuffle;

pub struct Shuffler<'a> {
    features: &'a [FeatureSpec],
    batches: &'a [Batch],
    /// For each row of all batches, the batch and the row whose values it takes.
    donors: Vec<(usize, usize)>,
}

impl<'a> Shuffler<'a> {
    pub fn new(job: &'a Job, batches: &'a [Batch], seed: u64) -> Self {
        let rows_of = |(at, batch): (usize, &Batch)| (0..batch.rows).map(move |row| (at, row));
        let mut donors = Vec::from_iter(batches.iter().enumerate().flat_map(rows_of));
        shuffle(&mut donors, seed);
        Self {
            features: &job.features,
            batches,
            donors,
        }
    }

    /// Every feature that reads the column moves with it, and crosses are made anew.
    pub fn batches(&self, column: &str) -> impl Iterator<Item = Batch> {
        let mut rest = &self.donors[..];
        self.batches.iter().map(move |batch| {
            let donors = rest.split_off(..batch.rows).expect("each row has a donor");
            let mut batch = batch.clone();
            for (input, feature) in self.features.iter().enumerate() {
                let place = feature.sources().iter().position(|own| own == column);
                match (&mut batch.inputs[input], place) {
                    _ if feature.kind == FeatureType::Crossed => {
                        batch.inputs[input] = self.cross(feature, &batch)
                    }
                    (_, None) => {}
                    (Input::Dense(values), Some(place)) => {
                        let values = values.as_slice_mut().expect("an input is row-major");
                        let width = values.len() / donors.len();
                        let own = width / feature.sources().len();
                        for (row, &(from, at)) in values.chunks_mut(width).zip(donors) {
                            let donor = &self.batches[from].dense(input)[at * width..];
                            row[place * own..][..own].copy_from_slice(&donor[place * own..][..own]);
                        }
                    }
                    (ids, Some(_)) => *ids = self.ids(input, donors),
                }
            }
            batch
        })
    }

    fn ids(&self, input: usize, donors: &[(usize, usize)]) -> Input {
        let (mut offsets, mut ids, mut weights) = (vec![0], Vec::new(), Vec::new());
        for &(from, row) in donors {
            let donor = self.batches[from].ids(input);
            let items = items_of(donor.offsets, row);
            weights.extend(donor.weights.get(items.clone()).unwrap_or_default());
            ids.extend(&donor.items[items]);
            offsets.push(ids.len() as u32);
        }
        Input::Categorical {
            offsets,
            ids,
            weights,
        }
    }

    fn cross(&self, feature: &FeatureSpec, batch: &Batch) -> Input {
        let place = |name: &String| self.features.iter().position(|it| it.name == *name);
        let parts = Vec::from_iter(feature.of.iter().flatten().filter_map(place));
        let (mut offsets, mut ids) = (vec![0], Vec::new());
        for row in 0..batch.rows {
            let cross = parts.iter().try_fold(Cross::default(), |cross, &part| {
                let part = batch.ids(part);
                Some(cross.with(*part.items[items_of(part.offsets, row)].first()?))
            });
            ids.extend(cross.map(|it| feature.size.map_or(it.key(), |size| it.key() % size)));
            offsets.push(ids.len() as u32);
        }
        Input::Categorical {
            offsets,
            ids,
            weights: Vec::new(),
        }
    }
}

fn items_of(offsets: &[u32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}
